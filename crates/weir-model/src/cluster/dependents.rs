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
    /// The policies with a part that narrows others, by namespace. The cluster's are under "".
    narrowing: BTreeMap<Name, BTreeSet<WrittenId>>,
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

    /// Whether a policy of just this namespace narrows others.
    pub fn narrows_in(&self, namespace: &str) -> bool {
        self.narrowing.contains_key(namespace)
    }

    /// Whether one that narrows others may share a pod with a policy of this namespace.
    pub fn is_narrowed(&self, namespace: &str) -> bool {
        match namespace {
            "" => !self.narrowing.is_empty(),
            _ => self.narrows_in(namespace) || self.narrows_in(""),
        }
    }

    pub fn add(&mut self, written: &WrittenPolicy) {
        let id = (written.kind, written.key.clone());
        for topic in topics(written) {
            self.by_topic.entry(topic).or_default().insert(id.clone());
        }
        if written.parts.iter().any(|it| it.narrows) {
            self.narrowing.entry(written.key.namespace.clone()).or_default().insert(id);
        }
    }

    pub fn remove(&mut self, written: &WrittenPolicy) {
        let id = (written.kind, written.key.clone());
        for topic in topics(written) {
            unlist(&mut self.by_topic, &topic, &id);
        }
        unlist(&mut self.narrowing, &written.key.namespace, &id);
    }
}

fn unlist<K: Ord>(lists: &mut BTreeMap<K, BTreeSet<WrittenId>>, key: &K, id: &WrittenId) {
    if lists.get_mut(key).is_some_and(|ids| ids.remove(id) && ids.is_empty()) {
        lists.remove(key);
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
