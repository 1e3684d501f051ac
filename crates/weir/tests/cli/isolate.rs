use serde_json::json;
use weir_agent::api::monitor::{End, FlowEvent};

use crate::manifests::*;
use crate::{Run, command, piped};

fn flows(lines: &[(&str, &str, &str)]) -> String {
    let lines = lines
        .iter()
        .map(|(from, to, expect)| format!("- {{from: '{from}', to: '{to}', expect: {expect}}}\n"));
    object(
        "weir.dev/v1alpha1",
        "FlowTest",
        "needs",
        "",
        &format!("flows:\n{}", String::from_iter(lines)),
    )
}

fn shop() -> String {
    let db = service("shop/db", "selector: {app: db}, ports: [{port: 80, targetPort: http}]");
    [
        pod("shop/web"),
        pod("shop/db"),
        pod("shop/other"),
        pod_with("kube-system/coredns", "k8s-app: kube-dns", ""),
        db,
    ]
    .concat()
}

fn reach_of(chosen: &str, input: &str) -> Vec<String> {
    edges(&piped(&format!("reach -f - -o json {chosen}"), input).json()["edges"])
}

#[test]
fn a_virtual_cluster_gets_what_it_needs_and_nothing_else() {
    let cluster = std::fs::read_to_string(format!("{ROOT}/examples/virtual-cluster.yaml")).unwrap();
    let run =
        piped("isolate tenant-a tenant-b --group-by release --group-by managed-by -f -", &cluster);
    assert_eq!((run.code, run.stderr.as_str()), (0, ""));
    let newcomer = pod("tenant-a/newcomer");
    let together = cluster + &run.stdout + &newcomer;
    let dns = "kube-system/coredns: tcp 53-53 udp 53-53";
    let plane = |own: &str, other: &str| {
        [
            "192.168.50.10/32: tcp 6443-6443",
            dns,
            &format!("tenant-a/{other}: tcp 2379-2379"),
            "tenant-a/web: tcp 8080-8080",
        ]
        .map(|to| format!("tenant-a/{own} > {to}"))
    };
    let work = [dns, "tenant-a/api: tcp 8443-8443", "tenant-a/etcd: tcp 8443-8443"]
        .map(|to| format!("tenant-a/web > {to}"));
    assert_eq!(
        reach_of("--in-namespace tenant-a", &together),
        [&plane("api", "etcd")[..], &plane("etcd", "api"), &work].concat()
    );
    assert_eq!((piped("test -f -", &together).code, piped("check -f -", &together).code), (0, 0));
}

#[test]
fn rules_name_the_backends_port_and_only_the_chosen_are_isolated() {
    let input = shop()
        + &flows(&[
            ("shop/web", "svc:shop/db:80", "allow"),
            ("192.0.2.7", "shop/db:9187", "allow"),
        ]);
    for format in ["text", "json"] {
        let policies = piped(&format!("isolate shop/db -f - -o {format}"), &input).stdout;
        let together = format!("{input}---\n{policies}");
        assert_eq!(
            reach_of("--workload shop/db", &together),
            [
                "192.0.2.7/32 > shop/db: tcp 9187-9187",
                "shop/db > kube-system/coredns: tcp 53-53 udp 53-53",
                "shop/web > shop/db: tcp 8080-8080"
            ]
        );
        assert!(
            reach_of("--workload shop/web", &together)
                .contains(&"shop/web > shop/other: all".into())
        );
    }
}

fn seen(verdict: &str, from: &str, port: Option<u16>) -> String {
    let end =
        |pod: &str, port| End { ip: [10, 9, 9, 9].into(), port, pod: Some(pod.into()), node: None };
    let flow_event = FlowEvent {
        icmp: None,
        verdict: verdict.into(),
        protocol: port.map_or("icmp", |_| "tcp").into(),
        from: end(from, Some(40_000)),
        to: end("shop/db", port),
        time: String::new(),
        node: String::new(),
        reason: None,
        service: None,
        orig_dst: None,
        policies: Vec::new(),
        message: None,
    };
    serde_json::to_string(&flow_event).unwrap() + "\n"
}

#[test]
fn flows_that_the_monitor_saw_count_unless_they_were_stopped() {
    let template = "spec: {template: {metadata: {labels: {app: job}}, spec: {containers: []}}}";
    let input = shop() + &object("apps/v1", "Deployment", "shop/job", "", template);
    let lines = [
        seen("would-drop", "shop/web", Some(5432)),
        seen("allow", "shop/job-5d9f-x2k4q", Some(9187)),
        r#"{"skipped": {"kernel": 3, "agent": 0}}"#.to_owned() + "\n",
        seen("drop", "shop/other", Some(22)),
        seen("allow", "shop/other", None),
    ];
    let files = folder(&[("shop.yaml", &input)]);
    let isolate = |lines: &str| {
        Run::of(command("isolate shop/db -f shop.yaml --flows -", lines).current_dir(&files))
    };
    let together = input + &isolate(&lines.concat()).stdout;
    assert_eq!(
        reach_of("--workload shop/db --direction ingress", &together),
        ["shop/job > shop/db: tcp 9187-9187", "shop/web > shop/db: tcp 5432-5432"]
    );
    assert!(isolate(&lines.concat()).stderr.contains("the monitor skipped flows"));
    isolate("allow shop/web").refused(&["<stdin>:1", "this is no flow"]);
    isolate(&format!("\n{}", seen("allow", "shop/wed", Some(1))))
        .refused(&["<stdin>:2", "shop/wed"]);
}

#[test]
fn nothing_is_printed_that_the_proof_refutes() {
    let needed = ("shop/web", "shop/db:8080", "allow");
    for (extra, wanted) in [
        (
            flows(&[needed, ("shop/web", "shop/other:1", "drop")]),
            "shop/web -> shop/other:1 must not work",
        ),
        (
            flows(&[needed])
                + &policy("shop/mute", &format!("{}, policyTypes: [Egress]", app("web"))),
            "must work, but its verdict would be drop (egress-policy)",
        ),
        (
            flows(&[needed])
                + &policy(
                    "shop/wide",
                    &format!("podSelector: {{}}, ingress: [{{from: [{{{}}}]}}]", app("future")),
                ),
            "shop/wide, ingress rule 1 allows more",
        ),
    ] {
        let run = piped("isolate shop/db -f -", &(shop() + &extra));
        assert!(run.code == 1 && run.stdout.is_empty() && run.stderr.contains(wanted), "{run:?}");
    }
}

#[test]
fn a_selector_never_takes_in_another_workload() {
    let twin = |labels: &str| {
        object("v1", "Pod", "shop/twin", &format!("labels: {{{labels}}}"), "spec: {containers: []}")
    };
    let input = shop() + &flows(&[("shop/web", "shop/db:8080", "allow")]);
    piped("isolate shop/db -f -", &(input.clone() + &twin("app: web")))
        .refused(&["no label tells shop/web from shop/twin"]);
    let input = input + &twin("app: web, 'no': '1'");
    let together = input.clone() + &piped("isolate shop/db -f -", &input).stdout;
    assert_eq!(
        reach_of("--workload shop/db --direction ingress", &together),
        ["shop/web > shop/db: tcp 8080-8080"]
    );
}

#[test]
fn dns_is_allowed_where_a_redirect_sends_it() {
    let input = shop() + &dns_cache() + &flows(&[("shop/web", "shop/db:8080", "allow")]);
    let together = input.clone() + &piped("isolate shop/db -f -", &input).stdout;
    assert!(
        reach_of("--workload shop/db", &together)
            .contains(&"shop/db > kube-system/cache: tcp 8080-8080 udp 8080-8080".into())
    );
}

/// Isolates the two pods behind a load balancer, given lines as `node from-ip from-pod from-node`,
/// each of a flow to `shop/web-1`, with `-` for what the agent does not know.
fn isolate_web(lines: &[&str]) -> Run {
    let line = |line: &&str| {
        let words = Vec::from_iter(line.split(' ').map(|word| Some(word).filter(|it| *it != "-")));
        let from = json!({"ip": words[1], "port": 40000, "pod": words[2], "node": words[3]});
        let to = json!({"ip": "10.244.1.13", "port": 8080, "pod": "shop/web-1"});
        let seen = json!({"node": words[0], "verdict": "allow", "protocol": "tcp", "from": from, "to": to});
        format!("{seen}\n")
    };
    let words = "isolate shop -f tests/offline/isolate-recording/app.yaml --group-by app --flows -";
    Run::of(command(words, &String::from_iter(lines.iter().map(line))).current_dir(ROOT))
}

#[test]
fn no_address_among_the_pods_is_pinned_and_no_probe_gets_a_rule() {
    for (case, lines, code, says) in [
        ("a pod that has gone", &["n1 10.244.2.9 - -"][..], 1, "# Not proven"),
        ("one of a node that has gone", &["n1 10.244.7.9 - -"], 1, "# Not proven"),
        ("one that the input has", &["n1 10.244.2.13 - -"], 0, "# Proven: 1 flow"),
        (
            "one that its own node names",
            &["n1 10.244.2.9 - -", "n2 10.244.2.9 shop/web-2 -"],
            0,
            "# Proven: 1 flow",
        ),
        ("a probe from the gateway", &["n1 10.244.1.1 - n1"], 0, "# Left out: 1 flow"),
        ("a probe from the node's address", &["n1 172.18.0.11 - n1"], 0, "# Left out: 1 flow"),
    ] {
        let run = isolate_web(lines);
        let holds = run.code == code && run.stdout.contains(says) && !run.stdout.contains("cidr");
        assert!(holds, "{case}: {run:?}");
    }
    assert!(isolate_web(&["n1 172.18.0.12 - n2"]).stdout.contains("172.18.0.12/32"));
}

#[test]
fn snat_is_not_proven_without_the_nodes() {
    let run =
        piped("isolate shop/db -f -", &(shop() + &flows(&[("192.0.2.7", "svc:shop/db", "allow")])));
    assert!(
        run.code == 1
            && run.stdout.contains("# Not proven")
            && run.stderr.contains("add the Nodes"),
        "{run:?}"
    );
}

#[test]
fn what_is_written_for_replicas_headless_services_and_host_ports_passes_their_tests() {
    let case = |name: &str| {
        let text =
            std::fs::read_to_string(format!("{ROOT}/tests/cases/workloads/{name}.yaml")).unwrap();
        let is_kept = |part: &&str| !part.contains("NetworkPolicy") && !part.contains("FlowTest");
        String::from_iter(text.split_inclusive("---\n").filter(is_kept))
    };
    let replicas = [
        ("shop/single", "shop/single:1", "allow"),
        ("shop/ring", "svc:shop/ring", "allow"),
        ("shop/pair", "shop/pair:1", "drop"),
        ("shop/pair", "svc:shop/ring", "drop"),
    ];
    let host_ports =
        [("shop/near", "node:node-a:80", "allow"), ("shop/far", "node:node-a:90", "allow")];
    for input in [case("replicas") + &flows(&replicas), case("host-ports") + &flows(&host_ports)] {
        let run = piped("isolate shop -f -", &input);
        assert_eq!(run.code, 0, "{run:?}");
        assert_eq!(piped("test -f -", &(input + &run.stdout)).code, 0, "{run:?}");
    }
}

#[test]
fn the_proof_counts_the_vendors_policies() {
    let input = shop() + &flows(&[("shop/web", "shop/db:8080", "allow")]);
    let isolate = |more: String| piped("isolate shop/db -f -", &(input.clone() + &more));
    let from = |name: &str| {
        format!("[{{fromEndpoints: [{{matchLabels: {{app: {name}}}}}], {}}}]", to_port(8080))
    };
    let by_calico = |action: &str, name: &str| {
        let rule = format!("{{action: {action}, source: {{selector: app == '{name}'}}}}");
        calico("shop/p", &format!("order: 5, selector: app == 'db', ingress: [{rule}]"))
    };
    for (case, more, complaint) in [
        ("the same flow", cilium("shop/p", "db", &format!("ingress: {}", from("web"))), ""),
        ("a default deny", calico("shop/p", "selector: app == 'db'"), ""),
        (
            "Cilium allows more",
            cilium("shop/p", "db", &format!("ingress: {}", from("other"))),
            "allows more",
        ),
        ("Calico allows more", by_calico("Allow", "other"), "allows more"),
        (
            "Cilium denies it",
            cilium("shop/p", "db", &format!("ingressDeny: {}", from("web"))),
            "shop/web",
        ),
        ("Calico denies it", by_calico("Deny", "web"), "shop/web"),
    ] {
        let run = isolate(more);
        assert_eq!(run.code, i32::from(!complaint.is_empty()), "{case}: {run:?}");
        assert_eq!(run.stdout.starts_with("# Proven"), complaint.is_empty(), "{case}: {run:?}");
        assert!(run.stderr.contains(complaint), "{case}: {run:?}");
    }
}

#[test]
fn a_selector_outlasts_the_next_release() {
    let knative = "serving.knative.dev/revision: web, serving.knative.dev/service: s";
    let canary = pod_with("shop/canary", "version: v2", "").replace("app: canary", "app: web");
    for (labels, other, wanted) in [
        ("version: v1, tags.datadoghq.com/version: a1", "", "app: web"),
        ("deploymentconfig: web, deployment: web-3", "", "app: web, deploymentconfig: web"),
        (knative, "", "serving.knative.dev/service: s"),
        ("version: v1", &canary, "app: web, version: v1"),
    ] {
        let needs = flows(&[("shop/web", "192.0.2.1:80", "allow")]);
        let run =
            piped("isolate shop/web -f -", &(pod_with("shop/web", labels, "") + other + &needs));
        let wanted = format!("\n  podSelector: {{matchLabels: {{{wanted}}}}}");
        assert!(run.stdout.contains(&wanted), "{labels}: {run:?}");
    }
}

#[test]
fn snat_over_an_overlay_comes_from_the_tunnels() {
    for (annotation, wanted) in [
        ("flannel.alpha.coreos.com/backend-type: vxlan", &["10.244.1.0/32", "10.244.2.0/32"][..]),
        (
            "projectcalico.org/IPv4VXLANTunnelAddr: 10.244.@.64",
            &["10.244.1.64/32", "10.244.2.64/32"],
        ),
        ("flannel.alpha.coreos.com/backend-type: host-gw", &[]),
    ] {
        let rest = "spec: {podCIDR: 10.244.@.0/24}\nstatus: {addresses: [{type: InternalIP, address: 172.18.0.@}]}";
        let node = object("v1", "Node", "n@", &format!("annotations: {{{annotation}}}"), rest);
        let nodes = node.replace('@', "1") + &node.replace('@', "2");
        let input = shop() + &nodes + &flows(&[("192.0.2.7", "svc:shop/db", "allow")]);
        let run = piped("isolate shop/db -f -", &input);
        let blocks = run.stdout.split('"').filter(|it| it.starts_with("10.244."));
        assert_eq!((run.code, &Vec::from_iter(blocks)[..]), (0, wanted), "{run:?}");
        let check = piped("check -f -", &(input + &run.stdout));
        assert!(!check.stdout.contains("pod-range-block"), "{check:?}");
    }
}
