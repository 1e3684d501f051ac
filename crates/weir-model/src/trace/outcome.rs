//! What a trace finds.

use std::net::SocketAddr;

use crate::{Key, Location, Reason, Verdict};

/// The result of following one flow through the cluster: its verdict, its backends and the steps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    pub verdict: Verdict,
    pub reason: Option<Reason>,
    /// Every backend that the flow may reach. A flow that is not translated has one, its target,
    /// and one that a Service refuses has none.
    pub backends: Vec<Backend>,
    pub steps: Vec<Step>,
}

/// One address that a flow may be delivered to, and its verdict there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    /// The pod behind the address, as [`Pod::shown`](crate::Pod::shown) names it.
    pub pod: Option<Key>,
    /// It may be [made up](crate::Cluster::is_made_up).
    pub address: SocketAddr,
    /// Whether the backend sees an address of the translating node in place of the client's.
    pub snat: bool,
    pub verdict: Verdict,
    pub reason: Option<Reason>,
}

/// One line of the explanation of a trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// One word for what the step is about. Steps that follow each other may share it.
    pub topic: &'static str,
    /// Whether it is an item of a list that the step before opened.
    pub item: bool,
    /// It holds names from the input as they were written, and never a made-up address.
    pub text: String,
    /// The object that decided it, as `Kind/namespace/name`.
    pub object: Option<String>,
    pub location: Location,
}

impl Step {
    /// The topic of a step that says the answer rests on what [`complete`](crate::complete) chose.
    pub const MADE_UP: &str = "made up";
    /// The topic of a step that names a part of a policy that Weir does not enforce.
    pub const NOT_ENFORCED: &str = "ignored";
}
