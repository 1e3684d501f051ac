//! One node of a lab, whose bridge the test programs in the agent's place.

use std::collections::BTreeSet;
use std::io::{BufReader, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixStream;

use serde::Deserialize;
use serde_json::{Value, json};
use weir_lab::{BRIDGE, Lab, PodWiring};
use weir_model::trace::{Flow, Origin};
use weir_model::{Cluster, Family, Protocol, Settings, Touched, Update, Verdict};
use weir_plan::policy::PolicyOptions;
use weir_plan::{Datapath, Device, IfIndex, NodeFacts, Planner, Role};
use weir_testkit::random::Random;
use weir_testkit::random::node::*;

use crate::bridge::{Bridge, value};
use crate::flow::field::{HAS_SNAT, WENT_TO_POD};
use crate::flow::{Style, cookie};
use crate::pipeline::{Refusal, out_of_range};
use crate::steering::{MADE_BY_NODE, NEXT_HOP};
use crate::{Options, Ovs};

pub struct Node {
    pub datapath: Ovs,
    pub bridge: Bridge,
    pub cluster: Cluster,
    pub options: Options,
    planner: Planner,
    facts: NodeFacts,
    control: UnixStream,
}

/// What becomes of a connection's first packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fate {
    Lands { at: SocketAddr, snat: bool, on_port: bool },
    Refused(Verdict, &'static str),
}

/// Runs `test` inside the node that random clusters call [`NAME`].
pub fn on_node(test: impl FnOnce(&mut Node) + Send) {
    let any = Random::new(0).cluster(false);
    let pods = Vec::from_iter(any.pods().filter(|pod| pod.node.as_deref() == Some(NAME)).cloned());
    let objects = pods.iter().cloned().map(Into::into);
    let cluster = objects.chain([any.node(NAME).unwrap().clone().into()]).collect();
    let lab = Lab::new(cluster, &weir_lab::Options { pods: PodWiring::Ovs, ..Default::default() });
    let lab = lab.expect("these tests need root and Open vSwitch; run ./dev test");

    let inside = || {
        let device = |name: String, role| Device {
            index: IfIndex(nix::net::if_::if_nametoindex(name.as_str()).unwrap()),
            name,
            role,
            mac: Some([2; 6]),
            node_addresses: both(NODE_IP),
            ..Device::default()
        };
        let veths = pods.iter().zip(1u8..).map(|(pod, number)| {
            let role = Role::Pod {
                addresses: pod.ips.clone(),
                mac: [2, 0, 0, 0, 0, number],
                netns: number.into(),
                is_pod: true,
            };
            device(lab.veth(&pod.key).unwrap(), role)
        });
        let facts = NodeFacts {
            addresses: BTreeSet::from_iter([both(NODE_IP), both(HELD_IP)].concat()),
            devices: veths.chain([device(BRIDGE.into(), Role::Uplink)]).collect(),
            ..NodeFacts::default()
        };
        let run_dir = lab.switch(NAME)?.dir.clone();
        let pid = std::fs::read_to_string(run_dir.join("ovs-vswitchd.pid"))?;
        let options =
            Options { bridge: BRIDGE.into(), run_dir: run_dir.clone(), cgroup_root: None };
        test(&mut Node {
            datapath: Ovs::open(options.clone())?,
            control: UnixStream::connect(run_dir.join(format!("ovs-vswitchd.{}.ctl", pid.trim())))?,
            bridge: Bridge { name: BRIDGE.into(), run_dir },
            cluster: Cluster::default(),
            planner: Planner::new(NAME.into(), Settings::default(), None, Default::default()),
            options,
            facts,
        });
        Ok(())
    };
    lab.node(NAME).unwrap().enter(inside).unwrap();
}

impl Node {
    /// As a new agent would, with whatever the bridge holds.
    pub fn restart(&mut self, cluster: Cluster, settings: &Settings) {
        self.datapath = Ovs::open(self.options.clone()).unwrap();
        let policy = Some(PolicyOptions { by_rule: true, ..PolicyOptions::default() });
        self.planner =
            Planner::new(NAME.into(), settings.clone(), policy, self.datapath.veth_addresses());
        self.cluster = Cluster::default();
        self.update(cluster.into_updates());
    }

    pub fn update(&mut self, updates: impl IntoIterator<Item = Update>) {
        let mut touched = Touched::default();
        updates.into_iter().for_each(|update| self.cluster.apply(update, &mut touched));
        let changes = self.planner.update(&self.cluster, touched, &self.facts, true);
        let devices = changes.devices;
        self.datapath.apply(changes);
        if devices {
            self.datapath.serve(self.planner.devices()).unwrap();
        }
        assert_eq!(self.datapath.errors(), []);
    }

    /// What `ovs-ofctl` prints for a command that takes only the bridge.
    pub fn ask(&self, command: &str) -> String {
        self.bridge.ofctl("--timeout=60", &[command], &[], "").unwrap()
    }

    pub fn holds(&self, address: IpAddr) -> bool {
        self.facts.addresses.contains(&address)
    }

    /// The name of the port that has `address`.
    pub fn port_of(&self, address: IpAddr) -> Option<&str> {
        let has = |it: &&Device| matches!(&it.role, Role::Pod { addresses, .. } if addresses.contains(&address));
        Some(&self.facts.devices.iter().find(has)?.name)
    }

    /// Follows a packet until it is refused, or its connection is committed. `hash` picks the bucket.
    pub fn trace(&self, flow: &Flow, hash: u16) -> (Fate, String) {
        let entry = match flow.origin {
            Origin::Pod(_) => self.port_of(flow.source).unwrap().to_owned(),
            Origin::Node => format!("LOCAL,dl_src={MADE_BY_NODE},dl_dst={NEXT_HOP}"),
            Origin::Outside => format!("LOCAL,dl_dst={NEXT_HOP}"),
        };
        let (Flow { source, protocol, .. }, target) = (flow, flow.target.ip());
        let (six, ip) = if Family::of(target) == Family::V4 { ("", "nw") } else { ("6", "ipv6") };
        let (port, icmp) = (flow.target.port(), if six.is_empty() { "icmp" } else { "icmpv6" });
        let (kind, fields) = match flow.portless {
            None => {
                (format!("{protocol}{six}"), format!("{protocol}_src={hash},{protocol}_dst={port}"))
            }
            Some(it) if it.family().is_some() => (
                format!("icmp{six}"),
                format!("{icmp}_type={},{icmp}_code={}", it.icmp_type, it.code),
            ),
            Some(it) => (
                (if six.is_empty() { "ip" } else { "ipv6" }).into(),
                format!("nw_proto={}", it.protocol),
            ),
        };
        let packet = format!(
            "in_port={entry},{kind},{ip}_src={source},{ip}_dst={target},nw_ttl=64,{fields},dp_hash={hash}"
        );
        let request = json!({"id": 0, "method": "ofproto/trace", "params": [BRIDGE, packet]});
        (&self.control).write_all(request.to_string().as_bytes()).unwrap();
        let mut reader = serde_json::Deserializer::from_reader(BufReader::new(&self.control));
        let reply = Value::deserialize(&mut reader).unwrap();
        let trace = reply["result"].as_str().unwrap_or_else(|| panic!("{reply}")).to_owned();
        (fate(&trace, flow).unwrap_or_else(|| panic!("{packet} just ends:\n{trace}")), trace)
    }
}

fn fate(trace: &str, flow: &Flow) -> Option<Fate> {
    let actions = trace.lines().filter_map(|line| line.strip_prefix("Datapath actions: "));
    if let Some(commit) = actions.into_iter().find(|actions| actions.contains("ct(commit")) {
        let mark = value(commit, "mark")?.strip_prefix("0x")?.split_once('/')?.0;
        let mark = u128::from_str_radix(mark, 16).ok()?;
        let at = match commit.split_once("nat(dst=") {
            Some((_, backend)) => backend.split_once(')')?.0.parse().ok()?,
            None => flow.target,
        };
        let [snat, on_port] = [HAS_SNAT, WENT_TO_POD].map(|field| mark & field.on().mask != 0);
        return Some(Fate::Lands { at, snat, on_port });
    }
    let verdict = |it: Refusal| if it.rejects() { Verdict::Reject } else { Verdict::Drop };
    let ends = Refusal::ALL.iter().map(|&it| (it.flow(), Fate::Refused(verdict(it), it.word())));
    let mut ends = ends.chain([(out_of_range(), Fate::Refused(Verdict::Drop, "source-range"))]);
    let (_, fate) = ends.find(|(end, _)| {
        let cookie = cookie(&end.key(Style::Numbers), &end.actions(Style::Numbers));
        trace.contains(&format!("cookie {cookie:#x}"))
    })?;
    Some(fate)
}

pub fn flow(node: &Node, source: IpAddr, target: SocketAddr, protocol: Protocol) -> Flow {
    let origin = match node.port_of(source) {
        Some(_) => Origin::Pod(node.cluster.pod_at(source).unwrap().key.clone()),
        None if node.holds(source) => Origin::Node,
        None => Origin::Outside,
    };
    Flow { origin, host_pod: None, node: NAME.into(), source, target, protocol, portless: None }
}
