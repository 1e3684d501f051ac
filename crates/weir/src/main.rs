//! The command line: arguments in, text and an exit code out.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod args;
mod commands;
mod input;
mod manual;
mod output;
#[cfg(test)]
mod reference;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::args::environment;
use self::commands::analyze::{check, convert, diff, explain, flows, isolate, reach, test};
use self::commands::lab;
use self::commands::node::{agent, chart, cleanup, cni, doctor, monitor, status};
use self::output::problems::{self, BAD_INPUT};

/// Replaces kube-proxy and enforces network policy, in eBPF, and explains its verdicts.
#[derive(Parser)]
#[command(name = "weir", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Trace one flow through Services and policies, step by step
    Explain(explain::Args),
    /// Check every FlowTest in the input
    Test(test::Args),
    /// List every connection that policy allows
    Reach(reach::Args),
    /// Show what a change opens, closes and reroutes
    Diff(diff::Args),
    /// Find mistakes in policies and Services
    Check(check::Args),
    /// Write least-privilege NetworkPolicies from the flows that must work
    Isolate(isolate::Args),
    /// Rewrite Cilium's and Calico's policies as Kubernetes' own, and prove that nothing changes
    Convert(convert::Args),
    /// Print the OpenFlow tables that the ovs datapath would give a node
    Flows(flows::Args),
    /// Build the input as a sealed cluster of network namespaces, and run a command in it
    Lab(lab::Args),
    /// Check whether this node can run the agent
    Doctor(doctor::Args),
    /// Serve Services and enforce network policy on this node
    Agent(agent::Args),
    /// Ask the running agent what it serves
    Status(status::Args),
    /// Stream the verdicts of the running agent
    Monitor(monitor::Args),
    /// Remove all that an agent has installed
    Cleanup(cleanup::Args),
    /// The steps of the Helm chart's containers
    #[command(subcommand, hide = true)]
    Chart(chart::Step),
    /// Print the script that completes weir's commands in a shell
    #[command(alias = "completions")]
    Completion(manual::CompletionArgs),
    /// Write the man pages
    Man(manual::ManArgs),
}

fn command() -> clap::Command {
    manual::with_examples(Cli::command())
}

fn parse() -> Result<Cli, clap::Error> {
    let words: Vec<OsString> = std::env::args_os().collect();
    let name = words.first().and_then(|program| Path::new(program).file_name());
    let is_plugin = name.is_some_and(|name| name == "kubectl-weir");
    let command = command().bin_name(if is_plugin { "kubectl weir" } else { "weir" });
    Cli::from_arg_matches(&environment::parse(&command, &words)?)
}

fn main() -> ExitCode {
    if let Some(command) = std::env::var_os("CNI_COMMAND").filter(|command| !command.is_empty()) {
        return cni::run(&command.to_string_lossy());
    }
    let outcome = match parse().unwrap_or_else(|error| error.exit()).command {
        Command::Explain(args) => explain::run(&args),
        Command::Test(args) => test::run(&args),
        Command::Reach(args) => reach::run(&args),
        Command::Diff(args) => diff::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Isolate(args) => isolate::run(&args),
        Command::Convert(args) => convert::run(&args),
        Command::Flows(args) => flows::run(&args),
        Command::Lab(args) => lab::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Chart(step) => chart::run(&step),
        Command::Agent(args) => agent::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Monitor(args) => monitor::run(&args),
        Command::Cleanup(args) => cleanup::run(&args),
        Command::Completion(args) => manual::completion(&args, command()),
        Command::Man(args) => manual::man(&args, environment::described(command())),
    };
    outcome.unwrap_or_else(|error| {
        problems::report(&error);
        ExitCode::from(BAD_INPUT)
    })
}
