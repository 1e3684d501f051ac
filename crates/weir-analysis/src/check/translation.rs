//! Rules that are written for the original destination. Policy sees the flow after translation.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use weir_model::{Action, Direction, Key, L4, Located, Peer, Policy, Rule};

use super::report::{Culprit, Report, Severity};
use super::rules::Check;
use super::scene::{Scene, Served, pods_of, rules_of};
use crate::backends::Backend;
use crate::{Ports, some_of, workload_of};

/// The API server's cluster IP under kubeadm, k3s and EKS.
const USUAL_API_IPS: [[u8; 4]; 4] =
    [[10, 96, 0, 1], [10, 43, 0, 1], [10, 100, 0, 1], [172, 20, 0, 1]];

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let (mut by_port, mut by_ip) =
        (HashMap::<_, Vec<&Served>>::new(), BTreeMap::<_, Vec<&Served>>::new());
    for served in scene.served.iter().filter(|it| it.service.why_ignored().is_none()) {
        let number = served.port.port;
        if !served.backends.is_empty()
            && served.backends.iter().all(|it| it.address.port() != number)
        {
            by_port.entry((served.port.protocol, number)).or_default().push(served);
        }
        let given = served.service.cluster_ips.iter().filter(|&&ip| !scene.cluster.is_made_up(ip));
        given.for_each(|&ip| by_ip.entry(ip).or_default().push(served));
    }
    for policy in scene.cluster.policies() {
        for (direction, rule) in rules_of(policy) {
            for entry in rule.ports.iter().flatten() {
                let [(protocol, first, last)] = entry.value.ranges(&[])[..] else { continue };
                let mut candidates =
                    by_port.get(&(protocol, first)).filter(|_| first == last).into_iter().flatten();
                candidates.any(|served| {
                    service_port(scene, policy, (direction, rule), entry, served, report)
                });
            }
            for peer in rule.peers.iter().flatten().filter(|_| direction == Direction::Egress) {
                service_ip(scene, &by_ip, policy, rule, peer, report);
            }
        }
    }
}

fn matches(scene: &Scene, peer: &Peer, backend: &Backend) -> bool {
    match peer {
        Peer::Pods(selector) => backend
            .pod
            .is_some_and(|pod| pod.is_selectable() && scene.cluster.selects(selector, pod)),
        Peer::Cidr { .. } => peer.cidr_holds(backend.address.ip()),
        Peer::Nodes(_) => false,
        // PLACEHOLDER
        Peer::Addresses(_) | Peer::OwnNode | Peer::Outside | Peer::All(_) | Peer::Not(_) => false,
    }
}

fn is_api_server(served: &Served) -> bool {
    served.service.key == Key::new("default", "kubernetes")
}

/// Says whether it found one.
fn service_port(
    scene: &Scene,
    policy: &Policy,
    (direction, rule): (Direction, &Rule),
    entry: &Located<L4>,
    served: &Served,
    report: &mut Report,
) -> bool {
    let (protocol, number) = (served.port.protocol, served.port.port);
    let subject = [Located::from(Peer::Pods(policy.subject.clone()))];
    let targets =
        if direction == Direction::Ingress { Some(&subject[..]) } else { rule.peers.as_deref() };
    let aimed_at =
        |backend| targets.map(|peers| peers.iter().find(|it| matches(scene, &it.value, backend)));
    let Some((backend, peer)) =
        served.backends.iter().find_map(|backend| match aimed_at(backend) {
            None => Some((backend, None)),
            Some(peer) => Some((backend, Some(peer?))),
        })
    else {
        return false;
    };
    let target = backend.address.port();
    let declared = backend.pod.map_or(&[][..], |pod| &pod.ports);
    let names_target = |(way, other): (Direction, &Rule)| {
        way == direction
            && other.ports.is_some()
            && Ports::of_rule(other, declared).contains(protocol, target)
            && (way == Direction::Ingress
                || other
                    .peers
                    .as_ref()
                    .is_none_or(|all| all.iter().any(|it| matches(scene, &it.value, backend))))
    };
    let is_narrow = |peer: &Located<Peer>| match &peer.value {
        Peer::Pods(selector) => !selector.pods.is_empty(),
        Peer::Cidr { cidr, .. } => cidr.max_prefix_len() - cidr.prefix_len() <= 8,
        Peer::Nodes(_) => false,
        // PLACEHOLDER
        Peer::Addresses(_) | Peer::OwnNode | Peer::Outside | Peer::All(_) | Peer::Not(_) => false,
    };
    let pods = Vec::from_iter(
        targets.into_iter().flatten().filter_map(pods_of).flat_map(|it| scene.selected(it)),
    );
    // Port 443 to anywhere is for the internet, though it is often meant for the API server too.
    let is_wide = peer.is_none_or(|peer| pods_of(peer).is_none() && !is_narrow(peer));
    if rules_of(policy).any(names_target)
        || scene.serves(&pods).contains(protocol, number)
        || is_wide && !is_api_server(served)
    {
        return false;
    }
    let what = if is_api_server(served) {
        "the API server's Service".into()
    } else {
        format!("Service {}", served.service.key)
    };
    let message = format!(
        "{number} is the port of {what}, but policy sees the port of its backend, {target}"
    );
    (report.add(
        Check::ServicePort,
        Severity::warning_if(peer.is_some_and(is_narrow)),
        Culprit::Policy(policy),
        &entry.location,
        message,
    ))
    .help(format!("write `port: {target}`"))
    .related(&served.port.location, format!("{number} leads to {target}"));
    true
}

fn service_ip(
    scene: &Scene,
    by_ip: &BTreeMap<IpAddr, Vec<&Served>>,
    policy: &Policy,
    rule: &Rule,
    peer: &Located<Peer>,
    report: &mut Report,
) {
    let Some((cidr, _)) = peer.value.as_cidr() else { return };
    let is_single = cidr.prefix_len() == cidr.max_prefix_len();
    let culprit = Culprit::Policy(policy);
    let held =
        by_ip.range(cidr.network()..=cidr.broadcast()).find(|(ip, _)| peer.value.cidr_holds(**ip));
    let Some((ip, ports)) = held else {
        let is_usual = USUAL_API_IPS.iter().any(|&ip| IpNet::from(IpAddr::from(ip)) == cidr);
        if is_usual && !scene.served.iter().any(is_api_server) {
            let message = format!(
                "{} looks like the API server's cluster IP, which policy never sees",
                cidr.addr()
            );
            report.add(Check::ServiceIp, Severity::Note, culprit, &peer.location, message)
                .help("name the addresses and the port that `kubectl get endpointslices -n default kubernetes` shows");
        }
        return;
    };
    let backends = || ports.iter().flat_map(|served| &served.backends);
    let only_services = is_single
        || scene.cluster.service_cidrs().flat_map(|it| &it.cidrs).any(|it| it.contains(&cidr));
    let holds_more = || {
        let pods = scene.cluster.pods().flat_map(|pod| pod.ips.iter().copied());
        pods.chain(backends().map(|it| it.address.ip()))
            .any(|ip| scene.cluster.is_made_up(ip) && cidr.prefix_len() <= 8 || cidr.contains(&ip))
    };
    if !only_services && (cidr.prefix_len() == 0 || holds_more()) {
        return;
    }
    let also_by_backend = backends().any(|backend| {
        let same = rules_of(policy)
            .filter(|(way, other)| *way == Direction::Egress && other.action == rule.action);
        same.flat_map(|it| it.1.peers.iter().flatten()).any(|it| matches(scene, &it.value, backend))
    });
    let name = |it: &Backend| match it.pod.filter(|pod| pod.is_selectable()) {
        Some(pod) => format!("the pods of {} on port {}", workload_of(pod), it.address.port()),
        None => it.address.to_string(),
    };
    let backends = some_of(std::collections::BTreeSet::from_iter(backends().map(name)), 3);
    let effect = if rule.action == Action::Allow { "allows" } else { "matches" };
    let message = format!(
        "{ip} is the cluster IP of Service {}; policy sees the backend's address, so this {effect} nothing there",
        ports[0].service.key
    );
    report
        .add(
            Check::ServiceIp,
            Severity::warning_if(only_services && !also_by_backend),
            culprit,
            &peer.location,
            message,
        )
        .help(if backends.is_empty() {
            "name the Service's backends".into()
        } else {
            format!("name its backends: {backends}")
        });
}
