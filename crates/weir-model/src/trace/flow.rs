//! The flow that is traced.

use std::net::SocketAddr;

use crate::{Key, Name, Portless, Protocol, Traffic};

/// A [`Query`](crate::Query) with every name looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flow {
    pub origin: Origin,
    /// The hostNetwork pod that calls as its node. Only a redirect tells the two apart.
    pub host_pod: Option<Key>,
    /// The node that sees it first: the client's own, or the one that outside traffic enters by.
    pub node: Name,
    pub source: std::net::IpAddr,
    pub target: SocketAddr,
    pub protocol: Protocol,
    /// If it is there, the target's port is 0 and `protocol` means nothing.
    pub portless: Option<Portless>,
}

impl Flow {
    /// What policy sees of it once it is addressed to `backend`.
    pub fn traffic_to(&self, backend: SocketAddr) -> Traffic {
        self.portless.map_or(Traffic::Port(self.protocol, backend.port()), Traffic::Portless)
    }
}

/// The network namespace in which a flow's packets are made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// In the network of the pod with this key. Never a hostNetwork pod, which is its node.
    Pod(Key),
    Node,
    Outside,
}

/// An error for a query that names something missing or unusable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct QueryError(pub(super) String);
