//! Finds the pods and namespaces that a selector matches.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use weir_model::{Cluster, Name, Namespace, Namespaces, Pod, PodSelector};

use super::index::{LabelIndex, count};
use crate::words;

/// The pods of the input, by their labels and those of their namespaces.
pub(super) struct Census<'a> {
    pub cluster: &'a Cluster,
    pub pods: LabelIndex<&'a Pod>,
    namespaces: LabelIndex<&'a Namespace>,
    homes: RefCell<HashMap<Namespaces, Rc<[Name]>>>,
}

impl<'a> Census<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        let pods = cluster.pods().filter(|pod| !pod.finished);
        Self {
            cluster,
            pods: LabelIndex::of(pods.map(|it| (Some(&it.key.namespace), &it.labels, it))),
            namespaces: LabelIndex::of(cluster.namespaces().map(|it| (None, &it.labels, it))),
            homes: RefCell::default(),
        }
    }

    /// Those of the input, whether they have pods or not.
    pub fn namespaces(&self, namespaces: &Namespaces) -> impl Iterator<Item = &'a Namespace> {
        let near = match namespaces {
            Namespaces::Named(_) => Vec::new(),
            Namespaces::Matching(labels) => self.namespaces.candidates(None, labels),
        };
        near.into_iter().flatten().copied().filter(|it| namespaces.matches(it))
    }

    /// Those of `namespaces` that have pods in the input.
    pub fn homes(&self, namespaces: &Namespaces) -> Rc<[Name]> {
        let find = || {
            let named = words::named_namespace(namespaces).map(Name::from);
            let all = || self.namespaces(namespaces).map(|it| it.name.clone()).collect();
            named
                .map_or_else(all, |it| vec![it])
                .into_iter()
                .filter(|it| self.pods.has(it))
                .collect()
        };
        self.homes.borrow_mut().entry(namespaces.clone()).or_insert_with(find).clone()
    }

    /// The pods whose labels match, hostNetwork ones too.
    pub fn labelled(&self, selector: &PodSelector) -> impl Iterator<Item = &'a Pod> {
        let homes = self.homes(&selector.namespaces);
        let mut near = self.pods.candidates(None, &selector.pods);
        if homes.len() < count(&near) {
            near = homes
                .iter()
                .flat_map(|it| self.pods.candidates(Some(it), &selector.pods))
                .collect();
        }
        near.into_iter().flatten().copied().filter(|pod| self.cluster.selects(selector, pod))
    }
}
