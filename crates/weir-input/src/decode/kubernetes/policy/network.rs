//! NetworkPolicy.

use weir_model::{Direction, L4, Name, Namespaces, Peer, PerDirection, PodSelector, Policy, Rule};

use super::fields::{named, range, selector, unless_empty, whole};
use crate::decode::context::{Decoded, Result};
use crate::decode::field::{Field, Known, known};
use crate::decode::meta::{Meta, OBJECT};

pub fn network(object: Field<'_>) -> Result<Decoded> {
    Ok(Decoded::Object(
        network_policy(object, known![podSelector policyTypes ingress egress])?.into(),
    ))
}

/// `fields` are those that its `spec` may have.
pub fn network_policy(object: Field<'_>, fields: Known) -> Result<Policy> {
    let meta = Meta::of(object.object(OBJECT)?)?;
    let key = meta.key()?;
    let spec = object.get("spec").object(fields)?;
    let pods = spec.salvage(selector(spec.get("podSelector")))?;
    let types = spec.get("policyTypes");
    let words = [("Ingress", Direction::Ingress), ("Egress", Direction::Egress)];
    let listed = spec.salvage(types.each(|word| word.word(&words)))?;
    let listed = listed.unwrap_or_else(|| Direction::ALL.into());

    let mut ignored_rules = None;
    let mut rules = |direction: Direction| -> Result<_> {
        let list = spec.get(direction.name());
        let rules = unless_empty(list, |entry| {
            let rule = entry.salvage(rule(entry, direction, &key.namespace))?;
            Ok(Some(rule.unwrap_or_else(|| Rule::default().fail_closed())))
        });
        let rules = list.salvage(rules)?.unwrap_or(Some(Vec::new()));
        let applies = match listed.is_empty() {
            true => direction == Direction::Ingress || rules.is_some(),
            false => listed.contains(&direction),
        };
        if !applies && rules.is_some() {
            ignored_rules = Some(list.located(direction));
        }
        // With no readable subject it isolates its whole namespace, and so must allow nothing.
        Ok(applies.then(|| rules.filter(|_| pods.is_some()).unwrap_or_default()))
    };
    let (ingress, egress) = (rules(Direction::Ingress)?, rules(Direction::Egress)?);
    let policy = Policy {
        location: object.location(),
        isolates: PerDirection { ingress: ingress.is_some(), egress: egress.is_some() },
        rules: PerDirection {
            ingress: ingress.unwrap_or_default().into(),
            egress: egress.unwrap_or_default().into(),
        },
        subject: PodSelector {
            namespaces: Namespaces::Named(key.namespace.clone()),
            pods: pods.unwrap_or_default(),
        },
        audit: meta.is_audited()?,
        policy_types: (!listed.is_empty()).then(|| types.location()),
        ignored_rules,
        silenced: meta.silenced()?,
        key,
        ..Policy::default()
    };
    Ok(policy)
}

fn rule(entry: Field<'_>, direction: Direction, home: &Name) -> Result<Rule> {
    let peers = match direction {
        Direction::Ingress => entry.object(known![from ports])?.get("from"),
        Direction::Egress => entry.object(known![to ports])?.get("to"),
    };
    Ok(Rule {
        location: entry.entry_location(),
        peers: unless_empty(peers, |entry| Ok(peer(entry, home)?.map(|it| entry.located(it))))?,
        ports: unless_empty(entry.get("ports"), |entry| Ok(Some(entry.located(port(entry)?))))?,
        ..Rule::default()
    })
}

/// `None` if it matches nobody.
fn peer(entry: Field<'_>, home: &Name) -> Result<Option<Peer>> {
    let entry = entry.object(known![podSelector namespaceSelector ipBlock])?;
    let (pods, namespaces) = (entry.get("podSelector"), entry.get("namespaceSelector"));
    match (entry.get("ipBlock").is_present(), pods.is_present() || namespaces.is_present()) {
        (true, false) => block(entry.get("ipBlock")),
        (true, true) => Err(entry
            .diagnostic("a peer cannot have both `ipBlock` and a selector")
            .help("to allow either, begin each with its own `-`")),
        (false, false) => {
            entry.warn(
                "this peer has no selector and no `ipBlock`, so it matches nobody",
                "`podSelector: {}` is this namespace's pods, and `namespaceSelector: {}` all pods",
            );
            Ok(None)
        }
        (false, true) => {
            let namespaces = match namespaces.is_present() {
                true => Namespaces::Matching(selector(namespaces)?),
                false => Namespaces::Named(home.clone()),
            };
            Ok(Some(Peer::Pods(PodSelector { namespaces, pods: selector(pods)? })))
        }
    }
}

fn block(field: Field<'_>) -> Result<Option<Peer>> {
    let cidr = field.object(known![cidr except])?.get("cidr");
    let cidr = cidr.cidr()?.ok_or_else(|| cidr.must_be("a CIDR"))?;
    let mut is_empty = false;
    let except = field.get("except").each(|entry| {
        let hole = entry.cidr()?.ok_or_else(|| entry.must_be("a CIDR"))?;
        let effect = match (hole.contains(&cidr), cidr.contains(&hole)) {
            (false, true) => return Ok(Some(hole)),
            (false, false) => "so it excepts nothing",
            (true, _) => "and leaves nothing of it",
        };
        is_empty |= hole.contains(&cidr);
        let message = format!("{hole} is not strictly inside {cidr}, {effect}");
        entry.warn(message, "the API server refuses this; narrow it or remove it");
        Ok(None)
    })?;
    Ok((!is_empty).then_some(Peer::Cidr { cidr, except }))
}

fn port(entry: Field<'_>) -> Result<L4> {
    let entry = entry.object(known![port protocol endPort])?;
    let (protocol, port, end) =
        (entry.get("protocol").protocol()?, entry.get("port"), entry.get("endPort"));
    let is_number = port.is_present() && !port.is_text();
    if is_number {
        range(protocol, port, if end.is_present() { end } else { port })
    } else if end.is_present() {
        Err(end
            .diagnostic("`endPort` needs a number in `port`")
            .help("give the range's first port"))
    } else if port.is_present() {
        named(port, Some(protocol))
    } else {
        Ok(whole(protocol))
    }
}
