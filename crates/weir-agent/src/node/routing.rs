//! Reads the node's routing rules, IPsec policies and VXLAN peers.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use weir_netlink::{Message, Netlink};
use weir_plan::network::{Ipsec, Route, Routing, RoutingRule};

use super::routes::RouteTable;

const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
const FRA_TABLE: u16 = 15;
const FRA_FWMASK: u16 = 16;
const FRA_PAD: u16 = 18;
const FRA_PROTOCOL: u16 = 21;
/// Well above the last that any kernel has.
const FRA_LIMIT: u16 = 64;
const FR_ACT_TO_TBL: u8 = 1;
const DEFAULT_RULES: [(u32, u32); 3] =
    [(0, Route::LOCAL_TABLE), (32766, Route::MAIN_TABLE), (32767, Route::DEFAULT_TABLE)];

const XFRM_MSG_GETPOLICY: u16 = 0x15;
const XFRM_MSG_GETDEFAULT: u16 = 0x28;
const XFRM_POLICY_OUT: u8 = 1;
/// Higher directions are those of single sockets' policies.
const XFRM_POLICY_FWD: u8 = 2;
const XFRM_USERPOLICY_BLOCK: u8 = 1;
/// Offsets in `xfrm_userpolicy_info`, which starts with the selector's destination.
const POLICY_FAMILY: usize = 40;
const POLICY_PREFIX_LENGTH: usize = 42;
const POLICY_DIRECTION: usize = 160;

/// Adds the rest to the routes, which alone are indispensable: they tell an uplink from a pod's veth.
pub fn read(table: &RouteTable) -> io::Result<Routing> {
    let netlink = Netlink::open(libc::NETLINK_ROUTE)?;
    let mut far_ends = forwarding_entries(&netlink)?;
    far_ends.extend(&table.far_ends);
    let (routes, rules, ipsec) = (table.routes.clone(), rules(&netlink), ipsec());
    let errors =
        [("routing rules", rules.as_ref().err()), ("IPsec policies", ipsec.as_ref().err())];
    let error = errors
        .into_iter()
        .find_map(|(what, error)| Some(format!("cannot read the node's {what}: {}", error?)));
    Ok(Routing {
        routes,
        rules: rules.unwrap_or_default(),
        ipsec: ipsec.unwrap_or_default(),
        far_ends,
        error,
    })
}

/// The unspecified address of a family, if that is IPv4 or IPv6.
pub fn unspecified(family: impl Into<i32>) -> Option<IpAddr> {
    match family.into() {
        libc::AF_INET => Some(Ipv4Addr::UNSPECIFIED.into()),
        libc::AF_INET6 => Some(Ipv6Addr::UNSPECIFIED.into()),
        _ => None,
    }
}

/// Where each VXLAN device sends its frames.
fn forwarding_entries(netlink: &Netlink) -> io::Result<BTreeSet<(u32, IpAddr)>> {
    let (mut header, mut entries) = ([0; 12], BTreeSet::new());
    header[0] = libc::AF_BRIDGE as u8;
    netlink.each(libc::RTM_GETNEIGH, &header, |entry| {
        entries
            .extend(entry.attributes().address(libc::NDA_DST).map(|it| (entry.number_at(4), it)));
    })?;
    Ok(entries)
}

fn rules(netlink: &Netlink) -> io::Result<Vec<RoutingRule>> {
    match netlink.list(libc::RTM_GETRULE, &[0; 12], &[]) {
        // A kernel with one routing table.
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(Vec::new()),
        rules => Ok(rules?.iter().filter_map(unusual_rule).collect()),
    }
}

fn unusual_rule(message: &Message) -> Option<RoutingRule> {
    // Multicast routing has rules of its own.
    unspecified(message.byte_at(0))?;
    let attributes = message.attributes();
    let priority = attributes.number(FRA_PRIORITY).unwrap_or(0);
    let table = attributes.number(FRA_TABLE).unwrap_or(message.byte_at(4).into());
    // Any attribute that a later kernel adds is taken for a selector.
    let selects = |kind| match kind {
        FRA_PRIORITY | FRA_TABLE | FRA_PAD | FRA_PROTOCOL => false,
        FRA_SUPPRESS_PREFIXLEN => attributes.number(kind).is_some_and(|it| it != u32::MAX),
        _ => attributes.bytes(kind).is_some(),
    };
    let (tos, action, flags) = (message.byte_at(3), message.byte_at(7), message.number_at(8));
    let is_default = DEFAULT_RULES.contains(&(priority, table))
        && (tos, action, flags) == (0, FR_ACT_TO_TBL, 0)
        && !(1..FRA_LIMIT).any(selects);
    let reads_mark = selects(FRA_FWMARK) || selects(FRA_FWMASK);
    (!is_default).then_some(RoutingRule { priority, reads_mark })
}

fn ipsec() -> io::Result<Ipsec> {
    let mut ipsec = Ipsec::default();
    let netlink = match Netlink::open(libc::NETLINK_XFRM) {
        // A kernel without IPsec.
        Err(error) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => return Ok(ipsec),
        netlink => netlink?,
    };
    let everywhere = || [libc::AF_INET, libc::AF_INET6].into_iter().filter_map(unspecified);
    let everywhere = || everywhere().flat_map(|address| IpNet::new(address, 0));
    netlink.each(XFRM_MSG_GETPOLICY, &[], |policy| {
        let direction = policy.byte_at(POLICY_DIRECTION);
        ipsec.has_policies |= direction <= XFRM_POLICY_FWD;
        match (direction, selected_destination(&policy)) {
            (XFRM_POLICY_OUT, Some(range)) => ipsec.destinations.push(range),
            (XFRM_POLICY_OUT, None) => ipsec.destinations.extend(everywhere()),
            _ => {}
        }
    })?;
    let [input, forward, output] = match netlink.get(XFRM_MSG_GETDEFAULT, &[0; 4], &[]) {
        // A kernel whose defaults always accept.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => [false; 3],
        Err(error) => return Err(error),
        Ok(defaults) => [0, 1, 2].map(|at| defaults.byte_at(at) == XFRM_USERPOLICY_BLOCK),
    };
    ipsec.has_policies |= input || forward || output;
    ipsec.destinations.extend(everywhere().filter(|_| output));
    Ok(ipsec)
}

fn selected_destination(policy: &Message) -> Option<IpNet> {
    let family = [POLICY_FAMILY, POLICY_FAMILY + 1].map(|at| policy.byte_at(at));
    let address = match unspecified(u16::from_ne_bytes(family))? {
        IpAddr::V4(_) => IpAddr::from(std::array::from_fn::<_, 4, _>(|at| policy.byte_at(at))),
        IpAddr::V6(_) => IpAddr::from(std::array::from_fn::<_, 16, _>(|at| policy.byte_at(at))),
    };
    Some(IpNet::new(address, policy.byte_at(POLICY_PREFIX_LENGTH)).ok()?.trunc())
}
