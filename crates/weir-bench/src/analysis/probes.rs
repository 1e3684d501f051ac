//! Holds `weir reach` to network-config-analyzer on generated Calico policies. The two write sets of
//! protocols in different ways, so both answers are asked about the same flows.

use std::fs;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail};
use ipnet::Ipv4Net;
use serde_json::Value;

use super::calico;
use super::run::{analyzer, run};
use crate::args::Args;

/// One in each range that the policies' nets make.
const ADDRESSES: [&str; 5] =
    ["192.0.2.1", "192.0.2.65", "192.0.2.129", "198.51.100.1", "203.0.113.1"];

/// The analyzer's name for a protocol, and a port or an ICMP type and code.
type Probe = (&'static str, u64, u64);

fn probes() -> Vec<Probe> {
    let ports = |protocol| [1, 79, 80, 81, 82, 83, 65535].map(|port| (protocol, port, 0));
    let portless = [
        ("ICMP", 0, 0),
        ("ICMP", 8, 0),
        ("ICMP", 3, 3),
        ("ICMP", 3, 4),
        ("GRE", 0, 0),
        ("ESP", 0, 0),
    ];
    ["TCP", "UDP", "SCTP"].into_iter().flat_map(ports).chain(portless).collect()
}

/// Whether an end of either program holds a pod or an address.
fn holds(end: &str, party: &str) -> bool {
    let Ok(address) = party.parse::<Ipv4Addr>() else {
        return end.trim_end_matches("[Pod]") == party;
    };
    let range = end
        .split_once('-')
        .and_then(|(first, last)| Some(first.parse().ok()?..=last.parse().ok()?));
    range.is_some_and(|it: std::ops::RangeInclusive<Ipv4Addr>| it.contains(&address))
        || end.parse().is_ok_and(|cidr: Ipv4Net| cidr.contains(&address))
}

fn weir_allows(edge: &Value, (protocol, number, code): Probe) -> Result<bool> {
    let among = |ranges: &Value, wanted: u64| {
        Ok(serde_json::from_value::<Vec<(u64, u64)>>(ranges.clone())?
            .iter()
            .any(|it| (it.0..=it.1).contains(&wanted)))
    };
    let portless = &edge["portless"];
    match protocol {
        "TCP" | "UDP" | "SCTP" => among(&edge["ports"][protocol.to_lowercase()], number),
        _ if portless.is_null() => Ok(edge["otherProtocols"] == true),
        "ICMP" => {
            let ranges: Vec<[(u64, u64); 2]> = serde_json::from_value(portless["icmp"].clone())?;
            Ok(ranges.iter().any(|it| (it[0]..=it[1]).contains(&(number, code))))
        }
        _ => among(&portless["protocols"], if protocol == "GRE" { 47 } else { 50 }),
    }
}

/// Reads `All connections`, or sets such as `{protocols:TCP, UDP,dst_ports:80-81,443}`, perhaps
/// after `All but`.
fn analyzer_allows(text: &str, (protocol, number, code): Probe) -> Result<bool> {
    if text == "All connections" {
        return Ok(true);
    }
    let (sets, mut any) = (text.strip_prefix("All but ").unwrap_or(text), false);
    for set in sets.trim_start_matches('{').trim_end_matches('}').split("},{") {
        let mut fields = Vec::<(&str, Vec<&str>)>::new();
        for item in set.split(',').map(str::trim) {
            match item.split_once(':') {
                Some((name, first)) => fields.push((name, vec![first])),
                None => fields.last_mut().context("a value has no field")?.1.push(item),
            }
        }
        let mut all = true;
        for (name, mut values) in fields {
            let is_inverted = values[0].starts_with("all but ");
            values[0] = values[0].trim_start_matches("all but ");
            let among = |wanted: u64| {
                values.iter().try_fold(false, |found, range| {
                    let (first, last) = range.split_once('-').unwrap_or((range, range));
                    anyhow::Ok(found || (first.parse()?..=last.parse()?).contains(&wanted))
                })
            };
            all &= is_inverted
                != match name {
                    "protocols" => values.contains(&protocol),
                    "dst_ports" | "icmp_type" => among(number)?,
                    "icmp_code" => among(code)?,
                    _ => bail!("unknown field `{name}`"),
                };
        }
        any |= all;
    }
    Ok(any != (sets != text))
}

/// The table, and the flows on which the two differ.
pub fn compare(args: &Args) -> Result<(String, Vec<String>)> {
    let (weir, analyzer, folder) = (args.weir()?, analyzer()?, tempfile::tempdir()?);
    let (mut verdicts, mut differing) = ([0; 2], Vec::new());
    for seed in 0..args.seeds {
        let (pods, manifests) = calico::cluster(seed);
        fs::write(folder.path().join("cluster.yaml"), &manifests)?;
        let ours: Value = serde_json::from_str(
            &run(&weir, "reach -f cluster.yaml -o json", folder.path())?.output,
        )?;
        let theirs =
            run(&analyzer, "--connectivity -r cluster.yaml -o txt_no_fw_rules", folder.path())?
                .output;
        let lines = theirs.lines().filter_map(|line| {
            let (from, rest) = line.split_once(" => ")?;
            Some((from, rest.split_once(" : ")?))
        });
        let (lines, before) = (Vec::from_iter(lines), differing.len());
        let parties = || pods.iter().map(String::as_str).chain(ADDRESSES);
        let pairs = parties().flat_map(|from| parties().map(move |to| (from, to)));
        for (from, to) in
            pairs.filter(|(from, to)| from != to && (from.contains('/') || to.contains('/')))
        {
            let is_theirs = |ends: &str, party| ends.split(',').any(|end| holds(end, party));
            let is_ours = |end: &Value, party| end.as_str().is_some_and(|end| holds(end, party));
            let edges = ours["edges"].as_array().into_iter().flatten();
            let edges = Vec::from_iter(
                edges.filter(|it| is_ours(&it["from"], from) && is_ours(&it["to"], to)),
            );
            let lines = Vec::from_iter(
                lines.iter().filter(|it| is_theirs(it.0, from) && is_theirs(it.1.0, to)),
            );
            for probe in probes() {
                let (mut allowed, mut expected) = (false, false);
                for edge in &edges {
                    allowed |= weir_allows(edge, probe)?;
                }
                for (_, (_, text)) in &lines {
                    expected |= analyzer_allows(text, probe)
                        .with_context(|| format!("cannot read the analyzer's `{text}`"))?;
                }
                verdicts[usize::from(expected)] += 1;
                if allowed != expected {
                    let who = if allowed { "weir" } else { "the analyzer" };
                    differing.push(format!(
                        "seed {seed}: only {who} allows {from} to {to} on {probe:?}"
                    ));
                }
            }
        }
        if let Some(first) = differing.get(before) {
            eprintln!("{first}, in:\n{manifests}");
        }
    }
    let table = format!(
        "`weir reach` and network-config-analyzer on generated Calico policies.\n\n\
         | clusters | flows allowed | flows denied | that differ |\n| ---: | ---: | ---: | ---: |\n\
         | {} | {} | {} | {} |\n",
        args.seeds,
        verdicts[1],
        verdicts[0],
        differing.len()
    );
    differing.truncate(5);
    Ok((table, differing))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_analyzers_sets_are_read() {
        for (text, probe, allowed) in [
            ("All but {protocols:ICMP, TCP}", ("TCP", 80, 0), false),
            ("All but {protocols:ICMP, TCP}", ("GRE", 0, 0), true),
            ("{protocols:TCP,dst_ports:1-79,81-89}", ("TCP", 81, 0), true),
            ("{protocols:TCP,dst_ports:1-79,81-89}", ("TCP", 80, 0), false),
            ("{protocols:ICMP,icmp_type:3,icmp_code:4}", ("ICMP", 3, 3), false),
            ("{protocols:GRE},{protocols:ICMP,icmp_type:3,icmp_code:4}", ("ICMP", 3, 4), true),
        ] {
            assert_eq!(analyzer_allows(text, probe).unwrap(), allowed, "{text} {probe:?}");
        }
        assert!(analyzer_allows("{methods:GET}", ("TCP", 80, 0)).is_err());
    }
}
