//! Finds the selectors that match a pod without trying them all.

use std::collections::HashMap;

use itertools::Itertools;
use weir_model::{Labelled, Namespace, Namespaces, PodSelector};

/// A namespace and a label that a pod must have, where its selector demands one.
type Demand<'a> = (Option<&'a str>, Option<(&'a str, &'a str)>);

pub(super) struct SelectorIndex<'a>(HashMap<Demand<'a>, Vec<(usize, &'a PodSelector)>>);

impl<'a> SelectorIndex<'a> {
    pub fn of(selectors: impl Iterator<Item = (usize, &'a PodSelector)>) -> Self {
        let demand = |&(_, selector): &(usize, &'a PodSelector)| {
            let namespace = match &selector.namespaces {
                Namespaces::Named(name) => Some(name.as_str()),
                Namespaces::Matching(labels) => labels
                    .exact_labels()
                    .find(|label| label.0 == Namespace::NAME_LABEL)
                    .map(|it| it.1),
            };
            (namespace, selector.pods.exact_labels().last())
        };
        Self(selectors.into_group_map_by(demand))
    }

    /// Their ids, sorted.
    pub fn matching(&self, pod: &Labelled) -> Vec<usize> {
        let mut ids = Vec::new();
        for home in [None, pod.namespace.map(|it| it.name.as_str())] {
            for label in pod.own.iter().map(|(key, value)| Some((&**key, &**value))).chain([None]) {
                let near = self.0.get(&(home, label)).into_iter().flatten();
                ids.extend(near.filter(|it| it.1.matches(pod)).map(|it| it.0));
            }
        }
        ids.sort_unstable();
        ids
    }
}
