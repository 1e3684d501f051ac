//! `weir flows`: what the Open vSwitch datapath would hold on one node.

use std::fmt::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};
use itertools::Itertools;
use weir_model::Name;
use weir_ovs::Listing;

use crate::args::{Format, InputArgs, OutputArgs, ReadingArgs, SettingsArgs};
use crate::input;
use crate::output::{self, BOLD, DIM, Pen, clean, problems};

#[derive(clap::Args)]
pub struct Args {
    /// The node whose bridge to print [default: the first node's]
    #[arg(long, value_name = "NAME")]
    node: Option<Name>,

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
    let input::Input { cluster, summary, .. } = input::load(&args.input, &args.reading)?;
    let node = match &args.node {
        None => cluster.nodes().next().context("the input has no node and no pod")?,
        Some(name) => cluster.node(name).with_context(|| {
            let some = cluster.nodes().take(5).map(|node| &node.name).join(", ");
            clean(format!("there is no node `{name}`; --node takes one such as {some}"))
        })?,
    };
    let listing = weir_ovs::list(&cluster, args.settings.settings(), node);
    for refusal in &listing.refused {
        problems::caution(refusal, "the ebpf datapath has it");
    }
    match args.output.format {
        Format::Text => {
            output::print(&(text(Pen::of(&std::io::stdout()), &listing) + &summary.comment("# ")))
        }
        Format::Json => output::print_json(&summary.beside(&listing)),
    }?;
    Ok(summary.exit(true))
}

/// The objects are in comments, as `ovs-ofctl` writes them.
fn text(pen: Pen, listing: &Listing) -> String {
    let flows = listing.flows.iter().map(|it| (it.table.as_str(), &it.flow, &it.serves));
    let groups = listing.groups.iter().map(|it| ("Groups", &it.group, &it.serves));
    let (mut text, mut last) = (format!("# The bridge of {}\n", clean(&listing.node)), "");
    for (heading, line, serves) in flows.chain(groups) {
        if std::mem::replace(&mut last, heading) != heading {
            let _ = writeln!(text, "\n{}", pen.paint(BOLD, format_args!("# {heading}")));
        }
        let serves = clean(serves.join(", "));
        let _ = writeln!(text, "{line}  {}", pen.paint(DIM, format_args!("# {serves}")));
    }
    text
}
