//! What a change opens, closes and reroutes.

mod effect;
mod existing;
mod host_ports;
mod possible;
mod redirects;
mod services;

pub use effect::{Block, Cause, Effect, Side};
use indexmap::IndexMap;
pub use services::Reroute;
use weir_model::policy::Audited;
use weir_model::{Cluster, Key, Location, PerDirection, Settings};

use crate::space::{Budget, Tiers};
pub use crate::space::{End, Flows, Occupant, PortName, PortNames, Sample, Universe};
use crate::workload_of;

/// What the search among possible pods may spend in each of the two senses, and how much more for
/// each statement.
const STEPS: (usize, usize) = (1_000_000, 50);

/// The difference between two clusters, as flows opened, closed and rerouted.
pub struct Diff<'a> {
    pub opened: Vec<Effect<'a>>,
    pub closed: Vec<Effect<'a>>,
    pub rerouted: Vec<Reroute>,
    /// False if the search among possible pods ran out of steps, so that some may be missing.
    pub complete: bool,
    pub universe: Universe,
    clusters: [&'a Cluster; 2],
}

pub fn diff<'a>(old: &'a Cluster, new: &'a Cluster, settings: &Settings) -> Diff<'a> {
    let (universe, clusters) = (Universe::of(&[new, old], settings), [old, new]);
    let ([mut opened, mut closed], mut complete) = effects(&universe, clusters, Audited::LeftOut);
    if clusters.iter().any(|cluster| cluster.policies().any(|it| cluster.is_audited(it))) {
        let ([more_opened, more_closed], whole) = effects(&universe, clusters, Audited::Included);
        complete &= whole;
        effect::add_audited(&mut opened, more_opened);
        effect::add_audited(&mut closed, more_closed);
    }
    Diff {
        opened,
        closed,
        rerouted: [
            services::reroutes(old, new),
            redirects::reroutes(old, new, settings),
            host_ports::reroutes(old, new),
        ]
        .concat(),
        complete,
        universe,
        clusters,
    }
}

/// What is opened and what is closed, and whether that is all.
fn effects<'a>(
    universe: &Universe,
    [old, new]: [&'a Cluster; 2],
    audited: Audited,
) -> ([Vec<Effect<'a>>; 2], bool) {
    let tiers = [old, new]
        .map(|cluster| PerDirection::from_fn(|it| Tiers::of(universe, cluster, audited, it)));
    let size: usize = tiers.iter().flat_map(PerDirection::values).map(Tiers::size).sum();
    let senses = [(&tiers[1], &tiers[0]), (&tiers[0], &tiers[1])];
    let suspects = senses.map(|(loose, strict)| possible::suspects(loose, strict));
    let lines = suspects.each_ref().map(|all| all.iter().map(|statement| statement.line).collect());
    let mut existing = existing::changes([old, new], audited, &lines);

    // Where a selector stands as one label, only that nothing near it changed can be trusted.
    let is_judged = !universe.is_rough();
    let mut complete =
        is_judged || suspects.iter().all(Vec::is_empty) && have_same_labels(old, new);
    let effects = [0, 1].map(|sense| {
        let mut effects = IndexMap::<(Cause, usize), (Vec<Block>, Vec<Flows>)>::new();
        for (cause, blocks) in std::mem::take(&mut existing[sense]) {
            effects.entry((cause, 0)).or_default().0 = blocks;
        }
        let ((loose, strict), budget) = (senses[sense], Budget::of(STEPS.0 + STEPS.1 * size));
        let (found, whole) = possible::loosened(
            if is_judged { &suspects[sense] } else { &[] },
            loose,
            strict,
            &budget,
        );
        complete &= whole;
        for ((line, more_blocks), flows) in found {
            effects.entry((Cause::Policy(line), more_blocks)).or_default().1.push(flows);
        }
        let mut effects = Vec::from_iter(effects.into_iter().map(
            |((cause, more_blocks), (existing, possible))| {
                let (side, location) = locate(&cause, old, new);
                Effect { cause, more_blocks, audited: false, side, location, existing, possible }
            },
        ));
        effects.sort_by_cached_key(|effect| match &effect.cause {
            Cause::Policy(line) => {
                (false, Some((line.policy.id(), line.direction, line.rule)), None)
            }
            Cause::Workload(key) => (true, None, Some(key.clone())),
            Cause::Placement => (true, None, None),
        });
        effects
    });
    (effects, complete)
}

/// Those of namespaces and service accounts.
fn have_same_labels(old: &Cluster, new: &Cluster) -> bool {
    let [namespaces, others] =
        [old, new].map(|it| it.namespaces().map(|it| (&it.name, &it.labels)));
    let [ours, theirs] = [old, new].map(|it| it.accounts().map(|it| (&it.key, &it.labels)));
    namespaces.eq(others) && ours.eq(theirs)
}

fn locate(cause: &Cause, old: &Cluster, new: &Cluster) -> (Side, Location) {
    match cause {
        Cause::Policy(line) => {
            let is_new =
                new.policy(&line.policy.id()).is_some_and(|it| std::ptr::eq(it, line.policy));
            (if is_new { Side::New } else { Side::Old }, line.location().clone())
        }
        Cause::Workload(key) => {
            let find = |side, cluster: &Cluster| {
                let mut pods = cluster
                    .pods_in(&key.namespace)
                    .filter(|pod| !pod.finished && !pod.ips.is_empty());
                pods.find(|pod| workload_of(pod) == *key).map(|pod| (side, pod.location.clone()))
            };
            find(Side::New, new)
                .or_else(|| find(Side::Old, old))
                .unwrap_or((Side::New, Location::default()))
        }
        Cause::Placement => (Side::New, Location::default()),
    }
}

impl Diff<'_> {
    pub fn is_empty(&self) -> bool {
        self.opened.is_empty() && self.closed.is_empty() && self.rerouted.is_empty()
    }

    /// The workloads that have a pod in `end` on both sides, sorted.
    pub fn workloads_in(&self, end: &End) -> Vec<Key> {
        let [old, new] = self.clusters.map(|cluster| self.universe.workloads_in(cluster, end));
        old.intersection(&new).cloned().collect()
    }
}
