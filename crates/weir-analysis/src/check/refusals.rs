//! What stops one connection, and whom a pod's policies would let in instead.

use weir_model::{Action, Direction, Peer, Pod, Protocol, Rule};

use super::scene::{MANY, Scene};
use crate::{Citation, Ports};

/// A protocol and a port on the target, as policy sees them.
pub(super) type Port = (Protocol, u16);

impl<'a> Scene<'a> {
    /// The line that stops a connection in one of `directions`, unless some pair of the identities
    /// can make it.
    pub fn refusal(
        &self,
        directions: &[Direction],
        (from, to): (&[usize], &[usize]),
        (protocol, port): Port,
    ) -> Option<Citation<'a>> {
        let mut found = None;
        for pair in self.matrix.pairs(from, to) {
            let mut lines = Vec::new();
            for &direction in directions {
                self.matrix.side(direction, pair, |line, ports| {
                    if line.action() == Action::Deny && ports.contains(protocol, port) {
                        lines.push(line);
                    }
                });
            }
            // Of the policies that isolate, the one with rules is where its author lists what is
            // needed.
            let line = lines.into_iter().min_by_key(|line| {
                let is_bare = line.policy.rules[line.direction].is_empty();
                (line.direction, is_bare, line.policy.subject.pods.is_empty())
            })?;
            found = found.or(Some(line));
        }
        found
    }

    pub fn refusal_between(&self, from: &Pod, to: &Pod, port: Port) -> Option<Citation<'a>> {
        let ends = (self.matrix.identities_of(from), self.matrix.identities_of(to));
        self.refusal(&Direction::ALL, ends, port)
    }

    /// The peers that `pod`'s ingress rules let in on `port` before `refusal` has its say. `None`
    /// is anyone, or somebody whom the input does not show.
    pub fn guests(&self, pod: &Pod, port: Port, refusal: Citation) -> Vec<Option<&'a Peer>> {
        let last = refusal.rule.and_then(|(at, _)| refusal.policy.rules.ingress.get(at));
        let policies = self.policies_of(pod).into_iter().filter(|it| !self.cluster.is_audited(it));
        let rules = policies.flat_map(|it| &it.rules.ingress);
        let rules = rules.take_while(|&rule| last.is_none_or(|last| !std::ptr::eq(rule, last)));
        let admits = |rule: &&Rule| {
            rule.action != Action::Deny && Ports::of_rule(rule, &pod.ports).contains(port.0, port.1)
        };
        let peers = |rule: &'a Rule| {
            let peers = rule.peers.iter().flatten().map(|it| Some(&it.value));
            let is_unknown = rule.caveat.is_some()
                || rule.references.iter().any(|it| self.cluster.members(it).is_empty());
            peers.chain((rule.peers.is_none() || is_unknown).then_some(None))
        };
        rules.filter(admits).flat_map(peers).collect()
    }

    /// Whether anybody may connect. A rule for pods that are not in the input counts, since a
    /// chart's clients are often elsewhere.
    pub fn is_reachable(&self, pod: &Pod, port: Port) -> bool {
        let target = self.matrix.identities_of(pod);
        let Some(line) = self.refusal(&[Direction::Ingress], (&self.outsider, target), port) else {
            return true;
        };
        // A rule that denies only outsiders says nothing of pods, who meet the rules after it.
        let peers = line.rule.and_then(|(at, _)| line.policy.rules.ingress.get(at)?.peers.as_ref());
        let spares_pods =
            peers.is_some_and(|all| !all.iter().any(|it| crate::peers::may_match_pods(&it.value)));
        let isolates = |it: &&weir_model::Policy| {
            !self.cluster.is_audited(it)
                && it.denies_by_default(self.cluster.tier_of(it), Direction::Ingress)
        };
        if spares_pods && !self.policies_of(pod).iter().any(isolates) {
            return true;
        }
        let line = if spares_pods { Citation { rule: None, ..line } } else { line };
        self.guests(pod, port, line).into_iter().any(|peer| {
            let Some(selector) = peer.and_then(Peer::as_pods) else { return true };
            let clients = self.matched(selector);
            let passes = |from| self.refusal(&Direction::ALL, (&[from], target), port).is_none();
            selector.pods.is_empty()
                || clients.is_empty()
                || clients.identities.len() > MANY
                || self.matrix.pairs(&clients.identities, target).into_iter().any(|it| passes(it.0))
        })
    }
}
