//! Flows that were seen, as `weir monitor -o json` prints them.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::Result;
use serde::Deserialize;
use weir_agent::api::monitor::{End, Line};
use weir_analysis::isolate::Demand;
use weir_analysis::workload_of;
use weir_input::{Problem, files};
use weir_model::{Cluster, Host, Key, Location, Protocol, Query, Source, Target};

#[derive(Deserialize)]
struct Seen {
    verdict: String,
    protocol: String,
    from: End,
    to: End,
}

pub fn read(paths: &[PathBuf], cluster: &Cluster) -> Result<Vec<Demand>> {
    let (mut demands, mut known, mut gap) = (Vec::new(), HashSet::new(), None);
    for source in files::sources(paths)? {
        let lines = source.text.lines().zip(1..).filter(|(text, _)| !text.trim().is_empty());
        for (text, number) in lines {
            let location = Location::new(source.name.clone(), number);
            if let Ok(Line::Skipped(_)) = serde_json::from_str(text) {
                gap = gap.or(Some(location));
                continue;
            }
            let seen: Seen = serde_json::from_str(text).map_err(|error| {
                Problem::new(format!("this is no flow: {error}"))
                    .at(location.clone())
                    .help("give the lines that `weir monitor -o json` prints")
            })?;
            // What was really stopped is no part of what works today.
            let passed = matches!(seen.verdict.as_str(), "allow" | "would-drop");
            let port = seen.to.port.zip(Protocol::named(&seen.protocol));
            let Some((port, protocol)) = port.filter(|_| passed) else { continue };
            let from = pod(cluster, &seen.from).map_or(Source::Address(seen.from.ip), Source::Pod);
            let host = pod(cluster, &seen.to).map_or(Host::Address(seen.to.ip), Host::Pod);
            let query = Query {
                from,
                to: Target { host, port: Some(port), protocol, portless: None },
                via: None,
            };
            if known.insert(format!("{} {}", query.from, query.to)) {
                demands.push(Demand { query, allow: true, location });
            }
        }
    }
    if let Some(location) = gap {
        let message = "the monitor skipped flows here, so some that must work may be missing";
        crate::output::problems::warn(&[Problem::new(message).at(location)]);
    }
    Ok(demands)
}

/// A pod that has gone since, or that manifests never name, is its workload, after which it is named.
fn pod(cluster: &Cluster, end: &End) -> Option<Key> {
    let (namespace, name) = end.pod.as_deref()?.split_once('/')?;
    let key = Key::new(namespace, name);
    if cluster.pod(&key).is_some() {
        return Some(key);
    }
    let is_its_own = |workload: &Key| {
        name.strip_prefix(workload.name.as_str()).is_some_and(|rest| rest.starts_with('-'))
    };
    let workloads =
        cluster.pods_in(namespace).filter(|pod| pod.owner_ref.is_some()).map(workload_of);
    workloads.filter(is_its_own).max_by_key(|workload| workload.name.len()).or(Some(key))
}
