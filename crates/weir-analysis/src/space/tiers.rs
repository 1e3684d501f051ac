//! The policies of one direction as sets, and the part of some flows that they allow or deny.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use weir_model::policy::Audited;
use weir_model::{Action, Cluster, Direction, Policy, Tier};

use super::end::End;
use super::flows::Flows;
use super::halves::{halves, joined};
use super::index::{FEW, Index};
use super::statement::Statement;
use super::universe::Universe;
use super::{Budget, TooIntricate};
use crate::{Citation, in_force};

/// The statements of one tier, in the order of evaluation: its rules, then its policies' isolation.
struct TierStatements<'a> {
    all: Vec<Statement<'a>>,
    rule_count: usize,
    /// Every policy is an allow list, so the rules can be taken in any order.
    is_unordered: bool,
    /// What flows are judged by: the same, with blocks put together where order allows.
    bundled: Vec<Statement<'a>>,
    index: Index,
}

impl<'a> TierStatements<'a> {
    fn rules(&self) -> &[Statement<'a>] {
        &self.all[..self.rule_count]
    }

    fn isolations(&self) -> &[Statement<'a>] {
        &self.all[self.rule_count..]
    }

    fn near(
        &self,
        flows: &Flows,
        direction: Direction,
        budget: &Budget,
    ) -> Result<Vec<&Statement<'a>>, TooIntricate> {
        let near = self.index.near(flows, direction);
        budget.take(near.len())?;
        Ok(near.into_iter().map(|at| &self.bundled[at]).filter(|it| flows.may_meet(it)).collect())
    }

    /// The part of `flows` that gets `wanted` here, and the part that goes on to the next tier.
    fn judge(
        &self,
        (flows, near): (Flows, Vec<&Statement>),
        direction: Direction,
        wanted: Action,
        budget: &Budget,
    ) -> Result<[Vec<Flows>; 2], TooIntricate> {
        let (mut parts, mut is_cut) = (vec![(flows, near)], false);
        let (mut found, mut onward) = (Vec::new(), Vec::new());
        while let Some((flows, near)) = parts.pop() {
            if near.len() > FEW
                && let Some(halves) = halves(&flows, &near, direction)
            {
                budget.take(near.len())?;
                for (half, near) in halves.into_iter().rev() {
                    parts.extend(half.checked(budget)?.map(|half| (half, near)));
                }
                is_cut = true;
            } else if near.is_empty() {
                onward.push(flows);
            } else if self.is_unordered {
                onward.extend(in_any_order(&near, direction, flows, wanted, &mut found, budget)?);
            } else {
                onward.extend(in_order(&near, flows, wanted, &mut found, budget)?);
            }
        }
        Ok([found, onward].map(|all| if is_cut { joined(all, direction) } else { all }))
    }
}

pub(crate) struct Tiers<'a> {
    direction: Direction,
    tiers: BTreeMap<&'a Tier, TierStatements<'a>>,
}

impl<'a> Tiers<'a> {
    pub fn of(
        universe: &Universe,
        cluster: &'a Cluster,
        audited: Audited,
        direction: Direction,
    ) -> Self {
        let in_force = in_force(cluster, audited).filter(|it| it.applies(direction));
        let isolation =
            |&policy: &&'a Policy| Statement::isolation(universe, cluster, policy, direction);
        let tiers = cluster.by_tier(in_force).into_iter().map(|(tier, policies)| {
            let rules = policies
                .iter()
                .flat_map(|it| Statement::of_policy(universe, cluster, it, direction));
            let mut all = Vec::from_iter(rules);
            let rule_count = all.len();
            all.extend(
                policies
                    .iter()
                    .filter(|it| it.denies_by_default(tier, direction))
                    .flat_map(isolation),
            );
            let is_unordered = policies.iter().all(|it| it.is_allow_list(tier, direction));
            let runs = all.chunk_by(|a, b| a.line.action() == b.line.action());
            let bundled = Vec::from_iter(runs.flat_map(|run| Statement::bundled(run, 2)));
            let index = Index::of(&bundled);
            (tier, TierStatements { all, rule_count, is_unordered, bundled, index })
        });
        Self { direction, tiers: tiers.collect() }
    }

    /// How many statements there are.
    pub fn size(&self) -> usize {
        self.tiers.values().map(|tier| tier.all.len()).sum()
    }

    /// How many subjects may hold a member of `end`, counting no further than `most` in a tier.
    pub fn subjects_in(&self, end: &End, most: usize) -> usize {
        self.tiers.values().map(|tier| tier.index.count(end, most)).sum()
    }

    /// The lines that allow or pass some of `flows`.
    pub fn admitting(&self, flows: &Flows, budget: &Budget) -> Vec<Citation<'a>> {
        let near = self.tiers.values().flat_map(|tier| tier.near(flows, self.direction, budget));
        let admits = |it: &&Statement| {
            it.line.action() != Action::Deny && matches!(flows.and(it, budget), Ok(Some(_)))
        };
        near.flatten().filter(admits).map(|it| it.line).collect()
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
        let (mut found, mut open) = (Vec::new(), vec![flows]);
        for tier in self.tiers.values() {
            for flows in std::mem::take(&mut open) {
                let near = tier.near(&flows, self.direction, budget)?;
                let [got, onward] = tier.judge((flows, near), self.direction, wanted, budget)?;
                found.extend(got);
                open.extend(onward);
            }
        }
        found.extend(open.into_iter().filter(|_| wanted == Action::Allow));
        Ok(found)
    }
}

/// As [`in_order`], for a tier of allow lists. No rule has to be cut out of the others, so it is
/// far cheaper.
fn in_any_order(
    near: &[&Statement],
    direction: Direction,
    flows: Flows,
    wanted: Action,
    found: &mut Vec<Flows>,
    budget: &Budget,
) -> Result<Option<Flows>, TooIntricate> {
    let (rules, isolations) = near.split_at(near.partition_point(|it| it.line.rule.is_some()));
    let subjects = isolations.iter().map(|isolation| &*isolation.scope.subject);
    let free = flows.apart_from(direction, subjects, budget)?;
    if wanted == Action::Allow {
        for rule in rules {
            let allowed = flows.and(rule, budget)?;
            if allowed.as_ref() == Some(&flows) {
                found.push(flows);
                break;
            }
            found.extend(allowed);
        }
        return Ok(free);
    }
    // Wide rules first: what they take needs no cutting up by the narrow ones.
    let mut rules = rules.to_vec();
    rules.sort_by_cached_key(|rule| !flows.is_matched_by(rule));
    let (mut denied, mut rest) = (Vec::new(), vec![flows]);
    if free.is_none() {
        denied = rest;
    } else {
        for isolation in isolations {
            denied.extend(isolation.take(&mut rest, budget)?);
        }
    }
    for rule in rules {
        rule.take(&mut denied, budget)?;
    }
    found.extend(denied);
    Ok(free)
}

/// Runs an ordered tier. Adds what gets `wanted` to `found`, and returns what goes on to the next.
fn in_order(
    near: &[&Statement],
    flows: Flows,
    wanted: Action,
    found: &mut Vec<Flows>,
    budget: &Budget,
) -> Result<Vec<Flows>, TooIntricate> {
    // After the last rule that decides, passing and going on are the same.
    let deciding =
        near.iter().rposition(|it| it.line.action() != Action::Pass).map_or(0, |at| at + 1);
    let (mut open, mut passed) = (vec![flows], Vec::new());
    for statement in &near[..deciding] {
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
