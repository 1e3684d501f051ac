//! Plays the scheduler: every node that is named exists, and every pod is on one.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnet::IpNet;

use super::draft::Draft;
use crate::{Key, Name, Node, Workload};

/// The node of an input that names none.
const ONLY_NODE: &str = "node-1";

pub(super) fn add_nodes(draft: &mut Draft, workloads: &[Workload]) {
    let templates = workloads.iter().flat_map(|it| it.other_templates.iter().chain([&it.template]));
    let pods = draft.pods.values().chain(templates);
    let endpoints = draft.slices.values().flat_map(|slice| &slice.endpoints);
    let mut named: BTreeSet<Name> = pods
        .filter_map(|pod| pod.node.clone())
        .chain(endpoints.filter_map(|endpoint| endpoint.node.clone()))
        .collect();
    if named.is_empty() && draft.nodes.is_empty() {
        named.insert(ONLY_NODE.into());
    }
    named.retain(|name| !draft.nodes.contains_key(name));
    for name in &named {
        draft.nodes.insert(name.clone(), Node { name: name.clone(), ..Node::default() });
    }
    draft.made_up.nodes = named;
}

/// A pod goes where its address says that it is. The others go to the node where outside traffic
/// enters by default, so that a chart with a `Local` policy works as its author means it to.
pub(super) fn assign_nodes(draft: &mut Draft) {
    learn_from_slices(draft);
    let Some(default) = draft.made_up.default_node(draft.nodes.values()).map(|n| n.name.clone())
    else {
        return;
    };
    let homes = Homes::of(draft.nodes.values());
    for pod in draft.pods.values_mut().filter(|pod| pod.node.is_none() && !pod.finished) {
        let home = pod.ips.iter().find_map(|&ip| homes.find(ip));
        if home.is_none() {
            draft.made_up.placements.insert(pod.key.clone());
        }
        pod.node = Some(home.unwrap_or(&default).clone());
    }
}

/// A slice that points at a pod tells its address and node, where the pod itself does not.
fn learn_from_slices(draft: &mut Draft) {
    let silent: BTreeSet<Key> =
        draft.pods.values().filter(|pod| pod.ips.is_empty()).map(|pod| pod.key.clone()).collect();
    for slice in draft.slices.values() {
        for endpoint in &slice.endpoints {
            let Some(name) = endpoint.pod.clone() else { continue };
            let key = Key::new(slice.key.namespace.clone(), name);
            let Some(pod) = draft.pods.get_mut(&key) else { continue };
            if silent.contains(&key) && slice.family.first(pod.ips.iter().copied()).is_none() {
                pod.ips.push(endpoint.ip);
            }
            pod.node = pod.node.take().or_else(|| endpoint.node.clone());
        }
    }
}

/// The nodes, by their own addresses and their pods' ranges.
struct Homes {
    by_range: HashMap<IpNet, Name>,
    lengths: BTreeSet<u8>,
}

impl Homes {
    fn of<'a>(nodes: impl Iterator<Item = &'a Node>) -> Self {
        let mut by_range = HashMap::new();
        for node in nodes {
            for range in node.addresses().map(IpNet::from).chain(node.pod_cidrs.iter().copied()) {
                by_range.entry(range.trunc()).or_insert_with(|| node.name.clone());
            }
        }
        Self { lengths: by_range.keys().map(IpNet::prefix_len).collect(), by_range }
    }

    fn find(&self, ip: IpAddr) -> Option<&Name> {
        let mut around =
            self.lengths.iter().rev().filter_map(|&length| IpNet::new(ip, length).ok());
        around.find_map(|range| self.by_range.get(&range.trunc()))
    }
}
