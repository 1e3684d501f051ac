//! The answer as a table. It leaves nothing out, and is short because rows are put together.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use indexmap::IndexMap;
use weir_analysis::exposure::Exposure;
use weir_analysis::reach::Reach;
use weir_analysis::{Addresses, list_workloads, workload_of};
use weir_model::services::FrontendKind;
use weir_model::{Cluster, Key, Name};

use crate::output::{Pen, clean};

/// Longer cells go on in the next line.
const WIDTH: usize = 40;

pub fn text(pen: Pen, cluster: &Cluster, reach: &Reach, exposed: &[Exposure]) -> String {
    let running = cluster.pods().filter(|pod| !pod.finished && !pod.ips.is_empty());
    let mut sizes = HashMap::<Name, usize>::new();
    for key in BTreeSet::from_iter(running.map(workload_of)) {
        *sizes.entry(key.namespace).or_default() += 1;
    }
    let rows = rows(reach).into_iter().map(|((to, ports), from)| {
        let ports = reach.ports[ports as usize].to_string();
        [cell(reach, &sizes, &from), cell(reach, &sizes, &to), wrap(&ports)]
    });
    let mut text = if !reach.links.is_empty() {
        table(pen, ["FROM", "TO", "PORTS"], rows.collect())
    } else if sizes.is_empty() {
        "The input has no pods or workloads.\n".into()
    } else {
        "Nothing can connect.\n".into()
    };
    if !exposed.is_empty() {
        let rows = exposed.iter().map(|it| {
            let backends =
                if it.backends.is_empty() { "none".into() } else { it.backends.join(", ") };
            [
                vec![it.service.key.to_string()],
                vec![way_in(it)],
                wrap(&it.sources.to_string()),
                wrap(&backends),
            ]
        });
        text += "\n";
        text +=
            &table(pen, ["EXPOSED SERVICE", "THROUGH", "TO SOURCES", "BACKENDS"], rows.collect());
    }
    text
}

/// The sources, by their targets and ports.
fn rows(reach: &Reach) -> IndexMap<(Vec<u32>, u32), Vec<u32>> {
    let mut single = Vec::new();
    for links in reach.links.chunk_by(|a, b| a.from == b.from) {
        let mut by_ports = BTreeMap::<u32, Vec<u32>>::new();
        links.iter().for_each(|link| by_ports.entry(link.ports).or_default().push(link.to));
        single.extend(by_ports.into_iter().map(|(ports, to)| (links[0].from, to, ports)));
    }
    // A lone pod always reaches itself. Saying so lets it share a row with its like.
    let with_self = |from: u32, to: &[u32]| {
        let mut to = to.to_vec();
        let is_lone =
            reach.ends[from as usize].workloads().len() == 1 && !reach.is_replicated(from);
        if let (true, Err(at)) = (is_lone, to.binary_search(&from)) {
            to.insert(at, from);
        }
        to
    };
    let mut takers = HashMap::<_, usize>::new();
    for (from, to, ports) in &single {
        *takers.entry((with_self(*from, to), *ports)).or_default() += 1;
    }
    let mut rows = IndexMap::<_, Vec<u32>>::new();
    for (from, to, ports) in single {
        let wider = (with_self(from, &to), ports);
        let is_shared = takers.get(&wider).is_some_and(|&count| count > 1);
        rows.entry(if is_shared { wider } else { (to, ports) }).or_default().push(from);
    }
    rows
}

fn cell(reach: &Reach, sizes: &HashMap<Name, usize>, ends: &[u32]) -> Vec<String> {
    let ends = || ends.iter().map(|&end| &reach.ends[end as usize]);
    let mut keys = Vec::<Key>::from_iter(ends().flat_map(|end| end.workloads()).cloned());
    keys.sort();
    let mut lines = Vec::new();
    if sizes.len() > 1 && keys.len() >= sizes.len() && keys.len() == sizes.values().sum::<usize>() {
        lines.push("*/*".into());
        keys.clear();
    }
    for keys in keys.chunk_by(|a, b| a.namespace == b.namespace) {
        let namespace = &keys[0].namespace;
        if keys.len() > 2 && sizes.get(namespace) == Some(&keys.len()) {
            lines.push(format!("{namespace}/*"));
        } else {
            let longest = keys.iter().map(|key| key.name.len() + 1).max().unwrap_or(1);
            let fitting = (WIDTH.saturating_sub(namespace.len() + 2) / longest).max(1);
            lines.extend(keys.chunks(fitting).flat_map(list_workloads));
        }
    }
    let addresses = Addresses::union(ends().filter_map(|end| end.addresses()));
    lines.extend(wrap(&addresses.to_string()).into_iter().filter(|line| !line.is_empty()));
    // Several may share a cell, so the lines that continue one are indented.
    for words in ends().filter_map(|end| end.possible()) {
        let indented = |(at, line)| if at > 0 { format!("  {line}") } else { line };
        lines.extend(wrap(words).into_iter().enumerate().map(indented));
    }
    lines
}

fn wrap(text: &str) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < WIDTH => *line += &format!(" {word}"),
            _ => lines.push(word.into()),
        }
    }
    lines
}

fn table<const N: usize>(pen: Pen, head: [&str; N], rows: Vec<[Vec<String>; N]>) -> String {
    let is_tall = |row: &[Vec<String>; N]| row.iter().any(|cell| cell.len() > 1);
    let mut lines = Vec::new();
    for (at, row) in rows.iter().enumerate() {
        // Space shows where a row of several lines starts and ends.
        if at > 0 && (is_tall(row) || is_tall(&rows[at - 1])) {
            lines.push([const { String::new() }; N]);
        }
        for line in 0..row.iter().map(Vec::len).max().unwrap_or(0) {
            lines.push(row.each_ref().map(|cell| cell.get(line).map(clean).unwrap_or_default()));
        }
    }
    pen.table(head, &lines, 2 * WIDTH)
}

/// `load balancer 192.0.2.1 443/tcp`.
pub(super) fn way_in(it: &Exposure) -> String {
    let protocol = it.service_port.protocol;
    let port = it.port.map_or(format!("for {}/{protocol}", it.service_port.port), |port| {
        format!("{port}/{protocol}")
    });
    match (it.kind, it.address) {
        (FrontendKind::LoadBalancer, None) => format!("load balancer {port}"),
        (FrontendKind::LoadBalancer, Some(ip)) => format!("load balancer {ip} {port}"),
        (kind, Some(ip)) => format!("{kind} {ip} {port}"),
        (kind, None) => format!("{kind} {port}"),
    }
}
