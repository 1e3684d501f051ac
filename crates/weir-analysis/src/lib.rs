//! What a cluster allows as a whole, worked out on sets of labels, addresses and ports.
//!
//! Internal to weir: nothing here is a stable interface. The model's trace follows one flow. Here
//! `matrix` answers for all pairs of existing pods at once, and `space` for pods that do not exist
//! yet. Both leave audited policies out, unless asked.
#![forbid(unsafe_code)]
// A new kind of peer, port or action must be a compile error wherever it is matched.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod backends;
pub mod check;
mod cite;
pub mod convert;
pub mod diff;
mod dns;
pub mod exposure;
pub mod isolate;
mod matrix;
mod peers;
mod ports;
pub mod reach;
mod redirects;
mod space;
mod words;

pub use cite::Citation;
pub use matrix::workload_of;
pub use ports::Ports;
use weir_model::policy::Audited;
pub use weir_model::{Addresses, some_of};
use weir_model::{Cluster, Policy};
pub use words::list_workloads;

/// The policies that count.
fn in_force(cluster: &Cluster, audited: Audited) -> impl Iterator<Item = &Policy> {
    cluster.policies().filter(move |it| audited == Audited::Included || !cluster.is_audited(it))
}
