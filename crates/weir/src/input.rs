//! Reads the cluster that a command is about.

use anyhow::{Result, bail};
use weir_model::{Cluster, FlowTest};

use crate::args::InputArgs;

pub struct Input {
    /// From files, it is completed with made-up nodes and addresses.
    pub cluster: Cluster,
    pub tests: Vec<FlowTest>,
}

pub fn load(_args: &InputArgs) -> Result<Input> {
    bail!("this build cannot read input")
}
