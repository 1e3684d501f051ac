//! Changes to where a Service leads, and to who may use it.

use std::collections::{BTreeMap, BTreeSet};

use weir_model::{
    Cluster, Family, Key, Kind, Location, Protocol, Selector, Service, ServicePort, ServiceType,
    TargetPort, TrafficPolicy,
};

use super::effect::Side;
use crate::exposure::admitted;
use crate::{Addresses, backends};

/// A change to where a Service, a redirect or a hostPort leads, or to who may use it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reroute {
    /// Of the Service or the redirect policy. For a hostPort it is `Pod`, with the workload's key.
    pub kind: Kind,
    pub key: Key,
    /// `None` where it is about the whole Service.
    pub port: Option<(u16, Protocol)>,
    pub what: &'static str,
    pub old: Vec<String>,
    pub new: Vec<String>,
    pub side: Side,
    pub location: Location,
}

/// One thing about a Service that decides flows. Its value is `None` where the input leaves it to a
/// controller, which is no difference from any value.
type Aspect<'a> = (&'static str, Option<Vec<String>>, &'a Location);

pub(super) fn reroutes(old: &Cluster, new: &Cluster) -> Vec<Reroute> {
    let clusters = [old, new];
    let keys =
        BTreeSet::from_iter(old.services().chain(new.services()).map(|service| &service.key));
    let mut all = Vec::new();
    for key in keys {
        // No proxy serves a headless Service, but its name leads to its pods.
        let leads = |it: &&Service| it.why_ignored().is_none() || is_headless(it);
        let services = clusters.map(|it| it.service(key).filter(leads));
        let mut note = |port, what, [old, new]: [Vec<String>; 2], side, location: &Location| {
            if old != new {
                all.push(Reroute {
                    kind: Kind::Service,
                    key: key.clone(),
                    port,
                    what,
                    old,
                    new,
                    side,
                    location: location.clone(),
                });
            }
        };
        let mut ports = BTreeMap::<_, [Option<(&Service, &ServicePort)>; 2]>::new();
        for (side, service) in services.into_iter().enumerate() {
            for (service, port) in
                service.iter().flat_map(|&it| it.ports.iter().map(move |port| (it, port)))
            {
                ports.entry((port.port, port.protocol)).or_default()[side] = Some((service, port));
            }
        }

        let mut aspects = Vec::new();
        for (number, sides) in ports {
            let names = [0, 1].map(|side| {
                sides[side].map(|(it, port)| backends::names(clusters[side], it, port))
            });
            match (sides, names) {
                ([Some((_, old)), Some((_, new))], [Some(before), Some(after)]) => {
                    // With no backend to show it, the target port still tells what a new pod gets.
                    let idle = before.is_empty() && after.is_empty();
                    note(Some(number), "backends", [before, after], Side::New, &new.location);
                    let pairs = of_port(old, idle).into_iter().zip(of_port(new, idle));
                    aspects.extend(pairs.map(|pair| (Some(number), pair)));
                }
                (_, names) => {
                    let side = if sides[1].is_some() { Side::New } else { Side::Old };
                    let shown = |names: Vec<String>| {
                        if names.is_empty() { vec!["no backend".into()] } else { names }
                    };
                    let values = names.map(|names| names.map(shown).unwrap_or_default());
                    if let Some((_, port)) = sides[side as usize] {
                        note(Some(number), "port", values, side, &port.location);
                    }
                }
            }
        }
        match services {
            [Some(before), Some(after)] => {
                let pairs = of_service(old, before).into_iter().zip(of_service(new, after));
                aspects.extend(pairs.map(|pair| (None, pair)));
            }
            [None, Some(after)]
                if after.kind != ServiceType::ClusterIp || !after.external_ips.is_empty() =>
            {
                let shown = of_service(new, after).into_iter();
                let exposing =
                    shown.filter(|it| matches!(it.0, "type" | "source-ranges" | "external-ips"));
                aspects.extend(exposing.map(|it| (None, ((it.0, Some(Vec::new()), it.2), it))));
            }
            _ => {}
        }
        for (port, ((what, before, _), (_, after, location))) in aspects {
            if let Some((before, after)) = before.zip(after) {
                note(port, what, [before, after], Side::New, location);
            }
        }
    }
    all
}

fn is_headless(service: &Service) -> bool {
    service.headless && service.kind != ServiceType::ExternalName
}

fn texts<T: ToString + Ord>(items: impl IntoIterator<Item = T>) -> Vec<String> {
    BTreeSet::from_iter(items).iter().map(T::to_string).collect()
}

fn of_port(port: &ServicePort, idle: bool) -> [Aspect<'_>; 2] {
    let target = match &port.target {
        None => port.port.to_string(),
        Some(TargetPort::Number(number)) => number.to_string(),
        Some(TargetPort::Named(name)) => name.to_string(),
    };
    [
        ("target-port", idle.then(|| vec![target]), &port.location),
        ("node-port", port.node_port.map(|number| texts([number])), &port.location),
    ]
}

fn of_service<'a>(cluster: &Cluster, service: &'a Service) -> [Aspect<'a>; 9] {
    let stated = |texts: Vec<String>| Some(texts).filter(|texts| !texts.is_empty());
    let policy = |policy| texts([if policy == TrafficPolicy::Local { "Local" } else { "Cluster" }]);
    let kind = match service.kind {
        ServiceType::ClusterIp if service.headless => "headless",
        ServiceType::LoadBalancer => "LoadBalancer",
        ServiceType::NodePort => "NodePort",
        ServiceType::ClusterIp | ServiceType::ExternalName => "ClusterIP",
    };
    let ranges = &service.source_ranges;
    let sources = Family::ALL.map(|family| admitted(service, family));
    // A family that is not narrowed is said only where the Service has it.
    let said = Family::ALL.into_iter().zip(sources).filter(|(family, sources)| {
        service.served_ip(*family).is_some() || *sources != Addresses::family(*family)
    });
    let sources = said.flat_map(|(_, sources)| sources.cidrs());
    let balanced = service.kind == ServiceType::LoadBalancer;
    let ingress = service
        .ingress
        .iter()
        .map(|it| format!("{}{}", it.ip, if it.proxied { " (Proxy)" } else { "" }));
    let given_ips = service.cluster_ips.iter().filter(|&&ip| !cluster.is_made_up(ip));
    let selector = Selector::from(&service.selector);
    let (here, affinity) = (&service.location, service.affinity.as_ref());
    [
        ("type", Some(texts([kind])), here),
        ("selector", Some(texts(selector.requirements())), here),
        (
            "source-ranges",
            Some(texts(sources.filter(|_| balanced))),
            ranges.first().map_or(here, |it| &it.location),
        ),
        ("cluster-ips", stated(texts(given_ips)), here),
        (
            "load-balancer-ips",
            stated(texts(ingress)),
            service.ingress.first().map_or(here, |it| &it.location),
        ),
        (
            "external-ips",
            Some(texts(service.external_ips.iter().map(|ip| ip.value))),
            service.external_ips.first().map_or(here, |it| &it.location),
        ),
        (
            "internal-traffic-policy",
            Some(policy(service.internal_policy.value)),
            service.internal_policy.location.or(here),
        ),
        (
            "external-traffic-policy",
            Some(policy(service.external_policy.value)),
            service.external_policy.location.or(here),
        ),
        (
            "affinity-seconds",
            Some(texts(affinity.map(|it| it.value))),
            affinity.map_or(here, |it| &it.location),
        ),
    ]
}
