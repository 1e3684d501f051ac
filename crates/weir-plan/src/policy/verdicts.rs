//! Flattens an endpoint policy's tiers and rules, for one identity of peers, into a verdict for
//! each port.

use std::collections::BTreeSet;

use weir_model::{Action, ContainerPort, Family, L4};

use super::endpoint_policy::EndpointPolicy;
use super::flat_rule::{FlatRule, spans};
use super::identities::Identity;
use super::tables::{Allowed, NodeAccess, PortRule, Span};

/// The facts about an identity that an endpoint policy's verdicts depend on. Identities with equal
/// views share a port table.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct View<'a> {
    /// Its family if it is in no CIDR, and whether it is a pod. They decide the wide rules.
    kind: (Option<Family>, bool),
    /// The indexes of the rules that hold it by an id or a compound.
    named_by: Vec<usize>,
    ports: &'a [ContainerPort],
    /// Only the rules that bind the node hold it, and no tier's default does.
    is_own_node: bool,
}

/// A rule that holds an identity, with its index before it and its ports as numbers after it.
type ResolvedRule<'a> = (usize, &'a FlatRule, Option<Vec<Span>>);

impl<'a> View<'a> {
    /// With the work that it has taken, in the units of [`port_table`].
    pub fn new(policy: &EndpointPolicy, identity: &'a Identity) -> (Self, usize) {
        let lists = identity.peer_ids().filter_map(|id| policy.rules_by_peer.get(id));
        let mut named_by = Vec::from_iter(lists.flatten().chain(&policy.unanchored_rules).copied());
        named_by.sort_unstable();
        named_by.dedup();
        let mut work = 1 + named_by.len();
        named_by.retain(|&at| {
            policy.rules.get(at).is_some_and(|FlatRule { peers, .. }| {
                work += peers.steps();
                peers.compounds.is_empty() || identity.is_among(peers)
            })
        });
        let kind = (identity.blocks.is_none().then_some(identity.family), identity.pod.is_some());
        let ports = if policy.port_names.is_empty() { &[] } else { identity.ports() };
        (Self { kind, named_by, ports, is_own_node: identity.is_own_node }, work)
    }

    /// The indexes of the rules that hold it, in order.
    fn rules(&self, policy: &EndpointPolicy) -> Vec<usize> {
        if self.is_own_node {
            let rules = policy.rules.iter().enumerate();
            return rules.filter(|(_, rule)| rule.binds_node).map(|(at, _)| at).collect();
        }
        let (family, is_pod) = self.kind;
        let holds = |rule: &FlatRule| {
            let peers = &rule.peers;
            peers.anyone
                || (peers.any_pod && is_pod)
                || family.is_some_and(|family| peers.families.contains(&family))
        };
        let wide = policy.wide_rules.iter().filter(|&&at| policy.rules.get(at).is_some_and(holds));
        let mut rules = Vec::from_iter(wide.chain(&self.named_by).copied());
        rules.sort();
        rules.dedup();
        rules
    }

    fn resolved<'s>(&self, policy: &'s EndpointPolicy, rules: &[usize]) -> Vec<ResolvedRule<'s>> {
        let numbers =
            |ports: &Vec<L4>| ports.iter().flat_map(|port| spans(port, self.ports)).collect();
        let rules = rules.iter().filter_map(|&at| Some((at, policy.rules.get(at)?)));
        rules.map(|(at, rule)| (at, rule, rule.ports.as_ref().map(numbers))).collect()
    }
}

/// Where a stretch of traffic with one verdict begins, as in a [`Span`]. `None` stands for traffic
/// that no rule lists.
type Edge = Option<u32>;

/// Whether each stretch is allowed, and the number of the rule that says so. The first rule of a
/// tier that holds a stretch takes it, so each is visited once in a tier however many rules there
/// are.
fn paint(
    policy: &EndpointPolicy,
    mut rules: &[ResolvedRule],
    edges: &[Edge],
    with_audited: bool,
    with_defaults: bool,
) -> Vec<(bool, u32)> {
    let mut verdicts = vec![None; edges.len()];
    for (position, tier) in policy.tiers.iter().enumerate() {
        let own;
        (own, rules) = rules.split_at(rules.partition_point(|(index, ..)| *index < tier.end));
        let mut open = BTreeSet::from_iter((0..edges.len()).filter(|&at| verdicts[at].is_none()));
        for (index, rule, ranges) in own.iter().filter(|it| with_audited || !it.1.audited) {
            let verdict = match rule.action {
                Action::Allow => Some((true, policy.rule_number(*index))),
                Action::Deny => Some((false, policy.rule_number(*index))),
                Action::Pass => None,
            };
            let stretches = |span: &Span| {
                edges.partition_point(|&edge| edge < Some(span.first))
                    ..edges.partition_point(|&edge| edge <= Some(span.last))
            };
            let all = ranges.is_none().then_some(0..edges.len());
            for stretches in ranges.iter().flatten().map(stretches).chain(all) {
                open.extract_if(stretches, |_| true).for_each(|at| verdicts[at] = verdict);
            }
        }
        if with_defaults && tier.denies_by_default[usize::from(with_audited)] {
            let verdict = Some((false, policy.default_number(position)));
            open.into_iter().for_each(|at| verdicts[at] = verdict);
        }
    }
    let undecided = (true, policy.default_number(policy.tiers.len()));
    verdicts.into_iter().map(|verdict| verdict.unwrap_or(undecided)).collect()
}

/// The entries that an identity needs on top of its parent's, and how much work they took. Their
/// offsets are whole rule numbers, or zero unless `with_numbers`.
pub fn port_table(
    policy: &EndpointPolicy,
    own: &View,
    parent: Option<&View>,
    with_numbers: bool,
) -> (Vec<PortRule>, usize) {
    let with_defaults = !own.is_own_node;
    if own.is_own_node && policy.node_access == NodeAccess::Free {
        return (Vec::new(), 0);
    }
    let (own_rules, parent_rules) = (own.rules(policy), parent.map(|it| it.rules(policy)));
    let work = 2 * policy.wide_rules.len();
    if parent_rules.as_ref() == Some(&own_rules) && own.ports.is_empty() {
        return (Vec::new(), work);
    }
    let own = own.resolved(policy, &own_rules);
    let parent = parent.zip(parent_rules).map(|(it, rules)| it.resolved(policy, &rules));

    let all = own.iter().chain(parent.iter().flatten());
    let ranges = all.flat_map(|(.., ranges)| ranges.iter().flatten());
    let ends = ranges.flat_map(|span| [span.first, span.last + 1]);
    let mut edges = Vec::from_iter(ends.chain([0, 1 << Span::BITS]).map(Some));
    let work = work + 4 * edges.len();
    edges.push(None);
    edges.sort_unstable();
    edges.dedup();
    let verdicts = |rules: &Vec<ResolvedRule>| -> Vec<PortRule> {
        let [enforced, audited] =
            [false, true].map(|it| paint(policy, rules, &edges, it, with_defaults));
        let both = enforced.into_iter().zip(audited);
        let verdicts = both.map(|((enforced, by), (audited, audited_by))| {
            // A denial is what needs explaining, so an audited one goes before an enforced allow.
            let number = if enforced && !audited { audited_by } else { by };
            let rule_offset = if with_numbers { number } else { 0 };
            PortRule { ports: None, allowed: Allowed { enforced, audited }, rule_offset }
        });
        verdicts.collect()
    };

    let own = verdicts(&own);
    let rest = own[0];
    // An entry for all the rest hides the parent altogether.
    let inherited = parent.as_ref().map(verdicts).filter(|inherited| inherited[0] == rest);
    let mut rules = Vec::from_iter(inherited.is_none().then_some(rest));
    for (at, (pair, &verdict)) in edges.windows(2).zip(&own).enumerate() {
        let &[Some(first), Some(end)] = pair else { continue };
        if verdict == inherited.as_ref().map_or(rest, |inherited| inherited[at]) {
            continue;
        }
        match rules.last_mut() {
            Some(PortRule { ports: Some(span), allowed, rule_offset })
                if (*allowed, *rule_offset) == (verdict.allowed, verdict.rule_offset)
                    && span.last + 1 == first =>
            {
                span.last = end - 1
            }
            _ => rules.push(PortRule { ports: Some(Span { first, last: end - 1 }), ..verdict }),
        }
    }
    (rules, work)
}
