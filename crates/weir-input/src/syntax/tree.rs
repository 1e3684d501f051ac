//! The nodes of the flat tree.

use std::borrow::Cow;

/// A position in a text. Lines and columns count from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub line: u32,
    pub column: u32,
    /// In bytes.
    pub offset: u32,
}

#[derive(Debug)]
pub(super) struct Node<'s> {
    pub(super) mark: Mark,
    pub(super) shape: Shape<'s>,
}

/// A collection's children follow it, up to the index `end`. In a map, keys and values alternate.
#[derive(Clone, Debug)]
pub(super) enum Shape<'s> {
    /// Unquoted, so its spelling decides its type.
    Plain(Cow<'s, str>),
    Quoted(Cow<'s, str>),
    /// It held variables, and its spelling now decides its type.
    Substituted(Cow<'s, str>),
    /// It holds a variable that has no value.
    Unresolved(Cow<'s, str>),
    List {
        end: usize,
    },
    Map {
        end: usize,
        merges: bool,
    },
    /// The index of an earlier, finished node that is no alias itself.
    Alias(usize),
}
