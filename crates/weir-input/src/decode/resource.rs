//! How a kind is read from a live cluster.

use weir_model::Kind;

/// A kind's resource on the API server.
pub struct Resource {
    pub kind: Kind,
    pub plural: &'static str,
    /// Whether to go on without it where the server lacks or forbids it. The agent never goes on
    /// without policies that it may not see.
    pub optional: bool,
    pub watch: Watch,
}

/// The part of a kind's objects that the agent watches.
pub enum Watch {
    /// None, and neither does a command read the kind from a live cluster.
    Off,
    All,
    /// All, if it enforces policy.
    ForPolicy,
    /// As `ForPolicy`, but nothing is asked for until discovery shows the kind. A cluster without
    /// it then needs no request and no permission.
    Discovered,
    /// All, while some policy needs them.
    OnDemand,
    /// Its own node's, and at times the others'.
    Pods,
    /// All, or only the agent's own Node.
    Nodes,
    /// Those that a label selector matches.
    Labelled(&'static str),
}
