//! Of the rules that did not allow a flow, the one that was most likely meant to, and what it
//! lacks.

use std::net::SocketAddr;

use ipnet::IpNet;

use crate::policy::{DecidedBy, Decision, Matcher, RuleOf};
use crate::{
    Action, Direction, Family, L4, Labelled, Located, Location, Name, Namespaces, Peer,
    Requirement, Term,
};

#[derive(Clone, PartialEq)]
pub(super) struct Nearest<'a> {
    pub rule: RuleOf<'a>,
    pub misses: Vec<(Miss<'a>, &'a Location)>,
}

#[derive(Clone, PartialEq)]
pub(super) enum Miss<'a> {
    /// The peer is not in this namespace, the policy's own.
    Namespace(&'a Name),
    NamespaceLabel(&'a Requirement),
    Label(&'a Requirement),
    /// A term of its selector of pods or of namespaces.
    Term(&'a Term),
    /// The peer is none of this, and there is no more to say.
    Peer(&'a Peer),
    /// The rule asks this of the selected pod itself.
    Subject(&'a Peer),
    NotAPod,
    Excepted(IpNet),
    Outside(IpNet),
    /// The block holds the Service's address, which policy never sees.
    ServiceAddress(IpNet),
    Ports(&'a [Located<L4>]),
    /// The rule names this port of the Service, which policy never sees.
    ServicePort(u16),
}

/// `orig_dst` is the target before translation. A rule that denies is its own explanation.
pub(super) fn nearest<'a>(
    matcher: &Matcher<'a>,
    decision: &Decision<'a>,
    orig_dst: SocketAddr,
) -> Option<Nearest<'a>> {
    let DecidedBy::Isolated(policies) = &decision.decided_by else { return None };
    let rules = policies.iter().flat_map(|policy| RuleOf::all(policy, matcher.question.direction));
    let scale = Scale { matcher, orig_dst };
    let weighed =
        rules.filter(|it| it.rule.action == Action::Allow).filter_map(|rule| scale.weigh(rule));
    weighed.min_by_key(|(distance, _)| *distance).map(|(_, nearest)| nearest)
}

/// Distances are small where one slip explains the miss, and large where the rule is about
/// something else.
struct Scale<'m, 'a> {
    matcher: &'m Matcher<'a>,
    orig_dst: SocketAddr,
}

impl<'a> Scale<'_, 'a> {
    /// `None` for a rule that matches nobody.
    fn weigh(&self, of: RuleOf<'a>) -> Option<(usize, Nearest<'a>)> {
        let rule = of.rule;
        let (mut distance, mut misses) = (0, Vec::new());
        if !self.matcher.matches_peers(rule) {
            let peers = rule.peers.iter().flatten().map(|it| (self.peer(&it.value), &it.location));
            let ((far, why), location) = peers.min_by_key(|((far, _), _)| *far)?;
            misses.extend(why.into_iter().map(|miss| (miss, location)));
            distance += far;
        }
        if !self.matcher.matches_subject(rule) {
            let wanted = rule.subject.as_ref()?.first()?;
            misses.push((Miss::Subject(&wanted.value), &wanted.location));
            distance += 4;
        }
        if !self.matcher.matches_ports(rule) {
            let (far, why, location) = self.ports(rule.ports.as_deref()?)?;
            distance += far + if misses.is_empty() { 0 } else { 4 };
            misses.extend(why.into_iter().map(|miss| (miss, location)));
        }
        // To match by naming nothing is no sign that the rule was meant for this flow.
        distance += 3 * usize::from(rule.peers.is_none()) + usize::from(rule.ports.is_none());
        Some((distance, Nearest { rule: of, misses }))
    }

    fn peer(&self, peer: &'a Peer) -> (usize, Vec<Miss<'a>>) {
        let address = self.matcher.question.peer;
        match (peer, &self.matcher.selectable) {
            (Peer::Pods(wanted), Some((pod, namespace))) => {
                let mut misses = match &wanted.namespaces {
                    Namespaces::Named(name) if *name == namespace.name => Vec::new(),
                    Namespaces::Named(name) => vec![Miss::Namespace(name)],
                    Namespaces::Matching(selector) => {
                        let labels =
                            Labelled { own: &namespace.labels, namespace: None, account: None };
                        let terms = selector.terms().iter().filter(|it| !it.selects(&labels));
                        let unmet = selector.unmet(&namespace.labels).map(Miss::NamespaceLabel);
                        unmet.chain(terms.take(1).map(|_| Miss::Peer(peer))).collect()
                    }
                };
                misses.extend(wanted.pods.unmet(&pod.labels).map(Miss::Label));
                let pod = self.matcher.cluster.labelled(pod, namespace);
                misses.extend(
                    wanted.pods.terms().iter().filter(|it| !it.selects(&pod)).map(Miss::Term),
                );
                (2 * misses.len(), misses)
            }
            (Peer::Pods(_), None) => (6, vec![Miss::NotAPod]),
            (Peer::Nodes(_) | Peer::OwnNode | Peer::Outside | Peer::Not(_), _) => {
                (6, vec![Miss::Peer(peer)])
            }
            (Peer::Addresses(_) | Peer::All(_), _) => {
                let holds = peer.leaves().first().is_some_and(|it| it.cidr_holds(address));
                (if holds { 1 } else { 5 }, vec![Miss::Peer(peer)])
            }
            (Peer::Cidr { cidr, except }, pod) => {
                let (far, miss) = match except.iter().find(|hole| hole.contains(&address)) {
                    Some(hole) => (if pod.is_some() { 4 } else { 1 }, Miss::Excepted(*hole)),
                    None if self.is_egress() && peer.cidr_holds(self.orig_dst.ip()) => {
                        (1, Miss::ServiceAddress(*cidr))
                    }
                    None if pod.is_some() => (5, Miss::Outside(*cidr)),
                    None if Family::of(address).holds(cidr.addr()) => (2, Miss::Outside(*cidr)),
                    None => (3, Miss::Outside(*cidr)),
                };
                (far, vec![miss])
            }
        }
    }

    fn is_egress(&self) -> bool {
        self.matcher.question.direction == Direction::Egress
    }

    fn ports(&self, all: &'a [Located<L4>]) -> Option<(usize, Vec<Miss<'a>>, &'a Location)> {
        let Some((protocol, port)) = self.matcher.question.traffic.port() else {
            return Some((2, vec![Miss::Ports(all)], &all.first()?.location));
        };
        let holding = |number: u16, same_protocol: bool| {
            all.iter().find(|it| {
                it.value.ranges(&[]).into_iter().any(|(theirs, first, last)| {
                    (theirs == protocol) == same_protocol && (first..=last).contains(&number)
                })
            })
        };
        let orig_dst = self.orig_dst.port();
        Some(if let Some(entry) = holding(orig_dst, true) {
            (1, vec![Miss::Ports(all), Miss::ServicePort(orig_dst)], &entry.location)
        } else if let Some(entry) = holding(port, false) {
            (0, vec![Miss::Ports(all)], &entry.location)
        } else {
            (2, vec![Miss::Ports(all)], &all.first()?.location)
        })
    }
}
