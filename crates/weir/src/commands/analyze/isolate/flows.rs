//! Flows that were seen, as `weir monitor -o json` prints them.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use serde::Deserialize;
use weir_agent::api::monitor::{End, Line};
use weir_analysis::isolate::{Party, Sighting};
use weir_input::{Problem, files};
use weir_model::{Key, Location, Protocol};

#[derive(Deserialize)]
struct Seen {
    time: Option<String>,
    node: Option<String>,
    verdict: String,
    protocol: String,
    from: End,
    to: End,
    service: Option<String>,
    dialled: Option<SocketAddr>,
}

pub fn read(paths: &[PathBuf]) -> Result<Vec<Sighting>> {
    let (mut sightings, mut gap) = (Vec::new(), None);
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
            let protocol = Protocol::named(&seen.protocol).filter(|_| seen.to.port.is_some());
            let Some(protocol) = protocol.filter(|_| passed) else { continue };
            let time = seen.time.and_then(|time| time.parse::<jiff::Timestamp>().ok());
            sightings.push(Sighting {
                location,
                time: time.map(jiff::Timestamp::as_second),
                node: seen.node.unwrap_or_default().into(),
                protocol,
                from: party(&seen.from),
                to: party(&seen.to),
                service: seen.service.as_deref().and_then(key),
                dialled: seen.dialled,
            });
        }
    }
    if let Some(location) = gap {
        let message = "the monitor skipped flows here, so some that must work may be missing";
        crate::output::problems::warn(&[Problem::new(message).at(location)]);
    }
    Ok(sightings)
}

fn party(end: &End) -> Party {
    Party {
        address: SocketAddr::new(end.ip.to_canonical(), end.port.unwrap_or_default()),
        pod: end.pod.as_deref().and_then(key),
        node: end.node.as_deref().map(Into::into),
    }
}

fn key(text: &str) -> Option<Key> {
    text.split_once('/').map(|(namespace, name)| Key::new(namespace, name))
}
