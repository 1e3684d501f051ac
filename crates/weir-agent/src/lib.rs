//! The agent: follows a cluster and its own node, keeps a datapath in step, and answers for its health.
//!
//! Internal to weir: nothing here is a stable interface.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod agent;
pub mod cni;
pub mod control;
mod health;
mod heap;
mod http;
mod memory;
mod metrics;
pub mod monitor;
mod node;
mod problems;
mod redirects;
mod run;
pub mod status;
mod survey;
mod taint;
mod veth_store;

pub use memory::limit as memory_limit;
pub use node::marks;
pub use problems::masquerade as masquerade_problem;
pub use run::{Config, run};
pub use survey::{Survey, survey};
pub use weir_plan::ShortCut;
pub use weir_plan::policy::{Capacity, PolicyOptions};
