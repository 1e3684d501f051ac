//! Compiles a cluster and the facts of one node into tables, as small changes, for any datapath.
//!
//! Internal to weir: nothing here is a stable interface.
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod claims;
mod datapath;
mod node;
mod planner;
mod service;

pub use claims::Spot;
pub use datapath::{Changes, Counters, Datapath, DeviceReport, Fault, Report, TableReport};
pub use node::{AddressUse, Device, NodeFacts, NodePlan, Role};
pub use planner::{Planner, Totals};
pub use service::{ClusterIp, Entrance, HealthCheck, PortKey, PortPlan};
