//! Looks up the names in a query, and picks the addresses that they mean.

use std::net::{IpAddr, SocketAddr};

use super::flow::{Flow, Origin, QueryError};
use super::suggest;
use crate::{Cluster, Family, Host, Key, Name, Node, Pod, Query, Source};

/// The sending end, before a family is chosen.
struct Sender {
    origin: Origin,
    host_pod: Option<Key>,
    /// `None` for the outside, whose node follows from the target.
    node: Option<Name>,
    addresses: Vec<IpAddr>,
}

pub fn resolve(cluster: &Cluster, query: &Query) -> Result<Flow, QueryError> {
    let via = query.via.as_deref().map(|name| node(cluster, name)).transpose()?;
    let sender = sender(cluster, &query.from, via)?;
    let mut targets = targets(cluster, &query.to.host)?;
    if let Some(portless) = query.to.portless {
        if let Host::Service(key) = &query.to.host {
            return Err(QueryError(format!(
                "Service {key} has only ports; for {portless}, name a pod or an address"
            )));
        }
        targets.retain(|&ip| portless.family().is_none_or(|family| family.holds(ip)));
        if let Some(family) = portless.family().filter(|_| targets.is_empty()) {
            return Err(QueryError(format!(
                "the target {} has no {family} address; /icmp is for IPv4, and /icmpv6 for IPv6",
                query.to
            )));
        }
    }
    let home = sender.node.as_deref().and_then(|name| cluster.node(name));

    let named_node = sender.origin == Origin::Node && !matches!(query.from, Source::Address(_));
    let source_for = |target: IpAddr| {
        let own = target.is_loopback() || home.is_some_and(|node| node.holds(target));
        let usual = Family::of(target).first(sender.addresses.iter().copied());
        if named_node && own { Some(target) } else { usual }
    };
    // A family that the source has only because we made it up comes last.
    let (source, target) = (targets.iter())
        .filter_map(|&target| Some((source_for(target)?, target)))
        .min_by_key(|&(source, _)| cluster.is_made_up(source))
        .ok_or_else(|| no_common_family(query, &targets))?;

    let entry = || {
        via.or_else(|| cluster.node_at(target))
            .or_else(|| cluster.made_up.default_node(cluster.nodes()))
            .map(|node| node.name.clone())
    };
    let node = (sender.node.or_else(entry))
        .ok_or_else(|| QueryError("there is no node by which outside traffic can enter".into()))?;
    let target = SocketAddr::new(target, query.to.port);
    let Sender { origin, host_pod, .. } = sender;
    Ok(Flow {
        origin,
        host_pod,
        node,
        source,
        target,
        protocol: query.to.protocol,
        portless: query.to.portless,
    })
}

fn no_common_family(query: &Query, targets: &[IpAddr]) -> QueryError {
    let Query { from, to, .. } = query;
    QueryError(match targets.first() {
        Some(&ip) => format!("{from} has no {} address from which to reach {to}", Family::of(ip)),
        None => format!("the target {to} has no address"),
    })
}

fn sender(cluster: &Cluster, source: &Source, via: Option<&Node>) -> Result<Sender, QueryError> {
    let as_node = |node: &Node, addresses| Sender {
        origin: Origin::Node,
        host_pod: None,
        node: Some(node.name.clone()),
        addresses,
    };
    let as_pod = |pod: &Pod, addresses| {
        let node = pod.node.clone();
        let node = node.ok_or_else(|| QueryError(format!("{} is on no node yet", pod.shown())))?;
        let origin = if pod.host_network { Origin::Node } else { Origin::Pod(pod.key.clone()) };
        let host_pod = pod.host_network.then(|| pod.key.clone());
        Ok(Sender { origin, host_pod, node: Some(node), addresses })
    };
    match source {
        Source::Node(name) => node(cluster, name).map(|node| as_node(node, primary_ips(node))),
        Source::Pod(key) => {
            let pod = pod(cluster, key, via)?;
            match pod.node.as_deref().and_then(|name| cluster.node(name)) {
                Some(node) if pod.host_network => as_pod(pod, primary_ips(node)),
                _ => as_pod(pod, pod.ips.clone()),
            }
        }
        &Source::Address(ip) if ip.is_loopback() || ip.is_unspecified() || ip.is_multicast() => {
            Err(QueryError(format!(
                "{ip} does not say who is calling; write NAMESPACE/NAME, node:NAME or their address"
            )))
        }
        &Source::Address(ip) => {
            // Several nodes may hold one address, as they do a node-local DNS cache's.
            if let Some(node) = via.filter(|node| node.holds(ip)).or_else(|| cluster.node_at(ip)) {
                Ok(as_node(node, vec![ip]))
            } else if let Some(pod) = cluster.pod_at(ip) {
                as_pod(pod, vec![ip])
            } else {
                Ok(Sender {
                    origin: Origin::Outside,
                    host_pod: None,
                    node: None,
                    addresses: vec![ip],
                })
            }
        }
    }
}

fn targets(cluster: &Cluster, host: &Host) -> Result<Vec<IpAddr>, QueryError> {
    match host {
        Host::Address(ip) => Ok(vec![*ip]),
        Host::Node(name) => node(cluster, name).map(primary_ips),
        Host::Pod(key) => pod(cluster, key, None).map(|pod| pod.ips.clone()),
        Host::Service(key) => {
            let service = cluster.service(key).ok_or_else(|| suggest::no_service(cluster, key))?;
            match service.why_ignored() {
                Some(why) if service.cluster_ips.is_empty() => Err(QueryError(format!(
                    "Service {key} {why}, so there is no address to call; name a pod or an address"
                ))),
                _ => Ok(service.cluster_ips.clone()),
            }
        }
    }
}

fn node<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a Node, QueryError> {
    cluster.node(name).ok_or_else(|| suggest::no_node(cluster, name))
}

/// One for each family, in the order in which the node lists them.
fn primary_ips(node: &Node) -> Vec<IpAddr> {
    node.addresses().filter(|&ip| node.primary_ip(Family::of(ip)) == Some(ip)).collect()
}

/// The pod of that name, else the best of the workload's: one on `via`, then one that is running.
fn pod<'a>(cluster: &'a Cluster, key: &Key, via: Option<&Node>) -> Result<&'a Pod, QueryError> {
    let of_workload = |pod: &&Pod| {
        pod.key.namespace == key.namespace
            && (pod.owner_ref.as_ref().is_some_and(|owner_ref| owner_ref.name == key.name)
                || pod.deployment() == Some(&key.name))
    };
    let best = || {
        cluster.pods().filter(of_workload).min_by_key(|pod| {
            let elsewhere = via.is_some_and(|node| pod.node.as_ref() != Some(&node.name));
            (pod.finished, pod.ips.is_empty(), elsewhere, pod.terminating, !pod.ready)
        })
    };
    let exact = cluster.pod(key);
    let pod = exact.filter(|pod| !pod.stand_in).or_else(best).or(exact);
    match pod {
        None => Err(suggest::no_pod(cluster, key)),
        Some(pod) if pod.finished => {
            Err(QueryError(format!("{key} has finished, and so has no address any more")))
        }
        Some(pod) if pod.ips.is_empty() => Err(QueryError(format!("{key} has no address yet"))),
        Some(pod) => Ok(pod),
    }
}
