//! What policy sees of a flow above its addresses.

use std::fmt;

use derive_more::Display;

use crate::{Family, Protocol};

/// A flow's protocol, with its destination port or its ICMP type and code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
pub enum Traffic {
    #[display("{_1}/{_0}")]
    Port(Protocol, u16),
    Portless(Portless),
}

impl Traffic {
    /// The protocol's number above 16 bits of port, or of type and code.
    pub fn bits(self) -> u32 {
        match self {
            Self::Port(protocol, port) => u32::from(protocol.number()) << 16 | u32::from(port),
            Self::Portless(it) => it.bits(),
        }
    }

    pub fn port(self) -> Option<(Protocol, u16)> {
        match self {
            Self::Port(protocol, port) => Some((protocol, port)),
            Self::Portless(_) => None,
        }
    }
}

/// Traffic of an IP protocol other than TCP, UDP and SCTP. Type and code are ICMP's or ICMPv6's,
/// and zero in a flow of any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Portless {
    pub protocol: u8,
    pub icmp_type: u8,
    pub code: u8,
}

impl Portless {
    pub const ICMP: u8 = 1;
    pub const ICMPV6: u8 = 58;

    pub fn of_protocol(protocol: u8) -> Self {
        Self { protocol, icmp_type: 0, code: 0 }
    }

    /// What `ping` sends.
    pub fn echo_request(family: Family) -> Self {
        match family {
            Family::V4 => Self { protocol: Self::ICMP, icmp_type: 8, code: 0 },
            Family::V6 => Self { protocol: Self::ICMPV6, icmp_type: 128, code: 0 },
        }
    }

    /// The family whose ICMP it is, if it is ICMP.
    pub fn family(self) -> Option<Family> {
        Family::ALL.into_iter().find(|&it| Self::echo_request(it).protocol == self.protocol)
    }

    /// As [`Traffic::bits`]. They sort as it does.
    pub fn bits(self) -> u32 {
        u32::from_be_bytes([0, self.protocol, self.icmp_type, self.code])
    }

    pub fn from_bits(bits: u32) -> Self {
        let [_, protocol, icmp_type, code] = bits.to_be_bytes();
        Self { protocol, icmp_type, code }
    }

    /// Reads what it displays as: `8/icmp`, `3.4/icmp` with a code, `128/icmpv6` or `47/ip`.
    pub fn parse(text: &str) -> Option<Self> {
        let (number, name) = text.split_once('/')?;
        let protocol = match name.to_ascii_lowercase().as_str() {
            "icmp" => Self::ICMP,
            "icmpv6" => Self::ICMPV6,
            "ip" => {
                let has_no_ports = |it: &u8| !Protocol::ALL.map(Protocol::number).contains(it);
                return number.parse().ok().filter(has_no_ports).map(Self::of_protocol);
            }
            _ => return None,
        };
        let (icmp_type, code) = number.split_once('.').unwrap_or((number, "0"));
        Some(Self { protocol, icmp_type: icmp_type.parse().ok()?, code: code.parse().ok()? })
    }

    pub(crate) fn protocol_name(self) -> String {
        match self.family() {
            Some(Family::V4) => "icmp".into(),
            Some(Family::V6) => "icmpv6".into(),
            None => format!("IP protocol {}", self.protocol),
        }
    }
}

impl fmt::Display for Portless {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.family(), self.code) {
            (None, _) => write!(f, "{}/ip", self.protocol),
            (Some(_), 0) => write!(f, "{}/{}", self.icmp_type, self.protocol_name()),
            (Some(_), code) => write!(f, "{}.{code}/{}", self.icmp_type, self.protocol_name()),
        }
    }
}
