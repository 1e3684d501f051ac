//! A real etcd and kube-apiserver in a sealed network namespace, and random clusters, for tests and
//! benchmarks.
//!
//! No controller runs, so nothing changes unless a test changes it. Every call blocks, and may be
//! made from any thread, in any namespace, inside a runtime or not.
#![forbid(unsafe_code)]

mod chart;
mod fixed;
mod objects;
mod proxy;
pub mod random;
mod resident;
mod server;
pub mod vendors;
mod watch;

pub use fixed::{FixedApi, write_kubeconfig};
pub use objects::documents;
pub use proxy::{HttpProxy, TcpProxy};
pub use server::{ApiServer, seal};
pub use watch::Watch;
