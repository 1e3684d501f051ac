//! Changes to the ports of nodes that lead to pods.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use weir_model::{Cluster, Key, Kind, Pod, Protocol};

use super::effect::Side;
use super::services::Reroute;
use crate::workload_of;

/// A workload, and a port that it takes on its nodes.
type Claim = (Key, (u16, Protocol));

/// For each, a pod that makes it, and where it leads.
fn claims(cluster: &Cluster) -> BTreeMap<Claim, (&Pod, BTreeSet<String>)> {
    let mut all = BTreeMap::<_, (_, BTreeSet<_>)>::new();
    for pod in cluster.pods().filter(|pod| pod.is_selectable()) {
        for (port, binding) in pod.ports.iter().filter_map(|it| Some((it, it.host_port?))) {
            let workload = workload_of(pod);
            let mut target = format!("{workload}:{}", port.number);
            target.extend(binding.address.map(|ip| format!(" by {ip}")));
            let claim = (workload, (binding.port, port.protocol));
            all.entry(claim).or_insert((pod, BTreeSet::new())).1.insert(target);
        }
    }
    all
}

pub(super) fn reroutes(old: &Cluster, new: &Cluster) -> Vec<Reroute> {
    let sides = [old, new].map(claims);
    let reroute = |claim: &Claim| {
        let [before, after] = sides.each_ref().map(|side| side.get(claim));
        let [old, new] =
            [before, after].map(|it| Vec::from_iter(it.into_iter().flat_map(|it| it.1.clone())));
        (old != new).then_some(Reroute {
            kind: Kind::Pod,
            key: claim.0.clone(),
            port: Some(claim.1),
            what: "host-port",
            old,
            new,
            side: if after.is_some() { Side::New } else { Side::Old },
            location: after.or(before)?.0.location.clone(),
        })
    };
    sides.iter().flat_map(BTreeMap::keys).sorted().dedup().filter_map(reroute).collect()
}
