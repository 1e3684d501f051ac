//! The flags of the benchmarks.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand, ValueEnum, value_parser};

use crate::forms::Form;
use crate::load;

#[derive(Parser)]
#[command(bin_name = "./dev bench", about = "Measures weir beside kube-proxy")]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub(super) struct Args {
    /// What to measure [default: all]
    pub(super) sections: Vec<Section>,

    /// The binary to measure [default: the `weir` beside this program]
    #[arg(long, value_name = "FILE")]
    weir: Option<PathBuf>,

    /// Another build, such as the last release, to compare the packet rates with in the same run
    #[arg(long, value_name = "FILE")]
    pub(super) baseline: Option<PathBuf>,

    /// How many Services there are [default: 10 to 30000 for control, 1000 for rates]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(2..=100_000))]
    pub(super) services: Option<u32>,

    /// Endpoints of each Service
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=50))]
    pub(super) endpoints: u32,

    /// Source ranges of the load balancer
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..=10_000))]
    pub(super) ranges: u32,

    /// How many turns each proxy takes [default: 5 for control and analysis, 31 for rates]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    pub(super) rounds: Option<u32>,

    /// Only this part of the analysis; repeatable [default: all]
    #[arg(long, value_enum)]
    pub(super) part: Vec<Part>,

    /// How many generated clusters with Calico's policies the analysis compares
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u64).range(1..=100_000))]
    pub(super) seeds: u64,

    /// How long one turn at a packet rate lasts
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u64).range(10..=10_000))]
    pub(super) millis: u64,

    /// Measure only the packet rates that have this in their names
    #[arg(long, value_name = "TEXT")]
    pub(super) only: Option<String>,

    /// The other rules on the nodes, for each of which the packet rates get a table
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "none,flannel,firewall"
    )]
    pub(super) rules: Vec<Rules>,

    /// Whose kinds the policies are written in, for each of which they get a table
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "kubernetes,cilium,calico"
    )]
    pub(super) forms: Vec<Form>,

    /// Where to draw the control figures against the number of Services
    #[arg(long, value_name = "FILE.svg")]
    pub(super) plot: Option<PathBuf>,

    #[command(subcommand)]
    pub(super) inside: Option<Inside>,
}

/// A part of the section `analysis`.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Part {
    /// Many workloads, beside network-config-analyzer
    Workloads,
    /// Many ipBlocks
    Blocks,
    /// Generated Calico policies, against network-config-analyzer's answers
    Calico,
}

impl Args {
    pub(super) fn weir(&self) -> Result<PathBuf> {
        let beside = std::env::current_exe()?.with_file_name("weir");
        existing(self.weir.as_ref().unwrap_or(&beside))
    }
}

pub(super) fn existing(program: &Path) -> Result<PathBuf> {
    program.canonicalize().with_context(|| format!("no {}", program.display()))
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Section {
    /// Cold start, memory, and the delay of a slice's change
    Control,
    /// Connections, round trips, packets and bytes a second
    Rates,
    /// 100,000 Services from files, and one Service of 10,000 endpoints
    Scale,
    /// One agent's share of 150,000 pods and 20,000 policies
    Policy,
    /// 10,000 Services, and one change, on the Open vSwitch datapath
    Ovs,
    /// `reach` and `diff` beside network-config-analyzer
    Analysis,
}

/// What this program is when it runs itself in the lab.
#[derive(Subcommand)]
pub(super) enum Inside {
    #[command(hide = true)]
    Load(load::End),
}

/// Each comes on top of those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Rules {
    /// Only the proxy's own
    None,
    /// Flannel's, which leave weir its short cut
    Flannel,
    /// Flannel's, and a firewall that drops by default
    Firewall,
}
