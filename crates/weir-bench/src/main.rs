//! Measures weir beside the real kube-proxy. `./dev bench` runs it; docs/reference/benchmarks.md has the method.
//!
//! A section is a function from [`Args`] to figures. To add one, give it a line in [`Section`] and one
//! in [`run`].
#![forbid(unsafe_code)]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod analysis;
mod args;
mod churn;
mod control;
mod deadline;
mod figure;
mod forms;
mod load;
mod machine;
mod objects;
mod ovs;
mod plot;
mod policy;
mod process;
mod proxy;
mod rates;
mod replay;
mod rules;
mod running;
mod scale;
mod testbed;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use self::args::{Args, Inside, Section};

fn main() -> ExitCode {
    let args = Args::parse();
    let outcome = match &args.inside {
        Some(Inside::Load(end)) => end.run().map(|()| ExitCode::SUCCESS),
        None => run(&args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}

fn run(args: &Args) -> Result<ExitCode> {
    weir_lab::interrupt::catch()?;
    println!("{}", machine::describe()?);
    let sections =
        if args.sections.is_empty() { Section::value_variants() } else { &args.sections };
    let mut missed = false;
    for section in sections {
        let (table, misses) = match section {
            Section::Control => control::measure(args)?.with_misses(),
            Section::Rates => rates::measure(args)?,
            Section::Scale => scale::measure(args)?,
            Section::Policy => policy::measure(args)?,
            Section::Ovs => ovs::measure(args)?,
            Section::Analysis => analysis::measure(args)?,
        };
        print!("\n{table}");
        for miss in misses {
            eprintln!("missed: {miss}");
            missed = true;
        }
    }
    Ok(ExitCode::from(u8::from(missed)))
}
