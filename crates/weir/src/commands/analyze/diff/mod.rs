//! `weir diff`: what a change opens, closes and reroutes.

mod args;
mod git;
mod json;
mod sides;
mod text;

use std::process::ExitCode;

use anyhow::{Result, bail};
use weir_analysis::diff::diff;

use self::args::Format;
use crate::output::{self, Pen, problems, progress};

pub use args::Args;

const UNSURE: &str = "Not known: what was read allows the same connections, but not all was read.";

pub fn run(args: &Args) -> Result<ExitCode> {
    let ([old, new], summary) = sides::load(args)?;
    progress::stage("Comparing the two sides");
    let settings = args.settings.settings();
    let diff = diff(&old, &new, &settings);
    if !diff.complete {
        let problem =
            "the selectors overlap in too many ways to compare them for all pods that could exist";
        if diff.is_empty() {
            bail!(
                "{problem}\nNothing changes between the workloads in the input. Compare a smaller change."
            );
        }
        problems::caution(
            problem,
            "the answer is whole only for the workloads in the input; compare a smaller change",
        );
    }
    let is_unsure = diff.is_empty() && !summary.is_complete();
    let pen = Pen::of(&std::io::stdout());
    match args.format {
        Format::Text if is_unsure => output::print(&format!("{UNSURE}\n{}", summary.text())),
        Format::Markdown if is_unsure => {
            output::print(&format!("### Network changes\n\n{UNSURE}\n{}", summary.markdown()))
        }
        Format::Text => output::print(&(text::plain(pen, &diff, args.all) + &summary.text())),
        Format::Markdown => output::print(&(text::markdown(&diff, args.all) + &summary.markdown())),
        Format::Json => output::stream(|out| json::write(out, &diff, &summary.json())),
    }?;
    Ok(summary.exit(diff.is_empty()))
}
