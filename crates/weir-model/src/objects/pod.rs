use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use derive_more::Display;

use super::may_be_a_pods;
use super::workload::{OwnerRef, WorkloadKind};
use crate::{Key, Labels, Location, Name, Override, Overrides, Protocol, Timestamp};

/// A Kubernetes Pod, or one that stands in for a workload's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub key: Key,
    /// As the kubelet knows it, which for a static pod is not the uid of its mirror in the API.
    pub uid: Option<Uid>,
    pub location: Location,
    pub created: Option<Timestamp>,
    pub labels: Labels,
    /// Its service account, if it names one. Behind a pointer, since pods are many and share it.
    pub account: Option<Arc<Name>>,
    /// Its controller. [`complete`](crate::complete) follows the chain up to the top workload.
    pub owner_ref: Option<OwnerRef>,
    /// Made from a workload's template, and known by that workload's name.
    pub stand_in: bool,
    pub node: Option<Name>,
    pub host_network: bool,
    pub ips: Vec<IpAddr>,
    /// Those of its containers and sidecars.
    pub ports: Arc<[ContainerPort]>,
    /// Where it asks redirects to send its traffic.
    pub overrides: Overrides,
    pub ready: bool,
    pub terminating: bool,
    /// In phase `Succeeded` or `Failed`: it still lists its addresses, but owns them no more.
    pub finished: bool,
}

impl Pod {
    /// The name of its service account.
    pub fn account(&self) -> &Name {
        static DEFAULT: Name = Name::new_static("default");
        self.account.as_deref().unwrap_or(&DEFAULT)
    }

    /// Whether policy can select it, as subject or peer: it has a network of its own and still
    /// runs.
    pub fn is_selectable(&self) -> bool {
        !self.host_network && !self.finished
    }

    /// Whether its annotations name an address that a pod of another node might have.
    pub fn needs_all_pods(&self) -> bool {
        let mut named = self.overrides.iter().flat_map(Override::valid);
        self.host_network && named.any(|ip| may_be_a_pods(ip) && !self.ips.contains(&ip))
    }

    /// Of two pods that claim one address, the greater owns it: the one that is not being deleted,
    /// then the newer, then the last by key.
    pub fn claim(&self) -> (bool, Option<Timestamp>, &Key) {
        (!self.terminating, self.created, &self.key)
    }

    /// Its uid, or for a manifest without one, what the lab gives it.
    pub fn kubelet_uid(&self) -> Uid {
        self.uid.unwrap_or_else(|| Uid::of(&self.key.to_string()))
    }

    /// The name by which output knows it.
    pub fn shown(&self) -> Key {
        match &self.owner_ref {
            Some(owner_ref) if self.stand_in => {
                Key::new(self.key.namespace.clone(), owner_ref.name.clone())
            }
            _ => self.key.clone(),
        }
    }

    /// Its own name, where that is the one that it would have in a cluster, else [`Self::shown`].
    pub fn own_name(&self) -> Key {
        let kind = self.owner_ref.as_ref().and_then(|owner_ref| owner_ref.kind.as_ref());
        if kind == Some(&WorkloadKind::StatefulSet) { self.key.clone() } else { self.shown() }
    }

    /// Whether it is a pod of the workload that `key` names.
    pub fn belongs_to(&self, key: &Key) -> bool {
        self.key.namespace == key.namespace
            && (self.owner_ref.as_ref().is_some_and(|owner_ref| owner_ref.name == key.name)
                || self.deployment() == Some(&key.name))
    }

    /// The Deployment behind its ReplicaSet, told from the names alone: a Deployment names each of
    /// its ReplicaSets after itself and the label `pod-template-hash`. So does an Argo Rollout.
    pub fn deployment(&self) -> Option<&str> {
        let owner_ref = self.owner_ref.as_ref()?;
        let labels = ["pod-template-hash", "rollouts-pod-template-hash"];
        let hash = labels.into_iter().find_map(|label| self.labels.get(label))?;
        let name = owner_ref.name.strip_suffix(hash.as_str())?.strip_suffix('-')?;
        matches!(owner_ref.kind, None | Some(WorkloadKind::ReplicaSet)).then_some(name)
    }

    pub fn port_named(&self, name: &str, protocol: Protocol) -> Option<u16> {
        let port = self.ports.iter().find(|port| port.name == name && port.protocol == protocol)?;
        Some(port.number)
    }
}

/// A pod's UID, which tells it from an earlier pod of its name. Pinned maps hold [`Uid::short`], so
/// every release must compute the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
#[display("{:032x}", u128::from_be_bytes(*_0))]
pub struct Uid([u8; 16]);

impl Uid {
    /// 32 hexadecimal digits, however the API, the kubelet or systemd groups them.
    pub fn parse(text: &str) -> Option<Self> {
        let digits = text.replace(['-', '_'], "");
        u128::from_str_radix(&digits, 16).ok().filter(|_| digits.len() == 32).map(Self::from_bits)
    }

    /// What is no uid, as in a manifest written by hand, is hashed (FNV-1a).
    pub fn of(text: &str) -> Self {
        let step = |hash: u128, byte| (hash ^ u128::from(byte)).wrapping_mul(1 << 88 | 0x13b);
        let hashed =
            || Self::from_bits(text.bytes().fold(0x6c62272e07bb014262b821756295c58d, step));
        Self::parse(text).unwrap_or_else(hashed)
    }

    fn from_bits(bits: u128) -> Self {
        Self(bits.to_be_bytes())
    }

    /// Never zero.
    pub fn short(self) -> u32 {
        let bits = u128::from_be_bytes(self.0);
        let folded = (bits >> 64) as u64 ^ bits as u64;
        ((folded >> 32) as u32 ^ folded as u32).max(1)
    }
}

/// A port that one of a pod's containers declares.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ContainerPort {
    pub name: Name,
    pub protocol: Protocol,
    pub number: u16,
    /// The agent does not read it. On a real node it is the CNI that serves it.
    pub host_port: Option<HostBinding>,
}

/// A `hostPort`: where on its node a pod's port can be called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostBinding {
    pub port: u16,
    /// `hostIP`. Without one, every address of the node.
    pub address: Option<IpAddr>,
}

impl HostBinding {
    /// Whether it takes what is sent to `target`, which is one of its node's addresses.
    pub fn takes(self, target: SocketAddr) -> bool {
        let holds = |ip: IpAddr| {
            ip == target.ip() || ip.is_unspecified() && ip.is_ipv4() == target.is_ipv4()
        };
        self.port == target.port() && self.address.is_none_or(holds)
    }
}

#[cfg(test)]
mod tests {
    /// An agent may hold 150,000, and the next size of allocation would cost it 2.4 MB.
    #[test]
    fn a_pod_stays_small() {
        assert!(size_of::<super::Pod>() <= 232, "{}", size_of::<super::Pod>());
    }
}
