//! The node device: a veth by which the node's own packets to Services enter the stack again, and to
//! which their replies are routed. A veth, because every CNI's node has that module.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use weir_model::Family;
use weir_netlink::{Message, Netlink, attribute, nested, number_at, string};

use super::expr::octets;
use crate::layout::{NODE_DEVICE_MAC, RESERVED_V4, RESERVED_V6};

pub const NAME: &str = "weir-node";
/// No packet is meant for it. It is only there to give the other its carrier.
const PEER: &str = "weir-peer";
/// It stands for no wire, and so never makes a packet too large.
const MTU: u32 = 65_535;
/// Of the reserved addresses.
const HOST_BITS: u8 = 3;

const VETH_INFO_PEER: u16 = 1;
const IFLA_INET_CONF: u16 = 1;
const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
const IN6_ADDR_GEN_MODE_NONE: u8 = 1;
/// `forwarding`, a loose `rp_filter` and `accept_local`, the last two for packets that keep the node's
/// address as their source. Netlink sets them even where `/proc/sys` is read-only.
const IPV4_SETTINGS: [(u16, u32); 3] = [(1, 1), (8, 2), (23, 1)];
const FLAGS: u32 = (libc::IFF_UP | libc::IFF_NOARP) as u32;
const CREATE: u16 = (libc::NLM_F_CREATE | libc::NLM_F_EXCL) as u16;

/// One of Weir's own addresses.
pub fn reserved(family: Family, host: u32) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::from(RESERVED_V4 | host).into(),
        Family::V6 => Ipv6Addr::from(u128::from(RESERVED_V6) << 64 | u128::from(host)).into(),
    }
}

fn mac() -> [u8; 6] {
    let [_, _, mac @ ..] = NODE_DEVICE_MAC.to_be_bytes();
    mac
}

/// `struct ifinfomsg`, which sets `flags` and leaves the others.
fn link_header(flags: u32) -> [u8; 16] {
    bytemuck::cast([0, 0, flags, flags])
}

fn find(netlink: &Netlink, name: &str) -> io::Result<Message> {
    netlink.get_by(libc::RTM_GETLINK, &link_header(0), &string(libc::IFLA_IFNAME, name))
}

fn set(netlink: &Netlink, name: &str, flags: u32, attributes: &[u8]) -> io::Result<()> {
    let attributes = [&string(libc::IFLA_IFNAME, name), attributes].concat();
    netlink.change(libc::RTM_SETLINK, 0, &link_header(flags), &attributes)
}

/// Passes over the errors that mean that there is nothing to do.
fn unless(codes: &[i32], outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.raw_os_error().is_some_and(|code| codes.contains(&code)) => Ok(()),
        outcome => outcome,
    }
}

fn create(netlink: &Netlink) -> io::Result<()> {
    let peer = [&link_header(0)[..], &string(libc::IFLA_IFNAME, PEER)].concat();
    let info = [
        string(libc::IFLA_INFO_KIND, "veth"),
        nested(libc::IFLA_INFO_DATA, &[attribute(VETH_INFO_PEER, &peer)]),
    ];
    let attributes = [
        string(libc::IFLA_IFNAME, NAME),
        attribute(libc::IFLA_ADDRESS, &mac()),
        nested(libc::IFLA_LINKINFO, &info),
    ];
    netlink.change(libc::RTM_NEWLINK, CREATE, &link_header(0), &attributes.concat())?;
    // With no link-local address, neither end speaks by itself.
    let mode = attribute(IFLA_INET6_ADDR_GEN_MODE, &[IN6_ADDR_GEN_MODE_NONE]);
    let silent = nested(libc::IFLA_AF_SPEC, &[nested(libc::AF_INET6 as u16, &[mode])]);
    [NAME, PEER]
        .into_iter()
        .try_for_each(|name| unless(&[libc::EAFNOSUPPORT], set(netlink, name, 0, &silent)))
}

fn is_up(link: &Message) -> bool {
    link.number_at(8) & FLAGS == FLAGS
}

/// udev applies the node's own sysctls to each new device, some time after it is made.
fn is_as_wanted(link: &Message) -> bool {
    let attributes = link.attributes();
    let ipv4 = attributes.nested(libc::IFLA_AF_SPEC).nested(libc::AF_INET as u16);
    let settings = ipv4.bytes(IFLA_INET_CONF).unwrap_or_default();
    is_up(link)
        && attributes.number(libc::IFLA_MTU) == Some(MTU)
        && attributes.bytes(libc::IFLA_ADDRESS) == Some(&mac())
        && IPV4_SETTINGS.iter().all(|&(at, to)| number_at(settings, 4 * usize::from(at - 1)) == to)
}

fn configure(netlink: &Netlink) -> io::Result<()> {
    let settings = IPV4_SETTINGS.map(|(at, to)| attribute(at, &to.to_ne_bytes()));
    let ipv4 = nested(libc::AF_INET as u16, &[nested(IFLA_INET_CONF, &settings)]);
    let attributes = [
        attribute(libc::IFLA_MTU, &MTU.to_ne_bytes()),
        attribute(libc::IFLA_ADDRESS, &mac()),
        nested(libc::IFLA_AF_SPEC, &[ipv4]),
    ];
    set(netlink, NAME, FLAGS, &attributes.concat())
}

/// `rp_filter` is strict on a device with no address, whatever it is set to. This one has the scope
/// of its link, so that nothing takes it for a source elsewhere.
fn add_address(netlink: &Netlink, index: u32) -> io::Result<()> {
    let header = [[libc::AF_INET as u8, 32, 0, libc::RT_SCOPE_LINK], index.to_ne_bytes()].concat();
    let address = attribute(libc::IFA_LOCAL, &octets(reserved(Family::V4, 1)));
    unless(&[libc::EEXIST], netlink.change(libc::RTM_NEWADDR, CREATE, &header, &address))
}

/// In the local table, which comes before any rule that routes a pod's packets by their source.
fn add_route(netlink: &Netlink, index: u32, family: Family) -> io::Result<()> {
    let (number, bits) =
        if family == Family::V4 { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
    let what = [libc::RT_TABLE_LOCAL, libc::RTPROT_STATIC, libc::RT_SCOPE_LINK, libc::RTN_UNICAST];
    let header = [[number as u8, bits - HOST_BITS, 0, 0], what, [0; 4]].concat();
    let attributes = [
        attribute(libc::RTA_DST, &octets(reserved(family, 0))),
        attribute(libc::RTA_OIF, &index.to_ne_bytes()),
    ];
    // The last two are a node that has IPv6 switched off, or is built without it.
    unless(
        &[libc::EEXIST, libc::EACCES, libc::EOPNOTSUPP],
        netlink.change(libc::RTM_NEWROUTE, CREATE, &header, &attributes.concat()),
    )
}

/// Makes what is missing, and gives the device's index. It changes nothing that is right, since the
/// kernel's announcement of that would bring on another call.
pub fn ensure() -> io::Result<u32> {
    let netlink = Netlink::open(libc::NETLINK_ROUTE)?;
    let link =
        find(&netlink, NAME).or_else(|_| create(&netlink).and_then(|()| find(&netlink, NAME)))?;
    if !is_up(&find(&netlink, PEER)?) {
        set(&netlink, PEER, FLAGS, &[])?;
    }
    if !is_as_wanted(&link) {
        configure(&netlink)?;
    }
    let index = link.number_at(4);
    add_address(&netlink, index)?;
    Family::ALL.into_iter().try_for_each(|family| add_route(&netlink, index, family))?;
    Ok(index)
}

/// Its peer, address and routes go with it.
pub fn remove() -> io::Result<()> {
    let (netlink, name) = (Netlink::open(libc::NETLINK_ROUTE)?, string(libc::IFLA_IFNAME, NAME));
    unless(&[libc::ENODEV], netlink.change(libc::RTM_DELLINK, 0, &link_header(0), &name))
}
