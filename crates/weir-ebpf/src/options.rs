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
    /// Attach by tcx if the kernel has it. Only tests turn that off, to run the way of older kernels.
    pub tcx: bool,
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
    /// The sizes for a node with so many bytes of memory. Connections grow with the node. Services and
    /// pods grow with the cluster, so even the smallest node has room for 10,000 and 150,000 of them.
    pub fn for_memory(bytes: u64) -> Self {
        // A hash map's empty buckets come in powers of two, and are nearly all that it costs unused.
        let gib = bytes.div_ceil(1 << 30).clamp(8, 256).next_power_of_two() as u32;
        let frontends = 4096 * gib.clamp(16, 64);
        Self {
            flows: 8192 * gib,
            frontends,
            backends: 4 * frontends,
            ranges: 1_048_576,
            policy_rules: 1_048_576,
            policy_peers: if gib < 32 { 262_144 } else { 393_216 },
        }
    }

    pub fn for_this_node() -> Self {
        Self::for_memory(nix::sys::sysinfo::sysinfo().map_or(0, |node| node.ram_total()))
    }

    /// How many flows may be other than established.
    pub(crate) fn seats(&self) -> u32 {
        (self.flows / 4).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::Limits;

    #[test]
    fn sizes_follow_memory_between_a_floor_and_a_ceiling() {
        for (mib, want) in [
            (0, (65_536, 65_536, 262_144)),
            (7_900, (65_536, 65_536, 262_144)),
            (15_900, (131_072, 65_536, 262_144)),
            (24_000, (262_144, 131_072, 524_288)),
            (64_000, (524_288, 262_144, 1_048_576)),
            (4_000_000, (2_097_152, 262_144, 1_048_576)),
        ] {
            let Limits { flows, frontends, backends, .. } = Limits::for_memory(mib << 20);
            assert_eq!((flows, frontends, backends), want, "{mib} MiB");
        }
    }
}
