//! Lookups between labels and selectors, so that no check tries every selector on every object.

use std::collections::{BTreeMap, HashMap};

use weir_model::{Labels, Name, Operator, Policy, Requirement, Selector};

use crate::words;

/// Objects by their labels, in each namespace and in all of them.
pub(super) struct LabelIndex<T>(HashMap<Option<Name>, Scope<T>>);

struct Scope<T> {
    all: Vec<T>,
    by_label: HashMap<Name, BTreeMap<Name, Vec<T>>>,
}

impl<T: Copy> LabelIndex<T> {
    pub fn of<'l>(items: impl Iterator<Item = (Option<&'l Name>, &'l Labels, T)>) -> Self {
        let mut scopes = HashMap::new();
        for (namespace, labels, item) in items {
            for home in namespace.map(Some).into_iter().chain([None]) {
                let empty = || Scope { all: Vec::new(), by_label: HashMap::new() };
                let scope = scopes.entry(home.cloned()).or_insert_with(empty);
                scope.all.push(item);
                for (key, value) in labels.iter() {
                    let values = scope.by_label.entry(key.clone()).or_default();
                    values.entry(value.clone()).or_default().push(item);
                }
            }
        }
        Self(scopes)
    }

    pub fn has(&self, namespace: &Name) -> bool {
        self.0.contains_key(&Some(namespace.clone()))
    }

    /// The values that the label `key` has.
    pub fn values(&self, namespace: Option<&str>, key: &str) -> impl Iterator<Item = &Name> {
        let values = self.0.get(&namespace.map(Name::from)).and_then(|it| it.by_label.get(key));
        values.into_iter().flat_map(BTreeMap::keys)
    }

    /// Those that meet the rarest requirement of `selector`, in lists that share no member.
    pub fn candidates(&self, namespace: Option<&str>, selector: &Selector) -> Vec<&[T]> {
        let Some(scope) = self.0.get(&namespace.map(Name::from)) else { return Vec::new() };
        let meeting = |requirement: &Requirement| {
            let values = scope.by_label.get(&requirement.key);
            if let Operator::In(wanted) = &requirement.operator {
                return Some(Vec::from_iter(
                    wanted.iter().filter_map(|it| Some(&**values?.get(it)?)),
                ));
            }
            let all = values.into_iter().flat_map(BTreeMap::values).map(Vec::as_slice);
            (requirement.operator == Operator::Exists).then(|| all.collect())
        };
        let rarest = selector.requirements().iter().filter_map(meeting).min_by_key(|it| count(it));
        rarest.unwrap_or_else(|| vec![&scope.all])
    }
}

pub(super) fn count<T>(lists: &[&[T]]) -> usize {
    lists.iter().map(|list| list.len()).sum()
}

/// The namespace and the label that a pod must have, where a subject demands one.
type Demand = (Option<Name>, Option<(Name, Name)>);

/// Policies by the rarest label that their subject demands.
pub(super) struct SubjectIndex<'a>(HashMap<Demand, Vec<&'a Policy>>);

impl<'a> SubjectIndex<'a> {
    pub fn of(policies: impl Iterator<Item = &'a Policy>) -> Self {
        let policies = Vec::from_iter(policies);
        let mut uses = HashMap::<_, usize>::new();
        for label in policies.iter().flat_map(|it| it.subject.pods.exact_labels()) {
            *uses.entry(label).or_default() += 1;
        }
        let mut index = HashMap::<_, Vec<_>>::new();
        for policy in policies {
            let home = words::named_namespace(&policy.subject.namespaces).map(Name::from);
            let label = policy.subject.pods.exact_labels().min_by_key(|label| uses[label]);
            index
                .entry((home, label.map(|it| (it.0.into(), it.1.into()))))
                .or_default()
                .push(policy);
        }
        Self(index)
    }

    /// Every policy that selects a pod of `namespace` with `labels`, and some that do not.
    pub fn near<'l>(
        &self,
        namespace: &Name,
        labels: impl Iterator<Item = (&'l str, &'l str)>,
    ) -> impl Iterator<Item = &'a Policy> {
        let labels = labels.map(|(key, value)| Some((key.into(), value.into()))).chain([None]);
        let demands = labels.flat_map(|it| [(Some(namespace.clone()), it.clone()), (None, it)]);
        demands.filter_map(|demand| self.0.get(&demand)).flatten().copied()
    }

    /// The NetworkPolicies that select every pod which the NetworkPolicy `policy` could.
    pub fn wider(&self, policy: &Policy) -> impl Iterator<Item = &'a Policy> {
        let ours = &policy.subject.pods;
        self.near(&policy.key.namespace, ours.exact_labels()).filter(|other| {
            other.kind == policy.kind
                && other
                    .subject
                    .pods
                    .requirements()
                    .iter()
                    .all(|it| ours.requirements().contains(it))
        })
    }
}
