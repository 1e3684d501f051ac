//! Read-only views of the state: `weir status`, the health checks and `/metrics`.

use super::health::Probe;
use super::messages::{HttpQuery, Now, Page};
use super::metrics::{Sample, count_response};
use super::state::State;
use crate::api::status::{RedirectPolicy, ServicePort, Status};
use crate::cni::install::Chain;

pub fn status(state: &State, with_services: bool) -> Status {
    let services = state.planner.services();
    let totals = services.totals();
    Status {
        node: state.config.node_name.to_string(),
        ready: state.health.ready,
        plugin_bypassed: is_plugin_bypassed(state),
        generation: state.generation,
        all_pods: state.all_pods,
        services: totals.services,
        frontends: totals.frontends,
        backends: totals.backends,
        datapath: state.report(),
        pressure: state.pressure(),
        problems: state.problems.list(),
        policy_kinds: (state.config.policy_kinds.words().map(String::from))
            .filter(|_| state.enforces_policy())
            .collect(),
        caveats: state.caveats.iter().flat_map(|it| it.caveats.clone()).collect(),
        redirects: RedirectPolicy::all(state.planner.redirects()),
        service_ports: with_services
            .then(|| services.ports().map(|(key, plan)| ServicePort::new(key, plan)).collect()),
    }
}

fn is_plugin_bypassed(state: &State) -> bool {
    match state.chain {
        Some(Chain::Bypassed) => true,
        // A Node is not ready until its runtime has a CNI config, so this one reads another folder.
        Some(Chain::NoConfig) => state.own_node().is_some_and(|node| node.is_ready),
        Some(Chain::Chained) | None => false,
    }
}

pub fn page(state: &State, query: &HttpQuery, now: Now) -> Page {
    let State { health, metrics, planner, .. } = state;
    match query {
        HttpQuery::Healthz => {
            let is_eligible = state.own_node().is_some_and(|node| !node.is_being_deleted);
            let probe = health.healthz(is_eligible, now.wall);
            count_response(&metrics.healthz, probe.is_ok);
            json(probe)
        }
        HttpQuery::Livez => {
            let probe = health.livez(now.wall);
            count_response(&metrics.livez, probe.is_ok);
            json(probe)
        }
        HttpQuery::Service(key) => {
            let check = planner.services().health_checks().get(key);
            let endpoints = check.map_or(0, |check| check.local_endpoints);
            Page { weight: Some(endpoints), ..json(health.of_service(key, endpoints, now.wall)) }
        }
        &HttpQuery::Metrics(format) => {
            let sample = Sample {
                health,
                totals: &planner.services().totals(),
                datapath: &state.report(),
                pressure: &state.pressure(),
                redirects: planner.redirects(),
                problems: state.problems.count(),
                policies_with_caveats: state.caveats.len(),
                oversized_policies: planner.oversized_policies().len(),
            };
            let body = metrics.page(format, &sample);
            Page { is_ok: true, content_type: format.content_type(), body, weight: None }
        }
    }
}

fn json(Probe { is_ok, body }: Probe) -> Page {
    Page { is_ok, content_type: "application/json", body: body.to_string(), weight: None }
}
