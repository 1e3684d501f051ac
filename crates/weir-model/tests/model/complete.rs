use std::collections::BTreeSet;

use weir_model::WorkloadKind::*;
use weir_model::complete::{Gaps, complete};
use weir_model::*;

use crate::build::*;

fn made_up(objects: impl IntoIterator<Item = Object>, workloads: &[Workload]) -> Cluster {
    complete(objects.into_iter().collect(), workloads.to_vec(), Gaps::MakeUp)
}

fn address(cluster: &Cluster, pod: &str) -> std::net::IpAddr {
    cluster.pod(&key(pod)).unwrap().ips[0]
}

#[test]
fn a_deployment_and_a_service_make_a_running_cluster() {
    let cluster = made_up([service("web", "").into()], &[workload(Deployment, "web")]);
    let trace = ask(&cluster, &Settings::default(), "node:node-1 svc:ns/web:80");
    let [backend] = &trace.backends[..] else { panic!("{trace:?}") };
    assert_eq!((backend.pod.clone(), backend.address.port()), (Some(key("web")), 8080));
    let all = [
        backend.address.ip(),
        cluster.service(&key("web")).unwrap().cluster_ips[0],
        cluster.node("node-1").unwrap().internal_ips[0],
    ];
    assert!(all.iter().all(|&ip| ip.is_ipv4() && cluster.is_made_up(ip)), "{all:?}");
}

#[test]
fn leaving_the_gaps_invents_no_node_or_address() {
    let objects = vec![
        service("web", "10.96.0.1").into(),
        service("db", "").into(),
        pod("web-a", "a", "10.0.0.1").into(),
    ];
    let cluster = complete(objects, vec![workload(Deployment, "web")], Gaps::Leave);
    assert_eq!(cluster.nodes().count(), 0);
    assert!(cluster.pod(&key("web")).unwrap().ips.is_empty());
    assert!(cluster.service(&key("db")).unwrap().cluster_ips.is_empty());
    let endpoints = cluster.slices_of(&key("web")).flat_map(|slice| &slice.endpoints);
    assert_eq!(endpoints.map(|endpoint| endpoint.ip).collect::<Vec<_>>(), ips("10.0.0.1"));
}

#[test]
fn a_workload_stands_in_only_where_its_pods_are_missing() {
    let child = |kind, name, of, parent| Workload::new(kind, owned(pod(name, "", ""), of, parent));
    let real = |kind, owner_ref| owned(pod("real", "a", ""), kind, owner_ref);
    let hashed = Pod {
        labels: [("pod-template-hash", "5d9")].into_iter().collect(),
        ..real(None, "web-5d9")
    };
    let (web, set) =
        (workload(Deployment, "web"), child(ReplicaSet, "web-1", Some(Deployment), "web"));
    let done = Pod { finished: true, ..real(Some(CronJob), "web") };
    // Each pod, as its key and its owner reference.
    for (case, pod, workloads, want) in [
        ("alone", None, vec![web.clone()], "web<web"),
        ("with its ReplicaSet", None, vec![web.clone(), set.clone()], "web<web"),
        ("an orphan", None, vec![set.clone()], "web-1<web-1"),
        ("with its pod", Some(real(Some(ReplicaSet), "web-1")), vec![web.clone(), set], "real<web"),
        (
            "no kinds",
            Some(real(None, "web")),
            vec![web.clone(), child(ReplicaSet, "web", None, "web")],
            "real<web",
        ),
        ("no ReplicaSet", Some(hashed), vec![web.clone()], "real<web"),
        ("only finished pods", Some(done), vec![workload(CronJob, "web")], "real<web web<web"),
        ("one name twice", None, vec![web, workload(Job, "web")], "web<web web-2<web"),
        ("on each node", None, vec![workload(DaemonSet, "log")], "log-a<log log-b<log"),
        (
            "a circle",
            Some(real(None, "x")),
            vec![child(Job, "x", None, "y"), child(Job, "y", None, "x")],
            "real<y",
        ),
    ] {
        let nodes = [node("a", "", "").into(), node("b", "", "").into()];
        let cluster = made_up(nodes.into_iter().chain(pod.map(Object::from)), &workloads);
        let pods = cluster
            .pods()
            .map(|pod| format!("{}<{}", pod.key.name, pod.owner_ref.as_ref().unwrap().name));
        assert_eq!(pods.collect::<Vec<_>>().join(" "), want, "{case}");
    }
}

#[test]
fn a_pod_goes_where_the_input_says_or_else_to_the_first_described_node() {
    let host = |pod| Pod { host_network: true, ..pod };
    let listed = Endpoint {
        pod: Some("listed".into()),
        node: Some("c".into()),
        ..Endpoint::at(ip("10.244.3.77"))
    };
    let cluster = cluster_with([
        pod("named", "0", "").into(),
        pod("ranged", "", "10.244.2.77").into(),
        host(pod("host", "", "172.18.0.3")).into(),
        host(pod("host-b", "b", "")).into(),
        host(pod("host-x", "x", "172.18.0.9")).into(),
        pod("free", "", "").into(),
        pod("listed", "", "").into(),
        slice("s", "web", vec![listed]).into(),
    ]);
    for (pod, want) in
        [("named", "0"), ("ranged", "b"), ("host", "c"), ("free", "a"), ("listed", "c")]
    {
        assert_eq!(cluster.pod(&key(pod)).unwrap().node.as_deref(), Some(want), "{pod}");
    }
    assert!(cluster.is_made_up(cluster.node("0").unwrap().internal_ips[0]));
    assert_eq!(cluster.node("x").unwrap().internal_ips, ips("172.18.0.9"));
    for (pod, want) in [("host-b", "172.18.0.2"), ("listed", "10.244.3.77")] {
        assert_eq!(address(&cluster, pod), ip(want));
        assert!(!cluster.is_made_up(ip(want)));
    }
}

#[test]
fn a_pod_range_is_filled_before_the_pool_and_no_address_is_given_twice() {
    let pods = (0..2000).map(|n| pod(&format!("p{n}"), "a", "").into());
    let given = [node("a", "", "10.0.0.0/29").into(), pod("given", "a", "10.0.0.3").into()];
    let cluster = made_up(pods.chain(given), &[]);
    let all: BTreeSet<_> = cluster.pods().map(|pod| pod.ips[0]).collect();
    assert_eq!(all.len(), 2001);
    let in_range = all.into_iter().filter(|ip| nets("10.0.0.0/29")[0].contains(ip));
    assert_eq!(in_range.collect::<Vec<_>>(), ips("10.0.0.2 10.0.0.3 10.0.0.4 10.0.0.5 10.0.0.6"));
}

#[test]
fn any_pod_range_gives_a_pod_an_address_and_its_node_one_outside_it() {
    for range in ["10.0.0.0/32", "255.255.255.252/30", "198.18.0.0/15", "fd00::/127", "ffff::/16"] {
        let cluster = made_up([node("a", "", range).into()], &[workload(Job, "web")]);
        assert!(cluster.is_made_up(address(&cluster, "web")), "{range}");
        assert!(!nets(range)[0].contains(&cluster.node("a").unwrap().internal_ips[0]), "{range}");
    }
}

#[test]
fn addresses_do_not_move_with_the_order_of_the_input_or_with_other_objects() {
    let objects = || [service("web", "").into(), service("db", "").into(), pod("p", "", "").into()];
    let (web, api) = (workload(Deployment, "web"), workload(Deployment, "api"));
    let both = made_up(objects(), &[web.clone(), api.clone()]);
    assert_eq!(both, made_up(objects().into_iter().rev(), &[api, web.clone()]));
    assert_eq!(address(&both, "web"), address(&made_up([], &[web]), "web"));
}

#[test]
fn addresses_are_made_in_the_families_that_the_input_uses() {
    use Family::*;
    let families = |ips: &[_]| ips.iter().copied().map(Family::of).collect::<Vec<_>>();
    let edits: [(_, Edit<Service>, &[_], &[_]); 6] = [
        ("nothing says", |_| {}, &[V4], &[V4]),
        ("an IPv6 ingress", |s| s.ingress = vec![ingress("2001:db8::1")], &[V6], &[V6]),
        ("dual stack", |s| s.families = vec![V6, V4], &[V6, V4], &[V4, V6]),
        (
            "half given",
            |s| (s.families, s.cluster_ips) = (vec![V4, V6], ips("10.96.0.1")),
            &[V4, V6],
            &[V4, V6],
        ),
        ("headless", |s| s.headless = true, &[], &[V4]),
        ("ExternalName", |s| s.kind = ServiceType::ExternalName, &[], &[V4]),
    ];
    for (case, edit, of_service, of_pod) in edits {
        let mut web = service("web", "");
        edit(&mut web);
        let cluster = made_up([web.into()], &[workload(Deployment, "web")]);
        assert_eq!(
            families(&cluster.service(&key("web")).unwrap().cluster_ips),
            of_service,
            "{case}"
        );
        assert_eq!(families(&cluster.pod(&key("web")).unwrap().ips), of_pod, "{case}");
    }
}

/// The port and endpoint that a Service makes of `web-a`, which names port 9090 `http`.
fn endpoint_of(service: Edit<Service>, edit: Edit<Pod>) -> Option<(u16, Endpoint)> {
    let (mut web, mut backend) = (balancer(), pod("web-a", "a", "10.244.1.10"));
    backend.ports = [ContainerPort {
        name: "http".into(),
        protocol: Protocol::Tcp,
        number: 9090,
        host_port: None,
    }]
    .into();
    service(&mut web);
    edit(&mut backend);
    let zoned = Node { zone: Some("z".into()), ..node("a", "172.18.0.1", "") };
    let cluster = made_up([web.into(), backend.into(), zoned.into()], &[]);
    let slice = cluster.slices_of(&key("web")).next()?;
    Some((slice.ports.first()?.port, slice.endpoints[0].clone()))
}

#[test]
fn a_made_up_slice_holds_the_selected_pods_that_have_the_port() {
    let named: Edit<Service> = |s| s.ports[0].target = Some(TargetPort::Named("http".into()));
    let rows: [(&str, Edit<Service>, Edit<Pod>, _); 8] = [
        ("a number", |_| {}, |_| {}, Some(8080)),
        ("no targetPort", |s| s.ports[0].target = None, |_| {}, Some(80)),
        ("a name", named, |_| {}, Some(9090)),
        (
            "a name of another protocol",
            named,
            |p| std::sync::Arc::make_mut(&mut p.ports)[0].protocol = Protocol::Udp,
            None,
        ),
        ("finished", |_| {}, |p| p.finished = true, None),
        ("another namespace", |_| {}, |p| p.key.namespace = "other".into(), None),
        ("no selector", |s| s.selector = Labels::default(), |_| {}, None),
        (
            "half the selector",
            |s| s.selector = Labels::from_iter([("app", "web"), ("x", "y")]),
            |_| {},
            None,
        ),
    ];
    for (case, service, pod, want) in rows {
        assert_eq!(endpoint_of(service, pod).map(|(port, _)| port), want, "{case}");
    }
}

#[test]
fn a_made_up_endpoint_has_its_pods_conditions() {
    let rows: [(&str, Edit<Service>, Edit<Pod>, _); 4] = [
        ("ready", |_| {}, |_| {}, (true, true, false)),
        ("not ready", |_| {}, |p| p.ready = false, (false, false, false)),
        ("terminating", |_| {}, |p| p.terminating = true, (false, true, true)),
        (
            "published anyway",
            |s| s.publish_not_ready = true,
            |p| p.ready = false,
            (true, false, false),
        ),
    ];
    for (case, service, pod, want) in rows {
        let (_, got) = endpoint_of(service, pod).unwrap();
        assert_eq!((got.ready, got.serving, got.terminating), want, "{case}");
    }
}

#[test]
fn a_traffic_distribution_becomes_hints() {
    let hints = |service| endpoint_of(service, |_| {}).unwrap().1.hints.map(|hints| *hints);
    let (nodes, zones) = (vec!["a".into()], || vec!["z".into()]);
    assert_eq!(hints(|_| {}), None);
    let by_zone = Hints { nodes: vec![], zones: zones() };
    assert_eq!(hints(|s| s.distribution = Some(Distribution::SameZone)), Some(by_zone));
    let by_node = Hints { nodes, zones: zones() };
    assert_eq!(hints(|s| s.distribution = Some(Distribution::SameNode)), Some(by_node));
}

#[test]
fn a_slice_in_the_input_is_the_whole_truth_even_if_empty() {
    let cluster = cluster_with([balancer().into(), slice("s", "web", vec![]).into()]);
    assert_eq!(cluster.slices_of(&key("web")).flat_map(|slice| &slice.endpoints).count(), 0);
}
