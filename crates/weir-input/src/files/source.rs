//! A text to read objects from, and what its places are called.

use std::sync::Arc;

use weir_model::Location;

use super::text;
use super::walk::Found;
use crate::Problem;
use crate::places::Places;
use crate::problem::Diagnostic;

/// The text of one file, or what a renderer made of several.
#[derive(Debug)]
pub struct Source {
    /// What locations call it.
    pub name: Arc<str>,
    pub text: String,
    pub(crate) found: Found,
    /// Where the lines were written, if the text is rendered.
    pub(crate) places: Option<Box<Places>>,
}

impl Source {
    /// A text that is in no file.
    pub fn new(name: &str, text: String) -> Self {
        let found = Found { path: name.into(), named: true };
        Self { name: name.into(), text, found, places: None }
    }

    pub(crate) fn read(found: &Found) -> Result<Self, Problem> {
        Ok(Self {
            name: found.name(),
            text: text::read(found)?,
            found: found.clone(),
            places: None,
        })
    }

    /// Where one of its lines was written.
    pub(crate) fn locate(&self, line: u32, is_collection: bool) -> Location {
        match &self.places {
            Some(places) => places.get(line, is_collection),
            None => Location::new(self.name.clone(), line),
        }
    }

    pub(crate) fn problem(&self, diagnostic: Diagnostic) -> Problem {
        let line = diagnostic.mark.line;
        let problem = diagnostic.in_file(&self.name, &self.text);
        match &self.places {
            Some(places) => Problem {
                location: places.get(line, false),
                column: None,
                excerpt: None,
                ..problem
            },
            None => problem,
        }
    }
}
