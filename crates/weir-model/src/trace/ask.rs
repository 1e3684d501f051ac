//! Answers a query, which for a headless Service means a flow to each of its pods.

use super::flow::{Flow, QueryError};
use super::outcome::Trace;
use super::resolve::{headless_target, port, resolve_all};
use super::{render, trace};
use crate::{Cluster, Query, Reason, Settings, Verdict};

/// The answer to a query.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// Of all its flows together.
    pub trace: Trace,
    /// As [`resolve_all`] gives them.
    pub flows: Vec<Flow>,
}

pub fn ask(cluster: &Cluster, settings: &Settings, query: &Query) -> Result<Answer, QueryError> {
    let flows = resolve_all(cluster, query)?;
    let mut traces = Vec::from_iter(flows.iter().map(|flow| trace(cluster, settings, flow)));
    let Some(service) = headless_target(cluster, query) else {
        return Ok(Answer { trace: traces.swap_remove(0), flows });
    };
    let steps =
        render::headless::steps(cluster, service, port(cluster, &query.to)?, &flows, &traces);
    let trace = if flows.is_empty() {
        // Its name does not resolve, so the client fails at once.
        Trace::refused(Verdict::Reject, Reason::NoEndpoints, steps)
    } else {
        Trace::of(traces.into_iter().flat_map(|trace| trace.backends).collect(), steps)
    };
    Ok(Answer { trace, flows })
}
