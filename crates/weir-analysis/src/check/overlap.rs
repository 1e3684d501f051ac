//! Rules and policies that undo each other.

use std::collections::BTreeMap;

use itertools::Itertools;
use weir_model::{Action, Direction, PerDirection, Pod, Policy, Rule};

use super::matched::names;
use super::report::{Culprit, Report, Severity};
use super::rivals::Rivals;
use super::rules::Check;
use super::scene::{MANY, Scene, pods_of, rules_of};
use crate::space::{Budget, Flows, Statement, TooIntricate, Universe};
use crate::{Citation, Ports, workload_of};

/// What the search for pointless rules may spend, and how much more for each peer. Past it, the
/// remaining rules are not compared.
const STEPS: (usize, usize) = (100_000, 20);

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let universe = Universe::of(&[scene.cluster], scene.settings);
    for policy in scene.cluster.enforced_policies() {
        for (_, rule) in rules_of(policy)
            .filter(|(way, rule)| *way == Direction::Egress && rule.action == Action::Allow)
        {
            refused(scene, policy, rule, report);
        }
    }
    let rules = scene.cluster.enforced_policies().flat_map(rules_of);
    let peers: usize = rules.map(|(_, rule)| rule.peers.as_ref().map_or(1, Vec::len)).sum();
    let budget = Budget::of(STEPS.0 + STEPS.1 * peers);
    for (tier, policies) in scene.cluster.by_tier(scene.cluster.enforced_policies()) {
        let is_unordered = PerDirection::from_fn(|direction| {
            let mut applying = policies.iter().filter(|it| it.applies(direction));
            applying.all(|it| it.is_allow_list(tier, direction))
        });
        let mut by_namespace = BTreeMap::<_, Vec<&Policy>>::new();
        for policy in policies {
            by_namespace.entry(&policy.key.namespace).or_default().push(policy);
        }
        for (namespace, policies) in by_namespace {
            if namespace.is_empty() {
                let ranked = policies.iter().copied().filter(|it| it.kind.has_priority());
                equal_priorities(scene, &universe, &Vec::from_iter(ranked), report);
            }
            for (direction, &is_unordered) in is_unordered.iter() {
                let statements = (policies.iter())
                    .flat_map(|it| Statement::of_policy(&universe, scene.cluster, it, direction));
                let _ = pointless(&Vec::from_iter(statements), is_unordered, &budget, report);
            }
        }
    }
}

fn equal_priorities(scene: &Scene, universe: &Universe, policies: &[&Policy], report: &mut Report) {
    for equals in policies.chunk_by(|a, b| a.order == b.order) {
        for (at, later) in equals.iter().enumerate().skip(1) {
            let collides = |earlier: &&&Policy| {
                let has_rules = |policy: &Policy, way| !policy.rules[way].is_empty();
                let [ours, theirs] =
                    [later, *earlier].map(|it| universe.selected(scene.cluster, &it.subject));
                ours.meets(&theirs)
                    && Direction::ALL
                        .into_iter()
                        .any(|way| has_rules(later, way) && has_rules(earlier, way))
            };
            let colliding = equals[..at].iter().take(MANY).find(collides);
            let earlier = colliding.unwrap_or(&equals[0]);
            let effect = if colliding.is_some() {
                "can apply to the same traffic"
            } else if at > MANY {
                "so do many others"
            } else {
                "applies to other traffic for now"
            };
            let message =
                format!("{} also has priority {}, and {effect}", earlier.id(), later.order);
            (report.add(
                Check::EqualPriority,
                Severity::warning_if(colliding.is_some()),
                Culprit::Policy(later),
                &later.location,
                message,
            ))
            .help("give each its own priority; Kubernetes leaves the order open")
            .related(&earlier.location, "weir goes by name, and takes this one first");
        }
    }
}

/// `statements` are those of one tier, namespace and direction, in the order of evaluation.
fn pointless(
    statements: &[Statement],
    is_unordered: bool,
    budget: &Budget,
    report: &mut Report,
) -> Result<(), TooIntricate> {
    let rule_of =
        |it: &Statement| (std::ptr::from_ref(it.line.policy), it.line.rule.map(|rule| rule.0));
    let rules = Vec::from_iter(statements.chunk_by(|a, b| rule_of(a) == rule_of(b)));
    let flows_of =
        |rule: &&[Statement]| rule.iter().map(|it| it.flows(budget)).flatten_ok().collect();
    let flows: Vec<Vec<Flows>> = rules.iter().map(flows_of).collect::<Result<_, _>>()?;
    let covers = |wide: usize, narrow: usize| {
        for flows in &flows[narrow] {
            let mut meeting =
                rules[wide].iter().map(|it| budget.glance().map(|()| flows.may_meet(it)));
            if meeting.find(|it| *it != Ok(false)).transpose()?.is_none() {
                return Ok(false);
            }
        }
        let mut left = flows[narrow].clone();
        rules[wide].iter().try_for_each(|statement| statement.take(&mut left, budget).map(drop))?;
        Ok(left.is_empty())
    };
    let lines = Vec::from_iter(rules.iter().map(|rule| rule[0].line));
    let rivals = Rivals::of(&lines);
    for (narrow, &line) in lines.iter().enumerate().filter(|it| !flows[it.0].is_empty()) {
        for wide in rivals.around(&line).filter(|&it| it < narrow || is_unordered && it > narrow) {
            // Of two that say the same, the later one is reported.
            if covers(wide, narrow)? && (wide < narrow || !covers(narrow, wide)?) {
                report_pointless(line, rules[wide][0].line, report);
                break;
            }
        }
    }
    Ok(())
}

fn report_pointless(narrow: Citation, wide: Citation, report: &mut Report) {
    let overruled = narrow.action() != wide.action();
    let (message, help) = if overruled {
        (
            format!("this rule never applies: {} comes first and matches all of it", wide.words()),
            "move it before that rule, or remove it",
        )
    } else {
        (
            format!("this rule adds nothing to {}", wide.words()),
            "remove it, or narrow the other if that is wider than meant",
        )
    };
    (report.add(
        Check::RedundantRule,
        Severity::warning_if(overruled),
        Culprit::Policy(narrow.policy),
        narrow.rule_location(),
        message,
    ))
    .help(help)
    .related(wide.rule_location(), "this matches all of it");
}

/// An egress rule that singles out pods, which then refuse every pod that it is for.
fn refused(scene: &Scene, policy: &Policy, rule: &Rule, report: &mut Report) {
    let matrix = &scene.matrix;
    let sources = scene.matched(&policy.subject);
    let identities = &sources.identities;
    for (peer, selector) in rule.peers.iter().flatten().filter_map(|it| Some((it, pods_of(it)?))) {
        let targets = scene.matched(selector);
        // A rule between crowds singles out nobody.
        if selector.pods.is_empty() || identities.len().max(targets.pods.len()) > MANY {
            continue;
        }
        let (mut shut, mut any_open) = (Vec::<(&Pod, Citation)>::new(), false);
        // A lone pod's calls to itself pass no policy.
        let is_alone = |target: &Pod| {
            matches!(sources.pods[..], [only] if only.key == target.key)
                && scene.replicas(&workload_of(target)).len() < 2
        };
        for target in targets.pods.iter().copied().filter(|it| !is_alone(it)) {
            let (ports, mut cause) = (Ports::of_rule(rule, &target.ports), None);
            let is_open =
                matrix.pairs(identities, matrix.identities_of(target)).into_iter().any(|pair| {
                    let note = |line: Citation<'_>, hit: &Ports| {
                        line.action() == Action::Deny && hit.meets(&ports)
                    };
                    let allowed = matrix.side(Direction::Ingress, pair, |line, hit| {
                        cause = cause.or(note(line, hit).then_some(line))
                    });
                    allowed.meets(&ports)
                });
            any_open |= is_open;
            shut.extend(cause.filter(|_| !is_open).map(|cause| (target, cause)));
        }
        let Some(&(_, cause)) = shut.first() else { continue };
        let targets = names(shut.iter().map(|it| it.0));
        let message =
            format!("this lets {} out to {targets}, whose ingress refuses it", sources.names);
        let sure = !any_open && !policy.subject.pods.is_empty();
        (report.add(Check::IngressRefuses, Severity::warning_if(sure), Culprit::Policy(policy), &peer.location, message))
            .help("a connection needs both ends: allow it in the target's ingress too, or remove this peer")
            .related(cause.location(), format!("refused by {}", cause.words()));
    }
}
