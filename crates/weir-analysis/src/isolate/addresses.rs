//! The addresses that rules name. None is a pod's, since that passes from one pod to the next.

use std::net::IpAddr;

use weir_model::{Cluster, Family};

/// A tunnel's address lies among the pods', and on some clouds the nodes' own do too.
pub(super) fn is_a_nodes(cluster: &Cluster, address: IpAddr) -> bool {
    cluster.nodes().any(|node| node.lasting_addresses().any(|own| own == address))
}

/// The doubt about a flow from or to `address`.
pub(super) fn in_pod_range(address: IpAddr) -> String {
    format!(
        "no rule allows the flows of {address}, which lies among the pods' addresses but is no known \
         pod's: it may be a pod that has gone, or a node's tunnel"
    )
}

/// Whichever node takes a flow in may send it on to another under its own address or its
/// tunnel's. The error is the doubt that remains where those are not known.
pub(super) fn snat_addresses(cluster: &Cluster, family: Family) -> Result<Vec<IpAddr>, String> {
    let all = Vec::from_iter(cluster.nodes().filter_map(|node| node.primary_ip(family)));
    if all.iter().any(|&address| cluster.is_made_up(address)) {
        return Err("a node may SNAT this flow, and the input does not give the nodes' addresses; add the Nodes".into());
    }
    let tunnels = cluster.nodes().flat_map(|node| &node.tunnel_ips).filter(|&&ip| family.holds(ip));
    Ok(if all.len() > 1 { all.into_iter().chain(tunnels.copied()).collect() } else { Vec::new() })
}
