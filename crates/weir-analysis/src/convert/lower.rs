//! Writes one direction of one object as policies of Kubernetes' kinds. Whether they mean the same
//! beside the other policies is for a trial to tell.

use itertools::Itertools;
use weir_model::{
    Action, Addresses, Direction, Key, L4, Located, Name, Namespace, Namespaces, Operator, Order,
    Peer, PodSelector, Policy, PolicyKind, Protocol, Requirement, Rule, Selector, Term, TierId,
};

use super::crowd::{Parts, with_exceptions};
use super::lines::{Line, folded};
use super::ranking::Ranking;
use super::remark::{Remark, Result};
use super::selectors::{alternatives, flat, listed};

/// A way to give rules their order, where a NetworkPolicy has none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Strategy {
    /// What is denied is taken out of what the object allows, and isolation denies it.
    Fold,
    /// Denials and the rules before them go into ClusterNetworkPolicies.
    Rank,
    /// Every rule does, so that it stays ahead of other objects' denials too.
    RankAll,
}

/// Where in the tiers of ClusterNetworkPolicy a rule goes.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Slot {
    is_baseline: bool,
    /// These come last in their tier, behind a rule that passes all pods and nodes.
    for_outsiders: bool,
    place: usize,
}

struct Writer<'a> {
    ranking: &'a Ranking<'a>,
    direction: Direction,
    policies: Vec<Policy>,
    ranked: Vec<(Slot, Vec<PodSelector>, Rule)>,
}

/// They have neither names nor priorities yet. The order of each is a float that ranks it.
pub(super) fn lower(
    ranking: &Ranking,
    parts: &[Policy],
    direction: Direction,
    strategy: Strategy,
) -> Result<Vec<Policy>> {
    let mut writer = Writer { ranking, direction, policies: Vec::new(), ranked: Vec::new() };
    let mut lines = Line::all(parts, direction)?;
    if strategy == Strategy::Fold {
        lines = folded(lines)?;
    }
    let isolates = |it: &Policy| it.denies_by_default(ranking.cluster.tier_of(it), direction);
    // A last rule for everything often says no more than happens without it.
    let is_default = |line: &mut Line| {
        let in_default_tier = line.policy.tier == TierId::DEFAULT;
        line.rule.is_for_everything()
            && match line.rule.action {
                Action::Allow => false,
                Action::Deny => isolates(line.policy) && in_default_tier,
                Action::Pass => !in_default_tier,
            }
    };
    if strategy == Strategy::Rank {
        lines.pop_if(is_default);
    }
    let last_ranked = lines.iter().rposition(|it| it.rule.action != Action::Allow);
    for policy in parts.iter().filter(|it| isolates(it)) {
        let as_network = strategy == Strategy::Fold || policy.tier == TierId::DEFAULT;
        writer.isolate(policy, as_network).map_err(|it| it.at(&policy.location))?;
    }
    for (at, line) in lines.iter().enumerate() {
        let in_default_tier = line.policy.tier == TierId::DEFAULT;
        let may_be_network =
            isolates(line.policy) && (in_default_tier || strategy == Strategy::Fold);
        let must_rank = match strategy {
            Strategy::Fold => false,
            Strategy::Rank => Some(at) <= last_ranked,
            Strategy::RankAll => true,
        };
        writer.add(line, may_be_network, must_rank).map_err(|it| it.at(&line.rule.location))?;
    }
    Ok(writer.finish())
}

/// Baseline policies that keep pods from the subjects of `policy` outside the namespaces of
/// `pinned`, which is the same with those that get a NetworkPolicy. Where a rule cannot be
/// written, they deny more.
pub(super) fn fallback(
    ranking: &Ranking,
    [policy, pinned]: [&Policy; 2],
    direction: Direction,
) -> Result<Vec<Policy>> {
    let homes = alternatives(&flat(&pinned.subject))?;
    let operator = Operator::NotIn(homes.iter().filter_map(listed).flatten().unique().collect());
    let others = Requirement { key: Namespace::NAME_LABEL.into(), operator };
    let others = Selector::all_of([flat(&policy.subject), Term::Namespace(others.into()).into()]);
    let rest = [Policy { subject: PodSelector::new(None, others.clone()), ..policy.clone() }];

    let mut writer = Writer { ranking, direction, policies: Vec::new(), ranked: Vec::new() };
    let slot = |place| Slot { is_baseline: true, for_outsiders: false, place };
    let only = |pods| Parts { pods, ..Parts::default() };
    let all_pods = || vec![PodSelector::default()];
    for line in Line::all(&rest, direction)? {
        let Parts { pods, blocks, .. } = line.crowd.parts(direction)?;
        let denies = line.rule.action == Action::Deny;
        let is_for_all = blocks == Addresses::all() || denies && !blocks.is_empty();
        let pods = if is_for_all { all_pods() } else { pods };
        let rule = Rule { action: line.rule.action, ports: line.ports()?, ..Rule::default() };
        if line.subjects.is_empty() || rule.ports.as_ref().is_some_and(Vec::is_empty) {
            continue;
        }
        let ranked = writer.rank(slot(ranking.place(policy)), &line.subjects, &rule, only(pods));
        if ranked.is_err() && denies {
            break;
        }
    }
    let end = slot(ranking.end(policy));
    let deny = Rule { action: Action::Deny, ..Rule::default() };
    if policy.denies_by_default(ranking.cluster.tier_of(policy), direction) {
        writer.rank(end, &alternatives(&others)?, &deny, only(all_pods()))?;
    }
    Ok(writer.finish())
}

/// Each subject in each of its namespaces, unless one does not list them.
fn homes(subjects: &[PodSelector]) -> Option<Vec<(Name, &Selector)>> {
    let each = subjects.iter().map(|it| Some(listed(it)?.into_iter().map(|home| (home, &it.pods))));
    Some(each.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

fn located(peers: impl IntoIterator<Item = Peer>) -> Option<Vec<Located<Peer>>> {
    Some(peers.into_iter().map(Located::from).collect())
}

impl Writer<'_> {
    fn network(&mut self, (home, pods): (Name, &Selector), rules: Vec<Rule>) {
        let subject = PodSelector::new(Some(&home), pods.clone());
        let policy = Policy { key: Key::new(home, ""), subject, ..Policy::default() };
        self.policies.push(policy.isolating(self.direction, rules));
    }

    fn isolate(&mut self, policy: &Policy, as_network: bool) -> Result<()> {
        let subjects = alternatives(&flat(&policy.subject))?;
        if let Some(homes) = homes(&subjects).filter(|_| as_network) {
            homes.into_iter().for_each(|home| self.network(home, Vec::new()));
            return Ok(());
        }
        if !as_network && policy.rules[self.direction].iter().any(Rule::is_for_everything) {
            return Ok(());
        }
        let slot = Slot {
            is_baseline: as_network || self.ranking.is_late(policy),
            for_outsiders: false,
            place: self.ranking.end(policy),
        };
        let anyone = Parts { blocks: Addresses::all(), ..Parts::default() };
        self.rank(slot, &subjects, &Rule { action: Action::Deny, ..Rule::default() }, anyone)
    }

    fn add(&mut self, line: &Line, may_be_network: bool, must_rank: bool) -> Result<()> {
        let action = match line.rule.action {
            // Little comes after the default tier, so to leave it is mostly to be allowed.
            Action::Pass if line.policy.tier == TierId::DEFAULT => Action::Allow,
            action @ (Action::Allow | Action::Deny | Action::Pass) => action,
        };
        let (mut parts, ports) = (line.crowd.parts(self.direction)?, line.ports()?);
        if line.subjects.is_empty() || ports.as_ref().is_some_and(Vec::is_empty) {
            return Ok(());
        }
        let rule = Rule { action, ports, ..Rule::default() };
        let slot = Slot {
            is_baseline: self.ranking.is_late(line.policy),
            for_outsiders: false,
            place: self.ranking.place(line.policy),
        };
        let homes = homes(&line.subjects).filter(|_| may_be_network && action == Action::Allow);
        if must_rank || homes.is_none() {
            let ranked = self.rank(slot, &line.subjects, &rule, parts.clone());
            if ranked.is_ok() || homes.is_none() {
                return ranked;
            }
        }
        let (pods, blocks) = (std::mem::take(&mut parts.pods), std::mem::take(&mut parts.blocks));
        for home in homes.into_iter().flatten().filter(|_| !pods.is_empty() || !blocks.is_empty()) {
            let rule = network_rule(&home.0, &pods, &blocks, &rule);
            self.network(home, vec![rule]);
        }
        self.rank(slot, &line.subjects, &rule, parts)
    }

    /// On an error it adds nothing.
    fn rank(
        &mut self,
        slot: Slot,
        subjects: &[PodSelector],
        rule: &Rule,
        mut parts: Parts,
    ) -> Result<()> {
        let has_addresses =
            |it: &Parts| !(it.blocks.is_empty() && it.nodes.is_empty() && it.outside.is_empty());
        if self.direction == Direction::Ingress && has_addresses(&parts) {
            if rule.action != Action::Pass || parts.blocks != Addresses::all() {
                return Err(Remark::new(
                    "this needs a ClusterNetworkPolicy, whose ingress rules match no node and no address",
                    "allow the peers that may come in, in a namespaced policy, and let isolation deny the rest",
                ));
            }
            // No later rule of the tier could match the others.
            parts = Parts { pods: vec![PodSelector::default()], ..Parts::default() };
        }
        if parts.pods.is_empty() && !has_addresses(&parts) {
            return Ok(());
        }
        for port in rule.ports.iter().flatten() {
            let why = match port.value {
                L4::Named { .. } if has_addresses(&parts) => "beside nodes or addresses",
                L4::Named { protocol: Some(_), .. } => "with a protocol",
                L4::Named { .. }
                | L4::Ports { .. }
                | L4::From { .. }
                | L4::Except { .. }
                | L4::Portless { .. } => continue,
            };
            let message =
                format!("this needs a ClusterNetworkPolicy, which takes no port's name {why}");
            return Err(Remark::new(message, "write the port's number"));
        }
        let networks = |set: &Addresses| {
            set.cidrs().into_iter().map(|cidr| Peer::Cidr { cidr, except: Vec::new() })
        };
        let inside = (parts.pods.into_iter().map(Peer::Pods))
            .chain(parts.nodes.into_iter().map(Peer::Nodes))
            .chain(networks(&parts.blocks));
        for (for_outsiders, peers) in
            [(false, located(inside)), (true, located(networks(&parts.outside)))]
        {
            if peers.as_ref().is_some_and(|it| !it.is_empty()) {
                let rule = Rule { peers, ..rule.clone() };
                self.ranked.push((Slot { for_outsiders, ..slot }, subjects.to_vec(), rule));
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Vec<Policy> {
        self.ranked.sort_by_key(|(slot, ..)| (slot.is_baseline, slot.for_outsiders, slot.place));
        let runs = self.ranked.chunk_by(|a, b| (a.0, &a.1) == (b.0, &b.1));
        for (at, run) in runs.enumerate() {
            let (Slot { is_baseline, for_outsiders, place }, subjects, _) = &run[0];
            let insiders = [Peer::Pods(PodSelector::default()), Peer::Nodes(Selector::default())];
            let pass = Rule { action: Action::Pass, peers: located(insiders), ..Rule::default() };
            let rules =
                for_outsiders.then_some(pass).into_iter().chain(run.iter().map(|it| it.2.clone()));
            // The policies that are there keep their place: ahead in Admin, and behind in Baseline.
            let (tier, start) =
                if *is_baseline { (TierId::BASELINE, -1e9) } else { (TierId::ADMIN, 1e4) };
            let order =
                start + if *for_outsiders { 1e8 } else { 0.0 } + *place as f64 + at as f64 / 1e5;
            let mut policy = Policy {
                kind: PolicyKind::Cluster,
                tier,
                order: Order::of(order),
                ..Policy::default()
            };
            policy.rules[self.direction] = rules.collect();
            self.policies
                .extend(subjects.iter().map(|it| Policy { subject: it.clone(), ..policy.clone() }));
        }
        self.policies
    }
}

fn network_rule(home: &Name, pods: &[PodSelector], blocks: &Addresses, rule: &Rule) -> Rule {
    let near = |it: &PodSelector| match listed(it).as_deref() {
        Some([only]) if only == home => {
            PodSelector { namespaces: Namespaces::Named(home.clone()), pods: it.pods.clone() }
        }
        _ => it.clone(),
    };
    let peers = pods.iter().map(near).map(Peer::Pods).chain(with_exceptions(blocks));
    // A NetworkPolicy's port always has a protocol.
    let with_protocols = |entry: &Located<L4>| {
        let L4::Named { name, protocol: None } = &entry.value else { return vec![entry.clone()] };
        Protocol::ALL.map(|it| L4::Named { name: name.clone(), protocol: Some(it) }.into()).into()
    };
    Rule {
        peers: located(peers).filter(|_| *blocks != Addresses::all()),
        ports: rule.ports.as_ref().map(|all| all.iter().flat_map(with_protocols).collect_vec()),
        ..Rule::default()
    }
}
