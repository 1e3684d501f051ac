//! How objects are named, labelled and found again in their files.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

/// A name, label key or label value. Short ones need no allocation, and clones share long ones.
pub type Name = smol_str::SmolStr;

/// The namespace and name of an object. Cluster-scoped objects have an empty namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub namespace: Name,
    pub name: Name,
}

impl Key {
    pub fn new(namespace: impl Into<Name>, name: impl Into<Name>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn cluster_scoped(name: impl Into<Name>) -> Self {
        Self::new("", name)
    }

    /// They sort as keys do.
    pub fn names(&self) -> (&Name, &Name) {
        (&self.namespace, &self.name)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.namespace.is_empty() {
            write!(f, "{}/", self.namespace)?;
        }
        f.write_str(&self.name)
    }
}

/// Labels, sorted by key. Clones share them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Labels(pub(crate) Arc<[(Name, Name)]>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&Name> {
        let at = self.0.binary_search_by(|(k, _)| k.as_str().cmp(key)).ok()?;
        self.0.get(at).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Name, Name)> {
        self.0.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// These and `more`, which replace those with their keys.
    pub fn with<'a>(&self, more: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let more = more.into_iter().map(|(key, value)| (Name::new(key), Name::new(value)));
        self.iter().cloned().chain(more).collect()
    }

    /// Whether every label of `selector` is among these.
    pub fn include(&self, selector: &Labels) -> bool {
        selector.iter().all(|(key, value)| self.get(key) == Some(value))
    }
}

impl<K: Into<Name>, V: Into<Name>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let sorted: std::collections::BTreeMap<Name, Name> =
            pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        Self(sorted.into_iter().collect())
    }
}

/// The file and line at which something was written. The default is nowhere, as for objects of a
/// live cluster, and takes one word.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Location(Option<Arc<(Arc<str>, u32)>>);

impl Location {
    /// `line` counts from 1.
    pub fn new(file: Arc<str>, line: u32) -> Self {
        Self(Some(Arc::new((file, line))))
    }

    /// Itself, or `other` if it is nowhere. A field that was left to its default has no line.
    pub fn or<'a>(&'a self, other: &'a Self) -> &'a Self {
        if self.0.is_some() { self } else { other }
    }

    pub fn file(&self) -> Option<&str> {
        self.0.as_deref().map(|(file, _)| &**file)
    }

    pub fn line(&self) -> Option<u32> {
        self.0.as_deref().map(|(_, line)| *line)
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Location {{{self}}}")
    }
}

impl fmt::Display for Location {
    /// `file:line`, or nothing.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_deref().map_or(Ok(()), |(file, line)| write!(f, "{file}:{line}"))
    }
}

/// A value with its location, for explanations to point at.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Located<T> {
    pub value: T,
    pub location: Location,
}

impl<T> From<T> for Located<T> {
    fn from(value: T) -> Self {
        Self { value, location: Location::default() }
    }
}

/// `a, b, c and 7 more`.
pub fn some_of<T: fmt::Display>(items: impl IntoIterator<Item = T>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown = items.by_ref().take(most).join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
