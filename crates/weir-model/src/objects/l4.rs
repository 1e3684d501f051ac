//! The protocols, ports and ICMP types that a rule can name.

use std::fmt;

use itertools::Itertools;

use crate::{ContainerPort, Name, Portless, Protocol, Ranges, Traffic};

/// A match on a flow's protocol, and on its destination port or its ICMP type and code.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum L4 {
    /// Inclusive. A protocol with no port is 0 to 65535.
    Ports { protocol: Protocol, first: u16, last: u16 },
    /// Every container port of the target pod with this name, and this protocol if one is given.
    Named { name: Name, protocol: Option<Protocol> },
    /// As `Named`, and the ports above each up to `last`.
    From { name: Name, protocol: Option<Protocol>, last: u16 },
    /// `ports` without the container ports of the target pod that have one of `names`.
    Except { ports: Box<[L4]>, names: Box<[Name]> },
    /// Inclusive, and never across TCP, UDP or SCTP. Only ICMP and ICMPv6 are ever held in part.
    Portless { first: Portless, last: Portless },
}

/// A protocol, a first and a last port.
pub type PortRange = (Protocol, u16, u16);

impl L4 {
    /// The names of ports by which it depends on the target pod.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        let names: Vec<&Name> = match self {
            Self::Named { name, .. } | Self::From { name, .. } => vec![name],
            Self::Except { ports, names } => {
                ports.iter().flat_map(Self::names).chain(names).collect()
            }
            Self::Ports { .. } | Self::Portless { .. } => Vec::new(),
        };
        names.into_iter()
    }

    pub fn has_names(&self) -> bool {
        self.names().next().is_some()
    }

    /// The TCP, UDP and SCTP ports that it stands for on a target that declares `declared`.
    pub fn ranges(&self, declared: &[ContainerPort]) -> Vec<PortRange> {
        let from = |name: &Name, protocol: Option<Protocol>, last: u16| {
            (declared.iter())
                .filter(|port| port.name == *name && protocol.is_none_or(|it| it == port.protocol))
                .map(|port| (port.protocol, port.number, port.number.max(last)))
                .collect()
        };
        match self {
            &Self::Ports { protocol, first, last } => vec![(protocol, first, last)],
            Self::Named { name, protocol } => from(name, *protocol, 0),
            Self::From { name, protocol, last } => from(name, *protocol, *last),
            Self::Except { ports, names } => {
                let named = declared.iter().filter(|port| names.contains(&port.name));
                let holes =
                    Ranges::of(named.map(|it| Traffic::Port(it.protocol, it.number).bits()));
                let ranges = ports.iter().flat_map(|it| it.ranges(declared)).map(Self::span);
                let left = Self::of_bits(&Ranges::new(ranges).minus(&holes));
                left.iter().flat_map(|it| it.ranges(&[])).collect()
            }
            Self::Portless { .. } => Vec::new(),
        }
    }

    /// Whether it matches `traffic` to a target that declares `declared`.
    pub fn holds(&self, traffic: Traffic, declared: &[ContainerPort]) -> bool {
        match (self, traffic) {
            (Self::Portless { first, last }, Traffic::Portless(it)) => {
                (*first..=*last).contains(&it)
            }
            (_, Traffic::Portless(_)) => false,
            (&Self::Ports { protocol, first, last }, Traffic::Port(it, port)) => {
                it == protocol && (first..=last).contains(&port)
            }
            (_, Traffic::Port(protocol, port)) => (self.ranges(declared).into_iter())
                .any(|(it, first, last)| it == protocol && (first..=last).contains(&port)),
        }
    }

    /// A range of ports as one of [`Traffic::bits`].
    pub fn span((protocol, first, last): PortRange) -> (u128, u128) {
        (Traffic::Port(protocol, first).bits().into(), Traffic::Port(protocol, last).bits().into())
    }

    /// The fewest entries that match just the traffic whose [bits](Traffic::bits) are in `set`.
    pub fn of_bits(set: &Ranges) -> Vec<Self> {
        let (mut entries, mut rest) = (Vec::new(), set.and(&Ranges::between(0u8, 0xff_ffffu32)));
        for protocol in Protocol::ALL {
            let whole = Self::span((protocol, 0, u16::MAX));
            let ports =
                |(first, last)| Self::Ports { protocol, first: first as u16, last: last as u16 };
            entries.extend(set.within(whole).map(ports));
            rest = rest.minus(&Ranges::new([whole]));
        }
        entries.extend(rest.ranges().iter().map(|&(first, last)| Self::Portless {
            first: Portless::from_bits(first as u32),
            last: Portless::from_bits(last as u32),
        }));
        entries
    }
}

impl fmt::Display for L4 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ports { protocol, first: 0, last: u16::MAX } => write!(f, "all of {protocol}"),
            Self::Ports { protocol, first, last } if first == last => {
                write!(f, "{first}/{protocol}")
            }
            Self::Ports { protocol, first, last } => write!(f, "{first}-{last}/{protocol}"),
            Self::Named { name, protocol: Some(protocol) } => write!(f, "{name}/{protocol}"),
            Self::Named { name, protocol: None } => f.write_str(name),
            Self::From { name, protocol: Some(it), last } => write!(f, "{name}-{last}/{it}"),
            Self::From { name, protocol: None, last } => write!(f, "{name}-{last}"),
            Self::Except { ports, names } => {
                write!(f, "{} except {}", ports.iter().join(", "), names.join(", "))
            }
            Self::Portless { first, last } => {
                let protocol = first.protocol_name();
                match (first.bits() ^ last.bits(), first.code) {
                    (0xffff, 0) if first.icmp_type == 0 => write!(f, "all of {protocol}"),
                    (0xff, 0) => write!(f, "{}/{protocol}", first.icmp_type),
                    (0, _) => write!(f, "{}.{}/{protocol}", first.icmp_type, first.code),
                    _ => write!(f, "{first} to {last}"),
                }
            }
        }
    }
}
