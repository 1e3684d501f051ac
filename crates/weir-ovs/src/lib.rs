//! The Open vSwitch datapath: the plan as OpenFlow, kept in step on one bridge.
//!
//! Internal to weir: nothing here is a stable interface.
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod bridge;
mod datapath;
mod flow;
mod ledger;
mod listing;
mod numbers;
mod pipeline;
mod steering;
mod sweep;
#[cfg(test)]
mod tests;
mod tool;

pub use datapath::{Options, Ovs, cleanup};
pub use listing::{Listing, list};
