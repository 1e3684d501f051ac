//! Turns parts of the policy plan into the entries of the maps. Nothing here touches the kernel.

use std::collections::BTreeMap;
use std::hash::Hash;

use foldhash::HashMap;
use ipnet::IpNet;
use weir_model::{Family, Portless};
use weir_plan::IfIndex;
use weir_plan::policy::{
    self as plan, Difference, IdentityId, NodeAccess, OPEN, PodPeer, Rules, Side, VethPolicy,
};

use crate::abi::*;

/// A key, with its value before and after. The default value stands for no entry.
pub type Step<K, V> = (K, V, V);

/// The changes to one map.
pub type Steps<K, V> = Vec<Step<K, V>>;

pub fn steps<K: Copy + Eq + Hash, V: Copy + Default + PartialEq>(
    before: impl IntoIterator<Item = (K, V)>,
    after: impl IntoIterator<Item = (K, V)>,
) -> Steps<K, V> {
    let mut before: HashMap<K, V> = before.into_iter().collect();
    let kept =
        after.into_iter().map(|(key, after)| (key, before.remove(&key).unwrap_or_default(), after));
    let mut steps: Steps<K, V> = kept.filter(|(_, before, after)| before != after).collect();
    steps.extend(before.into_iter().map(|(key, before)| (key, before, V::default())));
    steps
}

pub fn emptied<K: Copy, V: Default + PartialEq>(steps: &Steps<K, V>) -> impl Iterator<Item = K> {
    steps.iter().filter(|(_, _, after)| *after == V::default()).map(|(key, ..)| *key)
}

/// An entry hides the wider ones around it, so while it does not count it must repeat what they say.
/// Also gives the entries to delete after the switch.
pub fn cidr_steps(
    before: &BTreeMap<IpNet, IdentityId>,
    after: &BTreeMap<IpNet, IdentityId>,
) -> (Steps<RangeKey, Id>, Vec<RangeKey>) {
    let (mut steps, mut gone) = (Vec::new(), Vec::new());
    for Difference { prefix, identities, is_gone } in plan::differences(before, after) {
        let key = RangeKey::new(IdentityId::of_family(Family::of(prefix.addr())).0, prefix);
        let [before, after] = identities.map(|it| it.unwrap_or(IdentityId::NONE).0);
        steps.push((key, before, after));
        gone.extend(is_gone.then_some(key));
    }
    (steps, gone)
}

pub fn peer_row(peer: Option<PodPeer>) -> Peer {
    peer.map(|peer| Peer { identity: peer.identity.0, pod_uid_hash: peer.pod_uid_hash.into() })
        .unwrap_or_default()
}

pub fn veth_rows(
    veths: &BTreeMap<IfIndex, VethPolicy>,
    adjust: impl Fn(Side) -> Side,
) -> Vec<(u32, EndpointPolicies)> {
    let row = |veth: &VethPolicy| {
        let [egress, ingress] = [veth.egress, veth.ingress].map(&adjust);
        let flags = flag(veth.check_source, CHECK_SOURCE)
            | flag(egress.restricts, RESTRICTS_EGRESS)
            | flag(ingress.restricts, RESTRICTS_INGRESS)
            | flag(ingress.node_access != NodeAccess::Free, BINDS_NODE)
            | flag([egress.endpoint_policy, ingress.endpoint_policy] != [OPEN; 2], HAS_RULES);
        EndpointPolicies {
            egress: egress.endpoint_policy,
            ingress: ingress.endpoint_policy,
            flags: flags.into(),
        }
    };
    veths
        .iter()
        .map(|(&index, veth)| (index.0, row(veth)))
        .filter(|(_, row)| *row != EndpointPolicies::default())
        .collect()
}

pub fn rule_rows(
    &(policy, IdentityId(identity)): &(Id, IdentityId),
    rules: &Rules,
) -> Vec<(RuleKey, RuleValue)> {
    const IDS: u32 = 2 * 8 * size_of::<Id>() as u32;
    let any = RuleKey { prefix_length: IDS, policy, identity, ..RuleKey::default() };
    let rules = match rules {
        &Rules::Table { id, rule_base } => {
            return vec![(any, RuleValue { port_table: id, decision: rule_base << RULE_SHIFT })];
        }
        Rules::Ports(rules) => rules,
    };
    let mut rows = Vec::new();
    for rule in rules {
        let allowed = flag(rule.allowed.enforced, ALLOWED_ENFORCED)
            | flag(rule.allowed.audited, ALLOWED_AUDITED);
        let value = RuleValue {
            decision: allowed | rule.rule_offset << RULE_SHIFT,
            ..RuleValue::default()
        };
        let Some(span) = rule.ports else {
            rows.push((any, value));
            continue;
        };
        let key = |(bits, length): (u32, u32)| {
            let [_, protocol, port @ ..] = bits.to_be_bytes();
            if length <= u8::BITS {
                return RuleKey { prefix_length: IDS + length, protocol, ..any };
            }
            let has_type = Portless::of_protocol(protocol).family().is_some().into();
            RuleKey { prefix_length: IDS + u8::BITS + length, protocol, has_type, port, ..any }
        };
        rows.extend(span.prefixes().map(|prefix| (key(prefix), value)));
    }
    rows
}
