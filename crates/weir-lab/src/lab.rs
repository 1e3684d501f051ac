//! A running lab, as its users see it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use itertools::Itertools;
use weir_model::trace::{Flow, Origin};
use weir_model::{Cluster, Key, Pod, Protocol};

use crate::hosts::hosts;
use crate::layout::NodeLayout;
use crate::network::{Network, pod_ranges};
use crate::probe::{Stragglers, probe};
use crate::wiring::router_link;
use crate::{
    Agent, AgentCommand, Host, Listener, Options, Outcome, PodWiring, Switch, Tap, in_parallel,
    lock, preflight, wait_for,
};

/// The most flows that are probed at once, which bounds threads and sockets.
const PARALLEL_FLOWS: usize = 32;

/// A cluster built from network namespaces. Dropping it kills every process in it and removes all that
/// it made.
pub struct Lab {
    agents: Vec<Agent>,
    cluster: Mutex<Arc<Cluster>>,
    network: Mutex<Network>,
}

impl Lab {
    /// Builds the nodes and pods of a completed cluster, with their servers and no agent yet.
    pub fn new(cluster: Cluster, options: &Options) -> Result<Self> {
        // On a bridge, the replies from a hostPort to its neighbours meet netfilter only so.
        let maps =
            |pod: &Pod| pod.is_selectable() && pod.ports.iter().any(|it| it.host_port.is_some());
        let needs_it = matches!(options.pods, PodWiring::Bridge { .. }) && cluster.pods().any(maps);
        let options =
            &Options { br_netfilter: options.br_netfilter || needs_it, ..options.clone() };
        preflight(options)?;
        let network = Network::build(&cluster, options)?;
        network.sandbox.set_hosts(&hosts(&cluster))?;
        // In a real network, the agents must do with their defaults.
        let ranges = if options.preset.is_some() { Vec::new() } else { pod_ranges(&cluster) };
        let agent = |node: &NodeLayout| {
            let (name, dir) = (node.folder(), &network.sandbox.dir);
            Ok(Agent {
                node: node.name.clone(),
                host: network.node(&node.name)?,
                run_dir: dir.join(&name),
                pin_dir: network.sandbox.bpffs().join(&name),
                cgroup: network.sandbox.cgroup.join(&name),
                cluster_cidr: ranges.iter().join(","),
                log: dir.join(format!("{name}.log")),
                running: Mutex::default(),
            })
        };
        let agents = network.wiring.layout.nodes.iter().map(agent).collect::<Result<_>>()?;
        Ok(Self { agents, cluster: Mutex::new(Arc::new(cluster)), network: Mutex::new(network) })
    }

    /// Starts an agent on every node, and waits until all are ready.
    pub fn start_agents(&self, command: &AgentCommand) -> Result<()> {
        in_parallel(&self.agents, |agent| {
            agent.spawn(command).and_then(|()| agent.wait_until_ready())
        })
        .map(drop)
    }

    /// One for each node, running or not.
    pub fn agents(&self) -> &[Agent] {
        &self.agents
    }

    pub fn agent(&self, node: &str) -> Result<&Agent> {
        let agent = self.agents.iter().find(|agent| agent.node == node);
        agent.with_context(|| format!("the lab has no node `{node}`"))
    }

    /// Runs `change`, and waits until every running agent has applied something new.
    pub fn apply(&self, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let running = self.agents.iter().filter(|agent| agent.pid().is_some());
        let before = in_parallel(running, |agent| Ok((agent, agent.generation()?)))?;
        change()?;
        in_parallel(before, |(agent, before)| {
            let what = format!("the agent of {} to apply a change", agent.node);
            wait_for(&what, || Ok((agent.generation()? > before).then_some(())))
        })
        .map(drop)
    }

    pub fn cluster(&self) -> Arc<Cluster> {
        lock(&self.cluster).clone()
    }

    /// Adds and removes pods, and opens ports, to match `cluster`. Nodes stay as they were built, and
    /// the agents are not told.
    pub fn set_cluster(&self, cluster: Cluster) -> Result<()> {
        let mut network = lock(&self.network);
        network.follow(&cluster)?;
        network.sandbox.set_hosts(&hosts(&cluster))?;
        *lock(&self.cluster) = Arc::new(cluster);
        Ok(())
    }

    /// A folder that is removed with the lab.
    pub fn dir(&self) -> PathBuf {
        lock(&self.network).sandbox.dir.clone()
    }

    pub fn node(&self, name: &str) -> Result<Host> {
        lock(&self.network).node(name)
    }

    /// The Open vSwitch of a node, under [`PodWiring::Ovs`](crate::PodWiring::Ovs).
    pub fn switch(&self, node: &str) -> Result<Arc<Switch>> {
        let network = lock(&self.network);
        let switch = network.switches.get(network.node_layout(node)?.index);
        switch.cloned().context("the lab has no Open vSwitch")
    }

    /// A pod, or the first pod of a workload.
    pub fn pod(&self, key: &Key) -> Result<Host> {
        Ok(lock(&self.network).pod(key)?.0)
    }

    /// The name of the node's end of a pod's veth.
    pub fn veth(&self, key: &Key) -> Result<String> {
        lock(&self.network).pod(key)?.1.with_context(|| format!("{key} is a hostNetwork pod"))
    }

    /// A host with `address`, all of whose packets enter the cluster by the node `via`. As behind a
    /// load balancer, asking for the same address with another node moves its open connections too.
    pub fn outside(&self, address: IpAddr, via: &str) -> Result<Host> {
        lock(&self.network).outside(address, via)
    }

    /// A host with no server of the lab's, which reaches every node and pod and is reached by them.
    pub fn spare(&self) -> Result<Host> {
        lock(&self.network).spare()
    }

    /// What joins the nodes to each other and to the outside.
    pub fn router(&self) -> Host {
        lock(&self.network).router.clone()
    }

    /// Starts to record what passes between the router and a node's first card.
    pub fn tap_uplink(&self, node: &str) -> Result<Tap> {
        let network = lock(&self.network);
        network.router.tap_device(&router_link(network.node_layout(node)?))
    }

    /// Where the packets of `flow` are made.
    pub fn client(&self, flow: &Flow) -> Result<Host> {
        match (&flow.origin, &flow.host_pod) {
            (Origin::Pod(key), _) | (_, Some(key)) => self.pod(key),
            (Origin::Node, _) => self.node(&flow.node),
            (Origin::Outside, _) => self.outside(flow.source, &flow.node),
        }
    }

    /// Makes whoever holds the address answer on that port too. Without this, pods and nodes answer on
    /// their container ports and on those of the slices that name them.
    pub fn serve(&self, address: SocketAddr, protocol: Protocol) -> Result<()> {
        lock(&self.network).serve(address.ip(), [(protocol, address.port())])
    }

    /// One more server, which is `host`'s own. On `::` it takes both families. `share_port` is
    /// `SO_REUSEPORT`.
    pub fn listen(
        &self,
        host: &Host,
        address: SocketAddr,
        protocol: Protocol,
        share_port: bool,
    ) -> Result<Listener> {
        Listener::open(host, &lock(&self.network).runtime, address, protocol, share_port)
    }

    /// Probes all flows, side by side where it can. The outcomes are in the same order.
    pub fn probe(&self, flows: &[Flow]) -> Result<Vec<Outcome>> {
        self.probe_with(flows, Stragglers::Repeated)
    }

    pub fn probe_with(&self, flows: &[Flow], stragglers: Stragglers) -> Result<Vec<Outcome>> {
        let cluster = self.cluster();
        let nodes = self.agents.iter().map(|agent| &agent.host);
        let switched = Vec::from_iter(nodes.filter(|node| node.ovs_dir.is_some()));
        let mut outcomes = BTreeMap::new();
        let mut waiting: Vec<_> = flows.iter().enumerate().collect();
        while !waiting.is_empty() {
            crate::interrupt::check()?;
            // An outside address enters by one node at a time.
            let (mut entries, mut taken) = (BTreeMap::new(), 0);
            let now = waiting.extract_if(.., |(_, flow)| {
                let free = flow.origin != Origin::Outside
                    || *entries.entry(flow.source).or_insert(&flow.node) == &flow.node;
                taken += usize::from(free);
                free && taken <= PARALLEL_FLOWS
            });
            let now: Vec<_> =
                now.map(|(at, flow)| Ok((at, flow, self.client(flow)?))).collect::<Result<_>>()?;
            // An address that nothing translates must answer too, or a leak would look like a reject.
            for (_, flow, _) in &now {
                let port = flow.portless.is_none().then_some((flow.protocol, flow.target.port()));
                lock(&self.network).serve(flow.target.ip(), port)?;
            }
            outcomes.extend(in_parallel(now, |(at, flow, host)| {
                let witness = match flow.origin {
                    Origin::Pod(_) => self.node(&flow.node)?,
                    _ => host.clone(),
                };
                let holder = match flow.target.ip().is_loopback() {
                    true => host.clone(),
                    false => lock(&self.network).holder(flow.target.ip(), &flow.node)?,
                };
                Ok((at, probe(&host, &holder, &witness, &switched, &cluster, flow, stragglers)?))
            })?);
        }
        Ok(outcomes.into_values().collect())
    }
}
