//! Policies that deny more, or less, than they seem to.

use std::cell::LazyCell;

use weir_model::{
    Action, Direction, Labelled, Labels, Order, Peer, Pod, Policy, PolicyKind, Rule, TierId,
};

use super::kinds::{CALICO, CILIUM};
use crate::check::matched::names;
use crate::check::report::{Culprit, Report, Severity};
use crate::check::rules::Check;
use crate::check::scene::{MANY, Scene};
use crate::space::{Budget, Statement, TooIntricate, Universe};
use crate::{Ports, words};

/// What the search for rules that overrule one policy may spend.
const STEPS: usize = 10_000;
const SYSTEM: &str = "kube-system";

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let cluster = scene.cluster;
    let universe = LazyCell::new(|| Universe::of(&[cluster], scene.settings));
    for policy in
        cluster.policies().filter(|it| CILIUM.contains(&it.kind) || CALICO.contains(&it.kind))
    {
        for direction in Direction::ALL {
            isolates(scene, policy, direction, report);
            if policy.order == Order::LAST && policy.rules[direction].iter().any(is_pointed_denial)
            {
                let _ = loses(scene, &universe, policy, direction, report);
            }
        }
        probes(scene, policy, report);
        system(scene, policy, report);
    }
}

/// Whether it denies something in particular, rather than whatever is left.
fn is_pointed_denial(rule: &Rule) -> bool {
    let is_everywhere = |peer: &Peer| peer.as_cidr().is_some_and(|it| it.0.prefix_len() == 0);
    let is_for_anyone =
        rule.peers.as_ref().is_none_or(|all| all.iter().any(|it| is_everywhere(&it.value)));
    let is_blank = rule.peers.as_ref().is_some_and(Vec::is_empty) && rule.references.is_empty();
    rule.action == Action::Deny
        && rule.caveat.is_none()
        && !is_blank
        && !(is_for_anyone && rule.ports.is_none())
}

/// The policies that could select some of the same pods.
fn near<'a>(scene: &Scene<'a>, policy: &Policy) -> impl Iterator<Item = &'a Policy> + use<'a> {
    let cluster = scene.cluster;
    let all: Box<dyn Iterator<Item = &Policy>> = match policy.is_namespaced() {
        true => Box::new(cluster.policies_in(&policy.key.namespace).chain(cluster.policies_in(""))),
        false => Box::new(cluster.policies()),
    };
    all.take(10 * MANY)
}

fn isolates(scene: &Scene, policy: &Policy, direction: Direction, report: &mut Report) {
    let (tier, rules) = (scene.cluster.tier_of(policy), &policy.rules[direction]);
    if !policy.denies_by_default(tier, direction)
        || rules.is_empty()
        || !rules.iter().all(is_pointed_denial)
    {
        return;
    }
    // It is harmless where another policy of the tier isolates too, or lets the rest through.
    let has_a_say = |other: &Policy| {
        let theirs = &other.rules[direction];
        other.tier == policy.tier
            && (other.isolates[direction]
                && (theirs.is_empty() || !theirs.iter().all(is_pointed_denial))
                || theirs.iter().any(|it| it.action != Action::Deny && it.is_for_everything())
                || other.left_out[direction].iter().any(|it| it.action == Action::Allow))
    };
    let matched = scene.matched(&policy.subject);
    let is_cut_off = |pod: &&Pod| !scene.policies_of(pod).into_iter().any(has_a_say);
    let cut_off = Vec::from_iter(matched.pods.iter().copied().take(10 * MANY).filter(is_cut_off));
    let who = match (matched.pods.is_empty(), cut_off.is_empty()) {
        (true, _) if !policy.subject.pods.is_nothing() && !near(scene, policy).any(has_a_say) => {
            words::selector(&policy.subject)
        }
        (false, false) => names(cut_off),
        _ => return,
    };
    let help = match CILIUM.contains(&policy.kind) {
        true => format!("to deny only what it names, add `enableDefaultDeny: {{{direction}: false}}`"),
        false => "to deny only what it names, end with a rule `action: Allow`, or `Pass` in a tier of its own".into(),
    };
    let message = format!(
        "this policy only denies, but it also isolates, so all other {direction} of {who} is dropped too"
    );
    report
        .add(
            Check::DenyIsolates,
            Severity::Warning,
            Culprit::Policy(policy),
            &rules[0].location,
            message,
        )
        .help(help);
}

fn loses<'a>(
    scene: &Scene<'a>,
    universe: &Universe,
    policy: &'a Policy,
    direction: Direction,
    report: &mut Report,
) -> Result<(), TooIntricate> {
    let (cluster, budget) = (scene.cluster, Budget::of(STEPS));
    // An exception that has an order of its own was put ahead on purpose.
    let is_ahead = |it: &&Policy| {
        it.tier == policy.tier
            && it.rank() < policy.rank()
            && !cluster.is_audited(it)
            && (!CALICO.contains(&it.kind) || it.order == Order::LAST)
    };
    let statements = |it: &'a Policy| Statement::of_policy(universe, cluster, it, direction);
    let allowing = near(scene, policy).filter(is_ahead).take(MANY).flat_map(statements);
    let allowing = Vec::from_iter(allowing.filter(|it| it.line.action() == Action::Allow));
    for denial in statements(policy) {
        let rule = denial.line.rule.map(|it| &policy.rules[direction][it.0]);
        let Some(rule) = rule.filter(|it| is_pointed_denial(it)) else { continue };
        let flows = denial.flows(&budget)?;
        for allow in allowing.iter().filter(|allow| flows.iter().any(|it| it.may_meet(allow))) {
            let mut left = flows.clone();
            if allow.take(&mut left, &budget)?.is_empty() {
                continue;
            }
            let message = format!(
                "this policy has no `order`, so its `Deny` loses to {}",
                allow.line.words()
            );
            let help = match policy.tier == TierId::DEFAULT {
                true => "give it an `order` below 1000, which is that of every NetworkPolicy",
                false => "give it an `order`",
            };
            (report.add(
                Check::DenyLoses,
                Severity::Warning,
                Culprit::Policy(policy),
                &rule.location,
                message,
            ))
            .help(help)
            .related(allow.line.rule_location(), "this allows first");
            return Ok(());
        }
    }
    Ok(())
}

fn probes(scene: &Scene, policy: &Policy, report: &mut Report) {
    let is_own_node = |rule: &&Rule| {
        rule.binds_own_node
            && rule.peers.as_ref().is_none_or(|all| all.iter().any(|it| it.value == Peer::OwnNode))
    };
    for rule in policy.rules.ingress.iter().filter(is_own_node) {
        let matched = scene.matched(&policy.subject);
        let ports = Ports::of_rule(rule, &matched.declared);
        if ports.ranges(weir_model::Protocol::Tcp).next().is_none() {
            continue;
        }
        let is_served = matched.declared.iter().any(|it| ports.contains(it.protocol, it.number));
        let on = if rule.ports.is_none() { String::new() } else { format!(" on {ports}") };
        let message = format!(
            "this rule denies the pod's own node too, so the kubelet's probes{on} will fail"
        );
        let severity =
            Severity::warning_if(rule.ports.is_none() || is_served || matched.pods.is_empty());
        (report.add(
            Check::ProbesDenied,
            severity,
            Culprit::Policy(policy),
            &rule.location,
            message,
        ))
        .help("name the peers without `host`, as `world`, `remote-node` or `fromEndpoints`");
    }
}

fn system(scene: &Scene, policy: &Policy, report: &mut Report) {
    let cluster = scene.cluster;
    if ![PolicyKind::CalicoGlobal, PolicyKind::CiliumClusterwide].contains(&policy.kind) {
        return;
    }
    let (namespace, own) = (cluster.namespace(SYSTEM), Labels::default());
    let holds_system = |it: &Policy| {
        it.subject.matches(&Labelled { own: &own, namespace: Some(&namespace), account: None })
    };
    if words::named_namespace(&policy.subject.namespaces).is_some() || !holds_system(policy) {
        return;
    }
    let is_shut = |way: &Direction| {
        let rules = &policy.rules[*way];
        // Whoever has written rules for that namespace, or lets all through, has thought of it.
        let sees_to_it = |it: &Policy| {
            let mut allowing = it.rules[*way].iter().filter(|it| it.action != Action::Deny);
            match it.key.namespace == SYSTEM
                || words::named_namespace(&it.subject.namespaces) == Some(SYSTEM)
            {
                true => allowing.next().is_some(),
                false => holds_system(it) && allowing.any(Rule::is_for_everything),
            }
        };
        policy.denies_by_default(cluster.tier_of(policy), *way)
            // `deny-isolates` reports those that only deny.
            && (rules.is_empty() || !rules.iter().all(is_pointed_denial))
            && !cluster.policies_in("").chain(cluster.policies_in(SYSTEM)).take(10 * MANY).any(sees_to_it)
    };
    let ways = Vec::from_iter(Direction::ALL.into_iter().filter(is_shut).map(Direction::name));
    if !ways.is_empty() {
        let message = format!(
            "this policy isolates {SYSTEM} too, where cluster DNS runs, for {}",
            ways.join(" and ")
        );
        (report.add(
            Check::SelectsSystem,
            Severity::Warning,
            Culprit::Policy(policy),
            &policy.location,
            message,
        ))
        .help(format!(
            "leave {SYSTEM} out of its selector, or give that namespace policies of its own"
        ));
    }
}
