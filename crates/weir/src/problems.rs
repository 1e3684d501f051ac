//! Errors and warnings on standard error.

use std::io::Write;

use weir_model::Place;

use crate::output::{BAD, Pen, clean};

/// Errors that were found after the files were read.
#[derive(Debug)]
pub struct Placed(pub Vec<(Place, String)>);

impl std::fmt::Display for Placed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().try_for_each(|(place, message)| writeln!(f, "{place}: {message}"))
    }
}

pub fn report(error: &anyhow::Error) {
    let mut stderr = std::io::stderr();
    let label = Pen::of(&stderr).paint(BAD, "error");
    // There is nowhere left to report a failure to.
    let _ = writeln!(stderr, "{label}: {}", clean(format_args!("{error:#}")));
}
