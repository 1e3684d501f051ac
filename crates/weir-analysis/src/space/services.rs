//! The Services that rules refer to, as they bear on pods and endpoints that do not exist yet.

use weir_model::{
    Cluster, L4, Located, Name, Namespaces, Peer, PodSelector, Reference, Referent, Rule, Selector,
    Service, ServicePort, TargetPort,
};

use crate::Ports;

fn is_plain(reference: &Reference) -> bool {
    !reference.negated && !reference.of_subject
}

/// The Services whose endpoints `reference` means, in words.
pub(super) fn name_of(reference: &Reference) -> Option<Name> {
    let name = match &reference.to {
        Referent::Endpoints { service, .. } => service.to_string(),
        Referent::Backends(which) => {
            let or_any = |name: &Option<Name>| name.clone().unwrap_or("*".into());
            let name = format!("{}/{}", or_any(&which.namespace), or_any(&which.name));
            if which.labels.is_empty() { name } else { format!("{name} with {}", which.labels) }
        }
        Referent::Sets { .. } | Referent::PodsIfCluster(..) => return None,
    };
    is_plain(reference).then(|| name.into())
}

/// As [`name_of`], if the input says nothing of who those endpoints are.
pub(super) fn unknown(cluster: &Cluster, reference: &Reference) -> Option<Name> {
    let holds_none = |member: &Peer| {
        member.leaves().into_iter().any(|it| matches!(it, Peer::Addresses(set) if set.is_empty()))
    };
    name_of(reference).filter(|_| {
        selecting(cluster, reference).is_none() && cluster.members(reference).iter().all(holds_none)
    })
}

/// The Service that `reference` takes addresses from, if it has a selector, and whether its ports
/// count too.
fn selecting<'a>(cluster: &'a Cluster, reference: &Reference) -> Option<(&'a Service, bool)> {
    let Referent::Endpoints { service, on_their_ports } = &reference.to else { return None };
    let service =
        cluster.service(service).filter(|it| is_plain(reference) && !it.selector.is_empty())?;
    Some((service, *on_their_ports))
}

/// What `rule` says of new pods that would become endpoints. It names today's by their addresses.
pub(crate) fn for_new_endpoints(cluster: &Cluster, rule: &Rule) -> Vec<Rule> {
    let of_reference = |reference: &Reference| {
        let (service, on_their_ports) = selecting(cluster, reference)?;
        let namespaces = Namespaces::called(&service.key.namespace);
        let pods = Peer::Pods(PodSelector { namespaces, pods: Selector::from(&service.selector) });
        let peer = Peer::all_of([pods].into_iter().chain(reference.within.iter().cloned()));
        let mut rule =
            Rule { peers: Some(vec![peer.into()]), references: Default::default(), ..rule.clone() };
        if on_their_ports {
            // Such a rule names no port itself, but it may name a protocol.
            let named = Ports::of_rule(&rule, &[]);
            let wanted =
                service.ports.iter().filter(|it| named.ranges(it.protocol).next().is_some());
            rule.ports = Some(wanted.map(target).map(Located::from).collect());
        }
        Some(rule)
    };
    rule.references.iter().filter_map(of_reference).collect()
}

fn target(port: &ServicePort) -> L4 {
    let one = |number| L4::Ports { protocol: port.protocol, first: number, last: number };
    match &port.target {
        None => one(port.port),
        Some(TargetPort::Number(number)) => one(*number),
        Some(TargetPort::Named(name)) => {
            L4::Named { name: name.clone(), protocol: Some(port.protocol) }
        }
    }
}
