//! How people name a flow, and the verdicts that it can get.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use derive_more::Display;
use ipnet::IpNet;
use serde::Serialize;
use strum::{IntoStaticStr, VariantArray};

use crate::{Key, Location, Name, Portless, Protocol, Settings};

/// A flow as it was asked for, before any name is looked up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    pub from: Source,
    pub to: Target,
    /// The node where outside traffic enters.
    pub via: Option<Name>,
}

/// The client of a query.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
pub enum Source {
    /// A pod or a workload.
    Pod(Key),
    #[display("node:{_0}")]
    Node(Name),
    Address(IpAddr),
}

/// The destination of a query, before any translation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub host: Host,
    /// `None` for a Service's only port, whose protocol then counts too.
    pub port: Option<u16>,
    pub protocol: Protocol,
    /// ICMP or another protocol without ports. `port` is then `None`, and `protocol` means nothing.
    pub portless: Option<Portless>,
}

/// The host part of a query's target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Host {
    /// A pod or a workload.
    Pod(Key),
    /// Its cluster IP, or if it is headless, its pods.
    Service(Key),
    Node(Name),
    Address(IpAddr),
}

/// An error in how a source or target is written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FlowSyntaxError {
    #[error("`{0}` is not a source; write NAMESPACE/NAME, node:NAME or an IP address")]
    Source(String),
    #[error(
        "`{0}` is not a target; write NAMESPACE/NAME:PORT, svc:NAMESPACE/NAME[:PORT], node:NAME:PORT, \
         IP:PORT or [IPv6]:PORT, then /tcp, /udp or /sctp if you like"
    )]
    Target(String),
    #[error(
        "`{0}` is not a port; write a number from 1 to 65535, then /tcp, /udp or /sctp if you like, \
         or an ICMP type as in 8/icmp or 128/icmpv6"
    )]
    Port(String),
}

fn name(text: &str) -> Option<Name> {
    (!text.is_empty() && !text.contains(['/', ':'])).then(|| text.into())
}

fn key(text: &str) -> Option<Key> {
    let (namespace, rest) = text.split_once('/')?;
    // A CIDR is not a pod, though it has the same shape.
    namespace.parse::<IpAddr>().is_err().then_some(Key::new(name(namespace)?, name(rest)?))
}

fn address(text: &str) -> Option<IpAddr> {
    text.parse::<IpAddr>().ok().map(|address| address.to_canonical())
}

fn unbracketed(text: &str) -> Option<&str> {
    text.strip_prefix('[')?.strip_suffix(']')
}

impl FromStr for Source {
    type Err = FlowSyntaxError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let source = match text.strip_prefix("node:") {
            Some(node) => name(node).map(Self::Node),
            None => address(unbracketed(text).unwrap_or(text))
                .map(Self::Address)
                .or_else(|| key(text).map(Self::Pod)),
        };
        source.ok_or_else(|| FlowSyntaxError::Source(text.into()))
    }
}

impl FromStr for Target {
    type Err = FlowSyntaxError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let malformed = || FlowSyntaxError::Target(text.into());
        if let Some(service) = text.strip_prefix("svc:").and_then(key) {
            return Ok(Self {
                host: Host::Service(service),
                port: None,
                protocol: Protocol::Tcp,
                portless: None,
            });
        }
        let (host, tail) = text.rsplit_once(':').ok_or_else(malformed)?;
        let host = if let Some(service) = host.strip_prefix("svc:") {
            key(service).map(Host::Service)
        } else if let Some(node) = host.strip_prefix("node:") {
            name(node).map(Host::Node)
        } else if let Some(inner) = unbracketed(host) {
            address(inner).map(Host::Address)
        } else {
            host.parse()
                .ok()
                .map(|ip| Host::Address(IpAddr::V4(ip)))
                .or_else(|| key(host).map(Host::Pod))
        };
        let host = host.ok_or_else(malformed)?;

        if let portless @ Some(_) = Portless::parse(tail) {
            return Ok(Self { host, port: None, protocol: Protocol::default(), portless });
        }
        let (port, protocol) = tail.split_once('/').unwrap_or((tail, "tcp"));
        match (port.parse(), Protocol::named(protocol)) {
            (Ok(port @ 1..), Some(protocol)) => {
                Ok(Self { host, port: Some(port), protocol, portless: None })
            }
            _ => Err(FlowSyntaxError::Port(tail.into())),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Pod(key) => write!(f, "{key}"),
            Host::Service(key) => write!(f, "svc:{key}"),
            Host::Node(name) => write!(f, "node:{name}"),
            Host::Address(IpAddr::V4(address)) => write!(f, "{address}"),
            Host::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))?;
        self.portless.iter().try_for_each(|portless| write!(f, ":{portless}"))?;
        match self.protocol {
            Protocol::Tcp => Ok(()),
            other @ (Protocol::Udp | Protocol::Sctp) => write!(f, "/{other}"),
        }
    }
}

/// The outcome of a new connection.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    strum::Display,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Verdict {
    Allow,
    /// Silence.
    Drop,
    /// A reset, an ICMP unreachable or a refused `connect`.
    Reject,
    /// It depends on the backend that is picked.
    Partial,
}

impl Verdict {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// As in JSON, in `FlowTest`s and on the terminal.
    pub fn word(self) -> &'static str {
        self.into()
    }
}

/// The reason why a flow is not allowed.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    strum::Display,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Reason {
    SourceRange,
    NoEndpoints,
    NoLocalEndpoints,
    NoSuchPort,
    /// The address is in a ServiceCIDR, but no Service has it.
    NoSuchService,
    EgressPolicy,
    IngressPolicy,
}

impl Reason {
    pub const ALL: &[Self] = Self::VARIANTS;

    /// As in JSON, in `FlowTest`s and on the terminal.
    pub fn word(self) -> &'static str {
        self.into()
    }

    pub fn from_word(word: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|known| known.word() == word)
    }
}

/// A named list of flows, with what is expected of each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlowTest {
    pub name: Name,
    pub location: Location,
    pub flows: Vec<Expectation>,
    /// `redirectToIPRange`, which adds to the flag's for this test alone.
    pub redirect_to_ip_ranges: Vec<IpNet>,
}

impl FlowTest {
    /// Every query of `tests`.
    pub fn queries(tests: &[Self]) -> impl Iterator<Item = &Query> {
        tests.iter().flat_map(|test| &test.flows).map(|flow| &flow.query)
    }

    /// What its flows are traced under, given the flags.
    pub fn settings(&self, flags: &Settings) -> Settings {
        let mut settings = flags.clone();
        settings.redirect_to_ip_ranges.extend(&self.redirect_to_ip_ranges);
        settings
    }
}

/// One flow of a [`FlowTest`], and its expected outcome.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expectation {
    pub location: Location,
    pub query: Query,
    pub verdict: Verdict,
    pub reason: Option<Reason>,
    /// Exactly the pods that it may be delivered to.
    pub pods: Option<Vec<Key>>,
    /// Exactly the addresses that it may be delivered to.
    pub addresses: Option<Vec<SocketAddr>>,
}
