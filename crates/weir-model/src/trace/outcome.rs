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
    /// Whether the flow leaves its client untranslated, so that egress policy sees its target and
    /// not its backends. So it is with a hostPort, and with a node port of another node.
    pub translated_late: bool,
}

impl Trace {
    pub(super) fn of(backends: Vec<Backend>, steps: Vec<Step>) -> Self {
        // Where the backends' reasons differ, egress is reported, which a packet meets first.
        let reason = backends.iter().filter_map(|backend| backend.reason).min();
        let any_allowed = backends.iter().any(|backend| backend.verdict == Verdict::Allow);
        let verdict = match (reason, any_allowed) {
            (None, _) => Verdict::Allow,
            (Some(_), true) => Verdict::Partial,
            (Some(_), false) => Verdict::Drop,
        };
        Self { verdict, reason, backends, steps, translated_late: false }
    }

    pub(super) fn refused(verdict: Verdict, reason: Reason, steps: Vec<Step>) -> Self {
        Self { verdict, reason: Some(reason), backends: Vec::new(), steps, translated_late: false }
    }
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
