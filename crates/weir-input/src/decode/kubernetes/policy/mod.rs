//! NetworkPolicy and the three cluster-wide kinds, each read into the model's one `Policy`.
//!
//! A policy that cannot be read is an error. A live one is then
//! [salvaged](crate::decode::Context::salvage): read again, with something that fails closed for
//! each bad part.
// A new kind of peer, port or action must be a compile error wherever it is matched.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod fields;
mod network;
mod tiered;

pub use self::fields::selector;
pub use self::network::{network, network_policy};
pub use self::tiered::{admin, baseline_admin, cluster};
