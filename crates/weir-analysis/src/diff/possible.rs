//! The difference among all pods that could exist. The search starts from the statements that
//! differ, so its cost follows the size of the change.

use std::collections::HashMap;

use indexmap::IndexMap;
use weir_model::{Action, PerDirection};

use crate::space::{Budget, Flows, Statement, Tiers, TooIntricate};
use crate::{Citation, Ports};

/// From so many changed blocks with one subject and the same ports, they are taken as one cause.
const MANY_BLOCKS: usize = 100;
/// Leaving out what is said already only shortens the answer, and costs the square of this.
const MOST_COMPARED: usize = 2_000;

/// A line, and how many more blocks go with it.
type Lines<'a> = (Citation<'a>, usize);

/// The statements that may let `loose` allow what `strict` denies.
pub(super) fn suspects<'t, 'a>(
    loose: &'t PerDirection<Tiers<'a>>,
    strict: &'t PerDirection<Tiers<'a>>,
) -> Vec<&'t Statement<'a>> {
    loose
        .values()
        .zip(strict.values())
        .flat_map(|(loose, strict)| loose.loosenings(strict))
        .collect()
}

/// What `loose` allows and `strict` does not, and whether that is all of it.
pub(super) fn loosened<'a>(
    suspects: &[&Statement<'a>],
    loose: &PerDirection<Tiers>,
    strict: &PerDirection<Tiers>,
    budget: &Budget,
) -> (Vec<(Lines<'a>, Flows)>, bool) {
    let mut merged = IndexMap::<_, Vec<Ports>>::new();
    let whole = Statement::bundled(suspects.iter().copied(), MANY_BLOCKS).iter().all(|suspect| {
        let Ok(found) = within(suspect, loose, strict, budget) else { return false };
        for Flows { from, to, ports, names } in found {
            let line = (suspect.line, suspect.more_blocks);
            merged.entry((line, from, to, names)).or_default().push(ports);
        }
        true
    });
    let flows = |((line, from, to, names), ports)| {
        (line, Flows { from, to, ports: Ports::from_iter(ports), names })
    };
    let mut kept = Vec::<(Lines, Flows)>::new();
    for (at, (line, flows)) in
        without_implied_hosts(merged.into_iter().map(flows).collect()).enumerate()
    {
        if at < MOST_COMPARED {
            if kept.iter().any(|(_, wider)| flows.is_within(wider)) {
                continue;
            }
            kept.retain(|(its_line, narrower)| *its_line != line || !narrower.is_within(&flows));
        }
        kept.push((line, flows));
    }
    (kept, whole)
}

/// What a line does to addresses goes without saying for the nodes and endpoints that may have them.
fn without_implied_hosts(all: Vec<(Lines, Flows)>) -> impl Iterator<Item = (Lines, Flows)> {
    let mut said = HashMap::<_, Vec<_>>::new();
    for (line, flows) in &all {
        let (subject, peer) = flows.roles(line.0.direction);
        if peer.addresses().is_some() {
            said.entry((line, subject)).or_default().push(flows);
        }
    }
    let is_implied = |(line, flows): &(Lines, Flows)| {
        let direction = line.0.direction;
        said.get(&(line, flows.roles(direction).0))
            .is_some_and(|said| flows.is_implied(said, direction))
    };
    let implied = Vec::from_iter(all.iter().map(is_implied));
    all.into_iter().zip(implied).filter(|it| !it.1).map(|it| it.0)
}

fn within(
    suspect: &Statement,
    loose: &PerDirection<Tiers>,
    strict: &PerDirection<Tiers>,
    budget: &Budget,
) -> Result<Vec<Flows>, TooIntricate> {
    let (this, other) = (suspect.line.direction, suspect.line.direction.opposite());
    let mut stages = [
        (&strict[this], Action::Deny),
        (&loose[this], Action::Allow),
        (&loose[other], Action::Allow),
    ];
    // Most of what a lifted isolation or denial covers is still denied, or was allowed by rules.
    if suspect.line.action() == Action::Deny {
        stages.swap(0, 1);
    }
    let mut all = suspect.flows(budget)?;
    for (tiers, wanted) in stages {
        let mut narrowed = Vec::new();
        for flows in all {
            let parts = tiers.part(flows.clone(), wanted, budget)?;
            if parts.contains(&flows) { narrowed.push(flows) } else { narrowed.extend(parts) }
        }
        all = narrowed;
    }
    Ok(all)
}
