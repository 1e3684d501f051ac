//! What the stages found, in the order in which a packet meets it.

use ipnet::IpNet;

use super::nearest::Nearest;
use super::outcome::Backend;
use crate::policy::{Decision, Question, RuleOf};
use crate::redirect::{Redirect, Status};
use crate::services::{Candidate, Frontend, LeftOut};
use crate::{Ingress, Located, Node, Pod, RedirectPolicy, Service, ServiceCidr};

/// Who is calling, as one node sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Client {
    /// A pod of this node.
    Pod,
    /// A pod's address, on a packet that came in from the network.
    RoutedPod,
    ThisNode,
    /// Other nodes too.
    Outside,
}

pub(super) enum Fact<'a> {
    Start,
    Redirected {
        policy: &'a RedirectPolicy,
        status: Status,
        redirect: Redirect,
        has_hairpin: bool,
    },
    RedirectSkipped(&'a RedirectPolicy, &'a Pod),
    /// The policy names the target, but does not hold it on the client's node.
    NotRedirected(&'a RedirectPolicy, Status),
    /// The policy names the target, but the client is outside.
    RedirectIsLocal(&'a RedirectPolicy),
    /// Untranslated, the flow goes on to the node that holds its target.
    Forwarded(&'a Node),
    Matched(Frontend<'a>),
    Clash {
        winner: Frontend<'a>,
        losers: Vec<Frontend<'a>>,
    },
    NoSuchPort(&'a Service),
    Unallocated(&'a ServiceCidr, IpNet),
    Ranges(&'a Service, Admission<'a>),
    /// The frontend's policy is `Local`. A short circuit gives this client the cluster set anyway.
    LocalPolicy {
        frontend: Frontend<'a>,
        node: &'a str,
        client: Client,
        short_circuit: bool,
    },
    Backends(Frontend<'a>, Vec<Member<'a>>),
    NoEndpoints(Frontend<'a>),
    NoLocalEndpoints(Frontend<'a>, &'a str),
    Unused(Vec<(Member<'a>, LeftOut)>),
    /// The choice turned on where pods run, and the input did not say where these do.
    PlacementMadeUp,
    Affinity(&'a Service, &'a Located<u32>),
    /// Backends by whether and why they see another source than the client's.
    Snat {
        frontend: Frontend<'a>,
        node: &'a str,
        groups: Vec<(Snat, Vec<Backend>)>,
    },
    NearMisses(Vec<(&'a Service, NearMiss<'a>)>),
    /// The target is a hostPort, which leads to this port of this pod.
    HostPort(&'a Pod, u16),
    Untranslated(Option<&'a Pod>),
    /// The target is the calling pod's own address.
    StaysInPod,
    /// Of one direction, for each backend that it concerns.
    PolicyVerdicts(Vec<PolicyVerdict<'a>>),
}

/// What one direction makes of one backend.
pub(super) struct PolicyVerdict<'a> {
    pub question: Question<'a>,
    pub seen: Seen<'a>,
    /// `None` where the pod's own node calls, and no rule denies that.
    pub enforced: Option<Finding<'a>>,
    /// With the audited policies too, if that changes the verdict.
    pub audit: Option<Finding<'a>>,
    /// The peer's address is made up, and with another this rule would change the verdict.
    pub guessed: Option<RuleOf<'a>>,
    /// The rules that match and that Weir does not enforce.
    pub left_out: Vec<RuleOf<'a>>,
}

impl PolicyVerdict<'_> {
    pub fn allows(&self) -> bool {
        self.enforced.as_ref().is_none_or(|found| found.decision.allows())
    }

    pub fn is_like(&self, other: &Self) -> bool {
        (self.seen, &self.enforced, &self.audit) == (other.seen, &other.enforced, &other.audit)
            && self.left_out == other.left_out
    }
}

#[derive(PartialEq)]
pub(super) struct Finding<'a> {
    pub decision: Decision<'a>,
    pub nearest: Option<Nearest<'a>>,
}

/// How the peer looks to the subject's policies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Seen<'a> {
    AsItIs,
    OwnNode,
    /// Behind the address of this node, which translated the flow and sent it on.
    Masked(&'a str),
}

#[derive(Clone)]
pub(super) struct Member<'a> {
    pub candidate: Candidate<'a>,
    pub pod: Option<&'a Pod>,
}

/// What a Service's source ranges make of the client.
pub(super) enum Admission<'a> {
    /// The frontend is not a load-balancer IP.
    NotLoadBalancer,
    /// The family has no range.
    OpenFamily,
    Within(&'a Located<IpNet>),
    /// The source is a load-balancer IP, and this range holds the node.
    OwnAddress(&'a Located<IpNet>, &'a str),
    Refused(Vec<&'a Located<IpNet>>, &'a str),
}

/// The row of the SNAT table that applies to one backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Snat {
    PodToClusterIp,
    OtherToClusterIp,
    MasqueradeAll,
    ExternalCluster,
    ExternalLocal,
    NodeShortCircuit,
    /// The backend would reply to the pod directly, from an address that the pod never called.
    RoutedPodShortCircuit,
    Hairpin,
    BackendOnNode,
}

impl Snat {
    pub fn applies(self) -> bool {
        !matches!(self, Self::PodToClusterIp | Self::ExternalLocal | Self::BackendOnNode)
    }
}

/// Why a Service that names the target does not take the flow.
pub(super) enum NearMiss<'a> {
    Ignored(&'static str),
    FamilyNotServed,
    Proxied(&'a Ingress),
    OtherPorts,
    /// It has the node port, but not on this address of the node or not for this client.
    NotNodePortAddress,
}
