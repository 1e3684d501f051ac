//! Sets of ports over all protocols.

use std::fmt;

use itertools::Itertools;
use weir_model::{ContainerPort, L4, PortRange, Portless, Protocol, Ranges, Rule, Traffic};

/// A set of ports: 1 to 65535 of each protocol, every type and code of ICMP and ICMPv6, and
/// each other IP protocol.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ports(Ranges);

/// The protocols lie side by side. Port 0 is in no set, so their ranges never merge.
fn at(protocol: Protocol, port: u16) -> u128 {
    (protocol as u128) << 16 | u128::from(port)
}

fn span((protocol, first, last): PortRange) -> (u128, u128) {
    (at(protocol, first.max(1)), at(protocol, last))
}

/// After them come the 253 protocols without ports, in order and with no gap.
const OTHER: (u128, u128) = (4 << 16, (257 << 16) - 1);

fn portless_at(it: Portless) -> u128 {
    let skipped = Protocol::ALL.iter().filter(|protocol| protocol.number() < it.protocol).count();
    OTHER.0 + u128::from(it.bits()) - ((skipped as u128) << 16)
}

impl Ports {
    pub fn all() -> Self {
        let whole = Protocol::ALL.map(|protocol| (at(protocol, 1), at(protocol, u16::MAX)));
        Self(Ranges::new(whole.into_iter().chain([OTHER])))
    }

    pub fn range(protocol: Protocol, first: u16, last: u16) -> Self {
        Self(Ranges::new([span((protocol, first, last))]))
    }

    pub fn one(protocol: Protocol, port: u16) -> Self {
        Self::range(protocol, port, port)
    }

    /// What `entry` means on a target that declares `declared`.
    pub(crate) fn of_entry(entry: &L4, declared: &[ContainerPort]) -> Self {
        match entry {
            &L4::Portless { first, last } => {
                Self(Ranges::between(portless_at(first), portless_at(last)))
            }
            L4::Ports { .. } | L4::Named { .. } | L4::From { .. } | L4::Except { .. } => {
                Self(Ranges::new(entry.ranges(declared).into_iter().map(span)))
            }
        }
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

    pub fn holds(&self, traffic: Traffic) -> bool {
        match traffic {
            Traffic::Port(protocol, port) => self.contains(protocol, port),
            Traffic::Portless(it) => self.0.contains(portless_at(it)),
        }
    }

    /// Whether it holds anything of the protocols without ports, such as ICMP.
    pub fn has_other(&self) -> bool {
        self.0.within(OTHER).next().is_some()
    }

    /// Whether it holds all of the protocols without ports.
    pub fn has_all_other(&self) -> bool {
        self.0.within(OTHER).next() == Some(OTHER)
    }

    /// What it holds of one protocol without ports, as ranges of the type above 8 bits of code.
    pub fn portless(&self, protocol: u8) -> impl Iterator<Item = (u16, u16)> {
        let first = portless_at(Portless::of_protocol(protocol));
        let has_no_ports = Protocol::ALL.iter().all(|it| it.number() != protocol);
        let ranges = self.0.within((first, first + 0xffff)).filter(move |_| has_no_ports);
        ranges.map(|(first, last)| (first as u16, last as u16))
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
        ranges.chain(self.others_listed()).join(", ")
    }

    fn others_listed(&self) -> Vec<String> {
        if !self.has_other() {
            return Vec::new();
        }
        let missing = Self(Ranges::new([OTHER])).minus(self);
        let protocols = |set: &Self| {
            Vec::from_iter((0..=u8::MAX).filter(|&it| set.portless(it).next().is_some()))
        };
        let list = |set: &Self| {
            Vec::from_iter(protocols(set).into_iter().flat_map(|it| set.portless_listed(it)))
        };
        if missing.is_empty() {
            vec!["protocols without ports".into()]
        } else if protocols(&missing).len() < protocols(self).len() {
            vec![format!("protocols without ports other than {}", list(&missing).join(" and "))]
        } else {
            list(self)
        }
    }

    /// `all of icmp`, `8/icmp`, `3.4/icmp` with a code, `0-7/icmp` or `47/ip`.
    fn portless_listed(&self, protocol: u8) -> impl Iterator<Item = String> {
        let name = match protocol {
            Portless::ICMP => Some("icmp"),
            Portless::ICMPV6 => Some("icmpv6"),
            _ => None,
        };
        self.portless(protocol).map(move |(first, last)| {
            let Some(name) = name else { return format!("{protocol}/ip") };
            let is_whole = (first & 0xff, last & 0xff) == (0, 0xff);
            let [from, to] = [first, last].map(|it| match is_whole {
                true => (it >> 8).to_string(),
                false => format!("{}.{}", it >> 8, it & 0xff),
            });
            match (first, last) {
                (0, u16::MAX) => format!("all of {name}"),
                _ if from == to => format!("{from}/{name}"),
                _ => format!("{from}-{to}/{name}"),
            }
        })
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
        let has_both = self.split_at(OTHER.0).iter().all(|part| !part.is_empty());
        if missing.is_empty() {
            f.write_str("all ports")
        } else if has_both && missing.0.ranges().len() < self.0.ranges().len() {
            write!(f, "all but {}", missing.listed())
        } else {
            f.write_str(&self.listed())
        }
    }
}
