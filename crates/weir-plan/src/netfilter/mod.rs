//! Other programs' netfilter rules, and what follows from them for Weir.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use weir_model::Protocol;

/// The rules of one network namespace, from nftables and iptables-legacy alike.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ruleset {
    unreadable: Vec<String>,
}

/// The addresses from which the flows that may take the short cut follow.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// All addresses that count as pods'.
    pub pod_ranges: Vec<IpNet>,
    /// Those of this node's pods.
    pub local_pods: Vec<IpNet>,
    /// The node's own, to and from which no flow takes the short cut.
    pub local_addresses: Vec<IpAddr>,
}

/// A chain that does more to a flow than accept it. It displays as one plain line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    reason: String,
    /// The devices that its chain is bound to. Empty if it holds on all.
    pub devices: Vec<String>,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl Ruleset {
    /// Stands for rules that could not be read, and so might do anything.
    pub fn unreadable(what: impl Into<String>) -> Self {
        Self { unreadable: vec![what.into()] }
    }

    /// The first thing that could treat a flow on the short cut as anything but a plain accept.
    pub fn obstacle(&self, traffic: &Traffic) -> Option<Obstacle> {
        self.obstacles(traffic).into_iter().next()
    }

    /// One obstacle that holds on all devices, or else each that is bound to some.
    pub fn obstacles(&self, _traffic: &Traffic) -> Vec<Obstacle> {
        let obstacle = |what| Obstacle { reason: format!("cannot read {what}"), devices: vec![] };
        self.unreadable.iter().take(1).map(obstacle).collect()
    }

    /// The destinations that are certainly exempt from connection tracking, and so from DNAT. Sorted.
    pub fn untracked(&self) -> Vec<(SocketAddr, Protocol)> {
        Vec::new()
    }

    /// A rule that certainly masquerades what a local pod sends to other nodes' pods.
    pub fn masquerades_between_pods(
        &self,
        _local_pods: &[IpAddr],
        _other_pod_ranges: &[IpNet],
    ) -> Option<Obstacle> {
        None
    }

    /// Whether some rule would act differently because Weir, not conntrack, did the DNAT.
    pub fn reads_original_destination(&self) -> bool {
        false
    }
}
