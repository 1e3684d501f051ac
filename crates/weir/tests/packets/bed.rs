//! A lab with its manifests, in the few words that a scenario needs. Whatever goes wrong panics.

use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use weir_lab::{Agent, AgentCommand, Host, Lab, Options, Outcome, PodWiring};
use weir_model::complete::{Gaps, complete};
use weir_model::judge::{Flow, resolve};
use weir_model::{Cluster, Key, Protocol, Query, Target};

use crate::manifests::{self, PODS, Pod, Service};

pub const WEIR: &str = env!("CARGO_BIN_EXE_weir");

pub fn bridged() -> Options {
    Options { pods: PodWiring::Bridge { hairpin: true }, ..Options::default() }
}

/// A client.
#[derive(Clone, Copy, Debug)]
pub enum Client {
    Pod(Pod),
    Node(&'static str),
    /// With the node that it enters by.
    Outside(manifests::Dual, &'static str),
}

pub struct Bed {
    pub lab: Lab,
    folder: TempDir,
}

impl Bed {
    /// The shared cluster with `services`, routed veths and agents with their defaults.
    pub fn new(services: &[&Service]) -> Self {
        Self::with(&Options::default(), &[], services)
    }

    pub fn with(options: &Options, flags: &[&str], services: &[&Service]) -> Self {
        let bed = Self::without_agents(options, &manifests::list(&PODS, services));
        bed.lab.start_agents(&bed.agent_command(flags)).unwrap();
        bed
    }

    pub fn without_agents(options: &Options, manifests: &impl ToString) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("cluster.yaml");
        std::fs::write(&file, manifests.to_string()).unwrap();
        Self { lab: Lab::new(read(&file), options).unwrap(), folder }
    }

    pub fn file(&self) -> PathBuf {
        self.folder.path().join("cluster.yaml")
    }

    pub fn agent_command(&self, flags: &[&str]) -> AgentCommand {
        AgentCommand::for_files(WEIR, &[self.file()], "default").with(flags)
    }

    /// Replaces all Services, and waits until the running agents have followed.
    pub fn update(&self, services: &[&Service]) {
        self.rewrite(&manifests::list(&PODS, services));
    }

    /// Replaces the manifests, and waits until the lab's pods and the running agents have followed.
    pub fn rewrite(&self, manifests: &impl ToString) {
        let draft = self.folder.path().join(".draft");
        std::fs::write(&draft, manifests.to_string()).unwrap();
        self.lab.set_cluster(read(&draft)).unwrap();
        self.lab.apply(|| Ok(std::fs::rename(&draft, self.file())?)).unwrap();
    }

    pub fn agent(&self, node: &str) -> &Agent {
        self.lab.agent(node).unwrap()
    }

    pub fn node(&self, node: &str) -> Host {
        self.lab.node(node).unwrap()
    }

    pub fn pod(&self, pod: Pod) -> Host {
        self.lab.pod(&key(pod)).unwrap()
    }

    pub fn outside(&self, address: IpAddr, via: &str) -> Host {
        self.lab.outside(address, via).unwrap()
    }

    /// Where `client` makes its sockets for `target`.
    pub fn host(&self, client: Client, target: SocketAddr) -> Host {
        match client {
            Client::Pod(pod) => self.pod(pod),
            Client::Node(node) => self.node(node),
            Client::Outside(ips, via) => {
                self.outside(ips.ip(weir_model::Family::of(target.ip())), via)
            }
        }
    }

    pub fn flow(&self, client: Client, target: SocketAddr, protocol: Protocol) -> Flow {
        let (from, via) = match client {
            Client::Pod(pod) => (key(pod).to_string(), None),
            Client::Node(node) => (format!("node:{node}"), None),
            Client::Outside(ips, via) => {
                (ips.ip(weir_model::Family::of(target.ip())).to_string(), Some(via.into()))
            }
        };
        let to =
            Target { host: weir_model::Host::Address(target.ip()), port: target.port(), protocol };
        resolve(&self.lab.cluster(), &Query { from: from.parse().unwrap(), to, via }).unwrap()
    }

    pub fn probe(&self, client: Client, target: SocketAddr, protocol: Protocol) -> Outcome {
        self.lab.probe(&[self.flow(client, target, protocol)]).unwrap().remove(0)
    }

    /// Probes all rows at once, and fails with every row whose outcome `check` objects to.
    #[track_caller]
    pub fn check<T: Debug>(
        &self,
        rows: Vec<(Flow, T)>,
        check: impl Fn(&Flow, &T, &Outcome) -> bool,
    ) {
        let flows: Vec<_> = rows.iter().map(|(flow, _)| flow.clone()).collect();
        let outcomes = self.lab.probe(&flows).unwrap();
        let failures: Vec<_> = (rows.iter().zip(&outcomes))
            .filter(|((flow, want), outcome)| !check(flow, want, outcome))
            .map(|((Flow { source, node, target, protocol, .. }, want), outcome)| {
                format!(
                    "{source} at {node} to {target}/{protocol}: wanted {want:?}, got {}",
                    summary(outcome)
                )
            })
            .collect();
        assert!(!rows.is_empty());
        assert!(
            failures.is_empty(),
            "{} of {} flows:\n{}",
            failures.len(),
            rows.len(),
            failures.join("\n")
        );
    }
}

impl Drop for Bed {
    fn drop(&mut self) {
        for agent in self.lab.agents().iter().filter(|_| std::thread::panicking()) {
            let log = agent.log();
            let last = log.lines().skip(log.lines().count().saturating_sub(15));
            eprintln!("--- the agent of {}\n{}", agent.node, last.collect::<Vec<_>>().join("\n"));
        }
    }
}

pub fn key(pod: Pod) -> Key {
    Key::new("default", pod.name)
}

fn read(file: &Path) -> Cluster {
    let manifests = weir_input::files::read(&[file.into()], "default").unwrap();
    complete(manifests.objects, manifests.workloads, Gaps::MakeUp)
}

fn summary(outcome: &Outcome) -> String {
    let Outcome { reports, rejected, silent, .. } = outcome;
    let seen: std::collections::BTreeSet<_> = reports
        .iter()
        .map(|report| format!("{} on {} from {}", report.host, report.local, report.peer.ip()))
        .collect();
    format!("{} answered, {rejected} rejected, {silent} silent {seen:?}", reports.len())
}
