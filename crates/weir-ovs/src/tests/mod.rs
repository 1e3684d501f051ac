//! The pipeline on a real `ovs-vswitchd`, asked with `ofproto/trace`. These tests need root.

mod agreement;
mod history;
mod node;
mod size;
