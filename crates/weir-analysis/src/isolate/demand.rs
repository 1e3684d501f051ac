//! What is asked of the policies, and every flow that it stands for.

use itertools::{Itertools, iproduct};
use weir_model::trace::{Flow, Origin, ask, resolve_all, trace};
use weir_model::{
    Cluster, Host, Key, Location, Pod, Query, Reason, Settings, Source, Target, Verdict,
};

/// A requirement on a flow.
#[derive(Clone, Debug)]
pub struct Demand {
    pub query: Query,
    pub need: Need,
    pub location: Location,
}

/// What must become of a [`Demand`]'s flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Allowed,
    /// It was seen to work, so it is enough that policy does not stop it.
    NotStopped,
    Stopped,
}

/// A reason why policies cannot be called proven, though nothing refutes them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Doubt {
    pub message: String,
    pub location: Location,
}

impl Demand {
    /// From each pod of a workload, to each pod of a workload, and from outside by each node.
    pub(super) fn flows(&self, cluster: &Cluster) -> Result<Vec<Flow>, String> {
        let Query { from, to, via } = &self.query;
        let mut flows = resolve_all(cluster, &self.query).map_err(|error| error.to_string())?;
        let mut sources = vec![from.clone()];
        if let (Source::Pod(key), None) = (from, via) {
            sources.extend(replicas(cluster, key).map(Source::Pod));
        }
        let mut hosts = vec![to.host.clone()];
        if let Host::Pod(key) = &to.host {
            hosts.extend(replicas(cluster, key).map(Host::Pod));
        }
        // The way in makes no difference to what is sent to a pod's or a node's own address.
        let picks_a_node = |flow: &Flow| {
            let ip = flow.target.ip();
            flow.origin == Origin::Outside
                && cluster.pod_at(ip).is_none()
                && cluster.node_at(ip).is_none()
        };
        let entries = match via.is_none() && flows.iter().any(picks_a_node) {
            true => Vec::from_iter(cluster.nodes().map(|node| Some(node.name.clone()))),
            false => vec![via.clone()],
        };
        for (from, host, via) in iproduct!(sources, hosts, entries) {
            let query = Query { from, to: Target { host, ..to.clone() }, via };
            // A pod that has no address yet sends nothing, and one is no replica of itself.
            let more = resolve_all(cluster, &query).into_iter().flatten();
            flows.extend(more.filter(|flow| flow.source != flow.target.ip()));
        }
        let ends = |flow: &Flow| (flow.node.clone(), flow.source, flow.target);
        Ok(flows.into_iter().unique_by(ends).collect())
    }

    /// Why `cluster` does not meet it.
    pub(super) fn check(&self, cluster: &Cluster, settings: &Settings) -> Result<(), String> {
        let Query { from, to, .. } = &self.query;
        let unmet = |verdict, reason: Option<Reason>, place: &str| {
            let must = if self.need == Need::Stopped { "must not" } else { "must" };
            let reason = reason.filter(|_| self.need != Need::Stopped);
            let reason = reason.map_or(String::new(), |reason| format!(" ({reason})"));
            Err(format!(
                "{from} -> {to} {must} work, but its verdict would be {verdict}{reason}{place}"
            ))
        };
        if self.need == Need::Allowed {
            let whole = ask(cluster, settings, &self.query).map_err(|it| it.to_string())?.trace;
            if whole.verdict != Verdict::Allow {
                return unmet(whole.verdict, whole.reason, "");
            }
        }
        for flow in self.flows(cluster)? {
            let trace = trace(cluster, settings, &flow);
            // A node that refuses the flow before it picks a backend would do so under any policy.
            let mut allowed =
                trace.backends.iter().map(|backend| backend.verdict == Verdict::Allow);
            if allowed.any(|allowed| allowed == (self.need == Need::Stopped)) {
                let is_known = cluster.node_count() > 1;
                let place =
                    if is_known { format!(" by way of {}", flow.node) } else { String::new() };
                return unmet(trace.verdict, trace.reason, &place);
            }
        }
        Ok(())
    }
}

/// The pods of the workload that `key` names, if it names one, less those that policy and Services
/// cannot tell from another.
fn replicas(cluster: &Cluster, key: &Key) -> impl Iterator<Item = Key> {
    let pods = cluster.pods_in(&key.namespace).filter(|pod| pod.belongs_to(key) && !pod.finished);
    let pods = pods.unique_by(|pod: &&Pod| (&pod.node, &pod.labels, &pod.ports));
    pods.map(|pod| pod.key.clone())
}
