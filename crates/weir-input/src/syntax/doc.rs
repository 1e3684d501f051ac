//! A tree that owns its values, for the few files that are compared or written out again.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Scalar, Sink, Value, yaml};
use crate::problem::Diagnostic;

/// Aliases can nest deeper than the parser lets brackets.
pub(super) const MAX_DEPTH: usize = 200;

/// A value with its line, and with its aliases and merge keys written out.
#[derive(Clone, Debug)]
pub struct Doc {
    pub line: u32,
    /// The line of its key in a map. Elsewhere it is `line`.
    pub key_line: u32,
    /// The same for equal values, whatever their style and the order of their keys.
    pub digest: u64,
    pub body: Body,
}

/// What a [`Doc`] holds.
#[derive(Clone, Debug)]
pub enum Body {
    Scalar(String, Scalar),
    List(Vec<Doc>),
    Map(Vec<(String, Doc)>),
}

pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Doc {
    pub fn new(line: u32, body: Body) -> Self {
        let digest = match &body {
            Body::Scalar(text, _) => digest(text),
            Body::List(items) => digest(Vec::from_iter(items.iter().map(|it| it.digest))),
            Body::Map(entries) => {
                entries.iter().map(|(key, it)| digest((key, it.digest))).fold(1, u64::wrapping_add)
            }
        };
        Self { line, key_line: line, digest, body }
    }

    pub fn of(value: Value<'_>) -> Self {
        Self::within(value, MAX_DEPTH)
    }

    fn within(value: Value<'_>, depth: usize) -> Self {
        let body = if value.is_list() && depth > 0 {
            Body::List(value.children().map(|it| Self::within(it, depth - 1)).collect())
        } else if value.is_map() && depth > 0 {
            let (mut entries, mut index) = (Vec::<(String, Self)>::new(), HashMap::new());
            value.for_each_entry(|entry| {
                let key = entry.key.written().unwrap_or_default();
                let key_line = entry.key.mark().line;
                let child = Self { key_line, ..Self::within(entry.value, depth - 1) };
                match *index.entry(key).or_insert(entries.len()) {
                    at if at < entries.len() => entries[at].1 = child,
                    _ => entries.push((key.into(), child)),
                }
            });
            Body::Map(entries)
        } else {
            let text = value.written().unwrap_or_default();
            Body::Scalar(text.into(), value.scalar().unwrap_or(Scalar::Null))
        };
        Self::new(value.mark().line, body)
    }

    /// The documents of a YAML or JSON text, but for the empty ones.
    pub fn parse(text: &str) -> Result<Vec<Self>, Diagnostic> {
        struct All(Vec<Doc>);
        impl Sink for All {
            fn item(&mut self, _: Value<'_>, _: Option<Value<'_>>) -> bool {
                false
            }

            fn document(&mut self, root: Value<'_>) {
                self.0.extend((!root.is_null()).then(|| Doc::of(root)));
            }
        }
        let mut all = All(Vec::new());
        yaml::parse(text, &mut all).map(|()| all.0)
    }

    /// The objects of a text, with those of its lists. A broken text has none.
    pub fn objects(text: &str) -> Vec<Self> {
        let unlisted = |doc: Self| match doc.get("items") {
            Some(items) => items.items().to_vec(),
            None => vec![doc],
        };
        Self::parse(text).unwrap_or_default().into_iter().flat_map(unlisted).collect()
    }

    /// Null is the same as absent.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let (_, value) = self.entries().iter().find(|it| it.0 == key)?;
        (!matches!(value.body, Body::Scalar(_, Scalar::Null))).then_some(value)
    }

    /// `path` is keys with dots between them.
    pub fn at(&self, path: &str) -> Option<&Self> {
        path.split('.').try_fold(self, Self::get)
    }

    pub fn text_at(&self, path: &str) -> Option<&str> {
        self.at(path)?.text()
    }

    pub fn items_at(&self, path: &str) -> &[Self] {
        self.at(path).map_or(&[], Self::items)
    }

    pub fn text(&self) -> Option<&str> {
        if let Body::Scalar(text, _) = &self.body { Some(text) } else { None }
    }

    pub fn items(&self) -> &[Self] {
        if let Body::List(items) = &self.body { items } else { &[] }
    }

    pub fn entries(&self) -> &[(String, Self)] {
        if let Body::Map(entries) = &self.body { entries } else { &[] }
    }

    /// Visits itself and all that it holds, each with the nearest key above it.
    pub fn visit<'d>(&'d self, key: &'d str, see: &mut impl FnMut(&'d str, &'d Self)) {
        see(key, self);
        self.items().iter().for_each(|item| item.visit(key, see));
        self.entries().iter().for_each(|(key, value)| value.visit(key, see));
    }

    pub fn json(&self) -> serde_json::Value {
        match &self.body {
            Body::Scalar(_, Scalar::Null) => serde_json::Value::Null,
            Body::Scalar(_, Scalar::Bool(flag)) => (*flag).into(),
            Body::Scalar(_, Scalar::Integer(number)) => (*number).into(),
            Body::Scalar(text, Scalar::Float | Scalar::Text) => text.as_str().into(),
            Body::List(items) => items.iter().map(Self::json).collect(),
            Body::Map(entries) => {
                entries.iter().map(|(key, it)| (key.clone(), it.json())).collect()
            }
        }
    }
}
