//! `weir check`: finds mistakes.

mod sarif;
mod text;

use std::process::ExitCode;

use anyhow::Result;
use clap::ValueEnum;
use serde_json::json;
use weir_analysis::check::{Finding, Options, Severity, check, fold};

use crate::args::{InputArgs, SettingsArgs};
use crate::input;
use crate::output::{self, Pen, problems, progress};

#[derive(clap::Args)]
#[command(after_help = "\
To silence checks on one object, annotate it: weir.dev/ignore: dns-blocked,split-peer

Exits with 0 if there is no error or warning, 1 if there is one, and 2 on bad input.")]
pub struct Args {
    /// The output format
    #[arg(short = 'o', long = "output", value_enum, default_value_t = Format::Text)]
    format: Format,

    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    settings: SettingsArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    Sarif,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    progress::stage("Reading the input");
    let (cluster, declarations, sources) = input::load_with_sources(&args.input)?;
    if cluster.policies().next().is_none()
        && cluster.services().next().is_none()
        && cluster.redirects().next().is_none()
    {
        problems::caution(
            "the input holds no policy and no Service",
            "check the path, and that a chart's policies are switched on",
        );
    }
    progress::stage("Checking");
    let findings =
        fold(check(&cluster, &declarations, &args.settings.settings(), &Options::default()));
    match args.format {
        Format::Text => {
            output::print(&text::draw(Pen::of(&std::io::stdout()), &findings, &sources))
        }
        Format::Json => {
            output::print_json(&json!({"findings": Vec::from_iter(findings.iter().map(json))}))
        }
        Format::Sarif => output::print_json(&sarif::log(&findings)),
    }?;
    Ok(if findings.iter().all(|it| it.severity == Severity::Note) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn json(finding: &Finding) -> serde_json::Value {
    json!({
        "rule": finding.check.name(),
        "severity": finding.severity.name(),
        "object": finding.object,
        "file": finding.location.file(),
        "line": finding.location.line(),
        "message": whole_message(finding),
        "help": finding.help,
        "count": 1 + finding.repeats.len(),
        "others": Vec::from_iter(finding.repeats.iter().map(|it| json!({
            "object": it.object,
            "file": it.location.file(),
            "line": it.location.line(),
            "message": whole_message(it),
        }))),
    })
}

/// With the fix, for readers that show one text only.
fn whole_message(finding: &Finding) -> String {
    let (message, help) = (&finding.message, &finding.help);
    if help.contains('\n') { message.clone() } else { format!("{message}; {help}") }
}
