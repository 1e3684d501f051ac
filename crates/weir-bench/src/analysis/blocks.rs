//! `weir reach` and `weir diff` on thousands of ipBlocks, in each way that they can be written.

use std::fs;
use std::net::Ipv4Addr;

use anyhow::{Result, ensure};

use super::manifests::deployment;
use super::run::{run, typical};
use crate::args::Args;
use crate::figure::number;

const SIZES: [u32; 2] = [5_000, 20_000];
const MOST_SECONDS: f64 = 2.0;
/// For four times the blocks. A cost that followed their square would grow 16 times.
const MOST_GROWTH: f64 = 7.0;
/// GNU time counts in hundredths of a second, so a shorter run is taken to last this long.
const LEAST_SECONDS: f64 = 0.05;

const COMMANDS: [(&str, &str); 2] =
    [("reach", "reach -f new.yaml -o json"), ("diff", "diff old.yaml new.yaml -o json")];

/// No two touch. Every other one is where pods may be.
fn network(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(((10 + number % 2) << 24) + (number << 5))
}

fn block(number: u32) -> String {
    format!("{{ipBlock: {{cidr: {}/28}}}}", network(number))
}

fn rule(peers: &str, port: u32) -> String {
    format!("  - {{from: [{peers}], ports: [{{port: {port}}}]}}\n")
}

fn policy(number: u32, rules: impl IntoIterator<Item = String>) -> String {
    format!(
        "---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{name: policy-{number}, namespace: ns-0}}
spec:
  podSelector: {{}}
  policyTypes: [Ingress]
  ingress:
{}",
        String::from_iter(rules)
    )
}

/// Each way to write `count` blocks.
fn shapes(count: u32) -> [(&'static str, String); 6] {
    let listed = |each: fn(u32) -> String| Vec::from_iter((0..count).map(each)).join(", ");
    let holes = listed(|at| format!("{}/28", network(at)));
    let nested = |at: u32| {
        let (network, length) = (network(at / 4), 27 + at % 4);
        rule(
            &format!("{{ipBlock: {{cidr: {network}/{length}, except: [{network}/32]}}}}"),
            80 + at % 4,
        )
    };
    [
        ("in one rule", policy(0, [rule(&listed(block), 443)])),
        ("in as many rules", policy(0, (0..count).map(|at| rule(&block(at), 443)))),
        ("in as many policies", (0..count).map(|at| policy(at, [rule(&block(at), 443)])).collect()),
        ("each with its own port", policy(0, (0..count).map(|at| rule(&block(at), 1 + 2 * at)))),
        (
            "as one block's excepts",
            policy(0, [rule(&format!("{{ipBlock: {{cidr: 0.0.0.0/0, except: [{holes}]}}}}"), 443)]),
        ),
        ("nested, with excepts", policy(0, (0..count).map(nested))),
    ]
}

/// The table, and the targets that were missed.
pub fn measure(args: &Args) -> Result<(String, Vec<String>)> {
    let (weir, folder, mut misses) = (args.weir()?, tempfile::tempdir()?, Vec::new());
    let [few, many] = SIZES;
    let mut table = format!(
        "Offline analysis of many ipBlocks.\n\n\
         | blocks | command | CPU s for {few} | CPU s for {many} | growth | s for {many} | peak MB |\n\
         | --- | --- | ---: | ---: | ---: | ---: | ---: |\n",
    );
    let shut = deployment(0, 0) + &deployment(0, 1) + &policy(u32::MAX, []);
    fs::write(folder.path().join("old.yaml"), &shut)?;
    for ((shape, smaller), (_, larger)) in shapes(few).into_iter().zip(shapes(many)) {
        for (name, arguments) in COMMANDS {
            let time = |policies: &str| {
                fs::write(folder.path().join("new.yaml"), shut.clone() + policies)?;
                let runs =
                    (0..args.rounds.unwrap_or(5)).map(|_| run(&weir, arguments, folder.path()));
                let run = typical(runs.collect::<Result<_>>()?);
                let is_whole = run.output.contains("\"complete\": true")
                    && run.output.lines().count() > few as usize;
                ensure!(is_whole, "weir {name} left out some of the blocks {shape}");
                Ok(run)
            };
            let (smaller, larger) = (time(&smaller)?, time(&larger)?);
            let growth = larger.cpu_seconds / smaller.cpu_seconds.max(LEAST_SECONDS);
            let cells =
                [smaller.cpu_seconds, larger.cpu_seconds, growth, larger.seconds, larger.megabytes];
            table += &format!("| {shape} | {name} | {} |\n", cells.map(number).join(" | "));
            if larger.seconds >= MOST_SECONDS {
                misses.push(format!("{name} on {many} blocks {shape} is over {MOST_SECONDS} s"));
            }
            if growth > MOST_GROWTH {
                misses.push(format!(
                    "{name} on blocks {shape} grows over {MOST_GROWTH} times from {few} to {many}"
                ));
            }
        }
    }
    Ok((table, misses))
}
