//! Calico's NetworkPolicy and GlobalNetworkPolicy, and the staged kinds.

use itertools::Itertools;
use weir_model::{
    Action, Concern, Direction, Key, Order, Part, PodSelector, Policy, PolicyKind, Quirk, Rule,
    Selector, TierId,
};

use super::labels::{self, expression};
use super::objects::{order, public_metadata, tier_named};
use super::rule;
use crate::decode::caveats::{Caveats, Draft, is_given, rules_in};
use crate::decode::context::{Decoded, Result};
use crate::decode::field::{Field, Known, known};
use crate::decode::kubernetes::policy::network_policy;
use crate::decode::meta::{Meta, OBJECT, check_names};

/// Only staged policies have the first, and only global ones the last four.
const FIELDS: Known = known![
    stagedAction tier order selector serviceAccountSelector types ingress egress performanceHints
    namespaceSelector preDNAT doNotTrack applyOnForward
];

/// The API group that an object is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Group {
    /// `projectcalico.org`, which fills in defaults.
    Public,
    /// `crd.projectcalico.org`, which fills in none.
    Storage,
}

fn stages_deletion(object: Field<'_>) -> Result<bool> {
    let words = [("Set", false), ("Learn", false), ("Ignore", false), ("Delete", true)];
    Ok(object.get("spec").get("stagedAction").word(&words)?.unwrap_or(false))
}

pub fn staged_kubernetes(object: Field<'_>) -> Result<Decoded> {
    let kind = PolicyKind::StagedKubernetes;
    let policy =
        network_policy(object, known![podSelector policyTypes ingress egress stagedAction])?;
    let (id, policy) = ((kind, policy.key.clone()), Policy { kind, audit: true, ..policy });
    let parts = Vec::from_iter((!stages_deletion(object)?).then(|| Part::from(policy)));
    Caveats::of("Calico").into_object(id, object, &Meta::of(object)?, parts)
}

pub fn policy(kind: PolicyKind, group: Group, object: Field<'_>) -> Result<Decoded> {
    let meta = Meta::of(object.object(OBJECT)?)?;
    let is_global = matches!(kind, PolicyKind::CalicoGlobal | PolicyKind::StagedGlobal);
    let is_staged = matches!(kind, PolicyKind::Staged | PolicyKind::StagedGlobal);
    let last = FIELDS.len() - if is_global { 0 } else { 4 };
    let spec = object.get("spec").object(&FIELDS[usize::from(!is_staged)..last])?;
    let key = if is_global { Key::cluster_scoped(meta.name.clone()) } else { meta.key()? };
    let caveats = Caveats::of("Calico");
    if is_staged && stages_deletion(object)? {
        return caveats.into_object((kind, key), object, &meta, Vec::new());
    }
    // Only the default tier's prefix may be missing from a policy's public name.
    let public = public_metadata(&meta)?;
    let name = key.name.strip_prefix("default.").filter(|&it| public["name"] == it);
    let kept = |annotation: &str| public["annotations"][annotation].as_str();
    let silenced =
        kept("weir.dev/ignore").map_or_else(|| meta.silenced(), |it| Ok(check_names(it)))?;
    let home = (!is_global).then_some(&key.namespace);

    let mut policy = Policy {
        kind,
        key: Key::new(key.namespace.clone(), name.unwrap_or(&key.name)),
        // Another object may be stored under that name.
        part: name.is_some().into(),
        location: object.location(),
        subject: PodSelector::new(home, Selector::default()),
        audit: is_staged
            || kept("weir.dev/audit").map_or_else(|| meta.is_audited(), |it| Ok(it == "true"))?,
        silenced,
        order: Order::FIRST,
        ..Policy::default()
    };
    let placed = place(&mut policy, spec, &caveats);
    // To guess at a global policy's pods or rules would let one typo cut off the whole cluster.
    let is_placed = if is_global { placed.map(Some) } else { spec.salvage(placed) }?.is_some();
    let words = [("Ingress", Direction::Ingress), ("Egress", Direction::Egress)];
    let listed = spec.salvage(spec.get("types").each(|it| it.word(&words)))?;
    let listed = listed.unwrap_or_else(|| Direction::ALL.into());
    let has_rules = |direction: Direction| is_given(spec.get(direction.name()));
    for direction in Direction::ALL {
        let list = spec.get(direction.name());
        policy.isolates[direction] = match (listed.is_empty(), group) {
            (false, _) => listed.contains(&direction),
            (true, Group::Storage) => true,
            (true, Group::Public) => {
                has_rules(direction)
                    || (direction == Direction::Ingress && !has_rules(Direction::Egress))
            }
        };
        if listed.is_empty() && !has_rules(direction) && has_rules(direction.opposite()) {
            if policy.isolates[direction] {
                caveats.quirk(object, Quirk::ShutUnasked(direction));
            } else if direction == Direction::Ingress {
                caveats.quirk(object, Quirk::EgressAlone);
            }
        }
        if policy.isolates[direction] {
            rules(&mut policy, list, direction, &caveats)?;
        } else if has_rules(direction) {
            let message =
                format!("the {direction} rules are ignored, because `types` omits that direction");
            caveats.note(
                list,
                Concern::Ineffective,
                &message,
                "add it to `types`, or remove the rules",
            );
        }
        if !is_placed {
            // It isolates its whole namespace and goes first in its tier, where it may only deny.
            policy.rules[direction].retain(|rule| rule.action != Action::Allow);
            policy.rules[direction].iter_mut().for_each(|rule| rule.action = Action::Deny);
        }
    }
    for name in ["preDNAT", "doNotTrack"].into_iter().filter(|_| is_global) {
        if spec.get(name).flag()? == Some(true) {
            leave_out(&mut policy, spec.get(name), name, &caveats);
        }
    }
    caveats.into_object((kind, key), object, &meta, vec![Part::from(policy)])
}

/// Reads whom `policy` selects and where it stands. On an error it changes at most the tier.
fn place(policy: &mut Policy, spec: Field<'_>, caveats: &Caveats) -> Result<()> {
    policy.tier = spec.get("tier").name()?.map_or(TierId::DEFAULT, tier_named);
    let home = policy.is_namespaced().then_some(&policy.key.namespace);
    let read = |name| expression(spec.get(name), caveats);
    let parts = [
        read("selector")?.map(|it| it.lower(false, &labels::of_pod, None)),
        read("serviceAccountSelector")?.map(|it| labels::accounts(&it)),
        read("namespaceSelector")?
            .filter(|_| home.is_none())
            .map(|it| labels::namespaces(&it, false)),
    ];
    let subject = PodSelector::new(home, Selector::all_of(parts.into_iter().flatten()));
    (policy.order, policy.subject) = (order(spec.get("order"))?, subject);
    Ok(())
}

fn rules(
    policy: &mut Policy,
    list: Field<'_>,
    direction: Direction,
    caveats: &Caveats,
) -> Result<()> {
    let home = policy.is_namespaced().then(|| policy.key.namespace.clone());
    let words = [
        ("Allow", Some(Action::Allow)),
        ("Deny", Some(Action::Deny)),
        ("Pass", Some(Action::Pass)),
        ("Log", None),
    ];
    let entries = if home.is_some() { rules_in(list)? } else { list.entries()?.collect() };
    for (index, entry) in entries.into_iter().enumerate() {
        let mut draft = Draft::new(caveats, entry, direction.name(), index, Action::Deny);
        let field = entry.get("action");
        let action = entry.map().and_then(|_| {
            field.word(&words)?.ok_or_else(|| field.must_be("Allow, Deny, Pass or Log"))
        });
        let action = draft.salvage(field, action)?.unwrap_or(Some(Action::Deny));
        // A rule that only logs is read as one that passes, which `explain` never finds moot.
        draft.rule.action = action.unwrap_or(Action::Pass);
        let unheard = Caveats::of("Calico").silent();
        if action.is_none() {
            draft.caveats = &unheard;
        }
        let read = rule::read(&mut draft, entry, direction, home.as_ref());
        draft.salvage(entry, read)?;
        if action.is_some() {
            draft.add_to(policy, direction);
        } else {
            let message = "Weir writes no log for the action `Log`, and goes on to the next rule";
            let caveat = Some(caveats.note(
                field,
                Concern::NotEnforced,
                message,
                "`weir monitor` shows each flow",
            ));
            policy.left_out[direction].push(Rule { caveat, ..draft.rule });
        }
    }
    Ok(())
}

/// Takes all effect from a policy that applies only to host endpoints.
fn leave_out(policy: &mut Policy, field: Field<'_>, name: &str, caveats: &Caveats) {
    let rules = std::mem::take(&mut policy.rules);
    let denying = |direction| rules[direction].iter().filter(|rule| rule.action == Action::Deny);
    let titles = Direction::ALL
        .into_iter()
        .flat_map(|it| denying(it).map(move |rule| rule.title(it, 0)))
        .collect_vec();
    let mut message =
        format!("a policy with `{name}` applies only to nodes, where Weir enforces none");
    let caveat = Some(message.as_str().into());
    if !titles.is_empty() {
        message += &format!("; these deny nothing: {}", weir_model::some_of(titles, 20));
    }
    caveats.note(
        field,
        Concern::OnNodes,
        &message,
        "for pods, put the rules in a policy without it",
    );
    for direction in Direction::ALL {
        policy.isolates[direction] = false;
        policy.left_out[direction] = denying(direction)
            .map(|rule| Rule { caveat: caveat.clone(), ..rule.clone() })
            .collect();
    }
}
