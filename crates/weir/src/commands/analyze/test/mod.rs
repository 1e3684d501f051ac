//! `weir test`: every flow of every `FlowTest`, against the model.

mod check;
mod packets;

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Result, bail};
use serde::Serialize;
use weir_model::complete::add_twins;
use weir_model::trace::Step;
use weir_model::{Cluster, FlowTest};

use self::check::{Check, Failure, check_all, failed};
use crate::args::{Format, InputArgs, OutputArgs, ReadingArgs, SettingsArgs};
use crate::commands::lab::{Files, LabArgs, in_lab};
use crate::input;
use crate::output::{self, BAD, DOUBTFUL, GOOD, Pen, clean, count, trace};

#[derive(clap::Args)]
#[command(mut_group("lab", |group| group.requires("packets")))]
#[command(after_help = "Exits with 0 if every flow holds, 1 if one does not, and 2 on bad input.")]
pub struct Args {
    /// Check each flow with real packets too, in a lab; needs root
    #[arg(long)]
    packets: bool,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    reading: ReadingArgs,
    #[command(flatten)]
    settings: SettingsArgs,
    #[command(flatten)]
    lab: LabArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if args.input.files.is_empty() {
        bail!("a FlowTest is read from files; name them with -f");
    }
    let (input::Input { mut cluster, tests, mut summary, .. }, files) = match args.packets {
        true => {
            Files::load(&args.input, &args.reading).map(|(input, files)| (input, Some(files)))?
        }
        false => (input::load(&args.input, &args.reading)?, None),
    };
    add_twins(&mut cluster, FlowTest::queries(&tests));
    let mut checks =
        check_all(&cluster, &args.settings.settings(), &tests).inspect_err(|_| summary.warn())?;
    summary.narrow(|omission| {
        checks.iter().any(|it| input::could_change(omission, &cluster, &it.flows, &it.trace))
    });
    if let Some(files) = files {
        // Tests that set different ranges need agents with different flags.
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for check in &mut checks {
            groups.entry(&check.test.redirect_to_ip_ranges).or_default().push(check);
        }
        for (ranges, mut group) in groups {
            let mut settings = args.settings.clone();
            settings.redirect_to_ip_range.extend(ranges);
            let check = |lab: &_| packets::check(lab, &mut group);
            if let Err(interrupted) = in_lab(cluster.clone(), &files, &args.lab, &settings, check)?
            {
                return Ok(interrupted);
            }
        }
    }
    match args.output.format {
        Format::Text => {
            output::print(&text(Pen::of(&std::io::stdout()), &checks, tests.len(), &summary))
        }
        Format::Json => output::print_json(&summary.beside(json(&cluster, &checks))),
    }?;
    Ok(summary.exit(failed(&checks).count() == 0))
}

fn text(pen: Pen, checks: &[Check], tests: usize, summary: &input::Summary) -> String {
    let mut text = String::new();
    for Check { expectation, trace, failures, .. } in failed(checks) {
        let (location, flow) = (&expectation.location, trace::heading(&expectation.query));
        for Failure { expected, got } in failures {
            let line = clean(format_args!("{location}: {flow}: expected {expected}, got {got}"));
            text += &format!("{} {line}\n", pen.paint(BAD, "FAIL"));
        }
        text += &trace::steps(pen, &trace.steps);
        text.push('\n');
    }
    for Check { expectation, trace, .. } in checks.iter().filter(|it| it.failures.is_empty()) {
        let (location, flow) = (&expectation.location, trace::heading(&expectation.query));
        for guess in trace.steps.iter().filter(|step| step.topic == Step::MADE_UP) {
            let line = clean(format_args!("{location}: {flow}: {}", guess.text));
            text += &format!("{} {line}\n", pen.paint(DOUBTFUL, "note"));
        }
    }
    let all = format!("{} in {}", count(checks.len(), "flow"), count(tests, "FlowTest"));
    text += &summary.text();
    match failed(checks).count() {
        0 if !summary.is_complete() => {
            format!("{text}{}: {all}\n", pen.paint(DOUBTFUL, "not proven"))
        }
        0 => format!("{text}{}: {all}\n", pen.paint(GOOD, "ok")),
        failed => format!("{text}{}: {failed} of {all}\n", pen.paint(BAD, "failed")),
    }
}

#[derive(Serialize)]
struct Json<'a> {
    passed: usize,
    failed: usize,
    flows: Vec<FlowJson<'a>>,
}

#[derive(Serialize)]
struct FlowJson<'a> {
    test: &'a str,
    file: Option<&'a str>,
    line: Option<u32>,
    from: String,
    to: String,
    /// `None` where a headless Service has no pod, so that nothing is sent.
    node: Option<&'a str>,
    passed: bool,
    failures: &'a [Failure],
    #[serde(flatten)]
    got: trace::Json<'a>,
}

fn json<'a>(cluster: &Cluster, checks: &'a [Check]) -> Json<'a> {
    let flows = checks.iter().map(|Check { test, expectation, flows, trace, failures }| FlowJson {
        test: &test.name,
        file: expectation.location.file(),
        line: expectation.location.line(),
        from: expectation.query.from.to_string(),
        to: expectation.query.to.to_string(),
        node: flows.first().map(|flow| flow.node.as_str()),
        passed: failures.is_empty(),
        failures,
        got: trace::json(cluster, trace),
    });
    let failed = failed(checks).count();
    Json { passed: checks.len() - failed, failed, flows: flows.collect() }
}
