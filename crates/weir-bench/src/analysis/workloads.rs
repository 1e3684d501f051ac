//! `weir reach` and `weir diff` beside network-config-analyzer, and alone at ten times the size.

use std::fs;

use anyhow::{Result, ensure};

use super::run::{Run, analyzer, run, typical};
use super::{answers, manifests};
use crate::args::Args;
use crate::figure::number;

const TIMES_FASTER: f64 = 200.0;
const MOST_SECONDS: f64 = 3.0;
const MOST_MEGABYTES: f64 = 500.0;

/// Weir's arguments and the analyzer's, for the same question.
const QUERIES: [(&str, &str, &str); 2] = [
    ("reach", "reach -f old.yaml -o json", "--connectivity -r old.yaml"),
    ("diff", "diff old.yaml new.yaml -o json", "--semantic_diff -rb old.yaml -r new.yaml"),
];

/// The table, and the targets that were missed.
pub fn measure(args: &Args) -> Result<(String, Vec<String>)> {
    let weir = args.weir()?;
    let analyzer = analyzer()?;
    let folder = tempfile::tempdir()?;
    let mut table = String::from(
        "Offline analysis, from reading the files to the last byte of the answer.\n\n\
         | command | workloads | policies | program | s | CPU s | peak MB | times faster | connections | that differ |\n\
         | --- | ---: | ---: | --- | ---: | ---: | ---: | ---: | ---: | ---: |\n",
    );
    let mut misses = Vec::new();
    for (workloads, is_compared) in [(1000, true), (10_000, false)] {
        fs::write(folder.path().join("old.yaml"), manifests::cluster(workloads, false))?;
        fs::write(folder.path().join("new.yaml"), manifests::cluster(workloads, true))?;
        let ask = |(name, _, theirs)| {
            eprintln!("Asking network-config-analyzer for its {name}, which takes minutes");
            run(&analyzer, &format!("{theirs} -o txt_no_fw_rules"), folder.path())
        };
        let theirs = QUERIES.map(|query| is_compared.then(|| ask(query)));
        for ((name, ours, _), theirs) in QUERIES.into_iter().zip(theirs) {
            let row = |program: &str, run: &Run, rest: String| {
                let cells = [run.seconds, run.cpu_seconds, run.megabytes].map(number).join(" | ");
                format!(
                    "| {name} | {workloads} | {} | {program} | {cells} | {rest} |\n",
                    workloads / 2
                )
            };
            let runs = (0..args.rounds.unwrap_or(5)).map(|_| run(&weir, ours, folder.path()));
            let ours = typical(runs.collect::<Result<_>>()?);
            let found = answers::of_weir(&ours.output)?;
            ensure!(!found.is_empty(), "weir {name} found nothing");
            let Some(theirs) = theirs.transpose()? else {
                table += &row("weir", &ours, format!(" | {} | ", found.len()));
                if ours.seconds >= MOST_SECONDS || ours.megabytes >= MOST_MEGABYTES {
                    misses.push(format!("{name} on {workloads} workloads is over {MOST_SECONDS} s or {MOST_MEGABYTES} MB"));
                }
                continue;
            };
            let expected = answers::of_analyzer(&theirs.output)?;
            let (ratio, differing) =
                (theirs.seconds / ours.seconds, found.symmetric_difference(&expected));
            let differing = Vec::from_iter(differing);
            table += &row(
                "weir",
                &ours,
                format!("**{}** | {} | {}", number(ratio), found.len(), differing.len()),
            );
            table += &row("analyzer", &theirs, format!(" | {} | ", expected.len()));
            misses.extend(
                (ratio < TIMES_FASTER)
                    .then(|| format!("{name} is only {} times faster", number(ratio))),
            );
            misses.extend(
                differing.iter().take(5).map(|it| format!("{name}: only one program has {it:?}")),
            );
        }
    }
    Ok((table, misses))
}
