//! Calico's kinds other than policies, and what all of its kinds share.

use std::sync::Arc;

use serde_json::Value;
use weir_model::{
    AddressSet, Concern, DefaultAction, Key, Name, Object, Order, PolicyKind, SetKind, Tier, TierId,
};

use crate::decode::caveats::{Caveats, address_set, is_given};
use crate::decode::context::{Decoded, Result};
use crate::decode::field::{Field, known};
use crate::decode::meta::{Meta, OBJECT};
use crate::problem::printable;

/// The metadata of the public object, which its stored form keeps as JSON in an annotation.
pub fn public_metadata(meta: &Meta<'_>) -> Result<Value> {
    let field = meta.annotations.get("projectcalico.org/metadata");
    let Some(text) = field.text()? else { return Ok(Value::Null) };
    let parsed = serde_json::from_str(text).map_err(|_| field.must_be("metadata as JSON"));
    Ok(field.skip_if_live(parsed.map(Some))?.unwrap_or_default())
}

pub fn order(field: Field<'_>) -> Result<Order> {
    let Some(text) = field.written("a number")? else { return Ok(Order::LAST) };
    let number = text.replace('_', "").parse::<f64>().ok().filter(|it| it.is_finite());
    number.map(Order::of).ok_or_else(|| field.must_be("a number"))
}

pub fn tier_named(name: Name) -> TierId {
    let name = match &*name {
        "adminnetworkpolicy" => return TierId::ADMIN,
        "baselineadminnetworkpolicy" => return TierId::BASELINE,
        // What Weir calls a built-in tier must not be a way into it.
        _ if Tier::built_in().iter().any(|tier| tier.id.0 == name) => format!("'{name}'").into(),
        _ => name,
    };
    let built_in = Tier::built_in().iter().find(|tier| tier.id.object_name() == name);
    built_in.map_or(TierId(name), |tier| tier.id.clone())
}

pub fn tier(object: Field<'_>) -> Result<Decoded> {
    let meta = Meta::of(object.object(OBJECT)?)?;
    let spec = object.get("spec").object(known![order defaultAction])?;
    let words = [("Deny", DefaultAction::Deny), ("Pass", DefaultAction::Pass)];
    // Were a live tier lost, its denials would come after every other tier's rules.
    let default = spec.skip_if_live(spec.get("defaultAction").word(&words))?;
    let order = order(spec.get("order"))?;
    let id = tier_named(meta.name.clone());
    if let Some(fixed) = Tier::built_in().iter().find(|tier| tier.id == id) {
        if ![fixed.order, Order::LAST].contains(&order)
            || default.is_some_and(|it| it != fixed.default)
        {
            let message = format!("the tier {} is built in, so this changes nothing", meta.name);
            spec.warn(message, "put the policies in a tier of your own");
        }
        return Ok(Decoded::Nothing);
    }
    let tier = Tier { order, id, default: default.unwrap_or(DefaultAction::Deny) };
    Ok(Decoded::Object(Object::Tier(Arc::new(object.located(tier)))))
}

pub fn network_set(kind: SetKind, object: Field<'_>) -> Result<Decoded> {
    let meta = Meta::of(object.object(OBJECT)?)?;
    let spec = object.get("spec").object(known![nets allowedEgressDomains])?;
    let domains = spec.get("allowedEgressDomains");
    if is_given(domains) {
        domains.warn_unsupported(
            "Weir does not enforce `allowedEgressDomains`, so they match nothing",
            "list `nets`",
        );
    }
    let public = public_metadata(&meta)?;
    let kept = public["labels"].as_object().into_iter().flatten();
    let kept = kept.filter_map(|(key, value)| {
        Some((printable(key).into(), printable(value.as_str()?).into()))
    });
    let set = AddressSet {
        kind,
        key: if kind == SetKind::Calico {
            meta.key()?
        } else {
            Key::cluster_scoped(meta.name.clone())
        },
        location: object.location(),
        labels: meta.labels.labels()?.iter().cloned().chain(kept).collect(),
        addresses: Arc::new(address_set(spec.get("nets"))?),
    };
    Ok(Decoded::Object(set.into()))
}

/// A HostEndpoint or a Profile, which is only reported.
pub fn unenforced(kind: PolicyKind, object: Field<'_>) -> Result<Decoded> {
    let meta = Meta::of(object.object(OBJECT)?)?;
    let caveats = Caveats::of("Calico");
    if kind == PolicyKind::HostEndpoint {
        let message = "Weir enforces no policy on nodes, and no selector matches a HostEndpoint";
        let help = "protect the node with its own firewall, and name it in rules by `nets`";
        caveats.note(object, Concern::OnNodes, message, help);
    } else if ["kns.", "ksa.", "projectcalico-default-allow"]
        .iter()
        .any(|it| meta.name.starts_with(it))
    {
        // Calico derives these from Namespaces and ServiceAccounts.
        return Ok(Decoded::Nothing);
    } else {
        let message = "Weir does not read a Profile's rules or labels";
        caveats.note(object, Concern::NotEnforced, message, "move its rules to a policy");
    }
    caveats.into_object((kind, Key::cluster_scoped(meta.name.clone())), object, &meta, Vec::new())
}
