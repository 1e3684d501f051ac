//! Sets of label maps, of the shape that one selector without alternatives can name.

use std::collections::BTreeMap;

use itertools::Itertools;
use weir_model::{Labels, Name, Namespace, Selector, Term};

use super::values::Values;
use super::{TooIntricate, few_enough};

/// A pod's service account counts among its labels: the name under this key, and each label under
/// this and its own key. No valid key has a colon.
pub(super) const ACCOUNT: &str = "serviceaccount:";

pub(super) fn account_key(key: &Name) -> Name {
    if key == Namespace::NAME_LABEL {
        Name::new_static(ACCOUNT)
    } else {
        format!("{ACCOUNT}{key}").into()
    }
}

/// Never empty. The default holds every map.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct LabelSet(pub BTreeMap<Name, Values>);

impl LabelSet {
    /// Sets that together hold what `selector` matches, on an object that has only labels of its
    /// own. `rename` gives each key.
    pub fn all_of(
        selector: &Selector,
        rename: fn(&Name) -> Name,
    ) -> Result<Vec<Self>, TooIntricate> {
        let mut all = Vec::from_iter(Self::default().meeting(selector, rename));
        for term in selector.terms() {
            match term {
                Term::Any(choices) => {
                    let choices = choices.iter().map(|it| Self::all_of(it, rename));
                    let choices = few_enough(choices.flatten_ok().try_collect()?)?;
                    let pairs = all.iter().cartesian_product(&choices);
                    all = few_enough(pairs.filter_map(|(a, b)| a.and(b)).unique().collect())?;
                }
                Term::Namespace(_) | Term::Account(_) => {
                    all.retain(|_| Selector::from(term.clone()).matches(&Labels::default()))
                }
            }
        }
        Ok(all)
    }

    /// Those that meet the requirements of `selector`, whatever its terms say.
    pub fn meeting(self, selector: &Selector, rename: fn(&Name) -> Name) -> Option<Self> {
        let mut requirements = selector.requirements().iter();
        requirements.try_fold(self, |set, it| set.with(&rename(&it.key), &Values::of(&it.operator)))
    }

    pub fn with(mut self, key: &Name, values: &Values) -> Option<Self> {
        let mut both = self.0.remove(key).map_or_else(|| values.clone(), |ours| ours.and(values));
        if key == ACCOUNT {
            // Every pod has one.
            both.listed.remove(&None);
        }
        if both.is_empty() {
            return None;
        }
        self.0.extend((!both.is_all()).then(|| (key.clone(), both)));
        Some(self)
    }

    /// The labels that it asks for by one value.
    pub fn demands(&self) -> impl Iterator<Item = (&Name, &Name)> {
        let single = self.0.iter().filter(|(_, it)| !it.inverted && it.listed.len() == 1);
        single.filter_map(|(key, values)| Some((key, values.listed.first()?.as_ref()?)))
    }

    pub fn contains(&self, labels: &Labels) -> bool {
        self.0.iter().all(|(key, values)| values.admits(&labels.get(key).cloned()))
    }

    pub fn meets(&self, other: &Self) -> bool {
        self.0.iter().all(|(key, ours)| other.0.get(key).is_none_or(|theirs| ours.meets(theirs)))
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.0.len() >= other.0.len()
            && other.0.keys().all(|key| self.0.contains_key(key))
            && other.0.iter().all(|(key, theirs)| self.0[key].is_within(theirs))
    }

    pub fn and(&self, other: &Self) -> Option<Self> {
        other.0.iter().try_fold(self.clone(), |set, (key, values)| set.with(key, values))
    }

    /// Sets that may overlap, and together hold the difference.
    pub fn minus(&self, other: &Self) -> Vec<Self> {
        let others =
            other.0.iter().flat_map(|(key, values)| values.others().map(move |it| (key, it)));
        others.filter_map(|(key, values)| self.clone().with(key, &values)).collect()
    }

    pub fn sample(&self) -> Labels {
        let value =
            |key: &Name, it: &Values| if key == ACCOUNT { it.present() } else { it.sample() };
        self.0.iter().filter_map(|(key, values)| Some((key.clone(), value(key, values)?))).collect()
    }

    /// What it asks beyond `known`, which holds it.
    pub fn words(&self, known: &Self) -> String {
        let extra = self.0.iter().filter(|(key, values)| known.0.get(*key) != Some(values));
        extra.map(|(key, values)| values.words(key.trim_end_matches(':'))).join(",")
    }
}
