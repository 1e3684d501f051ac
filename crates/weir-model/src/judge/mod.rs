//! Follows one flow through the objects as the API defines them, and names the line behind each step.

use std::net::SocketAddr;

use crate::{Cluster, Key, Name, Place, Protocol, Query, Reason, Settings, Verdict};

/// A [`Query`] with every name looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flow {
    pub origin: Origin,
    /// The node that sees it first: the client's own, or the one that outside traffic enters by.
    pub node: Name,
    pub source: std::net::IpAddr,
    pub target: SocketAddr,
    pub protocol: Protocol,
}

/// Where a flow's packets are made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// In the network of the pod with this key. Never a hostNetwork pod, which is its node.
    Pod(Key),
    Node,
    Outside,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Judgement {
    pub verdict: Verdict,
    pub reason: Option<Reason>,
    /// Every place where the flow may land. A flow that is not translated has one, its target.
    pub backends: Vec<Landing>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Landing {
    /// The pod behind the address, as [`Pod::shown`](crate::Pod::shown) names it.
    pub pod: Option<Key>,
    /// It may be [made up](Cluster::is_made_up).
    pub address: SocketAddr,
    /// Whether the backend sees an address of the translating node in place of the client's.
    pub snat: bool,
    pub verdict: Verdict,
    pub reason: Option<Reason>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub text: String,
    pub place: Place,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct QueryError(String);

pub fn resolve(_cluster: &Cluster, _query: &Query) -> Result<Flow, QueryError> {
    Err(QueryError(String::new()))
}

pub fn judge(_cluster: &Cluster, _settings: &Settings, _flow: &Flow) -> Judgement {
    Judgement { verdict: Verdict::Allow, reason: None, backends: Vec::new(), steps: Vec::new() }
}
