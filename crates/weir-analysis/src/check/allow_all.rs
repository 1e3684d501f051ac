//! Rules that allow everything, and so undo the policies beside them.

use indexmap::IndexMap;
use weir_model::{Direction, Policy, PolicyKind, Rule};

use super::index::SubjectIndex;
use super::report::{Culprit, Report, Severity};
use super::rules::Check;
use super::scene::Scene;
use crate::{some_of, words};

fn open_rule(policy: &Policy, direction: Direction) -> Option<&Rule> {
    policy.rules[direction].iter().find(|rule| rule.peers.is_none() && rule.ports.is_none())
}

pub(super) fn check(scene: &Scene, report: &mut Report) {
    for direction in Direction::ALL {
        let isolating = |it: &&Policy| it.kind == PolicyKind::Network && it.isolates[direction];
        let (open, strict): (Vec<_>, Vec<_>) =
            (scene.cluster.enforced_policies().filter(isolating))
                .partition(|it| open_rule(it, direction).is_some());
        let index = SubjectIndex::of(open.iter().copied());
        let mut undone =
            IndexMap::<_, _>::from_iter(open.iter().map(|&it| (&it.key, (it, Vec::new()))));
        // A policy for egress may shut ingress only because it has no `policyTypes`.
        let is_meant = |it: &&Policy| {
            it.policy_types.is_some() || !it.isolates.egress || !it.rules[direction].is_empty()
        };
        // Opening some of the pods under a default deny is how exceptions are made. Only a policy
        // that is undone for all of its pods counts.
        for policy in strict.into_iter().filter(is_meant) {
            if let Some(wider) = index.wider(policy).next() {
                undone[&wider.key].1.push(policy);
            }
        }
        for (policy, undone) in undone.into_values() {
            judge(policy, direction, &undone, report);
        }
    }
}

fn judge(policy: &Policy, direction: Direction, undone: &[&Policy], report: &mut Report) {
    let Some(rule) = open_rule(policy, direction) else { return };
    let name = &policy.key.name;
    let is_open = |way| !policy.isolates[way] || open_rule(policy, way).is_some();
    let belies_its_name = name.contains("deny")
        && !name.contains("allow")
        && (Direction::ALL.into_iter().all(is_open) || name.contains(&direction.to_string()));
    if undone.is_empty() && !belies_its_name {
        return;
    }
    let effect = match undone {
        [] => "although the policy's name says that it denies".into(),
        _ => format!("which undoes NetworkPolicy {}", some_of(undone.iter().map(|it| &it.key), 3)),
    };
    let message = format!(
        "this empty rule allows all {direction} of {}, {effect}",
        words::selector(&policy.subject)
    );
    // `allow-all-egress` beside a bare default deny says what it does.
    let is_owned_up =
        name.contains("allow") && undone.iter().all(|it| it.rules[direction].is_empty());
    let severity = Severity::warning_if(!is_owned_up);
    let finding =
        report.add(Check::AllowAll, severity, Culprit::Policy(policy), &rule.location, message);
    finding.help(format!(
        "`- {{}}` and a lone dash allow everything; to deny, write `{direction}: []`, or else give the rule peers or ports"
    ));
    if let Some(first) = undone.first() {
        finding.related(&first.location, format!("this has no effect on {direction}"));
    }
}
