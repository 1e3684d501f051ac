//! A cursor into a tree. It sees through aliases and merge keys.

use super::Scalar;
use super::tree::{Mark, Node, Shape};

/// A value in the tree, seen through any YAML alias.
#[derive(Clone, Copy, Debug)]
pub struct Value<'t> {
    nodes: &'t [Node<'t>],
    index: usize,
}

/// One key of a map, with its value.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'t> {
    pub key: Value<'t>,
    pub value: Value<'t>,
    /// It came in through `<<`.
    pub merged: bool,
}

impl<'t> Value<'t> {
    pub(super) fn new(nodes: &'t [Node<'t>], index: usize) -> Self {
        match nodes[index].shape {
            Shape::Alias(index) => Self { nodes, index },
            _ => Self { nodes, index },
        }
    }

    pub(super) fn shape(self) -> &'t Shape<'t> {
        &self.nodes[self.index].shape
    }

    pub fn mark(self) -> Mark {
        self.nodes[self.index].mark
    }

    pub fn is_map(self) -> bool {
        matches!(self.shape(), Shape::Map { .. })
    }

    pub fn is_list(self) -> bool {
        matches!(self.shape(), Shape::List { .. })
    }

    pub fn is_null(self) -> bool {
        matches!(self.shape(), Shape::Plain(text) | Shape::Substituted(text) if Scalar::is_null(text))
    }

    pub fn is_substituted(self) -> bool {
        matches!(self.shape(), Shape::Substituted(_))
    }

    pub fn is_unresolved(self) -> bool {
        matches!(self.shape(), Shape::Unresolved(_))
    }

    /// The text of a scalar, whatever its type.
    pub fn written(self) -> Option<&'t str> {
        match self.shape() {
            Shape::Plain(text) | Shape::Quoted(text) => Some(text),
            Shape::Substituted(text) | Shape::Unresolved(text) => Some(text),
            _ => None,
        }
    }

    pub fn scalar(self) -> Option<Scalar> {
        match self.shape() {
            Shape::Plain(text) | Shape::Substituted(text) => Some(Scalar::of(text)),
            Shape::Quoted(_) | Shape::Unresolved(_) => Some(Scalar::Text),
            _ => None,
        }
    }

    /// The items of a list; the keys and values of a map.
    pub fn children(self) -> impl Iterator<Item = Self> {
        let end_of = move |index: usize| match self.nodes[index].shape {
            Shape::List { end } | Shape::Map { end, .. } => end,
            _ => index + 1,
        };
        let (mut next, end) = (self.index + 1, end_of(self.index));
        std::iter::from_fn(move || {
            let child = (next < end).then(|| Self::new(self.nodes, next))?;
            next = end_of(next);
            Some(child)
        })
    }

    fn pairs(self, merged: bool) -> impl Iterator<Item = Entry<'t>> {
        let mut children = self.children();
        std::iter::from_fn(move || {
            Some(Entry { key: children.next()?, value: children.next()?, merged })
        })
    }

    /// Visits the entries of a map. Of two with one key, the later one counts.
    ///
    /// As in kubectl, and unlike the YAML specification, `<<` overrides the keys written before it.
    pub fn for_each_entry(self, mut visit: impl FnMut(Entry<'t>)) {
        match self.shape() {
            Shape::Map { merges: false, .. } => self.pairs(false).for_each(visit),
            Shape::Map { merges: true, .. } => {
                // A chain of merges can be longer than the call stack is deep.
                let mut stack = vec![self.pairs(false)];
                while let Some(pairs) = stack.last_mut() {
                    match pairs.next() {
                        None => drop(stack.pop()),
                        Some(entry) if !entry.merges() => visit(entry),
                        Some(Entry { value, .. }) if value.is_map() => {
                            stack.push(value.pairs(true))
                        }
                        // The first of several maps wins, so it is visited last.
                        Some(Entry { value, .. }) => {
                            stack.extend(value.children().map(|map| map.pairs(true)))
                        }
                    }
                }
            }
            _ => {}
        }
    }

    /// The value of a map's key. It may be null.
    pub fn get(self, key: &str) -> Option<Self> {
        let mut found = None;
        self.for_each_entry(|entry| {
            if entry.key.written() == Some(key) {
                found = Some(entry.value);
            }
        });
        found
    }
}

impl Entry<'_> {
    fn merges(self) -> bool {
        matches!(self.key.shape(), Shape::Plain(key) if key == "<<")
            && (self.value.is_map()
                || self.value.is_list() && self.value.children().all(Value::is_map))
    }
}
