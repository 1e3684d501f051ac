//! The tables that policy compiles to.
//!
//! An *endpoint policy* is the rules of one direction that some local pods have in common. An
//! *identity* is the peers that no such rule tells apart. Identities form a tree: an address
//! family, a CIDR in it, any pod in that CIDR, and the pods there that match certain selectors. An
//! identity has entries only for the ports where it differs from its parent, so a wide peer costs a
//! few. Those entries are a *port table*, which is stored once for all who have it.
//!
//! Each entry names the rule that decided it, by its *number* in the endpoint policy. The number is
//! split into a base, kept with the pointer to a port table, and an offset, kept in the table, so
//! that rules with the same ports still share one table. Zero names no rule.

use std::num::NonZeroU32;

use weir_model::{Family, PortRange, Traffic};

use crate::Id;

/// The endpoint policy that allows everything.
pub const OPEN: Id = [0; 16];
/// The endpoint policy that allows nothing. It has no rules, and a flow that finds no rule is
/// denied.
pub const CLOSED: Id = [0xff; 16];

/// The id of an identity. It follows from what the identity matches, so a restart finds the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IdentityId(pub Id);

impl IdentityId {
    /// What the entries of a port table have for their identity.
    pub const NONE: Self = Self([0; 16]);

    /// That of this node's own connections to its pods. It has no parent, and has entries only in
    /// endpoint policies whose [`NodeAccess`] is not free.
    pub const OWN_NODE: Self = Self(8u128.to_le_bytes());

    /// That of the addresses that are in no rule's CIDR.
    pub fn of_family(family: Family) -> Self {
        Self(if family == Family::V4 { 4u128 } else { 6 }.to_le_bytes())
    }

    /// That of any pod in this CIDR or family. The kernel derives it in the same way.
    pub fn any_pod(mut self) -> Self {
        self.0[0] ^= 1;
        self
    }
}

/// The entries under one key: a pointer to a port table, or the table itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rules {
    /// A port table, and the base that its entries' rule numbers count from.
    Table {
        id: Id,
        rule_base: u32,
    },
    Ports(Vec<PortRule>),
}

impl Rules {
    /// How many entries of a prefix tree they take.
    pub fn entries(&self) -> usize {
        let of = |rule: &PortRule| rule.ports.map_or(1, |span| span.prefixes().count());
        match self {
            Self::Table { .. } => 1,
            Self::Ports(rules) => rules.iter().map(of).sum(),
        }
    }
}

/// An inclusive range of [`Traffic::bits`]: ports, ICMP types and codes, or whole protocols.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span {
    pub first: u32,
    pub last: u32,
}

impl Span {
    /// Eight of the protocol, and 16 of the port or of the type and code.
    pub const BITS: u32 = 24;

    /// The fewest prefixes that cover it, each as its first value and its length.
    pub fn prefixes(self) -> impl Iterator<Item = (u32, u32)> {
        let (mut next, end) = (self.first, self.last + 1);
        std::iter::from_fn(move || {
            let free_bits = end.checked_sub(next)?.checked_ilog2()?.min(next.trailing_zeros());
            let prefix = (next, Self::BITS - free_bits);
            next += 1 << free_bits;
            Some(prefix)
        })
    }

    /// Whether it has any of the traffic of the IP protocol with this number.
    pub fn meets(self, protocol: u8) -> bool {
        (self.first >> 16..=self.last >> 16).contains(&protocol.into())
    }
}

impl From<PortRange> for Span {
    fn from((protocol, first, last): PortRange) -> Self {
        let [first, last] = [first, last].map(|port| Traffic::Port(protocol, port).bits());
        Self { first, last }
    }
}

/// One entry of a port table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortRule {
    /// `None` is all that the other rules leave.
    pub ports: Option<Span>,
    pub allowed: Allowed,
    /// With the table's base, the number of the rule that decides these ports.
    pub rule_offset: u32,
}

/// A verdict, with and without the audited policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Allowed {
    pub enforced: bool,
    /// With the audited policies in force as well.
    pub audited: bool,
}

/// The rule that a datapath reports as having decided a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleRef {
    /// The [`tag`](Self::tag) of the endpoint policy that was in force.
    pub endpoint_policy: u16,
    /// The rule's number in it.
    pub number: NonZeroU32,
}

impl RuleRef {
    /// The low 16 bits of an id. They only have to tell a pod's endpoint policy from its last few.
    pub fn tag([low, high, ..]: Id) -> u16 {
        u16::from_le_bytes([low, high])
    }
}

/// The entry for a pod's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PodPeer {
    pub identity: IdentityId,
    /// Tells the pod from the next to get its address. Never zero.
    pub pod_uid_hash: u32,
}

/// The policy that applies at one pod's veth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VethPolicy {
    pub egress: Side,
    pub ingress: Side,
    /// Drop what comes from an address that is not its own.
    pub check_source: bool,
}

/// The policy of one direction of a veth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Side {
    pub endpoint_policy: Id,
    /// It may refuse something, so what cannot be evaluated must not pass.
    pub restricts: bool,
    /// A pod that is missing from the tables could gain by it, as by a rule that denies or passes.
    pub needs_every_pod: bool,
    pub node_access: NodeAccess,
}

/// Whether any rule has a say in the connections from a pod's own node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeAccess {
    #[default]
    Free,
    /// Only audited rules do.
    Audited,
    Restricted,
}

impl Side {
    /// It allows nothing but what comes from the pod's own node.
    pub const CLOSED: Self = Self {
        endpoint_policy: CLOSED,
        restricts: true,
        needs_every_pod: false,
        node_access: NodeAccess::Free,
    };

    /// What stands for it when its rules cannot be had. It refuses all of whoever they restrict.
    pub fn failed_closed(self) -> Self {
        match (self.restricts, self.node_access) {
            (false, _) => Self::default(),
            (true, NodeAccess::Free | NodeAccess::Audited) => Self::CLOSED,
            (true, node_access @ NodeAccess::Restricted) => Self { node_access, ..Self::CLOSED },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Span;

    #[test]
    fn a_range_of_ports_or_protocols_is_a_few_prefixes() {
        for (first, last, want) in [
            (80, 80, &[(80, 24)][..]),
            (0, 65_535, &[(0, 8)]),
            (7, 16, &[(7, 24), (8, 21), (16, 24)]),
            (32_768, 65_535, &[(32_768, 9)]),
            (0x7f_ff00, 0xff_ffff, &[(0x7f_ff00, 16), (0x80_0000, 1)]),
        ] {
            assert_eq!(Vec::from_iter(Span { first, last }.prefixes()), want);
        }
        assert_eq!(Span { first: 1, last: 65_534 }.prefixes().count(), 30);
    }
}
