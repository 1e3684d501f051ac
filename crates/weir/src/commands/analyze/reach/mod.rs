//! `weir reach`: who can connect to whom.

mod graph;
mod page;
mod table;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::ValueEnum;
use serde_json::json;
use weir_analysis::exposure::{Exposure, exposures};
use weir_analysis::reach::{Filter, Reach, reach, rests_on_made_up_addresses};
use weir_analysis::workload_of;
use weir_model::services::FrontendKind;
use weir_model::{Cluster, Direction, Key, Name};

use crate::args::{self, InputArgs, ReadingArgs};
use crate::input::{self, Input, Summary};
use crate::output::edges::{self, List};
use crate::output::{self, Pen, problems, progress};

const DIRECTIONS: &[(&str, Direction)] =
    &[("ingress", Direction::Ingress), ("egress", Direction::Egress)];

#[derive(clap::Args)]
pub struct Args {
    /// Only connections to or from this namespace; repeatable
    #[arg(long, value_name = "NS")]
    in_namespace: Vec<Name>,

    /// Only connections to or from this workload; repeatable
    #[arg(long, value_name = "NS/NAME", value_parser = args::workload)]
    workload: Vec<Key>,

    /// Only connections into, or out of, the chosen workloads
    #[arg(long, value_parser = args::one_of(DIRECTIONS))]
    direction: Option<Direction>,

    /// The output format
    #[arg(short = 'o', long = "output", value_enum, default_value_t = Format::Text)]
    format: Format,

    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    reading: ReadingArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    #[value(alias = "table")]
    Text,
    Json,
    Dot,
    Mermaid,
    Html,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    progress::stage("Reading the input");
    let Input { cluster, summary, .. } = input::load(&args.input, &args.reading)?;
    let filter = filter(args, &cluster)?;
    if rests_on_made_up_addresses(&cluster) {
        problems::caution(
            "an ipBlock may match pods, and the input does not give their addresses",
            "the answer holds for the addresses that weir made up; add the Nodes, with their podCIDRs",
        );
    }
    progress::stage("Working out who can connect");
    let mut reach = reach(&cluster, &filter);
    reach.add_possible_pods(&cluster, &filter);
    if !reach.complete {
        problems::caution(
            "the selectors overlap in too many ways to list all that is open to pods outside the input",
            "the answer is whole only for the workloads in the input; choose a part with --workload",
        );
    }
    let mut exposed = exposures(&cluster);
    exposed.retain(|it| {
        let leads_to =
            |key: &Key| it.backends.iter().any(|name| name.starts_with(&format!("{key}:")));
        filter.direction != Some(Direction::Egress)
            && (filter.chooses(&it.service.key) || filter.workloads.iter().any(leads_to))
    });
    progress::stage("Laying out the answer");
    // A drawing hides its comments.
    if matches!(args.format, Format::Dot | Format::Mermaid) {
        summary.warn();
    }
    let drawing = |draw: fn(&mut dyn Write, &Reach, &[Exposure]) -> io::Result<()>, comment| {
        // Mermaid takes `%%{` for a directive, even inside a comment.
        let comment = summary.comment(comment).replace("%{", "% {");
        output::stream(|out| {
            draw(out, &reach, &exposed).and_then(|()| out.write_all(comment.as_bytes()))
        })
    };
    match args.format {
        Format::Text => {
            let table = table::text(Pen::of(&io::stdout()), &cluster, &reach, &exposed);
            output::print(&(table + &summary.text()))
        }
        Format::Json => output::stream(|out| json(out, &reach, &exposed, &summary)),
        Format::Dot => drawing(graph::dot, "// "),
        Format::Mermaid => drawing(graph::mermaid, "%% "),
        Format::Html => {
            let page = page::html(&cluster, &filter, &reach, &exposed)?;
            output::print(&page.replacen("<main>", &(summary.html() + "<main>"), 1))
        }
    }?;
    Ok(summary.exit(true))
}

/// A name that matches nothing is refused, since its answer would read as "nothing can connect".
fn filter(args: &Args, cluster: &Cluster) -> Result<Filter> {
    for name in &args.in_namespace {
        let is_known = cluster.namespaces().any(|it| it.name == *name);
        if !is_known && cluster.pods_in(name).next().is_none() {
            bail!("the input has no namespace `{name}`");
        }
    }
    let workloads = args.workload.iter().map(|key| find_workload(cluster, key));
    Ok(Filter {
        namespaces: args.in_namespace.clone(),
        workloads: workloads.collect::<Result<_>>()?,
        direction: args.direction,
    })
}

/// The workload of that name, or the one that the pod of that name belongs to.
pub fn find_workload(cluster: &Cluster, key: &Key) -> Result<Key> {
    if cluster.pods_in(&key.namespace).any(|pod| workload_of(pod) == *key) {
        return Ok(key.clone());
    }
    let Some(pod) = cluster.pod(key) else { bail!("the input has no pod or workload `{key}`") };
    Ok(workload_of(pod))
}

fn json(
    out: &mut dyn Write,
    reach: &Reach,
    exposed: &[Exposure],
    summary: &Summary,
) -> io::Result<()> {
    let names =
        reach.ends.iter().map(|end| Vec::from_iter(end.names().into_iter().map(edges::text)));
    let (names, ports) =
        (Vec::from_iter(names), Vec::from_iter(reach.ports.iter().map(edges::ports)));
    for (before, key, is_possible) in [('{', "edges", false), (',', "possible", true)] {
        let mut list = List::open(out, before, key)?;
        for &link in &reach.links {
            let mut ends = [link.from, link.to].into_iter().map(|end| &reach.ends[end as usize]);
            if ends.any(|end| end.possible().is_some()) != is_possible {
                continue;
            }
            let (sources, targets) = (&names[link.from as usize], &names[link.to as usize]);
            for (from, to) in reach.pairs(link, (sources.len(), targets.len())) {
                list.edge(&sources[from], &targets[to], &ports[link.ports as usize])?;
            }
        }
        list.close()?;
    }
    let mut list = List::open(out, ',', "exposed")?;
    for it in exposed {
        let kind = match it.kind {
            FrontendKind::ClusterIp => "cluster-ip",
            FrontendKind::LoadBalancer => "load-balancer",
            FrontendKind::ExternalIp => "external-ip",
            FrontendKind::NodePort => "node-port",
        };
        list.item(&[&edges::text(json!({
            "service": it.service.key.to_string(),
            "kind": kind,
            "address": it.address,
            "port": it.port,
            "protocol": it.service_port.protocol.name(),
            "sources": Vec::from_iter(it.sources.cidrs().iter().map(ToString::to_string)),
            "backends": it.backends,
        }))])?;
    }
    list.close()?;
    write!(out, ",\n  \"input\": {}", edges::text(summary.json()))?;
    writeln!(out, ",\n  \"complete\": {}\n}}", reach.complete)
}
