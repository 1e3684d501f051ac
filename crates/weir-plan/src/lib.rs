//! Compiles a cluster and the facts of one node into tables, as small changes, for any datapath.
//!
//! Internal to weir: nothing here is a stable interface.
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod claims;
mod datapath;
pub mod helped;
mod hosts;
mod id;
pub mod netfilter;
pub mod network;
mod node;
mod node_plan;
mod ownership;
mod planner;
pub mod policy;
mod port;
mod ranges;
mod redirects;
mod services;
mod short_cut;
mod tunnels;
mod veth_record;
mod veths;

pub use claims::Spot;
pub use datapath::{
    Changes, Counters, Datapath, DeviceReport, Fault, Memory, Observed, Outcome, Pressure, Report,
    Resource, TableReport,
};
pub use id::{Id, id_of_bytes};
pub use node::{Device, NodeFacts, Role};
pub use node_plan::{AddressUse, NodePlan};
pub use ownership::{Listener, Ownership, PodCgroup};
pub use planner::Planner;
pub use port::{ClusterIp, Entrance, HealthCheck, PortKey, PortPlan};
pub use redirects::RedirectPlan;
pub use services::{ServicePlanner, Totals};
pub use short_cut::{Blocker, ShortCut, ShortCutOptions};
pub use tunnels::Tunnels;
pub use veth_record::VethRecord;
pub use veths::Attachment;
