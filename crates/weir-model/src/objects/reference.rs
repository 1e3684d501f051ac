//! The peers of a rule that other objects define. [`Cluster`](crate::Cluster) turns them into
//! plain peers, so no evaluator reads them.

use crate::{Key, Labels, Location, Name, Operator, Peer, Selector, SetKind};

/// A rule's reference to other objects, which adds peers to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reference {
    pub to: Referent,
    pub location: Location,
    /// It stands for anyone who is not a member.
    pub negated: bool,
    /// What a member must match as well.
    pub within: Vec<Peer>,
    /// It adds to [`Rule::subject`](crate::Rule::subject), and not to the rule's peers.
    pub of_subject: bool,
}

impl Reference {
    pub fn new(to: Referent, location: Location, within: Vec<Peer>) -> Self {
        Self { to, location, negated: false, within, of_subject: false }
    }
}

/// The objects that a reference means. One that is missing has no members.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Referent {
    /// The addresses of the sets of these kinds that match.
    Sets { kinds: &'static [SetKind], which: Which },
    /// The pods that the matching Services select. For one without a selector, those of its
    /// endpoints that are outside the cluster.
    Backends(Which),
    /// The addresses of a Service's endpoints, ready or not, and perhaps on their ports only.
    Endpoints { service: Key, on_their_ports: bool },
    /// The pods that match, provided that the cluster's name passes each test.
    PodsIfCluster(crate::PodSelector, Box<[Operator]>),
}

/// A choice among objects. The default is all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Which {
    pub namespace: Option<Name>,
    pub name: Option<Name>,
    pub labels: Selector,
}

impl Which {
    pub(crate) fn names(&self, key: &Key) -> bool {
        self.namespace.as_ref().is_none_or(|it| *it == key.namespace)
            && self.name.as_ref().is_none_or(|it| *it == key.name)
    }

    pub(crate) fn holds(&self, key: &Key, labels: &Labels) -> bool {
        self.names(key) && self.labels.matches(labels)
    }
}
