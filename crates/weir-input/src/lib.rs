//! Turns manifests and a live API server into the objects of the model.
//!
//! Internal to weir: nothing here is a stable interface. `syntax` parses one object at a time into a
//! flat tree that borrows its text, and `decode` reads that tree, whichever source it came from.
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

pub mod cluster;
mod config;
mod decode;
mod event;
mod feed;
pub mod files;
mod needs;
mod omission;
mod places;
mod policy_kinds;
mod problem;
pub mod repository;
mod syntax;
mod variables;

pub use cluster::selection::LiveOptions;
pub use config::Config;
pub use decode::{SelectorError, parse_selector};
pub use event::Event;
pub use feed::Feed;
pub use needs::reads_accounts;
pub use omission::{Cause, Omission, Scope};
pub use policy_kinds::PolicyKinds;
pub use problem::{Culprit, Errors, Excerpt, Problem, Slip};
