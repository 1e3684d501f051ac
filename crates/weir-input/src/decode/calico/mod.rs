//! Calico's policies, tiers and network sets, in its public API group and in its storage group.
// A new kind of peer, port or action must be a compile error wherever it is matched.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod labels;
mod objects;
mod policy;
mod ports;
mod rule;
mod selector;

pub use self::objects::{network_set, tier, unenforced};
pub use self::policy::{Group, policy, staged_kubernetes};
pub use self::selector::{SelectorError, parse_selector};
