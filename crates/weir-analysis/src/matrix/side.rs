//! What one direction allows between two identities.

use std::borrow::Cow;

use weir_model::{Action, Direction};

use super::Matrix;
use super::identity::{Identity, Use};
use crate::{Citation, Ports};

impl<'a> Matrix<'a> {
    /// The ports that one direction allows between two identities. `note` hears of each line that
    /// bears on some ports, in the order of evaluation.
    pub fn side(
        &self,
        direction: Direction,
        pair: (usize, usize),
        note: impl FnMut(Citation<'a>, &Ports),
    ) -> Ports {
        self.judge(direction, pair, usize::MAX, note)
    }

    /// As [`Self::side`], but it notes no more than `isolations` of the policies that isolate.
    pub(super) fn judge(
        &self,
        direction: Direction,
        (from, to): (usize, usize),
        isolations: usize,
        mut note: impl FnMut(Citation<'a>, &Ports),
    ) -> Ports {
        let (subject, peer) = if direction == Direction::Egress { (from, to) } else { (to, from) };
        let uses = self.uses_between(direction, &self.identities[subject], &self.identities[peer]);
        let is_own_node = direction == Direction::Ingress
            && self.identities[from].is_node_of(&self.identities[to]);
        let is_subject = |id: &usize| self.identities[subject].peers.binary_search(id).is_ok();
        let (mut uses, declared) = (uses.iter().peekable(), &self.identities[to].named);
        let (mut open, mut allowed) = (Ports::all(), Vec::new());
        for tier in &self.tiers[subject][direction] {
            let (mut passed, before) = (Vec::new(), allowed.len());
            while let Some(it) = uses.next_if(|it| self.policies[it.policy].tier == tier.position) {
                let compiled = &self.policies[it.policy];
                let rule = &compiled.rules[direction][it.rule];
                if is_own_node && !rule.rule.binds_own_node
                    || rule.subject.as_ref().is_some_and(|ids| !ids.iter().any(is_subject))
                {
                    continue;
                }
                let named = || Cow::Owned(Ports::of_rule(rule.rule, declared));
                let hit = rule.ports.as_ref().map_or_else(named, Cow::Borrowed).and(&open);
                if hit.is_empty() {
                    continue;
                }
                let rule_at = Some((it.rule, it.peer));
                note(Citation { policy: compiled.policy, direction, rule: rule_at }, &hit);
                // Where order decides nothing, every rule that allows a port is cited for it.
                if !tier.is_unordered {
                    open = open.minus(&hit);
                }
                match rule.rule.action {
                    Action::Allow => allowed.push(hit),
                    Action::Pass => passed.push(hit),
                    Action::Deny => {}
                }
            }
            if tier.isolating.is_empty() || is_own_node {
                passed.push(open);
            } else if isolations > 0 {
                let denied = open.minus(&allowed[before..].iter().cloned().collect());
                for &at in tier.isolating.iter().take(isolations).filter(|_| !denied.is_empty()) {
                    let policy = self.policies[at].policy;
                    note(Citation { policy, direction, rule: None }, &denied);
                }
            }
            open = Ports::from_iter(passed);
            if open.is_empty() {
                break;
            }
        }
        if allowed.is_empty() { open } else { allowed.into_iter().chain([open]).collect() }
    }

    /// The rules of the subject's policies that match `peer`, in order, each with its first peer
    /// that does.
    fn uses_between(&self, direction: Direction, subject: &Identity, peer: &Identity) -> Vec<Use> {
        let (policies, mut found) = (&subject.policies[direction], Vec::new());
        for uses in peer.peers_for(subject, direction).iter().map(|&id| &self.uses[direction][id]) {
            if uses.len() <= policies.len() {
                found.extend(uses.iter().filter(|it| policies.binary_search(&it.policy).is_ok()));
                continue;
            }
            for &policy in policies {
                let from_there = &uses[uses.partition_point(|it| it.policy < policy)..];
                found.extend(from_there.iter().take_while(|it| it.policy == policy));
            }
        }
        found.sort_unstable();
        found.dedup_by_key(|it: &mut Use| (it.policy, it.rule));
        found
    }
}
