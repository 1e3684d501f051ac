//! Services that miss their pods.

use super::Case;
use super::open::listener;
use crate::manifests::*;

pub fn cases() -> Vec<Case> {
    let front = |name: &str, selector: &str, ports: &str| {
        service(&format!("shop/{name}"), &format!("selector: {{{selector}}}, ports: [{ports}]"))
    };
    let (http, tier) = ("{port: 80, targetPort: 8080}", "tier: back");
    let api = listener("shop/api", tier, 8080);
    let job = object(
        "batch/v1",
        "Job",
        "shop/migrate",
        "",
        "spec: {template: {metadata: {labels: {tier: back}}, spec: {restartPolicy: Never, containers: [{name: c}]}}}",
    );
    let quiet = pod_with("shop/worker", tier, "").replace("{name: http, containerPort: 8080}", "");
    vec![
        (
            "a short name that is no typo",
            pod("far/api") + &service("far/app", "selector: {app: app}, ports: [{port: 8080}]"),
            "note service-selects-nothing",
        ),
        (
            "a role that changes as the pod runs",
            pod_with("far/pg", "role: replica", "")
                + &service("far/pg", "selector: {app: pg, role: primary}, ports: [{port: 8080}]"),
            "note service-selects-nothing",
        ),
        (
            "the port in another protocol",
            pod("far/statsd").replace("8080", "8125, protocol: UDP")
                + &service("far/s", "selector: {app: statsd}, ports: [{port: 8125}]"),
            "warning service-target-port",
        ),
        (
            "a policy agrees on the missing pods",
            front("x", "prometheus: main", http)
                + &policy("shop/p", "podSelector: {matchLabels: {prometheus: main}}"),
            "note unmatched-selector",
        ),
        ("a typo in the selector", front("x", "app: wbe", http), "warning service-selects-nothing"),
        (
            "its namesake has another value",
            front("web", "app: frontend", http),
            "warning service-selects-nothing",
        ),
        (
            "a label that a leader sets",
            front("web", "app: web, role: leader", http),
            "note service-selects-nothing",
        ),
        (
            "an operator's pods",
            front("x", "prometheus: main", http),
            "note service-selects-nothing",
        ),
        (
            "one replica",
            front("x", "app: web, statefulset.kubernetes.io/pod-name: web-7", http),
            "",
        ),
        (
            "a namespace without pods",
            service("far/x", "selector: {app: wbe}, ports: [{port: 80}]"),
            "",
        ),
        (
            "another server too",
            api.clone() + &listener("shop/cache", tier, 6379) + &front("x", tier, http),
            "warning service-wrong-pods",
        ),
        ("a Job too", api.clone() + &job + &front("x", tier, http), "warning service-wrong-pods"),
        (
            "a pod without ports too",
            api.clone() + &quiet + &front("x", tier, http),
            "note service-wrong-pods",
        ),
        (
            "a canary too",
            api.clone() + &listener("shop/canary", tier, 8080) + &front("x", tier, http),
            "",
        ),
        (
            "a port name picks the pods",
            pod_with("shop/api", tier, "")
                + &job
                + &front("x", tier, "{port: 80, targetPort: http}"),
            "",
        ),
        (
            "copied from another Service",
            listener("shop/cache", "", 6379) + &front("cache", "app: web", "{port: 6379}"),
            "warning service-wrong-pods",
        ),
        (
            "no such port name",
            front("x", "app: web", "{port: 80, targetPort: htp}"),
            "warning service-target-port",
        ),
        (
            "a sidecar's port name",
            front(
                "x",
                "app: web",
                "{name: a, port: 80, targetPort: http}, {name: b, port: 81, targetPort: envoy}",
            ),
            "note service-target-port",
        ),
        (
            "port and target swapped",
            front("x", "app: web", "{port: 8080, targetPort: 80}"),
            "warning service-target-port",
        ),
        ("another number", front("x", "app: web", "{port: 80}"), "note service-target-port"),
        ("no port is declared", quiet + &front("x", tier, http), ""),
        (
            "a headless Service's made-up port",
            service("shop/x", "clusterIP: None, selector: {app: web}, ports: [{port: 55555}]"),
            "",
        ),
    ]
}
