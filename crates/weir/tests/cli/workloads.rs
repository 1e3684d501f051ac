//! The pods that workloads stand for.

use crate::manifests::*;
use crate::piped;

const TEMPLATE: &str = "{metadata: {labels: {app: w}},
    spec: {containers: [{name: c, image: i, ports: [{containerPort: 80}]}]}}";

/// `shop/w`, with [`TEMPLATE`] in the place of each `@`.
fn workload(kind: &str, spec: &str) -> String {
    let (version, kind) = kind.split_once(' ').unwrap();
    object(version, kind, "shop/w", "", &format!("spec: {{{}}}", spec.replace('@', TEMPLATE)))
}

/// The pods behind a Service with `selector`.
fn selected(input: &str, selector: &str) -> Vec<String> {
    let service = service("shop/s", &format!("selector: {{{selector}}}, ports: [{{port: 80}}]"));
    let line = "explain -f - -o json --from 192.0.2.9 --to svc:shop/s:80";
    let run = piped(line, &format!("{input}{service}"));
    let name = |it: &serde_json::Value| it["pod"].as_str().unwrap().to_owned();
    run.json()["backends"].as_array().unwrap().iter().map(name).collect()
}

#[test]
fn any_kind_with_a_pod_template_makes_pods_with_its_controllers_labels() {
    let indexed = "completionMode: Indexed, completions: 2, template: @";
    for (kind, spec, selector, count) in [
        ("argoproj.io/v1alpha1 Rollout", "replicas: 3, template: @", "app: w", 1),
        ("argoproj.io/v1alpha1 Rollout", "replicas: 0, template: @", "app: w", 0),
        ("apps.openshift.io/v1 DeploymentConfig", "template: @", "deploymentconfig: w", 1),
        ("v1 DeploymentConfig", "template: @", "app: w", 1),
        ("serving.knative.dev/v1 Service", "template: @", "serving.knative.dev/service: w", 1),
        (
            "keda.sh/v1alpha1 ScaledJob",
            "jobTargetRef: {template: @}",
            "scaledjob.keda.sh/name: w",
            1,
        ),
        ("apps.kruise.io/v1alpha1 CloneSet", "template: @", "app: w", 1),
        ("apps.kruise.io/v1beta1 StatefulSet", "replicas: 3, template: @", "app: w", 3),
        ("example.org/v1 Pair", "leaderTemplate: @, groups: [{template: @}]", "app: w", 2),
        (
            "apps/v1 StatefulSet",
            "replicas: 3, template: @",
            "statefulset.kubernetes.io/pod-name: w-2",
            1,
        ),
        ("apps/v1 StatefulSet", "template: @", "statefulset.kubernetes.io/pod-name: w-1", 0),
        (
            "apps/v1 StatefulSet",
            "ordinals: {start: 7}, template: @",
            "apps.kubernetes.io/pod-index: '7'",
            1,
        ),
        ("apps/v1 StatefulSet", "replicas: 2147483647, template: @", "app: w", 100),
        (
            "apps/v1 StatefulSet",
            "replicas: 150, template: @",
            "apps.kubernetes.io/pod-index: '149'",
            1,
        ),
        (
            "apps/v1 StatefulSet",
            "replicas: 150, template: @",
            "apps.kubernetes.io/pod-index: '150'",
            0,
        ),
        (
            "apps/v1 StatefulSet",
            "replicas: 150, template: @",
            "statefulset.kubernetes.io/pod-name: w-120",
            1,
        ),
        ("v1 DeploymentConfig", "template: @", "deployment: w-made-up", 1),
        (
            "serving.knative.dev/v1 Service",
            "template: @",
            "app: w, serving.knative.dev/revision: w-made-up",
            1,
        ),
        ("batch/v1 Job", "template: @", "job-name: w, batch.kubernetes.io/job-name: w", 1),
        ("batch/v1 Job", "manualSelector: true, template: @", "job-name: w", 0),
        ("batch/v1 Job", indexed, "batch.kubernetes.io/job-completion-index: '1'", 1),
        ("batch/v1 CronJob", "jobTemplate: {spec: {template: @}}", "job-name: w", 0),
    ] {
        let got = selected(&workload(kind, spec), selector);
        assert_eq!(got, vec!["shop/w"; count], "{kind}: {spec}");
    }
}

#[test]
fn a_template_that_nothing_runs_makes_no_pod() {
    let amendment = "podTemplate: {metadata: {labels: {app: w}}, spec: {containers: [{name: c}]}}";
    for (kind, spec) in [
        ("kyverno.io/v1 Policy", "rules: [{validate: {pattern: {spec: {template: @}}}}]"),
        ("helm.toolkit.fluxcd.io/v2 HelmRelease", "values: {podTemplate: @}"),
        ("example.org/v1 Bundle", "objects: [{apiVersion: apps/v1, spec: {template: @}}]"),
        ("example.org/v1 Database", amendment),
    ] {
        assert_eq!(selected(&workload(kind, spec), "app: w"), [""; 0], "{kind}");
    }
}

#[test]
fn a_rollout_runs_the_template_that_it_refers_to() {
    let spec = "workloadRef: {kind: Deployment, name: w}, selector: {matchLabels: {tier: t}}";
    let rollout = workload("argoproj.io/v1alpha1 Rollout", spec);
    let lender = workload("apps/v1 Deployment", "replicas: 0, template: @");
    assert_eq!(selected(&(lender + &rollout), "app: w"), ["shop/w"]);
    assert_eq!(selected(&rollout, "tier: t"), ["shop/w"]);
}

#[test]
fn a_custom_workload_whose_pods_are_in_the_input_needs_no_stand_in() {
    let owned = |name: &str, labels: &str, owner: &str| {
        let metadata = format!("labels: {{app: w, {labels}}}, ownerReferences: [{{{owner}}}]");
        object("v1", "Pod", name, &metadata, "spec: {containers: []}")
    };
    let hash = "rollouts-pod-template-hash: 5d9";
    for (kind, labels, owner) in [
        ("apps.kruise.io/v1alpha1 CloneSet", "", "kind: CloneSet, name: w"),
        ("argoproj.io/v1alpha1 Rollout", hash, "kind: ReplicaSet, name: w-5d9"),
    ] {
        let input = workload(kind, "template: @") + &owned("shop/real", labels, owner);
        assert_eq!(selected(&input, "app: w"), ["shop/real"], "{kind}");
    }
    let reach = piped("reach -f - -o json", &owned("shop/etcd", "", "kind: Node, name: n"));
    assert!(reach.stdout.contains("shop/etcd") && !reach.stdout.contains("shop/n"), "{reach:?}");
}

#[test]
fn the_cases_of_replicas_headless_services_and_host_ports_hold() {
    for case in ["replicas", "host-ports"] {
        let run = run_in(ROOT, &format!("test -f tests/cases/workloads/{case}.yaml"));
        assert_eq!(run.code, 0, "{run:?}");
    }
}

#[test]
fn a_port_may_be_left_out_only_where_there_is_one() {
    let input = pod("shop/web")
        + &service("shop/dns", "ports: [{name: a, port: 53}, {name: b, port: 53, protocol: UDP}]");
    piped("explain -f - --from shop/web --to svc:shop/dns", &input)
        .refused(&["svc:shop/dns:53, svc:shop/dns:53/udp"]);
}

#[test]
fn reach_and_diff_show_what_replicas_may_send_each_other() {
    let own = |list: &serde_json::Value| edges(list).contains(&"shop/w > shop/w: all".into());
    let scaled = |kind, count| workload(kind, &format!("replicas: {count}, template: @"));
    for kind in ["apps/v1 Deployment", "apps/v1 StatefulSet"] {
        for count in [1, 2] {
            let reach = piped("reach -f - -o json", &scaled(kind, count));
            assert_eq!(own(&reach.json()["edges"]), count == 2, "{kind} of {count}");
        }
        let closed = scaled(kind, 2) + &policy("shop/deny", "podSelector: {}");
        let files = folder(&[("old.yaml", &scaled(kind, 2)), ("new.yaml", &closed)]);
        assert!(own(&run_in(&files, "diff old.yaml new.yaml -o json").json()["closed"]), "{kind}");
    }
}
