//! Sets of label maps, of the shape that one selector can name.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use weir_model::{Labels, Name, Operator, Requirement, Selector};

/// What one label may be: one of `listed`, or if `inverted` anything else. `None` is absence.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Values {
    pub listed: BTreeSet<Option<Name>>,
    pub inverted: bool,
}

impl Values {
    fn of(operator: &Operator) -> Self {
        let some = |values: &[Name]| values.iter().cloned().map(Some).collect();
        let (listed, inverted) = match operator {
            Operator::In(values) => (some(values), false),
            Operator::NotIn(values) => (some(values), true),
            Operator::Exists => ([None].into(), true),
            Operator::DoesNotExist => ([None].into(), false),
            // PLACEHOLDER: no set of values stands for it, and neither are a selector's terms read.
            Operator::Text { .. } => (BTreeSet::new(), false),
        };
        Self { listed, inverted }
    }

    fn admits(&self, value: &Option<Name>) -> bool {
        self.listed.contains(value) != self.inverted
    }

    fn not(&self) -> Self {
        Self { listed: self.listed.clone(), inverted: !self.inverted }
    }

    fn meets(&self, other: &Self) -> bool {
        match (self.inverted, other.inverted) {
            (true, true) => true,
            (false, _) => self.listed.iter().any(|value| other.admits(value)),
            (true, false) => other.meets(self),
        }
    }

    fn and(&self, other: &Self) -> Self {
        let inverted = self.inverted && other.inverted;
        let kept = |value: &&Option<Name>| inverted || self.admits(value) && other.admits(value);
        Self { listed: self.listed.union(&other.listed).filter(kept).cloned().collect(), inverted }
    }

    /// Absence if it will do, else a value that is listed, else one that is not.
    fn sample(&self) -> Option<Name> {
        let fresh = (1..).map(|number| Some(Name::from(format!("other-{number}"))));
        let mut choices = [None].into_iter().chain(self.listed.iter().cloned()).chain(fresh);
        choices.find(|value| self.admits(value)).flatten()
    }

    /// As `kubectl -l` takes it, where it can.
    fn words(&self, key: &Name) -> String {
        let values: Box<[Name]> = self.listed.iter().flatten().cloned().collect();
        let say = |operator| Requirement { key: key.clone(), operator }.to_string();
        match (self.inverted, self.listed.contains(&None), values.is_empty()) {
            (false, true, true) => say(Operator::DoesNotExist),
            (false, true, false) => format!("({} or !{key})", say(Operator::In(values))),
            (false, false, _) => say(Operator::In(values)),
            (true, true, true) => say(Operator::Exists),
            (true, true, false) => format!("{key},{}", say(Operator::NotIn(values))),
            (true, false, _) => say(Operator::NotIn(values)),
        }
    }
}

/// Never empty. The default holds every map.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct LabelSet(pub BTreeMap<Name, Values>);

impl LabelSet {
    pub fn of(selector: &Selector) -> Option<Self> {
        let mut requirements = selector.requirements().iter();
        requirements
            .try_fold(Self::default(), |set, it| set.with(&it.key, &Values::of(&it.operator)))
    }

    pub fn with(mut self, key: &Name, values: &Values) -> Option<Self> {
        let both = self.0.remove(key).map_or_else(|| values.clone(), |ours| ours.and(values));
        if both.listed.is_empty() {
            return both.inverted.then_some(self);
        }
        self.0.insert(key.clone(), both);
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

    pub fn and(&self, other: &Self) -> Option<Self> {
        other.0.iter().try_fold(self.clone(), |set, (key, values)| set.with(key, values))
    }

    /// Sets that may overlap, and together hold the difference.
    pub fn minus(&self, other: &Self) -> Vec<Self> {
        other.0.iter().filter_map(|(key, values)| self.clone().with(key, &values.not())).collect()
    }

    pub fn sample(&self) -> Labels {
        self.0.iter().filter_map(|(key, values)| Some((key.clone(), values.sample()?))).collect()
    }

    /// What it asks beyond `known`, which holds it.
    pub fn words(&self, known: &Self) -> String {
        let extra = self.0.iter().filter(|(key, values)| known.0.get(*key) != Some(values));
        extra.map(|(key, values)| values.words(key)).join(",")
    }
}
