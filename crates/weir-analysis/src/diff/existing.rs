//! The difference between the workloads that the input holds.

use std::collections::{BTreeMap, HashSet};

use indexmap::IndexMap;
use weir_model::policy::Audited;
use weir_model::{Action, Cluster, Direction, Family, Key};

use super::effect::{Block, Cause};
use crate::matrix::{Matrix, Members};
use crate::{Addresses, Citation, Ports};

/// Workloads or addresses that are of one group on each side that has them.
struct Joint {
    members: Members,
    groups: [Option<usize>; 2],
    /// Each workload has several pods on some side. How many there are is no difference.
    replicated: bool,
}

/// What is opened and what is closed. `suspects` are the lines that may have done either.
pub(super) fn changes<'a>(
    clusters: [&'a Cluster; 2],
    audited: Audited,
    suspects: &[HashSet<Citation<'a>>; 2],
) -> [Vec<(Cause<'a>, Vec<Block>)>; 2] {
    let matrices = clusters.map(|cluster| Matrix::counting(cluster, audited, |_| false));
    let joints = joints(&matrices);
    let mut joints_of = matrices.each_ref().map(|matrix| vec![Vec::new(); matrix.groups.len()]);
    for (at, joint) in joints.iter().enumerate() {
        for (side, group) in joint.groups.iter().enumerate() {
            group.iter().for_each(|&group| joints_of[side][group].push(at));
        }
    }

    let mut found =
        [(); 2].map(|()| IndexMap::<Cause, IndexMap<(usize, Ports), Vec<usize>>>::new());
    let mut cells = vec![[Ports::default(), Ports::default()]; joints.len()];
    for (from, source) in joints.iter().enumerate() {
        let mut touched = Vec::new();
        for (side, group) in source.groups.iter().enumerate() {
            for (group, ports) in group.iter().flat_map(|&group| matrices[side].row(group)) {
                for &to in &joints_of[side][group] {
                    cells[to][side] = ports.clone();
                    touched.push(to);
                }
            }
        }
        touched.sort_unstable();
        touched.dedup();
        for to in touched {
            let cell = std::mem::take(&mut cells[to]);
            let is_alone = source.members.workloads().len() == 1 && !source.replicated;
            if cell[0] == cell[1]
                || from == to && is_alone
                || is_always_let_in(&matrices, [source, &joints[to]])
            {
                continue;
            }
            for (sense, loose) in [(0, 1), (1, 0)] {
                let ports = cell[loose].minus(&cell[1 - loose]);
                if !ports.is_empty() {
                    let cause =
                        blame(&matrices, loose, [source, &joints[to]], &ports, &suspects[sense]);
                    found[sense]
                        .entry(cause)
                        .or_default()
                        .entry((from, ports))
                        .or_default()
                        .push(to);
                }
            }
        }
    }
    found.map(|causes| {
        causes.into_iter().map(|(cause, rows)| (cause, blocks(&joints, rows))).collect()
    })
}

/// A node reaches its own pods with or without a rule for `host`.
fn is_always_let_in(matrices: &[Matrix; 2], [from, to]: [&Joint; 2]) -> bool {
    let sides = [0, 1].map(|side| Some((&matrices[side], from.groups[side]?, to.groups[side]?)));
    let [Some(old), Some(new)] = sides else { return false };
    [old, new].iter().any(|&(matrix, from, to)| matrix.is_own_nodes_address(from, to))
        && ![old, new].iter().any(|&(matrix, _, to)| matrix.binds_own_node(to))
}

fn joints(matrices: &[Matrix; 2]) -> Vec<Joint> {
    let mut workloads = BTreeMap::<&Key, [Option<usize>; 2]>::new();
    let (mut sets, mut group_of_set) = (Vec::new(), Vec::new());
    for (side, matrix) in matrices.iter().enumerate() {
        for (at, group) in matrix.groups.iter().enumerate() {
            for key in group.members.workloads() {
                workloads.entry(key).or_default()[side] = Some(at);
            }
            sets.extend(group.members.addresses());
            group_of_set.extend(group.members.addresses().map(|_| at));
        }
    }
    let mut alike = IndexMap::<_, Vec<Key>>::new();
    for (key, groups) in workloads {
        // One that comes or goes is its own cause.
        let alone = groups.contains(&None).then_some(key);
        alike.entry((groups, alone)).or_default().push(key.clone());
    }
    let joint = |((groups, _), keys): (([Option<usize>; 2], _), _)| {
        let mut sides = groups.iter().zip(matrices);
        let replicated =
            sides.any(|(at, matrix)| at.is_some_and(|at| matrix.groups[at].replicated));
        Joint { members: Members::Workloads(keys), groups, replicated }
    };
    let mut joints = Vec::from_iter(alike.into_iter().map(joint));
    for family in Family::ALL {
        let mut alike = IndexMap::<_, Vec<_>>::new();
        for (range, holders) in Addresses::cut(family, &sets) {
            let groups = [0, 1].map(|side| holders.get(side).map(|&at| group_of_set[at]));
            alike.entry(groups).or_default().push(range);
        }
        joints.extend(alike.into_iter().map(|(groups, ranges)| Joint {
            members: Members::Addresses(Addresses::of_ranges(family, ranges)),
            groups,
            replicated: false,
        }));
    }
    joints
}

/// Why side `loose` allows `ports` between two ends, and the other side does not.
fn blame<'a>(
    matrices: &[Matrix<'a>; 2],
    loose: usize,
    ends: [&Joint; 2],
    ports: &Ports,
    suspects: &HashSet<Citation<'a>>,
) -> Cause<'a> {
    let pair = |side: usize| ends[0].groups[side].zip(ends[1].groups[side]);
    let Some((allowing, denying)) = pair(loose).zip(pair(1 - loose)) else {
        let lone = ends.iter().filter(|end| end.groups.contains(&None));
        let key = lone.flat_map(|end| end.members.workloads()).next();
        return key.cloned().map_or(Cause::Placement, Cause::Workload);
    };
    let mut lines = Vec::new();
    for direction in Direction::ALL {
        let (against, allowed) = matrices[1 - loose].trace(direction, denying, ports);
        let refused = ports.minus(&allowed);
        if !refused.is_empty() {
            lines.extend(matrices[loose].trace(direction, allowing, &refused).0);
            lines.extend(against.into_iter().filter(|line| line.action() != Action::Allow));
        }
    }
    // Where no line changed, labels did, and the first line is the one that they now match.
    let line = lines.iter().find(|line| suspects.contains(line)).or(lines.first());
    line.copied().map_or(Cause::Placement, Cause::Policy)
}

/// Puts together the sources that have the same targets and ports.
fn blocks(joints: &[Joint], rows: IndexMap<(usize, Ports), Vec<usize>>) -> Vec<Block> {
    let mut sources = IndexMap::<_, Vec<usize>>::new();
    for ((from, ports), targets) in rows {
        let (outside, inside): (Vec<_>, Vec<_>) =
            targets.into_iter().partition(|&to| joints[to].members.addresses().is_some());
        for targets in [inside, outside].into_iter().filter(|targets| !targets.is_empty()) {
            let from_outside = joints[from].members.addresses().is_some();
            sources.entry((targets, ports.clone(), from_outside)).or_default().push(from);
        }
    }
    let union = |parts: &[usize]| {
        let members = || parts.iter().map(|&at| &joints[at].members);
        let mut keys = Vec::from_iter(members().flat_map(Members::workloads).cloned());
        keys.sort();
        let addresses = Addresses::union(members().filter_map(Members::addresses));
        if keys.is_empty() { Members::Addresses(addresses) } else { Members::Workloads(keys) }
    };
    let block = |((to, ports, _), from): ((Vec<_>, _, _), Vec<usize>)| {
        let both =
            from.iter().filter(|&&at| joints[at].replicated && to.binary_search(&at).is_ok());
        let mut replicated =
            Vec::from_iter(both.flat_map(|&at| joints[at].members.workloads()).cloned());
        replicated.sort();
        Block { from: union(&from), to: union(&to), ports, replicated }
    };
    sources.into_iter().map(block).collect()
}
