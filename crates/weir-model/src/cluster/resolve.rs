//! Replaces the references of a written policy by the peers that they stand for now.

use std::collections::BTreeMap;
use std::sync::Arc;

use ipnet::IpNet;

use super::Cluster;
use crate::{
    Action, Addresses, Direction, EndpointSlice, Key, L4, Located, Namespaces, Operator, Part,
    Peer, PodSelector, Policy, Protocol, Reference, Referent, Rule, RuleList, Selector, Service,
    TargetPort, Traffic, Which,
};

impl Cluster {
    /// None if it is meant for another cluster.
    pub(super) fn resolved(&self, part: &Part, is_narrowed: bool) -> Vec<Arc<Policy>> {
        if !self.is_called(&part.if_cluster) {
            return Vec::new();
        }
        let mut all = part.policies(is_narrowed);
        for Policy { rules, left_out, .. } in &mut all {
            for direction in Direction::ALL {
                resolve(&mut rules[direction], |it| self.rules_for(self.denying_hidden(it)));
                resolve(&mut left_out[direction], |it| self.rules_for(it));
            }
        }
        let shared = |it| if it == *part.policy { part.policy.clone() } else { Arc::new(it) };
        all.into_iter().map(shared).collect()
    }

    /// A Service of `reference` whose endpoints Weir cannot know: it has no selector, and its
    /// slices may be among those that Weir does not follow.
    pub fn hidden_service(&self, reference: &Reference) -> Option<&Service> {
        let services = match &reference.to {
            Referent::Backends(which) => self.chosen_services(which),
            Referent::Endpoints { service, .. } => Vec::from_iter(self.service(service)),
            Referent::Sets { .. } | Referent::PodsIfCluster(..) => return None,
        };
        services.into_iter().find(|it| {
            (it.headless || it.other_proxy)
                && it.selector.is_empty()
                && self.slices_of(&it.key).next().is_none()
        })
    }

    /// Makes a rule that denies or passes such a Service deny whoever could be its endpoint.
    fn denying_hidden(&self, mut rule: Rule) -> Rule {
        if rule.action == Action::Allow {
            return rule;
        }
        for reference in &rule.references {
            let Some(service) = self.hidden_service(reference) else { continue };
            let outside = matches!(reference.to, Referent::Backends(_)).then_some(Peer::Outside);
            let value = Peer::all_of(outside.into_iter().chain(reference.within.iter().cloned()));
            let location = reference.location.clone();
            rule.peers.get_or_insert_default().push(Located { value, location });
            let caveat = format!(
                "Weir does not know the endpoints of Service {}, so the rule denies whoever could be one",
                service.key
            );
            (rule.action, rule.caveat) = (Action::Deny, Some(caveat.into()));
        }
        rule
    }

    fn chosen_services(&self, which: &Which) -> Vec<&Service> {
        let mut services = match (&which.namespace, &which.name) {
            (Some(home), Some(name)) => {
                Vec::from_iter(self.service(&Key::new(home.clone(), name.clone())))
            }
            _ => self.services().collect(),
        };
        services.retain(|it| which.holds(&it.key, &it.labels));
        services
    }

    fn is_called(&self, tests: &[Operator]) -> bool {
        tests.iter().all(|test| test.admits(Some(&self.name())))
    }

    /// One rule, or where endpoints count on their own ports, one for each list of ports.
    fn rules_for(&self, mut rule: Rule) -> Vec<Rule> {
        let mut by_ports = BTreeMap::<Vec<L4>, Vec<Located<Peer>>>::new();
        for reference in &rule.references {
            let located = |member| Located {
                value: Peer::all_of(Vec::into_iter(member).chain(reference.within.iter().cloned())),
                location: reference.location.clone(),
            };
            if let Referent::Endpoints { service, on_their_ports: true } = &reference.to {
                for (ports, member) in self.endpoints(service) {
                    by_ports.entry(ports).or_default().push(located(vec![member]));
                }
                continue;
            }
            let members = self.members(reference).into_iter();
            let list = if reference.of_subject { &mut rule.subject } else { &mut rule.peers };
            match reference.negated {
                true => list.get_or_insert_default().push(located(members.map(|it| !it).collect())),
                false => list.get_or_insert_default().extend(members.map(|it| located(vec![it]))),
            }
        }
        if by_ports.is_empty() {
            return vec![rule];
        }
        // Such a rule names no port itself, but it may name a protocol.
        let is_wanted = |port: &L4| {
            let protocol = Protocol::ALL.into_iter().find(|&it| match port {
                L4::Ports { protocol, .. } | L4::Named { protocol: Some(protocol), .. } => {
                    *protocol == it
                }
                L4::Named { .. } | L4::From { .. } | L4::Except { .. } | L4::Portless { .. } => {
                    false
                }
            });
            let traffic = Traffic::Port(protocol.unwrap_or_default(), 0);
            rule.ports.as_ref().is_none_or(|all| all.iter().any(|it| it.value.holds(traffic, &[])))
        };
        let variant = |(ports, peers): (Vec<L4>, _)| {
            let located = |value| Located { value, location: rule.location.clone() };
            let ports = Some(ports.into_iter().filter(is_wanted).map(located).collect());
            Rule { peers: Some(peers), ports, ..rule.clone() }
        };
        by_ports.into_iter().map(variant).collect()
    }

    /// What the objects that `reference` means hold now, before its `negated` and `within` apply.
    pub fn members(&self, reference: &Reference) -> Vec<Peer> {
        match &reference.to {
            Referent::Sets { kinds, which } => {
                let sets: Vec<_> = match &which.namespace {
                    Some(namespace) => self.sets_in(namespace).collect(),
                    None => self.address_sets().collect(),
                };
                (sets.into_iter())
                    .filter(|set| kinds.contains(&set.kind) && self.is_chosen(which, set))
                    .map(|set| Peer::Addresses(set.addresses.clone()))
                    .collect()
            }
            Referent::Backends(which) => {
                let backends = |service: &Service| {
                    selected_by(service).unwrap_or_else(|| {
                        Peer::all_of([addresses(self.slices_of(&service.key)), Peer::Outside])
                    })
                };
                self.chosen_services(which).into_iter().map(backends).collect()
            }
            Referent::Endpoints { service, .. } => {
                self.endpoints(service).into_iter().map(|(_, member)| member).collect()
            }
            Referent::PodsIfCluster(pods, tests) => {
                Vec::from_iter(self.is_called(tests).then(|| Peer::Pods(pods.clone())))
            }
        }
    }

    /// A Service's endpoints by their ports. The same endpoints in other slices give the same.
    fn endpoints(&self, key: &Key) -> Vec<(Vec<L4>, Peer)> {
        let one = |protocol, port| L4::Ports { protocol, first: port, last: port };
        // Weir does not follow the slices of a Service that it does not serve, such as a headless
        // one. They hold the pods that it selects.
        if let Some(service) = self.service(key).filter(|it| it.why_ignored().is_some())
            && let Some(pods) = selected_by(service)
        {
            let ports = service.ports.iter().map(|port| match &port.target {
                None => one(port.protocol, port.port),
                Some(TargetPort::Number(number)) => one(port.protocol, *number),
                Some(TargetPort::Named(name)) => {
                    L4::Named { name: name.clone(), protocol: Some(port.protocol) }
                }
            });
            return vec![(ports.collect(), pods)];
        }
        let mut by_ports = BTreeMap::<_, Vec<_>>::new();
        for slice in self.slices_of(key) {
            let mut ports = Vec::from_iter(slice.ports.iter().map(|it| one(it.protocol, it.port)));
            ports.sort();
            by_ports.entry(ports).or_default().push(slice);
        }
        by_ports.into_iter().map(|(ports, slices)| (ports, addresses(slices))).collect()
    }
}

/// Replaces each rule that has references. The others stay shared.
fn resolve(list: &mut RuleList, rules_for: impl Fn(Rule) -> Vec<Rule>) {
    for rule in std::mem::take(&mut list.0) {
        match rule.references.is_empty() {
            true => list.0.push(rule),
            false => list.extend(rules_for(Arc::unwrap_or_clone(rule))),
        }
    }
}

fn selected_by(service: &Service) -> Option<Peer> {
    let namespaces = Namespaces::called(&service.key.namespace);
    let pods = Selector::from(&service.selector);
    (!pods.is_empty()).then_some(Peer::Pods(PodSelector { namespaces, pods }))
}

fn addresses<'a>(slices: impl IntoIterator<Item = &'a EndpointSlice>) -> Peer {
    let endpoints = slices.into_iter().flat_map(|slice| &slice.endpoints);
    Addresses::from_iter(endpoints.map(|it| IpNet::from(it.ip))).into()
}
