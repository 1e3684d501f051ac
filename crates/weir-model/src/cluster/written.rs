//! Keeps the policies that evaluators see in step with the written ones and all that they refer to.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::dependents::Topic;
use super::{Cluster, Touched, store};
use crate::{
    AddressSet, Key, Kind, Labels, Name, Part, PolicyKind, Referent, TierId, Which, WrittenPolicy,
};

impl Cluster {
    /// The policy objects that are not one policy each, with their caveats. By kind, then key.
    pub fn written_policies(&self) -> impl Iterator<Item = &WrittenPolicy> {
        self.written.values().map(Arc::as_ref)
    }

    /// By key, so the cluster-wide ones come first.
    pub fn address_sets(&self) -> impl Iterator<Item = &AddressSet> {
        self.sets.values().map(Arc::as_ref)
    }

    /// The name by which selectors know this cluster.
    pub fn name(&self) -> Name {
        self.name.clone().unwrap_or(Name::new_static("default"))
    }

    /// It is no object, so [`Self::into_updates`] does not carry it.
    pub fn set_name(&mut self, name: Name, touched: &mut Touched) {
        if name != self.name() {
            self.name = Some(name);
            self.dependents.stale.extend(self.written.keys().cloned());
            self.settle(touched);
        }
    }

    /// `None` deletes it.
    pub(super) fn put_written(
        &mut self,
        id: (PolicyKind, Key),
        new: Option<Arc<WrittenPolicy>>,
        touched: &mut Touched,
    ) {
        if self.written.get(&id) == new.as_ref() {
            return;
        }
        touched.written = true;
        let home = id.1.namespace.clone();
        let narrowed = self.dependents.narrows_in(&home);
        if let Some(old) = self.written.remove(&id) {
            self.dependents.remove(&old);
            let mut gone = BTreeSet::from_iter(old.parts.iter().flat_map(Part::ids));
            for kept in new.iter().flat_map(|it| &it.parts).flat_map(Part::ids) {
                gone.remove(&kept);
            }
            touched
                .policies
                .extend(gone.into_iter().filter(|id| self.policies.remove(id).is_some()));
        }
        if let Some(new) = new {
            self.dependents.add(&new);
            self.dependents.stale.insert(id.clone());
            self.written.insert(id, new);
        }
        if narrowed != self.dependents.narrows_in(&home) {
            let is_near =
                |key: &Key| home.is_empty() || key.namespace.is_empty() || key.namespace == home;
            self.dependents.stale.extend(self.written.keys().filter(|it| is_near(&it.1)).cloned());
        }
    }

    /// Marks the written policies that read an object as it now is. Called before and after a
    /// change, it finds both those that lose the object and those that gain it.
    pub(super) fn mark_dependents(&mut self, kind: Kind, key: &Key) {
        if self.dependents.is_empty() {
            return;
        }
        let stale = if let Some(kind) = kind.as_set() {
            self.readers_of_sets(Vec::from_iter(
                self.sets.get(&(key.clone(), kind)).map(Arc::as_ref),
            ))
        } else if kind == Kind::Namespace {
            self.readers_of_sets(self.sets_in(&key.name).collect())
        } else if kind == Kind::Service {
            self.readers_of_service(key, false)
        } else if let Some(slice) = self.slice(key).filter(|_| kind == Kind::EndpointSlice) {
            self.readers_of_service(&slice.service_key(), true)
        } else {
            return;
        };
        self.dependents.stale.extend(stale);
    }

    fn readers(
        &self,
        topics: &[Topic],
        reads: impl Fn(&Referent) -> bool,
    ) -> Vec<(PolicyKind, Key)> {
        let ids = topics.iter().flat_map(|topic| self.dependents.of(topic));
        let is_reader = |id: &&(PolicyKind, Key)| {
            !self.dependents.stale.contains(id)
                && self.written.get(id).is_some_and(|it| it.references().any(|it| reads(&it.to)))
        };
        ids.filter(is_reader).cloned().collect()
    }

    fn readers_of_sets(&self, sets: Vec<&AddressSet>) -> Vec<(PolicyKind, Key)> {
        let topics = if sets.is_empty() { &[][..] } else { &[Topic::Sets] };
        self.readers(topics, |to| {
            matches!(to, Referent::Sets { which, .. } if sets.iter().any(|it| self.is_chosen(which, it)))
        })
    }

    fn readers_of_service(&self, key: &Key, only_slices: bool) -> Vec<(PolicyKind, Key)> {
        let topics = [Topic::Services(Some(key.name.clone())), Topic::Services(None)];
        // The backends of a Service with a selector do not depend on its slices.
        let read = self.service(key).filter(|it| !only_slices || it.selector.is_empty());
        self.readers(&topics[..1 + usize::from(read.is_some())], |to| match to {
            Referent::Backends(which) => read.is_some_and(|it| which.holds(key, &it.labels)),
            Referent::Endpoints { service, .. } => service == key,
            Referent::Sets { .. } | Referent::PodsIfCluster(..) => false,
        })
    }

    pub(super) fn touch_tier(&self, id: &TierId, touched: &mut Touched) {
        touched.policies.extend(self.policies().filter(|it| it.tier == *id).map(|it| it.id()));
    }

    /// To selectors, an account's labels are as its namespace's: they belong to its pods.
    pub(super) fn touch_account(&self, key: &Key, before: Option<Labels>, touched: &mut Touched) {
        let after = self.account(key).map(|it| it.labels.clone());
        if before.unwrap_or_default() != after.unwrap_or_default() {
            touched.namespaces.insert(key.namespace.clone());
        }
    }

    /// Resolves the stale policies, and touches those that come out differently.
    pub(super) fn settle(&mut self, touched: &mut Touched) {
        for id in std::mem::take(&mut self.dependents.stale) {
            let Some(written) = self.written.get(&id).cloned() else { continue };
            let is_narrowed = self.dependents.is_narrowed(&written.key.namespace);
            for part in &written.parts {
                let mut resolved = self.resolved(part, is_narrowed).into_iter();
                for id in part.ids() {
                    let changed = match resolved.next() {
                        Some(policy) => store(&mut self.policies, id.clone(), policy),
                        None => self.policies.remove(&id).is_some(),
                    };
                    touched.policies.extend(changed.then_some(id));
                }
            }
        }
    }

    pub(super) fn sets_in<'a>(
        &'a self,
        namespace: &'a Name,
    ) -> impl Iterator<Item = &'a AddressSet> {
        let first = (Key::new(namespace.clone(), ""), crate::SetKind::CiliumGroup);
        let from_there = self.sets.range(first..).map(|(_, set)| &**set);
        from_there.take_while(move |set| set.key.namespace == *namespace)
    }

    pub(super) fn is_chosen(&self, which: &Which, set: &AddressSet) -> bool {
        which.names(&set.key) && {
            let home = (!set.key.namespace.is_empty()).then(|| self.namespace(&set.key.namespace));
            let set =
                crate::Labelled { own: &set.labels, namespace: home.as_deref(), account: None };
            which.labels.selects(&set)
        }
    }
}
