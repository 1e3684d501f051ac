//! The one form that every kind of network policy is decoded into.

use std::cmp::Ordering;

use derive_more::Display;

use crate::{
    DefaultAction, Direction, Key, Kind, L4, Located, Location, Name, Order, Peer, PerDirection,
    PodSelector, PolicyKind, Reference, RuleList, Tier, TierId,
};

/// A network policy: ordered rules, in one tier, for the pods that it selects.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// It names the policy in output, and has no bearing on what the policy means.
    pub kind: PolicyKind,
    pub key: Key,
    /// Tells the policies of one [`WrittenPolicy`](crate::WrittenPolicy) apart.
    pub part: u32,
    pub location: Location,
    pub tier: TierId,
    pub order: Order,
    /// The pods that it selects.
    pub subject: PodSelector,
    /// Its own annotation `weir.dev/audit`. Ask
    /// [`Cluster::is_audited`](crate::Cluster::is_audited), which knows the namespace's too.
    pub audit: bool,
    pub rules: PerDirection<RuleList>,
    /// Rules that decide nothing, as far as Weir can match them. Each has a `caveat` that says
    /// why. They serve only to explain.
    pub left_out: PerDirection<RuleList>,
    /// Whether its tier's default action applies to the flows that no rule of the tier matches.
    pub isolates: PerDirection<bool>,
    /// Where `policyTypes` is, if it is written and not empty.
    pub policy_types: Option<Location>,
    /// The list of rules that counts for nothing because `policyTypes` omits its direction.
    pub ignored_rules: Option<Located<Direction>>,
    /// The checks that the annotation `weir.dev/ignore` names.
    pub silenced: Box<[Name]>,
}

impl Policy {
    pub fn id(&self) -> PolicyId {
        PolicyId { key: self.key.clone(), kind: self.kind, part: self.part }
    }

    /// The same policy, isolating its pods in `direction` except for `rules`.
    pub fn isolating(mut self, direction: Direction, rules: Vec<Rule>) -> Self {
        (self.isolates[direction], self.rules[direction]) = (true, rules.into());
        self
    }

    pub fn applies(&self, direction: Direction) -> bool {
        self.isolates[direction] || !self.rules[direction].is_empty()
    }

    /// Whether it belongs to a namespace's tenant, rather than to the cluster's administrator.
    pub fn is_namespaced(&self) -> bool {
        !self.key.namespace.is_empty()
    }

    /// Whether, as a policy of `tier`, it has its pods' unmatched flows denied.
    pub fn denies_by_default(&self, tier: &Tier, direction: Direction) -> bool {
        match tier.default {
            DefaultAction::Deny => self.isolates[direction],
            DefaultAction::Pass => false,
        }
    }

    /// Whether it denies by default and its rules only allow. Among such policies, order decides
    /// nothing.
    pub fn is_allow_list(&self, tier: &Tier, direction: Direction) -> bool {
        self.denies_by_default(tier, direction)
            && self.rules[direction].iter().all(|rule| rule.action == Action::Allow)
    }

    /// Whether a node must know the pods of other nodes to enforce it: to select peers, or to look
    /// up the ports that they name.
    pub fn needs_all_pods(&self) -> bool {
        self.rules.iter().any(|(direction, rules)| rules.iter().any(|it| it.needs_pods(direction)))
    }

    /// Sorts the policies of one tier into the order of evaluation. No two are equal in it.
    pub fn rank(&self) -> Rank<'_> {
        Rank { order: self.order, key: &self.key, kind: self.kind, part: self.part }
    }
}

/// The place of a policy in its tier: by order, and then by the text `NAME/NAMESPACE/KIND`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank<'a> {
    order: Order,
    key: &'a Key,
    kind: PolicyKind,
    part: u32,
}

impl Rank<'_> {
    fn text(&self) -> impl Iterator<Item = u8> {
        let Key { namespace, name } = self.key;
        let rest = self.kind.name_in_ties().map(|kind| ["/", namespace, "/", kind]);
        name.bytes().chain(rest.into_iter().flatten().flat_map(str::bytes))
    }
}

impl Ord for Rank<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.order.cmp(&other.order)).then_with(|| self.text().cmp(other.text())).then_with(|| {
            (self.key, self.kind, self.part).cmp(&(other.key, other.kind, other.part))
        })
    }
}

impl PartialOrd for Rank<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The kind and key that name one policy, such as `NetworkPolicy shop/db`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
#[display("{} {key}", Kind::from(*kind).name())]
pub struct PolicyId {
    pub key: Key,
    pub kind: PolicyKind,
    /// It is not shown: a rule's [title](Rule::title) says where in the object the rule is.
    pub part: u32,
}

impl PolicyId {
    /// The [`Policy::rank`] of the policy with this id and `order`.
    pub fn rank(&self, order: Order) -> Rank<'_> {
        Rank { order, key: &self.key, kind: self.kind, part: self.part }
    }
}

/// A rule of a policy. It matches a flow if one of its peers, one of its ports and one entry of its
/// `subject` do. The default allows everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rule {
    /// Empty if it has none.
    pub name: Name,
    pub location: Location,
    pub action: Action,
    /// `None` is anyone, and an empty list nobody.
    pub peers: Option<Vec<Located<Peer>>>,
    /// `None` is every protocol, those without ports too, and an empty list is none.
    pub ports: Option<Vec<Located<L4>>>,
    /// What the selected pod itself must match, at its address in the flow's family. `None` is no
    /// condition.
    pub subject: Option<Vec<Located<Peer>>>,
    /// It denies ingress even from the pod's own node, which no other rule and no default sees.
    pub binds_own_node: bool,
    /// Made by [`Self::fail_closed`]: the action, peers and ports are not the written ones.
    pub failed_closed: bool,
    /// Why it is not as it was written, if that is for a [`Caveat`](crate::Caveat).
    pub caveat: Option<Name>,
    /// Its list in the manifest and its index there, if its place in the policy does not tell.
    pub written_at: Option<(Name, usize)>,
    /// In a policy of a cluster, `peers` and `subject` already hold what these stand for.
    pub references: Vec<Reference>,
}

impl Rule {
    /// `ingress rule 2`, counted from 1 as in the manifest. `index` is its place in the policy.
    pub fn title(&self, direction: Direction, index: usize) -> String {
        match &self.written_at {
            Some((list, index)) => format!("{list} rule {}", index + 1),
            None => format!("{direction} rule {}", index + 1),
        }
    }

    /// Whether it has no condition at all.
    pub fn is_for_everything(&self) -> bool {
        self.peers.is_none() && self.ports.is_none() && self.subject.is_none()
    }

    /// Whether pods can match on the side of `reference`, even if that has no members.
    pub fn may_mean_pods(&self, reference: &Reference) -> bool {
        let side = if reference.of_subject { &self.subject } else { &self.peers };
        let mut leaves = side.iter().flatten().flat_map(|it| it.value.leaves());
        reference.negated || leaves.any(|it| it.as_pods().is_some())
    }

    /// Whether its match depends on which pod a peer is.
    pub fn needs_pods(&self, direction: Direction) -> bool {
        let mut ports = self.ports.iter().flatten().filter(|_| direction == Direction::Egress);
        self.peers.iter().flatten().any(|peer| peer.value.needs_pods())
            || ports.any(|port| port.value.has_names())
    }

    /// What stands for a rule that weir cannot follow: one that allows matches nothing, and any
    /// other denies everything.
    pub fn fail_closed(self) -> Self {
        let (action, peers) = match self.action {
            Action::Allow => (Action::Allow, Some(Vec::new())),
            Action::Deny | Action::Pass => (Action::Deny, None),
        };
        let references = Vec::new();
        Self { action, peers, ports: None, subject: None, references, failed_closed: true, ..self }
    }
}

/// The action that a rule takes on the flows that it matches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Action {
    #[default]
    Allow,
    Deny,
    /// Leaves the tier.
    Pass,
}
