use std::net::IpAddr;

use ipnet::IpNet;

use crate::{Family, Labels, Location, Name};

/// A Kubernetes Node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub name: Name,
    pub location: Location,
    pub labels: Labels,
    /// The label `topology.kubernetes.io/zone`.
    pub zone: Option<Name>,
    pub pod_cidrs: Vec<IpNet>,
    pub internal_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    /// The annotation `weir.dev/local-addresses`. A live agent asks the kernel instead.
    pub local_addresses: Vec<IpAddr>,
    /// Those from which it calls other nodes' pods over an overlay, as the CNI's annotations say.
    pub tunnel_ips: Vec<IpAddr>,
    /// Being deleted, or tainted `ToBeDeletedByClusterAutoscaler`: load balancers should leave it.
    pub is_being_deleted: bool,
    /// It has [`Self::TAINT`].
    pub is_tainted: bool,
    /// Its kubelet says that it is Ready, which takes a CNI config.
    pub is_ready: bool,
    /// The container runtime, such as `containerd://2.1.4`.
    pub runtime: Name,
}

impl Node {
    /// The taint that keeps pods off a node until its agent can guard them.
    pub const TAINT: &str = "node.weir.dev/not-ready";

    /// Every address that the manifest gives the node, internal ones first.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + '_ {
        self.status_addresses().chain(self.local_addresses.iter().copied())
    }

    /// Those in `status.addresses`, which every other node knows too.
    pub fn status_addresses(&self) -> impl Iterator<Item = IpAddr> + '_ {
        self.internal_ips.iter().chain(&self.external_ips).copied()
    }

    /// Those that no pod gets while the node lives, even if they lie in the pod range.
    pub fn lasting_addresses(&self) -> impl Iterator<Item = IpAddr> + '_ {
        self.status_addresses().chain(self.tunnel_ips.iter().copied())
    }

    pub fn holds(&self, address: IpAddr) -> bool {
        self.addresses().any(|own| own == address)
    }

    /// The first `InternalIP` of the family, else its first `ExternalIP`.
    pub fn primary_ip(&self, family: Family) -> Option<IpAddr> {
        family.first(self.status_addresses())
    }
}
