//! What is left empty or unsaid, and then means otherwise than in a NetworkPolicy.

use itertools::Itertools;
use weir_model::{Action, Direction, Located, Policy, Quirk, WrittenPolicy};

use crate::check::report::{Culprit, Report, Severity};
use crate::check::rules::Check;
use crate::check::scene::{MANY, Scene};
use crate::space::Universe;

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let cluster = scene.cluster;
    for written in cluster.written_policies() {
        for Located { value, location } in &written.quirks {
            if let Some((check, severity, message, help)) = judge(scene, written, *value) {
                report
                    .add(check, severity, Culprit::Written(written), location, message)
                    .help(help);
            }
        }
    }
    names(scene, report);
}

fn parts(written: &WrittenPolicy) -> impl Iterator<Item = &Policy> + Clone {
    written.parts.iter().map(|it| &*it.policy)
}

/// The policies that plainly select every pod which `policy` could.
fn wider<'a>(scene: &Scene<'a>, policy: &Policy) -> impl Iterator<Item = &'a Policy> {
    let (ours, home) = (&policy.subject.pods, scene.cluster.namespace(&policy.key.namespace));
    scene.subjects.near(&policy.key.namespace, ours.exact_labels()).filter(move |other| {
        let theirs = &other.subject;
        theirs.namespaces.matches(&home)
            && theirs.pods.requirements().iter().all(|it| ours.requirements().contains(it))
            && theirs.pods.terms().iter().all(|it| ours.terms().contains(it))
    })
}

/// Whether another object isolates every pod that `written` selects.
fn is_isolated_anyway(scene: &Scene, written: &WrittenPolicy, direction: Direction) -> bool {
    let cluster = scene.cluster;
    let isolates = |it: &Policy| {
        (it.kind, &it.key) != (written.kind, &written.key)
            && it.denies_by_default(cluster.tier_of(it), direction)
    };
    parts(written).all(|part| {
        let pods = &scene.matched(&part.subject).pods;
        match pods.is_empty() {
            true => wider(scene, part).any(isolates),
            false => {
                pods.iter().take(MANY).all(|pod| scene.policies_of(pod).into_iter().any(isolates))
            }
        }
    })
}

fn judge(
    scene: &Scene,
    written: &WrittenPolicy,
    quirk: Quirk,
) -> Option<(Check, Severity, String, String)> {
    let isolates = |direction| parts(written).any(|it| it.isolates[direction]);
    let rules = |direction| parts(written).flat_map(move |it| &it.rules[direction]);
    let has_peers =
        |direction| rules(direction).any(|it| it.peers.as_ref().is_none_or(|all| !all.is_empty()));
    let entity =
        |direction| if direction == Direction::Ingress { "fromEntities" } else { "toEntities" };
    let name = &written.key.name;
    Some(match quirk {
        Quirk::NoRules(way) if !isolates(way) && !is_isolated_anyway(scene, written, way) => (
            Check::EmptyRule,
            Severity::Warning,
            format!("`{way}: []` leaves all {way} open, unlike in a NetworkPolicy"),
            format!(
                "to deny by default, write `{way}: [{{}}]`; to leave it open, remove the field"
            ),
        ),
        Quirk::BlankRule { direction: way, action: Action::Allow } => {
            let says = |word| name.contains(word);
            // Alone it is the usual default deny, unless the name promises the opposite.
            let is_for_all = says("allow-all") && !says("deny") && !says(way.opposite().name());
            (is_for_all && !has_peers(way) || !isolates(way)).then_some(())?;
            (
                Check::EmptyRule,
                Severity::Warning,
                format!(
                    "this empty rule allows no {way}, whereas in a NetworkPolicy it allows all"
                ),
                format!("to allow everything, write `{}: [all]`", entity(way)),
            )
        }
        Quirk::BlankRule { direction: way, .. } => {
            let allows = rules(way).any(|it| it.action == Action::Allow) && has_peers(way);
            (allows || !isolates(way)).then_some(())?;
            (
                Check::EmptyRule,
                Severity::Warning,
                format!("this empty rule denies no {way}"),
                format!("to deny everything, write `{}: [all]`", entity(way)),
            )
        }
        Quirk::EmptyList => {
            let is_idle = |it: &weir_model::Rule| it.ports.is_none() && it.action == Action::Allow;
            // With nothing beside it, it is one more way to write a default deny.
            let is_default_deny =
                Direction::ALL.into_iter().all(|way| !has_peers(way) && rules(way).all(is_idle));
            (!is_default_deny).then_some(())?;
            (
                Check::EmptyRule,
                Severity::Warning,
                "this names no peer or no port, so it matches nothing, whereas in a NetworkPolicy it matches all".into(),
                "fill the list, or remove the field to match any; `[{}]` is every pod in scope".into(),
            )
        }
        Quirk::EgressAlone
            if !name.contains("egress")
                && !is_isolated_anyway(scene, written, Direction::Ingress) =>
        {
            (
                Check::ImpliedTypes,
                Severity::Note,
                "with egress rules alone this policy leaves ingress open, unlike a NetworkPolicy"
                    .into(),
                "add `types: [Egress]`, or `[Ingress, Egress]` to shut it".into(),
            )
        }
        Quirk::ShutUnasked(way) if isolates(way) => (
            Check::ImpliedTypes,
            Severity::warning_if(!is_isolated_anyway(scene, written, way)),
            format!(
                "without `types`, a policy in crd.projectcalico.org isolates its pods for {way} too"
            ),
            "add `types`, with the directions that are meant".into(),
        ),
        Quirk::NoRules(_)
        | Quirk::EgressAlone
        | Quirk::ShutUnasked(_)
        | Quirk::NeedsNames
        | Quirk::LearnsNames => return None,
    })
}

fn names(scene: &Scene, report: &mut Report) {
    let cluster = scene.cluster;
    let having =
        |quirk| cluster.written_policies().filter(move |it| it.places_of(quirk).next().is_some());
    let universe = std::cell::LazyCell::new(|| Universe::of(&[cluster], scene.settings));
    let learners = having(Quirk::LearnsNames)
        .flat_map(parts)
        .into_group_map_by(|it| it.key.namespace.as_str());
    for written in having(Quirk::NeedsNames) {
        let is_served = |part: &Policy| {
            let near: Vec<_> = match part.is_namespaced() {
                true => {
                    [&part.key.namespace, ""].iter().filter_map(|it| learners.get(it)).collect()
                }
                false => learners.values().collect(),
            };
            let ours = universe.selected(cluster, &part.subject);
            let mut near = near.into_iter().flatten().enumerate();
            // Among very many, one is taken to be for these pods.
            near.any(|(at, it)| at >= MANY || ours.meets(&universe.selected(cluster, &it.subject)))
        };
        let is_own = written.places_of(Quirk::LearnsNames).next().is_some();
        if let Some(place) = written.places_of(Quirk::NeedsNames).next()
            && !is_own
            && !parts(written).any(is_served)
        {
            let message = "`toFQDNs` opens nothing even in Cilium, as no policy of these pods has a `dns` rule";
            (report.add(Check::NamesWithoutDns, Severity::Warning, Culprit::Written(written), place, message.into()))
                .help("add `rules: {dns: [{matchPattern: \"*\"}]}` to the ports of the rule that allows DNS");
        }
    }
}
