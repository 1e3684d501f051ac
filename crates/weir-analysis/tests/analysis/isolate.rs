//! Whatever `isolate` calls proven, the trace allows to every backend and by every node.

use std::net::{IpAddr, SocketAddr};

use fastrand::Rng;
use ipnet::IpNet;
use weir_analysis::isolate::{Party, Recording, Sighting, plan, prove};
use weir_analysis::reach::Filter;
use weir_model::complete::{Gaps, complete};
use weir_model::trace::{Flow, resolve, trace};
use weir_model::*;

use crate::random::pick;

const APPS: [&str; 3] = ["web", "api", "db"];

fn ip(octets: [usize; 4]) -> IpAddr {
    octets.map(|octet| octet as u8).into()
}

/// Three nodes, and for each app some pods and a load balancer with a node port.
fn objects(rng: &mut Rng) -> Vec<Object> {
    let node = |at| Node {
        name: format!("n{at}").into(),
        internal_ips: vec![ip([172, 18, 0, at])],
        pod_cidrs: vec![IpNet::new(ip([10, 244, at, 0]), 24).unwrap()],
        ..Node::default()
    };
    let mut all = Vec::from_iter((1..=3).map(|at| Object::from(node(at))));
    for (at, app) in APPS.into_iter().enumerate() {
        let (namespace, labels) = (pick(rng, &["a", "b"]), Labels::from_iter([("app", app)]));
        for replica in 0..rng.usize(1..=3) {
            let home = rng.usize(1..=3);
            // Each pod numbers the named port in its own way, as in the middle of an update.
            let number = rng.u16(8080..=8081);
            let pod = Pod {
                key: Key::new(namespace, format!("{app}-{replica}")),
                labels: labels.clone(),
                owner_ref: Some(OwnerRef { kind: None, name: app.into() }),
                node: Some(format!("n{home}").into()),
                ips: vec![ip([10, 244, home, 10 * (at + 1) + replica])],
                ports: [ContainerPort { name: "http".into(), number, ..Default::default() }].into(),
                ready: true,
                ..Pod::default()
            };
            all.push(pod.into());
        }
        let mut policy = || pick(rng, &[TrafficPolicy::Cluster, TrafficPolicy::Local]).into();
        let (node_port, target) = (Some(30080 + at as u16), Some(TargetPort::Named("http".into())));
        let service = Service {
            key: Key::new(namespace, app),
            kind: ServiceType::LoadBalancer,
            cluster_ips: vec![ip([10, 96, 0, at + 1])],
            ingress: vec![Ingress {
                ip: ip([192, 0, 2, at + 1]),
                location: Location::default(),
                proxied: false,
            }],
            ports: vec![ServicePort { port: 80, node_port, target, ..Default::default() }],
            selector: labels,
            external_policy: policy(),
            internal_policy: policy(),
            ..Service::default()
        };
        all.push(service.into());
    }
    all
}

/// As manifests have it, without what only a running cluster gives a Service.
fn without_status(object: Object) -> Object {
    let Object::Service(service) = object else { return object };
    let ports = service.ports.iter().map(|it| ServicePort { node_port: None, ..it.clone() });
    Service { ingress: Vec::new(), ports: ports.collect(), ..Service::clone(&service) }.into()
}

/// A client's call to a frontend: from each pod of its workload, or from outside by each node.
fn calls(rng: &mut Rng, cluster: &Cluster) -> (Key, Vec<Flow>) {
    let service = pick(rng, &Vec::from_iter(cluster.services()));
    let call = |from, host, port, via| {
        let to = Target { host, port, protocol: Protocol::Tcp, portless: None };
        resolve(cluster, &Query { from, to, via }).unwrap()
    };
    let outside = Source::Address(ip([203, 0, 113, rng.usize(1..=2)]));
    let nodes = cluster.nodes().map(|node| node.name.clone());
    let (balancer, app) = (Host::Address(service.ingress[0].ip), pick(rng, &APPS));
    let pods = cluster.pods().filter(|pod| pod.key.name.starts_with(app));
    let pods = pods.map(|pod| Source::Pod(pod.key.clone()));
    let flows = match rng.usize(..4) {
        0 => Vec::from_iter(
            nodes.map(|it| call(outside.clone(), balancer.clone(), Some(80), Some(it))),
        ),
        1 => nodes
            .map(|it| call(outside.clone(), Host::Node(it), service.ports[0].node_port, None))
            .collect(),
        2 => pods.map(|from| call(from, Host::Service(service.key.clone()), None, None)).collect(),
        _ => pods.map(|from| call(from, balancer.clone(), Some(80), None)).collect(),
    };
    (service.key.clone(), flows)
}

/// What the first node would record of one connection.
fn sight(rng: &mut Rng, cluster: &Cluster, service: &Key, flow: &Flow) -> Option<Sighting> {
    let backend = rng.choice(trace(cluster, &Settings::default(), flow).backends)?;
    let party = |address: SocketAddr| Party {
        address,
        pod: cluster.pod_at(address.ip()).map(Pod::shown),
        node: None,
    };
    Some(Sighting {
        location: Location::default(),
        time: None,
        node: flow.node.clone(),
        protocol: flow.protocol,
        from: party(SocketAddr::new(flow.source, rng.u16(32768..))),
        to: party(backend.address),
        service: Some(service.clone()),
        dialled: Some(flow.target),
    })
}

#[test]
fn what_is_proven_works_to_every_backend_by_every_node() {
    let (settings, mut proven) = (Settings::default(), 0);
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let objects = objects(rng);
        let mut real = complete(objects.clone(), Vec::new(), Gaps::MakeUp);
        let input = match rng.bool() {
            true => real.clone(),
            false => complete(
                objects.into_iter().map(without_status).collect(),
                Vec::new(),
                Gaps::MakeUp,
            ),
        };
        let (mut sightings, mut must_work) = (Vec::new(), Vec::new());
        for _ in 0..rng.usize(1..=3) {
            let (service, flows) = calls(rng, &real);
            let seen = pick(rng, &flows);
            if let Some(sighting) = sight(rng, &real, &service, &seen) {
                sightings.push(sighting);
                must_work.extend(flows);
            }
        }
        let namespace = pick(rng, &Vec::from_iter(real.pods())).key.namespace.clone();
        let ghost = sightings.iter().find(|it| it.to.pod.as_ref().unwrap().namespace == namespace);
        let ghost = ghost.filter(|_| rng.u8(..5) == 0).map(|seen| {
            let from = Party {
                address: (ip([10, 244, rng.usize(1..9), 99]), 1).into(),
                pod: None,
                node: None,
            };
            Sighting { from, service: None, dialled: None, ..seen.clone() }
        });
        sightings.extend(ghost.clone());

        let chosen = Filter { namespaces: vec![namespace], ..Filter::default() };
        let Recording { demands, doubts, .. } =
            Recording::of(&input, &settings, (&chosen, &[]), sightings);
        let plan = plan(&input, &settings, &chosen, &[], &demands).unwrap();
        let rules = plan.policies.iter().flat_map(|policy| policy.rules.values().flatten());
        let peers = rules.flat_map(|rule| rule.peers.iter().flatten());
        for (block, _) in peers.filter_map(|peer| peer.value.as_cidr()) {
            assert!(!block.to_string().starts_with("10.244."), "seed {seed} pins {block}");
        }
        let written = Vec::from_iter(plan.policies.iter().cloned().map(Object::from));
        assert_eq!(prove(&input, &settings, &plan, written.clone(), &demands), [], "seed {seed}");
        assert_eq!(doubts.len() + plan.doubts.len(), ghost.iter().count(), "seed {seed}");
        if ghost.is_none() {
            proven += 1;
            real.extend(written);
            for flow in must_work {
                let trace = trace(&real, &settings, &flow);
                let holds = trace.backends.iter().all(|it| it.verdict == Verdict::Allow);
                assert!(holds, "seed {seed}: {flow:?}\n{:#?}", trace.steps);
            }
        }
    }
    assert!(proven > 25, "{proven}");
}
