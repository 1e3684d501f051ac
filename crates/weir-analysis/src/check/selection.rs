//! Services that select nothing or the wrong pods, or lead to a port that their pods lack.

use std::collections::{BTreeSet, HashSet};

use weir_model::complete::REPLICA_LABELS;
use weir_model::{
    Namespaces, Pod, PodSelector, Policy, Service, ServicePort, ServiceType, TargetPort,
};

use super::matched::{Matched, names};
use super::report::{Culprit, Report, Severity};
use super::rules::Check;
use super::scene::{MANY, Scene};
use super::slips::{has_keys, is_typo, near_miss};
use crate::{some_of, workload_of};

pub(super) fn check(scene: &Scene, report: &mut Report) {
    for service in scene.cluster.services() {
        if service.selector.is_empty() || service.kind == ServiceType::ExternalName {
            continue;
        }
        let labels =
            service.selector.iter().filter(|it| !REPLICA_LABELS.contains(&&*it.0)).cloned();
        let labels: weir_model::Labels = labels.collect();
        let picks_a_replica = labels != service.selector;
        let namespaces = Namespaces::Named(service.key.namespace.clone());
        let selector = PodSelector { namespaces, pods: (&service.selector).into() };
        let matched = scene.matched(&selector);
        if matched.is_empty() && picks_a_replica {
            let rest = PodSelector { pods: (&labels).into(), ..selector };
            if !labels.is_empty() && scene.matched(&rest).is_empty() {
                selects_nothing(scene, service, &rest, report);
            }
        } else if matched.is_empty() {
            selects_nothing(scene, service, &selector, report);
        } else if !service.headless {
            // A headless Service is often there for its names alone, with a made-up port.
            ports(scene, service, &matched, report);
        }
    }
}

fn selects_nothing(scene: &Scene, service: &Service, selector: &PodSelector, report: &mut Report) {
    // Of a namespace whose pods are not in the input, nothing can be said.
    let Some(workloads) = scene.workloads.get(&service.key.namespace) else { return };
    if scene.ports_of(&service.key).iter().any(|it| !it.backends.is_empty()) {
        return;
    }
    let namesake = scene.replicas(&service.key).first().copied();
    let others = workloads.values().filter_map(|it| it.first().copied()).take(MANY);
    let mut near = namesake.into_iter().chain(others);
    let meant = near.find_map(|pod| Some((pod, near_miss(&selector.pods, pod)?))).or_else(|| {
        // A label that the template lacks may be set as the pod runs, and a role may be changed.
        let is_role = |key: &str| ["role", "leader", "active"].iter().any(|it| key.ends_with(it));
        let pod = namesake.filter(|pod| has_keys(&selector.pods, pod))?;
        selector.pods.unmet(&pod.labels).find(|it| !is_role(&it.key))?;
        let theirs = |key| Some(format!("{key}={}", pod.labels.get(key)?));
        Some((pod, some_of(selector.pods.unmet(&pod.labels).filter_map(|it| theirs(&it.key)), 3)))
    });
    // A policy for the same pods shows that they are made elsewhere, as by an operator.
    let mut policies = scene.subjects.near(&service.key.namespace, selector.pods.exact_labels());
    let is_for_them = |it: &Policy| {
        !it.subject.pods.is_empty()
            && it.subject.pods.matches(&service.selector)
            && scene.matched(&it.subject).is_empty()
    };
    if meant.is_none() && policies.any(is_for_them) {
        return;
    }
    let message =
        format!("Service {} selects {}, which no pod there has", service.key, selector.pods);
    let severity = Severity::warning_if(meant.is_some());
    let finding = report.add(
        Check::ServiceSelectsNothing,
        severity,
        Culprit::Service(service),
        &service.location,
        message,
    );
    finding.help("check the selector, unless an operator makes these pods or sets the label");
    if let Some((pod, label)) = meant {
        finding.help(format!("{} has {label}; make the selector match it", workload_of(pod)));
        finding.related(&pod.location, format!("its pods have {label}"));
    }
}

fn target(port: &ServicePort) -> TargetPort {
    port.target.clone().unwrap_or(TargetPort::Number(port.port))
}

/// The number on `pod` that a Service port leads to.
pub(super) fn target_on(port: &ServicePort, pod: &Pod) -> Option<u16> {
    match target(port) {
        TargetPort::Number(number) => Some(number),
        TargetPort::Named(name) => pod.port_named(&name, port.protocol),
    }
}

fn declares(pod: &Pod, port: &ServicePort) -> bool {
    let number = target_on(port, pod);
    pod.ports.iter().any(|it| (it.protocol, Some(it.number)) == (port.protocol, number))
}

fn ports(scene: &Scene, service: &Service, matched: &Matched, report: &mut Report) {
    let pods = Vec::from_iter(matched.with_hosts());
    let is_declared = |port: &ServicePort| pods.iter().any(|pod| declares(pod, port));
    let (declared, lacking): (Vec<_>, Vec<_>) =
        service.ports.iter().partition(|it| is_declared(it));
    let mut told = HashSet::new();
    for port in &declared {
        // A named target leaves out the pods that lack it.
        let TargetPort::Number(number) = target(port) else { continue };
        let strays = pods.iter().copied().filter(|pod| !declares(pod, port));
        let strays = Vec::from_iter(strays.filter(|pod| told.insert(&pod.key)));
        if !strays.is_empty() {
            let servers = names(pods.iter().copied().filter(|pod| declares(pod, port)));
            stray_pods(scene, (service, port, number), &strays, &servers, report);
        }
    }
    let namesake = scene.replicas(&service.key).first().copied().filter(|pod| {
        declared.is_empty() && !lacking.is_empty() && lacking.iter().all(|it| declares(pod, it))
    });
    if let Some(pod) = namesake.filter(|pod| !pod.labels.include(&service.selector)) {
        let (selected, meant) = (names(pods), workload_of(pod));
        let message = format!(
            "Service {} selects {selected}, but it is {meant} that has its name and its target ports",
            service.key
        );
        (report.add(
            Check::ServiceWrongPods,
            Severity::Warning,
            Culprit::Service(service),
            &service.location,
            message,
        ))
        .help(format!("make the selector match the labels of {meant}"))
        .related(&pod.location, "the selector does not match these pods");
        return;
    }
    for port in lacking {
        lacking_port(service, port, &pods, declared.is_empty(), report);
    }
}

fn stray_pods(
    scene: &Scene,
    (service, port, number): (&Service, &ServicePort, u16),
    strays: &[&Pod],
    servers: &str,
    report: &mut Report,
) {
    // A program may listen on a port that its pod does not declare, but a Job seldom listens, and a
    // pod that declares other ports has been thought about.
    let is_other = |pod: &&Pod| {
        let is_job = scene.declaration_of(pod).is_some_and(|it| it.kind.ends_with("Job"));
        is_job || !pod.ports.is_empty() && !service.ports.iter().any(|it| declares(pod, it))
    };
    let sure = strays.iter().copied().find(is_other);
    let message = format!(
        "Service {} also sends connections to {}, where no container has port {number}/{}",
        service.key,
        names(strays.iter().copied()),
        port.protocol
    );
    (report.add(
        Check::ServiceWrongPods,
        Severity::warning_if(sure.is_some()),
        Culprit::Service(service),
        &port.location,
        message,
    ))
    .help(format!("add a label that only {servers} has to the selector, or name the `targetPort`"))
    .related(&sure.unwrap_or(strays[0]).location, "the selector matches these pods too");
}

fn lacking_port(
    service: &Service,
    port: &ServicePort,
    pods: &[&Pod],
    is_alone: bool,
    report: &mut Report,
) {
    let declared = || pods.iter().flat_map(|pod| pod.ports.iter());
    let other_protocol = declared().find(|it| match target(port) {
        TargetPort::Named(name) => it.name == name,
        TargetPort::Number(number) => it.number == number,
    });
    let (target, is_sure) = match target(port) {
        // A sidecar that a webhook injects may bring the port.
        TargetPort::Named(name) => {
            let is_slip = declared().any(|it| it.name == name || is_typo(&name, &it.name));
            (format!("`{name}`"), is_alone || is_slip)
        }
        TargetPort::Number(_) if !is_alone || declared().next().is_none() => return,
        TargetPort::Number(number) => {
            let is_swapped =
                declared().any(|it| (it.protocol, it.number) == (port.protocol, port.port));
            (number.to_string(), is_swapped || other_protocol.is_some())
        }
    };
    let message = format!(
        "port {}/{} of Service {} leads to {target}, which is no container port of {}",
        port.port,
        port.protocol,
        service.key,
        names(pods.iter().copied())
    );
    let shown = BTreeSet::from_iter(declared().map(|it| match it.name.is_empty() {
        true => format!("{}/{}", it.number, it.protocol),
        false => format!("{}/{} ({})", it.number, it.protocol, it.name),
    }));
    let help = match (other_protocol, shown.is_empty()) {
        (Some(it), _) => format!(
            "the pods declare it for {}, so set the same `protocol` in both",
            it.protocol.name().to_uppercase()
        ),
        (None, true) => {
            "declare the port in the pod's `containers[].ports`, or write its number".into()
        }
        (None, false) => format!("set `targetPort` to one of {}", some_of(shown, 6)),
    };
    (report.add(
        Check::ServiceTargetPort,
        Severity::warning_if(is_sure),
        Culprit::Service(service),
        &port.location,
        message,
    ))
    .help(help);
}
