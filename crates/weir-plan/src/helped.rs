//! The frontends to which netfilter must translate the node's own datagrams by itself.
//!
//! A conntrack helper, such as TFTP's, must see one connection from the client to the backend. The node's
//! own packets meet no hook before conntrack, so the backend is chosen beforehand.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::net::SocketAddr;

use foldhash::quality::FixedState;
use weir_model::frontends::FrontendKind;
use weir_model::{Protocol, TrafficPolicy};

use crate::ranges::holds;
use crate::{NodePlan, PortPlan, RedirectPlan};

/// The backend of each UDP frontend.
pub type Helped = BTreeMap<SocketAddr, SocketAddr>;

/// A frontend keeps the backend that it had `before` for as long as that may have its flows.
pub fn helped_frontends<'a>(
    node: &NodePlan,
    ports: impl Iterator<Item = &'a PortPlan>,
    redirects: &[RedirectPlan],
    before: &Helped,
) -> Helped {
    let mut helped = Helped::new();
    if node.helper_ports.is_empty() {
        return helped;
    }
    // So that the nodes spread over the backends.
    let seed = FixedState::default().hash_one(Vec::from_iter(node.addresses.keys())) as usize;
    for (plan, entrance) in ports.flat_map(|it| it.entrances.iter().map(move |door| (it, door))) {
        let spot = entrance.spot;
        // The node counts as inside the cluster, where only the internal policy binds.
        let is_local =
            entrance.policy == TrafficPolicy::Local && entrance.kind == FrontendKind::ClusterIp;
        let backends = if is_local { &plan.local } else { &plan.cluster };
        let has_helper = |port| node.helper_ports.contains(&port);
        if spot.protocol != Protocol::Udp
            || !(has_helper(spot.port) || backends.iter().any(|it| has_helper(it.port())))
        {
            continue;
        }
        // The programs judge any source that may not be admitted.
        let own =
            || node.addresses.keys().filter(|ip| spot.family.holds(**ip) && !ip.is_loopback());
        let sources = plan.sources.as_ref().filter(|_| entrance.kind == FrontendKind::LoadBalancer);
        if sources.is_some_and(|sources| !own().all(|&ip| holds(sources, ip))) {
            continue;
        }
        let node_ports = node.node_port_addresses().filter(|_| spot.address.is_none());
        for ip in spot.address.into_iter().chain(node_ports.filter(|&ip| spot.family.holds(ip))) {
            let frontend = SocketAddr::new(ip, spot.port);
            let kept = before
                .get(&frontend)
                .filter(|it| backends.contains(it) || plan.draining.contains(it));
            let backend = kept.or(seed.checked_rem(backends.len()).and_then(|at| backends.get(at)));
            helped.extend(backend.map(|&backend| (frontend, backend)));
        }
    }
    for redirect in redirects.iter().filter(|it| it.protocol == Protocol::Udp) {
        helped.remove(&redirect.frontend);
    }
    helped
}

#[cfg(test)]
mod tests {
    use weir_model::Family;

    use super::*;
    use crate::{AddressUse, Entrance, Spot};

    #[test]
    fn only_an_open_udp_frontend_with_a_helpers_port_gets_a_backend_and_it_keeps_that() {
        let at = |text: &str| text.parse::<SocketAddr>().unwrap();
        let (frontend, [a, b]) = (at("192.0.2.1:69"), ["10.0.0.1:6969", "10.0.0.2:6969"].map(at));
        let plan = |protocol, sources: Option<&str>| {
            let spot =
                Spot { family: Family::V4, protocol, port: 69, address: Some(frontend.ip()) };
            let (kind, policy) = (FrontendKind::LoadBalancer, TrafficPolicy::Cluster);
            let sources = sources.map(|it| vec![it.parse().unwrap()]);
            let entrances = vec![Entrance { kind, spot, policy }];
            PortPlan { entrances, sources, cluster: vec![a, b], ..PortPlan::default() }
        };
        for (port, plan, before, want) in [
            (69, plan(Protocol::Udp, None), a, Some(a)),
            (6969, plan(Protocol::Udp, None), b, Some(b)),
            (69, PortPlan { cluster: vec![b], ..plan(Protocol::Udp, None) }, a, Some(b)),
            (69, plan(Protocol::Udp, Some("172.18.0.0/24")), a, Some(a)),
            (69, plan(Protocol::Udp, Some("172.19.0.0/24")), a, None),
            (69, plan(Protocol::Tcp, None), a, None),
            (70, plan(Protocol::Udp, None), a, None),
        ] {
            let addresses = [(at("172.18.0.1:0").ip(), AddressUse::NodePorts)].into();
            let node = NodePlan { addresses, helper_ports: [port].into(), ..NodePlan::default() };
            let helped =
                helped_frontends(&node, [&plan].into_iter(), &[], &[(frontend, before)].into());
            assert_eq!(helped.get(&frontend).copied(), want, "{port}, {plan:?}");
        }
    }
}
