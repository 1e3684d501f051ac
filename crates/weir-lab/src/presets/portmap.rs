//! The portmap plugin's iptables rules, which appear with a node's first `hostPort`.

use std::net::{IpAddr, SocketAddr};

use weir_model::Family;

use super::setup::Setup;
use crate::HostPort;

pub fn node(family: Family, setup: &mut Setup) {
    setup.iptables(family, "nat").add(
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
    let nat = setup.iptables(family, "nat");
    nat.add(format!("-N {chain}"));
    for port @ HostPort { protocol, host_port, container_port, .. } in ports {
        let Some(only) = port.address_in(family) else { continue };
        let only = only.map(|ip| format!("-d {ip} ")).unwrap_or_default();
        let wanted = format!("{only}-p {protocol} --dport {host_port}");
        let target = SocketAddr::new(address, *container_port);
        nat.add(format!("-A {chain} -s {address} {wanted} -j CNI-HOSTPORT-SETMARK"));
        if family == Family::V4 {
            nat.add(format!("-A {chain} -s 127.0.0.1 {wanted} -j CNI-HOSTPORT-SETMARK"));
        }
        nat.add(format!(
            "-A {chain} {wanted} -j DNAT --to-destination {target}
             -A CNI-HOSTPORT-DNAT -p {protocol} -m multiport --dports {host_port} -j {chain}"
        ));
    }

    setup.sysctl(format!("ipv4/conf/{device}/route_localnet"), "1");
}
