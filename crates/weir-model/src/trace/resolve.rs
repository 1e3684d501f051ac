//! Looks up the names in a query, and picks the addresses that they mean.

use std::net::{IpAddr, SocketAddr};

use super::flow::{Flow, Origin, QueryError};
use super::suggest;
use crate::services::headless;
use crate::{
    Cluster, Family, Host, Key, Name, Node, Pod, Protocol, Query, Service, ServicePort, Source,
    Target, some_of,
};

/// The sending end, before a family is chosen.
struct Sender {
    origin: Origin,
    host_pod: Option<Key>,
    /// `None` for the outside, whose node follows from the target.
    node: Option<Name>,
    addresses: Vec<IpAddr>,
}

/// The flow that `query` means. Of the flows to a headless Service's pods, it is the first.
pub fn resolve(cluster: &Cluster, query: &Query) -> Result<Flow, QueryError> {
    let first = resolve_all(cluster, query)?.into_iter().next();
    first.ok_or_else(|| QueryError(format!("the target {} has no address", query.to)))
}

/// One flow, or for a headless Service one to each address that DNS gives, which may be none.
pub fn resolve_all(cluster: &Cluster, query: &Query) -> Result<Vec<Flow>, QueryError> {
    let via = query.via.as_deref().map(|name| node(cluster, name)).transpose()?;
    let mut sender = sender(cluster, &query.from, via, None)?;
    let port = port(cluster, &query.to)?;
    let headless = headless_target(cluster, query);
    let mut targets = match headless {
        Some(service) => records(cluster, service)?,
        None => targets(cluster, &query.to.host, None)?,
    };
    // A workload that calls itself means another replica, at whichever end leaves the choice open.
    if let Origin::Pod(caller) = sender.origin.clone()
        && let Some(own) = cluster.pod(&caller).map(|pod| &pod.ips)
        && targets.iter().any(|ip| own.contains(ip))
    {
        let mut others = match headless {
            Some(_) => targets.clone(),
            None => self::targets(cluster, &query.to.host, Some(&caller))?,
        };
        others.retain(|ip| !own.contains(ip));
        let stands_for_all = cluster.made_up.second_replicas.iter().any(|key| {
            cluster.pod(key).zip(cluster.pod(&caller)).is_some_and(|(a, b)| a.shown() == b.shown())
        });
        if others.is_empty() || headless.is_some() && stands_for_all {
            sender = self::sender(cluster, &query.from, via, Some(&caller))?;
        } else {
            targets = others;
        }
    }
    if let Some(family) = query.to.portless.and_then(|portless| portless.family()) {
        targets.retain(|&ip| family.holds(ip));
        if targets.is_empty() {
            return Err(QueryError(format!(
                "the target {} has no {family} address; /icmp is for IPv4, and /icmpv6 for IPv6",
                query.to
            )));
        }
    }
    if headless.is_none() {
        return Ok(vec![flow(cluster, query, &sender, via, &targets, port)?]);
    } else if targets.is_empty() {
        return Ok(Vec::new());
    }
    let family = Family::of(flow(cluster, query, &sender, via, &targets, port)?.source);
    let each = targets.into_iter().filter(|&ip| family.holds(ip));
    each.map(|ip| flow(cluster, query, &sender, via, &[ip], port)).collect()
}

pub(super) fn headless_target<'a>(cluster: &'a Cluster, query: &Query) -> Option<&'a Service> {
    let Host::Service(key) = &query.to.host else { return None };
    cluster.service(key).filter(|service| service.headless)
}

fn records(cluster: &Cluster, service: &Service) -> Result<Vec<IpAddr>, QueryError> {
    if service.selector.is_empty() && cluster.slices_of(&service.key).next().is_none() {
        return Err(QueryError(format!(
            "Service {} is headless and has no selector, so its addresses are not known; name one",
            service.key
        )));
    }
    Ok(headless::records(cluster, service).iter().map(|record| record.ip).collect())
}

pub(super) fn port(cluster: &Cluster, target: &Target) -> Result<(u16, Protocol), QueryError> {
    if let Some(portless) = target.portless {
        return match &target.host {
            Host::Service(key) => Err(QueryError(format!(
                "Service {key} has only ports; for {portless}, name a pod or an address"
            ))),
            Host::Pod(_) | Host::Node(_) | Host::Address(_) => Ok((0, target.protocol)),
        };
    }
    let key = match (target.port, &target.host) {
        (Some(port), _) => return Ok((port, target.protocol)),
        (None, Host::Service(key)) => key,
        (None, _) => return Err(QueryError(format!("the target {target} has no port"))),
    };
    let service = cluster.service(key).ok_or_else(|| suggest::no_service(cluster, key))?;
    let written =
        |it: &ServicePort| Target { port: Some(it.port), protocol: it.protocol, ..target.clone() };
    match &service.ports[..] {
        [only] => Ok((only.port, only.protocol)),
        [] => Err(QueryError(format!("Service {key} has no port; write {target}:PORT"))),
        several => Err(QueryError(format!(
            "Service {key} has {} ports; write one of {}",
            several.len(),
            some_of(several.iter().map(written), 6)
        ))),
    }
}

/// The flow to the first of `targets` that is in a family which the sender has.
fn flow(
    cluster: &Cluster,
    query: &Query,
    sender: &Sender,
    via: Option<&Node>,
    targets: &[IpAddr],
    (port, protocol): (u16, Protocol),
) -> Result<Flow, QueryError> {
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
        .ok_or_else(|| no_common_family(query, targets))?;

    let entry = || {
        via.or_else(|| cluster.node_at(target))
            .or_else(|| cluster.made_up.default_node(cluster.nodes()))
            .map(|node| node.name.clone())
    };
    let node = (sender.node.clone().or_else(entry))
        .ok_or_else(|| QueryError("there is no node by which outside traffic can enter".into()))?;
    let (origin, host_pod) = (sender.origin.clone(), sender.host_pod.clone());
    Ok(Flow {
        origin,
        host_pod,
        node,
        source,
        target: SocketAddr::new(target, port),
        protocol,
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

/// `avoided` is a pod that a workload means only if it has no other.
fn sender(
    cluster: &Cluster,
    source: &Source,
    via: Option<&Node>,
    avoided: Option<&Key>,
) -> Result<Sender, QueryError> {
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
            let pod = pod(cluster, key, via, avoided)?;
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

fn targets(
    cluster: &Cluster,
    host: &Host,
    avoided: Option<&Key>,
) -> Result<Vec<IpAddr>, QueryError> {
    match host {
        Host::Address(ip) => Ok(vec![*ip]),
        Host::Node(name) => node(cluster, name).map(primary_ips),
        Host::Pod(key) => pod(cluster, key, None, avoided).map(|pod| pod.ips.clone()),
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
fn pod<'a>(
    cluster: &'a Cluster,
    key: &Key,
    via: Option<&Node>,
    avoided: Option<&Key>,
) -> Result<&'a Pod, QueryError> {
    let best = || {
        cluster.pods_in(&key.namespace).filter(|pod| pod.belongs_to(key)).min_by_key(|pod| {
            let elsewhere = via.is_some_and(|node| pod.node.as_ref() != Some(&node.name));
            let is_avoided = avoided == Some(&pod.key);
            (pod.finished, pod.ips.is_empty(), is_avoided, elsewhere, pod.terminating, !pod.ready)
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
