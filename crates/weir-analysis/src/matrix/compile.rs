//! Puts policies in the order of evaluation, with a number for each different peer.

use std::collections::{HashMap, HashSet};

use indexmap::IndexSet;
use weir_model::policy::Audited;
use weir_model::{
    Cluster, Direction, Located, Name, Peer, PerDirection, PodSelector, Policy, Rule,
};

use super::covered::Covered;
use super::identity::{Compiled, CompiledRule, Use};
use super::term::Term;
use crate::peers::{Blocks, has_unlisted_addresses};
use crate::{Ports, in_force};

/// What rules share if they are about the same flows, peers aside: the tier, the direction, the
/// subject, the ports, and whether they bind the pod's own node.
type Class<'a> = (usize, Direction, &'a PodSelector, Ports, bool);

pub(super) struct Compiler<'a> {
    cluster: &'a Cluster,
    pub terms: IndexSet<Term<'a>>,
    pub port_names: HashSet<&'a Name>,
    /// Whether any rule tells a pod's own node from the others.
    pub tells_own_node: bool,
    has_unlisted_addresses: bool,
    blocks: Blocks,
    /// What the blocks of each class have matched so far. A later one is cut down to the rest, so
    /// that an address is in few blocks however they overlap.
    covered: HashMap<Class<'a>, [Covered; 3]>,
}

impl<'a> Compiler<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        let (terms, port_names, blocks, covered, tells_own_node) = Default::default();
        let has_unlisted_addresses = has_unlisted_addresses(cluster);
        let mut compiler = Self {
            cluster,
            terms,
            port_names,
            tells_own_node,
            has_unlisted_addresses,
            blocks,
            covered,
        };
        let mut rules = cluster.policies().flat_map(|it| it.rules.values().flatten());
        compiler.tells_own_node = rules.any(|rule| compiler.depends_on_node(rule));
        compiler
    }

    /// Whether it matters to `rule` which node its subject is on.
    fn depends_on_node(&self, rule: &Rule) -> bool {
        let mut leaves = rule.peers.iter().flatten().flat_map(|peer| peer.value.leaves());
        rule.binds_own_node
            || leaves.any(|it| {
                *it == Peer::OwnNode || *it == Peer::Outside && self.has_unlisted_addresses
            })
    }

    fn ids(&mut self, peers: &'a [Located<Peer>], class: Option<Class<'a>>) -> Vec<usize> {
        let mut own = Default::default();
        let covered =
            match class.filter(|_| peers.iter().any(|peer| peer.value.as_pods().is_none())) {
                Some(class) => self.covered.entry(class).or_default(),
                None => &mut own,
            };
        let id = |peer: &'a Located<Peer>| {
            let mut term = Term::of(&peer.value, self.cluster, &self.blocks, self.tells_own_node);
            term.addresses
                .iter_mut()
                .zip(&mut *covered)
                .for_each(|(set, covered)| *set = covered.add(set));
            self.terms.insert_full(term).0
        };
        peers.iter().map(id).collect()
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
        let numbered = ports.clone().filter(|_| rule.subject.is_none());
        let class =
            numbered.map(|ports| (tier, direction, &policy.subject, ports, rule.binds_own_node));
        let peers = match &rule.peers {
            Some(peers) => self.ids(peers, class),
            None => vec![self.terms.insert_full(Term::anyone()).0],
        };
        let subject = rule.subject.as_ref().map(|wanted| self.ids(wanted, None));
        CompiledRule { rule, peers, subject, ports }
    }

    pub fn policies(&mut self, audited: Audited) -> Vec<Compiled<'a>> {
        let (cluster, mut compiled) = (self.cluster, Vec::new());
        let tiers = cluster.by_tier(in_force(cluster, audited));
        for (at, (tier, policies)) in tiers.into_iter().enumerate() {
            compiled.extend(policies.into_iter().map(|policy| Compiled {
                depends_on_node: policy.rules.values().flatten().any(|it| self.depends_on_node(it)),
                narrows_subject: policy.rules.values().flatten().any(|it| it.subject.is_some()),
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
