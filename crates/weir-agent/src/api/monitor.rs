//! The stream of verdicts. [`FlowEvent`] and [`Skipped`] are the JSON of `weir monitor`.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

pub const VERDICTS: [&str; 5] = ["allow", "drop", "reject", "would-drop", "would-allow"];

/// The filter of one monitor. A flow must match one entry of each list that is not empty.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Filter {
    /// `NAME` or `NAMESPACE/NAME`, of a pod or its workload.
    pub pods: Vec<String>,
    pub namespaces: Vec<String>,
    pub verdicts: Vec<String>,
}

/// One line of the stream that the agent sends to a monitor.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Line {
    /// The first line, with the node's name. No later verdict is missed without being counted.
    Watching(String),
    FlowEvent(Box<FlowEvent>),
    Skipped(Skipped),
    /// The only line, if the datapath reports no verdicts. It says why.
    Refused(String),
}

/// A flow event: the verdict on the first packet of a flow, with its pods and policies named.
#[derive(Debug, Serialize, Deserialize)]
pub struct FlowEvent {
    /// When the agent read it, in RFC 3339.
    pub time: String,
    pub node: String,
    /// One of [`VERDICTS`].
    pub verdict: String,
    pub reason: Option<String>,
    pub protocol: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub icmp: Option<Icmp>,
    pub from: End,
    /// The destination after DNAT.
    pub to: End,
    pub service: Option<String>,
    /// The original destination, if DNAT has changed it.
    #[serde(rename = "dialled")]
    pub orig_dst: Option<SocketAddr>,
    /// Those that made the verdict, as `KIND/NAME` or `KIND/NAMESPACE/NAME`.
    pub policies: Vec<String>,
    pub message: Option<String>,
}

/// The type and code of an ICMP or ICMPv6 message.
#[derive(Debug, Serialize, Deserialize)]
pub struct Icmp {
    #[serde(rename = "type")]
    pub icmp_type: u8,
    pub code: u8,
}

/// One end of a flow: its source or its destination.
#[derive(Debug, Serialize, Deserialize)]
pub struct End {
    pub ip: IpAddr,
    pub port: Option<u16>,
    pub pod: Option<String>,
    /// The node whose own address it is.
    pub node: Option<String>,
}

/// The counts of flow events that were lost since the last such line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skipped {
    /// They came faster than the agent read them, and may not have matched the filter.
    pub kernel: u64,
    /// They matched, and came faster than this monitor read them.
    pub agent: u64,
}
