//! The node's links, routes, routing rules and IPsec policies, as the kernel lists them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use weir_model::Family;

/// The node's links, by index.
pub type Links = BTreeMap<u32, Link>;

/// One network interface, whether or not the datapath serves it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub name: String,
    /// `veth`, `bridge` and so on. Empty for hardware.
    pub kind: String,
    /// An `ARPHRD_` number.
    pub hardware: u16,
    pub mac: Option<[u8; 6]>,
    pub master: Option<u32>,
    /// In the kernel's order.
    pub addresses: Vec<Address>,
    pub has_qdisc: bool,
    /// It finds its neighbours by ARP or neighbour discovery.
    pub needs_arp: bool,
    /// A tunnel that takes its outer header from each packet's route or mark.
    pub uses_metadata: bool,
    /// A bridge with `vlan_filtering`.
    pub filters_vlans: bool,
    /// A bridge's port that may not talk to the other isolated ones.
    pub is_isolated: bool,
    /// The families in which what arrives by it is not forwarded.
    pub not_forwarding: Vec<Family>,
    /// The far end of a veth that leads to another namespace.
    pub peer: Option<Peer>,
    /// If it is up, and unwraps what anybody sends to it.
    pub tunnel: Option<Tunnel>,
}

/// What a tunnel device listens to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tunnel {
    pub ports: Vec<TunnelPort>,
    pub local: Option<IpAddr>,
    pub remote: Option<IpAddr>,
}

/// An IP protocol, and for UDP a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TunnelPort {
    pub protocol: u8,
    pub port: u16,
}

/// One address of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub ip: IpAddr,
    /// What it puts on the link: its subnet, or the other end of a point-to-point link.
    pub subnet: IpNet,
    pub scope: Scope,
    pub state: AddressState,
}

/// How far an address is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Global,
    Site,
    /// On its link or its host alone.
    Local,
}

/// What the kernel's choice of a source address makes of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressState {
    Preferred,
    /// IPv4: the link has an earlier address in the same subnet.
    Secondary,
    /// IPv6: taken only for want of another.
    Deprecated,
    /// IPv6: still being checked for duplicates, and not taken meanwhile.
    Tentative,
    /// IPv6: optimistic, or a mobile node's home address, which sysctls rank.
    Other,
}

/// The far end of a veth.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    /// The id that the node has for its network namespace.
    pub netns: u32,
    pub mac: [u8; 6],
    /// Those that are valid beyond its link.
    pub addresses: Vec<IpAddr>,
    pub link_local_addresses: Vec<IpAddr>,
    /// Those of the other links in its namespace.
    pub other_addresses: Vec<IpAddr>,
}

/// All that decides where the node's stack sends a packet, and whether it encrypts it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routing {
    pub routes: Routes,
    /// Without the kernel's default ones.
    pub rules: Vec<RoutingRule>,
    pub ipsec: Ipsec,
    /// By link: the `onlink` and link-local gateways, and where `encap` routes and forwarding entries lead.
    pub far_ends: BTreeSet<(u32, IpAddr)>,
    /// Why this may be out of date, if it may.
    pub error: Option<String>,
}

/// A rule of `ip rule`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoutingRule {
    pub priority: u32,
    pub reads_mark: bool,
}

/// The xfrm policies, without those of single sockets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ipsec {
    /// There is a policy, or a default that blocks, in some direction.
    pub has_policies: bool,
    /// The destinations that those for outgoing packets select.
    pub destinations: Vec<IpNet>,
}

/// One next hop of one route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub destination: IpNet,
    pub table: u32,
    pub metric: u32,
    pub kind: RouteKind,
    /// Zero if it names none.
    pub link: u32,
    pub has_gateway: bool,
    pub has_encap: bool,
    /// It holds only for some sources, or for one TOS.
    pub is_conditional: bool,
    /// The kernel made it for an address.
    pub is_automatic: bool,
}

/// What a route does with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RouteKind {
    Unicast,
    Local,
    /// Blackhole, broadcast and the rest.
    Other,
}

impl Route {
    pub const DEFAULT_TABLE: u32 = 253;
    pub const MAIN_TABLE: u32 = 254;
    pub const LOCAL_TABLE: u32 = 255;

    /// The one address that it is for, if it is a host route.
    pub fn host(&self) -> Option<IpAddr> {
        let to = self.destination;
        (to.prefix_len() == to.max_prefix_len()).then(|| to.addr())
    }
}

/// The routes of all tables, sorted so that a look-up need not visit them all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routes(Vec<Route>);

impl FromIterator<Route> for Routes {
    fn from_iter<I: IntoIterator<Item = Route>>(routes: I) -> Self {
        let mut routes = Vec::from_iter(routes);
        routes.sort_unstable();
        routes.shrink_to_fit();
        Self(routes)
    }
}

impl Routes {
    pub fn iter(&self) -> impl Iterator<Item = &Route> + Clone {
        self.0.iter()
    }

    /// Makes `hops` the routes that have the destination, the table and the metric of `like`.
    pub fn replace(&mut self, like: &Route, mut hops: Vec<Route>) {
        let key = |it: &Route| (it.destination, it.table, it.metric);
        let start = self.0.partition_point(|it| key(it) < key(like));
        let end = self.0.partition_point(|it| key(it) <= key(like));
        hops.sort_unstable();
        self.0.splice(start..end, hops);
    }

    pub fn retain(&mut self, keep: impl FnMut(&Route) -> bool) {
        self.0.retain(keep);
    }

    /// Those of `table` for exactly `destination`, lowest metric first.
    pub fn exactly(&self, destination: IpNet, table: u32) -> &[Route] {
        let (wanted, key) = ((destination, table), |it: &Route| (it.destination, it.table));
        let rest = &self.0[self.0.partition_point(|it| key(it) < wanted)..];
        &rest[..rest.partition_point(|it| key(it) == wanted)]
    }

    /// The next hops that a packet for `address` may get under the kernel's default rules.
    pub fn lookup(&self, address: IpAddr) -> impl Iterator<Item = &Route> {
        let prefixes = || std::iter::successors(Some(IpNet::from(address)), IpNet::supernet);
        let found = [Route::LOCAL_TABLE, Route::MAIN_TABLE, Route::DEFAULT_TABLE]
            .into_iter()
            .flat_map(|table| prefixes().map(move |prefix| self.exactly(prefix, table)))
            .find(|routes| !routes.is_empty())
            .unwrap_or_default();
        let best = found.first().map(|route| route.metric);
        found.iter().filter(move |route| route.is_conditional || Some(route.metric) == best)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// A route of the main table with no gateway.
    pub fn route(destination: &str, link: u32) -> Route {
        Route {
            destination: destination.parse().unwrap(),
            table: Route::MAIN_TABLE,
            metric: 0,
            kind: RouteKind::Unicast,
            link,
            has_gateway: false,
            has_encap: false,
            is_conditional: false,
            is_automatic: false,
        }
    }

    #[test]
    fn a_lookup_goes_by_table_then_prefix_then_metric() {
        let routes = Routes::from_iter([
            route("0.0.0.0/0", 1),
            route("10.0.0.0/8", 2),
            Route { metric: 5, ..route("10.0.0.0/8", 3) },
            route("10.1.0.0/16", 4),
            route("10.1.0.0/16", 5),
            Route { table: 52, ..route("10.2.0.0/16", 6) },
            Route { table: Route::LOCAL_TABLE, ..route("10.3.0.0/16", 7) },
            route("10.3.0.1/32", 8),
        ]);
        for (case, address, want) in [
            ("the default", "192.0.2.1", &[1][..]),
            ("the lower metric", "10.0.0.1", &[2]),
            ("every hop", "10.1.0.1", &[4, 5]),
            ("no rule leads to another table", "10.2.0.1", &[2]),
            ("the local table first", "10.3.0.1", &[7]),
            ("another family", "fd00::1", &[]),
        ] {
            let links = Vec::from_iter(routes.lookup(address.parse().unwrap()).map(|it| it.link));
            assert_eq!(links, want, "{case}");
        }
    }
}
