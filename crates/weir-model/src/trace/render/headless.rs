//! The words for a call to a headless Service.

use itertools::Itertools;

use super::renderer::{Cite, LISTED};
use crate::trace::flow::Flow;
use crate::trace::outcome::{Step, Trace};
use crate::{Cluster, Protocol, Selector, Service, some_of};

/// Names the pods, and then tells the story of the first with each outcome.
pub(in crate::trace) fn steps(
    cluster: &Cluster,
    service: &Service,
    (port, protocol): (u16, Protocol),
    flows: &[Flow],
    traces: &[Trace],
) -> Vec<Step> {
    let say = |text: String| {
        let Cite { object, location } = Cite::service(service, &service.location);
        Step { topic: "headless", item: false, text, object, location }
    };
    let key = &service.key;
    if flows.is_empty() {
        let why = match cluster.slices_of(key).next() {
            Some(_) => "none of its endpoints is ready".into(),
            None => format!("no ready pod matches {}", Selector::from(&service.selector)),
        };
        return vec![say(format!("Service {key} is headless, and {why}, so DNS has no answer."))];
    }
    let name = |flow: &Flow| {
        let ip = flow.target.ip();
        match (cluster.pod_at(ip), cluster.node_at(ip)) {
            (Some(pod), _) => pod.own_name().to_string(),
            (None, Some(node)) => format!("node {}", node.name),
            (None, None) => ip.to_string(),
        }
    };
    let all = some_of(flows.iter().map(name), LISTED);
    let mut steps =
        vec![say(format!("Service {key} is headless, so the client calls {all} itself."))];

    let dialled = service.ports.iter().find(|it| (it.port, it.protocol) == (port, protocol));
    let pods = flows.iter().filter_map(|flow| cluster.pod_at(flow.target.ip()));
    if let Some(target) = pods.filter_map(|pod| dialled?.target_on(pod)).find(|&it| it != port) {
        steps.push(say(format!("Nothing translates port {port} to its targetPort, {target}.")));
    }
    let outcomes = traces.iter().unique_by(|trace| (trace.verdict, trace.reason));
    steps.extend(outcomes.flat_map(|trace| trace.steps.iter().cloned()));
    steps
}
