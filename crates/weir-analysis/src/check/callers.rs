//! Webhooks, routes and monitors whose calls cannot get through.
//!
//! Who makes such a call is seldom in the input, so a call is blocked only if no rule lets in
//! anybody who could be its caller.

use std::collections::HashMap;
use std::mem::discriminant;

use itertools::Itertools;
use weir_model::{
    Call, CalledPort, Callee, Caller, Declaration, Declared, Direction, Located, Peer, Pod,
    PodSelector, Selector, Service, ServiceType, TargetPort,
};

use super::index::LabelIndex;
use super::matched::names;
use super::refusals::Port;
use super::report::{Culprit, Report, Severity};
use super::rules::Check;
use super::scene::{MANY, Scene, Served};
use super::slips::is_typo;
use super::suspects::{Suspects, has_mark, is_marked};
use crate::{Citation, some_of, words, workload_of};

/// A pod that refuses a call.
struct Refused<'a> {
    pod: &'a Pod,
    port: Port,
    line: Citation<'a>,
    /// No rule lets in anybody who might be the caller under another name.
    is_sure: bool,
}

/// Pods and their ports, of which the caller needs one.
type Ways<'a> = Vec<(Option<&'a Pod>, u16)>;

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let services = scene.cluster.services().map(|it| (Some(&it.key.namespace), &it.labels, it));
    let services = LabelIndex::of(services);
    let mut suspects = HashMap::new();
    for declaration in &scene.declarations {
        let Declared::Calls(caller, calls) = &declaration.declared else { continue };
        let suspects =
            &*suspects.entry(discriminant(caller)).or_insert_with(|| Suspects::of(scene, caller));
        for call in calls.iter().unique_by(|it| &it.value) {
            let refusal = |(pod, port)| {
                let port = (call.value.protocol, port);
                refusal(scene, (caller, suspects), pod?, port)
                    .or_else(|| held_back(scene, suspects, pod?, port))
            };
            let refused = targets(scene, &services, &call.value).into_iter().filter_map(|ways| {
                ways.into_iter().map(refusal).collect::<Option<Vec<_>>>()?.into_iter().next()
            });
            blocked(declaration, caller, call, &Vec::from_iter(refused), report);
            no_such_service(scene, &services, declaration, call, report);
            no_such_port(scene, declaration, caller, call, report);
        }
    }
}

fn is_named(served: &Served, wanted: &TargetPort) -> bool {
    match wanted {
        TargetPort::Number(number) => served.port.port == *number,
        TargetPort::Named(name) => served.port.name == *name,
    }
}

/// A proxy needs some backend of a Service, and a scraper needs each pod.
fn targets<'a>(scene: &Scene<'a>, services: &LabelIndex<&Service>, call: &Call) -> Vec<Ways<'a>> {
    let on_pod = |pod: &'a Pod, wanted: Option<&TargetPort>| {
        let ports = pod.ports.iter().filter(|it| it.protocol == call.protocol);
        let ports = ports.filter(|it| match wanted {
            None => true,
            Some(TargetPort::Number(number)) => it.number == *number,
            Some(TargetPort::Named(name)) => it.name == *name,
        });
        Ways::from_iter(ports.map(|it| (Some(pod), it.number)))
    };
    let behind = |service: &Service| {
        let ports =
            scene.ports_of(&service.key).iter().filter(|it| it.port.protocol == call.protocol);
        let ways = ports.flat_map(|served| {
            served.backends.iter().flat_map(move |backend| {
                let way = (backend.pod, backend.address.port());
                match &call.port {
                    CalledPort::Any => vec![way],
                    CalledPort::OfService(wanted) => {
                        Ways::from_iter(is_named(served, wanted).then_some(way))
                    }
                    CalledPort::OfPod(TargetPort::Number(number)) if *number == way.1 => vec![way],
                    CalledPort::OfPod(wanted) => {
                        backend.pod.map(|it| on_pod(it, Some(wanted))).unwrap_or_default()
                    }
                }
            })
        });
        Ways::from_iter(
            ways.unique_by(|(pod, port)| (pod.map(|it| scene.matrix.identities_of(it)), *port)),
        )
    };
    match &call.callee {
        Callee::Service(key) => Vec::from_iter(scene.cluster.service(key).map(behind)),
        Callee::Services(PodSelector { namespaces, pods: labels }) => {
            let near = services.candidates(words::named_namespace(namespaces), labels);
            let selected = near.into_iter().flatten().filter(|service| {
                labels.matches(&service.labels)
                    && namespaces.matches(&scene.cluster.namespace(&service.key.namespace))
            });
            selected.map(|it| behind(it)).collect()
        }
        Callee::Pods(selector) => {
            let wanted = match &call.port {
                CalledPort::Any => None,
                CalledPort::OfService(wanted) | CalledPort::OfPod(wanted) => Some(wanted),
            };
            scene.matched(selector).pods.iter().map(|pod| on_pod(pod, wanted)).collect()
        }
    }
}

/// What keeps every such program of the input from calling out to `pod`.
fn held_back<'a>(
    scene: &Scene<'a>,
    suspects: &Suspects,
    pod: &'a Pod,
    port: Port,
) -> Option<Refused<'a>> {
    let lines = suspects.known.iter().map(|caller| {
        let ends = (scene.matrix.identities_of(caller), scene.matrix.identities_of(pod));
        scene.refusal(&[Direction::Egress], ends, port).filter(|_| caller.key != pod.key)
    });
    let line = *lines.collect::<Option<Vec<_>>>()?.first()?;
    Some(Refused { pod, port, line, is_sure: false })
}

fn refusal<'a>(
    scene: &Scene<'a>,
    (caller, suspects): (&Caller, &Suspects),
    pod: &'a Pod,
    port: Port,
) -> Option<Refused<'a>> {
    let from = match caller {
        Caller::ApiServer => &scene.outsider,
        Caller::Proxy { .. } | Caller::Scraper => {
            scene.matrix.identities_of(&scene.stand_ins.stranger)
        }
    };
    let line =
        scene.refusal(&[Direction::Ingress], (from, scene.matrix.identities_of(pod)), port)?;
    let is_marked = |text: &str| is_marked(caller, text);
    let is_caller = |other: &&Pod| {
        workload_of(other) != workload_of(pod)
            && has_mark(caller, other)
            && scene.refusal_between(other, pod, port).is_none()
    };
    let mut is_sure = true;
    for peer in scene.guests(pod, port, line) {
        // A block may hold the caller's node, its load balancer or the pods.
        let selector = peer.and_then(Peer::as_pods)?;
        let (home, matched) = (&pod.key.namespace, scene.matched(selector));
        let is_abroad = words::named_namespace(&selector.namespaces) != Some(home);
        let is_open_ended = matched.is_empty() || selector.pods.is_empty();
        let near = if matched.pods.len() > MANY { &suspects.marked } else { &matched.pods };
        if near.iter().filter(|it| scene.cluster.selects(selector, it)).take(MANY).any(is_caller)
            || matched.is_empty() && is_marked(&selector.pods.to_string())
            || is_open_ended && is_abroad && *caller != Caller::ApiServer
        {
            return None;
        }
        is_sure &= match caller {
            // Some clusters tunnel the API server's calls through pods in kube-system.
            Caller::ApiServer => {
                !(is_open_ended
                    && selector.namespaces.matches(&scene.cluster.namespace("kube-system")))
            }
            Caller::Proxy { homes } => {
                let may_be_here =
                    homes.contains(home) || is_marked(home) || !selector.pods.is_empty();
                !(is_abroad || is_open_ended && may_be_here)
            }
            Caller::Scraper => false,
        };
    }
    Some(Refused { pod, port, line, is_sure })
}

fn severity(caller: &Caller, is_sure: bool) -> Severity {
    if is_sure && *caller == Caller::ApiServer {
        Severity::Error
    } else {
        Severity::warning_if(is_sure)
    }
}

fn blocked(
    declaration: &Declaration,
    caller: &Caller,
    call: &Located<Call>,
    refused: &[Refused],
    report: &mut Report,
) {
    let Some(first) = refused.iter().min_by_key(|it| !it.is_sure) else { return };
    let (who, cure) = match caller {
        Caller::ApiServer => (
            "the API server",
            "from anyone, or from an `ipBlock` with the API server's addresses; no selector matches it",
        ),
        Caller::Proxy { .. } => (
            "the ingress controller or gateway",
            "from the controller's namespace, or from an `ipBlock` if a load balancer calls the pods",
        ),
        Caller::Scraper => ("Prometheus", "from the pods of Prometheus"),
    };
    let (protocol, port) = first.port;
    let pods = names(refused.iter().filter(|it| it.port == first.port).map(|it| it.pod));
    let (unless, help) = match (first.line.direction, first.is_sure) {
        (Direction::Egress, _) => (
            ", unless another one than the input's makes the call",
            format!("allow port {port} to these pods in the egress of {}", first.line.policy.id()),
        ),
        (Direction::Ingress, is_sure) => (
            if is_sure { "" } else { ", unless it calls from one of the pods that are let in" },
            format!("allow ingress on port {port} {cure}"),
        ),
    };
    let message = format!(
        "{} {} needs {who} to reach {pods} on {port}/{protocol}, which policy refuses{unless}",
        declaration.kind, declaration.key
    );
    (report.add(
        Check::CallerBlocked,
        severity(caller, first.is_sure),
        Culprit::Declared(declaration),
        &call.location,
        message,
    ))
    .help(help)
    .related(first.line.location(), format!("refused by {}", first.line.words()));
}

/// An operator or another chart may bring a Service, so only a near miss counts.
fn no_such_service(
    scene: &Scene,
    services: &LabelIndex<&Service>,
    declaration: &Declaration,
    call: &Located<Call>,
    report: &mut Report,
) {
    let Callee::Service(key) = &call.value.callee else { return };
    if scene.cluster.service(key).is_some() {
        return;
    }
    let near = services.candidates(Some(&key.namespace), &Selector::default());
    let mut near = near.into_iter().flatten().take(MANY);
    let Some(meant) = near.find(|it| is_typo(&key.name, &it.key.name)) else { return };
    let message = format!(
        "{} {} calls Service {key}, which the input lacks",
        declaration.kind, declaration.key
    );
    (report.add(
        Check::CallerBlocked,
        Severity::Warning,
        Culprit::Declared(declaration),
        &call.location,
        message,
    ))
    .help(format!("check the spelling; there is a Service {}", meant.key))
    .related(&meant.location, "this may be meant");
}

fn no_such_port(
    scene: &Scene,
    declaration: &Declaration,
    caller: &Caller,
    call: &Located<Call>,
    report: &mut Report,
) {
    let (Callee::Service(key), CalledPort::OfService(wanted)) =
        (&call.value.callee, &call.value.port)
    else {
        return;
    };
    let ports = scene.ports_of(key);
    let Some(service) = ports.first().map(|it| it.service) else { return };
    if service.kind == ServiceType::ExternalName || ports.iter().any(|it| is_named(it, wanted)) {
        return;
    }
    let shown = match wanted {
        // The AWS controller reads this name as a pointer to an annotation.
        TargetPort::Named(name) if name == "use-annotation" => return,
        TargetPort::Named(name) => format!("`{name}`"),
        TargetPort::Number(number) => number.to_string(),
    };
    // Some controllers take a target port too.
    let is_target = *caller != Caller::ApiServer
        && ports.iter().any(|it| it.port.target.as_ref() == Some(wanted));
    let message = format!(
        "{} {} calls port {shown}, which Service {key} does not have",
        declaration.kind, declaration.key
    );
    let known = ports.iter().map(|it| match it.port.name.is_empty() {
        true => it.port.port.to_string(),
        false => format!("{} ({})", it.port.port, it.port.name),
    });
    (report.add(
        Check::CallerBlocked,
        severity(caller, !is_target),
        Culprit::Declared(declaration),
        &call.location,
        message,
    ))
    .help(format!("name one of the Service's own ports: {}", some_of(known, 6)))
    .related(&service.location, "the Service");
}
