//! The nftables rules that other software puts on real nodes, and the one that the world needs.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use itertools::Itertools;
use weir_model::{Family, Pod};

use crate::layout::NodeLayout;
use crate::presets::by_family;
use crate::server::ANY_PORT;
use crate::{Dnat, HostPort, Options};

/// Hands TCP and UDP for any address and port to one server, with the packet unchanged.
pub fn world() -> String {
    let rule = format!("meta l4proto {{ tcp, udp }} tproxy to :{ANY_PORT}");
    table("world", &[chain("filter", "prerouting", -150, &[rule])])
}

/// Empty if `options` ask for no rule, so that connection tracking stays off as well.
pub fn node(options: &Options, node: &NodeLayout, pod_ranges: &[IpNet], pods: &[Pod]) -> String {
    let mut tables = String::new();
    if options.masquerade {
        tables += &masquerade(node, pod_ranges);
    }
    if options.drop_invalid {
        let rules = ["ct state invalid counter drop".to_owned()];
        let chains = ["input", "forward"].map(|hook| chain("filter", hook, 0, &rules));
        tables += &table("firewall", &chains);
    }
    if !options.dnat.is_empty() {
        let rules = Vec::from_iter(options.dnat.iter().map(dnat));
        tables += &table("metadata", &[chain("nat", "prerouting", -100, &rules)]);
    }
    tables + &host_ports(options, node, pods)
}

fn dnat(Dnat { protocol, from, to }: &Dnat) -> String {
    let (ip, address, port) = (header(Family::of(from.ip())), from.ip(), from.port());
    format!(
        "iifname != {{ eth0, tun0 }} {ip} daddr {address} {protocol} dport {port} dnat {ip} to {to}"
    )
}

fn masquerade(node: &NodeLayout, pod_ranges: &[IpNet]) -> String {
    // kube-proxy's mark: it masquerades those packets itself.
    let mut rules = vec!["meta mark & 0x4000 != 0 return".to_owned()];
    for stack in &node.stacks {
        let pods = pod_ranges.iter().filter(|range| stack.family.holds(range.addr())).join(", ");
        if pods.is_empty() {
            continue;
        }
        let ip = header(stack.family);
        rules.push(format!("{ip} saddr {{ {pods} }} {ip} daddr {{ {pods} }} return"));
        rules.extend(stack.pod_cidr.map(|own| format!("{ip} daddr {own} return")));
        rules.push(format!(
            "{ip} saddr {{ {pods} }} fib daddr type != multicast masquerade fully-random"
        ));
        rules.push(format!("{ip} daddr {{ {pods} }} masquerade fully-random"));
    }
    table("flannel", &[chain("nat", "postrouting", 100, &rules)])
}

/// The hostPorts on `node`, each with an address of its pod.
pub fn mappings(options: &Options, node: &NodeLayout, pods: &[Pod]) -> Vec<(HostPort, IpAddr)> {
    let here = pods.iter().filter(|pod| !pod.host_network && pod.node.as_ref() == Some(&node.name));
    let of_pod = |pod: &Pod| {
        HostPort::all_of(pod, &options.host_ports).into_iter().cartesian_product(pod.ips.clone())
    };
    here.flat_map(of_pod).collect()
}

fn host_ports(options: &Options, node: &NodeLayout, pods: &[Pod]) -> String {
    let mut rules = Vec::new();
    for (port, address) in mappings(options, node, pods) {
        let Some(only) = port.address_in(Family::of(address)) else { continue };
        let ip = header(Family::of(address));
        let to = only.map_or("fib daddr type local".into(), |only| format!("{ip} daddr {only}"));
        let wanted = format!("{to} {} dport {}", port.protocol, port.host_port);
        let target = SocketAddr::new(address, port.container_port);
        let localhost = if address.is_ipv4() { ", 127.0.0.1" } else { "" };
        rules.push(format!(
            "{wanted} {ip} saddr {{ {address}{localhost} }} meta mark set mark | 0x2000"
        ));
        rules.push(format!("{wanted} dnat {ip} to {target}"));
    }
    if rules.is_empty() {
        return String::new();
    }
    let hairpin = ["meta mark & 0x2000 != 0 masquerade".to_owned()];
    let chains = [
        chain("nat", "prerouting", -100, &rules),
        chain("nat", "output", -100, &rules),
        chain("nat", "postrouting", 99, &hairpin),
    ];
    table("portmap", &chains)
}

fn header(family: Family) -> &'static str {
    by_family(family, "ip", "ip6")
}

fn table(name: &str, chains: &[String]) -> String {
    format!("table inet {name} {{\n{}}}\n", chains.concat())
}

fn chain(kind: &str, hook: &str, priority: i32, rules: &[String]) -> String {
    format!(
        "chain {hook} {{\ntype {kind} hook {hook} priority {priority}\n{}\n}}\n",
        rules.join("\n")
    )
}
