//! The namespaces of a lab, and the running of the commands that wire them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use weir_model::{Cluster, Family, Key, Pod, Protocol};

use crate::layout::{self, Layout, NodeLayout, Own};
use crate::netns::Netns;
use crate::sandbox::Sandbox;
use crate::server::{ANY_PORT, Runtime, Servers};
use crate::wiring::{self, Wiring, everywhere};
use crate::{Between, Host, Options, PodWiring, firewall, in_parallel, metadata, tun};

const FORWARDING: &[(&str, &str)] = &[("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")];

/// A host with its servers.
struct Member {
    host: Host,
    servers: Servers,
}

impl From<Host> for Member {
    fn from(host: Host) -> Self {
        Self { host, servers: Servers::default() }
    }
}

struct PodMember {
    member: Member,
    pod: Pod,
    node: usize,
    /// The node's end of its veth. A hostNetwork pod has none.
    link: Option<String>,
}

struct Outsider {
    member: Member,
    /// The router's table for what it sends, whose only route leads to the node `via`.
    table: usize,
    via: Option<usize>,
}

pub struct Network {
    pub wiring: Wiring,
    router: Host,
    world: Member,
    spare: Option<Host>,
    nodes: Vec<Member>,
    pods: BTreeMap<Key, PodMember>,
    outsiders: BTreeMap<IpAddr, Outsider>,
    /// Outside addresses in a `podCIDR` that have been given routes of their own.
    strays: BTreeSet<IpAddr>,
    backends: BTreeMap<IpAddr, BTreeSet<(Protocol, u16)>>,
    /// Numbers links, tables and cgroups, none of which is used twice.
    serial: usize,
    runtime: Runtime,
    pub sandbox: Sandbox,
}

impl Network {
    pub fn build(cluster: &Cluster, options: &Options) -> Result<Self> {
        let wiring = Wiring { layout: Layout::of(cluster)?, options: options.clone() };
        let sandbox = Sandbox::new()?;
        let host = |name, addresses, cgroup: &Path| {
            Host::new(
                name,
                addresses,
                Arc::new(Netns::new()?),
                sandbox.cgroup.join(cgroup),
                sandbox.mounts.clone(),
            )
        };
        let router = host("router".into(), wiring.layout.own(Own::Router), Path::new("outside"))?;
        let world = host("outside".into(), wiring.layout.own(Own::World), Path::new("outside"))?;
        let node = |node: &NodeLayout| {
            let cgroup = node_cgroup(node.index).join("system.slice");
            host(format!("node:{}", node.name), node.addresses().collect(), &cgroup)
                .map(Member::from)
        };
        let mut network = Self {
            nodes: wiring.layout.nodes.iter().map(node).collect::<Result<_>>()?,
            runtime: Runtime::start(world.netns.clone())?,
            world: Member { host: world, servers: Servers::transparent() },
            router,
            spare: None,
            pods: BTreeMap::new(),
            outsiders: BTreeMap::new(),
            strays: BTreeSet::new(),
            backends: BTreeMap::new(),
            serial: 0,
            wiring,
            sandbox,
        };
        network.wire_router()?;
        let (pods, ranges) = (layout::pods(cluster), pod_ranges(cluster));
        in_parallel(&network.wiring.layout.nodes, |node| network.wire_node(node, &ranges, &pods))?;
        network.wire_world()?;
        network.follow(cluster)?;
        Ok(network)
    }

    fn wire_router(&self) -> Result<()> {
        let router = &self.router.netns;
        router.sysctls(FORWARDING)?;
        set_br_netfilter(router, false)?;
        for (node, Member { host, .. }) in self.wiring.layout.nodes.iter().zip(&self.nodes) {
            let strict = if self.wiring.options.strict_rp_filter { "1" } else { "0" };
            host.netns.sysctls(FORWARDING)?;
            host.netns.sysctls(&[
                ("ipv4/conf/all/rp_filter", strict),
                ("ipv6/conf/all/proxy_ndp", "1"),
                ("ipv6/conf/default/proxy_ndp", "1"),
            ])?;
            set_br_netfilter(&host.netns, self.wiring.options.br_netfilter)?;
            if self.wiring.options.between == Between::Tun {
                let near = tun::create(router, &wiring::router_link(node))?;
                self.runtime.handle.spawn(tun::pump(near, tun::create(&host.netns, "tun0")?));
            }
        }
        let namespaces: Vec<_> = self.nodes.iter().map(|node| node.host.netns.path()).collect();
        router.ip(&self.wiring.router(&namespaces))
    }

    fn wire_node(&self, node: &NodeLayout, pod_ranges: &[IpNet], pods: &[Pod]) -> Result<()> {
        let (netns, options) = (&self.nodes[node.index].host.netns, &self.wiring.options);
        netns.ip(&self.wiring.node(node))?;
        if options.between == Between::Vxlan {
            netns.run("bridge", &["-batch", "-"], &self.wiring.overlay_peers(node).join("\n"))?;
            self.stop_offloads(netns, "flannel.1")?;
        }
        if options.between != Between::Tun {
            self.stop_offloads(netns, "eth0")?;
            self.stop_offloads(&self.router.netns, &wiring::router_link(node))?;
        }
        if options.pods != PodWiring::Routed {
            netns.sysctls(&[
                ("ipv4/neigh/cni0/proxy_delay", "0"),
                ("ipv6/neigh/cni0/proxy_delay", "0"),
            ])?;
        }
        match firewall::node(options, node, pod_ranges, pods).as_str() {
            "" => Ok(()),
            rules => netns.run("nft", &["-f", "-"], rules),
        }
    }

    fn wire_world(&mut self) -> Result<()> {
        let (host, families) = (&self.world.host, &self.wiring.layout.families);
        let default = |&family| self.wiring.router_route(everywhere(family), family, None);
        // Asking for a link's state makes the kernel act on its carrier now, not within a second.
        let routes = families.iter().map(default).chain(["link show lan".into()]);
        self.join_router(host, "world", routes.collect())?;
        for &family in families {
            host.netns.run(
                "ip",
                &[ip_flag(family), "-batch", "-"],
                &wiring::world(family).join("\n"),
            )?;
        }
        host.netns.run("nft", &["-f", "-"], &firewall::world())?;
        self.world.servers.open(
            host,
            &self.runtime,
            [(Protocol::Tcp, ANY_PORT), (Protocol::Udp, ANY_PORT)],
        )
    }

    /// Links `host` to the router, which then runs `more`.
    fn join_router(&self, host: &Host, link: &str, more: Vec<String>) -> Result<()> {
        let [outer, inner] = wiring::outside(link, &host.netns.path(), &host.addresses);
        self.router.netns.ip(&[outer, more].concat())?;
        host.netns.ip(&inner)?;
        self.stop_offloads(&self.router.netns, link)?;
        self.stop_offloads(&host.netns, "eth0")
    }

    fn stop_offloads(&self, netns: &Netns, device: &str) -> Result<()> {
        if !self.wiring.options.no_offloads {
            return Ok(());
        }
        let features = ["tx", "rx", "sg", "tso", "gso", "gro"].map(|feature| [feature, "off"]);
        netns.run("ethtool", &[&["-K", device], features.as_flattened()].concat(), "")
    }

    /// Starts and removes pods until they are those of `cluster`, and serves every backend's ports.
    pub fn follow(&mut self, cluster: &Cluster) -> Result<()> {
        let wanted = layout::pods(cluster);
        let same = |a: &Pod, b: &Pod| {
            (&a.key, &a.node, &a.ips, a.host_network) == (&b.key, &b.node, &b.ips, b.host_network)
        };
        let gone = self.pods.values().filter(|old| !wanted.iter().any(|pod| same(pod, &old.pod)));
        for key in gone.map(|old| old.pod.key.clone()).collect::<Vec<_>>() {
            self.remove_pod(&key)?;
        }
        let new: Vec<_> = wanted.iter().filter(|pod| !self.pods.contains_key(&pod.key)).collect();
        self.add_pods(&new)?;

        self.backends = layout::backends(cluster);
        for pod in &wanted {
            for &address in &pod.ips {
                let ports = pod.ports.iter().map(|port| (port.protocol, port.number));
                self.backends.entry(address).or_default().extend(ports);
            }
        }
        for node in &mut self.nodes {
            node.servers.open(&node.host, &self.runtime, [])?;
        }
        // A server of ours there would keep the agent from binding.
        let agents: Vec<_> = cluster
            .services()
            .filter_map(|service| service.health_port())
            .chain([10249, 10256])
            .collect();
        for (address, mut ports) in self.backends.clone() {
            if cluster.node_at(address).is_some() {
                ports.retain(|(protocol, port)| {
                    *protocol != Protocol::Tcp || !agents.contains(port)
                });
            }
            self.serve(address, ports)?;
        }
        Ok(())
    }

    fn add_pods(&mut self, pods: &[&Pod]) -> Result<()> {
        let (mut on_router, mut on_nodes) = (Vec::new(), vec![Vec::new(); self.nodes.len()]);
        let mut wired = Vec::new();
        for &pod in pods {
            self.serial += 1;
            let node = self.node_layout(pod.node.as_deref().unwrap_or_default())?;
            let uid = format!("00000000-0000-4000-8000-{:012x}", self.serial);
            let cgroup = self.node_cgroup(node.index).join(format!("kubepods/pod{uid}/main"));
            let link = (!pod.host_network).then(|| format!("veth{}", self.serial));
            let netns = match link {
                Some(_) => Arc::new(Netns::new()?),
                None => self.nodes[node.index].host.netns.clone(),
            };
            let host = Host::new(
                pod.shown().to_string(),
                pod.ips.clone(),
                netns,
                cgroup,
                self.sandbox.mounts.clone(),
            )?;
            if let Some(link) = &link {
                let [outer, inner] = self.wiring.pod(node, link, &host.netns.path(), &pod.ips);
                on_nodes[node.index].extend(outer);
                wired.push((host.clone(), inner, node.index, link.clone()));
                for &address in pod.ips.iter().filter(|&&ip| self.wiring.is_stray(ip, Some(node))) {
                    on_router.push(self.wiring.router_route(
                        &address.to_string(),
                        Family::of(address),
                        Some(node),
                    ));
                    for other in
                        self.wiring.layout.nodes.iter().filter(|other| other.index != node.index)
                    {
                        on_nodes[other.index].extend(self.wiring.stray_on_node(
                            other,
                            address,
                            Some(node),
                        ));
                    }
                }
            }
            let member =
                PodMember { member: host.into(), pod: pod.clone(), node: node.index, link };
            self.pods.insert(pod.key.clone(), member);
        }
        let outer = self
            .nodes
            .iter()
            .map(|node| &node.host)
            .zip(on_nodes)
            .chain([(&self.router, on_router)]);
        in_parallel(outer.filter(|(_, lines)| !lines.is_empty()), |(host, lines)| {
            host.netns.ip(&lines)
        })?;
        for batch in wired.chunks(16) {
            in_parallel(batch, |(host, lines, node, link)| {
                let node = &self.nodes[*node].host.netns;
                host.netns.ip(lines)?;
                self.stop_offloads(&host.netns, "eth0")?;
                self.stop_offloads(node, link)
            })?;
        }
        if self.wiring.options.pods != PodWiring::Routed && !wired.is_empty() {
            in_parallel(&self.nodes, |node| node.host.netns.ip(&["link show cni0".into()]))?;
        }
        Ok(())
    }

    fn remove_pod(&mut self, key: &Key) -> Result<()> {
        let Some(PodMember { member, node, link, .. }) = self.pods.remove(key) else {
            return Ok(());
        };
        // The link goes first, so that the pod vanishes without closing its connections.
        if let Some(link) = link {
            self.nodes[node].host.netns.ip(&[format!("link del {link}")])?;
        }
        Ok(std::fs::write(member.host.cgroup.join("cgroup.kill"), "1")?)
    }

    /// Makes sure that whoever holds `address` answers on `ports`.
    pub fn serve(
        &mut self,
        address: IpAddr,
        ports: impl IntoIterator<Item = (Protocol, u16)>,
    ) -> Result<()> {
        metadata::refuse(address)?;
        let ports: Vec<_> = ports.into_iter().collect();
        let pods =
            self.pods.values_mut().filter(|pod| pod.link.is_some()).map(|pod| &mut pod.member);
        let outsiders = self.outsiders.values_mut().map(|outsider| &mut outsider.member);
        let mut held = false;
        for Member { host, servers } in self.nodes.iter_mut().chain(pods).chain(outsiders) {
            if address.is_loopback() || host.addresses.contains(&address) {
                held = true;
                servers.open(host, &self.runtime, ports.iter().copied())?;
            }
        }
        if !held && self.route_outside(address)? {
            self.router.netns.ip(&[self.wiring.router_route(
                &address.to_string(),
                Family::of(address),
                None,
            )])?;
        }
        Ok(())
    }

    /// Has the nodes send `address` to the router though it is in a `podCIDR`. Says if that was needed.
    fn route_outside(&mut self, address: IpAddr) -> Result<bool> {
        let mut stacks = self.wiring.layout.nodes.iter().flat_map(|node| &node.stacks);
        let a_nodes_own = stacks.any(|stack| [stack.gateway, stack.tunnel].contains(&address));
        if a_nodes_own || !self.wiring.is_stray(address, None) || !self.strays.insert(address) {
            return Ok(false);
        }
        in_parallel(self.wiring.layout.nodes.iter().zip(&self.nodes), |(node, member)| {
            member.host.netns.ip(&self.wiring.stray_on_node(node, address, None))
        })?;
        Ok(true)
    }

    pub fn outside(&mut self, address: IpAddr, via: &str) -> Result<Host> {
        let (via, family) = (self.node_layout(via)?.index, Family::of(address));
        if !self.outsiders.contains_key(&address) {
            self.add_outsider(address)?;
        }
        let outsider = self.outsiders.get_mut(&address).context("the outside host is gone")?;
        if outsider.via != Some(via) {
            let route = self.wiring.router_route(
                everywhere(family),
                family,
                self.wiring.layout.nodes.get(via),
            );
            self.router.netns.ip(&[format!("{route} table {}", outsider.table)])?;
            outsider.via = Some(via);
        }
        Ok(outsider.member.host.clone())
    }

    fn add_outsider(&mut self, address: IpAddr) -> Result<()> {
        metadata::refuse(address)?;
        let family = Family::of(address);
        ensure!(
            self.wiring.layout.families.contains(&family),
            "{address} cannot reach a cluster that has no {family} address"
        );
        ensure!(
            !address.is_loopback() && !address.is_unspecified() && !address.is_multicast(),
            "{address} cannot be a source; pick an address that could come from another machine"
        );
        self.serial += 1;
        let (link, table) = (format!("out{}", self.serial), 1000 + self.serial);
        let host = self.outside_host(vec![address], &link)?;
        let rule = format!("rule add iif {link} lookup {table}");
        self.router.netns.run("ip", &[ip_flag(family), "-batch", "-"], &rule)?;
        self.route_outside(address)?;
        self.outsiders.insert(address, Outsider { member: host.into(), table, via: None });
        self.serve(address, self.backends.get(&address).cloned().unwrap_or_default())
    }

    fn outside_host(&self, addresses: Vec<IpAddr>, link: &str) -> Result<Host> {
        let (netns, cgroup) = (Arc::new(Netns::new()?), self.sandbox.cgroup.join("outside"));
        let host =
            Host::new("outside".into(), addresses, netns, cgroup, self.sandbox.mounts.clone())?;
        self.join_router(&host, link, Vec::new())?;
        Ok(host)
    }

    pub fn spare(&mut self) -> Result<Host> {
        let host = match self.spare.take() {
            Some(host) => host,
            None => self.outside_host(self.wiring.layout.own(Own::Spare), "spare")?,
        };
        Ok(self.spare.insert(host).clone())
    }

    pub fn router(&self) -> Host {
        self.router.clone()
    }

    pub fn node_layout(&self, name: &str) -> Result<&NodeLayout> {
        let node = self.wiring.layout.nodes.iter().find(|node| node.name == name);
        node.with_context(|| format!("the lab has no node `{name}`"))
    }

    pub fn node(&self, name: &str) -> Result<Host> {
        Ok(self.nodes[self.node_layout(name)?.index].host.clone())
    }

    /// Holds the node's own processes and its pods.
    pub fn node_cgroup(&self, index: usize) -> PathBuf {
        self.sandbox.cgroup.join(node_cgroup(index))
    }

    /// A pod, or the first pod of a workload, with the node's end of its veth.
    pub fn pod(&self, key: &Key) -> Result<(Host, Option<String>)> {
        let of_workload = |member: &&PodMember| {
            let pod = &member.pod;
            pod.key.namespace == key.namespace
                && pod.owner.as_ref().is_some_and(|owner| owner.name == key.name)
        };
        let pod = self.pods.get(key).or_else(|| self.pods.values().find(of_workload));
        let pod = pod.with_context(|| format!("the lab has no running pod `{key}`"))?;
        Ok((pod.member.host.clone(), pod.link.clone()))
    }
}

/// The nodes' `podCIDRs`, and the addresses of the pods that lie outside them.
pub fn pod_ranges(cluster: &Cluster) -> Vec<IpNet> {
    let pods = cluster.pods().filter(|pod| !pod.host_network && !pod.finished);
    let addresses = pods.flat_map(|pod| &pod.ips).map(|&address| IpNet::from(address));
    let cidrs = cluster.nodes().flat_map(|node| &node.pod_cidrs).copied();
    IpNet::aggregate(&cidrs.chain(addresses).collect())
}

fn node_cgroup(index: usize) -> PathBuf {
    format!("node{index}").into()
}

fn ip_flag(family: Family) -> &'static str {
    match family {
        Family::V4 => "-4",
        Family::V6 => "-6",
    }
}

fn set_br_netfilter(netns: &Netns, on: bool) -> Result<()> {
    if !Path::new("/proc/sys/net/bridge").exists() {
        return Ok(());
    }
    let value = if on { "1" } else { "0" };
    netns.sysctls(&[
        ("bridge/bridge-nf-call-iptables", value),
        ("bridge/bridge-nf-call-ip6tables", value),
    ])
}
