//! Services that are more open, or more shut, than they seem.

use std::collections::{BTreeMap, HashMap, HashSet};

use weir_model::services::{Frontend, FrontendKind, frontends};
use weir_model::{Declared, Family, Pod, Service, ServiceType};

use super::matched::names;
use super::refusals::Port;
use super::report::{Culprit, Report, Severity};
use super::rules::Check;
use super::scene::{Scene, Served};
use crate::exposure::admitted;
use crate::{Addresses, some_of};

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let mut reachable = HashMap::new();
    for ports in scene.served.chunk_by(|a, b| a.service.key == b.service.key) {
        unreachable(scene, ports, &mut reachable, report);
        if ports[0].service.why_ignored().is_none() {
            ranges(ports[0].service, report);
        }
    }
    clashes(scene, report);
    rejected_redirects(scene, report);
}

fn rejected_redirects(scene: &Scene, report: &mut Report) {
    for policy in scene.cluster.redirects() {
        let id = policy.id();
        let on_nodes = scene
            .resolutions
            .iter()
            .filter_map(|(node, it)| Some((node, it.statuses.get(&id)?.rejection()?)));
        let on_nodes = Vec::from_iter(on_nodes);
        let Some((_, rejection)) = on_nodes.first() else { continue };
        let (severity, scope) = match on_nodes.len() == scene.resolutions.len() {
            true => (Severity::Error, String::new()),
            false => {
                (Severity::Warning, format!(" on {}", some_of(on_nodes.iter().map(|it| it.0), 3)))
            }
        };
        let message = format!("this redirect is rejected{scope}: {}", rejection.why.text);
        (report.add(
            Check::RedirectRejected,
            severity,
            Culprit::Redirect(policy),
            &rejection.why.location,
            message,
        ))
        .help("mend it, or give `weir check` the `--redirect-…` flags that the agents have");
    }
}

fn unreachable<'s>(
    scene: &'s Scene,
    ports: &[Served],
    reachable: &mut HashMap<(&'s [usize], Port), bool>,
    report: &mut Report,
) {
    let is_shut = |served: &&Served| {
        let is_shut = |backend: &crate::backends::Backend| {
            let Some(pod) = backend.pod.filter(|pod| pod.is_selectable()) else { return false };
            let port = (served.port.protocol, backend.address.port());
            let key = (scene.matrix.identities_of(pod), port);
            !*reachable.entry(key).or_insert_with(|| scene.is_reachable(pod, port))
        };
        !served.backends.is_empty() && served.backends.iter().all(is_shut)
    };
    let shut = Vec::from_iter(ports.iter().filter(is_shut));
    let Some(first) = shut.first() else { return };
    // A StatefulSet must name a headless Service, whether anybody calls it or not. What its
    // replicas need of it has a check of its own.
    let is_for_peers = |pod: &Pod| {
        let declared = scene.declaration_of(pod).map(|it| &it.declared);
        let Some(Declared::Pods(habits)) = declared else { return false };
        habits.peer_service.as_ref().is_some_and(|it| it.value == first.service.key.name)
    };
    if first.service.headless
        && (shut.len() < ports.len() || first.backends[0].pod.is_some_and(is_for_peers))
    {
        return;
    }
    let listed = some_of(shut.iter().map(|it| format!("{}/{}", it.port.port, it.port.protocol)), 4);
    let message = format!("policy lets nobody reach Service {} on {listed}", first.service.key);
    let pods = names(first.backends.iter().filter_map(|it| it.pod));
    let port = some_of(first.backends.iter().take(1).map(|it| it.address.port()), 1);
    (report.add(
        Check::ServiceUnreachable,
        Severity::warning_if(shut.len() == ports.len() && !first.service.headless),
        Culprit::Service(first.service),
        &first.port.location,
        message,
    ))
    .help(format!("allow port {port} in the ingress of {pods}, and in the egress of its clients"));
}

fn ranges(service: &Service, report: &mut Report) {
    let culprit = Culprit::Service(service);
    if let Some(location) = &service.legacy_source_ranges {
        let message =
            "no node enforces this annotation; only some clouds' load balancers read it".into();
        (report.add(
            Check::RangesIgnored,
            Severity::warning_if(service.source_ranges.is_empty()),
            culprit,
            location,
            message,
        ))
        .help("put the ranges in `spec.loadBalancerSourceRanges`");
    }
    let Some(first) = service.source_ranges.first() else { return };
    if service.kind != ServiceType::LoadBalancer {
        let message =
            "these source ranges guard nothing, because the Service is no load balancer".into();
        report
            .add(Check::RangesIgnored, Severity::Warning, culprit, &first.location, message)
            .help("set `type: LoadBalancer`, or remove the ranges");
        return;
    }
    let is_restricted = |family| admitted(service, family) != Addresses::family(family);
    if !Family::ALL.into_iter().any(is_restricted) {
        return;
    }
    for entry in service.ingress.iter().filter(|entry| entry.proxied) {
        let message = format!(
            "no node enforces the source ranges for {}, because of `ipMode: Proxy`",
            entry.ip
        );
        (report.add(Check::RangesIgnored, Severity::Note, culprit, &entry.location, message))
            .help("make sure that the load balancer itself enforces them")
            .related(&first.location, "the ranges");
    }
    for family in Family::ALL.into_iter().filter(|&family| service.served_ip(family).is_some()) {
        let has_address =
            service.ingress.is_empty() || service.ingress.iter().any(|it| family.holds(it.ip));
        if has_address
            && !service.source_ranges.iter().any(|range| family.holds(range.value.addr()))
        {
            let none = if family == Family::V4 { "0.0.0.0/32" } else { "::/128" };
            let message =
                format!("no source range is {family}, so every {family} client is let in");
            (report.add(
                Check::RangesOpenFamily,
                Severity::Warning,
                culprit,
                &first.location,
                message,
            ))
            .help(format!("add the {family} ranges that may connect, or `{none}` for none"));
        }
    }
    let is_balancers = |ip| service.ingress.iter().any(|entry| entry.ip == ip && !entry.proxied);
    for ip in service
        .external_ips
        .iter()
        .filter(|ip| is_restricted(Family::of(ip.value)) && !is_balancers(ip.value))
    {
        let message = format!(
            "the external IP {} lets in every source, whatever the source ranges say",
            ip.value
        );
        (report.add(Check::RangesBypassed, Severity::Warning, culprit, &ip.location, message))
            .help("remove it, or guard the backends with a NetworkPolicy")
            .related(&first.location, "these guard only the load balancer's addresses");
    }
    if let Some((port, number)) =
        service.ports.iter().find_map(|port| Some((port, port.node_port?)))
    {
        let message = format!(
            "node port {number} lets in whoever can reach a node, whatever the source ranges say"
        );
        (report.add(Check::RangesBypassed, Severity::Note, culprit, &port.location, message))
            .help("keep the nodes behind a firewall, or set `allocateLoadBalancerNodePorts: false` and remove `nodePort`")
            .related(&first.location, "these guard only the load balancer's addresses");
    }
}

fn clashes(scene: &Scene, report: &mut Report) {
    let of_nodes = HashSet::<_>::from_iter(scene.cluster.nodes().flat_map(|it| it.addresses()));
    let mut claims = BTreeMap::<_, Vec<Frontend>>::new();
    for Served { service, port, .. } in &scene.served {
        for family in Family::ALL {
            for frontend in frontends(service, port, family) {
                // A node port is on every address of every node.
                let address = frontend.address.filter(|&ip| {
                    frontend.kind == FrontendKind::ClusterIp || !of_nodes.contains(&ip)
                });
                claims
                    .entry((family, address, frontend.port, port.protocol))
                    .or_default()
                    .push(frontend);
            }
        }
    }
    for ((.., number, protocol), mut rivals) in claims.into_iter().filter(|it| it.1.len() > 1) {
        rivals.sort_by_cached_key(Frontend::rank);
        for (at, loser) in rivals.iter().enumerate() {
            let beats = |it: &&Frontend| {
                it.service.key != loser.service.key
                    && it.address.zip(loser.address).is_none_or(|(a, b)| a == b)
            };
            let Some(winner) = rivals[..at].iter().find(beats) else { continue };
            let address = loser
                .address
                .or(winner.address)
                .map_or("node port".into(), |ip| format!("{ip} port"));
            let message = format!(
                "{address} {number}/{protocol} also belongs to Service {}, which gets its traffic",
                winner.service.key
            );
            (report.add(
                Check::FrontendClash,
                Severity::Error,
                Culprit::Service(loser.service),
                loser.location,
                message,
            ))
            .help("give one of them another address or port")
            .related(winner.location, format!("this {} wins", winner.kind));
        }
    }
}
