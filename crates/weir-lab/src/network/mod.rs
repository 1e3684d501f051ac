//! The namespaces of a lab, and the running of the commands that wire them.

mod apply;
mod member;
mod outside;
mod pods;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use ipnet::IpNet;
use weir_model::{Cluster, Family, Key, Pod, Protocol};

use self::member::{Member, Outsider, PodMember};
use crate::layout::{self, Layout, NodeLayout, Own};
use crate::netns::Netns;
use crate::presets::{Site, everywhere};
use crate::sandbox::Sandbox;
use crate::server::{ANY_PORT, Runtime, Servers};
use crate::wiring::{self, Wiring};
use crate::{Between, Host, Options, PodWiring, Switch, firewall, in_parallel, metadata, tun};

const FORWARDING: &[(&str, &str)] = &[("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")];

/// The hosts of a lab, and the links between them.
pub struct Network {
    pub wiring: Wiring,
    pub router: Host,
    world: Member,
    spare: Option<Host>,
    nodes: Vec<Member>,
    /// One for each node, or none.
    pub switches: Vec<Arc<Switch>>,
    pods: BTreeMap<Key, PodMember>,
    outsiders: BTreeMap<IpAddr, Outsider>,
    /// Outside addresses in a `podCIDR` that have been given routes of their own.
    strays: BTreeSet<IpAddr>,
    backends: BTreeMap<IpAddr, BTreeSet<(Protocol, u16)>>,
    /// The nodes that have the chains for hostPorts, under a preset.
    with_host_ports: BTreeSet<usize>,
    /// Numbers links, tables and cgroups, none of which is used twice.
    serial: usize,
    pub runtime: Runtime,
    pub sandbox: Sandbox,
}

impl Network {
    pub fn build(cluster: &Cluster, options: &Options) -> Result<Self> {
        let (layout, options) = (Layout::of(cluster)?, &options.resolved());
        let site = options.preset.map(|preset| Site::of(preset, &layout, cluster)).transpose()?;
        let wiring = Wiring { layout, options: options.clone(), site };
        let sandbox = Sandbox::new()?;
        let host =
            |name, addresses, cgroup: &str| sandbox.host(name, addresses, Netns::new()?, cgroup);
        let router = host("router".into(), wiring.layout.own(Own::Router), "outside")?;
        let world = host("outside".into(), wiring.layout.own(Own::World), "outside")?;
        let node = |node: &NodeLayout| {
            let cgroup = format!("{}/system.slice", node.folder());
            let mut host =
                host(format!("node:{}", node.name), node.addresses().collect(), &cgroup)?;
            host.ovs_dir = (options.pods == PodWiring::Ovs)
                .then(|| sandbox.dir.join(format!("ovs{}", node.index)));
            Ok(Member::from(host))
        };
        let mut network = Self {
            nodes: wiring.layout.nodes.iter().map(node).collect::<Result<_>>()?,
            runtime: Runtime::start(world.netns.clone())?,
            world: Member { host: world, servers: Servers::transparent() },
            router,
            spare: None,
            switches: Vec::new(),
            pods: BTreeMap::new(),
            outsiders: BTreeMap::new(),
            strays: BTreeSet::new(),
            backends: BTreeMap::new(),
            with_host_ports: BTreeSet::new(),
            serial: 0,
            wiring,
            sandbox,
        };
        network.set_sysctls()?;
        network.wire_router()?;
        network.switches = network.start_switches()?;
        let (pods, ranges) = (layout::pods(cluster), pod_ranges(cluster));
        in_parallel(&network.wiring.layout.nodes, |node| network.wire_node(node, &ranges, &pods))?;
        network.wire_world()?;
        network.follow(cluster)?;
        Ok(network)
    }

    fn set_sysctls(&self) -> Result<()> {
        let router = &self.router.netns;
        router.sysctls(FORWARDING)?;
        set_br_netfilter(router, false)?;
        for Member { host, .. } in &self.nodes {
            let strict = if self.wiring.options.strict_rp_filter { "1" } else { "0" };
            host.netns.sysctls(FORWARDING)?;
            host.netns.sysctls(&[
                ("ipv4/conf/all/rp_filter", strict),
                ("ipv6/conf/all/proxy_ndp", "1"),
                ("ipv6/conf/default/proxy_ndp", "1"),
            ])?;
            set_br_netfilter(&host.netns, self.wiring.options.br_netfilter)?;
        }
        Ok(())
    }

    fn wire_router(&self) -> Result<()> {
        let router = &self.router.netns;
        for (node, Member { host, .. }) in self.wiring.layout.nodes.iter().zip(&self.nodes) {
            if let Some((near, far)) = self.wiring.tun(node) {
                let near = tun::create(router, &near)?;
                self.runtime.handle.spawn(tun::pump(near, tun::create(&host.netns, far)?));
            }
        }
        let namespaces: Vec<_> = self.nodes.iter().map(|node| node.host.netns.path()).collect();
        self.apply(router, &self.wiring.router(&namespaces))
    }

    fn start_switches(&self) -> Result<Vec<Arc<Switch>>> {
        let nodes = self.wiring.layout.nodes.iter().zip(&self.nodes);
        let nodes =
            nodes.filter_map(|(node, it)| Some((node, &it.host, it.host.ovs_dir.as_ref()?)));
        in_parallel(nodes, |(node, host, dir)| {
            let mac = wiring::bridge_mac(node);
            Switch::build(host.clone(), dir, &mac, self.wiring.pod_mtu()).map(Arc::new)
        })
    }

    fn wire_node(&self, node: &NodeLayout, pod_ranges: &[IpNet], pods: &[Pod]) -> Result<()> {
        let (netns, options) = (&self.nodes[node.index].host.netns, &self.wiring.options);
        self.apply(netns, &self.wiring.node(node, pod_ranges, pods))?;
        if options.between == Between::Vxlan {
            self.stop_offloads(netns, "flannel.1")?;
        }
        if options.between != Between::Tun {
            self.stop_offloads(netns, "eth0")?;
            self.stop_offloads(&self.router.netns, &wiring::router_link(node))?;
        }
        if options.pods == PodWiring::Routed {
            return Ok(());
        }
        netns.sysctls(&[("ipv4/neigh/cni0/proxy_delay", "0"), ("ipv6/neigh/cni0/proxy_delay", "0")])
    }

    fn wire_world(&mut self) -> Result<()> {
        let (host, families) = (&self.world.host, &self.wiring.layout.families);
        let default = |&family| self.wiring.router_route(everywhere(family), family, None);
        // Asking for a link's state makes the kernel act on its carrier now, not within a second.
        let routes = families.iter().map(default).chain(["link show lan".into()]);
        self.join_router(host, "world", routes.collect())?;
        for &family in families {
            host.netns.ip_in(family, &wiring::world(family))?;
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
        self.router.netns.ip(&[outer.ip, more].concat())?;
        host.netns.ip(&inner.ip)?;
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
            let route = self.wiring.router_route(address, Family::of(address), None);
            self.router.netns.ip(&[route])?;
        }
        Ok(())
    }

    /// The host that gets what is sent to `address` by way of the node `near`, if nothing
    /// translates it.
    pub fn holder(&self, address: IpAddr, near: &str) -> Result<Host> {
        let near = self.node(near)?;
        let pods = self.pods.values().filter(|pod| pod.link.is_some()).map(|pod| &pod.member);
        let outsiders = self.outsiders.values().map(|outsider| &outsider.member);
        let others = self.nodes.iter().chain(pods).chain(outsiders).map(|it| &it.host);
        let holder = [&near].into_iter().chain(others).find(|it| it.addresses.contains(&address));
        Ok(holder.unwrap_or(&self.world.host).clone())
    }

    pub fn node_layout(&self, name: &str) -> Result<&NodeLayout> {
        let node = self.wiring.layout.nodes.iter().find(|node| node.name == name);
        node.with_context(|| format!("the lab has no node `{name}`"))
    }

    pub fn node(&self, name: &str) -> Result<Host> {
        Ok(self.nodes[self.node_layout(name)?.index].host.clone())
    }
}

/// The nodes' `podCIDRs`, and the addresses of the pods that lie outside them.
pub fn pod_ranges(cluster: &Cluster) -> Vec<IpNet> {
    let pods = cluster.pods().filter(|pod| !pod.host_network && !pod.finished);
    let addresses = pods.flat_map(|pod| &pod.ips).map(|&address| IpNet::from(address));
    let cidrs = cluster.nodes().flat_map(|node| &node.pod_cidrs).copied();
    IpNet::aggregate(&cidrs.chain(addresses).collect())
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
