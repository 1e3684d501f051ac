//! The agent's settings.

use std::net::SocketAddr;
use std::path::PathBuf;

use weir_input::PolicyKinds;
use weir_model::{Name, Settings};
use weir_plan::ShortCut;
use weir_plan::policy::PolicyOptions;

/// The agent's configuration, from its flags and its environment.
#[derive(Clone, Debug)]
pub struct Config {
    pub node_name: Name,
    pub settings: Settings,
    /// `None` leaves policy to another engine.
    pub policy: Option<PolicyOptions>,
    /// Whose kinds of policy the feed delivers.
    pub policy_kinds: PolicyKinds,
    /// The name by which selectors know the cluster.
    pub cluster_name: Name,
    pub short_cut: ShortCut,
    pub run_dir: PathBuf,
    /// Where pods' cgroups are found, if anywhere.
    pub cgroup_root: Option<PathBuf>,
    /// The folder in which to keep the CNI plugin chained.
    pub cni_conf_dir: Option<PathBuf>,
    pub healthz: Option<SocketAddr>,
    pub metrics: Option<SocketAddr>,
    /// Whether to listen on each `healthCheckNodePort`.
    pub health_ports: bool,
    /// The limit of the agent's cgroup, in bytes.
    pub memory_limit: Option<u64>,
}
