//! The policy stage: whom each direction takes for the peer, and what it makes of each backend.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use super::facts::{Fact, Finding, PolicyVerdict, Seen};
use super::flow::Origin;
use super::nearest::nearest;
use super::outcome::Backend;
use super::tracer::Tracer;
use crate::policy::{Audited, DecidedBy, Decision, Matcher, Question, RuleOf};
use crate::{Action, Direction, Family, Peer, Pod, Policy, Reason, Verdict, address_bits};

impl<'a> Tracer<'a> {
    /// Whether the target is the calling pod's own address, so that no packet leaves it.
    pub(super) fn stays_in_pod(&self) -> bool {
        let target = self.flow.target.ip();
        self.client_pod().is_some_and(|pod| target.is_loopback() || pod.ips.contains(&target))
    }

    pub(super) fn has_policies(&self) -> bool {
        self.cluster.policies().next().is_some()
    }

    fn client_pod(&self) -> Option<&'a Pod> {
        match &self.flow.origin {
            Origin::Pod(key) => self.cluster.pod(key),
            Origin::Node | Origin::Outside => None,
        }
    }

    pub(super) fn enforce_egress(&mut self, backends: &mut [Backend]) {
        let Some(subject) = self.client_pod().filter(|_| self.has_policies()) else { return };
        let mut verdicts = Vec::new();
        for backend in backends {
            let peer = backend.address.ip();
            let question = Question {
                subject,
                direction: Direction::Egress,
                peer,
                peer_pod: self.cluster.pod_at(peer),
                traffic: self.flow.traffic_to(backend.address),
            };
            let verdict = self.rule(question, Seen::AsItIs);
            if !verdict.allows() {
                (backend.verdict, backend.reason) = (Verdict::Drop, Some(Reason::EgressPolicy));
            }
            verdicts.push(verdict);
        }
        self.facts.push(Fact::PolicyVerdicts(verdicts));
    }

    /// `translator` is the node that chose these backends. Those that egress has stopped are
    /// evaluated too, since whoever mends one side needs to know of the other.
    pub(super) fn enforce_ingress(&mut self, translator: &'a str, backends: &mut [Backend]) {
        if !self.has_policies() {
            return;
        }
        let client = self.cluster.pod_at(self.flow.source);
        let (mut verdicts, mut placement_decides) = (Vec::new(), false);
        for backend in backends {
            // A slice's `targetRef` has no say: policy goes by who holds the address now.
            let Some(subject) = self.cluster.pod_at(backend.address.ip()) else { continue };
            let view = |is_local| self.ingress_view(subject, client, translator, backend, is_local);
            let is_local = subject.node.as_deref() == Some(translator);
            let (question, seen) = view(is_local);
            let verdict = self.rule(question, seen);
            if self.cluster.made_up.placements.contains(&subject.key) {
                let (question, seen) = view(!is_local);
                let allows = self.matcher(question, seen).decide(Audited::LeftOut).allows();
                placement_decides |= allows != verdict.allows();
            }
            if !verdict.allows() && backend.verdict == Verdict::Allow {
                (backend.verdict, backend.reason) = (Verdict::Drop, Some(Reason::IngressPolicy));
            }
            verdicts.push(verdict);
        }
        self.facts.push(Fact::PolicyVerdicts(verdicts));
        if placement_decides {
            self.note_placement();
        }
    }

    /// Ingress sees the source as it reached the subject's node, so only another node's SNAT shows.
    fn ingress_view(
        &self,
        subject: &'a Pod,
        client: Option<&'a Pod>,
        translator: &'a str,
        backend: &Backend,
        is_local: bool,
    ) -> (Question<'a>, Seen<'a>) {
        let flow = self.flow;
        let mask = (self.cluster.node(translator))
            .and_then(|node| node.primary_ip(Family::of(flow.source)))
            .filter(|_| backend.snat && !is_local)
            .or_else(|| self.hairpin_mask());
        let (peer, peer_pod, seen) = match mask {
            Some(address) if address != flow.source => (address, None, Seen::Masked(translator)),
            _ if is_local && flow.origin == Origin::Node && flow.node == translator => {
                (flow.source, None, Seen::OwnNode)
            }
            _ => (flow.source, client, Seen::AsItIs),
        };
        let traffic = flow.traffic_to(backend.address);
        (Question { subject, direction: Direction::Ingress, peer, peer_pod, traffic }, seen)
    }

    fn matcher(&self, question: Question<'a>, seen: Seen<'a>) -> Matcher<'a> {
        Matcher { is_own_node: seen == Seen::OwnNode, ..Matcher::new(self.cluster, question) }
    }

    fn rule(&self, question: Question<'a>, seen: Seen<'a>) -> PolicyVerdict<'a> {
        let mut verdict = PolicyVerdict {
            question,
            seen,
            enforced: None,
            audit: None,
            guessed: None,
            left_out: Vec::new(),
        };
        let matcher = self.matcher(question, seen);
        if seen == Seen::OwnNode && matcher.decide(Audited::Included).allows() {
            return verdict;
        }
        let find = |audited| {
            let decision = matcher.decide(audited);
            Finding { nearest: nearest(&matcher, &decision, self.flow.target), decision }
        };
        let (enforced, audit) = (find(Audited::LeftOut), find(Audited::Included));
        let allows = enforced.decision.allows();
        verdict.audit = (audit.decision.allows() != allows).then_some(audit);
        verdict.left_out = self.left_out(&matcher, &enforced.decision);
        verdict.enforced = Some(enforced);
        if self.cluster.is_made_up(question.peer) {
            verdict.guessed = self.block_that_decides(matcher, allows);
        }
        verdict
    }

    /// The rules that Weir leaves out and that match, but for those that would change nothing.
    fn left_out(&self, matcher: &Matcher<'a>, decision: &Decision<'a>) -> Vec<RuleOf<'a>> {
        let Question { subject, direction, .. } = matcher.question;
        // A rule that allows is no news if the flow is allowed, or denied by a rule before it.
        let is_moot = |policy: &Policy| match &decision.decided_by {
            DecidedBy::Rule(by) if !decision.allows() && by.rule.caveat.is_none() => {
                let place = |it| (self.cluster.tier_of(it), Policy::rank(it));
                place(by.policy) < place(policy)
            }
            DecidedBy::Rule(_) | DecidedBy::Open | DecidedBy::Isolated(_) => decision.allows(),
        };
        let policies = self.cluster.policies_of(subject).into_iter();
        let rules = policies.filter(|it| !self.cluster.is_audited(it)).flat_map(|policy| {
            let rules = policy.left_out[direction].iter().enumerate();
            rules.map(move |(index, rule)| RuleOf { policy, direction, index, rule })
        });
        let rules = rules.filter(|it| it.rule.action != Action::Allow || !is_moot(it.policy));
        rules.filter(|it| matcher.matches(it.rule)).collect()
    }

    /// A rule whose block would change the verdict, had the peer another address than the made-up
    /// one.
    fn block_that_decides(&self, mut matcher: Matcher<'a>, allows: bool) -> Option<RuleOf<'a>> {
        let Question { peer, direction, .. } = matcher.question;
        // An address from a node's own pod range is a guess within that range only.
        let mut ranges = self.cluster.nodes().flat_map(|node| &node.pod_cidrs);
        let known = ranges.find(|range| range.contains(&peer)).copied();
        let known = known.or_else(|| IpNet::new(peer, 0).ok())?.trunc();

        let policies = matcher.tiers.iter().flat_map(|(_, policies)| policies);
        let rules = policies.flat_map(|policy| RuleOf::all(policy, direction));
        let rules: Vec<_> = rules
            .filter(|it| !self.cluster.is_audited(it.policy) && matcher.matches_ports(it.rule))
            .collect();
        // The verdict can change only at the edge of a block.
        let mut edges = BTreeSet::from([known.network()]);
        let peers = rules.iter().flat_map(|it| it.rule.peers.iter().flatten());
        for peer in Peer::distinct_leaves(peers.map(|peer| &peer.value)) {
            let mut ranges = peer.as_cidr().map_or_else(Vec::new, |it| [it.1, &[it.0]].concat());
            if let Peer::Addresses(addresses) = peer {
                ranges = addresses.cidrs();
            }
            edges.extend(ranges.iter().flat_map(|it| [it.network(), after(it.broadcast())]));
        }
        let other = edges.into_iter().filter(|edge| known.contains(edge)).find(|&edge| {
            matcher.address = edge;
            matcher.decide(Audited::LeftOut).allows() != allows
        })?;
        rules.into_iter().find(|it| {
            let mut peers = it.rule.peers.iter().flatten().flat_map(|it| it.value.leaves());
            peers.any(|it| it.cidr_holds(peer) != it.cidr_holds(other))
        })
    }
}

fn after(address: IpAddr) -> IpAddr {
    Family::of(address).address(address_bits(address).wrapping_add(1))
}
