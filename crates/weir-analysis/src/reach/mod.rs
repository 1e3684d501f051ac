//! Who can connect to whom.

mod possible;

use std::collections::{BTreeMap, HashMap};

use indexmap::IndexSet;
use itertools::Itertools;
use weir_model::{Action, Cluster, Direction, Key, Name, Settings};

use crate::matrix::Matrix;
pub use crate::matrix::Members;
use crate::space::Universe;
use crate::{Addresses, Citation, Ports, peers};

/// A filter on the connections that `reach` lists. The default keeps all.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub namespaces: Vec<Name>,
    pub workloads: Vec<Key>,
    /// As the chosen workloads see it.
    pub direction: Option<Direction>,
}

impl Filter {
    pub fn chooses(&self, workload: &Key) -> bool {
        self.namespaces.is_empty() && self.workloads.is_empty()
            || self.namespaces.contains(&workload.namespace)
            || self.workloads.contains(workload)
    }

    fn keeps(&self, from_chosen: bool, to_chosen: bool) -> bool {
        match self.direction {
            None => from_chosen || to_chosen,
            Some(Direction::Egress) => from_chosen,
            Some(Direction::Ingress) => to_chosen,
        }
    }
}

/// A link between two ends: every member of one can connect to every member of the other. A
/// workload connects to itself only if it has several pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Link {
    pub from: u32,
    pub to: u32,
    pub ports: u32,
}

/// The graph of all connections that policy allows between existing workloads and addresses.
pub struct Reach<'a> {
    /// Workloads that policy treats alike share an end. Sets of addresses come after them, and
    /// then pods that the input lacks.
    pub ends: Vec<Members>,
    pub ports: Vec<Ports>,
    /// Sorted. Its numbers are indices into `ends` and `ports`.
    pub links: Vec<Link>,
    matrix: Matrix<'a>,
    /// The groups that make up each end.
    groups: Vec<Vec<usize>>,
    /// False if [`Self::add_possible_pods`] ran out of steps, so that some of its links are missing.
    pub complete: bool,
    /// The rules behind the links that it added.
    cited: HashMap<Link, Vec<Citation<'a>>>,
}

pub fn reach<'a>(cluster: &'a Cluster, filter: &Filter) -> Reach<'a> {
    let matrix = Matrix::of(cluster, |key| filter.chooses(key));
    let groups = &matrix.groups;
    let inside = groups.partition_point(|group| group.members.addresses().is_none());
    let chosen = Vec::from_iter(
        groups.iter().map(|it| it.members.workloads().first().is_some_and(|it| filter.chooses(it))),
    );

    let (mut ports, mut links) = (IndexSet::new(), Vec::new());
    // Any policy's blocks cut the addresses. Put them together again for each workload.
    let mut outside = BTreeMap::<(usize, Direction, u32), Vec<usize>>::new();
    for (from, group) in groups.iter().enumerate() {
        if filter.direction == Some(Direction::Egress) && !chosen[from] {
            continue;
        }
        let alone = group.members.workloads().len() == 1 && !group.replicated;
        for (to, allowed) in matrix.row(from) {
            if !filter.keeps(chosen[from], chosen[to]) || from == to && alone {
                continue;
            }
            let ports = ports.insert_full(allowed).0 as u32;
            if from >= inside {
                outside.entry((to, Direction::Ingress, ports)).or_default().push(from);
            } else if to >= inside {
                outside.entry((from, Direction::Egress, ports)).or_default().push(to);
            } else {
                links.push(Link { from: from as u32, to: to as u32, ports });
            }
        }
    }

    let mut parts: IndexSet<Vec<usize>> = (0..inside).map(|at| vec![at]).collect();
    for ((group, direction, ports), segments) in outside {
        let (group, end) = (group as u32, parts.insert_full(segments).0 as u32);
        let (from, to) = if direction == Direction::Egress { (group, end) } else { (end, group) };
        links.push(Link { from, to, ports });
    }
    links.sort_unstable();
    let members = |parts: &Vec<usize>| match parts[..] {
        [one] => groups[one].members.clone(),
        _ => {
            let sets = parts.iter().filter_map(|&at| groups[at].members.addresses());
            Members::Addresses(Addresses::union(sets))
        }
    };
    let ends = parts.iter().map(members).collect();
    let (ports, groups) = (Vec::from_iter(ports), Vec::from_iter(parts));
    Reach { ends, ports, links, groups, matrix, complete: true, cited: HashMap::new() }
}

/// Whether a block may decide something about a pod whose address the input does not give.
pub fn rests_on_made_up_addresses(cluster: &Cluster) -> bool {
    let made_up = cluster.pods().filter(|pod| pod.is_selectable()).flat_map(|pod| &pod.ips);
    if !made_up.into_iter().any(|&ip| cluster.is_made_up(ip)) {
        return false;
    }
    let universe = Universe::of(&[cluster], &Settings::default());
    let rules = cluster.enforced_policies().flat_map(|it| it.rules.values().flatten());
    let peers = rules.flat_map(peers::written).filter(|peer| peers::may_match_pods(peer));
    let mut cidrs =
        weir_model::Peer::distinct_leaves(peers).flat_map(|peer| peers::cidrs(peer, cluster));
    cidrs.any(|it| it.prefix_len() > 0 && universe.is_pod_address(it.broadcast()))
}

/// The rules and exemptions that allow a link's connections.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct AllowedBy<'a> {
    /// The rules that allow or pass them. A direction without any is open by default.
    pub rules: Vec<Citation<'a>>,
    /// The source is a hostNetwork workload on the target's node.
    pub own_node: bool,
}

impl<'a> Reach<'a> {
    /// Whether each workload of an end has several pods.
    pub fn is_replicated(&self, end: u32) -> bool {
        self.groups[end as usize].iter().any(|&at| self.matrix.groups[at].replicated)
    }

    /// The pairs of members that a link stands for, as indices into the ends' names.
    pub fn pairs(&self, link: Link, sizes: (usize, usize)) -> impl Iterator<Item = (usize, usize)> {
        let skip_self = link.from == link.to && !self.is_replicated(link.from);
        let all = (0..sizes.0).cartesian_product(0..sizes.1);
        all.filter(move |(from, to)| !(skip_self && from == to))
    }

    pub fn allowed_by(&self, link: Link) -> AllowedBy<'a> {
        let (mut rules, mut own_node) = (IndexSet::<Citation>::new(), false);
        rules.extend(self.cited.get(&link).into_iter().flatten());
        for &from in &self.groups[link.from as usize] {
            for &to in &self.groups[link.to as usize] {
                own_node |= self.matrix.is_own_node(from, to);
                for direction in Direction::ALL {
                    let ports = &self.ports[link.ports as usize];
                    let lines = self.matrix.trace(direction, (from, to), ports).0;
                    rules.extend(lines.into_iter().filter(|line| line.action() != Action::Deny));
                }
            }
        }
        AllowedBy { rules: Vec::from_iter(rules), own_node }
    }
}
