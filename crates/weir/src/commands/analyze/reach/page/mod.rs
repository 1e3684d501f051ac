//! The answer as one HTML page. All that comes from the input travels in one JSON value, which the
//! script puts on the page as text only.

mod layout;
mod names;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use indexmap::IndexSet;
use itertools::Itertools;
use serde_json::{Value, json};
use weir_analysis::exposure::Exposure;
use weir_analysis::reach::{Filter, Members, Reach};
use weir_analysis::{Citation, Ports};
use weir_model::{Cluster, Direction, Key, Kind, Name, Policy};

use self::layout::Layout;
use crate::output::clean;

/// How many characters of a name fit in a box.
const NAME_ROOM: usize = 28;
const NAMESPACE_ROOM: usize = 24;

pub fn html(
    cluster: &Cluster,
    filter: &Filter,
    reach: &Reach,
    exposed: &[Exposure],
) -> Result<String> {
    let used = BTreeSet::from_iter(reach.links.iter().flat_map(|link| [link.from, link.to]));
    let is_workload = |&(members, _): &(&Members, u32)| !members.workloads().is_empty();
    let workloads = reach.ends.iter().zip(0..).filter(is_workload).map(|(_, at)| at);
    let layout = Layout::of(&reach.links, &reach.ports, &workloads.collect());
    let keys = reach.ends.iter().flat_map(Members::workloads);
    let homes = names::shorten(keys.clone().map(|key| &*key.namespace), NAMESPACE_ROOM);
    let short = names::shorten(keys.map(|key| &*key.name), NAME_ROOM);

    let (mut rules, mut allowed_by) = (IndexSet::new(), IndexSet::new());
    let mut links = Vec::with_capacity(5 * reach.links.len());
    for (&link, own) in reach.links.iter().zip(&layout.own) {
        let found = reach.allowed_by(link);
        let cited = Vec::from_iter(found.rules.into_iter().map(|rule| rules.insert_full(rule).0));
        links.extend([
            link.from,
            link.to,
            link.ports,
            allowed_by.insert_full((cited, found.own_node)).0 as u32,
            own.map_or(0, |ports| ports + 1),
        ]);
    }
    let end = |(members, at): (&Members, u32)| match members {
        Members::Addresses(_) | Members::Possible(_) if !used.contains(&at) => Value::Null,
        Members::Addresses(set) => json!({"names": [set.to_string()]}),
        Members::Possible(words) => json!({"names": [clean(words)], "possible": true}),
        Members::Workloads(keys) => json!({
            "namespace": keys.first().map(|key| clean(&key.namespace)),
            "names": Vec::from_iter(keys.iter().map(|key| clean(&key.name))),
            "shortNamespace": keys.first().map(|key| clean(&homes[&*key.namespace])),
            "short": Vec::from_iter(keys.iter().map(|key| clean(&short[&*key.name]))),
        }),
    };
    let ports = |ports: &Ports| json!({"text": ports.to_string(), "wide": ports.has_other()});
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
        "ports": Vec::from_iter(layout.ports.iter().map(ports)),
        "shared": BTreeMap::from_iter(layout.shared.iter().map(|(to, it)| (to, (it.ports, &it.but)))),
        "ranks": layout.ranks.each_ref().map(BTreeMap::from_iter),
        "bare": bare_namespaces(cluster, filter),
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

/// The namespaces that have policies and no pod, each with its policies and their rules.
fn bare_namespaces(cluster: &Cluster, filter: &Filter) -> Vec<Value> {
    let is_bare = |name: &&Name| {
        let is_chosen = filter.chooses(&Key::new((*name).clone(), ""));
        !name.is_empty() && is_chosen && cluster.pods_in(name).next().is_none()
    };
    let policy = |policy: &Policy| {
        let cite = |direction, rule| Citation { policy, direction, rule };
        let rules = Direction::ALL.into_iter().filter(|&it| policy.applies(it)).map(|direction| {
            let entries = policy.rules[direction].iter().enumerate().flat_map(|(index, rule)| {
                (0..rule.peers.as_ref().map_or(1, Vec::len)).map(move |peer| (index, peer))
            });
            let rules = entries.map(|entry| rule(&cite(direction, Some(entry))));
            (direction.name(), Vec::from_iter(rules))
        });
        json!({
            "title": clean(format!("{} {}", Kind::from(policy.kind).name(), policy.key.name)),
            "location": clean(&policy.location),
            "rules": Vec::from_iter(rules),
        })
    };
    let names = cluster.policies().map(|policy| &policy.key.namespace).dedup().filter(is_bare);
    let namespace = |name: &Name| json!({"name": clean(name), "policies": Vec::from_iter(cluster.policies_in(name).map(policy))});
    names.map(namespace).collect()
}

fn rule(it: &Citation) -> Value {
    let (subject, peer, ports) = it.terms();
    json!({
        "direction": it.direction.name(),
        "title": clean(it.words()),
        "location": clean(it.location()),
        "terms": [clean(subject), clean(peer), clean(ports)],
    })
}
