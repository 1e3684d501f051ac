//! `weir status`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::process::ExitCode;

use anyhow::Result;
use weir_agent::api::client;
use weir_agent::api::status::{Report, Status};
use weir_analysis::some_of;

use crate::args::{Format, OutputArgs, RunDirArgs};
use crate::output::{self, BAD, DOUBTFUL, GOOD, Pen, clean, count};

const SHOWN_CAVEATS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// List every Service port with its frontends and backends
    #[arg(long)]
    services: bool,

    #[command(flatten)]
    run: RunDirArgs,

    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let status = client::status(&args.run.run_dir, args.services)?;
    match args.output.format {
        Format::Json => output::print_json(&status)?,
        Format::Text => output::print(&describe(&status, Pen::of(&std::io::stdout())))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn describe(status: &Status, pen: Pen) -> String {
    let state =
        if status.ready { pen.paint(GOOD, "ready") } else { pen.paint(DOUBTFUL, "not ready") };
    let mut text = format!(
        "{} is {state}: {}, {}, {}.\n",
        clean(&status.node),
        count(status.services, "Service"),
        count(status.frontends, "frontend"),
        count(status.backends, "backend"),
    );
    for problem in &status.problems {
        text += &format!(
            "{} {}\n",
            pen.paint(BAD, "problem:"),
            clean(problem.message.replace('\n', "; "))
        );
    }
    for it in status.caveats.iter().take(SHOWN_CAVEATS) {
        let line = format!("{} {}: {}; {}", it.kind, it.policy, it.message, it.help);
        text += &format!("{} {}\n", pen.paint(DOUBTFUL, "caveat:"), clean(line));
    }
    if let Some(more @ 1..) = status.caveats.len().checked_sub(SHOWN_CAVEATS) {
        text += &format!("`-o json` lists {}.\n", count(more, "more caveat"));
    }

    let redirects = status.redirects.iter().map(|policy| {
        let frontends = policy.frontends.iter().map(|it| format!("{}/{}", it.address, it.protocol));
        let backends: BTreeSet<_> = policy.frontends.iter().flat_map(|it| &it.backends).collect();
        let state = match &policy.reason {
            Some(reason) => format!("{} ({reason})", policy.state),
            None => policy.state.clone(),
        };
        let (frontends, backends) = (Vec::from_iter(frontends), Vec::from_iter(backends));
        [policy.policy.clone(), policy.kind.clone(), state, list(&frontends), list(&backends)]
    });
    text += &table(pen, ["REDIRECT", "KIND", "STATE", "FRONTENDS", "BACKENDS"], redirects);

    let report = &status.datapath;
    let devices = report.devices.iter().map(|device| {
        let short_cut = if device.short_cut { "on" } else { "off" };
        [device.name.clone(), device.role.clone(), short_cut.into(), list(&device.addresses)]
    });
    text += &table(pen, ["DEVICE", "ROLE", "SHORT CUT", "POD ADDRESSES"], devices);
    let blocked = fold_blockers(short_cut_devices(report)).into_iter();
    text += &table(pen, ["NO SHORT CUT ON", "BECAUSE"], blocked);

    let maps = report.maps.iter().map(|map| {
        let used = if map.missing > 0 {
            format!("full, {} left out", map.missing)
        } else {
            format!("{}%", 100 * map.entries / map.limit.max(1))
        };
        [map.name.clone(), map.entries.to_string(), map.limit.to_string(), used]
    });
    text += &table(pen, ["MAP", "ENTRIES", "LIMIT", "USED"], maps);

    text += &format!(
        "\nIts cgroup can be charged {} MiB with a full flow table, and {} MiB with every map full.\n",
        report.memory.with_full_flow_table_bytes.div_ceil(1 << 20),
        report.memory.with_full_maps_bytes.div_ceil(1 << 20),
    );

    let counters = &report.counters;
    let refused = [("drop", &counters.dropped), ("reject", &counters.rejected)]
        .into_iter()
        .flat_map(|(verdict, reasons)| {
            reasons
                .iter()
                .filter(|(_, packets)| **packets > 0)
                .map(move |(reason, packets)| [verdict.into(), reason.clone(), packets.to_string()])
        });
    text += &table(pen, ["VERDICT", "REASON", "PACKETS"], refused);

    let ports = status.service_ports.iter().flatten().map(|port| {
        [
            port.service.clone(),
            port.protocol.clone(),
            list(&port.frontends),
            list(&port.source_ranges),
            list(&port.backends),
        ]
    });
    text + &table(pen, ["SERVICE", "PROTOCOL", "FRONTENDS", "SOURCE RANGES", "BACKENDS"], ports)
}

/// The devices that could take the short cut, each with what blocks it there.
pub fn short_cut_devices(report: &Report) -> Vec<(String, Vec<String>)> {
    let devices = report.devices.iter().filter(|it| ["pod", "uplink"].contains(&it.role.as_str()));
    devices.map(|device| (device.name.clone(), device.short_cut_blocked_by.clone())).collect()
}

/// The devices and the reason, once for each reason, the most widespread first.
pub fn fold_blockers(devices: Vec<(String, Vec<String>)>) -> Vec<[String; 2]> {
    let (total, mut by_reason) = (devices.len(), BTreeMap::<_, Vec<_>>::new());
    for (name, reasons) in devices {
        for reason in reasons {
            by_reason.entry(reason).or_default().push(name.clone());
        }
    }
    let mut rows = Vec::from_iter(by_reason);
    rows.sort_by_key(|(_, names)| std::cmp::Reverse(names.len()));
    let devices = |names: &[String]| match names.len() == total {
        true => "every device".into(),
        false => list(names),
    };
    rows.into_iter().map(|(reason, names)| [devices(&names), reason]).collect()
}

/// The first few. JSON has them all.
fn list(items: &[impl Display]) -> String {
    some_of(items, 4)
}

/// Nothing, if there are no rows.
fn table<const N: usize>(
    pen: Pen,
    titles: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter(rows.map(|row| row.map(clean)));
    match rows.is_empty() {
        true => String::new(),
        false => format!("\n{}", pen.table(titles, &rows, usize::MAX)),
    }
}

#[cfg(test)]
mod tests {
    use super::fold_blockers;

    #[test]
    fn a_hundred_pods_with_one_reason_make_one_line() {
        let pods = (0..100).map(|n| (format!("veth{n}"), vec!["a qdisc".into(), "IPsec".into()]));
        let devices = pods.chain([("eth0".into(), vec!["IPsec".into()])]).collect();
        let want =
            [["every device", "IPsec"], ["veth0, veth1, veth2, veth3 and 96 more", "a qdisc"]];
        assert_eq!(fold_blockers(devices), want);
    }
}
