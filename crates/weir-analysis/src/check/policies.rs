//! Parts of one policy that do less, or more, than they seem to.

use std::collections::BTreeSet;

use itertools::Itertools;
use weir_model::{
    Action, Direction, L4, Location, Namespace, Namespaces, Operator, PodSelector, Policy,
    PolicyKind, Rule,
};

use super::index::SubjectIndex;
use super::matched::names;
use super::report::{Culprit, Report, Severity};
use super::resolvers::Resolver;
use super::rules::Check;
use super::scene::{MANY, Scene, pods_of, rules_of};
use crate::{Ports, some_of, words};

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let on_purpose = SubjectIndex::of(scene.cluster.enforced_policies().filter(|it| {
        it.isolates.ingress && (!it.rules.ingress.is_empty() || it.policy_types.is_some())
    }));
    let knows_namespaces = scene
        .cluster
        .namespaces()
        .any(|it| it.labels.iter().count() > 1 || it.location.file().is_some());
    let is_a_set = |it: &weir_model::Reference| {
        matches!(it.to, weir_model::Referent::Sets { .. }) && !scene.cluster.members(it).is_empty()
    };
    for policy in scene.cluster.policies() {
        policy_types(&on_purpose, policy, report);
        selector(scene, knows_namespaces, policy, &policy.subject, None, report);
        for (direction, rule) in rules_of(policy) {
            port_names(scene, policy, direction, rule, report);
            for (peer, pods) in
                rule.peers.iter().flatten().filter_map(|it| Some((it, pods_of(it)?)))
            {
                // One of Calico's selectors may be meant for a network set, and for no pod.
                if !rule.references.iter().any(|it| it.location == peer.location && is_a_set(it)) {
                    selector(scene, knows_namespaces, policy, pods, Some(&peer.location), report);
                }
                if rule.action == Action::Allow {
                    claimable(policy, direction, pods, &peer.location, report);
                }
            }
        }
        for rule in policy.rules.values().flatten().filter(|it| it.failed_closed) {
            let effect =
                if rule.action == Action::Allow { "allows nothing" } else { "denies everything" };
            let message = format!("weir cannot follow this rule, so it {effect}");
            (report.add(
                Check::UnsupportedRule,
                Severity::Warning,
                Culprit::Policy(policy),
                &rule.location,
                message,
            ))
            .help("name its peers by `namespaces`, `pods`, `nodes` or `networks`");
        }
    }
}

/// `on_purpose` holds the policies that mean to isolate their pods for ingress.
fn policy_types(on_purpose: &SubjectIndex, policy: &Policy, report: &mut Report) {
    let culprit = Culprit::Policy(policy);
    if let Some(ignored) = &policy.ignored_rules {
        let (direction, word) =
            (ignored.value, if ignored.value == Direction::Egress { "Egress" } else { "Ingress" });
        let message =
            format!("these {direction} rules are ignored, because `policyTypes` lacks `{word}`");
        let finding =
            report.add(Check::IgnoredRules, Severity::Warning, culprit, &ignored.location, message);
        finding.help(format!("add `{word}` to `policyTypes`, or remove the rules"));
        policy
            .policy_types
            .iter()
            .for_each(|location| finding.related(location, format!("`{word}` is not here")));
    }
    let implied = policy.kind == PolicyKind::Network && policy.policy_types.is_none();
    if implied && policy.isolates.egress && policy.rules.ingress.is_empty() {
        let harmless = on_purpose.wider(policy).next().is_some();
        let message = format!(
            "without `policyTypes`, this policy also shuts all ingress to {}{}",
            words::selector(&policy.subject),
            if harmless { ", as another does already" } else { "" },
        );
        (report.add(
            Check::IngressShut,
            Severity::warning_if(!harmless),
            culprit,
            &policy.location,
            message,
        ))
        .help("add `policyTypes: [Egress]`, or `[Ingress, Egress]` if that is meant");
    }
}

/// `peer` is where it stands, unless it is the policy's subject.
fn selector(
    scene: &Scene,
    knows_namespaces: bool,
    policy: &Policy,
    selector: &PodSelector,
    peer: Option<&Location>,
    report: &mut Report,
) {
    let (culprit, location) = (Culprit::Policy(policy), peer.unwrap_or(&policy.location));
    // A policy for nodes is meant to select no pod.
    if selector.pods.is_nothing() {
        return;
    }
    let pods = scene.matched(selector);
    let on_host = &pods.on_host;
    if !on_host.is_empty() && (peer.is_none() || !selector.pods.is_empty()) {
        let sure = pods.pods.is_empty() && !selector.pods.is_empty();
        let (effect, help) = match peer {
            None => (
                "this policy does not apply to",
                "take `hostNetwork` off the pods, or guard them with the node's firewall",
            ),
            Some(_) => ("this peer does not match", "name the nodes' addresses in an `ipBlock`"),
        };
        let message = format!(
            "{effect} {}, because of `hostNetwork: true`",
            names(on_host.iter().copied().take(MANY))
        );
        report
            .add(Check::HostNetwork, Severity::warning_if(sure), culprit, location, message)
            .help(help);
    }
    // Of a namespace whose pods are not in the input, nothing can be said.
    let homes = scene.census.homes(&selector.namespaces);
    if pods.is_empty() && !homes.is_empty() {
        // Cluster DNS is taken to be there, though the input lacks it.
        let mut assumed = scene.stand_ins.resolvers.iter().filter_map(Resolver::stand_in);
        if peer.is_some() && assumed.any(|pod| scene.stand_ins.cluster.selects(selector, pod)) {
            return;
        }
        let mut seen = BTreeSet::new();
        for (home, wanted) in
            homes.iter().cartesian_product(selector.pods.requirements()).take(MANY)
        {
            let values = scene.census.pods.values(Some(home), &wanted.key);
            seen.extend(values.take(MANY).map(|value| format!("{}={value}", wanted.key)));
        }
        let help = if seen.is_empty() {
            "check the spelling; no pod there has such a label".into()
        } else {
            format!("the pods there have {}", some_of(seen, 6))
        };
        let message =
            format!("the input has no {}", words::selector(selector).trim_start_matches("all "));
        report.add(Check::UnmatchedSelector, Severity::Note, culprit, location, message).help(help);
    } else if let Namespaces::Matching(labels) = &selector.namespaces
        && pods.is_empty()
        && words::named_namespace(&selector.namespaces).is_none()
        && knows_namespaces
        && scene.census.namespaces(&selector.namespaces).next().is_none()
    {
        let message = format!("the input has no namespace with {labels}");
        (report.add(Check::UnmatchedSelector, Severity::Note, culprit, location, message))
            .help(format!("label the namespace, or select it by `{}`", Namespace::NAME_LABEL));
    }
}

fn port_names(
    scene: &Scene,
    policy: &Policy,
    direction: Direction,
    rule: &Rule,
    report: &mut Report,
) {
    let mut named =
        rule.ports.iter().flatten().filter(|it| matches!(it.value, L4::Named { .. })).peekable();
    if named.peek().is_none() {
        return;
    }
    let only_addresses = direction == Direction::Egress
        && rule
            .peers
            .as_ref()
            .is_some_and(|peers| peers.iter().all(|it| it.value.as_cidr().is_some()));
    let targets = scene.targets(policy, direction, rule).unwrap_or_default();
    let pods = || targets.iter().flat_map(|it| it.pods.iter().copied()).take(MANY);
    for entry in named {
        let is_declared =
            targets.iter().any(|it| !Ports::of_entry(&entry.value, &it.declared).is_empty());
        let (sure, message, help) = if only_addresses {
            let message = format!(
                "the port `{}` is a name, which matches nothing at an address that is no pod",
                entry.value
            );
            (false, message, "write its number".into())
        } else if pods().next().is_some() && !is_declared {
            let declared = targets
                .iter()
                .flat_map(|it| &it.declared)
                .filter(|it| !it.name.is_empty())
                .take(MANY);
            let declared =
                BTreeSet::from_iter(declared.map(|it| format!("{}/{}", it.name, it.protocol)));
            let help = match declared.is_empty() {
                true => "name the port in the pod's `containers[].ports`; a Service's port names play no part".into(),
                false => format!("the container ports are {}; a Service's port names play no part", some_of(declared, 6)),
            };
            // A rule for every pod may be waiting for those that have the port.
            let sure = match direction {
                Direction::Ingress => !policy.subject.pods.is_empty(),
                Direction::Egress => (rule.peers.iter().flatten().filter_map(pods_of))
                    .all(|it| !it.pods.is_empty() && !scene.matched(it).is_empty()),
            };
            (sure, format!("no container port of {} is `{}`", names(pods()), entry.value), help)
        } else {
            continue;
        };
        report
            .add(
                Check::UnmatchedPortName,
                Severity::warning_if(sure),
                Culprit::Policy(policy),
                &entry.location,
                message,
            )
            .help(help);
    }
}

fn claimable(
    policy: &Policy,
    direction: Direction,
    peer: &PodSelector,
    location: &Location,
    report: &mut Report,
) {
    let Namespaces::Matching(labels) = &peer.namespaces else { return };
    let pinned = |it: &weir_model::Requirement| {
        it.key == Namespace::NAME_LABEL && matches!(it.operator, Operator::In(_))
    };
    let wanted = labels
        .requirements()
        .iter()
        .find(|it| matches!(it.operator, Operator::In(_) | Operator::Exists));
    let verb = if direction == Direction::Ingress { "be let in" } else { "be a target" };
    let message = match wanted {
        _ if labels.requirements().iter().any(pinned) => return,
        Some(wanted) if wanted.key != Namespace::NAME_LABEL => {
            format!("whoever can label a namespace can give it {wanted}, and so {verb}")
        }
        // No pod can give itself a service account's or a namespace's labels.
        _ if !peer.pods.is_empty() && peer.pods.terms().is_empty() => {
            format!("a pod of any namespace can take the label {}, and so {verb}", peer.pods)
        }
        _ => return,
    };
    (report.add(Check::ClaimableLabel, Severity::Note, Culprit::Policy(policy), location, message))
        .help(format!(
            "select the namespace by `{}`, which only the API server sets",
            Namespace::NAME_LABEL
        ));
}
