//! Workloads that the policies of their namespace leave open.

use std::collections::{HashMap, HashSet};

use weir_model::{Action, Direction, Key, Pod, Policy};

use super::report::{Culprit, Report, Severity};
use super::rules::Check;
use super::scene::{MANY, Scene};
use super::slips::{has_keys, near_miss};
use crate::{Ports, words, workload_of};

pub(super) fn check(scene: &Scene, report: &mut Report) {
    for (namespace, workloads) in &scene.workloads {
        let policies = Vec::from_iter(scene.cluster.policies_in(namespace));
        if policies.is_empty() {
            continue;
        }
        let pods = workloads.values().filter_map(|pods| pods.iter().find(|it| it.is_selectable()));
        let pods = Vec::from_iter(pods.copied());
        let open = Direction::ALL.map(|way| {
            (way, Vec::from_iter(pods.iter().copied().filter(|it| is_open(scene, it, way))))
        });
        let open = HashMap::from(open);
        let told = policies.iter().filter_map(|policy| idle(scene, policy, &open, report));
        let told = HashSet::<Key>::from_iter(told);

        let guards = policies
            .iter()
            .filter(|it| it.isolates.ingress && !scene.matched(&it.subject).is_empty());
        let (guards, open) = (Vec::from_iter(guards.copied()), &open[&Direction::Ingress]);
        let guarded = pods.len() - open.len();
        // Nobody writes an ingress policy for a pod that serves nothing.
        let serves = |pod: &&&Pod| !pod.ports.is_empty() || !scene.fronts_of(pod).is_empty();
        let open = Vec::from_iter(open.iter().filter(serves).copied());
        let is_exception =
            guarded >= 3 * open.len() || open.len() == 1 && guarded.max(guards.len()) > 1;
        let by_name = HashMap::<_, _>::from_iter(guards.iter().map(|it| (&it.key, *it)));
        for pod in open.into_iter().filter(|_| is_exception && !guards.is_empty()) {
            let workload = workload_of(pod);
            if !told.contains(&workload) {
                unprotected(scene, pod, guarded, by_name.get(&workload).copied(), report);
            }
        }
    }
}

/// An audited policy counts as a guard, since somebody has seen to the pod.
fn is_open(scene: &Scene, pod: &Pod, direction: Direction) -> bool {
    !scene.policies_of(pod).into_iter().any(|policy| {
        policy.denies_by_default(scene.cluster.tier_of(policy), direction)
            || policy.rules[direction]
                .iter()
                .any(|it| it.action == Action::Deny && it.ports.is_none())
    })
}

/// Returns the workload that a policy which selects nothing seems to be for.
fn idle(
    scene: &Scene,
    policy: &Policy,
    open: &HashMap<Direction, Vec<&Pod>>,
    report: &mut Report,
) -> Option<Key> {
    let is_for_nobody = policy.subject.pods.is_nothing() || !policy.isolates.values().any(|it| *it);
    if is_for_nobody || !scene.matched(&policy.subject).is_empty() {
        return None;
    }
    let direction = if policy.isolates.ingress { Direction::Ingress } else { Direction::Egress };
    let selector = &policy.subject.pods;
    let namesake = scene.replicas(&policy.key).first().copied();
    let namesake = namesake.filter(|it| it.is_selectable() && is_open(scene, it, direction));
    let near = || namesake.into_iter().chain(open[&direction].iter().copied().take(MANY));
    let alike = || near().filter(|pod| has_keys(selector, pod));
    let named = policy.rules.ingress.iter().filter(|it| it.ports.is_some()).take(MANY);
    let has_its_ports = |pod: &&Pod| {
        let ports = Ports::from_iter(named.clone().map(|rule| Ports::of_rule(rule, &pod.ports)));
        let declared = pod.ports.iter().map(|it| Ports::one(it.protocol, it.number));
        !ports.is_empty() && ports.minus(&declared.collect()).is_empty()
    };
    let misspelt =
        near().find_map(|pod| Some((pod, format!(", which has {},", near_miss(selector, pod)?))));
    let meant = misspelt
        .or_else(|| Some((namesake?, ", which has its name,".into())))
        .or_else(|| Some((alike().find(has_its_ports)?, ", which has its ports,".into())));
    let is_sure = meant.is_some();
    let (pod, evidence) = meant.or_else(|| Some((alike().next()?, String::new())))?;
    let workload = workload_of(pod);
    let message = format!(
        "this policy protects nothing, as the input has no {}, while {workload}{evidence} is left open for {direction}",
        words::selector(&policy.subject)
    );
    (report.add(
        Check::IdlePolicy,
        Severity::warning_if(is_sure),
        Culprit::Policy(policy),
        &policy.location,
        message,
    ))
    .help("make its selector match the labels of the pod template")
    .related(&pod.location, format!("no policy isolates this for {direction}"));
    Some(workload)
}

fn unprotected<'a>(
    scene: &Scene<'a>,
    pod: &'a Pod,
    guarded: usize,
    namesake: Option<&Policy>,
    report: &mut Report,
) {
    let others = if guarded == 1 {
        "the other workload".into()
    } else {
        format!("{guarded} other workloads")
    };
    let message = format!(
        "no policy isolates {} for ingress, unlike {others} in {}",
        workload_of(pod),
        pod.key.namespace
    );
    let severity = Severity::warning_if(namesake.is_some());
    let finding = report.add(
        Check::UnprotectedWorkload,
        severity,
        scene.culprit(pod),
        &pod.location,
        message,
    );
    finding.help("give it a policy, or give the namespace a default deny with `podSelector: {}`");
    if let Some(policy) = namesake {
        let selected = &scene.matched(&policy.subject).names;
        finding.help(format!("make the selector of {} match it", policy.id()));
        finding.related(&policy.location, format!("this has its name, but selects {selected}"));
    }
}
