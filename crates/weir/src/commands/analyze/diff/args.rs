//! The flags of `weir diff`.

use std::path::PathBuf;

use clap::ValueEnum;

use crate::args::{ReadingArgs, SettingsArgs};

const SIDES: &str = "\
Each side is one of these, or several with commas between them:
  PATH            a file, a folder, or - for standard input
  git:REV[:PATH]  PATH, by default the current folder, as that revision has it
  live[:CONTEXT]  the live cluster

Exits with 0 if there is no difference, 1 if there is one or may be, and 2 on bad input.";

#[derive(clap::Args)]
#[command(after_help = SIDES)]
pub struct Args {
    /// The state before the change
    pub(super) old: String,

    /// The state after it
    pub(super) new: String,

    /// Print long lists in full
    #[arg(long)]
    pub(super) all: bool,

    /// The output format
    #[arg(short = 'o', long = "output", value_enum, default_value_t = Format::Text)]
    pub(super) format: Format,

    /// A file, a folder or - to add to both sides; repeatable
    #[arg(short = 'f', long = "filename", value_name = "PATH")]
    pub(super) files: Vec<PathBuf>,

    /// The namespace of objects that name none
    #[arg(short, long, value_name = "NS", default_value = "default")]
    pub(super) namespace: String,

    /// The kubeconfig of the live cluster [default: as kubectl finds it]
    #[arg(long, value_name = "FILE")]
    pub(super) kubeconfig: Option<PathBuf>,

    /// The kubeconfig context to use
    #[arg(long, value_name = "NAME")]
    pub(super) context: Option<String>,

    /// Whose kinds of policy count: any of kubernetes, cilium and calico
    #[arg(long, value_name = "NAME[,NAME]", default_value_t)]
    pub(super) policy_kinds: weir_input::PolicyKinds,

    /// The cluster's name in the selectors of Cilium's policies
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub(super) cilium_cluster_name: String,

    #[command(flatten)]
    pub(super) reading: ReadingArgs,
    #[command(flatten)]
    pub(super) settings: SettingsArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
    #[value(alias = "md")]
    Markdown,
}
