//! The bits of registers and of `ct_mark` that the pipeline uses.

use std::fmt;

use derive_more::Display;
use ipnet::IpNet;
use weir_model::{Family, address_bits};

/// An OpenFlow register, of 32 or of 128 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
pub enum Register {
    #[display("reg{_0}")]
    Narrow(u8),
    /// Number `n` is the narrow ones from `4n` to `4n + 3`.
    #[display("xxreg{_0}")]
    Wide(u8),
    /// Stays with the connection.
    #[display("ct_mark")]
    Mark,
}

/// A range of bits in a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    register: Register,
    first: u32,
    width: u32,
}

/// A value for some bits of a register, to match or to set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bits {
    pub register: Register,
    pub value: u128,
    pub mask: u128,
}

/// Only this makes fields, and the crate does not compile if two of them overlap.
macro_rules! fields {
    ($($(#[$doc:meta])* $name:ident = $register:expr, $first:literal, $width:literal;)+) => {
        $($(#[$doc])* pub const $name: Field = Field { register: $register, first: $first, width: $width };)+
        const _: () = assert!(are_apart(&[$($name),+]), "two fields overlap");
    };
}

use Register::{Mark, Narrow, Wide};

fields! {
    /// It came by a pod's port, and not by the gateway.
    FROM_POD = Narrow(0), 0, 1;
    TO_POD = Narrow(0), 1, 1;
    NEEDS_SNAT = Narrow(0), 2, 1;
    /// The node made it.
    FROM_NODE = Narrow(0), 8, 1;
    /// The node or one of its pods made it, and no redirect skips it by its cgroup.
    REDIRECTABLE = Narrow(0), 9, 1;
    /// The node, or a pod anywhere in the cluster.
    INSIDE = Narrow(0), 10, 1;
    ENTRANCE = Narrow(0), 12, 3;
    REFUSAL = Narrow(0), 16, 4;
    OUTPUT_PORT = Narrow(1), 0, 16;
    /// Under affinity, which set of which Service port. Together they are the group's number.
    LOCAL_SET = Narrow(2), 0, 1;
    SERVICE_PORT = Narrow(2), 1, 31;
    ENDPOINT_V4 = Narrow(3), 0, 32;
    /// For ICMP, the type and the code.
    ENDPOINT_PORT = Narrow(4), 0, 16;
    SELECTION = Narrow(4), 16, 3;
    NODE_PORT_ADDRESS = Narrow(4), 19, 1;
    PROTOCOL = Narrow(4), 20, 8;
    SOURCE_RANGE = Narrow(4), 29, 2;
    /// Which of the tiers that share a table is being tried. It is zero between tables.
    TIER = Narrow(5), 0, 8;
    PEER_IDENTITY = Wide(2), 0, 128;
    ENDPOINT_V6 = Wide(3), 0, 128;

    CAME_FROM_POD = Mark, 0, 1;
    WENT_TO_POD = Mark, 1, 1;
    HAS_SNAT = Mark, 2, 1;
    TRANSLATED = Mark, 3, 1;
    /// Set with every commit, so a packet without it has no connection.
    ALLOWED = Mark, 4, 1;
}

/// The values of [`SELECTION`].
pub const TO_SELECT: Bits = SELECTION.is(1);
pub const SELECTED: Bits = SELECTION.is(2);
/// The values of [`SOURCE_RANGE`].
pub const IN_RANGE: Bits = SOURCE_RANGE.is(1);
pub const OUT_OF_RANGE: Bits = SOURCE_RANGE.is(2);
/// The values of [`ENTRANCE`] on which SNAT turns.
pub const BY_CLUSTER_IP: Bits = ENTRANCE.is(1);
pub const BY_EXTERNAL_CLUSTER: Bits = ENTRANCE.is(2);
pub const BY_EXTERNAL_LOCAL: Bits = ENTRANCE.is(3);

const fn are_apart(fields: &[Field]) -> bool {
    let mut pair = 0;
    while pair < fields.len() * fields.len() {
        let (i, j) = (pair / fields.len(), pair % fields.len());
        let (a, b) = (fields[i], fields[j]);
        let overlap = a.start() < b.start() + b.width && b.start() < a.start() + a.width;
        if (i != j && overlap) || a.first + a.width > a.register.width() {
            return false;
        }
        pair += 1;
    }
    true
}

impl Register {
    const fn width(self) -> u32 {
        if matches!(self, Wide(_)) { 128 } else { 32 }
    }
}

impl Field {
    /// Where it starts, with all registers laid end to end.
    const fn start(self) -> u32 {
        match self.register {
            // The first narrow register is the wide one's top, so only whole ones are simple.
            Wide(number) if self.width == 128 => 128 * number as u32,
            Wide(_) => 0,
            Narrow(number) => 32 * number as u32 + self.first,
            Mark => 32 * 16 + self.first,
        }
    }

    pub const fn is(self, value: u128) -> Bits {
        self.masked(value, u128::MAX)
    }

    pub const fn masked(self, value: u128, mask: u128) -> Bits {
        let mask = mask & (u128::MAX >> (128 - self.width));
        Bits {
            register: self.register,
            value: (value & mask) << self.first,
            mask: mask << self.first,
        }
    }

    /// Its byte at `index`, counted from the lowest.
    pub const fn byte(self, index: u32) -> Self {
        Self { register: self.register, first: self.first + 8 * index, width: 8 }
    }

    pub const fn on(self) -> Bits {
        self.is(1)
    }

    pub const fn off(self) -> Bits {
        self.is(0)
    }
}

/// Where a new connection is going: its backend's address, or else its own target.
pub fn endpoint_field(family: Family) -> Field {
    if family == Family::V4 { ENDPOINT_V4 } else { ENDPOINT_V6 }
}

pub fn endpoint(range: impl Into<IpNet>) -> Bits {
    let range = range.into();
    endpoint_field(Family::of(range.addr()))
        .masked(address_bits(range.addr()), address_bits(range.netmask()))
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.width {
            1 => write!(f, "{}[{}]", self.register, self.first),
            width if width == self.register.width() => write!(f, "{}[]", self.register),
            width => write!(f, "{}[{}..{}]", self.register, self.first, self.first + width - 1),
        }
    }
}

impl fmt::Display for Bits {
    /// The value and the mask, without the register.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mask.count_ones() == self.register.width() {
            true => write!(f, "{:#x}", self.value),
            false => write!(f, "{:#x}/{:#x}", self.value, self.mask),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overlap_is_found_within_a_register_and_beneath_a_wide_one() {
        let field = |register, first, width| Field { register, first, width };
        for (other, apart) in [
            (field(Narrow(4), 16, 1), true),
            (field(Narrow(4), 15, 2), false),
            (field(Narrow(5), 30, 3), false),
            (field(Wide(1), 0, 128), false),
            (field(Wide(2), 0, 128), true),
            (field(Mark, 0, 16), true),
        ] {
            assert_eq!(are_apart(&[ENDPOINT_PORT, other]), apart, "{other:?}");
        }
    }
}
