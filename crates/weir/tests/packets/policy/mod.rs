//! Network policy, as packets meet it.

mod audit;
mod beside;
mod budget;
mod cases;
mod changes;
mod forgery;
mod limits;
mod live;
mod neighbours;
mod node;
mod odd_packets;
mod pods;
mod protocols;
pub mod scene;
mod tunnels;
mod vendors;

use std::net::SocketAddr;

use serde_json::Value;
use socket2::Type;
use weir_lab::{AgentCommand, Datagrams, Host, Options, TIMEOUT, Tap};
use weir_model::{Family, Verdict};

use self::scene::Scene;
use crate::craft;
use crate::manifests::*;
use crate::test_cluster::{
    Client, MOMENT, SLOW, TestCluster, WEIR, Want, bound, bridged, cross, eventually, key,
};

/// A pod that the lab does not start with.
const NEW_A: Pod = Pod { name: "new-a", node: A, host: Some(20) };

/// Agents that make up no address, as on a real node.
pub fn agents(cluster: &TestCluster, flags: &[&str]) -> AgentCommand {
    AgentCommand { program: WEIR.into(), arguments: vec!["-f".into(), cluster.file().into()] }
        .with(flags)
}

pub fn start_with(options: &Options, flags: &[&str], scene: &Scene) -> TestCluster {
    let cluster = TestCluster::without_agents(options, scene);
    cluster.lab.start_agents(&agents(&cluster, flags)).unwrap();
    cluster
}

fn start(scene: &Scene) -> TestCluster {
    start_with(&Options::default(), &[], scene)
}

/// The two labs that differ most: routed with every fast path, and bridged under netfilter with none.
fn both_ways(scene: &Scene, test: impl Fn(&TestCluster)) {
    test(&start(scene));
    eprintln!("routed veths passed; now on a bridge");
    let options = Options { br_netfilter: true, drop_invalid: true, ..bridged() };
    test(&start_with(&options, SLOW, scene));
}

fn by(pod: Pod) -> Client {
    Client::Pod(pod)
}

/// Checks flows to a pod's own addresses, in both families and all three protocols.
#[track_caller]
fn reach(cluster: &TestCluster, rows: &[(Client, Pod, Verdict)]) {
    reach_port(cluster, BACKEND_PORT, rows);
}

#[track_caller]
fn reach_port(cluster: &TestCluster, port: u16, rows: &[(Client, Pod, Verdict)]) {
    cluster.expect(cross(rows, Family::ALL).into_iter().map(|((client, pod, verdict), family)| {
        let want = match verdict {
            Verdict::Allow => Want::Lands(std::slice::from_ref(pod)),
            Verdict::Drop => Want::Drop,
            other => panic!("policy does not {other} a flow to one pod"),
        };
        (*client, pod.ips().at(family, port), want)
    }));
}

/// Checks each row in both families.
#[track_caller]
fn through(cluster: &TestCluster, target: impl Fn(Family) -> SocketAddr, rows: &[(Client, Want)]) {
    let rows = cross(rows, Family::ALL).into_iter();
    cluster.expect(rows.map(|(&(client, want), family)| (client, target(family), want)));
}

/// Changes the lab's pods, and waits until the agent has found the new veth of `pod`.
pub fn plug_in(cluster: &TestCluster, scene: &Scene, pod: Pod) {
    cluster.build(scene);
    let veth = cluster.lab.veth(&key(pod)).unwrap();
    eventually("the new veth", || {
        let status = cluster.agent(pod.node).status().unwrap();
        let mut devices = status["devices"].as_array().unwrap().iter();
        devices.any(|it| it["name"] == veth && it["addresses"].as_array().unwrap().len() == 2)
    });
}

/// A UDP socket on a chosen port, so that a later one can pose as the same flow.
pub fn udp_from(host: &Host, port: u16, target: SocketAddr) -> Datagrams {
    Datagrams::over(bound(host, target, Type::DGRAM, port), target).unwrap()
}

#[track_caller]
fn assert_delivered(tap: &Tap, mark: &[u8]) {
    let found = tap.find(TIMEOUT, |packet| craft::holds(packet, mark)).unwrap();
    assert!(found.is_some(), "`{}` did not arrive", mark.escape_ascii());
}

/// Fails if what `send` sends with `mark` in it reaches one of `pods`.
#[track_caller]
pub fn assert_never_delivered(
    cluster: &TestCluster,
    pods: &[Pod],
    mark: &[u8],
    send: impl FnOnce(),
) {
    let taps = Vec::from_iter(pods.iter().map(|&pod| cluster.pod(pod).tap().unwrap()));
    send();
    for (&pod, tap) in pods.iter().zip(taps) {
        // A round trip that is always allowed, so that a busy machine is no reason for the silence.
        cluster.node(pod.node).connect(pod.ips().at(Family::V4, BACKEND_PORT)).unwrap();
        let found = tap.find(MOMENT, |packet| craft::holds(packet, mark).map(|()| packet.to_vec()));
        if let Some(packet) = found.unwrap() {
            panic!("{} got {:02x?}", pod.name, &packet[..packet.len().min(96)]);
        }
    }
}

/// The packets that `weir status` counts under `dropped` or `audited`.
pub fn counted(cluster: &TestCluster, node: &str, group: &str, name: &str) -> u64 {
    let status = cluster.agent(node).status().unwrap();
    status["counters"][group].as_object().unwrap().get(name).map_or(0, |it| it.as_u64().unwrap())
}

/// The `entries`, `limit` or `missing` of a map.
pub fn map(cluster: &TestCluster, node: &str, name: &str, field: &str) -> u64 {
    let status = cluster.agent(node).status().unwrap();
    let map = status["maps"].as_array().unwrap().iter().find(|map| map["name"] == name);
    map.unwrap_or_else(|| panic!("no map {name} in {status}"))[field].as_u64().unwrap()
}

/// All that `weir status` lists as problems, as one text.
pub fn problems(cluster: &TestCluster, node: &str) -> String {
    let status = cluster.agent(node).status().unwrap();
    status["problems"].as_array().unwrap().iter().map(Value::to_string).collect()
}
