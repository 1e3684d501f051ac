//! The operator's choices for this datapath.

use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct Options {
    pub pin_dir: PathBuf,
    /// `None` for the root of the cgroup v2 hierarchy.
    pub cgroup_root: Option<PathBuf>,
    /// Whose Service traffic is translated.
    pub services: Clients,
    /// Whose TCP is translated at the socket.
    pub sockets: Clients,
    pub short_cut: bool,
    pub policing: Policing,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clients {
    pub pods: bool,
    /// The node itself and, for Services, the outside.
    pub others: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policing {
    Enforce,
    /// Every denial passes, and is reported.
    Audit,
    Off,
}

/// The sizes of the maps. Most of their memory is taken only as they fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub flows: u32,
    pub frontends: u32,
    pub backends: u32,
    pub ranges: u32,
    pub policy_rules: u32,
    pub policy_peers: u32,
}

impl Limits {
    pub const DEFAULT: Self = Self {
        flows: 262_144,
        frontends: 131_072,
        backends: 524_288,
        ranges: 1_048_576,
        policy_rules: 1_048_576,
        policy_peers: 393_216,
    };

    /// How many flows may be other than established.
    pub(crate) fn seats(&self) -> u32 {
        (self.flows / 4).max(1)
    }
}
