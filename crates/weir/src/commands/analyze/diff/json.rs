//! The difference in JSON, with an edge for each pair.

use std::collections::HashSet;
use std::io::{self, Write};

use itertools::Itertools;
use serde_json::json;
use weir_analysis::diff::{Cause, Diff, Effect, End, Flows, Side};
use weir_model::{Direction, Key, Kind};

use crate::output::edges::{self, List};

pub fn write(out: &mut dyn Write, diff: &Diff, input: &serde_json::Value) -> io::Result<()> {
    for (before, key, effects) in [('{', "opened", &diff.opened), (',', "closed", &diff.closed)] {
        let mut list = List::open(out, before, key)?;
        effects.iter().try_for_each(|effect| write_effect(&mut list, diff, effect))?;
        list.close()?;
    }
    let mut list = List::open(out, ',', "rerouted")?;
    for it in &diff.rerouted {
        list.item(&[&edges::text(json!({
            "object": format!("{}/{}", it.kind.name(), it.key),
            "port": it.port.map(|port| port.0),
            "protocol": it.port.map(|port| port.1.name()),
            "what": it.what,
            "old": it.old,
            "new": it.new,
            "file": it.location.file(),
            "line": it.location.line(),
        }))])?;
    }
    list.close()?;
    write!(out, ",\n  \"input\": {}", edges::text(input.clone()))?;
    writeln!(out, ",\n  \"complete\": {}\n}}", diff.complete)
}

fn write_effect(list: &mut List, diff: &Diff, effect: &Effect) -> io::Result<()> {
    let line = if let Cause::Policy(line) = &effect.cause { Some(line) } else { None };
    let cause = edges::text(json!({
        "text": super::text::cause_words(effect),
        "object": line.map(|it| format!("{}/{}", Kind::from(it.policy.kind).name(), it.policy.key)),
        "side": if effect.side == Side::Old { "old" } else { "new" },
        "file": effect.location.file(),
        "line": effect.location.line(),
    }));
    let mut all_pairs = |from: &[String], to: &[String], ports, is_meant: &dyn Fn(&str) -> bool| {
        let audited = effect.audited;
        let fields = format!("{},\"audited\":{audited},\"cause\":{cause}", edges::ports(ports));
        let [sources, targets] =
            [from, to].map(|names| Vec::from_iter(names.iter().map(|it| edges::text(it.as_str()))));
        let pairs = (0..from.len()).cartesian_product(0..to.len());
        pairs
            .filter(|&(source, target)| from[source] != to[target] || is_meant(&from[source]))
            .try_for_each(|(source, target)| list.edge(&sources[source], &targets[target], &fields))
    };
    for block in &effect.existing {
        let replicated = HashSet::<_>::from_iter(block.replicated.iter().map(Key::to_string));
        let is_replicated = |name: &str| replicated.contains(name);
        all_pairs(&block.from.names(), &block.to.names(), &block.ports, &is_replicated)?;
    }
    for flows in &effect.possible {
        let Flows { from, to, ports, names } = flows;
        let condition = names.words(ports);
        let [mut sources, mut targets] = [from, to].map(|end| describe(diff, end));
        if !condition.is_empty() && to.addresses().is_none() {
            targets.iter_mut().for_each(|target| *target += &format!(", on a port {condition}"));
        }
        // The workloads that the policy selects are named too, as sources or targets of new pods.
        if let Some(line) = line.filter(|_| from.addresses().is_none() && to.addresses().is_none())
        {
            let subjects = diff.workloads_in(flows.roles(line.direction).0);
            let subjects = subjects.iter().map(ToString::to_string);
            match line.direction {
                Direction::Egress => sources.extend(subjects),
                Direction::Ingress if condition.is_empty() => targets.extend(subjects),
                Direction::Ingress => {}
            }
        }
        all_pairs(&sources, &targets, ports, &|_| true)?;
    }
    Ok(())
}

fn describe(diff: &Diff, end: &End) -> Vec<String> {
    match end.addresses() {
        Some(set) => set.cidrs().iter().map(ToString::to_string).collect(),
        None => vec![diff.universe.words(end)],
    }
}
