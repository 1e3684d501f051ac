//! What is wrong with the input, where, and what to do about it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;
use weir_model::{Location, Name};

use crate::syntax::Mark;

/// An error or a warning. Its texts hold no control characters, so they are safe to print.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problem {
    /// Nowhere if the problem is with a whole file or a live object. The message then names it.
    pub location: Location,
    /// In characters, from 1.
    pub column: Option<u32>,
    pub message: String,
    pub help: Option<String>,
    pub excerpt: Option<Box<Excerpt>>,
    pub slip: Slip,
    pub culprit: Option<Arc<Culprit>>,
}

/// The sort of mistake that a warning is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Slip {
    #[default]
    InvalidValue,
    UnknownField,
    Overwritten,
    /// No mistake: it is valid, and Weir cannot follow it. A check of its own reports that.
    Unsupported,
    /// The object keeps it as a [`Caveat`](weir_model::Caveat), which `check` reports.
    Caveat,
}

/// The object that a warning is about.
#[derive(Debug, PartialEq, Eq)]
pub struct Culprit {
    /// `Kind/namespace/name`.
    pub object: String,
    /// The checks that its annotation `weir.dev/ignore` names.
    pub silenced: Vec<Name>,
}

/// The decoded source line of a [`Problem`], or a part of it if it is long.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Excerpt {
    pub line: String,
    /// The bytes of `line` to underline.
    pub span: Range<usize>,
}

impl Problem {
    pub fn new(message: impl AsRef<str>) -> Self {
        Self { message: printable(message.as_ref()), ..Self::default() }
    }

    pub fn help(self, help: impl AsRef<str>) -> Self {
        Self { help: Some(printable(help.as_ref())), ..self }
    }

    pub fn at(self, location: Location) -> Self {
        Self { location, ..self }
    }

    pub(crate) fn about(self, culprit: &Arc<Culprit>) -> Self {
        Self { culprit: Some(culprit.clone()), ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.location.file().is_some() {
            write!(f, "{}: ", self.location)?;
        }
        f.write_str(&self.message)?;
        self.help.as_ref().map_or(Ok(()), |help| write!(f, "\nhelp: {help}"))
    }
}

impl std::error::Error for Problem {}

/// The problems, one or more, that keep the input from being read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.iter().join("\n"))]
pub struct Errors(pub Vec<Problem>);

impl From<Problem> for Errors {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

/// A problem as the parsers and decoders see it, before it is tied to a file or a live object.
#[derive(Clone, Debug)]
pub(crate) struct Diagnostic {
    pub mark: Mark,
    pub message: String,
    pub help: Option<String>,
    pub slip: Slip,
}

impl Diagnostic {
    pub fn new(mark: Mark, message: impl Into<String>) -> Self {
        Self { mark, message: message.into(), help: None, slip: Slip::default() }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    pub fn in_file(self, file: &Arc<str>, text: &str) -> Problem {
        Problem {
            location: Location::new(file.clone(), self.mark.line),
            column: Some(self.mark.column),
            message: printable(&self.message),
            help: self.help.as_deref().map(printable),
            excerpt: Some(Box::new(Excerpt::around(text, self.mark.offset as usize))),
            slip: self.slip,
            culprit: None,
        }
    }
}

impl Excerpt {
    /// How many bytes are kept on each side. JSON can be one line of many megabytes.
    const REACH: usize = 160;

    fn around(text: &str, offset: usize) -> Self {
        let at = text.floor_char_boundary(offset);
        let before = &text[text.floor_char_boundary(at.saturating_sub(Self::REACH))..at];
        let after = &text[at..text.floor_char_boundary(at + Self::REACH)];
        let before = printable(before.rsplit('\n').next().unwrap_or_default());
        let after = printable(after.split('\n').next().unwrap_or_default());
        let word = after.split([' ', ',', ']', '}']).next().unwrap_or_default();
        let span = before.len()..before.len() + word.trim_end_matches(':').len();
        Self { line: before + &after, span }
    }
}

/// Whether a terminal might obey `c` rather than show it.
pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// A user's text for a message: in backquotes, and cut short if it is long.
pub(crate) fn quoted(text: &str) -> String {
    match text.floor_char_boundary(80) {
        0 => "an empty string".into(),
        end if end < text.len() => format!("`{}…`", &text[..end]),
        _ => format!("`{text}`"),
    }
}
