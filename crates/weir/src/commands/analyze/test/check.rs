//! One flow of a `FlowTest`, compared with what the model says.

use std::collections::BTreeSet;
use std::fmt::Display;

use anyhow::{Result, bail};
use itertools::Itertools;
use serde::Serialize;
use weir_input::{Errors, Problem};
use weir_model::trace::{Answer, Backend, Flow, Trace, ask};
use weir_model::{Cluster, Expectation, FlowTest, Pod, Settings};

use crate::output::{clean, trace};

/// One flow of a `FlowTest`, and what became of it.
pub struct Check<'a> {
    pub test: &'a FlowTest,
    pub expectation: &'a Expectation,
    /// One, unless the target is a headless Service.
    pub flows: Vec<Flow>,
    pub trace: Trace,
    /// Empty if the flow holds.
    pub failures: Vec<Failure>,
}

/// One way in which a flow is not as expected.
#[derive(Serialize)]
pub struct Failure {
    pub expected: String,
    pub got: String,
}

pub(super) fn check_all<'a>(
    cluster: &Cluster,
    settings: &Settings,
    tests: &'a [FlowTest],
) -> Result<Vec<Check<'a>>> {
    let (mut checks, mut unresolved) = (Vec::new(), Vec::new());
    for test in tests {
        let settings = &test.settings(settings);
        for expectation in &test.flows {
            match ask(cluster, settings, &expectation.query) {
                Ok(Answer { trace, flows }) => {
                    let failures = compare(cluster, expectation, &trace);
                    checks.push(Check { test, expectation, flows, trace, failures });
                }
                Err(error) => {
                    unresolved.push(Problem::new(clean(error)).at(expectation.location.clone()))
                }
            }
        }
    }
    if !unresolved.is_empty() {
        bail!(Errors(unresolved));
    }
    if checks.is_empty() {
        bail!("the input holds no FlowTest with a flow, so there is nothing to check");
    }
    Ok(checks)
}

pub(super) fn compare(cluster: &Cluster, want: &Expectation, got: &Trace) -> Vec<Failure> {
    if got.verdict != want.verdict || want.reason.is_some_and(|reason| got.reason != Some(reason)) {
        let expected = trace::outcome(want.verdict, want.reason);
        return vec![Failure { expected, got: trace::outcome(got.verdict, got.reason) }];
    }
    let pods = want.pods.as_ref().and_then(|pods| {
        // A StatefulSet's pods may be listed one by one, or all together by its name.
        let name = |backend: &Backend| {
            let own = cluster.pod_at(backend.address.ip()).map(Pod::own_name);
            let shown = backend.pod.clone()?;
            Some(
                own.filter(|_| !pods.contains(&shown) && cluster.pod(&shown).is_none())
                    .unwrap_or(shown),
            )
        };
        differ("pods", pods, got.backends.iter().filter_map(name))
    });
    let addresses = want.addresses.as_ref().and_then(|addresses| {
        let known = got.backends.iter().map(|backend| trace::known_address(cluster, backend));
        let known = known.map(|address| address.map_or("unknown".into(), |a| a.to_string()));
        differ("addresses", addresses, known)
    });
    pods.into_iter().chain(addresses).collect()
}

/// Compares two sets. Order and repeats do not count.
fn differ(
    what: &str,
    want: impl IntoIterator<Item: Display>,
    got: impl IntoIterator<Item: Display>,
) -> Option<Failure> {
    let want: BTreeSet<String> = want.into_iter().map(|item| item.to_string()).collect();
    let got: BTreeSet<String> = got.into_iter().map(|item| item.to_string()).collect();
    let list = |set: BTreeSet<String>| format!("{what} [{}]", set.iter().join(", "));
    (want != got).then(|| Failure { expected: list(want), got: list(got) })
}

pub(super) fn failed<'a>(checks: &'a [Check<'a>]) -> impl Iterator<Item = &'a Check<'a>> {
    checks.iter().filter(|check| !check.failures.is_empty())
}
