//! The maps' keys and values.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use weir_model::Protocol;

use super::constants::{CT_ESTABLISHED, NOT_AN_ADDRESS};

/// Defines the structs and, for the test that holds them to the header, a C assertion of each fact.
macro_rules! structs {
    ($($(#[$doc:meta])* $name:ident = $c:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            $(#[$doc])*
            #[repr(C)]
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
            pub struct $name { $(pub $field: $type),* }
        )*

        #[cfg(test)]
        pub fn struct_facts() -> Vec<String> {
            vec![$(
                format!("sizeof(struct {}) == {}", stringify!($c), size_of::<$name>()),
                $(format!(
                    "__builtin_offsetof(struct {0}, {1}) == {2} && sizeof(((struct {0} *)0)->{1}) == {3}",
                    stringify!($c), stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>(),
                ),)*
            )*]
        }
    };
}

/// An IPv6 address, or an IPv4 address that is v4-mapped.
pub type Addr = [u8; 16];
pub use weir_plan::Id;
/// A port, in network byte order.
pub type Port = [u8; 2];

structs! {
    /// A 5-tuple.
    Tuple = tuple { src: Addr, dst: Addr, sport: Port, dport: Port, protocol: u32 }
    /// The programs' settings.
    Settings = settings { node_cookie: u64, flags: u32, epoch: u32, unused: u32, first_snat_port: u16, snat_ports: u16 }
    /// A network device of the node.
    Device = device {
        snat_v4: Addr, snat_v6: Addr, peer_mac: [u8; 6], mac: [u8; 6],
        role: u8, l3_offset: u8, bridged: u8, short_cut: u8, peer_netns: u32, is_pod: u32, bridge: u32, pad: u32,
    }
    /// The key for which device has a MAC or link-local address on a bridge.
    ClaimKey = claim_key { addr: Addr, bridge: u32, is_mac: u32 }
    /// The address, port and protocol of a frontend.
    FrontendKey = frontend_key { addr: Addr, port: Port, protocol: u16, layer: u32 }
    /// A frontend of a Service or a redirect.
    Frontend = frontend { port: Id, sources: Id, backends: [u32; 2], affinity_seconds: u32, flags: u32 }
    /// The key of one backend in a Service port's set.
    SlotKey = slot_key { port: Id, set: u32, index: u32 }
    /// A backend's address and port, and the cgroup that its listener must be in.
    Backend = backend { addr: Addr, port: Port, cgroup_high: u16, cgroup_low: u32 }
    /// The key for whether a backend belongs to a Service port.
    MemberKey = member_key { port: Id, backend: Backend }
    /// A CIDR in one of the lists of a prefix trie.
    RangeKey = range_key { prefix_length: u32, list: Id, addr: Addr }
    /// The policy identity of a pod's address.
    Peer = peer { identity: Id, pod_uid_hash: u64 }
    /// The ids of a local pod's endpoint policy in each direction.
    EndpointPolicies = endpoint_policies { egress: Id, ingress: Id, flags: u64 }
    /// The key of a policy rule.
    RuleKey = rule_key { prefix_length: u32, policy: Id, identity: Id, protocol: u8, has_type: u8, port: Port }
    /// The value of a policy rule: a port table, or what is allowed.
    RuleValue = rule_value { decision: u32, port_table: Id }
    /// The window of one end of a TCP connection.
    TcpSender = tcp_sender { end: u32, acked: u32, limit: u32, scale: u16, known: u16 }
    /// A flow event for `weir monitor`.
    Observation = observation { client: Tuple, server: Tuple, client_device: u32, server_device: u32, enforced: u32, audited: u16, from_node: u16, policy_tag: u16, icmp: Port, rule: u32 }
    /// The conntrack entry of one connection.
    CtEntry = ct_entry {
        client: Tuple, server: Tuple, opened: u64, expires: u64, listener_cgroup: u64,
        client_device: u32, server_device: u32, client_isn: u32, server_isn: u32, epoch: u32, seed: u32,
        client_uid_hash: u32, server_uid_hash: u32, generation: u32, stray_syn: u8, netfilter_dnat: u8, is_second: u8, knows_icmp: u8, icmp_requests: u32,
        flipped: u8, translated: u8, from_node: u8, midstream: u8, short_cut: u8, snat: u8,
        state: u8, client_fin: u8, server_fin: u8, reset: u8, turns: u8, last_was_reply: u8,
        used: u64, tcp: [TcpSender; 2], client_hash: u32, pool_hash: u32, counted: u32,
        snat_port: u32, snat_device: u32, bound_device: u32,
        awaiting: u8, syn_from: u8, syn_scale: u8, unreplied: u8, finished: u8, aborted: u8, icmp: Port,
    }
    /// A record of a client that has reached its quota.
    Pressure = pressure { client: Addr, when: u64, client_device: u32, resource: u32, held: u32, pool_hash: u32 }
    /// The agent's request to `weir_task` to change one conntrack entry.
    Task = task { ethernet: [u64; 2], key: Tuple, expires: u64, action: u64 }
}

/// A value before and after the policy generation `since`. The C side has one such struct for each `T`.
#[repr(C, packed)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
pub struct Versions<T> {
    pub before: T,
    pub after: T,
    pub since: u64,
}

pub fn addr(address: IpAddr) -> Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
    .octets()
}

/// The inverse of [`addr`].
pub fn ip_of(address: Addr) -> IpAddr {
    Ipv6Addr::from(address).to_canonical()
}

pub fn socket_of(address: Addr, port: Port) -> SocketAddr {
    SocketAddr::new(ip_of(address), u16::from_be_bytes(port))
}

/// How a list holds a number in place of an address.
pub fn number_as_address(number: u64) -> IpAddr {
    bytemuck::cast::<_, Addr>([NOT_AN_ADDRESS, number]).into()
}

impl From<weir_plan::Backend> for Backend {
    fn from(weir_plan::Backend(address): weir_plan::Backend) -> Self {
        Self { addr: addr(address.ip()), port: address.port().to_be_bytes(), ..Self::default() }
    }
}

impl RangeKey {
    pub fn new(list: Id, range: IpNet) -> Self {
        let mapped = Ipv6Addr::BITS - u32::from(range.max_prefix_len());
        let prefix_length = 8 * size_of::<Id>() as u32 + mapped + u32::from(range.prefix_len());
        Self { prefix_length, list, addr: addr(range.network()) }
    }

    /// The prefix of a key of `regions`, where the list is the family's number.
    pub fn prefix(&self) -> IpNet {
        let length = self.prefix_length.saturating_sub(8 * size_of::<Id>() as u32) as u8;
        let address = Ipv6Addr::from(self.addr);
        let v4 = address.to_ipv4_mapped().filter(|_| self.list[0] == 4).zip(length.checked_sub(96));
        let (address, length) = v4
            .map_or((address.into(), length), |(address, length)| (IpAddr::from(address), length));
        IpNet::new(address, length).unwrap_or_default()
    }

    /// In one of the lists that have a number.
    pub fn numbered(list: u64, range: IpNet) -> Self {
        Self::new(bytemuck::cast([list, if range.addr().is_ipv4() { 4 } else { 6 }]), range)
    }
}

impl CtEntry {
    pub fn is_closed(&self) -> bool {
        self.reset | self.finished != 0
    }

    /// Whether it is a TCP connection that has been established, and not closed since.
    pub fn is_connection(&self) -> bool {
        self.client.is(Protocol::Tcp) && self.state == CT_ESTABLISHED && !self.is_closed()
    }
}

impl Tuple {
    pub fn source(&self) -> SocketAddr {
        socket_of(self.src, self.sport)
    }

    pub fn destination(&self) -> SocketAddr {
        socket_of(self.dst, self.dport)
    }

    pub fn is(&self, protocol: Protocol) -> bool {
        self.protocol == u32::from(protocol.number())
    }

    pub fn reversed(self) -> Self {
        Self { src: self.dst, dst: self.src, sport: self.dport, dport: self.sport, ..self }
    }

    /// The key that it shares with its reverse, and whether that is the reverse, as `sort_ends` has it.
    pub fn sorted(self) -> (Self, bool) {
        let rank = |address: Addr, port: Port| {
            let [first, second]: [u64; 2] = bytemuck::cast(address);
            (second, first, u16::from_ne_bytes(port))
        };
        let flipped = rank(self.src, self.sport) > rank(self.dst, self.dport);
        (if flipped { self.reversed() } else { self }, flipped)
    }
}
