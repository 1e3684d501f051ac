//! Reads the node's links from netlink. `/sys` would not do: it may be another namespace's.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::time::Instant;

use weir_netlink::{Attributes, Message, Netlink, number_at};

const IFA_TARGET_NETNSID: u16 = 10;
const IFLA_TARGET_NETNSID: u16 = 46;
const XFRM_MSG_GETSPDINFO: u16 = 0x25;
const XFRMA_SPD_INFO: u16 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// By index.
    pub links: BTreeMap<u32, Link>,
    /// The node has IPsec policies, which only its stack applies.
    pub ipsec: bool,
    /// It shows all that had happened by then.
    pub begun: Option<Instant>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub name: String,
    /// `veth`, `bridge` and so on. Empty for hardware.
    pub kind: String,
    /// An `ARPHRD_` number.
    pub hardware: u16,
    pub mac: Option<[u8; 6]>,
    pub master: Option<u32>,
    pub addresses: Vec<Address>,
    pub has_default_route: bool,
    pub has_qdisc: bool,
    /// The far end of a veth that leads to another namespace.
    pub peer: Option<Peer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub ip: IpAddr,
    /// Not limited to its link or its host.
    pub global: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peer {
    pub netns: u32,
    pub mac: [u8; 6],
    pub addresses: Vec<Address>,
}

/// A request's header of `N` bytes that names a link. Links and addresses have its index in one place.
fn header<const N: usize>(index: u32) -> [u8; N] {
    let mut header = [0; N];
    header[4..8].copy_from_slice(&index.to_ne_bytes());
    header
}

pub fn scan() -> io::Result<Snapshot> {
    let begun = Some(Instant::now());
    let netlink = Netlink::open(libc::NETLINK_ROUTE)?;
    let defaults = default_routes(&netlink)?;
    let qdiscs = netlink.list(libc::RTM_GETQDISC, &[0; 20], &[])?;
    // A clsact only holds filters, which may be the datapath's own.
    let real = |qdisc: &&Message| {
        !["noqueue", "noop", "clsact"].contains(&qdisc.attributes().text(libc::TCA_KIND).as_str())
    };
    let with_qdisc: BTreeSet<u32> =
        qdiscs.iter().filter(real).map(|qdisc| qdisc.number_at(4)).collect();

    let mut links = BTreeMap::new();
    for message in netlink.list(libc::RTM_GETLINK, &header::<16>(0), &[])? {
        let (index, attributes) = (message.number_at(4), message.attributes());
        let kind = Attributes(attributes.bytes(libc::IFLA_LINKINFO).unwrap_or_default())
            .text(libc::IFLA_INFO_KIND);
        let far_end =
            attributes.number(libc::IFLA_LINK_NETNSID).zip(attributes.number(libc::IFLA_LINK));
        // If that fails, the pod is on its way out, and its veth is about to follow.
        let peer = far_end.filter(|_| kind == "veth").map(|(namespace, index)| {
            peer(&netlink, namespace, index).unwrap_or(Peer { netns: namespace, ..Peer::default() })
        });
        let link = Link {
            name: attributes.text(libc::IFLA_IFNAME),
            kind,
            hardware: u16::from_ne_bytes([message.byte_at(2), message.byte_at(3)]),
            mac: mac(&message),
            master: attributes.number(libc::IFLA_MASTER),
            addresses: Vec::new(),
            has_default_route: defaults.contains(&index),
            has_qdisc: with_qdisc.contains(&index),
            peer,
        };
        links.insert(index, link);
    }
    for message in netlink.list(libc::RTM_GETADDR, &header::<8>(0), &[])? {
        if let Some(link) = links.get_mut(&message.number_at(4)) {
            link.addresses.extend(address(&message));
        }
    }
    // A kernel without IPsec has no such socket.
    Ok(Snapshot { links, ipsec: has_ipsec_policies().unwrap_or(false), begun })
}

fn mac(link: &Message) -> Option<[u8; 6]> {
    link.attributes().bytes(libc::IFLA_ADDRESS)?.try_into().ok()
}

fn address(message: &Message) -> Option<Address> {
    // On a point-to-point link `IFA_ADDRESS` is the other end's.
    let ip = message
        .attributes()
        .address(libc::IFA_LOCAL)
        .or(message.attributes().address(libc::IFA_ADDRESS))?;
    Some(Address { ip, global: message.byte_at(3) < libc::RT_SCOPE_LINK })
}

fn peer(netlink: &Netlink, namespace: u32, index: u32) -> io::Result<Peer> {
    let link = netlink.get(
        libc::RTM_GETLINK,
        &header::<16>(index),
        &[(IFLA_TARGET_NETNSID, namespace)],
    )?;
    let addresses =
        netlink.list(libc::RTM_GETADDR, &header::<8>(index), &[(IFA_TARGET_NETNSID, namespace)])?;
    Ok(Peer {
        netns: namespace,
        mac: mac(&link).unwrap_or_default(),
        addresses: addresses.iter().filter_map(address).collect(),
    })
}

/// The links that the main table's default routes lead through.
fn default_routes(netlink: &Netlink) -> io::Result<BTreeSet<u32>> {
    let mut links = BTreeSet::new();
    for route in netlink.list(libc::RTM_GETROUTE, &[0; 12], &[])? {
        let (prefix_length, table) = (route.byte_at(1), route.byte_at(4));
        if prefix_length == 0 && table == libc::RT_TABLE_MAIN {
            links.extend(route.attributes().number(libc::RTA_OIF));
            // Each hop starts with its length, and has its link's index in the second word.
            let mut hops = route.attributes().bytes(libc::RTA_MULTIPATH).unwrap_or_default();
            while let [low, high, ..] = hops {
                links.insert(number_at(hops, 4));
                hops = hops
                    .get(usize::from(u16::from_ne_bytes([*low, *high])).max(8)..)
                    .unwrap_or_default();
            }
        }
    }
    Ok(links)
}

fn has_ipsec_policies() -> io::Result<bool> {
    let answer = Netlink::open(libc::NETLINK_XFRM)?.get(XFRM_MSG_GETSPDINFO, &[0; 4], &[])?;
    let counts = answer.attributes().bytes(XFRMA_SPD_INFO).unwrap_or_default();
    // Of policies for input, output and forwarding.
    Ok([0, 4, 8].into_iter().any(|offset| number_at(counts, offset) > 0))
}
