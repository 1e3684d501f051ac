//! The `--packets` half of `weir test`: every flow again, with real packets in a lab.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use anyhow::Result;
use itertools::Itertools;
use weir_lab::{Lab, Outcome, Stragglers};
use weir_model::{Cluster, Verdict};

use super::check::{Check, Failure};

/// Adds a failure to each check that the packets do not bear out.
pub fn check(lab: &Lab, checks: &mut [&mut Check]) -> Result<()> {
    let cluster = lab.cluster();
    let (partial, whole): (Vec<_>, Vec<_>) =
        checks.iter_mut().partition(|check| check.expectation.verdict == Verdict::Partial);
    for (checks, stragglers) in [(whole, Stragglers::Repeated), (partial, Stragglers::GivenUp)] {
        let flows: Vec<_> = checks.iter().flat_map(|check| check.flows.clone()).collect();
        let mut outcomes = lab.probe_with(&flows, stragglers)?.into_iter();
        for check in checks {
            // A headless Service without pods leaves no address to send to.
            let own = outcomes.by_ref().take(check.flows.len());
            let Some(outcome) = own.reduce(Outcome::and) else { continue };
            let failure = compare(&cluster, check, &outcome);
            check.failures.extend(failure);
        }
    }
    Ok(())
}

/// The model's backends stand for the flow's `pods` and `addresses`, which were compared with them. So
/// a flow that lists neither still fails if it leaks out of the cluster and is answered there.
fn compare(cluster: &Cluster, check: &Check, outcome: &Outcome) -> Option<Failure> {
    let (want, got) = (check.expectation.verdict, outcome.verdict());
    // One client sees one backend of a Service with affinity, and so only that backend's verdict.
    let one_side = outcome.sticky && want == Verdict::Partial;
    if want != got && !one_side {
        return Some(Failure {
            expected: want.to_string(),
            got: format!("{got} with real packets"),
        });
    }
    if check.trace.verdict != want {
        return None;
    }

    let backends = &check.trace.backends;
    let describe = |address: SocketAddr| {
        let backend = backends.iter().find(|backend| backend.address == address);
        let pod = backend.and_then(|backend| backend.pod.clone());
        match pod.or_else(|| cluster.pod_at(address.ip()).map(|pod| pod.shown())) {
            Some(pod) => format!("{pod} at {address}"),
            None => address.to_string(),
        }
    };
    let allowed = backends.iter().filter(|backend| backend.verdict == Verdict::Allow);
    let want: BTreeSet<_> = allowed.map(|backend| describe(backend.address)).collect();
    let got = outcome.reports.iter().map(|report| {
        let ip = report.local.ip();
        let leaked = report.host == "outside"
            && (cluster.pod_at(ip).is_some() || cluster.node_at(ip).is_some());
        if leaked { format!("the outside at {}", report.local) } else { describe(report.local) }
    });
    let foreign = check.flows.iter().filter(|_| outcome.foreign > 0);
    let got: BTreeSet<_> = got.chain(foreign.map(|flow| describe(flow.target))).collect();

    let holds = if outcome.sticky { got.is_subset(&want) } else { got == want };
    let list = |set: BTreeSet<String>| format!("[{}]", set.iter().join(", "));
    (!holds).then(|| Failure {
        expected: format!("backends {}", list(want)),
        got: format!("{} with real packets", list(got)),
    })
}
