//! Policy objects that are not simply one [`Policy`].

use std::sync::Arc;

use crate::{
    Action, Direction, Key, Located, Location, Name, Operator, PerDirection, Policy, PolicyId,
    PolicyKind, Reference,
};

/// An API object that stands for any number of policies, whose rules may refer to other objects.
/// The [`Cluster`](crate::Cluster) resolves it, and evaluators see only the result.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WrittenPolicy {
    pub kind: PolicyKind,
    /// As the API server knows it.
    pub key: Key,
    pub location: Location,
    pub parts: Vec<Part>,
    /// In the order in which they were found.
    pub caveats: Vec<Caveat>,
    pub quirks: Vec<Located<Quirk>>,
    /// The checks that the annotation `weir.dev/ignore` names.
    pub silenced: Box<[Name]>,
    /// `None` if it comes from a file.
    pub origin: Option<Origin>,
}

/// What an Event must say to be about one object of a live cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub api_version: &'static str,
    pub uid: Name,
}

impl WrittenPolicy {
    pub fn id(&self) -> PolicyId {
        PolicyId { key: self.key.clone(), kind: self.kind, part: 0 }
    }

    pub fn places_of(&self, quirk: Quirk) -> impl Iterator<Item = &Location> {
        self.quirks.iter().filter(move |it| it.value == quirk).map(|it| &it.location)
    }

    /// Whether `caveat` is about a rule that only logs, and so changes no verdict.
    pub fn only_logs(&self, caveat: &Caveat) -> bool {
        let mut rules = self.parts.iter().flat_map(|it| it.policy.left_out.values().flatten());
        rules.any(|it| it.action == Action::Pass && it.caveat.as_deref() == Some(&caveat.message))
    }

    pub fn references(&self) -> impl Iterator<Item = &Reference> {
        let policies = self.parts.iter().map(|part| &part.policy);
        let lists = policies.flat_map(|it| it.rules.values().chain(it.left_out.values()));
        lists.flatten().flat_map(|rule| &rule.references)
    }

    /// As [`Policy::needs_all_pods`], whatever its references come to.
    pub fn needs_all_pods(&self) -> bool {
        self.parts.iter().any(|part| part.policy.needs_all_pods())
            || self.references().next().is_some()
    }
}

/// One policy of a [`WrittenPolicy`], with its references unresolved.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Part {
    /// The cluster shares it, if resolving changes nothing.
    pub policy: Arc<Policy>,
    /// The tests that the cluster's name must pass for the policy to exist.
    pub if_cluster: Box<[Operator]>,
    /// It denies just before other policies, to override all of their rules but the `spared`.
    pub narrows: bool,
    /// The sorted indices of the rules that no part which `narrows` overrides. Where there is such
    /// a part, they go before it, as a policy with the next [`Policy::part`].
    pub spared: PerDirection<Vec<usize>>,
}

impl Part {
    fn spares(&self) -> bool {
        self.spared.values().any(|it| !it.is_empty())
    }

    /// Those of all the policies that it may stand for.
    pub(crate) fn ids(&self) -> impl Iterator<Item = PolicyId> {
        let id = self.policy.id();
        let next = self.spares().then(|| PolicyId { part: id.part + 1, ..id.clone() });
        [id].into_iter().chain(next)
    }

    /// In the order of [`Self::ids`].
    pub(crate) fn policies(&self, is_narrowed: bool) -> Vec<Policy> {
        let whole = &*self.policy;
        if !is_narrowed || !self.spares() {
            return vec![whole.clone()];
        }
        let rules = |spared: bool| {
            PerDirection::from_fn(|way| {
                let all = whole.rules[way].iter().enumerate();
                let chosen =
                    all.filter(|(at, _)| self.spared[way].binary_search(at).is_ok() == spared);
                chosen.map(|(_, rule)| rule.clone()).collect()
            })
        };
        let ahead = Policy {
            part: whole.part + 1,
            order: whole.order.previous().previous(),
            rules: rules(true),
            left_out: PerDirection::default(),
            isolates: PerDirection::default(),
            ..whole.clone()
        };
        vec![Policy { rules: rules(false), ..whole.clone() }, ahead]
    }
}

impl From<Policy> for Part {
    fn from(policy: Policy) -> Self {
        Self { policy: Arc::new(policy), ..Self::default() }
    }
}

/// A place where a policy does not mean to Weir what it says, or what it means to its vendor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caveat {
    pub concern: Concern,
    pub location: Location,
    /// What is written, and what becomes of it. It starts in lower case, and has no full stop.
    pub message: String,
    pub help: String,
}

/// The kind of a [`Caveat`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Concern {
    /// The vendor refuses or discards the whole object. Weir enforces what it can read.
    Invalid,
    /// Weir cannot judge a condition, so the rule allows less or denies more than it says.
    FailsClosed,
    /// It protects nodes, which Weir never does.
    OnNodes,
    /// Weir leaves it out, and nothing stands in its place.
    NotEnforced,
    /// It does to Weir what it does to the vendor, which is less than it seems to.
    Ineffective,
}

/// A way of writing that leaves no trace in the policies, and that may or may not be a mistake.
/// Only the rest of the cluster can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quirk {
    /// A direction's list of rules is empty, which does not isolate.
    NoRules(Direction),
    /// A rule has no condition, and so matches nothing.
    BlankRule { direction: Direction, action: Action },
    /// An empty list of peers or ports makes its rule match nothing.
    EmptyList,
    /// The directions are not stated, and only egress has rules, so ingress is left open.
    EgressAlone,
    /// The directions are not stated, so this one is isolated although it has no rules.
    ShutUnasked(Direction),
    /// A rule allows by DNS name.
    NeedsNames,
    /// A rule lets the vendor read DNS answers, from which alone it knows the addresses of names.
    LearnsNames,
}
