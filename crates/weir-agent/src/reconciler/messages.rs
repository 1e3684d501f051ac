//! What goes into the reconciler, and what comes out of it.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use weir_input::Event;
use weir_input::cluster::{Notice, Written};
use weir_model::{Key, Kind};
use weir_plan::{IfIndex, VethRecord};

use super::metrics::Format;
use super::redirects::reporter::Request as RedirectWrite;
use crate::api::request::Request;
use crate::cni::install::{Chain, Runtime};
use crate::sources::node::{NodeState, Snapshot};

/// One moment, on the monotonic clock and on the wall clock.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    pub wall: SystemTime,
}

/// An input of the reconciler: something that has happened, which it must handle.
pub enum Input {
    /// Events that came together, from the API server or from files. They share one sync.
    Cluster(Vec<Event>),
    /// The node's links, routes or netfilter rules may have changed.
    Node(NodeState),
    /// A request on the control socket.
    Request(Request, Reply),
    /// A request on an HTTP port.
    Http(HttpQuery, oneshot::Sender<Page>),
    /// A second has passed.
    Tick,
    /// The delay of an [`Effect::SetTimer`] is over.
    Timer(Timer),
    /// SIGTERM or SIGINT.
    Shutdown,

    /// The result of [`Effect::ScanLinks`].
    Links(io::Result<Snapshot>),
    /// The result of [`Effect::StoreVethRecords`].
    VethRecordsStored(anyhow::Result<()>),
    /// The result of [`Effect::Listen`]: the addresses that could not be bound.
    Listening(Vec<BindError>),
    /// The result of [`Effect::InstallCniConfig`].
    CniConfigInstalled(Chain, anyhow::Result<()>),
    /// The result of [`Effect::RemoveTaint`].
    TaintRemoved(Written),
    /// The result of [`Effect::WriteRedirect`].
    RedirectWritten(Box<RedirectWrite>, Written),
    /// The result of [`Effect::PostNotice`].
    NoticePosted(Box<Notice>, Written),
}

/// An effect for the runtime to carry out. It does them in their order.
pub enum Effect {
    /// Send one line to a client of the control socket.
    Reply(Reply, Bytes),
    /// Send the response to an HTTP request.
    Respond(oneshot::Sender<Page>, Page),
    /// Replace this timer's deadline. The delay starts once the input has been handled.
    SetTimer(Timer, Duration),
    /// Read the node's links now, without waiting for netlink's notifications.
    ScanLinks,
    /// Start or stop watching other nodes' pods.
    WatchAllPods(bool),
    /// Save these for the next agent, by ifindex.
    StoreVethRecords(BTreeMap<IfIndex, VethRecord>),
    /// Serve HTTP on exactly these addresses.
    Listen(BTreeMap<SocketAddr, Site>),
    /// Make sure that this container runtime calls the CNI plugin.
    InstallCniConfig(Runtime),
    /// Take the start-up taint off this Node.
    RemoveTaint,
    /// Write a redirect policy's status, or post its Event.
    WriteRedirect(Box<RedirectWrite>),
    /// Post an Event about a policy, unless another node has.
    PostNotice(Box<Notice>),
    /// Post a Kubernetes Event of type Warning.
    Warn { kind: Kind, key: Key, reason: &'static str, message: String },
    /// End the process, and leave the datapath in place.
    Exit(anyhow::Result<()>),
}

/// A timer that the reconciler may set. Each has one deadline at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Go on with a change that is too large for one sync.
    Sync,
    /// Try a failed scan of the links again.
    Rescan,
    /// Read the datapath's flow events.
    FlowEvents,
    /// See whether a redirect policy's status is due to be written.
    Redirects,
    /// See whether an Event about a policy is due.
    Notices,
}

/// The queue of lines to one client of the control socket. The connection closes when the last
/// clone is dropped, and the queue closes when the client hangs up.
pub type Reply = mpsc::Sender<Bytes>;

/// How many lines may wait in a [`Reply`].
pub const REPLY_QUEUE: usize = 1024;

/// The site that one HTTP port serves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Site {
    Health,
    Metrics,
    /// A Service's `healthCheckNodePort`.
    Service(Key),
}

/// A port that could not be opened.
pub struct BindError {
    pub address: SocketAddr,
    pub site: Site,
    pub error: io::Error,
}

/// The page that an HTTP request asks for.
pub enum HttpQuery {
    Healthz,
    Livez,
    Metrics(Format),
    Service(Key),
}

/// The response to an [`HttpQuery`].
#[derive(Debug)]
pub struct Page {
    /// The status is 200 if so, and otherwise 503.
    pub is_ok: bool,
    pub content_type: &'static str,
    pub body: String,
    /// A Service's local endpoints, by which a load balancer may weigh this node.
    pub weight: Option<usize>,
}
