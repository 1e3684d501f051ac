//! The answer as one HTML page. All that comes from the input travels in one JSON value, which the
//! script puts on the page as text only.

use std::collections::BTreeSet;

use anyhow::Result;
use indexmap::IndexSet;
use serde_json::{Value, json};
use weir_analysis::exposure::Exposure;
use weir_analysis::reach::{Members, Reach};
use weir_analysis::{Citation, Ports};

use crate::output::clean;

pub fn html(reach: &Reach, exposed: &[Exposure]) -> Result<String> {
    let (mut rules, mut allowed_by) = (IndexSet::new(), IndexSet::new());
    let mut links = Vec::with_capacity(4 * reach.links.len());
    for &link in &reach.links {
        let found = reach.allowed_by(link);
        let cited = Vec::from_iter(found.rules.into_iter().map(|rule| rules.insert_full(rule).0));
        links.extend([
            link.from,
            link.to,
            link.ports,
            allowed_by.insert_full((cited, found.own_node)).0 as u32,
        ]);
    }
    let used = BTreeSet::from_iter(reach.links.iter().flat_map(|link| [link.from, link.to]));
    let end = |(members, at): (&Members, u32)| match members {
        _ if !used.contains(&at) => Value::Null,
        Members::Addresses(set) => json!({"names": [set.to_string()]}),
        Members::Possible(words) => json!({"names": [clean(words)]}),
        Members::Workloads(keys) => json!({
            "namespace": keys.first().map(|key| clean(&key.namespace)),
            "names": Vec::from_iter(keys.iter().map(|key| clean(&key.name))),
        }),
    };
    let ports = |ports: &Ports| json!({"text": ports.to_string(), "wide": ports.has_other()});
    let rule = |it: &Citation| {
        let (subject, peer, ports) = it.terms();
        json!({
            "direction": it.direction.name(),
            "title": clean(it.words()),
            "location": clean(it.location()),
            "terms": [clean(subject), clean(peer), clean(ports)],
        })
    };
    let way_in = |it: &Exposure| {
        [
            clean(&it.service.key),
            super::table::way_in(it),
            it.sources.to_string(),
            clean(it.backends.join(", ")),
        ]
    };
    let rest = json!({
        "ends": Vec::from_iter(reach.ends.iter().zip(0..).map(end)),
        "ports": Vec::from_iter(reach.ports.iter().map(ports)),
        "allowedBy": Vec::from_iter(allowed_by),
        "rules": Vec::from_iter(rules.iter().map(rule)),
        "exposed": Vec::from_iter(exposed.iter().map(way_in)),
    });
    // With no `<` in it, nothing can end the element that holds it.
    let data = serde_json::to_string(&(rest, links))?.replace('<', "\\u003c");
    Ok(format!(
        include_str!("page.html"),
        style = include_str!("page.css"),
        data = data,
        script = include_str!("page.js"),
    ))
}
