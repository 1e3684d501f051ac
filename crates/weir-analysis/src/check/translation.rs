//! Rules that are written for the original destination. Policy sees the flow after translation.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;
use weir_model::{Action, Direction, Key, L4, Located, Peer, PodSelector, Policy, Rule};

use super::refusals::Port;
use super::report::{Culprit, Report, Severity};
use super::rules::Check;
use super::scene::{MANY, Scene, Served, pods_of, rules_of};
use crate::backends::Backend;
use crate::{Addresses, Ports, some_of, workload_of};

/// The API server's cluster IP under kubeadm, k3s and EKS.
const USUAL_API_IPS: [[u8; 4]; 4] =
    [[10, 96, 0, 1], [10, 43, 0, 1], [10, 100, 0, 1], [172, 20, 0, 1]];

/// A Service port, and one of its backends.
type Way<'s, 'a> = (&'s Served<'a>, &'s Backend<'a>);

/// The Services, by what a rule may name of them.
struct Services<'s, 'a> {
    /// The ports that lead to another number, with their backends by address.
    by_port: HashMap<Port, BTreeMap<IpAddr, Way<'s, 'a>>>,
    by_ip: BTreeMap<IpAddr, Vec<&'s Served<'a>>>,
    api_server: &'s [Served<'a>],
}

/// Those rules of a policy that have ports, by direction and port, or under `None` where the ports
/// are names or ranges.
type RulesByPort<'p> = HashMap<(Direction, Option<Port>), Vec<&'p Rule>>;

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let api_server = scene.ports_of(&Key::new("default", "kubernetes"));
    let mut services = Services { by_port: HashMap::new(), by_ip: BTreeMap::new(), api_server };
    let is_given = |ip: IpAddr| !scene.cluster.is_made_up(ip);
    for served in scene.served.iter().filter(|it| it.service.why_ignored().is_none()) {
        if served.backends.iter().all(|it| it.address.port() != served.port.port) {
            let backends = served.backends.iter().filter(|it| is_given(it.address.ip()));
            (services.by_port.entry((served.port.protocol, served.port.port)).or_default())
                .extend(backends.map(|it| (it.address.ip(), (served, it))));
        }
        let given = served.service.cluster_ips.iter().filter(|&&ip| is_given(ip));
        given.for_each(|&ip| services.by_ip.entry(ip).or_default().push(served));
    }
    for policy in scene.cluster.policies() {
        let (by_port, reached) =
            (rules_by_port(policy), LazyCell::new(|| Reached::of(scene, policy)));
        for (direction, rule) in rules_of(policy) {
            for entry in rule.ports.iter().flatten() {
                service_port(
                    scene,
                    &services,
                    (policy, &by_port),
                    (direction, rule),
                    entry,
                    report,
                );
            }
            for peer in rule.peers.iter().flatten().filter(|_| direction == Direction::Egress) {
                let is_reached = |backend: &Backend| reached.holds(scene, rule.action, backend);
                service_ip(scene, &services, (policy, rule), peer, is_reached, report);
            }
        }
    }
}

fn single_port(entry: &L4) -> Option<Port> {
    let [(protocol, first, last)] = entry.ranges(&[])[..] else { return None };
    (first == last).then_some((protocol, first))
}

fn rules_by_port(policy: &Policy) -> RulesByPort<'_> {
    let mut all = RulesByPort::new();
    for (direction, rule) in rules_of(policy) {
        for port in
            BTreeSet::from_iter(rule.ports.iter().flatten().map(|it| single_port(&it.value)))
        {
            all.entry((direction, port)).or_default().push(rule);
        }
    }
    all
}

fn holds(scene: &Scene, selector: &PodSelector, backend: &Backend) -> bool {
    backend.pod.is_some_and(|pod| pod.is_selectable() && scene.cluster.selects(selector, pod))
}

/// A peer that is neither a selector nor a block is given the benefit of the doubt.
fn may_match(scene: &Scene, peer: &Peer, backend: &Backend) -> bool {
    match peer.as_pods() {
        Some(selector) => holds(scene, selector, backend),
        None => peer.as_cidr().is_none() || peer.cidr_holds(backend.address.ip()),
    }
}

/// What the egress rules of one policy name, by their action.
struct Reached<'p>(HashMap<Action, (Addresses, Vec<&'p PodSelector>)>);

impl<'p> Reached<'p> {
    fn of(scene: &Scene, policy: &'p Policy) -> Self {
        let mut all = HashMap::<_, (Vec<IpNet>, Vec<_>)>::new();
        for rule in &policy.rules.egress {
            let (blocks, selectors) = all.entry(rule.action).or_default();
            for peer in rule.peers.iter().flatten() {
                blocks.extend(Addresses::of_peer(&peer.value, scene.cluster).cidrs());
                selectors.extend(pods_of(peer));
            }
        }
        Self(
            all.into_iter()
                .map(|(action, it)| (action, (it.0.into_iter().collect(), it.1)))
                .collect(),
        )
    }

    fn holds(&self, scene: &Scene, action: Action, backend: &Backend) -> bool {
        self.0.get(&action).is_some_and(|(blocks, selectors)| {
            blocks.contains(backend.address.ip())
                || selectors.iter().any(|it| holds(scene, it, backend))
        })
    }
}

fn service_port(
    scene: &Scene,
    services: &Services,
    (policy, rules): (&Policy, &RulesByPort),
    (direction, rule): (Direction, &Rule),
    entry: &Located<L4>,
    report: &mut Report,
) {
    let Some(port @ (protocol, number)) = single_port(&entry.value) else { return };
    let Some(by_address) = services.by_port.get(&port) else { return };
    let subject = [Located::from(Peer::Pods(policy.subject.clone()))];
    let peers =
        if direction == Direction::Ingress { Some(&subject[..]) } else { rule.peers.as_deref() };
    // Port 443 to anywhere is for the internet, though it is often meant for the API server too.
    let api_server =
        services.api_server.iter().filter(|it| (it.port.protocol, it.port.port) == port);
    let api_server =
        api_server.flat_map(|served| served.backends.iter().map(move |it| (served, it)));
    let api_server = api_server.filter(|it| it.1.address.port() != number);

    // Each with whether its peer is narrow.
    let mut ways =
        Vec::from_iter(api_server.clone().filter(|_| peers.is_none()).map(|it| (it, false)));
    for peer in peers.into_iter().flatten() {
        if let Some(selector) = pods_of(peer) {
            let matched = scene.matched(selector);
            if matched.serves.contains(protocol, number) {
                return;
            }
            let fronts = matched.fronts.get(&port).into_iter().flatten().take(MANY);
            let fronts = fronts.map(|it| (&scene.served[it.served], it.backend));
            let fronts = fronts.filter(|it| it.0.service.why_ignored().is_none());
            ways.extend(
                fronts.map(|(served, at)| {
                    ((served, &served.backends[at]), !selector.pods.is_empty())
                }),
            );
        } else if let Some((cidr, _)) = peer.value.as_cidr() {
            let is_held = |way: &Way| peer.value.cidr_holds(way.1.address.ip());
            if cidr.max_prefix_len() - cidr.prefix_len() <= 8 {
                let near = by_address.range(cidr.network()..=cidr.broadcast()).map(|it| *it.1);
                ways.extend(near.filter(is_held).take(1).map(|it| (it, true)));
            } else {
                ways.extend(api_server.clone().filter(is_held).map(|it| (it, false)));
            }
        }
    }
    // A rule that has the target port of one of these Services was written by somebody who knows.
    let names_target = |&((_, backend), _): &(Way, bool)| {
        let (target, declared) =
            (backend.address.port(), backend.pod.map_or(&[][..], |pod| &pod.ports));
        let near = [Some((protocol, target)), None].map(|port| rules.get(&(direction, port)));
        near.into_iter().flatten().flatten().any(|other| {
            let mut peers = other.peers.iter().flatten();
            Ports::of_rule(other, declared).contains(protocol, target)
                && (direction == Direction::Ingress
                    || other.peers.is_none()
                    || peers.any(|it| may_match(scene, &it.value, backend)))
        })
    };
    let Some(&((served, backend), is_narrow)) = ways.first() else { return };
    if ways.iter().take(MANY).any(names_target) {
        return;
    }
    let what =
        match services.api_server.first().is_some_and(|it| it.service.key == served.service.key) {
            true => "the API server's Service".into(),
            false => format!("Service {}", served.service.key),
        };
    let target = backend.address.port();
    let message = format!(
        "{number} is the port of {what}, but policy sees the port of its backend, {target}"
    );
    (report.add(
        Check::ServicePort,
        Severity::warning_if(is_narrow),
        Culprit::Policy(policy),
        &entry.location,
        message,
    ))
    .help(format!("write `port: {target}`"))
    .related(&served.port.location, format!("{number} leads to {target}"));
}

fn service_ip(
    scene: &Scene,
    services: &Services,
    (policy, rule): (&Policy, &Rule),
    peer: &Located<Peer>,
    is_reached: impl Fn(&Backend) -> bool,
    report: &mut Report,
) {
    let Some((cidr, _)) = peer.value.as_cidr().filter(|it| it.0.prefix_len() > 0) else { return };
    let is_single = cidr.prefix_len() == cidr.max_prefix_len();
    let culprit = Culprit::Policy(policy);
    let near = services.by_ip.range(cidr.network()..=cidr.broadcast());
    let Some((ip, ports)) = near.take(MANY).find(|(ip, _)| peer.value.cidr_holds(**ip)) else {
        let is_usual = USUAL_API_IPS.iter().any(|&ip| IpNet::from(IpAddr::from(ip)) == cidr);
        if is_usual && services.api_server.is_empty() {
            let message = format!(
                "{} looks like the API server's cluster IP, which policy never sees",
                cidr.addr()
            );
            report.add(Check::ServiceIp, Severity::Note, culprit, &peer.location, message)
                .help("name the addresses and the port that `kubectl get endpointslices -n default kubernetes` shows");
        }
        return;
    };
    let backends = || ports.iter().flat_map(|served| &served.backends).take(MANY);
    let only_services = is_single
        || scene.cluster.service_cidrs().flat_map(|it| &it.cidrs).any(|it| it.contains(&cidr));
    let holds_more = || {
        let some = scene.cluster.pods().take(1).flat_map(|pod| pod.ips.iter().copied());
        scene.cluster.pod_addresses_in(cidr).next().is_some()
            || (some.chain(backends().map(|it| it.address.ip()))).any(|ip| {
                scene.cluster.is_made_up(ip) && cidr.prefix_len() <= 8 || cidr.contains(&ip)
            })
    };
    if !only_services && holds_more() {
        return;
    }
    let name = |it: &Backend| match it.pod.filter(|pod| pod.is_selectable()) {
        Some(pod) => format!("the pods of {} on port {}", workload_of(pod), it.address.port()),
        None => it.address.to_string(),
    };
    let severity = Severity::warning_if(only_services && !backends().any(is_reached));
    let backends = some_of(BTreeSet::from_iter(backends().map(name)), 3);
    let effect = if rule.action == Action::Allow { "allows" } else { "matches" };
    let message = format!(
        "{ip} is the cluster IP of Service {}; policy sees the backend's address, so this {effect} nothing there",
        ports[0].service.key
    );
    report.add(Check::ServiceIp, severity, culprit, &peer.location, message).help(
        match backends.is_empty() {
            true => "name the Service's backends".into(),
            false => format!("name its backends: {backends}"),
        },
    );
}
