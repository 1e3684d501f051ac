//! The command line: arguments in, text and an exit code out.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod agent;
mod args;
mod cni;
mod explain;
mod input;
mod lab;
mod monitor;
mod output;
mod packets;
mod problems;
mod status;
mod story;
mod test;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A Kubernetes Service proxy in eBPF that explains its verdicts.
#[derive(Parser)]
#[command(name = "weir", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Follow one flow, step by step
    Explain(explain::Args),
    /// Check every FlowTest in the input
    Test(test::Args),
    /// Build the input as a sealed cluster of network namespaces, and run a command in it
    Lab(lab::Args),
    /// Program this node
    Agent(agent::Args),
    /// Ask the running agent what it serves
    Status(status::Args),
    /// Stream the verdicts of the running agent
    Monitor(monitor::Args),
    /// Remove all that an agent has installed
    Cleanup(agent::StateArgs),
}

/// The exit code for bad input or usage. Clap uses it too.
const BAD_INPUT: u8 = 2;

fn main() -> ExitCode {
    if let Some(command) = std::env::var_os("CNI_COMMAND").filter(|command| !command.is_empty()) {
        return cni::run(&command.to_string_lossy());
    }
    let outcome = match Cli::parse().command {
        Command::Explain(args) => explain::run(&args),
        Command::Test(args) => test::run(&args),
        Command::Lab(args) => lab::run(&args),
        Command::Agent(args) => agent::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Monitor(args) => monitor::run(&args),
        Command::Cleanup(args) => agent::cleanup(&args),
    };
    outcome.unwrap_or_else(|error| {
        problems::report(&error);
        ExitCode::from(BAD_INPUT)
    })
}
