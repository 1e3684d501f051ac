//! The rules of one pod in one direction, in the order in which they are tried.

use std::collections::BTreeSet;
use std::num::NonZeroU32;
use std::rc::Rc;

use foldhash::HashMap;
use ipnet::IpNet;
use weir_model::policy::{Audited, DecidedBy, RuleOf};
use weir_model::{
    Action, Cluster, Direction, Family, L4, Name, Order, Peer, Pod, PodSelector, Policy, PolicyId,
    Rule, Selector, Tier, TierId,
};

use super::limits::{Excess, MAX_WRITTEN};
use super::tables::Side;
use crate::id::{Id, id_of};

/// A rule's blocks are taken as one peer from this many on. Fewer stay apart, since other rules are
/// likely to share them.
const LONG_LIST: usize = 16;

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
    /// The peers that its rules name by id.
    pub peers: Vec<(Id, Rc<PeerSet>)>,
    /// The indexes of the rules that name each of those.
    pub rules_by_peer: HashMap<Id, Vec<usize>>,
    /// The indexes of the rules that hold an identity whatever ids it has.
    pub wide_rules: Vec<usize>,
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

/// Peers that a rule does not tell apart.
#[derive(Debug, Hash)]
pub enum PeerSet {
    Pods(PodSelector),
    Nodes(Selector),
    Blocks { cidrs: Vec<IpNet>, except: Vec<IpNet> },
}

/// How many peers and ports a policy's rules have in one direction, which is what compiling it
/// costs.
pub fn size_of(policy: &Policy, direction: Direction) -> usize {
    let of = |rule: &Rule| {
        1 + rule.peers.as_ref().map_or(0, Vec::len) + rule.ports.as_ref().map_or(0, Vec::len)
    };
    policy.rules[direction].iter().map(of).sum()
}

/// The policy and position at which a rule is written. Origins sort in the order of evaluation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub tier: Tier,
    pub order: Order,
    pub policy: PolicyId,
    /// Counted from 0.
    pub index: usize,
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
    pub id: TierId,
    /// The index after that of its last rule.
    pub end: usize,
    /// Whether it denies what no rule matches: without the audited policies, and with them.
    pub denies_by_default: [bool; 2],
}

/// One rule of an endpoint policy, with its peers as ids.
#[derive(Debug, Hash)]
pub struct FlatRule {
    pub action: Action,
    pub audited: bool,
    pub peers: Peers,
    /// Names are left only on egress, where each peer has its own numbers.
    pub ports: Option<Vec<L4>>,
}

/// The peers of one rule.
#[derive(Debug, Default, Hash)]
pub struct Peers {
    pub anyone: bool,
    pub any_pod: bool,
    /// The families of which it has a /0 block.
    pub families: BTreeSet<Family>,
    pub ids: BTreeSet<Id>,
}

impl EndpointPolicy {
    /// `None` if no policy applies. Unless `all_pods` are known, a rule that could miss a pod to
    /// its gain denies everyone.
    pub fn of(
        cluster: &Cluster,
        pod: &Pod,
        policies: &[&Policy],
        direction: Direction,
        all_pods: bool,
    ) -> Option<Self> {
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
            .then(|| Self::of(cluster, pod, &enforced, direction, all_pods).map(Rc::new));
        let mut flat = Self { largest_policy: largest.id(), without_audited, ..Self::default() };
        let written = policies.iter().map(size).sum();
        if written > MAX_WRITTEN {
            flat.restricts = enforced.iter().any(|policy| {
                policy.denies_by_default(cluster.tier_of(policy), direction)
                    || policy.rules[direction].iter().any(|rule| rule.action != Action::Allow)
            });
            let id = id_of(&(&flat.largest_policy, written, flat.restricts));
            return Some(Self { id, excess: Some(Excess::Written(written)), ..flat });
        }
        for (tier, policies) in cluster.by_tier(applying) {
            let mut denies_by_default = [false; 2];
            for policy in policies {
                let audited = cluster.is_audited(policy);
                if policy.denies_by_default(tier, direction) {
                    denies_by_default = [denies_by_default[0] || !audited, true];
                }
                for (index, rule) in policy.rules[direction].iter().enumerate() {
                    // PLACEHOLDER: what the compiler cannot follow yet fails closed.
                    let closed = rule.is_beyond_placeholders().then(|| rule.clone().fail_closed());
                    let rule = closed.as_ref().unwrap_or(rule);
                    let (mut peers, mut ports) =
                        (flat.peers_of(rule), ports_of(rule, pod, direction));
                    let mut action = rule.action;
                    if !all_pods && action != Action::Allow && rule.needs_pods(direction) {
                        (action, peers.anyone) = (Action::Deny, true);
                        ports = ports.filter(|ports| ports.iter().all(|it| !it.has_names()));
                    }
                    flat.add(FlatRule { action, audited, peers, ports });
                    let (tier, order) = (tier.clone(), policy.order);
                    flat.origins.push(Origin { tier, order, policy: policy.id(), index });
                }
            }
            flat.restricts |= denies_by_default[0];
            flat.tiers.push(FlatTier {
                id: tier.id.clone(),
                end: flat.rules.len(),
                denies_by_default,
            });
        }
        let tiers = Vec::from_iter(flat.tiers.iter().map(|it| (it.end, it.denies_by_default)));
        flat.id = id_of(&(&flat.rules, tiers));
        (!flat.rules.is_empty() || flat.tiers.iter().any(|it| it.denies_by_default[1]))
            .then_some(flat)
    }

    fn add(&mut self, rule: FlatRule) {
        let (index, peers) = (self.rules.len(), &rule.peers);
        peers.ids.iter().for_each(|&id| self.rules_by_peer.entry(id).or_default().push(index));
        let is_wide = peers.anyone || peers.any_pod || !peers.families.is_empty();
        self.wide_rules.extend(is_wide.then_some(index));
        self.port_names.extend(rule.ports.iter().flatten().flat_map(L4::names).cloned());
        self.restricts |= !rule.audited && rule.action == Action::Deny;
        self.rules.push(rule);
    }

    fn peers_of(&mut self, rule: &Rule) -> Peers {
        let mut peers = Peers { anyone: rule.peers.is_none(), ..Peers::default() };
        let (mut sets, mut plain) = (Vec::new(), Vec::new());
        for peer in rule.peers.iter().flatten().map(|peer| &peer.value) {
            match peer {
                Peer::Pods(selector) if *selector == PodSelector::default() => peers.any_pod = true,
                Peer::Pods(selector) => sets.push(PeerSet::Pods(selector.clone())),
                Peer::Nodes(selector) => sets.push(PeerSet::Nodes(selector.clone())),
                // PLACEHOLDER: such a rule has failed closed.
                Peer::OwnNode | Peer::Outside | Peer::All(_) | Peer::Not(_) => {}
                Peer::Addresses(addresses) => {
                    let cidrs = addresses.cidrs();
                    let whole = cidrs.iter().filter(|cidr| cidr.prefix_len() == 0);
                    peers.families.extend(whole.map(|cidr| Family::of(cidr.addr())));
                    plain.extend(cidrs);
                }
                Peer::Cidr { cidr, except } => {
                    peers
                        .families
                        .extend((cidr.prefix_len() == 0).then(|| Family::of(cidr.addr())));
                    match except.is_empty() {
                        true => plain.push(*cidr),
                        false => sets
                            .push(PeerSet::Blocks { cidrs: vec![*cidr], except: except.to_vec() }),
                    }
                }
            }
        }
        let lists = plain.chunks(if plain.len() < LONG_LIST { 1 } else { plain.len() });
        sets.extend(lists.map(|it| PeerSet::Blocks { cidrs: it.to_vec(), except: Vec::new() }));
        for set in sets {
            let id = id_of(&set);
            peers.ids.insert(id);
            self.peers.push((id, Rc::new(set)));
        }
        peers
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
        let Some(FlatTier { id, .. }) = self.tiers.get(index - self.origins.len()) else {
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
        let denies = self.rules.iter().any(|rule| !rule.audited && rule.action != Action::Allow);
        Side { endpoint_policy: self.id, restricts: self.restricts, denies }
    }
}

fn ports_of(rule: &Rule, pod: &Pod, direction: Direction) -> Option<Vec<L4>> {
    let written = rule.ports.as_ref()?.iter().map(|port| &port.value);
    Some(match direction {
        Direction::Egress => written.cloned().collect(),
        Direction::Ingress => {
            let ranges = written.flat_map(|port| port.ranges(&pod.ports));
            ranges.map(|(protocol, first, last)| L4::Ports { protocol, first, last }).collect()
        }
    })
}
