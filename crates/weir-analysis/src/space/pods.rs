//! Sets of possible pods: a namespace, labels and an address.

use std::net::IpAddr;

use fixedbitset::FixedBitSet;
use weir_model::{Labels, Name, Namespace, Operator};

use super::labels::LabelSet;
use super::values::Values;
use super::{Budget, TooIntricate};
use crate::Addresses;

/// What the members of a set are. Some hosts have labels and may yet come, as pods may, so they take
/// the same shape: as if they were in one namespace of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    Pod,
    /// The node of the pod at the other end.
    OwnNode,
    /// Another node, which the input lacks.
    NewNode,
    /// An endpoint of a Service that a rule names, and that has none in the input.
    Endpoint,
}

/// A set of namespaces.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Homes {
    pub role: Role,
    /// Among those of the input, whose labels are given.
    pub known: FixedBitSet,
    /// The labels of the others. The name is among them, and is never a known one.
    pub unknown: Option<LabelSet>,
}

impl Homes {
    /// What holds of every namespace.
    pub fn named() -> LabelSet {
        let present = Values::of(&Operator::Exists);
        LabelSet([(Name::new_static(Namespace::NAME_LABEL), present)].into())
    }

    fn is_empty(&self) -> bool {
        self.unknown.is_none() && self.known.is_clear()
    }

    fn meets(&self, other: &Self) -> bool {
        let unknown = self.unknown.as_ref().zip(other.unknown.as_ref());
        self.role == other.role
            && (!self.known.is_disjoint(&other.known) || unknown.is_some_and(|(a, b)| a.meets(b)))
    }

    pub fn and(&self, other: &Self) -> Self {
        let unknown = self.unknown.as_ref().zip(other.unknown.as_ref());
        let unknown = unknown.filter(|_| self.role == other.role).and_then(|(a, b)| a.and(b));
        let mut known = self.known.clone();
        known.intersect_with(&other.known);
        Self { role: self.role, known, unknown }
    }

    fn minus(&self, other: &Self) -> Vec<Self> {
        let mut unknown = match (&self.unknown, &other.unknown) {
            (Some(ours), Some(theirs)) if self.role == other.role => ours.minus(theirs),
            (ours, _) => Vec::from_iter(ours.clone()),
        };
        let role = self.role;
        let mut first = Self { role, known: self.known.clone(), unknown: unknown.pop() };
        first.known.difference_with(&other.known);
        let none = || FixedBitSet::with_capacity(self.known.len());
        let rest =
            unknown.into_iter().map(|labels| Self { role, known: none(), unknown: Some(labels) });
        rest.chain([first]).filter(|homes| !homes.is_empty()).collect()
    }
}

/// One pod, as sets of pods see it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Member {
    /// The position of its namespace among the known ones, or else that namespace's labels.
    pub home: Result<usize, Labels>,
    pub labels: Labels,
    /// `None` fits every set.
    pub address: Option<IpAddr>,
}

/// The pods that one selector or block can name. Never empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pods {
    pub homes: Homes,
    pub labels: LabelSet,
    /// Spread, as [`Pool`](super::pool::Pool) describes, unless they are hosts.
    pub addresses: Addresses,
}

impl Pods {
    pub fn checked(self) -> Option<Self> {
        (!self.homes.is_empty() && !self.addresses.is_empty()).then_some(self)
    }

    pub fn contains(&self, member: &Member) -> bool {
        let at_home = match &member.home {
            Ok(at) => self.homes.known.contains(*at),
            Err(labels) => self.homes.unknown.as_ref().is_some_and(|it| it.contains(labels)),
        };
        self.homes.role == Role::Pod
            && at_home
            && self.labels.contains(&member.labels)
            && member.address.is_none_or(|it| self.addresses.contains(it))
    }

    pub fn meets(&self, other: &Self) -> bool {
        self.homes.meets(&other.homes)
            && self.labels.meets(&other.labels)
            && self.addresses.meets(&other.addresses)
    }

    pub fn and(&self, other: &Self) -> Option<Self> {
        let (homes, addresses) =
            (self.homes.and(&other.homes), self.addresses.and(&other.addresses));
        Self { homes, labels: self.labels.and(&other.labels)?, addresses }.checked()
    }

    /// Sets that may overlap, and together hold the difference.
    pub fn minus(&self, other: &Self) -> Vec<Self> {
        let addresses = self.addresses.minus(&other.addresses);
        let mut parts = Vec::from_iter(Self { addresses, ..self.clone() }.checked());
        let labels = self.labels.minus(&other.labels).into_iter();
        parts.extend(labels.map(|labels| Self { labels, ..self.clone() }));
        let homes = self.homes.minus(&other.homes).into_iter();
        parts.extend(homes.map(|homes| Self { homes, ..self.clone() }));
        parts
    }

    pub fn is_within(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.homes, &other.homes);
        self.labels.is_within(&other.labels)
            && ours.role == theirs.role
            && ours.known.is_subset(&theirs.known)
            && other.addresses.covers(&self.addresses)
            && (ours.unknown.as_ref())
                .is_none_or(|it| theirs.unknown.as_ref().is_some_and(|wider| it.is_within(wider)))
    }

    /// Some part of it that is in none of `holes`, if there is one.
    pub fn outside(&self, holes: &[Self], budget: &Budget) -> Result<Option<Self>, TooIntricate> {
        let mut stack = vec![(self.clone(), holes)];
        while let Some((part, holes)) = stack.pop() {
            budget.spend(1)?;
            let Some(at) = holes.iter().position(|hole| hole.meets(&part)) else {
                return Ok(Some(part));
            };
            let smaller = part.minus(&holes[at]);
            // Before the search branches, see whether one hole settles it.
            if smaller.len() < 2 || !holes[at..].iter().any(|it| part.is_within(it)) {
                stack.extend(smaller.into_iter().map(|part| (part, &holes[at + 1..])));
            }
        }
        Ok(None)
    }
}
