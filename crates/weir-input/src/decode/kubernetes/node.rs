//! Nodes.

use std::net::IpAddr;

use weir_model::Node;

use crate::decode::address;
use crate::decode::context::{Decoded, Result};
use crate::decode::field::{Field, Known, known};
use crate::decode::meta::{Meta, OBJECT};
use crate::problem::quoted;

const SPEC: Known = known![podCIDR podCIDRs providerID taints unschedulable configSource externalID podPreemptionPolicy];
const STATUS: Known = known![
    addresses allocatable capacity conditions config daemonEndpoints declaredFeatures features
    images nodeInfo phase runtimeHandlers volumesAttached volumesInUse
];

pub fn node(object: Field<'_>) -> Result<Decoded> {
    let meta = Meta::of(object.object(OBJECT)?)?;
    let spec = object.get("spec").object(SPEC)?;
    let mut node = Node {
        location: object.location(),
        labels: meta.labels.labels()?,
        zone: meta.labels.get("topology.kubernetes.io/zone").name()?,
        pod_cidrs: spec.get("podCIDRs").each(Field::cidr)?,
        local_addresses: local_addresses(meta.annotations.get("weir.dev/local-addresses"))?,
        is_being_deleted: meta.is_being_deleted(),
        name: meta.name,
        ..Node::default()
    };
    if node.pod_cidrs.is_empty() {
        node.pod_cidrs.extend(spec.get("podCIDR").cidr()?);
    }
    node.tunnel_ips = tunnel_ips(meta.annotations, &node);
    for taint in spec.get("taints").list()? {
        let key = taint.object(known![key value effect timeAdded])?.get("key").text()?;
        node.is_being_deleted |= key == Some("ToBeDeletedByClusterAutoscaler");
        node.is_tainted |= key == Some(Node::TAINT);
    }
    // No verdict depends on these two, so a bad one is no reason to refuse the Node.
    let status = object.get("status").object(STATUS)?;
    let says = |field: Field<'_>, word| field.written("").is_ok_and(|it| it == Some(word));
    let mut conditions = status.get("conditions").list().into_iter().flatten();
    node.is_ready =
        conditions.any(|it| says(it.get("type"), "Ready") && says(it.get("status"), "True"));
    let runtime = status.get("nodeInfo").get("containerRuntimeVersion").written("");
    node.runtime = runtime.ok().flatten().unwrap_or_default().into();
    for entry in status.get("addresses").list()? {
        let entry = entry.object(known![type address])?;
        let internal = entry.get("type").word(&[
            ("InternalIP", Some(true)),
            ("ExternalIP", Some(false)),
            ("Hostname", None),
            ("InternalDNS", None),
            ("ExternalDNS", None),
        ]);
        let list = match entry.skip_if_live(internal)?.flatten() {
            Some(true) => &mut node.internal_ips,
            Some(false) => &mut node.external_ips,
            None => continue,
        };
        list.extend(entry.skip_if_live(entry.get("address").ip())?);
    }
    Ok(Decoded::Object(node.into()))
}

fn tunnel_ips(annotations: Field<'_>, node: &Node) -> Vec<IpAddr> {
    let calico = [
        "projectcalico.org/IPv4IPIPTunnelAddr",
        "projectcalico.org/IPv4VXLANTunnelAddr",
        "projectcalico.org/IPv6VXLANTunnelAddr",
        "projectcalico.org/IPv4WireguardInterfaceAddr",
        "projectcalico.org/IPv6WireguardInterfaceAddr",
    ];
    // Under Canal, which runs both, flannel carries the packets.
    let backend = annotations.get("flannel.alpha.coreos.com/backend-type").peek();
    if matches!(backend, Some("vxlan" | "ipip" | "wireguard")) {
        return node.pod_cidrs.iter().map(|range| range.network()).collect();
    }
    calico.into_iter().filter_map(|key| address::ip(annotations.get(key).peek()?)).collect()
}

fn local_addresses(field: Field<'_>) -> Result<Vec<IpAddr>> {
    let parts = field.text()?.unwrap_or_default().split(',').map(str::trim);
    let mut all = Vec::new();
    for part in parts.filter(|part| !part.is_empty()) {
        let ip = address::ip(part).map(Some).ok_or_else(|| {
            field
                .diagnostic(format!("the local address {} is not an IP address", quoted(part)))
                .help("separate addresses with commas, and give them no /length")
        });
        all.extend(field.skip_if_live(ip)?);
    }
    Ok(all)
}
