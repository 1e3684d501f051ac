//! A stream of YAML documents into trees.

use std::collections::HashMap;

use granit_parser::{ErrorKind, Event, Marker, Parser, ScalarStyle, ScanError};

use super::builder::{Builder, Sink, too_deep};
use super::tree::{Mark, Shape};
use crate::problem::Diagnostic;

/// The aliases of a file may stand for this many values, and for this many more per value written.
const ALIAS_ALLOWANCE: u64 = 1_000_000;
const ALIAS_RATIO: u64 = 20;

pub fn parse(text: &str, sink: &mut dyn Sink) -> Result<(), Diagnostic> {
    let options = granit_parser::options! { emit_comments: false };
    let mut tree = Builder::new(sink);
    let mut aliases = Aliases::default();
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) = event.map_err(|error| syntax_error(&error, text))?;
        let mark = mark(&span.start);
        let (shape, anchor) = match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let plain = match tag.as_ref().map(|tag| tag.core_suffix()) {
                    Some(suffix) => matches!(suffix, Some("int" | "float" | "bool" | "null")),
                    None => matches!(style, ScalarStyle::Plain { .. }),
                };
                (if plain { Shape::Plain(value) } else { Shape::Quoted(value) }, anchor_id)
            }
            Event::SequenceStart { anchor_id, .. } => (Shape::List { end: 0 }, anchor_id),
            Event::MappingStart { anchor_id, .. } => {
                (Shape::Map { end: 0, merges: false }, anchor_id)
            }
            Event::Alias { anchor_id, .. } => (Shape::Alias(aliases.expand(anchor_id, mark)?), 0),
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                aliases.end();
                tree.end();
                continue;
            }
            Event::DocumentStart { .. } => {
                aliases.anchors = HashMap::new();
                continue;
            }
            _ => continue,
        };
        aliases.begin(anchor, tree.nodes.len(), &shape);
        if anchor != 0 {
            tree.anchored = tree.nodes.len() + 1;
        }
        tree.push(mark, shape)?;
    }
    Ok(())
}

/// Counts what a reader would meet if every alias were written out.
#[derive(Default)]
struct Aliases {
    written: u64,
    repeated: u64,
    /// The anchor (or 0), the node and the count at the start, for each open collection.
    open: Vec<(usize, usize, u64)>,
    /// The node and the size of each anchor that has ended.
    anchors: HashMap<usize, (usize, u64)>,
}

impl Aliases {
    fn begin(&mut self, anchor: usize, node: usize, shape: &Shape<'_>) {
        self.open.push((anchor, node, self.written + self.repeated));
        self.written += 1;
        match shape {
            Shape::List { .. } | Shape::Map { .. } => {}
            Shape::Alias(_) | Shape::Substituted(_) | Shape::Unresolved(_) => self.end(),
            // A long string is copied at each use, so it counts as many values.
            Shape::Plain(text) | Shape::Quoted(text) => {
                self.written += text.len() as u64 / 64;
                self.end();
            }
        }
    }

    fn end(&mut self) {
        if let Some((anchor @ 1.., node, start)) = self.open.pop() {
            self.anchors.insert(anchor, (node, self.written + self.repeated - start));
        }
    }

    fn expand(&mut self, anchor: usize, mark: Mark) -> Result<usize, Diagnostic> {
        let &(node, size) = self.anchors.get(&anchor).ok_or_else(|| {
            Diagnostic::new(mark, "this alias is inside the value that it names")
                .help("an alias may name only a value that ends before it, in the same document")
        })?;
        self.repeated += size;
        if self.repeated > ALIAS_ALLOWANCE + ALIAS_RATIO * self.written {
            let message = format!("aliases expand this file by over {ALIAS_ALLOWANCE} values");
            return Err(Diagnostic::new(mark, message).help("nest fewer aliases inside each other"));
        }
        Ok(node)
    }
}

fn mark(marker: &Marker) -> Mark {
    Mark {
        line: marker.line() as u32,
        column: marker.col() as u32 + 1,
        offset: marker.byte_offset().unwrap_or(marker.index()) as u32,
    }
}

fn syntax_error(error: &ScanError, text: &str) -> Diagnostic {
    let mark = mark(error.marker());
    let cause = error.info();
    // The scanner looks ahead, so it can meet its own limit before the builder meets ours.
    if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) {
        return too_deep(mark);
    }
    // A mistake often shows only on the line after it.
    let near = Vec::from_iter(text.lines().skip(mark.line.saturating_sub(2) as usize).take(2));
    let help = if near.iter().any(|line| line.trim_start_matches(' ').starts_with('\t')) {
        "indent with spaces; YAML forbids tabs there"
    } else if near.iter().any(|line| line.contains('\u{a0}')) {
        "this line or the one before has no-break spaces, as web pages do; use plain spaces"
    } else if near.iter().any(|line| line.starts_with("```")) {
        "remove the Markdown fences around the manifest"
    } else if text.trim_start().starts_with("//") || text.trim_start().starts_with("/*") {
        "JSON has no comments, and those of YAML begin with `#`"
    } else {
        "check the indentation, quotes and brackets on this line and the ones before it"
    };
    Diagnostic::new(mark, format!("this is not valid YAML: {cause}")).help(help)
}
