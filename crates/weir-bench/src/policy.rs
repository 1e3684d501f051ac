//! One agent's share of a very large cluster with policy.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, Map, MapData};
use serde_json::{Value, json};
use weir_lab::{Lab, Options};
use weir_model::{Cluster, Key, Node, Object, Pod};

use crate::args::Args;
use crate::figure::{limits, median};
use crate::forms::Form;
use crate::machine;
use crate::replay::{self, Kind, OTHER_PODS, Replay};

const NAMESPACES: u32 = 10_000;
const PODS_IN_EACH: u32 = 15;
const LOCAL_PODS: u32 = 110;
const TEAMS: u32 = 100;
const NODE: &str = "here";

/// A pod of the cluster. The first of every 90th namespace runs on the agent's node.
#[derive(Clone, Copy)]
struct Member {
    namespace: u32,
    index: u32,
}

impl Member {
    fn local(number: u32) -> Self {
        Self { namespace: 90 * number, index: 0 }
    }

    fn local_number(self) -> Option<u32> {
        Some(self.namespace / 90).filter(|&number| {
            self.index == 0 && self.namespace.is_multiple_of(90) && number < LOCAL_PODS
        })
    }

    fn key(self) -> Key {
        Key::new(
            format!("namespace-{}", self.namespace),
            format!("app-{}-5d8f7c9b6d-{:05}", self.index % 3, self.index),
        )
    }

    fn ip(self) -> Ipv4Addr {
        let local = self.local_number().map(|number| 0x0af4_0102 + number);
        local.unwrap_or(0x0a80_0000 + 16 * self.namespace + self.index).into()
    }

    fn json(self, app: u32) -> Value {
        let (key, number) = (self.key(), 16 * self.namespace + self.index);
        let node = self.local_number().map_or(format!("node-{}", number % 5000), |_| NODE.into());
        let hash = format!("{:010x}", 3 * self.namespace + self.index % 3);
        json!({
            "metadata": {
                "namespace": key.namespace, "name": key.name, "resourceVersion": "1", "uid": format!("{number:032x}"),
                "labels": {"app": format!("app-{app}"), "pod-template-hash": hash},
                "ownerReferences": [{"kind": "ReplicaSet", "name": format!("app-{app}-{hash}"), "controller": true}],
            },
            "spec": {"nodeName": node, "containers": [{"name": "main", "ports": [{"name": "http", "containerPort": 8080}]}]},
            "status": {"phase": "Running", "podIP": self.ip(), "conditions": [{"type": "Ready", "status": "True"}]},
        })
    }
}

fn policy(namespace: u32, name: &str, spec: Value) -> Value {
    json!({"metadata": {"namespace": format!("namespace-{namespace}"), "name": name}, "spec": spec})
}

fn lists(form: Form) -> [(Kind, replay::List); 5] {
    // One isolates the namespace both ways. The other opens an app to a team's 100 namespaces.
    let policies = |number| {
        let team = format!("team-{}", number / 90 % TEAMS);
        [policy(number, "isolate", form.isolate()), policy(number, "serve", form.serve(&team))]
    };
    let members = || {
        (0..NAMESPACES)
            .flat_map(|namespace| (0..PODS_IN_EACH).map(move |index| Member { namespace, index }))
    };
    let pods = |local| {
        replay::list(
            members()
                .filter(|it| it.local_number().is_some() == local)
                .map(|it| it.json(it.index % 3)),
        )
    };
    let namespace = |number| json!({"metadata": {"name": format!("namespace-{number}"), "labels": {"team": format!("team-{}", number % TEAMS)}}});
    [
        ("nodes", replay::list([json!({"metadata": {"name": NODE}})])),
        ("namespaces", replay::list((0..NAMESPACES).map(namespace))),
        (form.kind(), replay::list((0..NAMESPACES).flat_map(policies))),
        ("pods", pods(true)),
        (OTHER_PODS, pods(false)),
    ]
}

/// The node, with a real veth for each of its pods.
fn lab() -> Result<Lab> {
    let node = Node {
        name: NODE.into(),
        pod_cidrs: vec!["10.244.1.0/24".parse()?],
        internal_ips: vec![[172, 18, 0, 11].into()],
        ..Node::default()
    };
    let pod = |it: Member| Pod {
        key: it.key(),
        node: Some(NODE.into()),
        ips: vec![it.ip().into()],
        ..Pod::default()
    };
    let pods = (0..LOCAL_PODS).map(|number| Object::from(pod(Member::local(number))));
    Lab::new(Cluster::from_iter(pods.chain([node.into()])), &Options::default())
}

/// Times changes by the one write that puts each in force.
struct Stopwatch<'a> {
    replay: &'a Replay,
    generation: Array<MapData, u64>,
}

impl Stopwatch<'_> {
    /// In milliseconds.
    fn time(&self, change: &str, member: Member, app: u32) -> Result<f64> {
        std::thread::sleep(Duration::from_millis(20));
        let (before, pod) = (self.generation.get(&0, 0)?, member.json(app));
        let began = Instant::now();
        self.replay.send(member.local_number().map_or(OTHER_PODS, |_| "pods"), change, &pod)?;
        while self.generation.get(&0, 0)? == before {
            ensure!(
                began.elapsed() < Duration::from_secs(10),
                "a change to {} never reached the kernel",
                member.key()
            );
            // Spinning would slow the agent, where two cores are threads of one.
            std::thread::sleep(Duration::from_micros(50));
        }
        Ok(began.elapsed().as_secs_f64() * 1000.0)
    }
}

/// The longest that a new Service waits, in milliseconds, while a local pod's policy of so many blocks and
/// 300 ports comes or changes. The programs' settings change with each Service.
fn service_delay(
    replay: &Replay,
    form: Form,
    settings: &Array<MapData, [u64; 3]>,
    blocks: u32,
) -> Result<f64> {
    let mut longest = Duration::ZERO;
    for round in 0..5 {
        let address = |at| Ipv4Addr::from(0x0b00_0000 + (round << 20) + 2 * at);
        let cidrs = Vec::from_iter((0..blocks).map(|at| format!("{}/32", address(at))));
        let ports = Vec::from_iter((0..300).map(|at| 7000 + 2 * at + round));
        let policy = policy(0, "large", form.open(&cidrs, &ports));
        let service = json!({
            "metadata": {"namespace": "namespace-0", "name": "waiting"},
            "spec": {"clusterIP": "10.96.0.1", "ports": [{"port": 1 + round + blocks}]},
        });
        replay.send(form.kind(), "MODIFIED", &policy)?;
        // Service after Service, so that one comes at the worst moment.
        let (first, mut before) = (Instant::now(), settings.get(&0, 0)?);
        for change in ["ADDED", "DELETED"].into_iter().cycle() {
            let began = Instant::now();
            replay.send("services", change, &service)?;
            while settings.get(&0, 0)? == before {
                ensure!(
                    began.elapsed() < Duration::from_secs(60),
                    "a Service never reached the kernel"
                );
                std::thread::sleep(Duration::from_micros(50));
            }
            (longest, before) = (longest.max(began.elapsed()), settings.get(&0, 0)?);
            if change == "DELETED" && first.elapsed() > Duration::from_secs(1) {
                break;
            }
        }
    }
    Ok(longest.as_secs_f64() * 1000.0)
}

/// Gives its tables, and the figures that are over their limits.
pub fn measure(args: &Args) -> Result<(String, Vec<String>)> {
    let (mut tables, mut all_misses) = (Vec::new(), Vec::new());
    for &form in &args.forms {
        let (table, misses) = measure_form(args, form)?;
        tables.push(table);
        all_misses.extend(misses.iter().map(|miss| format!("with {form:?} policies, {miss}")));
    }
    Ok((tables.join("\n"), all_misses))
}

fn measure_form(args: &Args, form: Form) -> Result<(String, Vec<String>)> {
    let lab = lab()?;
    let agent = lab.agent(NODE)?;
    let replay = Replay::feeding(agent, args, &lab.dir(), lists(form))?;
    let pid = agent.pid().context("the agent has ended")?;
    let compiled = machine::metric(agent, "kubeproxy_sync_full_proxy_rules_duration_seconds_sum")?;

    let api = machine::api_costs(agent)?;

    let pinned = |name: &str| {
        MapData::from_pin(format!("/proc/{pid}/root{}/maps-v2/{name}", agent.pin_dir.display()))
            .map(Map::Array)
    };
    let watch = Stopwatch { replay: &replay, generation: pinned("generation")?.try_into()? };
    let settings = pinned("settings")?.try_into()?;
    let mut times: [Vec<f64>; 4] = Default::default();
    for round in 0..args.rounds.unwrap_or(41) {
        let local = Member::local(round % LOCAL_PODS);
        let remote = Member { index: PODS_IN_EACH, ..local };
        times[0].push(watch.time("ADDED", remote, 1)?);
        times[1].push(watch.time("MODIFIED", remote, 2)?);
        watch.time("DELETED", local, 0)?;
        times[2].push(watch.time("ADDED", local, 1)?);
        times[3].push(watch.time("MODIFIED", local, 0)?);
    }

    let megabytes = |mebibytes: f64| mebibytes * 1.048_576;
    let (resident, peak) = (machine::resident_mib(pid)?, machine::peak_mib(pid)?);
    let maps = machine::maps_mib(pid)?;
    replay.expire()?;
    let relisted = machine::peak_mib(pid)?;
    agent.stop()?;
    agent.start()?;
    let restarted = machine::peak_mib(agent.pid().context("the agent has ended")?)?;
    let delay = |blocks| service_delay(&replay, form, &settings, blocks);

    let rows = [
        ("compiling and writing all policy, s", compiled, Some(2.0)),
        ("resident memory, MB", megabytes(resident), Some(150.0)),
        ("its peak, MB", megabytes(peak), Some(150.0)),
        ("its peak when all is listed again, MB", megabytes(relisted), Some(150.0)),
        ("its peak after a restart, MB", megabytes(restarted), Some(150.0)),
        ("eBPF maps in the kernel, MB", megabytes(maps), None),
        ("another node's pod arrives, ms", median(&times[0]), Some(5.0)),
        ("another node's pod is relabelled, ms", median(&times[1]), Some(5.0)),
        ("a local pod arrives, ms", median(&times[2]), Some(5.0)),
        ("a local pod is relabelled, ms", median(&times[3]), Some(5.0)),
        (
            "a Service waits for a policy of 5,000 blocks and 300 ports, ms",
            delay(5000)?,
            Some(100.0),
        ),
        ("the same for 32,000 blocks, ms", delay(32_000)?, Some(100.0)),
        ("the same for 50,000, which is oversized, ms", delay(50_000)?, Some(100.0)),
    ];
    let (pods, policies) = (NAMESPACES * PODS_IN_EACH, 2 * NAMESPACES);
    let caption = format!(
        "{pods} pods in {NAMESPACES} namespaces with {policies} {form:?} policies, {LOCAL_PODS} pods being local."
    );
    let api = machine::API_COSTS.into_iter().zip(api).map(|(figure, value)| (figure, value, None));
    Ok(limits(&caption, &Vec::from_iter(rows.into_iter().chain(api))))
}
