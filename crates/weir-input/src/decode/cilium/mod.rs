//! Cilium's two kinds of policy, and its CIDR groups.
// A new kind of peer, port or action must be a compile error wherever it is matched.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod labels;
mod peers;
mod policy;
mod ports;

pub use self::policy::{cidr_group, policy};
