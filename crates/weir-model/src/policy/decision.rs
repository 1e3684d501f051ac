//! What the policies say of one new connection, in one direction.
//!
//! The exemptions are the caller's, since they turn on the way that a packet took: a pod to its own
//! address, and a node to its own pod, which only [`decide_for_own_node`] can deny.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;

use crate::{
    Action, Cluster, Direction, Family, Located, Namespace, Peer, Pod, Policy, Rule, Tier, Traffic,
};

/// A new connection as one pod's policies see it, in one direction.
#[derive(Clone, Copy, Debug)]
pub struct Question<'a> {
    /// The source on egress, and the target on ingress.
    pub subject: &'a Pod,
    pub direction: Direction,
    /// The other end, as the subject's node sees it.
    pub peer: IpAddr,
    /// The pod that owns `peer`, as [`Cluster::pod_at`] finds it.
    pub peer_pod: Option<&'a Pod>,
    /// With the target's port after translation.
    pub traffic: Traffic,
}

impl<'a> Question<'a> {
    /// The pod on which a port's name is looked up.
    pub fn target(&self) -> Option<&'a Pod> {
        match self.direction {
            Direction::Ingress => Some(self.subject),
            Direction::Egress => self.peer_pod.filter(|pod| pod.is_selectable()),
        }
    }
}

/// The choice of whether audited policies count, as [`Cluster::is_audited`] defines them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audited {
    /// As the datapath enforces.
    LeftOut,
    Included,
}

/// The policy decision on a [`Question`], and how it was reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision<'a> {
    /// The `Pass` rules on the way, one for each tier at most.
    pub passes: Vec<RuleOf<'a>>,
    pub decided_by: DecidedBy<'a>,
}

/// The rule or default that made a decision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DecidedBy<'a> {
    /// Nothing isolates the subject and no rule decides, so it is allowed.
    Open,
    /// This rule allows or denies it.
    Rule(RuleOf<'a>),
    /// These policies isolate the subject, and no rule of their tier matches.
    Isolated(Vec<&'a Policy>),
}

impl Decision<'_> {
    pub fn allows(&self) -> bool {
        match &self.decided_by {
            DecidedBy::Open => true,
            DecidedBy::Rule(found) => found.rule.action == Action::Allow,
            DecidedBy::Isolated(_) => false,
        }
    }
}

/// A rule, with its policy and its position there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleOf<'a> {
    pub policy: &'a Policy,
    pub direction: Direction,
    /// Counted from 0.
    pub index: usize,
    pub rule: &'a Rule,
}

impl<'a> RuleOf<'a> {
    pub fn all(policy: &'a Policy, direction: Direction) -> impl Iterator<Item = Self> {
        let rules = policy.rules[direction].iter().enumerate();
        rules.map(move |(index, rule)| Self { policy, direction, index, rule })
    }
}

impl fmt::Display for RuleOf<'_> {
    /// `egress rule 2 (no-ssh) of ClusterNetworkPolicy guard`, counted from 1.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.rule.title(self.direction, self.index))?;
        if !self.rule.name.is_empty() {
            write!(f, " ({})", self.rule.name)?;
        }
        write!(f, " of {}", self.policy.id())
    }
}

/// It reads the cluster-wide policies and those of the subject's namespace, and no other pod.
pub fn decide<'a>(cluster: &'a Cluster, question: &Question<'a>, audited: Audited) -> Decision<'a> {
    Matcher::new(cluster, *question).decide(audited)
}

/// As [`decide`], for ingress from the subject's own node: it is allowed unless a rule that
/// [binds that node](Rule::binds_own_node) matches.
pub fn decide_for_own_node<'a>(
    cluster: &'a Cluster,
    question: &Question<'a>,
    audited: Audited,
) -> Decision<'a> {
    Matcher { is_own_node: true, ..Matcher::new(cluster, *question) }.decide(audited)
}

/// Whether `pod`, at its address in `family`, meets the rule's [condition on it](Rule::subject).
pub fn subject_matches(cluster: &Cluster, rule: &Rule, pod: &Pod, family: Family) -> bool {
    // Of the question, only the subject and the family are read.
    let (peer, traffic) = (family.address(0), Traffic::Port(Default::default(), 0));
    let question =
        Question { subject: pod, direction: Direction::Ingress, peer, peer_pod: None, traffic };
    let (selectable, tiers) = (None, Vec::new());
    Matcher { cluster, question, selectable, address: peer, is_own_node: false, tiers }
        .matches_subject(rule)
}

/// Holds one question against rules.
pub(crate) struct Matcher<'a> {
    pub cluster: &'a Cluster,
    pub question: Question<'a>,
    /// The peer and its namespace, if a selector can match it.
    pub selectable: Option<(&'a Pod, Cow<'a, Namespace>)>,
    /// The address that blocks see. It is the peer's, except to ask what another would change.
    pub address: IpAddr,
    /// The subject's own node is calling it.
    pub is_own_node: bool,
    /// Those that apply to the subject in this direction, in order, audited ones too.
    pub tiers: Vec<(&'a Tier, Vec<&'a Policy>)>,
}

impl<'a> Matcher<'a> {
    pub fn new(cluster: &'a Cluster, question: Question<'a>) -> Self {
        let pod = question.peer_pod.filter(|pod| pod.is_selectable());
        let selectable = pod.map(|pod| (pod, cluster.namespace(&pod.key.namespace)));
        let policies = cluster.policies_of(question.subject).into_iter();
        let tiers = cluster.by_tier(policies.filter(|policy| policy.applies(question.direction)));
        Self { cluster, question, selectable, address: question.peer, is_own_node: false, tiers }
    }

    pub fn decide(&self, audited: Audited) -> Decision<'a> {
        let (direction, mut passes) = (self.question.direction, Vec::new());
        for (tier, policies) in &self.tiers {
            let policies = (policies.iter().copied())
                .filter(|policy| audited == Audited::Included || !self.cluster.is_audited(policy));
            let mut rules = policies.clone().flat_map(|policy| RuleOf::all(policy, direction));
            if let Some(found) = rules.find(|found| self.matches(found.rule)) {
                match found.rule.action {
                    Action::Pass => passes.push(found),
                    Action::Allow | Action::Deny => {
                        return Decision { passes, decided_by: DecidedBy::Rule(found) };
                    }
                }
                continue;
            }
            let isolating =
                Vec::from_iter(policies.filter(|it| it.denies_by_default(tier, direction)));
            if !isolating.is_empty() && !self.is_own_node {
                return Decision { passes, decided_by: DecidedBy::Isolated(isolating) };
            }
        }
        Decision { passes, decided_by: DecidedBy::Open }
    }

    pub fn matches(&self, rule: &Rule) -> bool {
        (rule.binds_own_node || !self.is_own_node)
            && self.matches_ports(rule)
            && self.matches_peers(rule)
            && self.matches_subject(rule)
    }

    pub fn matches_peers(&self, rule: &Rule) -> bool {
        let pod = self.selectable.as_ref().map(|(pod, namespace)| (*pod, &**namespace));
        let end = End { pod, address: Some(self.question.peer), in_blocks: Some(self.address) };
        self.any_holds(rule.peers.as_deref(), end)
    }

    pub fn matches_subject(&self, rule: &Rule) -> bool {
        let Some(wanted) = &rule.subject else { return true };
        let pod = self.question.subject;
        let namespace = self.cluster.namespace(&pod.key.namespace);
        let address = Family::of(self.question.peer).first(pod.ips.iter().copied());
        self.any_holds(
            Some(wanted),
            End { pod: Some((pod, &namespace)), address, in_blocks: address },
        )
    }

    pub fn matches_ports(&self, rule: &Rule) -> bool {
        let declared = self.question.target().map_or(&[][..], |pod| &pod.ports);
        let holds = |ports: &Vec<Located<crate::L4>>| {
            ports.iter().any(|it| it.value.holds(self.question.traffic, declared))
        };
        rule.ports.as_ref().is_none_or(holds)
    }

    fn any_holds(&self, peers: Option<&[Located<Peer>]>, end: End) -> bool {
        peers.is_none_or(|peers| peers.iter().any(|it| self.holds(&it.value, end)))
    }

    fn holds(&self, peer: &Peer, end: End) -> bool {
        let cluster = self.cluster;
        let nodes =
            || cluster.nodes().filter(|it| it.status_addresses().any(|ip| Some(ip) == end.address));
        let is_own_node = || {
            let own = self.question.subject.node.as_deref().and_then(|name| cluster.node(name));
            self.is_own_node || own.zip(end.address).is_some_and(|(node, ip)| node.holds(ip))
        };
        match peer {
            Peer::Pods(pods) => end
                .pod
                .is_some_and(|(pod, namespace)| pods.matches(&cluster.labelled(pod, namespace))),
            Peer::Cidr { .. } | Peer::Addresses(_) => {
                end.in_blocks.is_some_and(|ip| peer.cidr_holds(ip))
            }
            Peer::Nodes(wanted) => nodes().any(|node| wanted.matches(&node.labels)),
            Peer::OwnNode => is_own_node(),
            Peer::Outside => end.pod.is_none() && !is_own_node() && nodes().next().is_none(),
            Peer::All(all) => all.iter().all(|it| self.holds(it, end)),
            Peer::Not(inner) => !self.holds(inner, end),
        }
    }
}

/// One end of a flow, as peers see it.
#[derive(Clone, Copy)]
struct End<'a> {
    pod: Option<(&'a Pod, &'a Namespace)>,
    address: Option<IpAddr>,
    in_blocks: Option<IpAddr>,
}
