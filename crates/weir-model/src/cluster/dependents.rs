//! Which written policies to resolve again when another object changes.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Key, Name, PolicyKind, Referent, WrittenPolicy};

pub(super) type WrittenId = (PolicyKind, Key);

/// What a reference reads, as far as its text tells.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Sets,
    /// The Services of this name, or of any.
    Services(Option<Name>),
}

/// The written policies that refer to other objects. It is empty in a cluster that has none, so a
/// change to a Service costs one failed look-up there.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Dependents {
    by_topic: BTreeMap<Topic, BTreeSet<WrittenId>>,
    /// Those to resolve before the update ends.
    pub stale: BTreeSet<WrittenId>,
}

impl Dependents {
    pub fn is_empty(&self) -> bool {
        self.by_topic.is_empty()
    }

    pub fn of(&self, topic: &Topic) -> impl Iterator<Item = &WrittenId> + use<'_> {
        self.by_topic.get(topic).into_iter().flatten()
    }

    pub fn add(&mut self, written: &WrittenPolicy) {
        for topic in topics(written) {
            self.by_topic.entry(topic).or_default().insert((written.kind, written.key.clone()));
        }
    }

    pub fn remove(&mut self, written: &WrittenPolicy) {
        for topic in topics(written) {
            let ids = self.by_topic.entry(topic.clone()).or_default();
            ids.remove(&(written.kind, written.key.clone()));
            if ids.is_empty() {
                self.by_topic.remove(&topic);
            }
        }
    }
}

fn topics(written: &WrittenPolicy) -> BTreeSet<Topic> {
    let topic = |to: &Referent| match to {
        Referent::Sets { .. } => Some(Topic::Sets),
        Referent::Backends(which) => Some(Topic::Services(which.name.clone())),
        Referent::Endpoints { service, .. } => Some(Topic::Services(Some(service.name.clone()))),
        Referent::PodsIfCluster(..) => None,
    };
    written.references().filter_map(|it| topic(&it.to)).collect()
}
