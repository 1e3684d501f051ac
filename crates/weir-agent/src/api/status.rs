//! What a running agent says about itself. This is the JSON of `weir status`.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use weir_model::Kind;
use weir_model::redirect::Resolution;
pub use weir_plan::Report;
use weir_plan::{PortKey, PortPlan, Pressure};

/// The status of a running agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub node: String,
    /// The first full state is in the datapath.
    pub ready: bool,
    /// The runtime starts pods without calling the plugin that this agent should keep chained.
    #[serde(default)]
    pub plugin_bypassed: bool,
    /// Rises with each change of the objects that has been applied.
    pub generation: u64,
    /// Other nodes' pods are followed too, as some policy needs them.
    pub all_pods: bool,
    pub services: usize,
    pub frontends: usize,
    pub backends: usize,
    #[serde(flatten)]
    pub datapath: Report,
    pub problems: Vec<Problem>,
    /// The words of `--policy-kinds`, and none with `--policy off`.
    #[serde(default)]
    pub policy_kinds: Vec<String>,
    #[serde(default)]
    pub caveats: Vec<Caveat>,
    #[serde(default)]
    pub pressure: Vec<Pressure>,
    #[serde(default)]
    pub redirects: Vec<RedirectPolicy>,
    /// Present only if the request asked for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_ports: Option<Vec<ServicePort>>,
}

/// A problem that the agent has now. Its `subject` is the object or the component concerned.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub subject: String,
    pub message: String,
}

impl Problem {
    /// The subject of the problem that the node masquerades traffic between pods.
    pub const MASQUERADE: &str = "masquerading between pods";
    pub const CNI_CONFIG: &str = "the CNI's config";
    pub const OVERSIZED: &str = "oversized policies";
}

/// A part of a policy that is not enforced as it is written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caveat {
    pub kind: String,
    pub policy: String,
    /// `invalid`, `fails-closed`, `on-nodes`, `not-enforced`, `ineffective` or `missing-tier`.
    pub concern: String,
    pub message: String,
    pub help: String,
}

/// One port of a Service, as this node serves it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServicePort {
    pub service: String,
    pub protocol: String,
    /// `*:PORT` is a node port.
    pub frontends: Vec<String>,
    pub source_ranges: Vec<String>,
    pub backends: Vec<SocketAddr>,
    /// Those that a traffic policy of `Local` picks from.
    pub local_backends: Vec<SocketAddr>,
}

/// The status of one redirect policy on this node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RedirectPolicy {
    pub kind: String,
    pub policy: String,
    /// `active`, `inactive` or `rejected`.
    pub state: String,
    /// One word, if it is rejected.
    pub reason: Option<String>,
    pub messages: Vec<String>,
    pub frontends: Vec<RedirectedFrontend>,
}

/// A frontend that a redirect policy takes over, with the local backends that it now leads to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RedirectedFrontend {
    pub address: SocketAddr,
    pub protocol: String,
    pub backends: Vec<SocketAddr>,
}

impl RedirectPolicy {
    pub(crate) fn all(resolution: &Resolution) -> Vec<Self> {
        let mut frontends = BTreeMap::<_, Vec<_>>::new();
        for (&(address, protocol), redirect) in &resolution.redirects {
            let backends = redirect.backends.iter().map(|backend| backend.address).collect();
            let frontend = RedirectedFrontend { address, protocol: protocol.to_string(), backends };
            frontends.entry(&redirect.policy).or_default().push(frontend);
        }
        let all = resolution.statuses.iter().map(|(id, status)| Self {
            kind: Kind::from(id.kind).name().into(),
            policy: id.key.to_string(),
            state: status.word().into(),
            reason: status.rejection().map(|rejection| rejection.cause.word().into()),
            messages: status.notes().iter().map(|note| note.text.clone()).collect(),
            frontends: frontends.remove(id).unwrap_or_default(),
        });
        all.collect()
    }
}

impl ServicePort {
    pub(crate) fn new(key: &PortKey, plan: &PortPlan) -> Self {
        let frontends = plan.frontends.iter().map(|frontend| match frontend.at.address {
            None => format!("*:{}", frontend.at.port),
            Some(address) => SocketAddr::new(address, frontend.at.port).to_string(),
        });
        Self {
            service: key.service.to_string(),
            protocol: key.protocol.to_string(),
            frontends: frontends.collect(),
            source_ranges: plan.sources.iter().flatten().map(ToString::to_string).collect(),
            backends: plan.cluster.iter().map(|it| it.0).collect(),
            local_backends: plan.local.iter().map(|it| it.0).collect(),
        }
    }
}
