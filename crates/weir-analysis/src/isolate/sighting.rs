//! The flows that `weir monitor` saw, and what they tell of their ends.

use std::collections::HashMap;
use std::net::SocketAddr;

use ipnet::IpNet;
use weir_model::{Cluster, Key, Location, Name, Protocol, Settings, Timestamp};

use crate::{Addresses, workload_of};

/// A flow that one node let through.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub location: Location,
    pub time: Option<Timestamp>,
    /// The node that saw it.
    pub node: Name,
    pub protocol: Protocol,
    pub from: Party,
    /// After translation.
    pub to: Party,
    pub service: Option<Key>,
    /// What the client called, if that node translated it.
    pub dialled: Option<SocketAddr>,
}

/// One end of a [`Sighting`], as far as the node knew it.
#[derive(Clone, Debug)]
pub struct Party {
    pub address: SocketAddr,
    pub pod: Option<Key>,
    /// The node whose own address it is.
    pub node: Option<Name>,
}

/// An agent may know only its own node's pods, so each node names one end of a flow between two.
pub(super) fn share_names(sightings: &mut [Sighting]) {
    let id = |seen: &Sighting| (seen.protocol, seen.from.address, seen.to.address);
    let mut names = HashMap::<_, [Option<Key>; 2]>::new();
    for seen in sightings.iter() {
        let [from, to] = names.entry(id(seen)).or_default();
        *from = from.take().or_else(|| seen.from.pod.clone());
        *to = to.take().or_else(|| seen.to.pod.clone());
    }
    for seen in sightings {
        let [from, to] = names.get(&id(seen)).cloned().unwrap_or_default();
        seen.from.pod = seen.from.pod.take().or(from);
        seen.to.pod = seen.to.pod.take().or(to);
    }
}

/// Unless the flag says where it is, the range may be wider than the Nodes show: nodes come and go,
/// and some CNIs do not use `podCIDRs`. Then what lies near a pod's address is taken for a pod's.
pub(super) fn likely_pod_range(
    cluster: &Cluster,
    settings: &Settings,
    sightings: &[Sighting],
) -> Addresses {
    let ends = sightings.iter().flat_map(|seen| [&seen.from, &seen.to]);
    let named = ends.filter(|end| end.pod.is_some() && end.node.is_none());
    let pods = cluster.pods().filter(|pod| !pod.host_network).flat_map(|pod| pod.ips.clone());
    let known = pods.filter(|&ip| !cluster.is_made_up(ip));
    let named = named.map(|end| end.address.ip());
    let near = named.chain(known).filter(|_| settings.cluster_cidrs.is_empty());
    let near = near.filter_map(|ip| IpNet::new(ip, if ip.is_ipv4() { 16 } else { 56 }).ok());
    near.map(|range| range.trunc()).chain(settings.pod_ranges(cluster)).collect()
}

/// A pod that has gone since, or that manifests never name, is of the workload that it is named
/// after.
pub(super) fn workload_named(cluster: &Cluster, key: &Key) -> Key {
    if let Some(pod) = cluster.pod(key) {
        return workload_of(pod);
    }
    let is_its_own = |workload: &Key| {
        key.name.strip_prefix(&*workload.name).is_some_and(|rest| rest.starts_with('-'))
    };
    let owned = cluster.pods_in(&key.namespace).filter(|pod| pod.owner_ref.is_some());
    let workloads = owned.map(workload_of).filter(is_its_own);
    workloads.max_by_key(|workload| workload.name.len()).unwrap_or_else(|| key.clone())
}
