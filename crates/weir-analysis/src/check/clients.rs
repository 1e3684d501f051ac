//! Pods that cannot make the connections which their own spec gives away.

use std::collections::{HashMap, HashSet};

use weir_model::{Declaration, Declared, EnvHost, Key, Located, Name, Pod, PodHabits, Service};

use super::refusals::Port;
use super::report::{Culprit, Report, Severity};
use super::rules::Check;
use super::scene::Scene;
use super::selection::target_on;
use super::variables::ConfigMaps;
use crate::{Citation, some_of, workload_of};

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let (mut seen, mut verdicts) = (HashSet::new(), HashMap::new());
    let (mut passing, mut blocked) = (HashSet::new(), Vec::new());
    let config_maps = ConfigMaps::of(&scene.declarations);
    for &declaration in &scene.declarations {
        let Declared::Pods(habits) = &declaration.declared else { continue };
        let Some(pod) = pod_of(scene, declaration).filter(|it| it.is_selectable()) else {
            continue;
        };
        if let Some(service) = &habits.peer_service {
            replicas(scene, declaration, pod, service, report);
        }
        for told in config_maps.told(&pod.key.namespace, habits) {
            let Some(service) = service_at(scene, pod, told.host) else { continue };
            let (port, setting) = (told.host.port, (told.variable.clone(), &service.key));
            // A pod is often told its own Service's name, to give to others.
            let is_own = !service.selector.is_empty()
                && service.key.namespace == pod.key.namespace
                && pod.labels.include(&service.selector)
                && !joins(scene, pod, habits, service, &told.variable);
            let key = (scene.matrix.identities_of(pod), &service.key, port);
            let judge = || refusal(scene, pod, service, port);
            match if is_own { None } else { *verdicts.entry(key).or_insert_with(judge) } {
                None => drop(passing.insert(setting)),
                Some(refusal) if seen.insert((workload_of(pod), &service.key, port)) => {
                    blocked.push((declaration, pod, told, setting, refusal));
                }
                Some(_) => {}
            }
        }
    }
    for (declaration, pod, told, setting, ((protocol, port), line)) in blocked {
        // Charts give one block of variables to all their workloads, whether they use it or not.
        let is_shared = passing.contains(&setting);
        let (variable, service) = setting;
        let source = told.config_map.map_or(String::new(), |it| format!(", from ConfigMap {it}"));
        let message = format!(
            "{} names Service {service} in `{variable}`{source}, but policy refuses its connections to {port}/{protocol}",
            workload_of(pod)
        );
        (report.add(
            Check::ClientBlocked,
            Severity::warning_if(!is_shared),
            Culprit::Declared(declaration),
            told.location,
            message,
        ))
        .help(format!(
            "allow it in the {} of {}, or remove the setting if it is not used",
            line.direction,
            line.policy.id()
        ))
        .related(line.location(), format!("refused by {}", line.words()));
    }
}

/// Whether a pod is told its own Service in order to find the other replicas. A StatefulSet's own
/// Service has the check [`replicas`].
fn joins(scene: &Scene, pod: &Pod, habits: &PodHabits, service: &Service, variable: &str) -> bool {
    let variable = variable.to_ascii_lowercase();
    service.headless
        && ["join", "seed", "peers"].iter().any(|word| variable.contains(word))
        && habits.peer_service.as_ref().is_none_or(|it| it.value != service.key.name)
        && scene.replicas(&workload_of(pod)).len() > 1
}

fn pod_of<'a>(scene: &Scene<'a>, declaration: &Declaration) -> Option<&'a Pod> {
    if declaration.kind == "Pod" {
        return scene.cluster.pod(&declaration.key);
    }
    // Workloads of two kinds may share a name.
    let pods = scene.replicas(&declaration.key);
    pods.iter().find(|it| it.location == declaration.location).or(pods.first()).copied()
}

/// The Service that `pod`'s resolver finds for a name, by the search path that the kubelet gives it.
fn service_at<'a>(
    scene: &Scene<'a>,
    pod: &Pod,
    EnvHost { host, .. }: &EnvHost,
) -> Option<&'a Service> {
    let find = |namespace: &str, name: &str| scene.cluster.service(&Key::new(namespace, name));
    let of_pod = |namespace, name| find(namespace, name).filter(|it| it.headless);
    match Vec::from_iter(host.split('.'))[..] {
        [name] => find(&pod.key.namespace, name),
        [first, second] => of_pod(&pod.key.namespace, second).or_else(|| find(second, first)),
        [_, name, namespace] => of_pod(namespace, name),
        _ => None,
    }
}

/// What stops the connection, unless some backend takes it. Without `port`, any port will do.
fn refusal<'a>(
    scene: &Scene<'a>,
    pod: &Pod,
    service: &Service,
    port: Option<u16>,
) -> Option<(Port, Citation<'a>)> {
    let mut found = None;
    for served in scene.ports_of(&service.key) {
        // Nothing translates a headless Service's port.
        if !service.headless && port.is_some_and(|port| port != served.port.port) {
            continue;
        }
        for backend in &served.backends {
            let number = port.filter(|_| service.headless).unwrap_or(backend.address.port());
            let port = (served.port.protocol, number);
            let target = scene.matrix.identity_at(backend.address.ip(), backend.pod);
            let ends = (scene.matrix.identities_of(pod), target.as_slice());
            if !scene.matrix.pairs(ends.0, ends.1).is_empty() {
                found =
                    found.or(Some((port, scene.refusal(&weir_model::Direction::ALL, ends, port)?)));
            }
        }
    }
    found
}

/// The replicas of a StatefulSet find each other through its headless Service.
fn replicas(
    scene: &Scene,
    declaration: &Declaration,
    pod: &Pod,
    name: &Located<Name>,
    report: &mut Report,
) {
    let service = scene.cluster.service(&Key::new(pod.key.namespace.clone(), name.value.clone()));
    let Some(service) = service.filter(|it| it.headless && pod.labels.include(&it.selector)) else {
        return;
    };
    let other =
        scene.replicas(&workload_of(pod)).iter().find(|it| it.key != pod.key).unwrap_or(&pod);
    let ports = service.ports.iter().filter(|it| !it.name.contains("metrics"));
    let ports = Vec::from_iter(ports.filter_map(|it| Some((it.protocol, target_on(it, pod)?))));
    let refused = |&port: &Port| Some((port, scene.refusal_between(pod, other, port)?));
    let (for_clients, for_nobody): (Vec<_>, Vec<_>) =
        ports.iter().filter_map(refused).partition(|it| scene.is_reachable(other, it.0));
    // A port that others may use is the clients'. Replicas need not talk at all.
    let is_sure = !for_nobody.is_empty() && for_clients.len() + for_nobody.len() == ports.len();
    let shut = if for_nobody.is_empty() && for_clients.len() == ports.len() {
        for_clients
    } else {
        for_nobody
    };
    let Some((_, line)) = shut.first() else { return };
    let listed = some_of(shut.iter().map(|((protocol, port), _)| format!("{port}/{protocol}")), 4);
    let message = format!(
        "the replicas of {} cannot reach each other on {listed}, which their Service {} lists",
        declaration.key, service.key
    );
    (report.add(
        Check::ReplicasBlocked,
        Severity::warning_if(is_sure),
        Culprit::Declared(declaration),
        &name.location,
        message,
    ))
    .help(format!("add an {} rule whose peer is the StatefulSet's own pods", line.direction))
    .related(line.location(), format!("refused by {}", line.words()));
}
