//! The difference for a reviewer: a few lines under each line that caused them.

use std::collections::HashSet;

use anstyle::Style;
use itertools::Itertools;
use weir_analysis::diff::{Cause, Diff, Effect, Reroute, Side};
use weir_analysis::reach::Members;
use weir_analysis::{list_workloads, some_of};
use weir_model::Location;

use crate::output::{BAD, BOLD, DIM, DOUBTFUL, GOOD, Pen, clean, count};

const NO_DIFFERENCE: &str =
    "No difference: the same connections are allowed, and they land in the same places.\n";
/// How many lines of each sort a cause shows, and how many workloads an end.
const MOST_LINES: usize = 6;
const MOST_NAMES: usize = 8;
/// GitHub takes comments of up to 65,536 characters.
const MOST_MARKDOWN: usize = 60_000;

struct Section {
    title: String,
    location: Location,
    /// Each with its sign.
    lines: Vec<(char, String)>,
}

fn sections(diff: &Diff, all: bool) -> Vec<Section> {
    let opened = diff.opened.iter().map(|effect| of_effect(diff, effect, ("Opened", '+'), all));
    let closed = diff.closed.iter().map(|effect| of_effect(diff, effect, ("Closed", '-'), all));
    opened.chain(closed).chain(diff.rerouted.iter().map(|it| of_reroute(it, all))).collect()
}

fn of_effect(diff: &Diff, effect: &Effect, (verb, sign): (&str, char), all: bool) -> Section {
    let end = |members: &Members| match members {
        Members::Addresses(set) => set.to_string(),
        Members::Possible(words) => words.clone(),
        Members::Workloads(keys) if all || keys.len() <= MOST_NAMES => {
            list_workloads(keys).join(", ")
        }
        Members::Workloads(keys) => some_of(keys, 3),
    };
    let most = if all { usize::MAX } else { MOST_LINES };
    let existing = effect
        .existing
        .iter()
        .map(|it| format!("{} -> {}: {}", end(&it.from), end(&it.to), it.ports));
    let possible = effect.possible.iter().map(|it| {
        let [from, to] = [&it.from, &it.to].map(|end| diff.universe.words(end));
        let condition = Some(it.names.words(&it.ports))
            .filter(|words| !words.is_empty() && it.to.addresses().is_none());
        format!(
            "{from} -> {to}: {}{}",
            it.ports,
            condition.map_or(String::new(), |it| format!(", if {it}"))
        )
    });
    let mut lines =
        Vec::from_iter(existing.take(most).chain(possible.take(most)).map(|line| (sign, line)));
    let hidden = effect.existing.len() + effect.possible.len() - lines.len();
    if hidden > 0 {
        lines.push((' ', format!("and {}, which --all shows", count(hidden, "more line"))));
    }
    Section {
        title: match effect.audited {
            true => format!("{verb}, if audited policies are enforced, by {}", cause_words(effect)),
            false => format!("{verb} by {}", cause_words(effect)),
        },
        location: effect.location.clone(),
        lines,
    }
}

fn of_reroute(it: &Reroute, all: bool) -> Section {
    let port = it.port.map_or(String::new(), |(port, protocol)| format!(" {port}/{protocol}"));
    // What changed comes first, so that a shortened list still shows it.
    let list = |ours: &[String], theirs: &[String]| {
        let (mut ours, theirs) = (ours.to_vec(), HashSet::<_>::from_iter(theirs));
        ours.sort_by_cached_key(|item| theirs.contains(item));
        if ours.is_empty() {
            "none".into()
        } else {
            some_of(ours, if all { usize::MAX } else { MOST_NAMES })
        }
    };
    let line = format!(
        "{}: {} => {}",
        it.what.replace('-', " "),
        list(&it.old, &it.new),
        list(&it.new, &it.old)
    );
    Section {
        title: format!("Rerouted by {} {}{port}", it.kind.name(), it.key),
        location: it.location.clone(),
        lines: vec![('!', line)],
    }
}

fn draw(pen: Pen, section: &Section) -> String {
    let mut text = pen.paint(BOLD, &section.title);
    if section.location.file().is_some() {
        text += &pen.paint(DIM, format!(" ({})", section.location));
    }
    for (sign, line) in &section.lines {
        let style = match sign {
            '+' => GOOD,
            '-' => BAD,
            '!' => DOUBTFUL,
            _ => Style::new(),
        };
        text += &format!("\n{} {}", pen.paint(style, sign), clean(line));
    }
    text + "\n"
}

pub fn plain(pen: Pen, diff: &Diff, all: bool) -> String {
    if diff.is_empty() {
        return NO_DIFFERENCE.into();
    }
    sections(diff, all).iter().map(|section| draw(pen, section)).join("\n")
}

/// All that comes from the input stands in one code block, where nothing is a link, a mention or markup.
pub fn markdown(diff: &Diff, all: bool) -> String {
    if diff.is_empty() {
        return format!("### Network changes\n\n{NO_DIFFERENCE}");
    }
    let (mut shown, mut length, mut hidden) = (Vec::new(), 0, 0);
    for section in sections(diff, all) {
        let text = draw(Pen { colour: false }, &section);
        length += text.len() + 1;
        if all || length <= MOST_MARKDOWN { shown.push(text) } else { hidden += 1 }
    }
    let body = shown.join("\n");
    let fence = "`".repeat(body.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    let counts = [
        (diff.opened.len(), "opening"),
        (diff.closed.len(), "closing"),
        (diff.rerouted.len(), "rerouting"),
    ];
    let counts = counts.iter().filter(|it| it.0 > 0).map(|it| count(it.0, it.1)).join(", ");
    let mut text = format!("### Network changes: {counts}\n\n{fence}diff\n{body}{fence}\n");
    if hidden > 0 {
        text += &format!("\n{hidden} more did not fit. `weir diff --all` shows them.\n");
    }
    if !diff.complete {
        text += "\n**Some changes for pods that do not exist yet may be missing:** the selectors overlap in too many ways.\n";
    }
    text
}

pub(super) fn cause_words(effect: &Effect) -> String {
    let words = match (&effect.cause, effect.side) {
        (Cause::Policy(line), Side::New) => line.words(),
        (Cause::Policy(line), Side::Old) => format!("what was {}", line.words()),
        (Cause::Workload(key), Side::New) => format!("the new workload {key}"),
        (Cause::Workload(key), Side::Old) => format!("the removal of {key}"),
        (Cause::Placement, _) => "a change in the nodes or address families of pods".into(),
    };
    match effect.more_blocks {
        0 => words,
        more => format!("{words}, and {more} more blocks like it"),
    }
}
