//! The answer for Graphviz and Mermaid. Names stand only in labels; nodes have numbers for ids.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use indexmap::IndexSet;
use itertools::Itertools;
use weir_analysis::exposure::Exposure;
use weir_analysis::reach::{Members, Reach};

use crate::output::{clean, count, problems};

/// Mermaid's `maxEdges` and `maxTextSize`, which a diagram cannot raise for itself.
const MERMAID_EDGES: usize = 500;
const MERMAID_BYTES: usize = 50_000;

#[derive(Default)]
struct Graph {
    /// Ids and lines of text, by namespace. Addresses and possible pods are in none.
    nodes: BTreeMap<Option<String>, Vec<(String, Vec<String>)>>,
    /// Source, target, label, and whether it is a Service's way in.
    arrows: Vec<(String, String, String, bool)>,
}

impl Graph {
    fn of(reach: &Reach, exposed: &[Exposure]) -> Self {
        let mut graph = Self::default();
        let mut add = |home, id, lines| graph.nodes.entry(home).or_default().push((id, lines));
        for end in BTreeSet::from_iter(reach.links.iter().flat_map(|link| [link.from, link.to])) {
            let members = &reach.ends[end as usize];
            let lines = match members {
                Members::Workloads(keys) => keys.iter().map(|key| key.name.to_string()).collect(),
                Members::Addresses(set) => vec![set.to_string()],
                Members::Possible(words) => vec![words.clone()],
            };
            add(
                members.workloads().first().map(|key| key.namespace.to_string()),
                format!("n{end}"),
                lines,
            );
        }
        let (mut sources, mut services, mut ways_in) =
            (IndexSet::new(), IndexSet::new(), Vec::new());
        for it in exposed {
            let ((from, new_source), (to, new_service)) =
                (sources.insert_full(&it.sources), services.insert_full(&it.service.key));
            if new_source {
                add(None, format!("a{from}"), vec![it.sources.to_string()]);
            }
            if new_service {
                let key = &it.service.key;
                add(
                    Some(key.namespace.to_string()),
                    format!("s{to}"),
                    vec![format!("Service {}", key.name)],
                );
            }
            ways_in.push((format!("a{from}"), format!("s{to}"), super::table::way_in(it), true));
        }
        graph.arrows.extend(reach.links.iter().map(|link| {
            let ports = reach.ports[link.ports as usize].to_string();
            (format!("n{}", link.from), format!("n{}", link.to), ports, false)
        }));
        graph.arrows.extend(ways_in);
        graph
    }

    /// One box for each namespace, and one for all that is in none.
    fn by_namespace(&self) -> Self {
        let (mut graph, mut boxes) = (Self::default(), BTreeMap::new());
        for (at, (home, nodes)) in self.nodes.iter().enumerate() {
            let label = home
                .as_ref()
                .map_or("addresses and other pods".into(), |it| format!("namespace {it}"));
            graph.nodes.entry(None).or_default().push((format!("g{at}"), vec![label]));
            boxes.extend(nodes.iter().map(|(id, _)| (id, at)));
        }
        let mut counts = BTreeMap::<_, usize>::new();
        for (from, to, _, is_way_in) in &self.arrows {
            let ends = boxes.get(from).zip(boxes.get(to));
            ends.into_iter().for_each(|ends| *counts.entry((ends, *is_way_in)).or_default() += 1);
        }
        graph.arrows.extend(counts.into_iter().map(|(((from, to), is_way_in), arrows)| {
            (format!("g{from}"), format!("g{to}"), count(arrows, "arrow"), is_way_in)
        }));
        graph
    }
}

pub fn dot(out: &mut dyn Write, reach: &Reach, exposed: &[Exposure]) -> io::Result<()> {
    // Graphviz reads entities and backslashes even between quotes.
    let text = |text: &String| {
        clean(text).replace('&', "&amp;").replace('\\', "\\\\").replace('"', "\\\"")
    };
    let graph = Graph::of(reach, exposed);
    writeln!(out, "digraph reach {{\n  rankdir=LR\n  node [shape=box, style=rounded]")?;
    for (at, (home, nodes)) in graph.nodes.iter().enumerate() {
        match home {
            Some(name) => writeln!(out, "  subgraph cluster_{at} {{\n    label=\"{}\"", text(name)),
            None => writeln!(out, "  subgraph outside {{\n    node [style=dashed]"),
        }?;
        for (id, lines) in nodes {
            writeln!(out, "    {id} [label=\"{}\"]", lines.iter().map(text).join("\\n"))?;
        }
        writeln!(out, "  }}")?;
    }
    for (from, to, label, is_way_in) in &graph.arrows {
        let style = if *is_way_in { ", style=dashed" } else { "" };
        writeln!(out, "  {from} -> {to} [label=\"{}\"{style}]", text(label))?;
    }
    writeln!(out, "}}")
}

pub fn mermaid(out: &mut dyn Write, reach: &Reach, exposed: &[Exposure]) -> io::Result<()> {
    let graph = Graph::of(reach, exposed);
    let fits = |graph: &Graph, text: &[u8]| {
        graph.arrows.len() <= MERMAID_EDGES && text.len() <= MERMAID_BYTES
    };
    let mut text = Vec::new();
    flowchart(&mut text, &graph)?;
    if !fits(&graph, &text) {
        let grouped = graph.by_namespace();
        text.clear();
        flowchart(&mut text, &grouped)?;
        let limits =
            format!("Mermaid draws at most {MERMAID_EDGES} edges and {MERMAID_BYTES} characters");
        problems::caution(
            &match fits(&grouped, &text) {
                true => format!("{limits}, so each namespace is one box"),
                false => {
                    format!("{limits}, and will refuse this even with one box for each namespace")
                }
            },
            "choose a part with --in-namespace or --workload, or use -o dot or -o html",
        );
    }
    out.write_all(&text)
}

fn flowchart(out: &mut dyn Write, graph: &Graph) -> io::Result<()> {
    // Mermaid reads HTML, Markdown and its own directives in labels, so only plain characters stay.
    let text = |text: &String| -> String {
        let escape = |c: char| match c {
            c if c.is_ascii_alphanumeric() || " ,-./".contains(c) => c.to_string(),
            c => format!("#{};", u32::from(c)),
        };
        clean(text).chars().map(escape).collect()
    };
    writeln!(out, "flowchart LR")?;
    for (at, (home, nodes)) in graph.nodes.iter().enumerate() {
        home.iter().try_for_each(|name| writeln!(out, "  subgraph g{at}[\"{}\"]", text(name)))?;
        for (id, lines) in nodes {
            let label = lines.iter().map(text).join("<br>");
            match home {
                Some(_) => writeln!(out, "    {id}[\"{label}\"]"),
                None => writeln!(out, "  {id}([\"{label}\"])"),
            }?;
        }
        home.iter().try_for_each(|_| writeln!(out, "  end"))?;
    }
    for (from, to, label, is_way_in) in &graph.arrows {
        writeln!(
            out,
            "  {from} {}|\"{}\"| {to}",
            if *is_way_in { "-.->" } else { "-->" },
            text(label)
        )?;
    }
    Ok(())
}
