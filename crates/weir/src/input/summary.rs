//! What was read, what was left out, and whether that could change the answer.

use std::collections::HashSet;
use std::process::ExitCode;

use weir_analysis::reach::Filter;
use weir_input::repository::Reading;
use weir_input::{Omission, Scope};
use weir_model::trace::{Flow, Origin, Trace};
use weir_model::{Cluster, Host, Name, Pod, Query, Source, Verdict};

use super::setup::Setup;

/// The account of its input that every answer carries.
#[derive(Clone, Default)]
pub struct Summary {
    pub objects: usize,
    pub files: usize,
    pub kustomizations: Vec<String>,
    pub charts: Vec<String>,
    pub is_live: bool,
    pub left_out: Vec<LeftOut>,
}

/// An omission, as it bears on one answer.
#[derive(Clone)]
pub struct LeftOut {
    pub omission: Omission,
    /// Whether it could change the answer.
    pub matters: bool,
    pub accepted: bool,
}

impl LeftOut {
    pub fn casts_doubt(&self) -> bool {
        self.matters && !self.accepted
    }
}

impl Summary {
    pub fn of(reading: &Reading, is_live: bool, setup: &Setup) -> Self {
        let left_out = reading.manifests.left_out.iter().map(|omission| LeftOut {
            omission: omission.clone(),
            matters: omission.scope != Scope::Nowhere,
            accepted: setup.accepts(omission),
        });
        Self {
            objects: reading.manifests.count,
            files: reading.files,
            kustomizations: reading.kustomizations.clone(),
            charts: reading.charts.clone(),
            is_live,
            left_out: left_out.collect(),
        }
    }

    /// Adds another reading of the same input, or the other side of a diff. What they share is told
    /// once, so the counts are those of the larger.
    pub fn join(&mut self, other: Self) {
        (self.objects, self.files) = (self.objects.max(other.objects), self.files.max(other.files));
        self.is_live |= other.is_live;
        for (ours, theirs) in
            [(&mut self.kustomizations, other.kustomizations), (&mut self.charts, other.charts)]
        {
            let new = Vec::from_iter(theirs.into_iter().filter(|it| !ours.contains(it)));
            ours.extend(new);
        }
        let id = |it: &LeftOut| (it.omission.cause, it.omission.subject.clone(), it.casts_doubt());
        let told: HashSet<_> = self.left_out.iter().map(id).collect();
        self.left_out.extend(other.left_out.into_iter().filter(|it| !told.contains(&id(it))));
    }

    /// Only those for which `matters` holds could change the answer.
    pub fn narrow(&mut self, mut matters: impl FnMut(&Omission) -> bool) {
        self.left_out.iter_mut().for_each(|it| it.matters = it.matters && matters(&it.omission));
    }

    /// Whether nothing that could change the answer is left out, unless the user accepts that.
    pub fn is_complete(&self) -> bool {
        !self.left_out.iter().any(LeftOut::casts_doubt)
    }

    pub fn exit(&self, is_good: bool) -> ExitCode {
        if is_good && self.is_complete() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}

/// Whether what is left out could give a flow another verdict.
pub fn could_change(omission: &Omission, cluster: &Cluster, flows: &[Flow], trace: &Trace) -> bool {
    if omission.only_denies && !matches!(trace.verdict, Verdict::Allow | Verdict::Partial) {
        return false;
    }
    let holds = |pod: &Pod| omission.scope.holds(&pod.key.namespace, Some(&pod.labels));
    let mut sources = flows.iter().filter_map(|flow| match &flow.origin {
        Origin::Pod(key) => cluster.pod(key),
        Origin::Node | Origin::Outside => None,
    });
    let mut backends = trace.backends.iter().filter_map(|it| cluster.pod_at(it.address.ip()));
    // What is no policy may hold the backends of a Service on the way.
    let mut passed = trace
        .steps
        .iter()
        .filter_map(|it| it.object.as_deref()?.strip_prefix("Service/")?.split_once('/'));
    omission.scope == Scope::Everywhere
        || sources.any(holds)
        || backends.any(holds)
        || omission.cause != weir_input::Cause::Policy
            && passed.any(|it| omission.scope.holds(it.0, None))
}

/// Whether what is left out could concern the chosen workloads, or the other end of a query.
pub fn touches<'a, Q: Iterator<Item = &'a Query>>(
    cluster: &Cluster,
    chosen: &Filter,
    queries: Q,
) -> impl Fn(&Omission) -> bool + use<Q> {
    let at = |address| cluster.pod_at(address).map(|pod| pod.key.namespace.clone());
    let mut namespaces = HashSet::<Name>::from_iter(chosen.namespaces.iter().cloned());
    namespaces.extend(chosen.workloads.iter().map(|key| key.namespace.clone()));
    for Query { from, to, .. } in queries {
        namespaces.extend(match from {
            Source::Pod(key) => Some(key.namespace.clone()),
            Source::Address(address) => at(*address),
            Source::Node(_) => None,
        });
        namespaces.extend(match &to.host {
            Host::Pod(key) | Host::Service(key) => Some(key.namespace.clone()),
            Host::Address(address) => at(*address),
            _ => None,
        });
    }
    move |omission| namespaces.iter().any(|name| omission.scope.holds(name, None))
}
