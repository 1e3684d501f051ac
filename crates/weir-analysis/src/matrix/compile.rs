//! Puts policies in the order of evaluation, with a number for each different peer.

use std::collections::{HashMap, HashSet};

use indexmap::IndexSet;
use weir_model::policy::Audited;
use weir_model::{Cluster, Direction, Name, Peer, PerDirection, PodSelector, Policy, Rule};

use super::covered::Covered;
use super::identity::{Compiled, CompiledRule, Use};
use crate::{Addresses, Ports, in_force};

/// A peer, in the terms that identities are found by.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Term<'a> {
    Pods(&'a PodSelector),
    Block(Addresses),
}

impl<'a> Term<'a> {
    pub fn selector(&self) -> Option<&'a PodSelector> {
        match self {
            Self::Pods(selector) => Some(selector),
            Self::Block(_) => None,
        }
    }

    pub fn addresses(&self) -> Option<&Addresses> {
        match self {
            Self::Pods(_) => None,
            Self::Block(set) => Some(set),
        }
    }
}

/// What rules share if they are about the same flows, peers aside: the tier, the direction, the
/// subject and the ports.
type Class<'a> = (usize, Direction, &'a PodSelector, Ports);

pub(super) struct Compiler<'a> {
    cluster: &'a Cluster,
    pub terms: IndexSet<Term<'a>>,
    pub port_names: HashSet<&'a Name>,
    /// What the blocks of each class have matched so far. A later one is cut down to the rest, so
    /// that an address is in few blocks however they overlap.
    covered: HashMap<Class<'a>, Covered>,
}

impl<'a> Compiler<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        let (terms, port_names, covered) = Default::default();
        Self { cluster, terms, port_names, covered }
    }

    fn rule(
        &mut self,
        (tier, direction, policy): (usize, Direction, &'a Policy),
        rule: &'a Rule,
    ) -> CompiledRule<'a> {
        let mut ports = Some(Ports::of_rule(rule, &[]));
        for name in rule.ports.iter().flatten().flat_map(|entry| entry.value.names()) {
            self.port_names.insert(name);
            ports = None;
        }
        let Some(written) = &rule.peers else {
            let peers = vec![self.terms.insert_full(Term::Block(Addresses::all())).0];
            return CompiledRule { rule, peers, ports };
        };
        let mut own = Covered::default();
        let covered = match &ports {
            Some(ports) if written.iter().any(|peer| peer.value.as_pods().is_none()) => {
                self.covered.entry((tier, direction, &policy.subject, ports.clone())).or_default()
            }
            _ => &mut own,
        };
        let terms = written.iter().map(|peer| match &peer.value {
            Peer::Pods(selector) => Term::Pods(selector),
            // PLACEHOLDER
            it @ (Peer::Cidr { .. }
            | Peer::Nodes(_)
            | Peer::Addresses(_)
            | Peer::OwnNode
            | Peer::Outside
            | Peer::All(_)
            | Peer::Not(_)) => Term::Block(covered.add(&Addresses::of_peer(it, self.cluster))),
        });
        let peers = terms.map(|term| self.terms.insert_full(term).0).collect();
        CompiledRule { rule, peers, ports }
    }

    pub fn policies(&mut self, audited: Audited) -> Vec<Compiled<'a>> {
        let (cluster, mut compiled) = (self.cluster, Vec::new());
        let tiers = cluster.by_tier(in_force(cluster, audited));
        for (at, (tier, policies)) in tiers.into_iter().enumerate() {
            compiled.extend(policies.into_iter().map(|policy| Compiled {
                policy,
                tier: at,
                denies_by_default: PerDirection::from_fn(|it| policy.denies_by_default(tier, it)),
                is_allow_list: PerDirection::from_fn(|it| policy.is_allow_list(tier, it)),
                rules: PerDirection::from_fn(|it| {
                    policy.rules[it].iter().map(|rule| self.rule((at, it, policy), rule)).collect()
                }),
            }));
        }
        compiled
    }
}

/// For each of the `peers`, where it is written, in order.
pub(super) fn uses(policies: &[Compiled], direction: Direction, peers: usize) -> Vec<Vec<Use>> {
    let mut uses = vec![Vec::new(); peers];
    for (policy, compiled) in policies.iter().enumerate() {
        for (rule, compiled) in compiled.rules[direction].iter().enumerate() {
            for (peer, &id) in compiled.peers.iter().enumerate() {
                uses[id].push(Use { policy, rule, peer });
            }
        }
    }
    uses
}
