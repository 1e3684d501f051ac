//! The same for Cilium's and Calico's policies.

use serde_json::{Value, json};
use weir_model::Traffic;
use weir_testkit::random::vendor::decode;

use super::*;

fn mixed(random: &mut Random) -> Cluster {
    let cluster = random.cluster(true);
    random.with_vendors(cluster)
}

#[test]
fn mixed_with_kubernetes_own_they_give_the_models_verdict_after_any_edit() {
    let (mut named, mut bound) = (0, 0);
    for seed in seeds(60) {
        let mut random = Random::new(seed);
        let mut tables = Tables::of(mixed(&mut random), usize::MAX);
        for round in 0..8 {
            named += tables.check_random(&mut random, &format!("seed {seed}, round {round}"));
            bound += tables
                .veths
                .values()
                .filter(|it| it.ingress.node_access != NodeAccess::Free)
                .count();
            tables.update(random.mixed_edit(&tables.cluster));
        }
        let fresh = Tables::of(tables.cluster.clone(), usize::MAX);
        assert_eq!(
            (&tables.rules, &tables.cidrs, &tables.veths),
            (&fresh.rules, &fresh.cidrs, &fresh.veths),
            "seed {seed}"
        );
    }
    assert!(named > 15_000 && bound > 50, "{named} {bound}");
}

#[test]
fn nothing_gains_while_other_nodes_pods_are_unknown() {
    let mut allowed = 0;
    for seed in seeds(150) {
        let mut random = Random::new(seed);
        let cluster = mixed(&mut random);
        let mut known = cluster.clone();
        for pod in cluster.pods().filter(|pod| pod.node.as_deref() != Some(NAME)) {
            known.apply(Update::Delete(Kind::Pod, pod.key.clone()), &mut Touched::default());
        }
        let tables = Tables::knowing(known, usize::MAX, false);
        for _ in 0..200 {
            let (veth, family) = (random.pick(&tables.facts.devices).index, random.family());
            let subject = cluster.pod(tables.planner.pod_behind(veth).unwrap()).unwrap();
            let (direction, peer) = (random.pick(&Direction::ALL), random.source(family));
            let (peer_pod, traffic) = (cluster.pod_at(peer), random_traffic(&mut random, family));
            let question = Question { subject, direction, peer, peer_pod, traffic };
            if tables.look_up(veth, &question).is_none_or(|(it, _)| it.enforced) {
                let decide =
                    if tables.is_own_node(&question) { decide_for_own_node } else { decide };
                let decision = decide(&cluster, &question, Audited::LeftOut);
                assert!(decision.allows(), "seed {seed}: {question:?}");
                allowed += 1;
            }
        }
    }
    assert!(allowed > 3000, "{allowed}");
}

fn calico(kind: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "namespace": "a", "labels": {"feed": "bad"}});
    json!({"apiVersion": "projectcalico.org/v3", "kind": kind, "metadata": metadata, "spec": spec})
}

fn pods(count: u8) -> impl Iterator<Item = Object> {
    (0..count).map(|at| {
        let port =
            ContainerPort { name: "p".into(), number: 1 + u16::from(at), ..Default::default() };
        let (node, ips) = (Some(NAME.into()), vec![[10, 244, 1, 10 + at].into()]);
        let key = Key::new("a", format!("web-{at}"));
        Pod { key, node, ips, ports: [port].into(), ..Pod::default() }.into()
    })
}

fn allows(tables: &Tables, veth: u32, peer: IpAddr) -> bool {
    let subject = tables.cluster.pod(tables.planner.pod_behind(IfIndex(veth)).unwrap()).unwrap();
    let (direction, traffic) = (Direction::Ingress, Traffic::Port(Protocol::Tcp, 443));
    let question = Question { subject, direction, peer, peer_pod: None, traffic };
    tables.look_up(IfIndex(veth), &question).is_none_or(|(it, _)| it.enforced)
}

#[test]
fn a_set_of_100000_prefixes_is_stored_once_for_all_pods_and_a_larger_one_is_refused() {
    let address = |at: u32| IpAddr::from((0x0b00_0000 + at).to_be_bytes());
    let set = |count: u32| {
        let mut set = decode(&[calico("NetworkSet", "feed", json!({"nets": []}))]).remove(0);
        let Object::AddressSet(inner) = &mut set else { panic!("{set:?}") };
        let addresses = Addresses::from_iter((0..count).map(|at| IpNet::from(address(2 * at))));
        std::sync::Arc::make_mut(inner).addresses = addresses.into();
        set
    };
    // The named port gives each pod an endpoint policy of its own.
    let rules = json!([
        {"action": "Deny", "source": {"selector": "feed == 'bad'"}},
        {"action": "Deny", "protocol": "TCP", "destination": {"ports": ["p"]}},
        {"action": "Allow"},
    ]);
    let policy = decode(&[calico("NetworkPolicy", "guard", json!({"ingress": rules}))]);
    let cluster = pods(100).chain(policy).chain([set(100_000)]).collect();
    let mut tables = Tables::of(cluster, usize::MAX);
    assert_eq!((tables.cidrs.len(), tables.planner.oversized_policies()), (100_000, &[][..]));
    assert!(tables.entries() < 1000, "{}", tables.entries());
    assert_eq!([0, 1, 199_998].map(|at| allows(&tables, 7, address(at))), [false, true, false]);

    tables.update(Update::Put(set(131_073)));
    assert_eq!(
        tables.planner.oversized_policies()[0].excess,
        Excess::Blocks { count: 131_073, limit: 131_072 }
    );
    assert!(tables.cidrs.is_empty() && !allows(&tables, 7, address(1)));
}

#[test]
fn a_rule_on_the_pods_own_address_fails_closed_until_its_status_has_one() {
    let within = json!({"nets": ["10.244.1.0/24"]});
    let outside = json!({"notNets": ["10.244.1.0/24"]});
    for rules in [
        json!([{"action": "Deny", "destination": within}, {"action": "Allow"}]),
        json!([{"action": "Allow", "destination": outside}]),
    ] {
        let policy = decode(&[calico("NetworkPolicy", "guard", json!({"ingress": rules}))]);
        let mut tables = Tables::of(pods(1).chain(policy).collect(), usize::MAX);
        let pod = Pod { ips: Vec::new(), ..tables.cluster.pods().next().unwrap().clone() };
        let (container, addresses) = (String::new(), vec![HERE.into()]);
        let attachment =
            crate::Attachment { container, pod: pod.key.clone(), uid: None, addresses };
        tables.planner.attach(IfIndex(1), attachment);
        tables.update(Update::Put(pod.into()));
        assert!(!allows(&tables, 1, client(0)), "{rules}");
    }
}

#[test]
fn the_node_is_the_api_server_as_soon_as_any_of_its_addresses_is() {
    let metadata = json!({"name": "kubernetes", "namespace": "default", "labels": {"kubernetes.io/service-name": "kubernetes"}});
    let spec =
        json!({"endpointSelector": {}, "ingressDeny": [{"fromEntities": ["kube-apiserver"]}]});
    let objects = decode(&[
        json!({"apiVersion": "cilium.io/v2", "kind": "CiliumClusterwideNetworkPolicy", "metadata": {"name": "guard"}, "spec": spec}),
        json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4", "endpoints": [{"addresses": [client(1)]}], "ports": [{"port": 6443}]}),
    ]);
    let node = Node { name: NAME.into(), internal_ips: vec![client(0)], ..Node::default() };
    let mut tables = Tables::of(pods(1).chain(objects).chain([node.into()]).collect(), usize::MAX);
    assert!(allows(&tables, 1, client(0)));
    tables.facts.addresses.insert(client(1));
    tables.follow(Touched::default());
    assert!(!allows(&tables, 1, client(0)));
}

#[test]
fn the_vendors_names_for_a_namespace_use_the_same_index_as_kubernetes_own() {
    let cilium = |key: &str| {
        let spec = json!({"endpointSelector": {}, "ingress": [{"fromEndpoints": [{"matchLabels": {key: "b", "app": "x"}}]}]});
        json!({"apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy", "metadata": {"name": "it", "namespace": "a"}, "spec": spec})
    };
    let calico = |kind, source| {
        calico(kind, "it", json!({"ingress": [{"action": "Allow", "source": source}]}))
    };
    for manifest in [
        cilium("k8s:io.kubernetes.pod.namespace"),
        cilium("io.cilium.k8s.namespace.labels.team"),
        calico(
            "GlobalNetworkPolicy",
            json!({"selector": "projectcalico.org/namespace == 'b' && app == 'x'"}),
        ),
        calico("GlobalNetworkPolicy", json!({"selector": "pcns.team == 'b'"})),
        calico("NetworkPolicy", json!({"namespaceSelector": "projectcalico.org/name == 'b'"})),
        calico(
            "NetworkPolicy",
            json!({"namespaceSelector": "team == 'b'", "selector": "app == 'x'"}),
        ),
    ] {
        let cluster = Cluster::from_iter(decode(std::slice::from_ref(&manifest)));
        let peers = cluster.policies().next().unwrap().rules.ingress[0].peers.as_ref().unwrap();
        assert!(!crate::policy::peers::is_wide(peers[0].value.as_pods().unwrap()), "{manifest}");
    }
}
