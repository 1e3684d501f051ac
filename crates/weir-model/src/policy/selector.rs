//! Label selectors. They hold no locations, so two that ask the same thing are equal.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use crate::{Labels, Name, Namespace};

/// A label selector. All of its requirements and terms must hold. The default matches everything.
/// Only an operator is ever negated.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Selector(pub(crate) Option<Arc<Conditions>>);

/// The content of a selector that is not `{}`. Equal selectors may share one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Conditions {
    requirements: Box<[Requirement]>,
    terms: Box<[Term]>,
}

/// A selector's condition on more than one of an object's own labels.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Term {
    /// One of these matches, so with none it never holds.
    Any(Box<[Selector]>),
    /// The labels of the object's namespace match.
    Namespace(Selector),
    /// Those of its service account do, which has its name under [`Namespace::NAME_LABEL`] as well.
    Account(Selector),
}

/// All that a selector can see of an object. The three sets of labels are kept apart, so that an
/// object's own can never stand in for the others. What it lacks has no labels.
#[derive(Clone, Copy, Debug)]
pub struct Labelled<'a> {
    pub own: &'a Labels,
    pub namespace: Option<&'a Namespace>,
    /// Its name, and its labels if the cluster has it.
    pub account: Option<(&'a Name, Option<&'a Labels>)>,
}

/// A selector's condition on one label.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Requirement {
    pub key: Name,
    pub operator: Operator,
}

/// The test that a requirement applies to a label's value. An entry of `matchLabels` is `In` with
/// one value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operator {
    In(Box<[Name]>),
    NotIn(Box<[Name]>),
    Exists,
    DoesNotExist,
    /// The label is there and passes the test. If `negated`, it is absent or fails it.
    Text {
        test: TextTest,
        text: Name,
        negated: bool,
    },
}

/// Where in a label's value a text must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, derive_more::Display)]
pub enum TextTest {
    #[display("contains")]
    Contains,
    #[display("starts with")]
    StartsWith,
    #[display("ends with")]
    EndsWith,
}

impl Selector {
    fn new(requirements: Box<[Requirement]>, terms: Box<[Term]>) -> Self {
        let is_empty = requirements.is_empty() && terms.is_empty();
        Self((!is_empty).then(|| Arc::new(Conditions { requirements, terms })))
    }

    /// The selector that matches everything, or else nothing.
    pub fn constant(matches: bool) -> Self {
        if matches { Self::default() } else { Term::Any(Box::default()).into() }
    }

    pub fn all_of(selectors: impl IntoIterator<Item = Self>) -> Self {
        let (mut requirements, mut terms) = (Vec::new(), Vec::new());
        for selector in selectors {
            if selector.is_nothing() {
                return selector;
            }
            let Some(conditions) = selector.0.map(Arc::unwrap_or_clone) else { continue };
            requirements.extend(conditions.requirements);
            terms.extend(conditions.terms);
        }
        Self::new(tidied(requirements), terms.into_iter().sorted_unstable().dedup().collect())
    }

    pub fn any_of(selectors: impl IntoIterator<Item = Self>) -> Self {
        let mut all = Vec::from_iter(selectors.into_iter().filter(|it| !it.is_nothing()));
        if all.iter().any(Self::is_empty) {
            return Self::default();
        }
        if all.len() == 1 { all.swap_remove(0) } else { Term::Any(all.into()).into() }
    }

    /// Sorted by key, and their values sorted too. They are all of it only if it has no terms.
    pub fn requirements(&self) -> &[Requirement] {
        self.0.as_ref().map_or(&[], |it| &it.requirements)
    }

    pub fn terms(&self) -> &[Term] {
        self.0.as_ref().map_or(&[], |it| &it.terms)
    }

    /// Whether it is `{}`, which matches everything.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Whether it plainly matches nothing. Contradictions are not looked for.
    pub fn is_nothing(&self) -> bool {
        matches!(self.terms(), [Term::Any(none)] if none.is_empty())
    }

    /// For an object that has only labels of its own. For a pod, ask [`Self::selects`].
    pub fn matches(&self, labels: &Labels) -> bool {
        self.selects(&Labelled { own: labels, namespace: None, account: None })
    }

    pub fn selects(&self, object: &Labelled) -> bool {
        self.holds(&|key| object.own.get(key), object)
    }

    fn holds<'a, F: Fn(&str) -> Option<&'a Name> + ?Sized>(
        &self,
        label: &F,
        object: &Labelled<'a>,
    ) -> bool {
        self.requirements().iter().all(|it| it.operator.admits(label(&it.key)))
            && self.terms().iter().all(|term| term.holds(&|key| label(key), object))
    }

    /// The labels that it asks for by one value.
    pub fn exact_labels(&self) -> impl Iterator<Item = (&str, &str)> {
        self.requirements().iter().filter_map(|each| match &each.operator {
            Operator::In(values) if values.len() == 1 => Some((&*each.key, &*values[0])),
            Operator::In(_)
            | Operator::NotIn(_)
            | Operator::Exists
            | Operator::DoesNotExist
            | Operator::Text { .. } => None,
        })
    }

    /// Those of its requirements that `labels` fail.
    pub fn unmet<'a>(&'a self, labels: &Labels) -> impl Iterator<Item = &'a Requirement> {
        self.requirements().iter().filter(|each| !each.operator.admits(labels.get(&each.key)))
    }
}

impl Term {
    pub fn selects(&self, object: &Labelled) -> bool {
        self.holds(&|key| object.own.get(key), object)
    }

    fn holds<'a>(&self, label: &dyn Fn(&str) -> Option<&'a Name>, object: &Labelled<'a>) -> bool {
        match self {
            Self::Any(all) => all.iter().any(|it| it.holds(label, object)),
            Self::Namespace(it) => it.holds(&|key: &str| object.namespace?.labels.get(key), object),
            Self::Account(it) => {
                let label = |key: &str| {
                    let (name, labels) = object.account?;
                    if key == Namespace::NAME_LABEL { Some(name) } else { labels?.get(key) }
                };
                it.holds(&label, object)
            }
        }
    }
}

impl From<Term> for Selector {
    fn from(term: Term) -> Self {
        match term {
            Term::Namespace(it) | Term::Account(it) if it.is_empty() || it.is_nothing() => it,
            Term::Any(_) | Term::Namespace(_) | Term::Account(_) => {
                Self::new(Box::default(), [term].into())
            }
        }
    }
}

impl From<Requirement> for Selector {
    fn from(requirement: Requirement) -> Self {
        Self::from_iter([requirement])
    }
}

impl Requirement {
    pub fn equals(key: impl Into<Name>, value: impl Into<Name>) -> Self {
        Self { key: key.into(), operator: Operator::In([value.into()].into()) }
    }
}

impl Operator {
    /// `value` is `None` where the label is absent.
    pub fn admits(&self, value: Option<&Name>) -> bool {
        let among = |values: &[Name]| value.is_some_and(|value| values.contains(value));
        match self {
            Self::In(values) => among(values),
            Self::NotIn(values) => !among(values),
            Self::Exists => value.is_some(),
            Self::DoesNotExist => value.is_none(),
            Self::Text { test, text, negated } => {
                let passes = |value: &Name| match test {
                    TextTest::Contains => value.contains(text.as_str()),
                    TextTest::StartsWith => value.starts_with(text.as_str()),
                    TextTest::EndsWith => value.ends_with(text.as_str()),
                };
                value.is_some_and(passes) != *negated
            }
        }
    }
}

impl std::ops::Not for Operator {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::In(values) => Self::NotIn(values),
            Self::NotIn(values) => Self::In(values),
            Self::Exists => Self::DoesNotExist,
            Self::DoesNotExist => Self::Exists,
            Self::Text { test, text, negated } => Self::Text { test, text, negated: !negated },
        }
    }
}

impl FromIterator<Requirement> for Selector {
    fn from_iter<I: IntoIterator<Item = Requirement>>(requirements: I) -> Self {
        Self::new(tidied(requirements), Box::default())
    }
}

/// Sorted and without repeats, and so are their values.
fn tidied(requirements: impl IntoIterator<Item = Requirement>) -> Box<[Requirement]> {
    let tidy = |mut requirement: Requirement| {
        if let Operator::In(values) | Operator::NotIn(values) = &mut requirement.operator {
            *values = values.iter().sorted_unstable().dedup().cloned().collect();
        }
        requirement
    };
    requirements.into_iter().map(tidy).sorted_unstable().dedup().collect()
}

impl From<&Labels> for Selector {
    fn from(labels: &Labels) -> Self {
        labels.iter().map(|(key, value)| Requirement::equals(key.clone(), value.clone())).collect()
    }
}

impl fmt::Display for Requirement {
    /// As `kubectl -l` takes it, where it can.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        let (values, one, many) = match &self.operator {
            Operator::In(values) => (values, "=", "in"),
            Operator::NotIn(values) => (values, "!=", "notin"),
            Operator::Exists => return write!(f, "{key}"),
            Operator::DoesNotExist => return write!(f, "!{key}"),
            Operator::Text { test, text, negated } => {
                return write!(f, "{}({key} {test} '{text}')", if *negated { "!" } else { "" });
            }
        };
        match &**values {
            [value] => write!(f, "{key}{one}{value}"),
            values => write!(f, "{key} {many} ({})", values.join(",")),
        }
    }
}

impl fmt::Display for Selector {
    /// As `kubectl -l` takes it, where it can, so `{}` is the empty string.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let requirements = self.requirements().iter().map(ToString::to_string);
        f.write_str(&requirements.chain(self.terms().iter().map(ToString::to_string)).join(","))
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Any(all) if all.is_empty() => f.write_str("nothing()"),
            Self::Any(all) => write!(f, "({})", all.iter().join(" or ")),
            Self::Namespace(labels) => write!(f, "namespace({labels})"),
            Self::Account(labels) => {
                let labels = labels.to_string().replace(Namespace::NAME_LABEL, "name");
                write!(f, "serviceaccount({labels})")
            }
        }
    }
}
