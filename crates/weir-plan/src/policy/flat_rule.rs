//! One rule as it applies to one pod, with all that can be settled before a peer is known.

use weir_model::policy::subject_matches;
use weir_model::{Action, Cluster, ContainerPort, Direction, Family, L4, Peer, Pod, Rule};

use super::own_node::OwnNode;
use super::peer_sets::{Lowering, Peers, may_hold_unknown_pods};
use super::tables::Span;

/// What compiling a pod's rules reads besides the pod.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub cluster: &'a Cluster,
    pub node: &'a OwnNode,
    /// Other nodes' pods are known too. Until then, a rule that would let such a pod gain by being
    /// unknown allows less, or denies everyone.
    pub all_pods: bool,
}

/// One rule of an endpoint policy, with its peers as ids.
#[derive(Debug, Hash)]
pub struct FlatRule {
    pub action: Action,
    pub audited: bool,
    /// Whether it applies to the pod in each family. `peers` holds no others.
    pub families: [bool; 2],
    pub peers: Peers,
    /// Names are left only on egress, where each peer has its own numbers.
    pub ports: Option<Vec<L4>>,
    /// It denies this node's own connections too.
    pub binds_node: bool,
    /// A pod that is missing from the tables could get more than it should.
    pub favours_unknown_pods: bool,
}

/// For each family, whether the pod itself is what `rule` asks for. `None` if that turns on an
/// address, and the pod's status has none yet.
pub fn subject_families(cluster: &Cluster, rule: &Rule, pod: &Pod) -> Option<[bool; 2]> {
    let mut leaves = rule.subject.iter().flatten().flat_map(|it| it.value.leaves());
    let is_in_doubt = pod.ips.is_empty() && leaves.any(|it| it.as_pods().is_none());
    (!is_in_doubt).then(|| Family::ALL.map(|family| subject_matches(cluster, rule, pod, family)))
}

impl FlatRule {
    pub fn of(
        context: Context,
        (rule, audited): (&Rule, bool),
        (pod, direction): (&Pod, Direction),
        lowering: &mut Lowering,
    ) -> Self {
        let allows = rule.action == Action::Allow;
        let (action, families) = match subject_families(context.cluster, rule, pod) {
            Some(families) => (rule.action, families),
            None if allows => (Action::Allow, [false; 2]),
            None => (Action::Deny, [true; 2]),
        };
        let applies = families != [false; 2];
        let written = || rule.peers.iter().flatten().map(|it| &it.value).filter(|_| applies);
        let is_safe = |peer: &&Peer| context.all_pods || !allows || !may_hold_unknown_pods(peer);
        let mut flat = Self {
            action,
            audited,
            families,
            peers: lowering.any_of(written().filter(is_safe)),
            ports: ports_of(rule, pod, direction),
            binds_node: applies && context.node.is_bound_by(rule),
            favours_unknown_pods: !allows || written().any(may_hold_unknown_pods),
        };
        flat.peers.anyone = applies && rule.peers.is_none();
        let has_holes = |port: &L4| matches!(port, L4::Except { .. });
        flat.favours_unknown_pods |= flat.ports.iter().flatten().any(has_holes);
        if !context.all_pods && allows {
            flat.ports.iter_mut().for_each(|ports| ports.retain(|it| !has_holes(it)));
        } else if !context.all_pods && applies && rule.needs_pods(direction) {
            (flat.action, flat.peers.anyone) = (Action::Deny, true);
            flat.ports.take_if(|ports| ports.iter().any(L4::has_names));
        }
        if families[0] != families[1] {
            flat.peers = flat.peers.only_in(Family::ALL[usize::from(families[1])]);
        }
        flat
    }
}

fn ports_of(rule: &Rule, pod: &Pod, direction: Direction) -> Option<Vec<L4>> {
    let mut ports = Vec::new();
    for port in rule.ports.as_ref()?.iter().map(|port| &port.value) {
        if direction == Direction::Ingress && port.has_names() {
            let ranges = port.ranges(&pod.ports).into_iter();
            ports.extend(ranges.map(|(protocol, first, last)| L4::Ports { protocol, first, last }));
        } else {
            ports.push(port.clone());
        }
    }
    Some(ports)
}

/// What `port` matches on a target that declares `declared`.
pub fn spans(port: &L4, declared: &[ContainerPort]) -> Vec<Span> {
    match port {
        L4::Portless { first, last } => vec![Span { first: first.bits(), last: last.bits() }],
        L4::Ports { .. } | L4::Named { .. } | L4::From { .. } | L4::Except { .. } => {
            port.ranges(declared).into_iter().map(Span::from).collect()
        }
    }
}
