//! Reads the chains that base chains lead to, nearest first, until a table has cost enough.
//!
//! kube-proxy's table may have a hundred thousand rules, and its first few already tell all that
//! Weir needs to know.

use std::collections::{BTreeSet, VecDeque};
use std::io;

use weir_plan::netfilter::{BaseChain, Chain, Name, Table};

use crate::line::Line;

/// CNI plugins make a chain or two for each pod.
const CHAINS: usize = 1024;
const RULES: usize = 8192;
const RULES_IN_A_CHAIN: usize = 2048;

/// A base chain's name, its place, and all its rules.
pub type Base = (Name, BaseChain, Vec<Line>);

/// Adds `bases` to the table, and what they lead to. `read` gives a chain's rules, unless it has more
/// than the number that it is told.
pub fn fill(
    table: &mut Table,
    bases: &[Base],
    mut read: impl FnMut(&Name, usize) -> io::Result<Option<Vec<Line>>>,
) -> io::Result<()> {
    let (mut pending, mut seen) = (VecDeque::new(), BTreeSet::new());
    let mut add = |name, base, lines: &[Line], pending: &mut VecDeque<Name>| {
        let foreign = lines.iter().filter(|line| !line.is_own());
        let rules = Vec::from_iter(foreign.flat_map(|line| line.rules.iter().cloned()));
        let targets = rules.iter().filter_map(|rule| rule.action.target());
        pending.extend(targets.filter(|&name| seen.insert(name.clone())).cloned());
        table.chains.insert(name, Chain { base, rules });
    };
    for (name, base, lines) in bases {
        add(name.clone(), Some(base.clone()), lines, &mut pending);
    }
    let mut budget = RULES;
    for _ in 0..CHAINS {
        let Some(name) = pending.pop_front().filter(|_| budget > 0) else { break };
        let limit = budget.min(RULES_IN_A_CHAIN);
        let lines = read(&name, limit)?;
        budget = budget.saturating_sub(lines.as_ref().map_or(limit, Vec::len));
        if let Some(lines) = lines {
            add(name, None, &lines, &mut pending);
        }
    }
    Ok(())
}
