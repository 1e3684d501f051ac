//! `weir check`: finds mistakes.

mod sarif;
mod selection;
mod slips;
mod text;

use std::process::ExitCode;

use anyhow::Result;
use clap::ValueEnum;
use indexmap::IndexMap;
use serde_json::json;
use weir_analysis::check::{Finding, check, fold};
use weir_input::cluster::BlockingClient;
use weir_input::files::Source;
use weir_input::repository::Repository;
use weir_model::some_of;

use self::selection::SelectionArgs;
use crate::args::{InputArgs, ReadingArgs, SettingsArgs};
use crate::input::{self, Input, Setup, Summary};
use crate::output::{self, Pen, problems, progress};

#[derive(clap::Args)]
#[command(after_help = "\
To silence checks on one object, annotate it: weir.dev/ignore: dns-blocked,split-peer

Exits with 0 if there is no error or warning, 1 if there is one or something is left out, and 2 on bad input.")]
pub struct Args {
    /// The output format
    #[arg(short = 'o', long = "output", value_enum, default_value_t = Format::Text)]
    format: Format,

    /// Only print a value for --overlay for each cluster that the input's overlays describe
    #[arg(long)]
    list_overlays: bool,

    #[command(flatten)]
    selection: SelectionArgs,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    reading: ReadingArgs,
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
    let setup = &Setup::of(&args.input, &args.reading)?;
    if args.list_overlays {
        return list_overlays(args, setup);
    }
    let (selection, settings) = (args.selection.with(&setup.config)?, args.settings.settings());
    let (mut findings, mut summary, mut has_subject) = (Vec::new(), Summary::default(), false);
    let sources = for_each_cluster(args, setup, |input, overlays| {
        progress::stage("Checking");
        let cluster = &input.cluster;
        has_subject |= cluster.policies().next().is_some()
            || cluster.written_policies().next().is_some()
            || cluster.services().next().is_some()
            || cluster.redirects().next().is_some();
        let found = check(cluster, &input.declarations, &settings, &selection.options);
        let found = found.into_iter().chain(slips::findings(&input.warnings));
        findings.extend(found.map(|it| (it, overlays.to_owned())));
        summary.join(input.summary);
    })?;
    if !has_subject {
        problems::caution(
            "the input holds no policy and no Service",
            "check the path, and that a chart's policies are switched on",
        );
    }
    findings.retain(|it| !selection.disabled.contains(&it.0.check));
    let findings = fold(with_overlays(findings));
    match args.format {
        Format::Text => {
            output::print(&text::draw(Pen::of(&std::io::stdout()), &findings, &sources, &summary))
        }
        Format::Json => output::print_json(
            &summary.beside(json!({"findings": Vec::from_iter(findings.iter().map(json))})),
        ),
        Format::Sarif => output::print_json(&sarif::log(&findings, &summary)),
    }?;
    Ok(summary
        .exit(findings.iter().all(|it| selection.fail_on.is_none_or(|least| it.severity > least))))
}

/// Takes overlays that are alternatives in turn, each with its name. Returns the texts that
/// locations point into.
fn for_each_cluster(
    args: &Args,
    setup: &Setup,
    mut visit: impl FnMut(Input, &str),
) -> Result<Vec<Source>> {
    progress::stage("Reading the input");
    if args.input.files.is_empty() {
        let connection = input::connection(&args.input);
        let mut input = Input::of_cluster(input::live(&connection, setup)?, setup);
        let (declarations, warnings) = BlockingClient::new(&connection)?.declarations();
        input.declarations = declarations;
        input.warnings.extend(warnings);
        visit(input, "");
        return Ok(Vec::new());
    }
    let repository = Repository::read(&args.input.files, &setup.options, None)?;
    let decoder = input::open(&repository, setup)?;
    for choice in decoder.overlays.choices(&setup.overlays) {
        let reading = decoder.decode(&choice)?;
        input::refuse_empty(&reading, "the input")?;
        visit(Input::of_files(reading, setup), &choice.names.join(" with "));
    }
    Ok(repository.into_sources())
}

/// A finding that several overlays have is one, and says which they are, since its place may be in
/// a base that they share.
fn with_overlays(findings: Vec<(Finding, String)>) -> Vec<Finding> {
    let mut all = IndexMap::<_, (Finding, Vec<String>)>::new();
    for (it, overlay) in findings {
        let id = (it.check, it.object.clone(), it.location.to_string(), it.message.clone());
        all.entry(id)
            .or_insert((it, Vec::new()))
            .1
            .extend((!overlay.is_empty()).then_some(overlay));
    }
    let named = |(mut finding, mut overlays): (Finding, Vec<String>)| {
        overlays.dedup();
        if !overlays.is_empty() {
            finding.message += &format!(" (in {})", some_of(overlays, 3));
        }
        finding
    };
    all.into_values().map(named).collect()
}

fn list_overlays(args: &Args, setup: &Setup) -> Result<ExitCode> {
    let repository = Repository::read(&args.input.files, &setup.options, None)?;
    let choices = input::open(&repository, setup)?.overlays.choices(&setup.overlays);
    let lines =
        choices.iter().filter(|it| !it.names.is_empty()).map(|it| it.names.join(",") + "\n");
    output::print(&String::from_iter(lines)).map(|()| ExitCode::SUCCESS)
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
