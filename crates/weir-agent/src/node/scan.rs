//! Reads the node's links from netlink. `/sys` would not do: it may be another namespace's.

use std::collections::BTreeSet;
use std::io;
use std::time::Instant;

use ipnet::IpNet;
use weir_model::Family;
use weir_netlink::{Attributes, Message, Netlink};
use weir_plan::network::{Address, AddressState, Link, Links, Peer, Scope};

use super::roles::is_link_local;
use super::tunnel;

/// The eBPF datapath's veth pair, which is no part of the node that it serves.
const OWN_LINKS: [&str; 2] = ["weir-node", "weir-peer"];

/// A pod can give itself as many as it likes, and they go into maps that all pods share.
const MOST_EXTRA_ADDRESSES: usize = 32;

const IFA_TARGET_NETNSID: u16 = 10;
const IFLA_TARGET_NETNSID: u16 = 46;
const IFLA_BR_VLAN_FILTERING: u16 = 7;
const IFLA_BRPORT_ISOLATED: u16 = 33;
const IFLA_IPTUN_COLLECT_METADATA: u16 = 19;
const IFLA_VXLAN_GBP: u16 = 23;
const IFLA_VXLAN_COLLECT_METADATA: u16 = 25;
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_FORWARDING: u16 = 2;
const NETCONFA_IFINDEX_ALL: u32 = u32::MAX;

/// The node's links at one time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    pub links: Links,
    /// It shows all that had happened by then.
    pub begun: Option<Instant>,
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
    let qdiscs = netlink.list(libc::RTM_GETQDISC, &[0; 20], &[])?;
    // A clsact only holds filters, which may be the datapath's own.
    let real = |qdisc: &&Message| {
        !["noqueue", "noop", "clsact"].contains(&qdisc.attributes().text(libc::TCA_KIND).as_str())
    };
    let with_qdisc: BTreeSet<u32> =
        qdiscs.iter().filter(real).map(|qdisc| qdisc.number_at(4)).collect();

    let mut links = Links::new();
    for message in netlink.list(libc::RTM_GETLINK, &header::<16>(0), &[])? {
        let (index, attributes) = (message.number_at(4), message.attributes());
        let link = link(&message);
        let far_end =
            attributes.number(libc::IFLA_LINK_NETNSID).zip(attributes.number(libc::IFLA_LINK));
        // If that fails, the pod is on its way out, and its veth is about to follow.
        let peer = far_end.filter(|_| link.kind == "veth").map(|(namespace, index)| {
            peer(&netlink, namespace, index).unwrap_or(Peer { netns: namespace, ..Peer::default() })
        });
        if !OWN_LINKS.contains(&link.name.as_str()) {
            links.insert(index, Link { has_qdisc: with_qdisc.contains(&index), peer, ..link });
        }
    }
    for message in netlink.list(libc::RTM_GETADDR, &header::<8>(0), &[])? {
        if let Some(link) = links.get_mut(&message.number_at(4)) {
            link.addresses.extend(address(&message));
        }
    }
    note_forwarding(&netlink, &mut links)?;
    Ok(Snapshot { links, begun })
}

fn link(message: &Message) -> Link {
    let attributes = message.attributes();
    let info = Attributes(attributes.bytes(libc::IFLA_LINKINFO).unwrap_or_default());
    let [own, as_port] = [libc::IFLA_INFO_DATA, libc::IFLA_INFO_SLAVE_DATA]
        .map(|kind| Attributes(info.bytes(kind).unwrap_or_default()));
    // A flag is either an empty attribute or a byte.
    let is_set = |data: Attributes, flag| data.bytes(flag).is_some_and(|it| it.first() != Some(&0));
    let kind = info.text(libc::IFLA_INFO_KIND);
    let is_up = message.number_at(8) & libc::IFF_UP.cast_unsigned() != 0;
    let without_arp = (libc::IFF_NOARP | libc::IFF_LOOPBACK).cast_unsigned();
    Link {
        name: attributes.text(libc::IFLA_IFNAME),
        hardware: u16::from_ne_bytes([message.byte_at(2), message.byte_at(3)]),
        mac: mac(message),
        master: attributes.number(libc::IFLA_MASTER),
        needs_arp: message.number_at(8) & without_arp == 0,
        uses_metadata: match kind.as_str() {
            "vxlan" => is_set(own, IFLA_VXLAN_COLLECT_METADATA) || is_set(own, IFLA_VXLAN_GBP),
            "ipip" => is_set(own, IFLA_IPTUN_COLLECT_METADATA),
            _ => false,
        },
        filters_vlans: kind == "bridge" && is_set(own, IFLA_BR_VLAN_FILTERING),
        is_isolated: info.text(libc::IFLA_INFO_SLAVE_KIND) == "bridge"
            && is_set(as_port, IFLA_BRPORT_ISOLATED),
        tunnel: tunnel::of(&kind, own).filter(|_| is_up),
        kind,
        ..Link::default()
    }
}

fn mac(link: &Message) -> Option<[u8; 6]> {
    link.attributes().bytes(libc::IFLA_ADDRESS)?.try_into().ok()
}

fn address(message: &Message) -> Option<Address> {
    // On a point-to-point link `IFA_ADDRESS` is the other end's.
    let [local, on_link] =
        [libc::IFA_LOCAL, libc::IFA_ADDRESS].map(|kind| message.attributes().address(kind));
    let ip = local.or(on_link)?;
    let has = |flags: u32| u32::from(message.byte_at(2)) & flags != 0;
    let state = match Family::of(ip) {
        // IPv4 takes no notice of an address being deprecated.
        Family::V4 if has(libc::IFA_F_SECONDARY) => AddressState::Secondary,
        Family::V6 if has(libc::IFA_F_OPTIMISTIC | libc::IFA_F_HOMEADDRESS) => AddressState::Other,
        Family::V6 if has(libc::IFA_F_TENTATIVE) => AddressState::Tentative,
        Family::V6 if has(libc::IFA_F_DEPRECATED) => AddressState::Deprecated,
        Family::V4 | Family::V6 => AddressState::Preferred,
    };
    let scope = match message.byte_at(3) {
        libc::RT_SCOPE_UNIVERSE => Scope::Global,
        libc::RT_SCOPE_LINK.. => Scope::Local,
        _ => Scope::Site,
    };
    let subnet = IpNet::new(on_link.unwrap_or(ip), message.byte_at(1)).unwrap_or(ip.into());
    Some(Address { ip, subnet: subnet.trunc(), scope, state })
}

fn peer(netlink: &Netlink, namespace: u32, index: u32) -> io::Result<Peer> {
    let link = netlink.get(
        libc::RTM_GETLINK,
        &header::<16>(index),
        &[(IFLA_TARGET_NETNSID, namespace)],
    )?;
    let mut peer =
        Peer { netns: namespace, mac: mac(&link).unwrap_or_default(), ..Peer::default() };
    for message in
        netlink.list(libc::RTM_GETADDR, &header::<8>(0), &[(IFA_TARGET_NETNSID, namespace)])?
    {
        let Some(Address { ip, scope, .. }) = address(&message) else { continue };
        let list = match (message.number_at(4) == index, is_link_local(&ip)) {
            (true, true) => &mut peer.link_local_addresses,
            (true, false) if scope != Scope::Local => &mut peer.addresses,
            (_, false) if !ip.is_loopback() => &mut peer.other_addresses,
            _ => continue,
        };
        list.push(ip);
    }
    peer.link_local_addresses.truncate(MOST_EXTRA_ADDRESSES);
    peer.other_addresses.truncate(MOST_EXTRA_ADDRESSES);
    Ok(peer)
}

/// IPv4 forwards by the setting of the link that a packet came by, and IPv6 by that of `all`.
fn note_forwarding(netlink: &Netlink, links: &mut Links) -> io::Result<()> {
    netlink.each(libc::RTM_GETNETCONF, &[0; 4], |message| {
        let attributes = message.attributes();
        if attributes.number(NETCONFA_FORWARDING) != Some(0) {
            return;
        }
        match (i32::from(message.byte_at(0)), attributes.number(NETCONFA_IFINDEX)) {
            (libc::AF_INET, Some(index)) => {
                if let Some(link) = links.get_mut(&index) {
                    link.not_forwarding.push(Family::V4);
                }
            }
            (libc::AF_INET6, Some(NETCONFA_IFINDEX_ALL)) => {
                links.values_mut().for_each(|link| link.not_forwarding.push(Family::V6));
            }
            _ => {}
        }
    })
}
