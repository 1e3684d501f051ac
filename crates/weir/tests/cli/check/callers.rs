//! The callers that manifests declare.

use super::{Case, DNS, annotated, into, out_of};
use crate::manifests::*;

fn from(peer: &str) -> String {
    into("db", &format!("{{from: [{{{peer}}}]}}"))
}

pub fn webhook(reference: &str) -> String {
    let hook = "name: a.example.com, admissionReviewVersions: [v1], sideEffects: None";
    let body = format!("webhooks: [{{{hook}, clientConfig: {{service: {{{reference}}}}}}}]");
    object("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "hook", "", &body)
}

fn by_api_server() -> Vec<Case> {
    let db = "namespace: shop, name: db, port: 80";
    let (hook, inside) = (webhook(db), from("podSelector: {}"));
    let api = object(
        "apiregistration.k8s.io/v1",
        "APIService",
        "v1.example.com",
        "",
        &format!("spec: {{service: {{{db}}}}}"),
    );
    let crd = |strategy: &str| {
        let spec = format!(
            "spec: {{conversion: {{strategy: {strategy}, webhook: {{clientConfig: {{service: {{{db}}}}}}}}}}}"
        );
        object("apiextensions.k8s.io/v1", "CustomResourceDefinition", "as.example.com", "", &spec)
    };
    vec![
        ("a webhook is shut", hook.clone() + &inside, "error caller-blocked"),
        ("an APIService is shut", api + &inside, "error caller-blocked"),
        ("a conversion is shut", crd("Webhook") + &inside, "error caller-blocked"),
        ("no conversion", crd("None") + &inside, ""),
        (
            "a webhook for every pod",
            hook.clone() + &from("namespaceSelector: {}"),
            "note caller-blocked",
        ),
        ("a webhook for anyone", hook.clone() + &into("db", "{ports: [{port: http}]}"), ""),
        ("a webhook for a block", hook.clone() + &from("ipBlock: {cidr: 192.168.50.0/24}"), ""),
        ("a webhook without policy", hook, ""),
        ("a webhook's default port", webhook("namespace: shop, name: db"), "error caller-blocked"),
        ("a webhook elsewhere", webhook("namespace: far, name: db") + &inside, ""),
    ]
}

fn by_proxies() -> Vec<Case> {
    let ingress = |port: &str| {
        let path = format!(
            "{{path: /, pathType: Prefix, backend: {{service: {{name: db, port: {{{port}}}}}}}}}"
        );
        object(
            "networking.k8s.io/v1",
            "Ingress",
            "shop/db",
            "",
            &format!("spec: {{rules: [{{http: {{paths: [{path}]}}}}]}}"),
        )
    };
    let route = |kind: &str, key: &str, parent: &str, backend: &str| {
        let spec = format!(
            "spec: {{parentRefs: [{{name: main, {parent}}}], rules: [{{backendRefs: [{{name: db, port: 80, {backend}}}]}}]}}"
        );
        object("gateway.networking.k8s.io/v1", kind, key, "", &spec)
    };
    let openshift = |port: &str| {
        object(
            "route.openshift.io/v1",
            "Route",
            "shop/db",
            "",
            &format!("spec: {{to: {{kind: Service, name: db}}, {port}}}"),
        )
    };
    let (plain, inside, edge) = (ingress("number: 80"), from("podSelector: {}"), "namespace: edge");
    let far = "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: far}}";
    let deny = admin(
        "a",
        1,
        "ingress: [{action: Deny, from: [{namespaces: {}}], protocols: [{tcp: {destinationPort: {number: 8080}}}]}]",
    );
    let controller = pod_with("shop/proxy", "app.kubernetes.io/name: traefik", "");
    let crowd = String::from_iter((0..120).map(|at| pod(&format!("shop/a{at}"))));
    let mut cases = vec![
        ("an Ingress is shut", plain.clone() + &inside, "warning caller-blocked"),
        (
            "an Ingress is shut from above",
            plain.clone() + &deny + &from(far),
            "warning caller-blocked",
        ),
        (
            "an Ingress is silenced",
            annotated(plain.clone(), "weir.dev/ignore: caller-blocked") + &inside,
            "",
        ),
        (
            "a controller that may not call out",
            plain.clone() + &controller + &out_of("proxy", DNS),
            "note caller-blocked",
        ),
        (
            "a controller that may",
            plain.clone()
                + &controller
                + &out_of("proxy", &format!("{DNS}, {{ports: [{{port: 8080}}]}}")),
            "",
        ),
        ("a controller in a crowd", plain.clone() + &inside + &crowd + &pod("shop/traefik"), ""),
        ("a controller elsewhere", plain.clone() + &from(far), ""),
        ("a controller next door", plain.clone() + &inside + &pod("shop/traefik"), ""),
        (
            "some pod elsewhere",
            plain.clone() + &pod("far/x") + &from(&format!("{far}, {}", app("x"))),
            "note caller-blocked",
        ),
        ("a load balancer", plain + &from("ipBlock: {cidr: 192.0.2.0/24}"), ""),
        (
            "a misspelt Service",
            ingress("number: 80").replace("{name: db, port", "{name: ddb, port"),
            "warning caller-blocked",
        ),
        (
            "a Service from elsewhere",
            ingress("number: 80").replace("{name: db, port", "{name: pg, port"),
            "",
        ),
        ("no such Service port", ingress("name: web"), "warning caller-blocked"),
        ("the target port", ingress("number: 8080"), "note caller-blocked"),
        ("an action of the AWS controller", ingress("name: use-annotation"), ""),
        (
            "a route from afar",
            route("HTTPRoute", "far/r", edge, "namespace: shop") + &inside,
            "warning caller-blocked",
        ),
        (
            "a Gateway next door",
            route("HTTPRoute", "shop/r", "", "") + &inside,
            "note caller-blocked",
        ),
        ("a route of a mesh", route("HTTPRoute", "shop/r", "kind: Service", "") + &inside, ""),
        ("a backend without weight", route("HTTPRoute", "shop/r", edge, "weight: 0") + &inside, ""),
        (
            "a backend of another kind",
            route("HTTPRoute", "shop/r", edge, "kind: Backend") + &inside,
            "",
        ),
        (
            "a UDPRoute",
            service("far/db", "selector: {app: db}, ports: [{port: 80, protocol: UDP}]")
                + &pod("far/db").replace("8080", "80, protocol: UDP")
                + &policy(
                    "far/p",
                    "podSelector: {}, ingress: [{ports: [{port: 80}]}, {from: [{podSelector: {}}], ports: [{protocol: UDP}]}]",
                )
                + &route("UDPRoute", "far/r", edge, ""),
            "warning caller-blocked",
        ),
        ("a Route is shut", openshift("") + &inside, "warning caller-blocked"),
        (
            "a Route's port is shut",
            openshift("port: {targetPort: 8080}") + &inside,
            "warning caller-blocked",
        ),
        ("a Route is open", openshift("") + &from(far), ""),
    ];
    for kind in ["HTTPRoute", "GRPCRoute", "TCPRoute", "TLSRoute"] {
        cases.push((kind, route(kind, "shop/r", edge, "") + &inside, "warning caller-blocked"));
    }
    cases
}

fn by_scrapers() -> Vec<Case> {
    let monitor = |kind: &str, key: &str, spec: &str| {
        let spec = format!("spec: {{selector: {{matchLabels: {{app: api}}}}, {spec}}}");
        object("monitoring.coreos.com/v1", kind, key, "", &spec)
    };
    let api = pod("shop/api").replace("8080}", "8080}, {name: metrics, containerPort: 9090}")
        + &object(
            "v1",
            "Service",
            "shop/api",
            "labels: {app: api}",
            "spec: {selector: {app: api}, ports: [{name: prom, port: 90, targetPort: metrics}]}",
        );
    let with = |peer: &str| {
        api.clone() + &into("api", &format!("{{from: [{{{peer}}}], ports: [{{port: metrics}}]}}"))
    };
    let shut = api.clone() + &into("api", "{ports: [{port: http}]}");
    let by_service = monitor("ServiceMonitor", "shop/m", "endpoints: [{port: prom}]");
    let by_pod = |key, rest: &str| {
        monitor("PodMonitor", key, &format!("podMetricsEndpoints: [{{port: metrics}}], {rest}"))
    };
    let (both, unreachable) =
        ("warning caller-blocked, warning service-unreachable", "warning service-unreachable");
    vec![
        ("a ServiceMonitor is shut", shut.clone() + &by_service, both),
        (
            "by the pod's port",
            shut.clone() + &monitor("ServiceMonitor", "shop/m", "endpoints: [{targetPort: 9090}]"),
            both,
        ),
        ("a PodMonitor is shut", shut.clone() + &by_pod("shop/m", ""), both),
        (
            "a monitor of every namespace",
            shut.clone() + &by_pod("far/m", "namespaceSelector: {any: true}"),
            both,
        ),
        (
            "a monitor of this namespace",
            shut.clone() + &by_pod("far/m", "namespaceSelector: {matchNames: [shop]}"),
            both,
        ),
        ("a monitor of another namespace", shut.clone() + &by_pod("far/m", ""), unreachable),
        (
            "a scrape that is sent elsewhere",
            shut + &monitor(
                "ServiceMonitor",
                "shop/m",
                "endpoints: [{port: prom, relabelings: [{targetLabel: __address__}]}]",
            ),
            unreachable,
        ),
        (
            "an operator's Prometheus",
            with(&app("prometheus")) + &by_service,
            "note unmatched-selector",
        ),
        ("only its neighbours", with("podSelector: {}") + &by_service, "note caller-blocked"),
        ("every namespace", with("namespaceSelector: {}") + &by_service, ""),
    ]
}

fn by_pods() -> Vec<Case> {
    let client = |key: &str, variable: &str, value: &str| {
        let env = format!("env: [{{name: {variable}, value: '{value}'}}]");
        pod(key).replace("ports: [{name: http, containerPort: 8080}]", &env)
    };
    let (for_web, url) = (from(&app("web")), "postgres://u:p@db.shop.svc:80/x");
    let ring = |replicas: u8, rules: &str| {
        let template = "metadata: {labels: {app: ring}}, spec: {containers: [{name: c}]}";
        let spec = format!(
            "spec: {{replicas: {replicas}, serviceName: peers, selector: {{matchLabels: {{app: ring}}}}, template: {{{template}}}}}"
        );
        object("apps/v1", "StatefulSet", "lab/ring", "", &spec)
            + &service("lab/peers", "clusterIP: None, selector: {app: ring}, ports: [{port: 7000}]")
            + &policy("lab/ring", &format!("{}, ingress: [{rules}]", app("ring")))
    };
    let among = format!("{{from: [{{{}}}], ports: [{{port: 7000}}]}}", app("ring"));
    vec![
        ("a client is refused", client("shop/job", "DB", url) + &for_web, "warning client-blocked"),
        (
            "a client from afar",
            client("far/job", "DB_HOST", "db.shop") + &for_web,
            "warning client-blocked",
        ),
        ("a namesake afar", client("far/job", "DB_HOST", "db") + &for_web, ""),
        (
            "a client may not leave",
            client("shop/job", "DB", "db:80") + &out_of("job", DNS),
            "warning client-blocked",
        ),
        ("a client is let in", client("shop/job", "DB", url) + &from(&app("job")), ""),
        (
            "a variable that all have",
            client("shop/job", "DB", url) + &client("shop/api", "DB", url) + &from(&app("api")),
            "note client-blocked",
        ),
        ("a word that is no host", client("shop/job", "DB_NAME", "db") + &for_web, ""),
        (
            "a pod's own Service",
            client("shop/twin", "SELF", url)
                .replace("app: twin", "app: db")
                .replace("env:", "ports: [{containerPort: 8080}], env:")
                + &for_web,
            "note unprotected-workload",
        ),
        ("replicas are parted", ring(3, "{ports: [{port: 80}]}"), "warning replicas-blocked"),
        ("replicas may talk", ring(3, &among), ""),
        ("a lone replica", ring(1, "{ports: [{port: 80}]}"), "note service-unreachable"),
        (
            "a port for clients",
            ring(3, "{from: [{ipBlock: {cidr: 192.0.2.0/24}}]}"),
            "note replicas-blocked",
        ),
        (
            "one replica by name",
            ring(3, &among) + &client("lab/job", "SEED", "ring-0.peers:7000"),
            "warning client-blocked",
        ),
    ]
}

fn by_flags_and_config_maps() -> Vec<Case> {
    let job = |fields: &str| {
        pod("shop/job").replace("ports: [{name: http, containerPort: 8080}]", fields)
            + &from(&app("web"))
    };
    let map =
        |key: &str, data: &str| object("v1", "ConfigMap", key, "", &format!("data: {{{data}}}"));
    let config = map("shop/a", "DB_HOST: db, OTHER: 'x'") + &map("shop/b", "DB_HOST: ''");
    let (all, blocked) = ("envFrom: [{configMapRef: {name: a}}]", "warning client-blocked");
    let one = |variable: &str, key: &str| {
        let source = format!("valueFrom: {{configMapKeyRef: {{name: a, key: {key}}}}}");
        job(&format!("env: [{{name: {variable}, {source}}}]")) + &config
    };
    let served = pod_with("shop/twin", "", "")
        .replace("app: twin", "app: db")
        .replace("ports:", &format!("{all}, ports:"));
    let gossip = |replicas: u8, flag: &str| {
        let container = format!("{{name: c, args: ['-{flag}=dns+peers.lab.svc:7946']}}");
        let template =
            format!("metadata: {{labels: {{app: ring}}}}, spec: {{containers: [{container}]}}");
        let spec = format!(
            "spec: {{replicas: {replicas}, selector: {{matchLabels: {{app: ring}}}}, template: {{{template}}}}}"
        );
        object("apps/v1", "Deployment", "lab/ring", "", &spec)
            + &service("lab/peers", "clusterIP: None, selector: {app: ring}, ports: [{port: 7946}]")
            + &policy("lab/ring", &format!("{}, ingress: [{{ports: [{{port: 80}}]}}]", app("ring")))
    };
    vec![
        ("a whole ConfigMap", job(all) + &config, blocked),
        ("a ConfigMap elsewhere", job(all) + &map("far/a", "DB_HOST: db"), ""),
        ("overridden by env", job(&format!("{all}, env: [{{name: DB_HOST}}]")) + &config, ""),
        (
            "overridden by a later ConfigMap",
            job("envFrom: [{configMapRef: {name: a}}, {configMapRef: {name: b}}]") + &config,
            "",
        ),
        (
            "kept apart by a prefix",
            job("envFrom: [{configMapRef: {name: a}}, {configMapRef: {name: b}, prefix: B_}]")
                + &config,
            blocked,
        ),
        (
            "a ConfigMap that the server has too",
            job(all) + &config + &served,
            "note client-blocked, note unprotected-workload",
        ),
        ("one key", one("DB", "DB_HOST"), blocked),
        ("another key", one("DB", "OTHER"), ""),
        ("a key for a list of exceptions", one("NO_PROXY", "DB_HOST"), ""),
        (
            "replicas that join each other",
            gossip(3, "join"),
            "note service-unreachable, warning client-blocked",
        ),
        ("one that has nobody to join", gossip(1, "join"), "note service-unreachable"),
        ("replicas that know their name", gossip(3, "name"), "note service-unreachable"),
        ("a flag", job("args: ['--store=db:80']"), blocked),
        ("a flag and its value", job("command: [run, --store], args: ['http://db']"), blocked),
        ("the names for a certificate", job("args: ['--host=db,db.shop.svc']"), ""),
        ("a script", job("command: [sh, -c, 'echo see http://db']"), ""),
    ]
}

pub fn cases() -> Vec<Case> {
    [by_api_server(), by_proxies(), by_scrapers(), by_pods(), by_flags_and_config_maps()].concat()
}
