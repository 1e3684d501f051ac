//! The service accounts that a new pod could have.

use std::collections::{BTreeMap, BTreeSet};

use fixedbitset::FixedBitSet;
use indexmap::IndexMap;
use itertools::Itertools;
use weir_model::{Cluster, Key, Labelled, Labels, Name, Namespace, Operator, Selector, Term};

use super::labels::{ACCOUNT, LabelSet, account_key};
use super::pods::{Homes, Pods, Role};
use super::values::Values;
use super::{TooIntricate, few_enough};

/// Each namespace with accounts of its own adds alternatives to every selector of their labels.
const MOST_NAMESPACES: usize = 32;

/// The accounts whose labels are given, by namespace. Any other may have any labels.
///
/// In a large cluster they are only those that differ between the sides. To let the rest have any
/// labels can hide no difference.
pub(super) struct Accounts(BTreeMap<Name, BTreeSet<Name>>);

impl Accounts {
    pub fn of(clusters: &[&Cluster]) -> Self {
        let keys = || clusters.iter().flat_map(|it| it.accounts()).map(|it| &it.key);
        let is_small = keys().map(|key| &key.namespace).unique().count() <= MOST_NAMESPACES;
        let differs = |key: &Key| {
            let labels = clusters.iter().map(|it| it.account(key).map(|it| &it.labels));
            !labels.map(|it| it.filter(|labels| !labels.is_empty())).all_equal()
        };
        let mut all = BTreeMap::<_, BTreeSet<_>>::new();
        for key in keys().filter(|key| is_small || differs(key)) {
            all.entry(key.namespace.clone()).or_default().insert(key.name.clone());
        }
        Self(all)
    }

    /// Those of `all` whose account `selector` matches, with the labels that `cluster` gives it.
    /// `namespaces` are the known ones, by name.
    pub fn matching(
        &self,
        (all, namespaces): (&Pods, &[Namespace]),
        cluster: &Cluster,
        selector: &Selector,
    ) -> Result<Vec<Pods>, TooIntricate> {
        let free = LabelSet::all_of(selector, account_key)?;
        let pods = |homes: &Homes, labels| Pods {
            homes: homes.clone(),
            labels,
            addresses: all.addresses.clone(),
        };
        let (mut elsewhere, mut alike) = (all.homes.clone(), IndexMap::<_, FixedBitSet>::new());
        let asks_labels = free.iter().flat_map(|it| it.0.keys()).any(|key| key != ACCOUNT);
        for (namespace, names) in self.0.iter().filter(|_| asks_labels) {
            let Ok(at) = namespaces.binary_search_by(|it| it.name.cmp(namespace)) else { continue };
            let (term, own) = (Term::Account(selector.clone()), &Labels::default());
            let matches = |name: &&Name| {
                let account = cluster.account(&Key::new(namespace.clone(), (*name).clone()));
                term.selects(&Labelled {
                    own,
                    namespace: None,
                    account: Some((name, account.map(|it| &it.labels))),
                })
            };
            let matching = Box::<[Name]>::from_iter(names.iter().filter(matches).cloned());
            let none = || FixedBitSet::with_capacity(namespaces.len());
            alike.entry((names, matching)).or_insert_with(none).insert(at);
            elsewhere.known.remove(at);
        }
        let mut found = Vec::from_iter(free.iter().map(|labels| pods(&elsewhere, labels.clone())));
        let key = Name::new_static(ACCOUNT);
        for ((names, matching), known) in alike {
            let homes = Homes { role: Role::Pod, known, unknown: None };
            let others = Values::of(&Operator::NotIn(names.iter().cloned().collect()));
            let given = LabelSet::default().with(&key, &Values::of(&Operator::In(matching)));
            let free = free.iter().filter_map(|labels| labels.clone().with(&key, &others));
            found.extend(given.into_iter().chain(free).map(|labels| pods(&homes, labels)));
        }
        few_enough(found)
    }
}
