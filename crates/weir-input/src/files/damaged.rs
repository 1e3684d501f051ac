//! What can be told of a text that does not parse, from its lines alone.

use std::ops::Range;

use crate::decode::{KINDS, unread};

/// What the objects of a text could do, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Weight {
    /// There is no object in it.
    None,
    Harmless,
    /// It would be left out even if it were whole.
    Unread,
    Deciding,
}

/// The bytes of each YAML document. No scalar may hold a line that begins with `---`.
pub(super) fn documents(text: &str) -> Vec<Range<usize>> {
    let (mut starts, mut at) = (vec![0], 0);
    for line in text.split_inclusive('\n') {
        let rest = line.strip_prefix("---");
        if at > 0 && rest.is_some_and(|it| it.is_empty() || it.starts_with([' ', '\n', '\t'])) {
            starts.push(at);
        }
        at += line.len();
    }
    starts.push(at);
    starts.windows(2).map(|it| it[0]..it[1]).collect()
}

/// The values of a key, at the top level or at any.
fn values<'t>(text: &'t str, key: &'t str, nested: bool) -> impl Iterator<Item = &'t str> {
    text.lines().filter_map(move |line| {
        let line = if nested { line.trim_start_matches([' ', '\t', '-']) } else { line };
        let value = line.strip_prefix(key)?.strip_prefix(':')?;
        Some(value.split(" #").next()?.trim().trim_matches(['"', '\'']))
    })
}

pub(super) fn weight(text: &str) -> Weight {
    documents(text)
        .into_iter()
        .map(|range| weight_of_one(&text[range]))
        .max()
        .unwrap_or(Weight::None)
}

fn weight_of_one(text: &str) -> Weight {
    let groups = Vec::from_iter(values(text, "apiVersion", false).map(unread::group));
    let weigh = |kind: &str| {
        let is_name = !kind.is_empty() && kind.chars().all(|c| c.is_ascii_alphanumeric());
        let is_read = KINDS.iter().any(|row| row.name.eq_ignore_ascii_case(kind));
        if is_read || !is_name || kind.ends_with("List") {
            Weight::Deciding
        } else if groups
            .iter()
            .any(|it| unread::is_policy(it, kind) || unread::is_release(it, kind))
            || groups.iter().any(|it| it.contains('.') && !it.ends_with(".k8s.io"))
                && (text.contains("NetworkPolicy") || text.contains("containers:"))
        {
            Weight::Unread
        } else {
            Weight::Harmless
        }
    };
    match values(text, "kind", false).map(weigh).max() {
        // A fault may have run two objects together, or indented the second.
        Some(Weight::Harmless)
            if values(text, "kind", true).any(|it| it.ends_with("NetworkPolicy")) =>
        {
            Weight::Unread
        }
        Some(weight) => weight,
        None if may_be_manifest(text) => Weight::Deciding,
        None => Weight::None,
    }
}

pub(super) fn may_be_manifest(text: &str) -> bool {
    text.contains("apiVersion") || text.contains("kind") && text.contains("metadata")
}

/// Whether a text is blank, or has content that stops before any object is named.
pub(super) fn is_stub(text: &str) -> bool {
    let is_filler = |line: &str| matches!(line, "" | "---" | "[]" | "{}") || line.starts_with('#');
    let content = || text.lines().map(str::trim).filter(|line| !is_filler(line));
    let names_something = |line: &str| line.contains("name") || line.contains("items");
    text.trim().is_empty() || content().next().is_some() && !content().any(names_something)
}
