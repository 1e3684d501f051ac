//! Sets of ports over all protocols.

use std::fmt;

use itertools::Itertools;
use weir_model::{ContainerPort, L4, PortRange, Protocol, Ranges, Rule};

/// A set of ports: 1 to 65535 of each protocol, and one more member for all protocols without
/// ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ports(Ranges);

/// The protocols lie side by side. Port 0 is in no set, so their ranges never merge.
fn at(protocol: Protocol, port: u16) -> u128 {
    (protocol as u128) << 16 | u128::from(port)
}

fn span((protocol, first, last): PortRange) -> (u128, u128) {
    (at(protocol, first.max(1)), at(protocol, last))
}

const OTHER: u128 = 3 << 16 | 1;

impl Ports {
    pub fn all() -> Self {
        let whole = Protocol::ALL.map(|protocol| (at(protocol, 1), at(protocol, u16::MAX)));
        Self(Ranges::new(whole.into_iter().chain([(OTHER, OTHER)])))
    }

    pub fn range(protocol: Protocol, first: u16, last: u16) -> Self {
        Self(Ranges::new([span((protocol, first, last))]))
    }

    pub fn one(protocol: Protocol, port: u16) -> Self {
        Self::range(protocol, port, port)
    }

    /// What `entry` means on a target that declares `declared`.
    pub(crate) fn of_entry(entry: &L4, declared: &[ContainerPort]) -> Self {
        Self(Ranges::new(entry.ranges(declared).into_iter().map(span)))
    }

    pub(crate) fn of_rule(rule: &Rule, declared: &[ContainerPort]) -> Self {
        let Some(entries) = &rule.ports else { return Self::all() };
        entries.iter().map(|entry| Self::of_entry(&entry.value, declared)).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, protocol: Protocol, port: u16) -> bool {
        self.0.contains(at(protocol, port))
    }

    /// Whether it holds the protocols without ports, such as ICMP.
    pub fn has_other(&self) -> bool {
        self.0.contains(OTHER)
    }

    /// Inclusive, sorted and merged.
    pub fn ranges(&self, protocol: Protocol) -> impl Iterator<Item = (u16, u16)> {
        let ranges = self.0.within((at(protocol, 1), at(protocol, u16::MAX)));
        ranges.map(|(first, last)| (first as u16, last as u16))
    }

    pub fn or(&self, other: &Self) -> Self {
        Self(self.0.or(&other.0))
    }

    pub fn and(&self, other: &Self) -> Self {
        Self(self.0.and(&other.0))
    }

    pub fn minus(&self, other: &Self) -> Self {
        Self(self.0.minus(&other.0))
    }

    pub fn meets(&self, other: &Self) -> bool {
        self.0.meets(&other.0)
    }

    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.0.covers(&other.0)
    }

    /// Its members as numbers, in which all protocols lie side by side.
    pub(crate) fn numbers(&self) -> &[(u128, u128)] {
        self.0.ranges()
    }

    /// Those below one of the [`Self::numbers`], and the others.
    pub(crate) fn split_at(&self, number: u128) -> [Self; 2] {
        let above = Self(Ranges::between(number, u128::MAX));
        [self.minus(&above), self.and(&above)]
    }

    fn listed(&self) -> String {
        let ranges = Protocol::ALL.into_iter().flat_map(|protocol| {
            self.ranges(protocol).map(move |range| match range {
                (1, u16::MAX) => format!("all of {protocol}"),
                (first, last) => L4::Ports { protocol, first, last }.to_string(),
            })
        });
        let other = self.has_other().then(|| "protocols without ports".to_owned());
        ranges.chain(other).join(", ")
    }
}

impl FromIterator<Ports> for Ports {
    fn from_iter<I: IntoIterator<Item = Ports>>(sets: I) -> Self {
        let mut ranges = Vec::new();
        sets.into_iter().for_each(|set| ranges.extend_from_slice(set.0.ranges()));
        Self(Ranges::new(ranges))
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let missing = Self::all().minus(self);
        if missing.is_empty() {
            f.write_str("all ports")
        } else if self.has_other() && missing.0.ranges().len() < self.0.ranges().len() {
            write!(f, "all but {}", missing.listed())
        } else {
            f.write_str(&self.listed())
        }
    }
}
