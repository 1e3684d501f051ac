//! Compares the whole cluster before and after, by other means than made the new policies.

use itertools::Itertools;
use weir_model::{Addresses, Cluster, Key, Kind, Object, Settings, Touched, Update, WrittenPolicy};

use super::snapshot::Snapshot;
use crate::diff::{Block, End, Flows, diff};
use crate::list_workloads;
use crate::matrix::Members;

/// What `diff` finds between the old policies and the new.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Proof {
    /// The connections of the input's workloads that are opened or closed, in words.
    pub existing: Vec<String>,
    /// Those of pods, nodes and endpoints that do not exist yet.
    pub possible: Vec<String>,
    /// False if the comparison ran out of steps.
    pub complete: bool,
}

impl Proof {
    pub fn holds(&self) -> bool {
        self.complete && self.existing.is_empty() && self.possible.is_empty()
    }
}

/// `cluster` with `new` in the place of `replaced`.
pub(super) fn applied<'a>(
    cluster: &Cluster,
    replaced: impl Iterator<Item = &'a WrittenPolicy>,
    new: Vec<Object>,
) -> Cluster {
    let mut after = cluster.clone();
    for old in replaced {
        after.apply(Update::Delete(old.kind.into(), old.key.clone()), &mut Touched::default());
    }
    after.extend(new);
    after
}

/// `cluster` without the pods and nodes whose made-up addresses are outside the stated ranges, and
/// in one of `blocks`. Possible ones, which keep to the ranges, stand for them in the comparison.
pub(super) fn without_strays(
    cluster: &Cluster,
    snapshot: &Snapshot,
    blocks: &Addresses,
) -> Cluster {
    let is_stray = |ip, ranges: &Addresses| {
        cluster.is_made_up(ip) && blocks.contains(ip) && !ranges.contains(ip)
    };
    let pod_ranges = snapshot.pod_ranges.clone().unwrap_or_else(Addresses::all);
    let pods = cluster.pods().filter(|pod| {
        let ranges = if pod.host_network { &snapshot.node_ranges } else { &pod_ranges };
        pod.ips.iter().any(|&ip| is_stray(ip, ranges))
    });
    let nodes =
        cluster.nodes().filter(|it| it.addresses().any(|ip| is_stray(ip, &snapshot.node_ranges)));
    let strays = (pods.map(|it| Update::Delete(Kind::Pod, it.key.clone())))
        .chain(nodes.map(|it| Update::Delete(Kind::Node, Key::cluster_scoped(it.name.clone()))));
    let mut rest = cluster.clone();
    strays.for_each(|update| rest.apply(update, &mut Touched::default()));
    rest
}

pub(super) fn prove(
    [before, after]: [&Cluster; 2],
    settings: &Settings,
    snapshot: &Snapshot,
) -> Proof {
    let diff = diff(before, after, settings);
    let mut proof = Proof { complete: diff.complete, ..Proof::default() };
    let could_be =
        |end: &End| end.hosts_addresses().is_none_or(|it| it.meets(&snapshot.node_ranges));
    // Nobody answers at an address of the pods' ranges that no pod has.
    let is_vacant = |it: &Members| {
        it.addresses()
            .zip(snapshot.pod_ranges.as_ref())
            .is_some_and(|(set, ranges)| ranges.covers(set))
    };
    let words = |it: &Members| {
        it.addresses()
            .map_or_else(|| crate::some_of(list_workloads(it.workloads()), 3), Addresses::to_string)
    };
    for (verb, effects) in [("opens", &diff.opened), ("closes", &diff.closed)] {
        for Block { from, to, ports, .. } in effects.iter().flat_map(|it| &it.existing) {
            let list = if is_vacant(from) || is_vacant(to) {
                &mut proof.possible
            } else {
                &mut proof.existing
            };
            list.push(format!("{verb} {} -> {}: {ports}", words(from), words(to)));
        }
        for Flows { from, to, ports, .. } in effects.iter().flat_map(|it| &it.possible) {
            if could_be(from) && could_be(to) {
                let [from, to] = [from, to].map(|end| diff.universe.words(end));
                proof.possible.push(format!("{verb} {from} -> {to}: {ports}"));
            }
        }
    }
    proof.possible = proof.possible.into_iter().unique().collect();
    proof
}
