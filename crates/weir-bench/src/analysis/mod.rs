//! `weir reach` and `weir diff`: how fast they are, and whether network-config-analyzer agrees.

mod answers;
mod blocks;
mod calico;
mod manifests;
mod probes;
mod run;
mod workloads;

use anyhow::Result;
use clap::ValueEnum;

use crate::args::{Args, Part};

/// The tables, and the targets that were missed.
pub fn measure(args: &Args) -> Result<(String, Vec<String>)> {
    let (mut tables, mut misses) = (Vec::new(), Vec::new());
    for part in if args.part.is_empty() { Part::value_variants() } else { &args.part } {
        let (table, missed) = match part {
            Part::Workloads => workloads::measure(args)?,
            Part::Blocks => blocks::measure(args)?,
            Part::Calico => probes::compare(args)?,
        };
        tables.push(table);
        misses.extend(missed);
    }
    Ok((tables.join("\n"), misses))
}
