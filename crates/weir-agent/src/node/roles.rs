//! Decides what each link is to weir.

use std::net::IpAddr;

use weir_model::{Family, Node};
use weir_plan::{Blocker, Device, NodeFacts, Role};

use super::scan::{Address, Link, Snapshot};

/// The kinds of hardware whose packets start at the IP header.
const HEADERLESS: [u16; 8] = [
    libc::ARPHRD_NONE,
    libc::ARPHRD_PPP,
    libc::ARPHRD_TUNNEL,
    libc::ARPHRD_TUNNEL6,
    libc::ARPHRD_SIT,
    libc::ARPHRD_IPGRE,
    ARPHRD_IP6GRE,
    ARPHRD_RAWIP,
];
const ARPHRD_RAWIP: u16 = 519;
const ARPHRD_IP6GRE: u16 = 823;

/// If `switched`, the ports of Open vSwitch's kernel datapath are devices like any other.
pub fn facts(snapshot: &Snapshot, node: Option<&Node>, switched: bool) -> NodeFacts {
    let all = snapshot.links.values().flat_map(|link| &link.addresses);
    let stated: Vec<IpAddr> = node
        .iter()
        .flat_map(|node| node.internal_ips.iter().chain(&node.external_ips))
        .copied()
        .collect();
    // Each veth brings one of these, which would make every pod's start a change of the node.
    let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    let addresses = all
        .map(|address| address.ip)
        .filter(|ip| !is_link_local(ip))
        .collect::<std::collections::BTreeSet<_>>();

    // For a link with no address of its own: the Node's, else the default route's, else any.
    let held = stated.iter().copied().filter(|ip| addresses.contains(ip));
    let on_default_route = snapshot
        .links
        .values()
        .filter(|link| link.has_default_route)
        .flat_map(|link| global(&link.addresses));
    let anywhere = snapshot.links.values().flat_map(|link| global(&link.addresses));
    let fallback: Vec<IpAddr> = one_of_each(held.chain(on_default_route).chain(anywhere));

    let devices = snapshot.links.iter().filter_map(|(&index, link)| {
        let master = link.master.and_then(|master| snapshot.links.get(&master));
        let master = master.filter(|master| !switched || master.kind != "openvswitch");
        let role = role(link, master, &stated)?;
        let own =
            [Some(link), master].into_iter().flatten().flat_map(|link| global(&link.addresses));
        Some(Device {
            index,
            name: link.name.clone(),
            mac: link.mac.filter(|_| !HEADERLESS.contains(&link.hardware)),
            bridged: master.is_some_and(|master| master.kind == "bridge"),
            blockers: Vec::from_iter(if matches!(role, Role::Pod { .. }) {
                link.has_qdisc.then_some(Blocker::Qdisc)
            } else {
                snapshot.ipsec.then_some(Blocker::Ipsec)
            }),
            snat_addresses: one_of_each(own.clone().chain(fallback.iter().copied())),
            node_addresses: one_of_each(own.chain(fallback.iter().copied())),
            role,
        })
    });
    NodeFacts { devices: devices.collect(), addresses, ..NodeFacts::default() }
}

fn global(addresses: &[Address]) -> impl Iterator<Item = IpAddr> + Clone + '_ {
    addresses.iter().filter(|address| address.global).map(|address| address.ip)
}

fn one_of_each(addresses: impl Iterator<Item = IpAddr> + Clone) -> Vec<IpAddr> {
    Family::ALL.into_iter().filter_map(|family| family.first(addresses.clone())).collect()
}

fn role(link: &Link, master: Option<&Link>, node_ips: &[IpAddr]) -> Option<Role> {
    if ["weir-node", "weir-peer"].contains(&link.name.as_str()) {
        return None;
    }
    // A bond or an Open vSwitch bridge shows its members' packets again on a device of its own.
    if master.is_some_and(|master| !["bridge", "vrf"].contains(&master.kind.as_str())) {
        return None;
    }
    // Under kind the uplink is itself a veth.
    let leads_out = link.has_default_route
        || link.addresses.iter().any(|address| node_ips.contains(&address.ip));
    match (link.kind.as_str(), link.hardware, &link.peer) {
        (_, libc::ARPHRD_LOOPBACK, _) => Some(Role::Loopback),
        ("bridge" | "vrf", ..) => Some(Role::Bridge),
        // It gets copies of other devices' packets.
        ("ifb", ..) => None,
        (_, _, Some(peer)) if !leads_out => Some(Role::Pod {
            addresses: global(&peer.addresses).collect(),
            mac: peer.mac,
            netns: peer.netns,
            is_pod: true,
        }),
        (_, hardware, _) => (hardware == libc::ARPHRD_ETHER || HEADERLESS.contains(&hardware))
            .then_some(Role::Uplink),
    }
}

#[cfg(test)]
mod tests {
    use super::super::scan::Peer;
    use super::*;

    fn addresses(ips: &[&str]) -> Vec<Address> {
        ips.iter()
            .map(|ip| Address { ip: ip.parse().unwrap(), global: !ip.starts_with("fe80") })
            .collect()
    }

    fn link(name: &str, kind: &str, ips: &[&str]) -> Link {
        let peer = (kind == "veth").then(|| Peer {
            netns: 0,
            mac: [2; 6],
            addresses: addresses(&["10.244.1.9", "fe80::9"]),
        });
        let (name, kind) = (name.into(), kind.into());
        Link {
            name,
            kind,
            hardware: libc::ARPHRD_ETHER,
            mac: Some([1; 6]),
            addresses: addresses(ips),
            peer,
            ..Link::default()
        }
    }

    #[test]
    fn a_port_of_the_kernels_open_vswitch_is_a_pods_only_to_that_datapath() {
        let port = Link { master: Some(0), ..link("port", "veth", &[]) };
        let links = (0..).zip([link("ovs-system", "openvswitch", &[]), port]).collect();
        let snapshot = Snapshot { links, ..Snapshot::default() };
        for switched in [false, true] {
            let devices = facts(&snapshot, None, switched).devices;
            assert_eq!(devices.iter().any(|it| matches!(it.role, Role::Pod { .. })), switched);
        }
    }

    #[test]
    fn each_link_gets_its_role_and_its_snat_address() {
        let links = [
            Link { hardware: libc::ARPHRD_LOOPBACK, ..link("lo", "", &[]) },
            Link { has_default_route: true, ..link("default", "veth", &["192.0.2.1"]) },
            link("node-ip", "veth", &["172.18.0.11"]),
            link("cni0", "bridge", &["10.244.1.1"]),
            Link { master: Some(3), ..link("bridged", "veth", &["fe80::1"]) },
            Link { has_qdisc: true, ..link("shaped", "veth", &[]) },
            link("bond0", "bond", &["198.51.100.1"]),
            Link { master: Some(6), ..link("member", "", &[]) },
            Link { hardware: libc::ARPHRD_NONE, ..link("wg0", "wireguard", &["10.244.1.0"]) },
            Link { hardware: libc::ARPHRD_INFINIBAND, ..link("ib0", "", &[]) },
        ];
        let snapshot = Snapshot { links: (0..).zip(links).collect(), ..Snapshot::default() };
        let node = Node { internal_ips: vec!["172.18.0.11".parse().unwrap()], ..Node::default() };

        let pod = Role::Pod {
            addresses: vec!["10.244.1.9".parse().unwrap()],
            mac: [2; 6],
            netns: 0,
            is_pod: true,
        };
        let devices = facts(&snapshot, Some(&node), false).devices;
        let got: Vec<_> = devices
            .iter()
            .map(|d| {
                (
                    d.name.as_str(),
                    &d.role,
                    d.snat_addresses[0].to_string(),
                    d.mac.is_some(),
                    !d.blockers.is_empty(),
                )
            })
            .collect();
        let want = [
            ("lo", &Role::Loopback, "172.18.0.11", true, false),
            ("default", &Role::Uplink, "192.0.2.1", true, false),
            ("node-ip", &Role::Uplink, "172.18.0.11", true, false),
            ("cni0", &Role::Bridge, "10.244.1.1", true, false),
            ("bridged", &pod, "10.244.1.1", true, false),
            ("shaped", &pod, "172.18.0.11", true, true),
            ("bond0", &Role::Uplink, "198.51.100.1", true, false),
            ("wg0", &Role::Uplink, "10.244.1.0", false, false),
        ];
        assert_eq!(
            got,
            want.map(|(name, role, snat, ethernet, stack)| (
                name,
                role,
                snat.to_owned(),
                ethernet,
                stack
            ))
        );
    }
}
