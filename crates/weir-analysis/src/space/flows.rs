//! Sets of possible flows: sources × targets × ports.

use weir_model::{Direction, Family};

use super::end::{End, Kind, Who};
use super::names::{PortName, PortNames};
use super::statement::Statement;
use super::{Budget, TooIntricate};
use crate::{Addresses, Ports};

/// A set of possible flows: every source to every target, on every one of the ports.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Flows {
    pub from: End,
    pub to: End,
    pub ports: Ports,
    pub names: PortNames,
}

impl Flows {
    /// The subject and the peer of a policy in `direction`.
    pub fn roles(&self, direction: Direction) -> (&End, &End) {
        if direction == Direction::Egress { (&self.from, &self.to) } else { (&self.to, &self.from) }
    }

    pub(crate) fn between(
        direction: Direction,
        subject: End,
        peer: End,
        ports: Ports,
        names: PortNames,
    ) -> Self {
        let (from, to) =
            if direction == Direction::Egress { (subject, peer) } else { (peer, subject) };
        Self { from, to, ports, names }
    }

    /// Itself, tidied, if it holds a flow.
    pub(super) fn checked(mut self, budget: &Budget) -> Result<Option<Self>, TooIntricate> {
        budget.handle(self.from.size() + self.to.size() + self.ports.numbers().len())?;
        self.names.tidy(&mut self.ports);
        if !self.to.is_pods() {
            self.names.without.clear();
        }
        if self.ports.is_empty() || !self.names.with.is_empty() && !self.to.is_pods() {
            return Ok(None);
        }
        let mut any = false;
        for family in Family::ALL {
            if self.from.has(family, budget)? && self.to.has(family, budget)? {
                any = true;
            } else {
                for end in [&mut self.from, &mut self.to] {
                    if let Kind::Addresses(set) = &mut end.0 {
                        *set = set.minus(&Addresses::family(family));
                    }
                }
            }
        }
        Ok(any.then_some(self))
    }

    /// False only if `statement` matches none of them.
    pub(crate) fn may_meet(&self, statement: &Statement) -> bool {
        let (scope, (subject, peer)) = (&statement.scope, self.roles(statement.line.direction));
        self.ports.meets(&scope.ports)
            && subject.may_meet(&scope.subject)
            && peer.may_meet(&scope.peer)
    }

    /// Those that `statement` matches.
    pub(super) fn and(
        &self,
        statement: &Statement,
        budget: &Budget,
    ) -> Result<Option<Self>, TooIntricate> {
        let (direction, scope) = (statement.line.direction, &statement.scope);
        let (subject, peer) = self.roles(direction);
        if !self.may_meet(statement) {
            return Ok(None);
        }
        let Some((subject, peer)) = subject.and(&scope.subject).zip(peer.and(&scope.peer)) else {
            return Ok(None);
        };
        let mut names = self.names.clone();
        names.with.extend(scope.port_name.clone());
        scope.not_named.iter().for_each(|name| names.forbid(PortName::exactly(name), &scope.ports));
        Self::between(direction, subject, peer, self.ports.and(&scope.ports), names).checked(budget)
    }

    /// Those that `statement` does not match, in sets that do not overlap. `inside` is
    /// [`Self::and`].
    pub(super) fn around(
        self,
        inside: &Self,
        statement: &Statement,
        budget: &Budget,
    ) -> Result<Vec<Self>, TooIntricate> {
        let (direction, scope) = (statement.line.direction, &statement.scope);
        let ((subject, peer), (inner_subject, inner_peer)) =
            (self.roles(direction), inside.roles(direction));
        // `inside` lacks the addresses of a family that its subjects do not have, and others may.
        let untrimmed = peer.addresses().and_then(|_| peer.and(&scope.peer));
        let part = |subject, peer| {
            Self::between(direction, subject, peer, self.ports.clone(), self.names.clone())
        };
        let mut other_ports = part(inner_subject.clone(), inner_peer.clone());
        match &scope.port_name {
            None => other_ports.ports = self.ports.minus(&scope.ports),
            Some(name) => other_ports.names.forbid(name.clone(), &scope.ports),
        }
        let (mut excepted, mut rest) = (Vec::new(), None);
        for name in scope.not_named.iter().map(PortName::exactly) {
            let rest = rest.get_or_insert_with(|| {
                let mut rest = part(inner_subject.clone(), inner_peer.clone());
                rest.ports = rest.ports.and(&scope.ports);
                rest.names.with.extend(scope.port_name.clone());
                rest
            });
            let mut named = rest.clone();
            named.names.with.insert(name.clone());
            excepted.push(named);
            rest.names.forbid(name, &scope.ports);
        }
        let other_peers = part(subject.clone(), peer.clone().minus(&scope.peer));
        let other_subjects = part(
            subject.clone().minus(&scope.subject),
            untrimmed.unwrap_or_else(|| inner_peer.clone()),
        );
        let parts = [other_peers, other_subjects, other_ports];
        parts
            .into_iter()
            .chain(excepted)
            .filter_map(|part| part.checked(budget).transpose())
            .collect()
    }

    /// Those whose subject is none of `subjects`.
    pub(super) fn apart_from<'w>(
        &self,
        direction: Direction,
        subjects: impl Iterator<Item = &'w Who>,
        budget: &Budget,
    ) -> Result<Option<Self>, TooIntricate> {
        let (subject, peer) = self.roles(direction);
        let subject = subjects.fold(subject.clone(), End::minus);
        Self::between(direction, subject, peer.clone(), self.ports.clone(), self.names.clone())
            .checked(budget)
    }

    /// True only if `statement` matches all of them.
    pub(crate) fn is_matched_by(&self, statement: &Statement) -> bool {
        let (scope, (subject, peer)) = (&statement.scope, self.roles(statement.line.direction));
        scope.ports.covers(&self.ports)
            && scope.not_named.is_empty()
            && scope.port_name.as_ref().is_none_or(|name| self.names.with.contains(name))
            && peer.is_matched_by(&scope.peer)
            && subject.is_matched_by(&scope.subject)
    }

    /// Whether its peers are hosts, of whose addresses one of `said` says the same. Those have the
    /// same subjects.
    pub(crate) fn is_implied(&self, said: &[&Self], direction: Direction) -> bool {
        let Some(hosts) = self.roles(direction).1.hosts_addresses() else { return false };
        let covers = |it: &&Self| {
            it.ports.covers(&self.ports)
                && it.roles(direction).1.addresses().is_some_and(|set| set.covers(hosts))
        };
        // Ingress from a pod's own node has rules of its own.
        !self.from.is_own_node() && said.iter().any(covers)
    }

    /// True only if all of them are among `other`.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        (self.names == other.names || other.names == PortNames::default())
            && other.ports.covers(&self.ports)
            && self.from.is_within(&other.from)
            && self.to.is_within(&other.to)
    }
}
