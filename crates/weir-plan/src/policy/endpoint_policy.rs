//! The rules of one pod in one direction, in the order in which they are tried.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use weir_model::policy::{Audited, DecidedBy, RuleOf};
use weir_model::{
    Action, Cluster, Direction, L4, Name, Order, Pod, Policy, PolicyId, Referent, Rule, Tier,
};

use super::flat_rule::{Context, FlatRule};
use super::limits::{Excess, MAX_ENTRIES, MAX_SET_BLOCKS, MAX_WRITTEN};
use super::peer_sets::{Lists, Lowering, PeerSet, Peers, ranges_in, size_of_peer};
use super::tables::{NodeAccess, Side};
use crate::id::{Id, id_of};

/// The rules of one pod in one direction, from all the policies that select it.
#[derive(Debug, Default)]
pub struct EndpointPolicy {
    pub id: Id,
    pub rules: Vec<FlatRule>,
    /// Of each rule. They are no part of the id.
    pub origins: Vec<Origin>,
    /// The tiers that its rules are in, in order.
    pub tiers: Vec<FlatTier>,
    /// Whether its enforced policies may deny something.
    pub restricts: bool,
    pub node_access: NodeAccess,
    /// How many blocks it may have.
    pub most_blocks: usize,
    /// The peers that its rules name by id.
    pub peers: Vec<(Id, Rc<PeerSet>)>,
    /// The indexes of the rules that name each of those.
    pub rules_by_peer: HashMap<Id, Vec<usize>>,
    /// The indexes of the rules that hold an identity whatever ids it has.
    pub wide_rules: Vec<usize>,
    /// Those of the rules whose compounds must be held against every identity.
    pub unanchored_rules: Vec<usize>,
    pub port_names: BTreeSet<Name>,
    /// The one that is named if the endpoint policy is too large, an audited one first. No part of
    /// the id.
    pub largest_policy: PolicyId,
    /// Why its rules have not even been read. It then allows nothing.
    pub excess: Option<Excess>,
    /// If some of its policies are audited, the endpoint policy of the others, which may be none.
    /// It stands in when this one is too large.
    pub without_audited: Option<Option<Rc<EndpointPolicy>>>,
}

/// How many peers and ports a policy's rules have in one direction, which is what compiling it
/// costs.
pub fn size_of(policy: &Policy, direction: Direction) -> usize {
    let of = |rule: &Rule| {
        let peers = rule.peers.iter().chain(&rule.subject).flatten();
        let peers: usize = peers.map(|it| size_of_peer(&it.value, &mut |_| ())).sum();
        1 + peers + rule.ports.as_ref().map_or(0, Vec::len)
    };
    policy.rules[direction].iter().map(of).sum()
}

/// At least how many blocks the long lists of `rules` have together.
fn listed_blocks<'a>(rules: impl Iterator<Item = &'a Rule>) -> usize {
    let mut lists = HashMap::default();
    for peer in rules.flat_map(|rule| rule.peers.iter().flatten()) {
        size_of_peer(&peer.value, &mut |it| _ = lists.insert(Arc::as_ptr(it), ranges_in(it)));
    }
    lists.values().sum()
}

/// The policy and position at which a rule is written. Origins sort in the order of evaluation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub tier: Tier,
    pub order: Order,
    pub policy: PolicyId,
    /// Counted from 0.
    pub index: usize,
    /// As [`Rule::written_at`].
    pub written_at: Option<(Name, usize)>,
}

impl Origin {
    /// `ingress rule 2 of NetworkPolicy shop/db`.
    pub fn describe(&self, direction: Direction) -> String {
        let rule = Rule { written_at: self.written_at.clone(), ..Rule::default() };
        format!("{} of {}", rule.title(direction, self.index), self.policy)
    }
}

impl Ord for Origin {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        let [ours, theirs] = [self, other].map(|it| (&it.tier, it.policy.rank(it.order), it.index));
        ours.cmp(&theirs)
    }
}

impl PartialOrd for Origin {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

/// One tier of an endpoint policy.
#[derive(Debug)]
pub struct FlatTier {
    pub tier: Tier,
    /// The index after that of its last rule.
    pub end: usize,
    /// Whether it denies what no rule matches: without the audited policies, and with them.
    pub denies_by_default: [bool; 2],
}

impl EndpointPolicy {
    /// `None` if no policy applies.
    pub fn of(
        context: Context,
        pod: &Pod,
        policies: &[&Policy],
        direction: Direction,
        lists: &mut Lists,
    ) -> Option<Self> {
        let cluster = context.cluster;
        let size = |policy: &&Policy| size_of(policy, direction);
        let applying = policies.iter().copied().filter(|it| it.applies(direction));
        let (audited, enforced): (Vec<_>, Vec<_>) =
            applying.clone().partition(|it| cluster.is_audited(it));
        let largest = audited
            .iter()
            .copied()
            .max_by_key(size)
            .or(enforced.iter().copied().max_by_key(size))?;
        let without_audited = (!audited.is_empty())
            .then(|| Self::of(context, pod, &enforced, direction, lists).map(Rc::new));
        let mut flat = Self { largest_policy: largest.id(), without_audited, ..Self::default() };
        let rules = || policies.iter().flat_map(|it| &it.rules[direction]);
        let mut references = rules().flat_map(|rule| &rule.references);
        let has_sets = references.any(|it| matches!(it.to, Referent::Sets { .. }));
        flat.most_blocks = if has_sets { MAX_SET_BLOCKS } else { MAX_ENTRIES };
        let (written, blocks) = (policies.iter().map(size).sum(), listed_blocks(rules()));
        flat.excess = (written > MAX_WRITTEN).then_some(Excess::Written(written));
        if blocks > flat.most_blocks {
            flat.excess = Some(Excess::Blocks { count: blocks, limit: flat.most_blocks });
        }
        if flat.excess.is_some() {
            let mut rules = enforced.iter().flat_map(|it| &it.rules[direction]);
            if rules.any(|rule| context.node.is_bound_by(rule)) {
                flat.node_access = NodeAccess::Restricted;
            }
            flat.restricts = enforced.iter().any(|policy| {
                policy.denies_by_default(cluster.tier_of(policy), direction)
                    || policy.rules[direction].iter().any(|rule| rule.action != Action::Allow)
            });
            flat.id = id_of(&(&flat.largest_policy, written, blocks, flat.restricts));
            return Some(flat);
        }
        for (tier, policies) in cluster.by_tier(applying) {
            let mut denies_by_default = [false; 2];
            for policy in policies {
                let audited = cluster.is_audited(policy);
                if policy.denies_by_default(tier, direction) {
                    denies_by_default = [denies_by_default[0] || !audited, true];
                }
                for (index, rule) in policy.rules[direction].iter().enumerate() {
                    let lowering = &mut Lowering { lists, sets: &mut flat.peers };
                    let lowered =
                        FlatRule::of(context, (rule, audited), (pod, direction), lowering);
                    flat.add(lowered);
                    let (tier, order) = (tier.clone(), policy.order);
                    let (policy, written_at) = (policy.id(), rule.written_at.clone());
                    flat.origins.push(Origin { tier, order, policy, index, written_at });
                }
            }
            flat.restricts |= denies_by_default[0];
            flat.tiers.push(FlatTier {
                tier: tier.clone(),
                end: flat.rules.len(),
                denies_by_default,
            });
        }
        let tiers = Vec::from_iter(flat.tiers.iter().map(|it| (it.end, it.denies_by_default)));
        flat.id = id_of(&(&flat.rules, tiers, has_sets));
        (!flat.rules.is_empty() || flat.tiers.iter().any(|it| it.denies_by_default[1]))
            .then_some(flat)
    }

    fn add(&mut self, rule: FlatRule) {
        let (index, peers) = (self.rules.len(), &rule.peers);
        let mut ids = peers.ids.clone();
        for compound in &peers.compounds {
            match compound.all.iter().find_map(Peers::anchors) {
                Some(anchors) => ids.extend(anchors),
                None if self.unanchored_rules.last() == Some(&index) => {}
                None => self.unanchored_rules.push(index),
            }
        }
        ids.into_iter().for_each(|id| self.rules_by_peer.entry(id).or_default().push(index));
        self.wide_rules.extend(peers.is_wide().then_some(index));
        if rule.binds_node {
            let access = if rule.audited { NodeAccess::Audited } else { NodeAccess::Restricted };
            self.node_access = self.node_access.max(access);
        }
        self.port_names.extend(rule.ports.iter().flatten().flat_map(L4::names).cloned());
        self.restricts |= !rule.audited && rule.action == Action::Deny;
        self.rules.push(rule);
    }

    /// The number of the rule at `index`. After its rules come its tiers' default actions, and then
    /// the allowing of what no tier decides.
    pub fn rule_number(&self, index: usize) -> u32 {
        index as u32 + 1
    }

    /// The number of the default action of the tier at `index`, or past the last tier, of no
    /// decision.
    pub fn default_number(&self, index: usize) -> u32 {
        self.rule_number(self.rules.len() + index)
    }

    /// What `number` stands for. `cluster` must still have the policies that `pod`'s was compiled
    /// from.
    pub fn decided_by<'a>(
        &self,
        cluster: &'a Cluster,
        pod: &Pod,
        direction: Direction,
        number: NonZeroU32,
        audited: Audited,
    ) -> Option<DecidedBy<'a>> {
        let index = number.get() as usize - 1;
        if let Some(origin) = self.origins.get(index) {
            let mut rules = RuleOf::all(cluster.policy(&origin.policy)?, direction);
            return rules.nth(origin.index).map(DecidedBy::Rule);
        }
        let Some(FlatTier { tier: Tier { id, .. }, .. }) =
            self.tiers.get(index - self.origins.len())
        else {
            return Some(DecidedBy::Open);
        };
        let mut policies = cluster.policies_of(pod);
        policies.retain(|policy| {
            let tier = cluster.tier_of(policy);
            tier.id == *id
                && policy.denies_by_default(tier, direction)
                && (audited == Audited::Included || !cluster.is_audited(policy))
        });
        (!policies.is_empty()).then_some(DecidedBy::Isolated(policies))
    }

    pub fn side(&self) -> Side {
        Side {
            endpoint_policy: self.id,
            restricts: self.restricts,
            needs_every_pod: self.rules.iter().any(|it| !it.audited && it.favours_unknown_pods),
            node_access: self.node_access,
        }
    }
}
