use weir_model::trace::{Origin, resolve};
use weir_model::*;

use crate::build::*;

/// As a live snapshot is: not completed.
fn snapshot() -> Cluster {
    let api = |name, node, address| Pod {
        labels: [("pod-template-hash", "5d9")].into_iter().collect(),
        ..owned(pod(name, node, address), Some(WorkloadKind::ReplicaSet), "api-5d9")
    };
    let more: [Object; 9] = [
        Node { local_addresses: ips("192.0.2.1"), ..node("d", "172.18.0.4 fd00::4", "") }.into(),
        Pod { host_network: true, ..pod("host", "b", "172.18.0.2") }.into(),
        Pod { ready: false, ..api("api-5d9-a", "a", "10.244.1.30") }.into(),
        api("api-5d9-b", "b", "10.244.2.30").into(),
        pod("pending", "", "").into(),
        Pod { finished: true, ..pod("done", "a", "10.244.1.40") }.into(),
        service("web", "fd00:96::1 10.96.0.1").into(),
        service("six", "fd00:96::2").into(),
        Service { headless: true, selector: Labels::default(), ..service("bare", "") }.into(),
    ];
    three_nodes().into_iter().chain(more).collect()
}

#[test]
fn names_mean_their_first_address_in_a_family_that_both_ends_have() {
    let cluster = snapshot();
    for (text, want) in [
        ("ns/client-a ns/web-b:80", "client-a a 10.244.1.20 10.244.2.10:80"),
        ("10.244.1.20 node:b:80 c", "client-a a 10.244.1.20 172.18.0.2:80"),
        ("ns/client-a svc:ns/web:80", "client-a a 10.244.1.20 10.96.0.1:80"),
        ("node:d svc:ns/web:80", "node d fd00::4 [fd00:96::1]:80"),
        ("ns/host ns/web-a:80", "node b 172.18.0.2 10.244.1.10:80"),
        ("172.18.0.2 ns/host:80", "node b 172.18.0.2 172.18.0.2:80"),
        ("node:d 192.0.2.1:80", "node d 192.0.2.1 192.0.2.1:80"),
        ("node:a 127.0.0.1:80", "node a 127.0.0.1 127.0.0.1:80"),
        ("ns/api ns/api-5d9:80", "api-5d9-b b 10.244.2.30 10.244.1.30:80"),
        ("ns/api node:a:80 a", "api-5d9-a a 10.244.1.30 172.18.0.1:80"),
        ("203.0.113.9 10.96.0.1:80", "outside a 203.0.113.9 10.96.0.1:80"),
        ("203.0.113.9 192.0.2.1:80", "outside d 203.0.113.9 192.0.2.1:80"),
        ("203.0.113.9 192.0.2.1:80 b", "outside b 203.0.113.9 192.0.2.1:80"),
        ("10.244.1.40 node:c:80", "outside c 10.244.1.40 172.18.0.3:80"),
    ] {
        let flow = resolve(&cluster, &query(text)).unwrap();
        let who = match &flow.origin {
            Origin::Pod(key) => key.name.as_str(),
            Origin::Node => "node",
            Origin::Outside => "outside",
        };
        assert_eq!(format!("{who} {} {} {}", flow.node, flow.source, flow.target), want, "{text}");
    }
}

#[test]
fn an_error_says_what_there_is() {
    let cluster = snapshot();
    for (text, want) in [
        ("ns/cleint-a node:a:80", "no pod or workload ns/cleint-a; did you mean ns/client-a?"),
        ("default/api node:a:80", "did you mean ns/api?"),
        ("node:a ns/six:80", "only a Service; as a target, write svc:ns/six:PORT"),
        ("node:a svc:ns/wbe:80", "no Service ns/wbe; did you mean ns/web?"),
        ("node:a svc:ns/payments:80", "the input has ns/bare, ns/six, ns/web"),
        ("node:worker node:a:80", "no node worker; the input has a, b, c, d"),
        ("203.0.113.9 node:a:80 worker", "no node worker"),
        ("node:a svc:ns/bare:80", "Service ns/bare is headless"),
        ("node:a svc:ns/six:80", "node:a has no IPv6 address"),
        ("ns/pending node:a:80", "has no address yet"),
        ("node:a ns/done:80", "has finished"),
        ("127.0.0.1 node:a:80", "does not say who is calling"),
    ] {
        let error = resolve(&cluster, &query(text)).unwrap_err().to_string();
        assert!(error.contains(want), "{text}: {error}");
    }
    let error = resolve(&Cluster::default(), &query("203.0.113.9 192.0.2.1:80")).unwrap_err();
    assert!(error.to_string().contains("there is no node"));
}
