//! The portmap plugin's iptables rules, which appear with a node's first `hostPort`.

use std::net::{IpAddr, SocketAddr};

use weir_model::Family;

use super::setup::Setup;
use crate::HostPort;

pub fn node(family: Family, setup: &mut Setup) {
    setup.iptables(
        family,
        "nat",
        "-N CNI-HOSTPORT-SETMARK
         -A CNI-HOSTPORT-SETMARK -j MARK --set-xmark 0x2000/0x2000
         -N CNI-HOSTPORT-MASQ
         -A CNI-HOSTPORT-MASQ -m mark --mark 0x2000/0x2000 -j MASQUERADE
         -I POSTROUTING -j CNI-HOSTPORT-MASQ
         -N CNI-HOSTPORT-DNAT
         -A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
         -A OUTPUT -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT",
    );
}

/// `device` is where the node's route to the pod leads.
pub fn pod(link: &str, device: &str, address: IpAddr, ports: &[HostPort], setup: &mut Setup) {
    let (family, chain) = (Family::of(address), format!("CNI-DN-{link}"));
    let mut rules = format!("-N {chain}\n");
    for HostPort { protocol, host_port, container_port, .. } in ports {
        let (wanted, target) = (
            format!("-p {protocol} --dport {host_port}"),
            SocketAddr::new(address, *container_port),
        );
        rules += &format!("-A {chain} -s {address} {wanted} -j CNI-HOSTPORT-SETMARK\n");
        if family == Family::V4 {
            rules += &format!("-A {chain} -s 127.0.0.1 {wanted} -j CNI-HOSTPORT-SETMARK\n");
        }
        rules += &format!(
            "-A {chain} {wanted} -j DNAT --to-destination {target}
             -A CNI-HOSTPORT-DNAT -p {protocol} -m multiport --dports {host_port} -j {chain}\n"
        );
    }
    setup.iptables(family, "nat", rules);
    setup.sysctl(format!("ipv4/conf/{device}/route_localnet"), "1");
}
