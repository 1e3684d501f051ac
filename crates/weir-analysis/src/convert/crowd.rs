//! Whom a rule's peers match, in a form that can be negated, and then told in Kubernetes' words.

use std::collections::BTreeMap;

use ipnet::IpNet;
use itertools::Itertools;
use weir_model::{Addresses, Direction, Family, Located, Peer, PodSelector, Selector};

use super::remark::{Remark, Result, few_enough};
use super::selectors::{alternatives, flat, negated};

/// Those of one sort who match a selector, and have one of its addresses.
type Cells = BTreeMap<Selector, Addresses>;

/// A set of pods, of the subject's own node, of other nodes and of outsiders, in that order.
#[derive(Clone, Default)]
pub(super) struct Crowd([Cells; 4]);

const PODS: usize = 0;
const OWN_NODE: usize = 1;
const OTHER_NODES: usize = 2;
const OUTSIDE: usize = 3;

/// A [`Crowd`], in the parts that different fields can hold.
#[derive(Clone, Default)]
pub(super) struct Parts {
    pub pods: Vec<PodSelector>,
    /// Whoever has one of them, as for an `ipBlock`.
    pub blocks: Addresses,
    pub nodes: Vec<Selector>,
    /// Only while neither a pod nor a node has them.
    pub outside: Addresses,
}

fn cells(all: impl IntoIterator<Item = (Selector, Addresses)>) -> Cells {
    let all = all.into_iter().filter(|(labels, set)| !labels.is_nothing() && !set.is_empty());
    all.into_group_map()
        .into_iter()
        .map(|(labels, sets)| (labels, Addresses::union(&sets)))
        .collect()
}

fn both(ours: &Cells, theirs: &Cells) -> Result<Cells> {
    if ours.len().min(theirs.len()) > 1 {
        few_enough(ours.len() * theirs.len())?;
    }
    let pairs = ours.iter().cartesian_product(theirs);
    Ok(cells(pairs.map(|(a, b)| (Selector::all_of([a.0.clone(), b.0.clone()]), a.1.and(b.1)))))
}

impl Crowd {
    fn among(sorts: &[usize], labels: &Selector, addresses: &Addresses) -> Self {
        let mut crowd = Self::default();
        for &sort in sorts {
            crowd.0[sort] = cells([(labels.clone(), addresses.clone())]);
        }
        crowd
    }

    fn at(addresses: &Addresses) -> Self {
        Self::among(&[PODS, OWN_NODE, OTHER_NODES, OUTSIDE], &Selector::default(), addresses)
    }

    /// `None` is anyone.
    pub fn of(peers: Option<&[Located<Peer>]>) -> Result<Self> {
        let Some(peers) = peers else { return Ok(Self::at(&Addresses::all())) };
        let each: Vec<_> = peers.iter().map(|it| Self::of_peer(&it.value)).try_collect()?;
        Ok(Self(std::array::from_fn(|sort| cells(each.iter().flat_map(|it| it.0[sort].clone())))))
    }

    fn of_peer(peer: &Peer) -> Result<Self> {
        let (any, all) = (&Selector::default(), &Addresses::all());
        Ok(match peer {
            Peer::Pods(pods) => Self::among(&[PODS], &flat(pods), all),
            Peer::Cidr { cidr, except } => {
                Self::at(&Addresses::from_iter([*cidr]).minus(&except.iter().copied().collect()))
            }
            Peer::Addresses(addresses) => Self::at(addresses),
            Peer::Nodes(labels) => Self::among(&[OWN_NODE, OTHER_NODES], labels, all),
            Peer::OwnNode => Self::among(&[OWN_NODE], any, all),
            Peer::Outside => Self::among(&[OUTSIDE], any, all),
            Peer::All(peers) => {
                peers.iter().try_fold(Self::at(all), |crowd, it| crowd.and(&Self::of_peer(it)?))?
            }
            Peer::Not(inner) => Self::at(all).minus(&Self::of_peer(inner)?)?,
        })
    }

    fn and(mut self, other: &Self) -> Result<Self> {
        for (ours, theirs) in self.0.iter_mut().zip(&other.0) {
            *ours = both(ours, theirs)?;
        }
        Ok(self)
    }

    pub fn minus(mut self, other: &Self) -> Result<Self> {
        for (ours, theirs) in self.0.iter_mut().zip(&other.0) {
            for (labels, addresses) in theirs {
                let elsewhere = (Selector::default(), Addresses::all().minus(addresses));
                *ours = both(ours, &cells([(negated(labels), Addresses::all()), elsewhere]))?;
            }
        }
        Ok(self)
    }

    pub fn has_own_node(&self) -> bool {
        !self.0[OWN_NODE].is_empty()
    }

    /// Its pods alone.
    pub fn pods(&self) -> Result<Selector> {
        self.labels(PODS, &Addresses::default())
    }

    /// Those of one sort whom `blocks` do not hold.
    fn labels(&self, sort: usize, blocks: &Addresses) -> Result<Selector> {
        let beyond = self.0[sort].iter().filter(|(_, addresses)| !blocks.covers(addresses));
        let labels = beyond.map(|(labels, addresses)| match addresses.or(blocks) == Addresses::all() {
            true => Ok(labels.clone()),
            false => Err(Remark::new(
                "no peer of Kubernetes' can ask for both labels and addresses, or an IP version",
                "keep only one of the conditions",
            )),
        });
        Ok(Selector::any_of(labels.collect::<Result<Vec<_>>>()?))
    }

    pub fn parts(&self, direction: Direction) -> Result<Parts> {
        let whole =
            |sort: usize| self.0[sort].get(&Selector::default()).cloned().unwrap_or_default();
        // No rule of Kubernetes' kinds sees what comes from a pod's own node.
        let sees_own_node = direction == Direction::Egress;
        let mut blocks = whole(PODS).and(&whole(OTHER_NODES)).and(&whole(OUTSIDE));
        if sees_own_node {
            blocks = blocks.and(&whole(OWN_NODE));
        }
        let nodes = self.labels(OTHER_NODES, &blocks)?;
        if sees_own_node && nodes != self.labels(OWN_NODE, &blocks)? {
            return Err(Remark::new(
                "Kubernetes' policies cannot tell a pod's own node from the others",
                "name both `host` and `remote-node`, or the nodes' addresses",
            ));
        }
        // One selector for each peer keeps a long list of them below the limit on alternatives.
        let pods = self.labels(PODS, &blocks)?;
        let pods = match (pods.requirements(), pods.terms()) {
            ([], [weir_model::Term::Any(each)]) => {
                each.iter().map(alternatives).flatten_ok().try_collect()?
            }
            _ => alternatives(&pods)?,
        };
        let nodes = alternatives(&nodes)?.into_iter().map(|it| it.pods).collect();
        Ok(Parts { pods, nodes, outside: whole(OUTSIDE).minus(&blocks), blocks })
    }
}

/// `addresses` as few CIDRs, each with its exceptions.
pub(super) fn with_exceptions(addresses: &Addresses) -> Vec<Peer> {
    let of_family = |family| cover(&addresses.and(&Addresses::family(family)).cidrs());
    let all = Family::ALL.into_iter().flat_map(of_family);
    all.map(|(cidr, except)| Peer::Cidr { cidr, except }).collect()
}

/// `cidrs` are sorted, of one family, and the fewest that hold their addresses.
fn cover(cidrs: &[IpNet]) -> Vec<(IpNet, Vec<IpNet>)> {
    let apart = || cidrs.iter().map(|&it| (it, Vec::new())).collect();
    let [first, _, .., last] = cidrs else { return apart() };
    let around = std::iter::successors(Some(*first), IpNet::supernet);
    let Some((half, hull)) = around.tuple_windows().find(|(_, it)| it.contains(last)) else {
        return apart();
    };
    let (low, high) = cidrs.split_at(cidrs.partition_point(|it| half.contains(it)));
    let halves = [cover(low), cover(high)].concat();
    let holes = Addresses::from_iter([hull]).minus(&cidrs.iter().copied().collect()).cidrs();
    match 1 + holes.len() < halves.iter().map(|it| 1 + it.1.len()).sum() {
        true => vec![(hull, holes)],
        false => halves,
    }
}
