//! The decoders of Kubernetes' own kinds.

pub mod account;
mod custom_workload;
pub mod namespace;
pub mod node;
pub mod pod;
pub mod policy;
pub mod service;
pub mod slice;
pub mod workload;
