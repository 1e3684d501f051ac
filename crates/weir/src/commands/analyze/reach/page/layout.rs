//! Takes the tangle out of the graph. What nearly every workload may send to a target is drawn once,
//! beside that target, and the lines that remain are put in an order in which few cross.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use indexmap::IndexSet;
use itertools::Itertools;
use weir_analysis::Ports;
use weir_analysis::reach::Link;

/// With fewer sources than this, a line from each is as clear.
const FEWEST_SHARING: usize = 3;
/// The most workloads that "every workload but …" names.
const MOST_LEFT_OUT: usize = 2;
/// How many of the commonest sets of ports are tried as the shared one.
const CANDIDATES: usize = 4;
const SWEEPS: usize = 8;

/// The ports on which every workload but a few can connect to one target.
#[derive(Debug, PartialEq)]
pub struct Shared {
    pub ports: u32,
    /// The ends that cannot.
    pub but: Vec<u32>,
}

/// How the links of a graph are drawn. Its numbers of ports are indices into `ports`.
pub struct Layout {
    /// The graph's own, and then those that are left of a link.
    pub ports: IndexSet<Ports>,
    /// By target.
    pub shared: BTreeMap<u32, Shared>,
    /// For each link, its ports beyond the shared ones, if it has any.
    pub own: Vec<Option<u32>>,
    /// The place of each end among the sources, and among the targets, that lines join.
    pub ranks: [HashMap<u32, usize>; 2],
}

impl Layout {
    /// `workloads` are the ends that stand for workloads. `ports` has no set twice.
    pub fn of(links: &[Link], ports: &[Ports], workloads: &BTreeSet<u32>) -> Self {
        let between = || links.iter().filter(|link| workloads.contains(&link.from));
        let by_target = between().into_group_map_by(|link| link.to).into_iter();
        let shared =
            by_target.filter_map(|(to, links)| Some((to, shared(&links, ports, workloads)?)));
        let shared = BTreeMap::from_iter(shared);

        let (mut all, mut left) = (IndexSet::from_iter(ports.iter().cloned()), HashMap::new());
        let own = Vec::from_iter(links.iter().map(|link| {
            let holds =
                |it: &&Shared| workloads.contains(&link.from) && !it.but.contains(&link.from);
            // A workload's link to itself says more: that its replicas can call each other.
            let Some(shared) = shared.get(&link.to).filter(holds).filter(|_| link.from != link.to)
            else {
                return Some(link.ports);
            };
            *left.entry((link.ports, shared.ports)).or_insert_with(|| {
                let whole = &ports[link.ports as usize];
                let rest = whole.minus(&ports[shared.ports as usize]);
                // "All but 53" would read as if 53 were shut.
                let rest = if rest.has_other() { whole.clone() } else { rest };
                (!rest.is_empty()).then(|| all.insert_full(rest).0 as u32)
            })
        }));
        let lines = links.iter().zip(&own).filter(|(link, own)| {
            own.is_some() && workloads.contains(&link.from) && link.from != link.to
        });
        let ranks = ranks(&Vec::from_iter(lines.map(|(link, _)| [link.from, link.to])));
        Self { ports: all, shared, own, ranks }
    }
}

/// `links` are all those from workloads to one target. Of their sets of ports, the one that most of
/// them hold is shared.
fn shared(links: &[&Link], ports: &[Ports], workloads: &BTreeSet<u32>) -> Option<Shared> {
    let target = links.first()?.to;
    let others = Vec::from_iter(links.iter().filter(|link| link.from != target));
    let counts = others.iter().counts_by(|link| link.ports);
    let commonest = counts.iter().sorted_by_key(|&(&at, &count)| (Reverse(count), at));
    let holders = |(&at, _): (&u32, _)| {
        let holds = |wider: &&u32| ports[at as usize].minus(&ports[**wider as usize]).is_empty();
        (at, BTreeSet::from_iter(counts.keys().filter(holds)))
    };
    let (most_held, wider) = (commonest.take(CANDIDATES).map(holders))
        .min_by_key(|(_, wider)| Reverse(wider.iter().map(|at| counts[*at]).sum::<usize>()))?;
    let sharing = others.iter().filter(|link| wider.contains(&link.ports));
    let sharing = BTreeSet::from_iter(sharing.map(|link| link.from));
    let but = workloads.iter().filter(|&&end| end != target && !sharing.contains(&end));
    let but = Vec::from_iter(but.copied().take(MOST_LEFT_OUT + 1));
    let is_shorter = but.len() <= MOST_LEFT_OUT && sharing.len() >= FEWEST_SHARING + but.len();
    is_shorter.then_some(Shared { ports: most_held, but })
}

/// Sorts each side in turn by the mean place of an end's neighbours on the other.
fn ranks(lines: &[[u32; 2]]) -> [HashMap<u32, usize>; 2] {
    let mut ranks = [0, 1].map(|side| {
        HashMap::from_iter(lines.iter().map(|line| line[side]).sorted().dedup().zip(0..))
    });
    for side in [1, 0].into_iter().cycle().take(SWEEPS) {
        let mut sums = HashMap::<u32, (usize, usize)>::new();
        for line in lines {
            let (sum, count) = sums.entry(line[side]).or_default();
            (*sum, *count) = (*sum + ranks[1 - side][&line[1 - side]], *count + 1);
        }
        let place =
            |&(end, (sum, count)): &(u32, (usize, usize))| (sum * 1000 / count, ranks[side][&end]);
        let order = sums.into_iter().sorted_by_key(place).map(|(end, _)| end);
        ranks[side] = HashMap::from_iter(order.zip(0..));
    }
    ranks
}

#[cfg(test)]
mod tests {
    use weir_model::Protocol;

    use super::*;

    /// As in Argo CD: each of eight workloads is open to all on its metrics port, and a few are open
    /// to a few on another.
    #[test]
    fn only_the_particular_connections_are_lines_and_few_of_them_cross() {
        let [metrics, api] = [9000, 80].map(|port| Ports::one(Protocol::Tcp, port));
        let ports = [metrics.clone(), metrics.or(&api)];
        let particular = [(0, 6), (1, 5), (2, 4), (3, 7), (0, 5), (3, 4)];
        let pairs =
            (0..8).cartesian_product(0..8).filter(|&(from, to)| from != to && (from, to) != (7, 0));
        let link = |(from, to)| Link { from, to, ports: particular.contains(&(from, to)).into() };
        let links = Vec::from_iter(pairs.map(link));
        let layout = Layout::of(&links, &ports, &(0..8).collect());

        assert_eq!(layout.shared[&0], Shared { ports: 0, but: vec![7] });
        assert!((1..8).all(|to| layout.shared[&to] == Shared { ports: 0, but: Vec::new() }));
        let lines = links.iter().zip(&layout.own).filter_map(|(link, own)| Some((link, (*own)?)));
        let lines = Vec::from_iter(lines.map(|(link, own)| {
            assert_eq!(layout.ports[own as usize], api);
            (layout.ranks[0][&link.from], layout.ranks[1][&link.to])
        }));
        assert_eq!(lines.len(), particular.len());
        let crossings =
            lines.iter().cartesian_product(&lines).filter(|(a, b)| a.0 < b.0 && a.1 > b.1);
        assert_eq!(crossings.count(), 0, "{lines:?}");
    }

    #[test]
    fn the_ports_that_all_have_are_shared_though_most_have_more() {
        let metrics = Ports::one(Protocol::Tcp, 9000);
        let ports = [metrics.or(&Ports::one(Protocol::Tcp, 80)), metrics];
        let links =
            Vec::from_iter((1..8).map(|from| Link { from, to: 0, ports: (from > 4).into() }));
        let layout = Layout::of(&links, &ports, &(0..8).collect());
        assert_eq!(layout.shared[&0], Shared { ports: 1, but: Vec::new() });
        assert_eq!(layout.own.iter().flatten().count(), 4);
    }
}
