//! What weir knows about a cluster, and the tracer that follows one flow through it.
//!
//! Internal to weir: nothing here is a stable interface. There is no I/O, clock or Kubernetes
//! client in this crate, so the offline commands and every datapath share one answer.
#![forbid(unsafe_code)]
// A new kind of peer, port or action must be a compile error wherever it is matched.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod addresses;
mod cluster;
pub mod complete;
mod declared;
mod flow;
mod keyed;
mod names;
mod net;
mod objects;
pub mod policy;
mod ranges;
pub mod redirect;

pub mod services;
mod settings;
mod share;
pub mod trace;
mod traffic;

pub use addresses::Addresses;
pub use cluster::{Cluster, Touched, Update};
pub use declared::{
    Call, CalledPort, Callee, Caller, Declaration, Declared, EnvHost, Import, PodHabits, Variables,
};
pub use flow::{
    Expectation, FlowSyntaxError, FlowTest, Host, Query, Reason, Source, Target, Verdict,
};
pub use names::{Key, Labels, Located, Location, Name, some_of};
pub use net::{Family, Protocol, address_bits};
pub use objects::*;
pub use policy::{Labelled, Operator, Requirement, Selector, Term, TextTest};
pub use ranges::Ranges;
pub use settings::{NodePortAddresses, Settings};
pub use share::Interner;
pub use traffic::{Portless, Traffic};
