//! The answer for Graphviz and Mermaid. Names stand only in labels; nodes have numbers for ids.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use indexmap::IndexSet;
use weir_analysis::exposure::Exposure;
use weir_analysis::reach::{Members, Reach};

use crate::output::clean;

#[derive(Default)]
struct Graph {
    /// Ids and lines of text, by namespace. Addresses are in none.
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
            ways_in.push((format!("a{from}"), format!("s{to}"), super::way_in(it), true));
        }
        graph.arrows.extend(reach.links.iter().map(|link| {
            let ports = reach.ports[link.ports as usize].to_string();
            (format!("n{}", link.from), format!("n{}", link.to), ports, false)
        }));
        graph.arrows.extend(ways_in);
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
            writeln!(
                out,
                "    {id} [label=\"{}\"]",
                Vec::from_iter(lines.iter().map(text)).join("\\n")
            )?;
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
    // Mermaid reads HTML, Markdown and its own directives in labels, so only plain characters stay.
    let text = |text: &String| -> String {
        let escape = |c: char| match c {
            c if c.is_ascii_alphanumeric() || " ,-./".contains(c) => c.to_string(),
            c => format!("#{};", u32::from(c)),
        };
        clean(text).chars().map(escape).collect()
    };
    let graph = Graph::of(reach, exposed);
    writeln!(out, "flowchart LR")?;
    for (at, (home, nodes)) in graph.nodes.iter().enumerate() {
        home.iter().try_for_each(|name| writeln!(out, "  subgraph g{at}[\"{}\"]", text(name)))?;
        for (id, lines) in nodes {
            let label = Vec::from_iter(lines.iter().map(text)).join("<br>");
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
