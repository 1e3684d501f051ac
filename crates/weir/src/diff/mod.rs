//! `weir diff`: what a change opens, closes and reroutes.

mod git;
mod json;
mod sides;
mod text;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::ValueEnum;
use weir_analysis::diff::{Cause, Effect, Side, diff};

use crate::args::SettingsArgs;
use crate::output::{self, Pen};
use crate::{problems, progress};

const SIDES: &str = "\
Each side is one of these, or several with commas between them:
  PATH            a file, a folder, or - for standard input
  git:REV[:PATH]  PATH, by default the current folder, as that revision has it
  live[:CONTEXT]  the live cluster

Exits with 0 if there is no difference, 1 if there is one, and 2 on bad input.";

#[derive(clap::Args)]
#[command(after_help = SIDES)]
pub struct Args {
    /// The state before the change
    old: String,

    /// The state after it
    new: String,

    /// Shorten no list
    #[arg(long)]
    all: bool,

    /// The form of the answer
    #[arg(short = 'o', long = "output", value_enum, default_value_t = Format::Text)]
    format: Format,

    /// A file, a folder or - to add to both sides; repeatable
    #[arg(short = 'f', long = "filename", value_name = "PATH")]
    files: Vec<PathBuf>,

    /// The namespace of objects that name none
    #[arg(short, long, value_name = "NS", default_value = "default")]
    namespace: String,

    /// The kubeconfig of the live cluster [default: as kubectl finds it]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig context to use
    #[arg(long, value_name = "NAME")]
    context: Option<String>,

    #[command(flatten)]
    settings: SettingsArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    #[value(alias = "md")]
    Markdown,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let [old, new] = sides::load(args)?;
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
    match args.format {
        Format::Text => output::print(&text::plain(Pen::of(&std::io::stdout()), &diff, args.all)),
        Format::Markdown => output::print(&text::markdown(&diff, args.all)),
        Format::Json => output::stream(|out| json::write(out, &diff)),
    }?;
    Ok(if diff.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn cause_words(effect: &Effect) -> String {
    match (&effect.cause, effect.side) {
        (Cause::Policy(line), Side::New) => line.words(),
        (Cause::Policy(line), Side::Old) => format!("what was {}", line.words()),
        (Cause::Workload(key), Side::New) => format!("the new workload {key}"),
        (Cause::Workload(key), Side::Old) => format!("the removal of {key}"),
        (Cause::Placement, _) => "a change in the nodes or address families of pods".into(),
    }
}
