//! Each `spec` becomes two policies of the default tier: its deny rules, which go first there, and
//! its allow rules, which stand with NetworkPolicy. `fromRequires` and `toRequires` add a third.

use std::sync::Arc;

use weir_model::{
    Action, AddressSet, Concern, Direction, Key, Order, Part, Peer, PerDirection, PodSelector,
    Policy, PolicyKind, Quirk, Referent, Requirement, Rule, SetKind,
};

use super::labels::{Endpoints, NAMESPACE};
use super::peers::{self, Stated};
use super::ports;
use crate::decode::caveats::{Caveats, Draft, address_set, is_given, rules_in};
use crate::decode::context::{Decoded, Result};
use crate::decode::field::{Field, Known, known};
use crate::decode::kubernetes::policy::selector;
use crate::decode::meta::{Meta, OBJECT};

const SPEC: Known = known![
    endpointSelector nodeSelector ingress ingressDeny egress egressDeny enableDefaultDeny labels
    description log
];
const INGRESS: Known = known![
    fromEndpoints fromEntities fromCIDR fromCIDRSet fromNodes fromGroups fromRequires toPorts icmps
    authentication
];
const EGRESS: Known = known![
    toEndpoints toEntities toCIDR toCIDRSet toNodes toGroups toServices toFQDNs toRequires toPorts
    icmps authentication
];
const LISTS: [(&str, Direction, Action); 4] = [
    ("ingress", Direction::Ingress, Action::Allow),
    ("ingressDeny", Direction::Ingress, Action::Deny),
    ("egress", Direction::Egress, Action::Allow),
    ("egressDeny", Direction::Egress, Action::Deny),
];

pub fn cidr_group(object: Field<'_>) -> Result<Decoded> {
    let meta = Meta::of(object.object(OBJECT)?)?;
    let list = object.get("spec").object(known![externalCIDRs])?.get("externalCIDRs");
    let set = AddressSet {
        kind: SetKind::CiliumGroup,
        key: Key::cluster_scoped(meta.name.clone()),
        location: object.location(),
        labels: meta.labels.labels()?,
        addresses: Arc::new(address_set(list)?),
    };
    Ok(Decoded::Object(set.into()))
}

pub fn policy(kind: PolicyKind, object: Field<'_>) -> Result<Decoded> {
    let meta = Meta::of(object.object(known![apiVersion kind metadata spec specs status])?)?;
    let key = if kind == PolicyKind::Cilium {
        meta.key()?
    } else {
        Key::cluster_scoped(meta.name.clone())
    };
    let blank = Policy {
        kind,
        key: key.clone(),
        audit: meta.is_audited()?,
        silenced: meta.silenced()?,
        ..Policy::default()
    };
    let caveats = Caveats::of("Cilium");
    let alone = Some((String::new(), object.get("spec"), object)).filter(|it| it.1.is_present());
    let listed =
        object.get("specs").list()?.enumerate().map(|(at, it)| (format!("specs[{at}]."), it, it));
    let specs = Vec::from_iter(alone.into_iter().chain(listed));
    if specs.is_empty() {
        caveats.invalid(object, "there is neither `spec` nor `specs`", "add one");
    }
    let mut parts = Vec::new();
    // Each takes four numbers, since its allow rules may be split in two.
    for ((path, spec, place), part) in specs.into_iter().zip((0..).step_by(4)) {
        let blank = Policy { part, location: place.location(), ..blank.clone() };
        let read = spec.object(SPEC).and_then(|spec| parts_of(spec, &path, blank, &caveats));
        // In a live policy, an entry that cannot be read must not take the others' denials with it.
        let read = if path.is_empty() { Some(read?) } else { spec.salvage(read)? };
        parts.extend(read.into_iter().flatten());
    }
    caveats.into_object((kind, key), object, &meta, parts)
}

fn parts_of(
    spec: Field<'_>,
    path: &str,
    mut blank: Policy,
    caveats: &Caveats,
) -> Result<Vec<Part>> {
    if !LISTS.iter().any(|(name, ..)| is_given(spec.get(name))) {
        caveats.invalid(
            spec,
            "there is no rule",
            "to deny by default, write `ingress: [{}]` or `egress: [{}]`",
        );
        return Ok(Vec::new());
    }
    let nodes = spec.get("nodeSelector");
    if nodes.is_present() {
        if blank.is_namespaced() || spec.get("endpointSelector").is_present() {
            let why = "`nodeSelector` is in a namespaced policy or beside `endpointSelector`";
            caveats.invalid(nodes, why, "move it to a CiliumClusterwideNetworkPolicy of its own");
        }
        let message =
            "Weir enforces no policy on nodes, so the rules under `nodeSelector` do nothing";
        caveats.note(nodes, Concern::OnNodes, message, "protect the nodes with their own firewall");
        if !spec.get("endpointSelector").is_present() {
            return Ok(Vec::new());
        }
    }
    let home = blank.is_namespaced().then(|| blank.key.namespace.clone());
    let wanted = subject(spec.get("endpointSelector"), &blank, caveats);
    // To guess "every pod" for a cluster-wide policy would let one typo cut off the whole cluster.
    let wanted = if home.is_some() { spec.salvage(wanted)? } else { Some(wanted?) };
    let (is_readable, wanted) = (wanted.is_some(), wanted.unwrap_or_default());
    blank.subject = PodSelector::new(home.as_ref(), wanted.pods);

    let mut denying = Policy { order: Order::FIRST, ..blank.clone() };
    let mut allowing = Policy { part: blank.part + 1, ..blank.clone() };
    let mut narrowing = Policy { part: blank.part + 3, order: blank.order.previous(), ..blank };
    let mut spared = PerDirection::<Vec<usize>>::default();
    let defaults = spec.get("enableDefaultDeny");
    spec.salvage(defaults.object(known![ingress egress]))?;
    for (name, direction, action) in LISTS {
        let (list, title) = (spec.get(name), format!("{path}{name}"));
        let isolates = spec.salvage(defaults.get(direction.name()).flag())?.flatten();
        allowing.isolates[direction] |= is_given(list) && isolates != Some(false);
        if action == Action::Allow && list.is_present() && !is_given(list) {
            caveats.quirk(list, Quirk::NoRules(direction));
        }
        let entries = rules_in(list)?;
        let denial = denial_of_pods(&entries, &title, direction, caveats);
        for (index, &entry) in
            entries.iter().enumerate().filter(|_| is_readable || action == Action::Deny)
        {
            let mut draft = Draft::new(caveats, entry, &title, index, action);
            let read = rule(&mut draft, entry, direction, home.as_ref());
            let (stated, proxied) =
                draft.salvage(entry, read)?.unwrap_or((Stated::Nothing, Vec::new()));
            let left_out = proxied.into_iter().map(|Rule { ports, caveat, location, .. }| Rule {
                ports,
                caveat,
                location,
                ..draft.rule.clone()
            });
            // One for each entry would cost the product of a rule's entries and its peers.
            allowing.left_out[direction].extend(left_out.take(16));
            if draft.rule.action != Action::Allow {
                draft.add_to(&mut denying, direction);
                continue;
            }
            if let Some(denial) = denial.as_ref().filter(|_| stated == Stated::Endpoints) {
                draft.rule.caveat.clone_from(&denial.caveat);
            }
            if stated != Stated::Endpoints && draft.rule.caveat.is_none() {
                spared[direction].push(allowing.rules[direction].len());
            }
            draft.add_to(&mut allowing, direction);
        }
        narrowing.rules[direction].extend(denial);
    }
    // Isolation goes with the rules that cause it, so that no policy seems to have none.
    for direction in Direction::ALL {
        if allowing.rules[direction].is_empty() && !denying.rules[direction].is_empty() {
            denying.isolates[direction] = std::mem::take(&mut allowing.isolates[direction]);
        }
    }
    let does_something = |Part { policy, .. }: &Part| {
        Direction::ALL.iter().any(|&way| policy.applies(way) || !policy.left_out[way].is_empty())
    };
    let part =
        |policy: Policy| Part { if_cluster: wanted.cluster.clone().into(), ..Part::from(policy) };
    let parts = [
        part(denying),
        Part { spared, ..part(allowing) },
        Part { narrows: true, ..part(narrowing) },
    ];
    Ok(parts.into_iter().filter(does_something).collect())
}

fn requires(direction: Direction) -> &'static str {
    if direction == Direction::Ingress { "fromRequires" } else { "toRequires" }
}

/// What stands for [`requires`], which narrowed the rules for endpoints of other policies too.
fn denial_of_pods(
    entries: &[Field<'_>],
    title: &str,
    direction: Direction,
    caveats: &Caveats,
) -> Option<Rule> {
    let name = requires(direction);
    let (index, field) =
        entries.iter().map(|it| it.get(name)).enumerate().find(|it| is_given(it.1))?;
    let message = format!(
        "Weir does not enforce `{name}`, so it denies what {direction} rules for endpoints allow"
    );
    let help = "add its labels to each selector instead";
    Some(Rule {
        peers: Some(vec![field.located(Peer::Pods(PodSelector::default()))]),
        caveat: Some(caveats.note(field, Concern::FailsClosed, &message, help)),
        ..Draft::new(caveats, field, title, index, Action::Deny).rule
    })
}

fn subject(field: Field<'_>, policy: &Policy, caveats: &Caveats) -> Result<Endpoints> {
    if !field.is_present() {
        return Err(field
            .must_be("a selector")
            .help("for every pod, write `endpointSelector: {}`"));
    }
    let mut written = selector(field)?.requirements().to_vec();
    let key = format!("k8s:{NAMESPACE}");
    if let Some(other) =
        field.get("matchLabels").labels()?.get(&key).filter(|_| policy.is_namespaced())
    {
        written.retain(|it| *it != Requirement::equals(&key, other.clone()));
        if *other != policy.key.namespace {
            let message =
                format!("a namespaced policy selects its own namespace, so `{key}` is overwritten");
            caveats.note(
                field,
                Concern::Ineffective,
                &message,
                "remove the label, or move the policy",
            );
        }
    }
    let wanted = Endpoints::of(&written, field, caveats);
    if wanted.reserved.iter().any(|it| !it.operator.admits(None)) {
        let message =
            "only pods are subjects of policy in Weir, so a `reserved:` label selects nothing";
        caveats.note(field, Concern::NotEnforced, message, "select pods by their labels");
    }
    Ok(wanted)
}

/// What it says of its peers, and what [`ports::read`] returns.
fn rule(
    draft: &mut Draft,
    entry: Field<'_>,
    direction: Direction,
    home: Option<&weir_model::Name>,
) -> Result<(Stated, Vec<Rule>)> {
    let known = if direction == Direction::Ingress { INGRESS } else { EGRESS };
    let has_unknown = draft.doubts_unknown(entry.object(known)?, known);
    let is_deny_rule = draft.rule.action == Action::Deny;
    let mode = draft.object(entry.get("authentication"), known![mode])?.get("mode");
    let demands_authentication = mode.text()?.is_some_and(|mode| mode != "disabled");
    if demands_authentication {
        // Cilium demands it on every rule that overlaps, so none of those may let the flow in.
        draft.rule.action = Action::Deny;
        let message = "Weir does not authenticate peers, so the rule denies what it matches";
        let help = "remove `authentication` to allow the flows without it";
        draft.rule.caveat = Some(draft.caveats.note(mode, Concern::FailsClosed, message, help));
    }
    let stated = peers::read(draft, entry, direction, home)?;
    let proxied = ports::read(draft, entry)?;
    let has_more = has_unknown || is_given(entry.get("toPorts")) || is_given(entry.get("icmps"));
    let requires = is_given(entry.get(requires(direction)));
    if stated == Stated::Nothing && !has_more && !requires && !demands_authentication {
        draft.caveats.quirk(entry, Quirk::BlankRule { direction, action: draft.rule.action });
    }
    let rule = &mut draft.rule;
    if stated == Stated::Nothing && (!has_more || (requires && !is_deny_rule)) {
        rule.peers = Some(Vec::new());
    }
    let may_be_own_node =
        rule.peers.as_ref().is_none_or(|all| all.iter().any(|it| it.value == Peer::OwnNode))
            || rule.references.iter().any(|it| matches!(it.to, Referent::Endpoints { .. }));
    rule.binds_own_node =
        is_deny_rule && direction == Direction::Ingress && rule.caveat.is_none() && may_be_own_node;
    Ok((stated, proxied))
}
