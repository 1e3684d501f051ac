//! A conversion as YAML, with comments that say how far it is proven.

use ipnet::IpNet;
use itertools::Itertools;
use weir_analysis::convert::{Conversion, Proof, Remark};
use weir_input::Problem;
use weir_model::some_of;

use crate::commands::analyze::manifest;
use crate::output::{clean, count, problems};

/// How many differences of each sort are shown.
const MOST_LINES: usize = 5;

fn comment(line: impl std::fmt::Display) -> String {
    format!("# {}\n", clean(line))
}

pub fn policies(conversion: &Conversion) -> String {
    let mut text = String::new();
    for converted in &conversion.converted {
        let original = converted.original.id();
        for (at, policy) in converted.policies.iter().enumerate() {
            text += &format!("---\n{}", comment(format!("From {original}.")));
            let lists = [("Not proven", &converted.doubts), ("Note", &converted.notes)];
            for (title, remarks) in lists.into_iter().filter(|_| at == 0) {
                let messages = remarks.iter().map(|it| &it.message).unique();
                text.extend(messages.map(|message| comment(format!("{title}: {message}."))));
            }
            text += &manifest::document(policy);
        }
    }
    text
}

pub fn heading(
    conversion: &Conversion,
    proof: &Proof,
    is_proven: bool,
    node_cidrs: &[IpNet],
) -> String {
    let Conversion { converted, kept, .. } = conversion;
    let tally = format!(
        "{} of {} converted",
        converted.len(),
        count(converted.len() + kept.len(), "object")
    );
    let doubtful = converted.iter().filter(|it| !it.doubts.is_empty()).count();
    let mut lines = vec![match (is_proven, doubtful) {
        (true, _) => {
            format!("Proven: {tally}, and no connection changes, for today's pods or any others.")
        }
        (false, 0) => format!("Not proven: {tally}."),
        (false, _) => format!("Not proven: {tally}, {doubtful} of them with a doubt."),
    }];
    if !is_proven && !converted.is_empty() && proof.complete && proof.existing.is_empty() {
        let beside = if kept.is_empty() { "" } else { "Beside the objects that stay, " };
        let start = if kept.is_empty() { "No" } else { "no" };
        lines.push(format!("{beside}{start} connection of the input's workloads changes in Weir."));
    }
    if !proof.complete {
        lines.push("The selectors overlap in too many ways to compare them for all pods.".into());
    }
    for (when, all) in [("Today", &proof.existing), ("Later", &proof.possible)] {
        lines.extend(all.iter().take(MOST_LINES).map(|it| format!("{when} it {it}")));
        if let Some(more @ 1..) = all.len().checked_sub(MOST_LINES) {
            lines.push(format!("  and {more} more, which -o json lists"));
        }
    }
    if !node_cidrs.is_empty() {
        lines.push(format!("This takes every node to be in {}.", some_of(node_cidrs, MOST_LINES)));
    }
    if conversion.names_nodes() {
        lines.push("The peer `nodes` needs the experimental CRD. This takes a node to have only the addresses in its status.".into());
    }
    lines.extend(kept.iter().map(|it| format!("Keep {}.", it.original.id())));
    let idle = converted.iter().filter(|it| it.policies.is_empty());
    lines.extend(
        idle.map(|it| format!("Nothing replaces {}, which has no effect.", it.original.id())),
    );
    lines.into_iter().map(comment).collect()
}

/// Draws each place that keeps the conversion from being proven, on standard error.
pub fn report(conversion: &Conversion, proof: &Proof) {
    let draw = |title: String, Remark { location, message, help }: &Remark| {
        let problem = Problem::new(format!("{title}: {message}")).at(location.clone()).help(help);
        problems::report(&problem.into());
    };
    for it in &conversion.kept {
        it.reasons
            .iter()
            .for_each(|why| draw(format!("{} is not converted", it.original.id()), why));
    }
    for it in &conversion.converted {
        it.doubts.iter().for_each(|why| draw(format!("{} is not proven", it.original.id()), why));
    }
    let is_foreseen = conversion.converted.iter().any(|it| !it.doubts.is_empty());
    let change = proof.existing.first().or(proof.possible.first().filter(|_| !is_foreseen));
    if let Some(change) = change {
        let help = "`weir diff` shows all that changes once the originals are replaced";
        problems::report(&Problem::new(format!("the result {change}")).help(help).into());
    }
}
