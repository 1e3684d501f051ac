//! Policy rule by rule, for a datapath that can match a rule's three lists at once.
//!
//! Only what is enforced is here. Peers are the same identities as in `tables`.

use std::collections::{BTreeMap, BTreeSet};

use weir_model::{Action, Direction, Tier};

use super::endpoint_policy::{EndpointPolicy, Origin};
use super::flat_rule::{FlatRule, spans};
use super::identities::Identities;
use super::tables::{IdentityId, Span};
use crate::IfIndex;

/// An enforced rule with its peers as identities. A port's name may be another number on each pod,
/// so one written rule can give several.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IdentityRule {
    pub direction: Direction,
    pub origin: Origin,
    pub action: Action,
    /// `None` is anyone. Neither list is ever empty.
    pub identities: Option<BTreeSet<IdentityId>>,
    /// `None` is every protocol, those without ports too.
    pub ports: Option<BTreeSet<Span>>,
}

/// The enforced policy of a node as a list of rules, for a datapath that matches rule by rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuleView {
    /// In the order in which they are tried, each with the veths of its endpoint policies.
    pub rules: BTreeMap<IdentityRule, BTreeSet<IfIndex>>,
    /// The tiers that deny by default, for each direction of each veth.
    pub isolated: BTreeMap<(Direction, IfIndex), Vec<Tier>>,
    /// The rules that deny the node's own connections, by their ports, each with its veths.
    pub against_node: BTreeMap<(Origin, Option<BTreeSet<Span>>), BTreeSet<IfIndex>>,
    /// Some pod has a policy that is only audited.
    pub has_audited: bool,
}

impl RuleView {
    pub(super) fn of<'a>(
        endpoint_policies: impl Iterator<Item = (IfIndex, Direction, &'a EndpointPolicy)>,
        identities: &Identities,
    ) -> Self {
        let mut view = Self::default();
        // A rule differs from pod to pod only in its ports and in the families that it applies to,
        // and its identities are the costly part.
        let mut written = BTreeMap::<_, (&FlatRule, BTreeSet<IfIndex>)>::new();
        for (veth, direction, endpoint_policy) in endpoint_policies {
            for tier in &endpoint_policy.tiers {
                let [enforced, audited] = tier.denies_by_default;
                view.has_audited |= enforced != audited;
                if enforced {
                    view.isolated.entry((direction, veth)).or_default().push(tier.tier.clone());
                }
            }
            for (rule, origin) in endpoint_policy.rules.iter().zip(&endpoint_policy.origins) {
                view.has_audited |= rule.audited;
                if !rule.audited && rule.binds_node {
                    let veths = view.against_node.entry((origin.clone(), numbered(rule)));
                    veths.or_default().insert(veth);
                }
                if !rule.audited {
                    let entry = written.entry((
                        direction,
                        origin,
                        numbered(rule),
                        rule.families,
                        rule.action,
                    ));
                    entry.or_insert((rule, BTreeSet::new())).1.insert(veth);
                }
            }
        }
        for ((direction, origin, ports, ..), (rule, veths)) in written {
            for (identities, ports) in variants(rule, ports, identities) {
                let (origin, action) = (origin.clone(), rule.action);
                let rule = IdentityRule { direction, origin, action, identities, ports };
                view.rules.entry(rule).or_default().extend(&veths);
            }
        }
        view
    }
}

type Ports = Option<BTreeSet<Span>>;

fn numbered(rule: &FlatRule) -> Ports {
    let ports = rule.ports.as_ref()?.iter().filter(|port| !port.has_names());
    Some(ports.flat_map(|port| spans(port, &[])).collect())
}

/// One for the ports that have numbers, and one for each thing that the names come to.
fn variants(
    rule: &FlatRule,
    numbered: Ports,
    identities: &Identities,
) -> impl Iterator<Item = (Option<BTreeSet<IdentityId>>, Ports)> + use<> {
    let members = || {
        let all = identities.ids().filter_map(|id| Some((*id, identities.get(id)?)));
        all.filter(|(_, identity)| identity.is_among(&rule.peers))
    };
    let names = Vec::from_iter(rule.ports.iter().flatten().filter(|it| it.has_names()));
    let mut named = BTreeMap::<BTreeSet<Span>, BTreeSet<IdentityId>>::new();
    for (id, identity) in members().take_while(|_| !names.is_empty()) {
        let ports = names.iter().flat_map(|name| spans(name, identity.ports()));
        named.entry(ports.collect()).or_default().insert(id);
    }
    let peers = (!rule.peers.anyone).then(|| members().map(|(id, _)| id).collect());
    let named = named.into_iter().map(|(ports, peers)| (Some(peers), Some(ports)));
    named.chain([(peers, numbered)]).filter(|(peers, ports)| {
        !peers.as_ref().is_some_and(BTreeSet::is_empty)
            && !ports.as_ref().is_some_and(BTreeSet::is_empty)
    })
}
