//! A policy object that is to be converted: what rules it out, and what it takes from other objects.

use itertools::Itertools;
use weir_model::{
    Action, Addresses, Cluster, Concern, Direction, Key, Namespaces, Peer, Pod, PodSelector,
    Policy, PolicyKind, Quirk, Reference, Referent, Rule, WrittenPolicy,
};

use super::crowd::Crowd;
use super::remark::{Remark, Result};
use super::selectors::{alternatives, flat};
use crate::space::for_new_endpoints;
use crate::words;

/// The policies of one object, with no reference left in them.
pub(super) struct Source {
    /// In the order of evaluation.
    pub parts: Vec<Policy>,
    pub doubts: Vec<Remark>,
}

impl Source {
    /// `with_names` are the objects that allow by DNS name. The error is every obstacle.
    pub fn of(
        cluster: &Cluster,
        written: &WrittenPolicy,
        with_names: &[&WrittenPolicy],
    ) -> std::result::Result<Self, Vec<Remark>> {
        let (mut doubts, mut obstacles) = (Vec::new(), Vec::new());
        for caveat in &written.caveats {
            let remark = Remark::new(&caveat.message, &caveat.help).at(&caveat.location);
            match caveat.concern {
                Concern::Ineffective => {}
                Concern::NotEnforced if written.only_logs(caveat) => doubts.push(Remark {
                    message: "Kubernetes' policies cannot log, so this rule is dropped".into(),
                    ..remark
                }),
                Concern::Invalid
                | Concern::FailsClosed
                | Concern::OnNodes
                | Concern::NotEnforced => obstacles.push(remark),
            }
        }
        obstacles.extend(feeds_names(written, with_names));
        doubts.extend(guards_nodes(cluster, written));
        let mut parts = Vec::new();
        for part in &written.parts {
            let resolved = match cluster.policy(&part.policy.id()) {
                Some(policy) if policy.audit => Err(Remark::new(
                    "it is staged or audited, and any other plugin would enforce its equivalent",
                    "enforce it or remove it first",
                )),
                Some(policy) => inlined(cluster, &part.policy, policy, &mut doubts),
                None => Err(another_cluster()),
            };
            match resolved {
                Ok(policy) => parts.push(policy),
                Err(remark) => obstacles.push(remark.at(&part.policy.location)),
            }
        }
        obstacles
            .dedup_by(|a, b| a.location == b.location && a.location.file().is_some() || a == b);
        parts.sort_by(|a, b| a.rank().cmp(&b.rank()));
        if obstacles.is_empty() { Ok(Self { parts, doubts }) } else { Err(obstacles) }
    }
}

fn another_cluster() -> Remark {
    Remark::new(
        "it is about the pods of another cluster",
        "if that is this cluster, give its name in --cilium-cluster-name",
    )
}

/// Calico's global policies select its HostEndpoints too. Those that it makes itself are in no
/// repository, and show only in the labels that a policy asks for.
fn guards_nodes(cluster: &Cluster, written: &WrittenPolicy) -> Option<Remark> {
    const NODE_LABELS: [&str; 4] =
        ["kubernetes-host", "host-endpoint", "kubernetes.io/hostname", "node-role.kubernetes.io/"];
    let part = written.parts.first().filter(|_| written.kind == PolicyKind::CalicoGlobal)?;
    let has_hosts = cluster.written_policies().any(|it| it.kind == PolicyKind::HostEndpoint);
    let may_be_host = |subject: &PodSelector| {
        let mut keys = subject.pods.requirements().iter().map(|it| &it.key);
        let needs_namespace = match &subject.namespaces {
            Namespaces::Named(_) => true,
            Namespaces::Matching(labels) => {
                labels.requirements().iter().any(|it| !it.operator.admits(None))
            }
        };
        !needs_namespace
            && (has_hosts || keys.any(|key| NODE_LABELS.iter().any(|it| key.starts_with(it))))
    };
    let remark = Remark::new(
        "it may select HostEndpoints too, and its replacement guards no node",
        "if it does, keep the original, or give the nodes a firewall of their own",
    );
    let subjects = alternatives(&flat(&part.policy.subject)).ok()?;
    subjects.iter().any(may_be_host).then(|| remark.at(&written.location))
}

/// Cilium learns the addresses of names only from a `dns` rule, which may be another object's.
fn feeds_names(written: &WrittenPolicy, with_names: &[&WrittenPolicy]) -> Option<Remark> {
    let place = written.places_of(Quirk::LearnsNames).next()?;
    let is_near = |other: &&&WrittenPolicy| {
        let [ours, theirs] = [written, other].map(|it| &it.key.namespace);
        ours == theirs || ours.is_empty() || theirs.is_empty()
    };
    let other = with_names.iter().find(is_near).filter(|_| !with_names.contains(&written))?;
    let message = format!("the `toFQDNs` of {} may learn its addresses from this rule", other.id());
    Some(Remark::new(message, "replace those names by CIDRs first").at(place))
}

/// `resolved` with plain peers alone. `written` is the same before it was resolved.
fn inlined(
    cluster: &Cluster,
    written: &Policy,
    resolved: &Policy,
    doubts: &mut Vec<Remark>,
) -> Result<Policy> {
    let mut policy = Policy { left_out: Default::default(), ..resolved.clone() };
    for direction in Direction::ALL {
        for rule in &written.rules[direction] {
            let is_for_anyone =
                |it: Crowd| it.parts(direction).is_ok_and(|it| it.blocks == Addresses::all());
            let needs_none = Crowd::of(rule.peers.as_deref()).is_ok_and(is_for_anyone);
            for reference in rule.references.iter().filter(|it| it.of_subject || !needs_none) {
                doubts.extend(
                    follow(cluster, rule, reference).map_err(|it| it.at(&reference.location))?,
                );
            }
        }
        // A Service's selector outlasts the addresses of its endpoints.
        let plain = |rule: &Rule| match for_new_endpoints(cluster, rule) {
            rules if rules.is_empty() => vec![Rule { references: Vec::new(), ..rule.clone() }],
            rules => rules,
        };
        policy.rules[direction] =
            resolved.rules[direction].iter().flat_map(plain).dedup().collect();
        if direction == Direction::Ingress {
            let rules = policy.rules.ingress.iter();
            doubts.extend(rules.filter_map(|rule| loses_hairpin(cluster, resolved, rule)));
        }
        for rule in policy.rules[direction].iter().filter(|it| it.binds_own_node) {
            if rule.action == Action::Deny && Crowd::of(rule.peers.as_deref())?.has_own_node() {
                return Err(Remark::new(
                    "this rule denies a pod's own node too, which Kubernetes' policies always let in",
                    "deny only pods, or leave the denial to the pod's isolation",
                )
                .at(&rule.location));
            }
        }
    }
    Ok(policy)
}

/// The doubt that comes of copying what `reference` stands for now.
fn follow(cluster: &Cluster, rule: &Rule, reference: &Reference) -> Result<Option<Remark>> {
    let members = cluster.members(reference);
    let is_given = |member: &Peer| {
        member.leaves().into_iter().all(|leaf| {
            let Peer::Addresses(set) = leaf else { return true };
            !set.is_empty() && !set.cidrs().iter().any(|it| cluster.is_made_up(it.addr()))
        })
    };
    let is_known = match &reference.to {
        Referent::PodsIfCluster(..) if members.is_empty() => return Err(another_cluster()),
        Referent::PodsIfCluster(..) => return Ok(None),
        // Each of Calico's selectors could match a set, and nearly all are meant for pods.
        Referent::Sets { .. } if members.is_empty() && rule.may_mean_pods(reference) => {
            return Ok(None);
        }
        Referent::Sets { .. } => !members.is_empty(),
        Referent::Backends(_) | Referent::Endpoints { .. } => {
            !members.is_empty() && members.iter().all(is_given)
                || !for_new_endpoints(cluster, rule).is_empty()
        }
    };
    let what = words::referent(&reference.to);
    if !is_known {
        let mut message = format!("the input does not tell who is meant by {what}");
        let api = Key::new("default", "kubernetes");
        if matches!(&reference.to, Referent::Endpoints { service, .. } if *service == api) {
            message += ", which are the API server and belong to Cilium's `cluster`";
        }
        return Err(Remark::new(message, "add it to the input, or convert from the live cluster"));
    }
    let message = format!("the rule gets a copy of {what}, which will not follow changes");
    Ok(Some(Remark::new(message, "update the copy with the original").at(&reference.location)))
}

/// A node needs no rule to reach its pods. But a pod that calls its own hostPort comes with the
/// node's address, and does need one.
fn loses_hairpin(cluster: &Cluster, policy: &Policy, rule: &Rule) -> Option<Remark> {
    let crowd = Crowd::of(rule.peers.as_deref()).ok().filter(|_| rule.action != Action::Deny)?;
    let parts = crowd.parts(Direction::Ingress).ok().filter(|it| it.nodes.is_empty())?;
    let blocks = Crowd::of(Some(&[Peer::from(parts.blocks).into()])).ok()?;
    crowd.minus(&blocks).ok()?.has_own_node().then_some(())?;
    let is_mapped = |pod: &&Pod| {
        pod.is_selectable()
            && pod.ports.iter().any(|it| it.host_port.is_some())
            && policy
                .subject
                .matches(&cluster.labelled(pod, &cluster.namespace(&pod.key.namespace)))
    };
    let message = format!(
        "the pod's own node is always let in, but without this rule {} cannot call its own hostPort",
        cluster.pods().find(is_mapped)?.key
    );
    Some(Remark::new(message, "if it does that, allow the node's addresses").at(&rule.location))
}
