//! The pods and addresses that a rule can name.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::{Addresses, Labelled, Name, Namespace, Requirement, Selector, Term};

/// A set of pods, never with a hostNetwork one in it. The default is all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodSelector {
    pub namespaces: Namespaces,
    /// Its terms may ask about the pod's namespace and service account too.
    pub pods: Selector,
}

impl PodSelector {
    /// The pods that `selector` matches, in `home` if there is one. What it demands of every
    /// namespace moves to `namespaces`, by which evaluators index.
    pub fn new(home: Option<&Name>, selector: Selector) -> Self {
        if let Some(home) = home {
            return Self { namespaces: Namespaces::Named(home.clone()), pods: selector };
        }
        let (mut namespaces, mut pods) = (Vec::new(), Vec::new());
        pods.push(selector.requirements().iter().cloned().collect());
        for term in selector.terms() {
            match term {
                Term::Namespace(labels) => namespaces.push(labels.clone()),
                Term::Any(_) | Term::Account(_) => pods.push(term.clone().into()),
            }
        }
        let namespaces = Namespaces::Matching(Selector::all_of(namespaces));
        Self { namespaces, pods: Selector::all_of(pods) }
    }

    pub fn matches(&self, pod: &Labelled) -> bool {
        pod.namespace.is_some_and(|it| self.namespaces.matches(it)) && self.pods.selects(pod)
    }
}

/// The namespaces that a pod selector looks in.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Namespaces {
    /// A namespaced policy's own.
    Named(Name),
    Matching(Selector),
}

impl Default for Namespaces {
    fn default() -> Self {
        Self::Matching(Selector::default())
    }
}

impl Namespaces {
    /// One that need not exist.
    pub fn called(name: &Name) -> Self {
        Self::Matching(Requirement::equals(Namespace::NAME_LABEL, name.clone()).into())
    }

    pub fn matches(&self, namespace: &Namespace) -> bool {
        match self {
            Self::Named(name) => *name == namespace.name,
            Self::Matching(selector) => selector.matches(&namespace.labels),
        }
    }
}

/// A set of addresses or pods that a rule matches at one end of a flow.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Peer {
    Pods(PodSelector),
    /// An `ipBlock`, or one entry of `networks`, with host bits cleared. It holds the addresses of
    /// pods and nodes like any others.
    Cidr {
        cidr: IpNet,
        except: Vec<IpNet>,
    },
    /// As [`Self::Cidr`], for a whole list.
    Addresses(Arc<Addresses>),
    /// The [`Node::status_addresses`](crate::Node::status_addresses) of the nodes that match.
    Nodes(Selector),
    /// Every address of the subject's node, those that its status omits too.
    OwnNode,
    /// Whatever none of `Pods`, `Nodes` and `OwnNode` can match.
    Outside,
    /// What all of these match. Make it with [`Self::all_of`].
    All(Box<[Peer]>),
    Not(Box<Peer>),
}

impl From<Addresses> for Peer {
    fn from(addresses: Addresses) -> Self {
        Self::Addresses(Arc::new(addresses))
    }
}

impl std::ops::Not for Peer {
    type Output = Self;

    fn not(self) -> Self {
        Self::Not(Box::new(self))
    }
}

impl Peer {
    /// With no nested `All`, and never an `All` of fewer than two.
    pub fn all_of(peers: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Vec::new();
        for peer in peers {
            if let Self::All(inner) = peer { all.extend(inner) } else { all.push(peer) }
        }
        match all.len() {
            0 | 1 => all.pop().unwrap_or_else(|| Addresses::all().into()),
            _ => Self::All(all.into()),
        }
    }

    /// The peers that it is made of with `All` and `Not`, or else itself.
    pub fn leaves(&self) -> Vec<&Self> {
        match self {
            Self::All(all) => all.iter().flat_map(Self::leaves).collect(),
            Self::Not(inner) => inner.leaves(),
            Self::Pods(_)
            | Self::Cidr { .. }
            | Self::Addresses(_)
            | Self::Nodes(_)
            | Self::OwnNode
            | Self::Outside => vec![self],
        }
    }

    /// The leaves of `peers`, with a list of addresses that many of them share just once.
    pub fn distinct_leaves<'a>(
        peers: impl Iterator<Item = &'a Self>,
    ) -> impl Iterator<Item = &'a Self> {
        let mut seen = std::collections::HashSet::new();
        let is_new = move |leaf: &&Self| {
            if let Self::Addresses(it) = leaf { seen.insert(Arc::as_ptr(it)) } else { true }
        };
        peers.flat_map(Self::leaves).filter(is_new)
    }

    /// Whether its match depends on which pod has an address, or on whether any has.
    pub fn needs_pods(&self) -> bool {
        match self {
            Self::Pods(_) | Self::Outside => true,
            Self::Cidr { .. } | Self::Addresses(_) | Self::Nodes(_) | Self::OwnNode => false,
            Self::All(all) => all.iter().any(Self::needs_pods),
            Self::Not(inner) => inner.needs_pods(),
        }
    }

    pub fn as_pods(&self) -> Option<&PodSelector> {
        if let Self::Pods(selector) = self { Some(selector) } else { None }
    }

    /// Its CIDR and the exceptions to it.
    pub fn as_cidr(&self) -> Option<(IpNet, &[IpNet])> {
        if let Self::Cidr { cidr, except } = self { Some((*cidr, except)) } else { None }
    }

    /// Whether it is a CIDR or a list of them with `address` in it.
    pub fn cidr_holds(&self, address: IpAddr) -> bool {
        if let Self::Addresses(addresses) = self {
            return addresses.contains(address);
        }
        self.as_cidr().is_some_and(|(cidr, except)| {
            cidr.contains(&address) && !except.iter().any(|hole| hole.contains(&address))
        })
    }
}

impl std::fmt::Display for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let blocks = |cidrs: &[IpNet]| crate::some_of(cidrs, 8);
        match self {
            Self::Pods(PodSelector { namespaces, pods }) => {
                if pods.is_empty() { f.write_str("all") } else { pods.fmt(f) }?;
                match namespaces {
                    Namespaces::Named(name) => write!(f, " pods in {name}"),
                    Namespaces::Matching(labels) if labels.is_empty() => f.write_str(" pods"),
                    Namespaces::Matching(labels) => write!(f, " pods in namespaces with {labels}"),
                }
            }
            Self::Cidr { cidr, except } if except.is_empty() => cidr.fmt(f),
            Self::Cidr { cidr, except } => write!(f, "{cidr} except {}", blocks(except)),
            Self::Addresses(addresses) if addresses.is_empty() => f.write_str("no address"),
            Self::Addresses(addresses) => f.write_str(&blocks(&addresses.cidrs())),
            Self::Nodes(labels) if labels.is_empty() => f.write_str("all nodes"),
            Self::Nodes(labels) => write!(f, "{labels} nodes"),
            Self::OwnNode => f.write_str("the pod's own node"),
            Self::Outside => f.write_str("what is neither pod nor node"),
            Self::All(all) => all.iter().enumerate().try_for_each(|(at, peer)| match (at, peer) {
                (0, _) => peer.fmt(f),
                (_, Self::Not(inner)) => write!(f, ", but not {inner}"),
                _ => write!(f, ", limited to {peer}"),
            }),
            Self::Not(inner) => write!(f, "anyone but {inner}"),
        }
    }
}
