//! The commands that answer from manifests or a live cluster, and change nothing.

pub mod check;
pub mod convert;
pub mod diff;
pub mod explain;
pub mod flows;
pub mod isolate;
mod manifest;
pub mod reach;
pub mod test;
