//! Policy as conjunctions of subjects, identities of peers and ports.
// A new kind of peer, port or action must be a compile error wherever it is matched.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use weir_model::{Action as Effect, Direction, Family, PerDirection, Portless, Protocol};
use weir_plan::IfIndex;
use weir_plan::policy::{
    CLOSED, IdentityId, IdentityRule, NodeAccess, OPEN, RuleView, Span, VethPolicy,
};

use super::frame::protocol_is;
use super::node::ip_of;
use super::sheet::{Sheet, Wiring};
use super::stage::{MAX_TIERS, Stage, table_of};
use crate::flow::Action::{self, Call, Conjunction, Goto};
use crate::flow::Table::*;
use crate::flow::field::*;
use crate::flow::{Flow, Match, Style, all};
use crate::numbers::{Numbers, hash};

/// Rules take priorities from here down to [`ISOLATION`], two at a time.
const FIRST_RULE: u16 = 65_000;
const ISOLATION: u16 = 10;
/// A member's flow has an action for each rule of its priority, and must fit in 64 KiB.
const RULES_AT_ONE_PRIORITY: usize = 2000;

/// The protocols and types of the ICMP messages with which the tracker lets a flow begin.
const REQUESTS: [(u8, u8); 4] =
    [(Portless::ICMP, 8), (Portless::ICMP, 13), (Portless::ICMP, 15), (Portless::ICMPV6, 128)];

/// Whether it picks out ICMP types, and not only one of [`REQUESTS`].
fn names_other_messages(span: &Span) -> bool {
    let [first, last] = [span.first, span.last].map(Portless::from_bits);
    let is_cut = span.first & 0xffff != 0 && first.family().is_some()
        || span.last & 0xffff != 0xffff && last.family().is_some();
    is_cut
        && !REQUESTS
            .iter()
            .any(|&it| [first, last].map(|end| (end.protocol, end.icmp_type)) == [it; 2])
}

pub(super) fn lacks(view: &RuleView) -> impl Iterator<Item = String> {
    let has_sctp = |rule: &&IdentityRule| {
        rule.ports.iter().flatten().any(|it| it.meets(Protocol::Sctp.number()))
    };
    let policies = view.rules.keys().filter(has_sctp).map(|rule| {
        format!(
            "the ovs datapath lacks SCTP, so the SCTP ports of {} count for nothing: a pod that \
             any policy restricts has no SCTP in that direction",
            rule.origin.policy.to_string().escape_debug()
        )
    });
    let audit = "the ovs datapath lacks audit, so policies under weir.dev/audit are neither \
                 enforced nor reported on";
    let allows_other_messages = |rule: &&IdentityRule| {
        rule.action != Effect::Deny && rule.ports.iter().flatten().any(names_other_messages)
    };
    let messages = view.rules.keys().filter(allows_other_messages).map(|rule| {
        format!(
            "the ovs datapath lacks ICMP messages that are not requests, replies or errors about a \
             flow, so it drops those that {} allows",
            rule.origin.policy.to_string().escape_debug()
        )
    });
    let tiers = Direction::ALL.into_iter().flat_map(|it| Stage::of(it, view).left_out).map(|tier| {
        format!(
            "the ovs datapath lacks room for more than {MAX_TIERS} added tiers, so the pods that \
             the policies of the tier {} select are closed",
            tier.id.0.escape_debug()
        )
    });
    policies.chain(messages).chain(tiers).chain(view.has_audited.then(|| audit.into()))
}

fn identity_is(identity: &IdentityId) -> Bits {
    PEER_IDENTITY.is(u128::from_le_bytes(identity.0))
}

/// A range as the fewest values under masks.
fn masks(span: &Span) -> impl Iterator<Item = Vec<Match>> {
    span.prefixes().map(|(bits, length)| {
        let (bits, mask) = (u128::from(bits), u128::MAX << (Span::BITS - length));
        all![PROTOCOL.masked(bits >> 16, mask >> 16), ENDPOINT_PORT.masked(bits, mask)]
    })
}

/// Rules that follow each other and do the same need no order, and so share their members' flows.
/// A priority is `None` once they have run out.
fn priorities<'a>(
    rules: impl Iterator<Item = &'a IdentityRule>,
) -> impl Iterator<Item = Option<u16>> {
    let (mut priority, mut sharing, mut last) = (Some(FIRST_RULE), 0, None::<&IdentityRule>);
    rules.map(move |rule| {
        let table = |rule: &'a IdentityRule| (rule.direction, table_of(&rule.origin.tier));
        match last.replace(rule) {
            Some(last) if table(last) != table(rule) => (priority, sharing) = (Some(FIRST_RULE), 0),
            Some(last) if last.action != rule.action || sharing == RULES_AT_ONE_PRIORITY => {
                (priority, sharing) = (priority.map(|it| it - 2).filter(|&it| it > ISOLATION), 0);
            }
            _ => {}
        }
        sharing += 1;
        priority
    })
}

impl Sheet {
    pub(super) fn cidr(&mut self, range: IpNet, identity: &IdentityId) {
        self.serve(format_args!("the block {range}"));
        self.classify(10 + u16::from(range.prefix_len()), range, identity);
    }

    pub(super) fn peer(&mut self, address: IpAddr, identity: &IdentityId) {
        self.serve(format_args!("the pod at {address}"));
        self.classify(200, address.into(), identity);
    }

    fn classify(&mut self, priority: u16, range: IpNet, identity: &IdentityId) {
        let ip = ip_of(range.addr());
        self.add(EgressPeer, priority, all![ip, endpoint(range)], all![identity_is(identity)]);
        self.add(
            IngressPeer,
            priority,
            all![ip, Match::Source(range)],
            all![identity_is(identity)],
        );
    }

    pub(super) fn policy(
        &mut self,
        view: &RuleView,
        wiring: &Wiring,
        veths: &BTreeMap<IfIndex, VethPolicy>,
    ) {
        self.serve("the pipeline");
        self.add(IngressClassifier, 220, all![FROM_NODE.on()], all![Goto(SNATMark)]);
        let stages = PerDirection::from_fn(|direction| Stage::of(direction, view));
        for stage in stages.values() {
            self.otherwise(stage.classifier, stage.next);
            for (index, &table) in stage.tables.iter().enumerate() {
                self.otherwise(table, stage.after(index));
            }
            for place in stage.shared_places() {
                let (turn, pass) = (stage.turn(place), stage.actions(Effect::Pass, place));
                self.add(stage.tables[place.table], 1, Vec::from_iter(turn), pass);
            }
            for family in Family::ALL {
                self.add(
                    stage.peer,
                    0,
                    all![Match::Ip(family)],
                    all![identity_is(&IdentityId::of_family(family))],
                );
            }
        }
        let left_out = self.rules(view, wiring, &stages);
        self.against_node(view, wiring, &stages.ingress);

        for (index, port, veth) in
            wiring.ports.iter().filter_map(|(i, port)| Some((i, port, veths.get(i)?)))
        {
            self.serve(format_args!("port {}", port.name));
            for (direction, side) in Direction::ALL.into_iter().zip([veth.egress, veth.ingress]) {
                let stage = &stages[direction];
                let (subject, refuse) = ((stage.subject)(port.number), || stage.refusal.actions());
                let isolating = view.isolated.get(&(direction, *index)).into_iter().flatten();
                let isolating = isolating.map(|tier| stage.place(tier));
                let lacks_tier = isolating.clone().any(|tier| tier.is_none());
                if side.endpoint_policy == CLOSED
                    || lacks_tier
                    || left_out.contains(&(direction, *index))
                {
                    self.add(stage.classifier, 200, all![subject], refuse());
                } else if side.endpoint_policy != OPEN {
                    let evaluate = all![Call(stage.peer), Goto(stage.tables[0])];
                    self.add(stage.classifier, 200, all![subject], evaluate);
                }
                // The tracker may not tell SCTP's ports apart, so to open one would open all.
                if side.restricts {
                    self.add(
                        stage.classifier,
                        210,
                        all![subject, protocol_is(Protocol::Sctp)],
                        refuse(),
                    );
                }
                if side.node_access == NodeAccess::Restricted {
                    let mut refused = all![FROM_NODE.on(), subject];
                    let sctp = Match::from(protocol_is(Protocol::Sctp));
                    refused.extend((side.endpoint_policy != CLOSED).then_some(sctp));
                    self.add(stage.classifier, 240, refused, refuse());
                }
                for place in isolating.flatten() {
                    let matches = [subject].into_iter().chain(stage.turn(place)).collect();
                    self.add(stage.tables[place.table], ISOLATION, matches, refuse());
                }
            }
        }
    }

    /// These rules all deny, so they need no order.
    fn against_node(&mut self, view: &RuleView, wiring: &Wiring, stage: &Stage) {
        for ((origin, spans), veths) in &view.against_node {
            self.serve(origin.describe(Direction::Ingress));
            let traffic =
                spans.as_ref().map_or(vec![Vec::new()], |all| all.iter().flat_map(masks).collect());
            for port in veths.iter().filter_map(|veth| wiring.ports.get(veth)) {
                for traffic in &traffic {
                    let ends = all![FROM_NODE.on(), (stage.subject)(port.number)];
                    let matches = [&ends[..], traffic].concat();
                    self.add(stage.classifier, 230, matches, stage.refusal.actions());
                }
            }
        }
    }

    /// Gives the subjects of the rules for which there was no table, or no priority left.
    fn rules(
        &mut self,
        view: &RuleView,
        wiring: &Wiring,
        stages: &PerDirection<Stage>,
    ) -> BTreeSet<(Direction, IfIndex)> {
        // An id does not turn on the rule's identities or subjects, which change with every pod.
        let mut numbers = Numbers::default();
        let name = |rule: &IdentityRule| format!("{} {:?}", describe(rule), rule.ports);
        let hashes = Vec::from_iter(view.rules.keys().map(|rule| hash(&name(rule))));
        hashes.iter().enumerate().for_each(|(at, &hash)| drop(numbers.set(hash, &at, true)));

        // Flows with one match and priority replace each other, so such flows become one.
        let mut shared = BTreeMap::<String, (Flow, Vec<String>)>::new();
        let mut left_out = BTreeSet::new();
        let rules = view.rules.iter().zip(priorities(view.rules.keys()));
        for (at, ((rule, veths), priority)) in rules.enumerate() {
            let stage = &stages[rule.direction];
            let (Some(place), Some(priority), Some(id)) =
                (stage.place(&rule.origin.tier), priority, numbers.get(hashes[at], &at))
            else {
                left_out.extend(veths.iter().map(|&veth| (rule.direction, veth)));
                continue;
            };
            let (table, object) = (stage.tables[place.table], describe(rule));
            let mut add = |priority, matches, actions: Vec<Action>| {
                let flow = Flow { table, priority, matches, actions: Vec::new() };
                let (flow, objects) =
                    shared.entry(flow.key(Style::Numbers)).or_insert((flow, Vec::new()));
                if !flow.actions.ends_with(&actions) {
                    flow.actions.extend(actions);
                }
                objects.extend((objects.last() != Some(&object)).then(|| object.clone()));
            };

            let ports = veths.iter().filter_map(|veth| wiring.ports.get(veth));
            let subject = |number| [(stage.subject)(number)].into_iter().chain(stage.turn(place));
            let mut dimensions: Vec<Vec<Vec<Match>>> =
                vec![ports.map(|it| subject(it.number).collect()).collect()];
            dimensions.extend(
                rule.identities
                    .iter()
                    .map(|all| all.iter().map(|id| all![identity_is(id)]).collect()),
            );
            dimensions.extend(rule.ports.iter().map(|all| all.iter().flat_map(masks).collect()));
            let count = dimensions.len();
            for (which, members) in dimensions.into_iter().enumerate() {
                for member in members {
                    match count {
                        // No flow can both act and be a member, so this one stands a step above.
                        1 => add(priority + 1, member, stage.actions(rule.action, place)),
                        _ => add(priority, member, all![Conjunction(id, which + 1, count)]),
                    }
                }
            }
            if count > 1 {
                add(priority, all![Match::Conjunction(id)], stage.actions(rule.action, place));
            }
        }
        self.flows
            .extend(shared.into_values().map(|(flow, objects)| (flow, objects.join(", ").into())));
        left_out
    }
}

fn describe(rule: &IdentityRule) -> String {
    rule.origin.describe(rule.direction)
}

#[cfg(test)]
mod tests {
    use weir_model::*;

    use super::MAX_TIERS;

    #[test]
    fn a_pod_with_a_policy_in_one_tier_too_many_is_closed_and_the_tier_is_named() {
        let node = Node { name: "here".into(), ..Node::default() };
        let (key, ips) = (Key::new("a", "web"), vec![[10, 244, 1, 2].into()]);
        let pod = Pod { key, node: Some(node.name.clone()), ips, ..Pod::default() };
        let listing = |tiers: usize, rules: &[Rule]| {
            let objects = (0..tiers as u32).flat_map(|at| {
                let id = TierId(format!("tier-{at}").into());
                let policy = Policy {
                    key: Key::new("a", id.0.clone()),
                    tier: id.clone(),
                    ..Policy::default()
                };
                let tier = Tier { id, order: at.into(), default: DefaultAction::Deny };
                [tier.into(), policy.isolating(Direction::Egress, rules.to_vec()).into()]
            });
            let cluster = Cluster::from_iter(objects.chain([Object::from(pod.clone())]));
            let listing = crate::list(&cluster, Settings::default(), &node);
            let mut flows = listing.flows.iter().filter(|it| it.table == "EgressClassifier");
            (flows.any(|it| it.flow.contains("EgressAdmin")), listing.refused)
        };
        for rules in [&[][..], &[Rule::default()]] {
            assert_eq!(listing(MAX_TIERS, rules), (true, Vec::new()));
            let (is_evaluated, refused) = listing(MAX_TIERS + 1, rules);
            assert!(!is_evaluated && refused[0].contains("the tier tier-24"), "{refused:?}");
        }
    }
}
