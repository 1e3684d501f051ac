//! Tiers, sets, groups and Services that a policy names, and that the input lacks.

use weir_model::{Action, Policy, Reference, Referent, Rule, Which};

use crate::check::report::{Culprit, Report, Severity};
use crate::check::rules::Check;
use crate::check::scene::{Scene, rules_of};
use crate::words;

pub(super) fn check(scene: &Scene, report: &mut Report) {
    for policy in scene.cluster.policies() {
        if scene.cluster.tier(&policy.tier).is_none() {
            let message = format!(
                "the input has no Tier {}, so this policy comes last, in a tier that denies",
                policy.tier
            );
            (report.add(
                Check::MissingReference,
                Severity::Warning,
                Culprit::Policy(policy),
                &policy.location,
                message,
            ))
            .help("correct `tier`, or add the Tier to the input");
        }
        for (_, rule) in rules_of(policy) {
            rule.references.iter().for_each(|it| judge(scene, policy, rule, it, report));
        }
    }
}

fn judge(scene: &Scene, policy: &Policy, rule: &Rule, reference: &Reference, report: &mut Report) {
    let cluster = scene.cluster;
    if let Some(service) = cluster.hidden_service(reference) {
        let effect = if rule.action == Action::Allow {
            "allows none"
        } else {
            "denies whoever could be one"
        };
        let message = format!(
            "Weir does not know the endpoints of Service {}, so the rule {effect}",
            service.key
        );
        report
            .add(
                Check::MissingReference,
                Severity::Warning,
                Culprit::Policy(policy),
                &reference.location,
                message,
            )
            .help("name the endpoints by their addresses");
        return;
    }
    // Where the input has the namespace's workloads, it should have its Services too.
    let is_near = match &reference.to {
        Referent::PodsIfCluster(..) => return,
        Referent::Sets { .. } if rule.may_mean_pods(reference) => return,
        Referent::Endpoints { service, .. } if is_builtin(&service.namespace, &service.name) => {
            return;
        }
        Referent::Backends(Which { namespace, name, .. })
            if is_builtin(namespace.as_deref().unwrap_or(""), name.as_deref().unwrap_or("")) =>
        {
            return;
        }
        Referent::Endpoints { service, .. } if cluster.service(service).is_some() => return,
        Referent::Endpoints { service, .. } => scene.workloads.contains_key(&service.namespace),
        Referent::Backends(which) => {
            which.namespace.as_ref().is_some_and(|it| scene.workloads.contains_key(it))
        }
        Referent::Sets { kinds, .. } => cluster.address_sets().any(|it| kinds.contains(&it.kind)),
    };
    if !cluster.members(reference).is_empty() {
        return;
    }
    let effect = match rule.action {
        Action::Allow => "allows",
        Action::Deny => "denies",
        Action::Pass => "passes",
    };
    let message = format!(
        "the input lacks {}, so the rule {effect} nobody there",
        words::referent(&reference.to)
    );
    let severity = Severity::warning_if(is_near || rule.action == Action::Deny);
    (report.add(
        Check::MissingReference,
        severity,
        Culprit::Policy(policy),
        &reference.location,
        message,
    ))
    .help("correct the name or the labels, or add the object to the input");
}

/// Whether a Service comes with the cluster, and so is in no repository.
fn is_builtin(namespace: &str, name: &str) -> bool {
    namespace == "kube-system" || ["kubernetes", "kube-dns"].contains(&name)
}
