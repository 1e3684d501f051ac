//! `weir convert`: Cilium's and Calico's policies as Kubernetes' own.

mod json;
mod text;

use std::process::ExitCode;

use anyhow::{Result, bail};
use ipnet::IpNet;
use weir_analysis::convert::convert;
use weir_input::files::{self, Source};
use weir_model::Kind;

use super::manifest;
use crate::args::{self, Format, InputArgs, OutputArgs, ReadingArgs, SettingsArgs};
use crate::input;
use crate::output::{self, problems, progress};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if all is converted and proven, 1 if a policy stays or is not proven, and 2 on bad input."
)]
pub struct Args {
    /// The ranges in which every node has its addresses, now and later [default: any address]
    #[arg(long, value_name = "CIDR[,CIDR]", value_delimiter = ',', value_parser = args::cidr)]
    node_cidr: Vec<IpNet>,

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
    if !args.input.policy_kinds.admits(Kind::NetworkPolicy) {
        bail!(
            "--policy-kinds must include kubernetes: the new policies take their names and places among those"
        );
    }
    progress::stage("Reading the input");
    let input::Input { cluster, summary, .. } = input::load(&args.input, &args.reading)?;
    if cluster.written_policies().next().is_none() {
        problems::caution(
            "the input holds no policy of Cilium's or Calico's",
            "check the path, and that a chart's policies are switched on",
        );
    }
    let settings = args.settings.settings();
    progress::stage("Writing policies");
    let conversion = convert(&cluster, &settings, &args.node_cidr);
    let written = match args.output.format {
        Format::Text => text::policies(&conversion),
        Format::Json => manifest::list(conversion.policies()).to_string(),
    };

    progress::stage("Proving them");
    // The proof is of the text, so that a slip in writing it cannot pass.
    let source = Source::new("<output>", written);
    let read = files::decode([&source], &args.input.namespace)?;
    if let Some(warning) = read.warnings.first() {
        bail!("a policy that was written does not read back cleanly: {warning}");
    }
    let proof = conversion.prove(&settings, read.objects);
    let is_proven = conversion.is_whole() && proof.holds() && summary.is_complete();

    text::report(&conversion, &proof);
    summary.warn();
    match args.output.format {
        Format::Text => {
            output::print(&text::heading(&conversion, &proof, is_proven, &args.node_cidr))?;
            output::print(&(summary.comment("# ") + &source.text))
        }
        Format::Json => {
            output::print_json(&summary.beside(json::list(&conversion, &proof, is_proven)))
        }
    }?;
    Ok(summary.exit(is_proven))
}
