//! What the agent asks of a datapath.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use weir_model::Verdict;

use crate::policy::{PolicyChanges, RuleRef};
use crate::{ClusterIp, Device, IfIndex, NodePlan, OrigDst, PortKey, PortPlan, RedirectPlan};

/// The changes that turn one plan into the next. `None` and `false` remove an entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub ports: Vec<(PortKey, Option<Arc<PortPlan>>)>,
    pub cluster_ips: BTreeMap<ClusterIp, bool>,
    pub node: Option<NodePlan>,
    /// All of them, if any has changed.
    pub redirects: Option<Vec<RedirectPlan>>,
    /// [`Planner::redirects`](crate::Planner::redirects) has changed, if only in why one is rejected.
    pub redirect_statuses: bool,
    pub policy: PolicyChanges,
    /// [`Planner::devices`](crate::Planner::devices) has changed, and must be served.
    pub devices: bool,
    /// A `healthCheckNodePort` came, went or moved. That is the agent's work, not a datapath's.
    pub health_ports: bool,
    /// [`Planner::veth_records`](crate::Planner::veth_records) may have changed.
    pub veth_records: bool,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A datapath: the component that carries packets as the plan says. A write that fails is not lost:
/// it shows in [`errors`](Self::errors), and is retried.
pub trait Datapath {
    /// These never change while the datapath is open.
    fn capabilities(&self) -> Capabilities;

    /// Each packet sees the state before or the state after. The first call holds the whole plan,
    /// and replaces whatever an earlier process left; until then the datapath changes nothing.
    fn apply(&mut self, changes: Changes);

    /// Whether it has left part of a large change of policy for the next `apply`, which should follow
    /// at once. Until it has caught up, only Services should change, and no device be served.
    fn is_behind(&self) -> bool {
        false
    }

    /// Serves exactly these devices from now on. The first call must follow the first `apply`.
    /// An error means that a first installation failed and was undone.
    fn serve(&mut self, devices: &[Device])
    -> Result<(), Box<dyn std::error::Error + Send + Sync>>;

    /// Lets these `healthCheckNodePort`s through the node's firewall, by the next `serve` or `maintain`.
    fn admit_health_checks(&mut self, _ports: Vec<u16>) {}

    /// Called about once a second, to expire flows and to try again what has failed.
    fn maintain(&mut self);

    /// The errors that keep it from matching the plan now.
    fn errors(&self) -> Vec<DatapathError>;

    /// The features that the cluster asks for and this datapath lacks. They do not make the agent
    /// unhealthy, since every node lacks them alike.
    fn refusals(&self) -> Vec<String> {
        Vec::new()
    }

    /// Why it cannot serve this one pod's veth, if so. That is among its refusals, and harms no other pod.
    fn why_unserved(&self, _veth: IfIndex) -> Option<String> {
        None
    }

    fn report(&self) -> Report;

    /// The addresses that an earlier process knew each pod's veth by.
    fn veth_addresses(&self) -> BTreeMap<IfIndex, Vec<IpAddr>>;

    /// Its source of flow events, or a message for the user that says why it has none.
    fn events(&mut self) -> Result<&mut dyn FlowEvents, &'static str>;

    /// Its own conntrack table. `None` if it leaves connection tracking to another component.
    fn connections(&self) -> Option<&dyn Connections>;
}

/// The capabilities of a datapath, which change how the agent plans for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// It serves the ports of an Open vSwitch bridge, which other datapaths must leave alone.
    pub serves_ovs_ports: bool,
    /// It takes policy as a list of rules, and not as tables by identity.
    pub policy_by_rule: bool,
}

/// A datapath's conntrack table.
pub trait Connections {
    /// The clients that have used up their share of a [`Resource`].
    fn pressure(&self) -> Vec<Pressure>;
}

/// A datapath's stream of verdicts on new flows.
pub trait FlowEvents {
    /// Starts or stops collecting verdicts.
    fn set_enabled(&mut self, on: bool);

    /// Takes up to `most` collected verdicts. Those that overflow the buffer are lost, and counted.
    fn take(&mut self, most: usize) -> Vec<RawFlowEvent>;

    /// [`Counters::verdicts_skipped`], without the cost of a whole report.
    fn verdicts_skipped(&self) -> u64;
}

/// A flow event as the datapath reports it: the verdict on the first packet of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawFlowEvent {
    /// As in an IP header. The ports mean something only for TCP, UDP and SCTP.
    pub protocol: u8,
    /// The type and code, if it is ICMP or ICMPv6.
    pub icmp: [u8; 2],
    /// The node itself has opened it.
    pub from_node: bool,
    pub client: SocketAddr,
    pub orig_dst: OrigDst,
    /// The destination after DNAT.
    pub server: SocketAddr,
    pub client_veth: Option<IfIndex>,
    pub server_veth: Option<IfIndex>,
    pub enforced: Outcome,
    /// The outcome if audited policies were enforced too.
    pub audited: Outcome,
    /// The rule behind a policy's denial, enforced or else audited. If there is none, that of the server's ingress.
    pub rule: Option<RuleRef>,
}

/// The outcome for a flow: allowed, or dropped or rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Allowed,
    /// With the reason, as the counters name it.
    Refused(Verdict, &'static str),
}

/// An error that keeps the datapath from matching its plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DatapathError {
    pub message: String,
    /// A table is full, and all that fits in it is served.
    pub out_of_room: bool,
    /// A new pod's packets may pass with no policy enforced.
    pub may_leave_open: bool,
}

/// A datapath's report of its maps, devices and counters. It is part of the JSON of `weir status`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub maps: Vec<TableReport>,
    pub devices: Vec<DeviceReport>,
    pub counters: Counters,
    #[serde(default)]
    pub memory: Memory,
}

/// The most memory that the kernel can charge to the agent's cgroup.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Memory {
    /// With today's objects, whatever the traffic.
    pub with_full_flow_table_bytes: u64,
    pub with_full_maps_bytes: u64,
}

/// A client that has used up its share of a [`Resource`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pressure {
    pub resource: Resource,
    pub client: IpAddr,
    #[serde(skip)]
    pub veth: Option<IfIndex>,
    /// The agent fills it in.
    pub pod: Option<String>,
    /// All of the client's.
    pub flows: u64,
}

/// A limited resource that a node's clients share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Resource {
    Connections,
    SnatPorts,
}

impl Resource {
    /// As in JSON and metrics.
    pub fn word(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::SnatPorts => "snat-ports",
        }
    }
}

/// The size and the use of one map or table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableReport {
    pub name: String,
    pub entries: u64,
    pub limit: u64,
    /// Entries that the plan has and the table could not take.
    pub missing: u64,
}

/// A network device that the datapath serves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceReport {
    pub name: String,
    pub role: String,
    pub addresses: Vec<IpAddr>,
    pub short_cut: bool,
    /// Each [`Blocker`](crate::Blocker), in words.
    #[serde(default)]
    pub short_cut_blocked_by: Vec<String>,
}

/// The datapath's counters. They are totals since it was installed, and outlive the agent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Counters {
    /// Packets, by reason.
    pub dropped: BTreeMap<String, u64>,
    pub rejected: BTreeMap<String, u64>,
    /// Flows, by `would-drop` and `would-allow`.
    pub audited: BTreeMap<String, u64>,
    /// Verdicts that came faster than `weir monitor` took them.
    pub verdicts_skipped: u64,
    pub flows_opened: u64,
    pub flows_short_cut: u64,
    /// Live flows that were evicted to free a conntrack entry or a SNAT port.
    pub flows_evicted: u64,
    /// Packets that needed no translation and passed though the flow table was full.
    pub packets_untracked: u64,
    pub port_collisions: u64,
    /// UDP flows that were moved or ended, by family.
    pub stale_udp_flows: BTreeMap<String, u64>,
    pub sockets_translated: u64,
}
