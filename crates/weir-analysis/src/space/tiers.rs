//! The policies of one direction as sets, and the part of some flows that they allow or deny.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use weir_model::{Action, Cluster, Direction, L4, Name, Policy, Protocol, Rule, Tier};

use super::flows::{Flows, PortNames};
use super::statement::{Scope, Statement};
use super::universe::Universe;
use super::{Budget, TooIntricate};
use crate::{Citation, Ports};

impl<'a> Statement<'a> {
    pub fn of_policy(
        universe: &Universe,
        cluster: &Cluster,
        policy: &'a Policy,
        direction: Direction,
    ) -> Vec<Self> {
        let subject = universe.selected(cluster, &policy.subject);
        let mut statements = Vec::new();
        for (index, rule) in policy.rules[direction].iter().enumerate() {
            let peers = match &rule.peers {
                None => vec![universe.anyone()],
                Some(peers) => {
                    peers.iter().map(|peer| universe.peer(cluster, &peer.value)).collect()
                }
            };
            for (at, peer) in peers.into_iter().enumerate() {
                statements.extend(ports(rule).map(|(ports, port_name)| Self {
                    scope: Scope { subject: subject.clone(), peer: peer.clone(), ports, port_name },
                    line: Citation { policy, direction, rule: Some((index, at)) },
                }));
            }
        }
        statements
    }

    fn meaning(&self) -> (&Scope, Action) {
        (&self.scope, self.line.action())
    }

    /// All that it matches.
    pub fn flows(&self, budget: &Budget) -> Result<Vec<Flows>, TooIntricate> {
        let Scope { subject, peer, ports, port_name } = &self.scope;
        let names = PortNames { with: port_name.iter().cloned().collect(), ..PortNames::default() };
        let pairs =
            subject.ends().flat_map(|subject| peer.ends().map(move |it| (subject.clone(), it)));
        let flows = pairs.map(|(subject, peer)| {
            Flows::between(self.line.direction, subject, peer, ports.clone(), names.clone())
        });
        flows.filter_map(|flows| flows.checked(budget).transpose()).collect()
    }

    /// Takes what it matches out of `open`, and returns that.
    pub fn take(&self, open: &mut Vec<Flows>, budget: &Budget) -> Result<Vec<Flows>, TooIntricate> {
        let (mut taken, mut rest, mut at) = (Vec::new(), Vec::new(), 0);
        while let Some(flows) = open.get(at) {
            budget.glance()?;
            if let Some(inside) = flows.and(self, budget)? {
                rest.extend(open.swap_remove(at).around(&inside, self, budget)?);
                taken.push(inside);
            } else {
                at += 1;
            }
        }
        open.extend(rest);
        Ok(taken)
    }
}

fn ports(rule: &Rule) -> impl Iterator<Item = (Ports, Option<Name>)> {
    let numbered = Some((Ports::of_rule(rule, &[]), None)).filter(|it| !it.0.is_empty());
    let named = rule.ports.iter().flatten().filter_map(|entry| {
        let (name, protocol) = match &entry.value {
            L4::Named { name, protocol } => (name, protocol),
            L4::Ports { .. } => return None,
            // PLACEHOLDER
            L4::From { .. } | L4::Except { .. } | L4::Portless { .. } => return None,
        };
        let protocols =
            Protocol::ALL.into_iter().filter(|&it| protocol.is_none_or(|only| only == it));
        Some((protocols.map(|it| Ports::range(it, 1, u16::MAX)).collect(), Some(name.clone())))
    });
    numbered.into_iter().chain(named)
}

/// The statements of one tier, in the order of evaluation: its rules, then its policies' isolation.
struct TierStatements<'a> {
    all: Vec<Statement<'a>>,
    rule_count: usize,
    /// Every policy is an allow list, so the rules can be taken in any order.
    is_unordered: bool,
}

impl<'a> TierStatements<'a> {
    fn rules(&self) -> &[Statement<'a>] {
        &self.all[..self.rule_count]
    }

    fn isolations(&self) -> &[Statement<'a>] {
        &self.all[self.rule_count..]
    }
}

pub(crate) struct Tiers<'a> {
    direction: Direction,
    tiers: BTreeMap<&'a Tier, TierStatements<'a>>,
}

impl<'a> Tiers<'a> {
    pub fn of(universe: &Universe, cluster: &'a Cluster, direction: Direction) -> Self {
        let in_force = cluster.enforced_policies().filter(|it| it.applies(direction));
        let isolation = |&policy: &&'a Policy| {
            let (subject, peer) = (universe.selected(cluster, &policy.subject), universe.anyone());
            let scope = Scope { subject, peer, ports: Ports::all(), port_name: None };
            Statement { scope, line: Citation { policy, direction, rule: None } }
        };
        let tiers = cluster.by_tier(in_force).into_iter().map(|(tier, policies)| {
            let rules = policies
                .iter()
                .flat_map(|it| Statement::of_policy(universe, cluster, it, direction));
            let mut all = Vec::from_iter(rules);
            let rule_count = all.len();
            all.extend(
                policies.iter().filter(|it| it.denies_by_default(tier, direction)).map(isolation),
            );
            let is_unordered = policies.iter().all(|it| it.is_allow_list(tier, direction));
            (tier, TierStatements { all, rule_count, is_unordered })
        });
        Self { direction, tiers: tiers.collect() }
    }

    /// Statements that together match every flow that `self` allows and `strict` denies.
    pub fn loosenings<'t>(&'t self, strict: &'t Self) -> Vec<&'t Statement<'a>> {
        let lacking = |ours: &'t [Statement<'a>], theirs: &'t [Statement<'a>]| {
            let mut seen = HashSet::<_>::from_iter(theirs.iter().map(Statement::meaning));
            ours.iter().filter(move |statement| seen.insert(statement.meaning()))
        };
        // A change is put down to the first statement that covers it, so the likeliest causes go
        // first.
        let [mut allowing, mut changed, mut lifted, mut moved] = <[Vec<_>; 4]>::default();
        for tier in BTreeSet::from_iter(self.tiers.keys().chain(strict.tiers.keys())) {
            let sides = [self.tiers.get(tier), strict.tiers.get(tier)];
            if sides.iter().flatten().all(|it| it.is_unordered) {
                let [ours, theirs] = sides.map(|it| it.map_or(&[][..], TierStatements::rules));
                allowing.extend(lacking(ours, theirs));
                let [ours, theirs] = sides.map(|it| it.map_or(&[][..], TierStatements::isolations));
                lifted.extend(lacking(theirs, ours));
                continue;
            }
            let [ours, theirs] = sides.map(|it| it.map_or(&[][..], |it| &it.all));
            // A flow that matches nothing between the common start and end meets the same rule
            // first.
            let same = |(a, b): &(&Statement, &Statement)| a.meaning() == b.meaning();
            let start = ours.iter().zip(theirs).take_while(same).count();
            let (ours, theirs) = (&ours[start..], &theirs[start..]);
            let end = ours.iter().rev().zip(theirs.iter().rev()).take_while(same).count();
            let (ours, theirs) = (&ours[..ours.len() - end], &theirs[..theirs.len() - end]);
            changed.extend(lacking(ours, theirs).filter(|it| it.line.action() != Action::Deny));
            changed.extend(lacking(theirs, ours).filter(|it| it.line.action() != Action::Allow));
            moved.extend(ours.iter().filter(|it| it.line.action() != Action::Deny));
            moved.extend(theirs.iter().filter(|it| it.line.action() != Action::Allow));
        }
        let mut found = [allowing, changed, lifted].concat();
        let seen = HashSet::<_>::from_iter(found.iter().map(|statement| statement.meaning()));
        found.extend(moved.into_iter().filter(|statement| !seen.contains(&statement.meaning())));
        found
    }

    /// The part of `flows` that gets `wanted`, which is `Allow` or `Deny`. The sets may overlap.
    pub fn part(
        &self,
        flows: Flows,
        wanted: Action,
        budget: &Budget,
    ) -> Result<Vec<Flows>, TooIntricate> {
        let mut found = Vec::new();
        let undecided =
            self.tiers.values().try_fold(vec![flows], |open, tier| match tier.is_unordered {
                true => in_any_order(tier, self.direction, open, wanted, &mut found, budget),
                false => in_order(&tier.all, open, wanted, &mut found, budget),
            })?;
        found.extend(undecided.into_iter().filter(|_| wanted == Action::Allow));
        Ok(found)
    }
}

/// As [`in_order`], for a tier of allow lists. No rule has to be cut out of the others, so it is
/// far cheaper.
fn in_any_order(
    tier: &TierStatements,
    direction: Direction,
    open: Vec<Flows>,
    wanted: Action,
    found: &mut Vec<Flows>,
    budget: &Budget,
) -> Result<Vec<Flows>, TooIntricate> {
    let mut unisolated = Vec::new();
    for flows in open {
        let is_near = |it: &&Statement| flows.roles(direction).0.may_meet(&it.scope.subject);
        budget.spend(tier.all.len() / Budget::GLANCES)?;
        let mut isolations = Vec::from_iter(tier.isolations().iter().filter(is_near));
        let rules = tier.rules().iter().filter(is_near);
        let subjects = isolations.iter().map(|isolation| &isolation.scope.subject);
        let free = flows.apart_from(direction, subjects, budget)?;
        if wanted == Action::Allow {
            for rule in rules {
                let allowed = flows.and(rule, budget)?;
                if allowed.as_ref() == Some(&flows) {
                    found.push(flows.clone());
                    break;
                }
                found.extend(allowed);
            }
        } else {
            let mut denied = Vec::new();
            if free.is_none() {
                denied.push(flows.clone());
                isolations.clear();
            }
            let mut rest = vec![flows.clone()];
            for isolation in isolations {
                denied.extend(isolation.take(&mut rest, budget)?);
            }
            // Wide rules first: what they take needs no cutting up by the narrow ones.
            let mut rules = Vec::from_iter(rules);
            rules.sort_by_cached_key(|rule| !flows.is_matched_by(rule));
            for rule in rules {
                rule.take(&mut denied, budget)?;
            }
            found.extend(denied);
        }
        unisolated.extend(free);
    }
    Ok(unisolated)
}

/// Runs an ordered tier. Adds what gets `wanted` to `found`, and returns what goes on to the next.
fn in_order(
    tier: &[Statement],
    mut open: Vec<Flows>,
    wanted: Action,
    found: &mut Vec<Flows>,
    budget: &Budget,
) -> Result<Vec<Flows>, TooIntricate> {
    // After the last rule that decides, passing and going on are the same.
    let deciding =
        tier.iter().rposition(|it| it.line.action() != Action::Pass).map_or(0, |at| at + 1);
    let mut passed = Vec::new();
    for statement in &tier[..deciding] {
        let taken = statement.take(&mut open, budget)?;
        match statement.line.action() {
            Action::Pass => passed.extend(taken),
            action if action == wanted => found.extend(taken),
            Action::Allow | Action::Deny => {}
        }
    }
    open.extend(passed);
    Ok(open)
}
