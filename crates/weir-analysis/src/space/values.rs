//! Sets of the values that one label may have.

use std::collections::BTreeSet;

use itertools::Itertools;
use weir_model::{Name, Operator, Requirement, TextTest};

/// A test on part of a value, and whether the value must fail it.
type Text = (TextTest, Name, bool);

fn operator((test, text, negated): &Text) -> Operator {
    Operator::Text { test: *test, text: text.clone(), negated: *negated }
}

/// What one label may be: one of `listed`, or if `inverted` anything else that `texts` admit.
/// `None` is absence.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Values {
    pub listed: BTreeSet<Option<Name>>,
    pub inverted: bool,
    /// Empty unless `inverted`. None has an empty text.
    pub texts: BTreeSet<Text>,
}

impl Values {
    pub fn of(operator: &Operator) -> Self {
        let some = |values: &[Name]| values.iter().cloned().map(Some).collect();
        let mut texts = BTreeSet::new();
        let (listed, inverted) = match operator {
            Operator::In(values) => (some(values), false),
            Operator::NotIn(values) => (some(values), true),
            Operator::Exists => ([None].into(), true),
            Operator::DoesNotExist => ([None].into(), false),
            Operator::Text { text, negated, .. } if text.is_empty() => ([None].into(), !negated),
            Operator::Text { test, text, negated } => {
                texts.insert((*test, text.clone(), *negated));
                (BTreeSet::new(), true)
            }
        };
        Self { listed, inverted, texts }
    }

    pub fn admits(&self, value: &Option<Name>) -> bool {
        self.listed.contains(value) != self.inverted
            && self.texts.iter().all(|text| operator(text).admits(value.as_ref()))
    }

    pub fn is_all(&self) -> bool {
        self.inverted && self.listed.is_empty() && self.texts.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        match self.inverted {
            true => !self.texts.is_empty() && self.unlisted().is_none(),
            false => self.listed.is_empty(),
        }
    }

    /// Sets that may overlap, and together hold all other values.
    pub fn others(&self) -> impl Iterator<Item = Self> {
        let listed =
            Self { listed: self.listed.clone(), inverted: !self.inverted, texts: BTreeSet::new() };
        std::iter::once(listed).chain(self.texts.iter().map(|text| Self::of(&!operator(text))))
    }

    pub fn meets(&self, other: &Self) -> bool {
        match (self.inverted, other.inverted) {
            (true, true) => {
                self.texts.is_empty() && other.texts.is_empty() || !self.and(other).is_empty()
            }
            (false, _) => self.listed.iter().any(|value| other.admits(value)),
            (true, false) => other.meets(self),
        }
    }

    pub fn is_within(&self, other: &Self) -> bool {
        match self.inverted {
            false => self.listed.iter().all(|value| other.admits(value)),
            true => self == other || other.others().all(|rest| !self.meets(&rest)),
        }
    }

    pub fn and(&self, other: &Self) -> Self {
        let inverted = self.inverted && other.inverted;
        let kept = |value: &&Option<Name>| inverted || self.admits(value) && other.admits(value);
        Self {
            listed: self.listed.union(&other.listed).filter(kept).cloned().collect(),
            inverted,
            texts: self.texts.union(&other.texts).filter(|_| inverted).cloned().collect(),
        }
    }

    /// A value of an inverted set, if it has any.
    ///
    /// It is the longest prefix, each substring and the longest suffix that are asked for, parted by
    /// a character that no text has. A forbidden text can only lie within one of those parts, and is
    /// then in every other candidate too. So if this value fails the texts, all do.
    pub fn unlisted(&self) -> Option<Name> {
        let wanted =
            |test| self.texts.iter().filter(move |it| it.0 == test && !it.2).map(|it| &*it.1);
        let longest = |test| wanted(test).max_by_key(|text| text.len()).unwrap_or_default();
        let mut characters = ('a'..='z').chain('0'..='9').chain('A'..='Z').chain('\u{a1}'..);
        let gap = characters.find(|&it| self.texts.iter().all(|text| !text.1.contains(it)))?;
        let candidate = |length| {
            let parts =
                [longest(TextTest::StartsWith)].into_iter().chain(wanted(TextTest::Contains));
            let gap = gap.to_string().repeat(length);
            Some(Name::from(parts.chain([longest(TextTest::EndsWith)]).join(&gap)))
        };
        let value = (5..).map(candidate).find(|value| !self.listed.contains(value))?;
        value.clone().filter(|_| self.admits(&value))
    }

    /// Absence if it will do, else a value.
    pub fn sample(&self) -> Option<Name> {
        if self.admits(&None) { None } else { self.present() }
    }

    pub fn present(&self) -> Option<Name> {
        if self.inverted { self.unlisted() } else { self.listed.iter().flatten().next().cloned() }
    }

    /// As `kubectl -l` takes it, where it can.
    pub fn words(&self, key: &str) -> String {
        let values: Box<[Name]> = self.listed.iter().flatten().cloned().collect();
        let say = |operator| Requirement { key: key.into(), operator }.to_string();
        let listed = match (self.inverted, self.listed.contains(&None), values.is_empty()) {
            (true, false, true) => None,
            (false, true, true) => Some(say(Operator::DoesNotExist)),
            (false, true, false) => Some(format!("({} or !{key})", say(Operator::In(values)))),
            (false, false, _) => Some(say(Operator::In(values))),
            (true, true, true) => Some(say(Operator::Exists)),
            (true, true, false) => Some(format!("{key},{}", say(Operator::NotIn(values)))),
            (true, false, false) => Some(say(Operator::NotIn(values))),
        };
        listed.into_iter().chain(self.texts.iter().map(|text| say(operator(text)))).join(",")
    }
}
