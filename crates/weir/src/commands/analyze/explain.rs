//! `weir explain`: one flow, step by step.

use std::process::ExitCode;

use anyhow::Result;
use weir_model::complete::add_twins;
use weir_model::trace::{Answer, ask};
use weir_model::{Name, Query, Source, Target, Verdict};

use crate::args::{Format, InputArgs, OutputArgs, ReadingArgs, SettingsArgs};
use crate::input::{self, Input, could_change};
use crate::output::{self, Pen, trace};

#[derive(clap::Args)]
#[command(after_help = "Exits with 0 if the flow is allowed, 1 if it is not, and 2 on bad input.")]
pub struct Args {
    /// NS/NAME (a pod or workload), node:NAME, or an IP address
    #[arg(long, value_name = "SOURCE")]
    from: Source,

    /// NS/NAME:PORT, svc:NS/NAME[:PORT], node:NAME:PORT, IP:PORT or [IPv6]:PORT; may end in /udp or /sctp
    #[arg(long, value_name = "TARGET")]
    to: Target,

    /// The node where outside traffic enters [default: the one that owns the target, else the first]
    #[arg(long, value_name = "NODE")]
    via: Option<Name>,

    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    reading: ReadingArgs,
    #[command(flatten)]
    settings: SettingsArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let Input { mut cluster, mut summary, .. } = input::load(&args.input, &args.reading)?;
    let query = Query { from: args.from.clone(), to: args.to.clone(), via: args.via.clone() };
    add_twins(&mut cluster, [&query]);
    let answer = ask(&cluster, &args.settings.settings(), &query);
    let Answer { trace, flows } = answer.inspect_err(|_| summary.warn())?;
    summary.narrow(|it| could_change(it, &cluster, &flows, &trace));
    let pen = Pen::of(&std::io::stdout());
    match args.output.format {
        Format::Text => output::print(&(trace::text(pen, &query, &trace) + &summary.text())),
        Format::Json => output::print_json(&summary.beside(trace::json(&cluster, &trace))),
    }?;
    Ok(summary.exit(trace.verdict == Verdict::Allow))
}
