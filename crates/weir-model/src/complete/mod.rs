//! Plays the controllers, so that manifests with no status describe a running cluster.

mod addresses;
mod draft;
mod pool;
mod schedule;
mod slices;
mod stand_ins;
mod twins;
mod workloads;

use self::draft::Draft;
pub use self::stand_ins::REPLICA_LABELS;
pub use self::twins::add_twins;
use crate::{Cluster, Object, Workload};

/// The choice of what to do about pods, nodes and Services to which the manifests give no address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gaps {
    /// Choose nodes and addresses for them, the same for the same input.
    MakeUp,
    /// Leave them out of the traffic. An agent on a real node must not program guesses.
    Leave,
}

/// Of two objects with one kind and key, the later counts, as with `kubectl apply`.
pub fn complete(objects: Vec<Object>, workloads: Vec<Workload>, gaps: Gaps) -> Cluster {
    let mut draft = Draft::of(objects);
    let workloads = workloads::without_pods(&mut draft, workloads);
    if gaps == Gaps::MakeUp {
        schedule::add_nodes(&mut draft, &workloads);
    }
    stand_ins::add(&mut draft, workloads);
    if gaps == Gaps::MakeUp {
        schedule::assign_nodes(&mut draft);
        addresses::fill(&mut draft);
    }
    slices::add(&mut draft);
    draft.finish()
}
