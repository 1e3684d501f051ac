//! One node in namespaces of its own, where the test plays the network and the node's stack.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, TcpListener};
use std::process::Command;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use weir_model::{Cluster, Family, Reason, Settings, Touched, Update, Verdict};
use weir_plan::policy::PolicyOptions;
use weir_plan::{Changes, Datapath, Device, IfIndex, NodeFacts, Planner, Role, ShortCutOptions};
pub use weir_testkit::random::node::*;

use super::netfilter::{Client, Netfilter, asks_for_dnat};
use super::packet::{self, Ends, MAC, Read, Turn};
use crate::abi::{RESERVED_REASSEMBLY, addr};
use crate::forward::reserved;
use crate::load::object::Program;
use crate::sys::{self, Hook};
use crate::{Clients, Ebpf, Limits, Options, PolicyMode};

pub const LIMITS: Limits = Limits {
    flows: 1 << 16,
    frontends: 1024,
    backends: 1024,
    ranges: 1024,
    policy_rules: 1 << 20,
    policy_peers: 2048,
};

const LOOPBACK: u32 = 1;
const UPLINK: u32 = 10;
const FIRST_VETH: u32 = 20;
const PASS: i32 = -1;
const DROP: i32 = 2;
const REDIRECT: i32 = 7;

/// Where a packet is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Node,
    Veth(u32),
    Network,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Delivered(Ends),
    Refused(Verdict, Option<Reason>),
}

pub struct Node {
    pub datapath: Ebpf,
    pub cluster: Cluster,
    pub planner: Planner,
    pub facts: NodeFacts,
    pub all_pods: bool,
    /// Holds from the next restart.
    pub short_cut: ShortCutOptions,
    refusals: BTreeMap<String, u64>,
    netfilter: Netfilter,
    /// What the last frame asked of netfilter.
    priority: Cell<u32>,
}

/// Runs `test` on a thread with its own network and mounts, and gives it the options to load with.
pub fn sealed(test: impl FnOnce(Options) + Send) {
    let pins = tempfile::tempdir().unwrap();
    let inside = || {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_FS)
            .expect("these tests need root; run ./dev test");
        mount::<str, _, str, str>(None, "/", None, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None)
            .unwrap();
        mount::<_, _, _, str>(Some("bpf"), pins.path(), Some("bpf"), MsFlags::empty(), None)
            .unwrap();
        wire();
        let _backends = BACKEND_PORTS.map(|port| TcpListener::bind(("::", port)).unwrap());
        test(Options {
            pin_dir: pins.path().join("weir"),
            cgroup_root: None,
            services: Clients { pods: true, others: true },
            sockets: Clients { pods: false, others: false },
            tcx: true,
            policy_mode: PolicyMode::Enforce,
            limits: LIMITS,
        });
    };
    std::thread::scope(|scope| scope.spawn(inside).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

/// Just enough for the programs' route lookups. No packet ever crosses these devices.
fn wire() {
    for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
        std::fs::write(format!("/proc/sys/net/{setting}"), "1").unwrap();
    }
    let veth = |name: &str, index: u32| {
        let peer = index + 100;
        format!(
            "ip link add {name} index {index} address 02:00:00:00:00:01 up type veth peer far{index} index {peer}; ip link set far{index} up;"
        )
    };
    let mut script = format!("ip link set lo up; {}", veth("eth0", UPLINK));
    for family in Family::ALL {
        let (node, held, gateway) =
            (ip(family, NODE_IP), ip(family, HELD_IP), ip(family, [172, 18, 0, 1]));
        let nodad = if family == Family::V6 { "nodad" } else { "" };
        script += &format!(
            "ip addr add {node} dev eth0 {nodad}; ip addr add {held} dev lo; ip route add default via {gateway} dev eth0 onlink;"
        );
    }
    for pod in 0..PODS {
        script += &veth(&format!("pod{pod}"), FIRST_VETH + u32::from(pod));
        script.extend(
            both(local_pod_ip(pod))
                .iter()
                .map(|address| format!("ip route add {address} dev pod{pod};")),
        );
    }
    assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success());
}

fn facts() -> NodeFacts {
    let device = |index, role| Device {
        index,
        name: format!("device{index}"),
        role,
        mac: Some(MAC),
        snat_addresses: both(NODE_IP),
        ..Device::default()
    };
    let veths = (0..PODS).map(|pod| {
        device(
            IfIndex(FIRST_VETH + u32::from(pod)),
            Role::Pod {
                addresses: both(local_pod_ip(pod)),
                mac: MAC,
                netns: pod.into(),
                is_pod: true,
            },
        )
    });
    NodeFacts {
        addresses: BTreeSet::from_iter(
            [both(NODE_IP), both(HELD_IP), vec![[127, 0, 0, 1].into()]].concat(),
        ),
        devices: [device(IfIndex(LOOPBACK), Role::Loopback), device(IfIndex(UPLINK), Role::Uplink)]
            .into_iter()
            .chain(veths)
            .collect(),
        ..NodeFacts::default()
    }
}

fn is_for_reassembly(frame: &[u8]) -> bool {
    let [v4, v6] = Family::ALL.map(|family| addr(reserved(family, RESERVED_REASSEMBLY)));
    frame.get(30..34) == Some(&v4[12..]) || frame.get(38..54) == Some(&v6)
}

pub fn new_planner(settings: Settings) -> Planner {
    Planner::new(NAME.into(), settings, Some(PolicyOptions::default()), BTreeMap::new())
}

impl Node {
    /// With its programs loaded, and nothing written.
    pub fn load(options: Options, settings: Settings) -> Self {
        Self {
            datapath: Ebpf::load(options).unwrap(),
            cluster: Cluster::default(),
            planner: new_planner(settings),
            facts: facts(),
            all_pods: true,
            short_cut: ShortCutOptions::default(),
            refusals: BTreeMap::new(),
            netfilter: Netfilter::default(),
            priority: Cell::new(0),
        }
    }

    pub fn start(options: Options, cluster: Cluster, settings: Settings) -> Self {
        let mut node = Self::load(options, settings);
        node.update(cluster.into_updates());
        node.new_refusal();
        node
    }

    /// As a restart would, but with the programs left loaded.
    pub fn restart(&mut self, cluster: Cluster, settings: Settings) {
        self.datapath.writer = crate::lb::writer::ServiceWriter::new(&self.datapath.maps).unwrap();
        self.datapath.policy = crate::policy::PolicyWriter::new(&self.datapath.maps).unwrap();
        self.planner = new_planner(settings).with_short_cut(self.short_cut);
        self.cluster = Cluster::default();
        self.update(cluster.into_updates());
    }

    pub fn plan(&mut self, updates: impl IntoIterator<Item = Update>) -> Changes {
        let mut touched = Touched::default();
        for update in updates {
            self.cluster.apply(update, &mut touched);
        }
        self.planner.update(&self.cluster, touched, &self.facts, self.all_pods)
    }

    pub fn update(&mut self, updates: impl IntoIterator<Item = Update>) {
        let changes = self.plan(updates);
        let devices = changes.devices;
        self.datapath.apply(changes);
        while self.datapath.is_behind() {
            self.datapath.apply(Changes::default());
        }
        if devices {
            self.datapath.serve(self.planner.devices()).unwrap();
        }
    }

    /// Lets every flow expire.
    pub fn forget_flows(&mut self) {
        self.datapath.sweeper.sweep.round(u64::MAX).unwrap();
    }

    pub fn side_of(&self, address: IpAddr) -> Side {
        let has = |device: &&Device| matches!(&device.role, Role::Pod { addresses, .. } if addresses.contains(&address));
        match self.facts.devices.iter().find(has) {
            Some(veth) => Side::Veth(veth.index.0),
            None if self.facts.addresses.contains(&address) => Side::Node,
            None => Side::Network,
        }
    }

    fn device_towards(&self, side: Side) -> u32 {
        match side {
            Side::Node => LOOPBACK,
            Side::Veth(index) => index,
            Side::Network => UPLINK,
        }
    }

    fn run(&self, hook: Hook, frame: &[u8], device: u32, came_by: u32) -> (i32, Vec<u8>) {
        let program = self.datapath.maps.program(Program::At(hook)).unwrap();
        let (action, frame, priority) = sys::test_run(program, frame, device, came_by);
        self.priority.set(priority);
        (action, frame)
    }

    /// Takes a frame through the hooks that it would meet until netfilter DNATs it, and gives what
    /// comes out, if anything.
    pub fn carry(
        &self,
        from: Side,
        frame: &[u8],
        target: impl Fn(&[u8]) -> Side,
    ) -> Option<Vec<u8>> {
        let came_by = if from == Side::Node { 0 } else { self.device_towards(from) };
        let (mut action, mut frame) = if from == Side::Node {
            (PASS, frame.to_vec())
        } else {
            self.run(Hook::Ingress, frame, came_by, came_by)
        };
        // The stack holds it until it has the whole datagram, and then gives it to the hook again.
        if action == PASS && is_for_reassembly(&frame) {
            return None;
        }
        let is_forwarded = || target(&frame) != Side::Node && !asks_for_dnat(self.priority.get());
        if action == PASS && (from == Side::Node || is_forwarded()) {
            (action, frame) =
                self.run(Hook::Egress, &frame, self.device_towards(target(&frame)), came_by);
        }
        assert!([PASS, DROP, REDIRECT].contains(&action), "action {action}");
        (action != DROP).then_some(frame)
    }

    pub fn send_frame(&mut self, from: Side, frame: &[u8]) -> Fate {
        let target = |frame: &[u8]| match packet::read(frame) {
            Read::Data(ends) => self.side_of(ends.to.ip()),
            Read::Refusal(ends) => self.side_of(ends.from.ip()),
        };
        match self.carry(from, frame, target).map(|frame| packet::read(&frame)) {
            Some(Read::Data(ends)) => Fate::Delivered(ends),
            Some(Read::Refusal(ends)) => {
                assert_eq!(
                    Read::Data(ends),
                    packet::read(frame),
                    "the refusal is for another packet"
                );
                Fate::Refused(Verdict::Reject, self.new_refusal())
            }
            None => Fate::Refused(Verdict::Drop, self.new_refusal()),
        }
    }

    /// Sends a frame that nothing translates. The error is the reason for which it is dropped.
    pub fn pass(&mut self, from: IpAddr, to: IpAddr, frame: &[u8]) -> Result<(), Option<Reason>> {
        let carried = self.carry(self.side_of(from), frame, |_| self.side_of(to));
        carried.map(drop).ok_or_else(|| self.new_refusal())
    }

    pub fn send(&mut self, from: Side, ends: Ends, turn: Turn) -> Fate {
        if let Some((reply, client)) = self.netfilter.translate_back(ends) {
            let device = match client {
                Client::Node => self.datapath.node_device.unwrap(),
                Client::Outside => UPLINK,
            };
            let came_by = if from == Side::Node { 0 } else { self.device_towards(from) };
            let (action, frame) = self.run(Hook::Egress, &reply.frame(turn), device, came_by);
            return match packet::read(&frame) {
                Read::Data(ends) if action != DROP => Fate::Delivered(ends),
                _ => Fate::Refused(Verdict::Drop, self.new_refusal()),
            };
        }
        match self.send_frame(from, &ends.frame(turn)) {
            Fate::Delivered(seen) => {
                let priority = self.priority.get();
                Fate::Delivered(self.netfilter.translate(&self.datapath.maps, seen, priority))
            }
            refused => refused,
        }
    }

    /// Opens a connection. If it is delivered, the reply must come back as the client expects it, and the
    /// client's next packet must follow the first.
    pub fn connect(&mut self, from: Side, ends: Ends) -> Fate {
        let fate = self.send(from, ends, Turn::Opening);
        if let Fate::Delivered(seen) = fate {
            let reply = self.send(self.side_of(seen.to.ip()), seen.reversed(), Turn::Reply);
            assert_eq!(
                reply,
                Fate::Delivered(ends.reversed()),
                "the reply to {ends:?}, seen as {seen:?}"
            );
            assert_eq!(self.send(from, ends, Turn::Later), fate, "the second packet of {ends:?}");
        }
        fate
    }

    /// The reason whose counter has risen since the last call.
    fn new_refusal(&mut self) -> Option<Reason> {
        let counters = self.datapath.events.counters();
        let now: BTreeMap<_, _> = counters.dropped.into_iter().chain(counters.rejected).collect();
        let risen = now.iter().find(|(reason, count)| self.refusals.get(*reason) != Some(count));
        let reason = risen.and_then(|(reason, _)| Reason::from_word(reason));
        self.refusals = now;
        reason
    }
}
