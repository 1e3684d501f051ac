//! A lab with its manifests, in the few words that a scenario needs. Whatever goes wrong panics.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tempfile::TempDir;
use weir_lab::{Agent, AgentCommand, Host, Lab, Options, Outcome, PodWiring};
use weir_model::complete::{Gaps, complete};
use weir_model::trace::{Flow, resolve};
use weir_model::{Cluster, Family, Key, Protocol, Query, Target, Verdict};

use crate::manifests::{self, PODS, Pod, Service};

pub const WEIR: &str = env!("CARGO_BIN_EXE_weir");

pub fn bridged() -> Options {
    Options { pods: PodWiring::Bridge { hairpin: true }, ..Options::default() }
}

/// The flags that leave every packet to the wire and the node's stack.
pub const SLOW: &[&str] = &["--socket-translation", "off", "--short-cut", "off"];
pub const NO_SOCKETS: &[&str] = &["--socket-translation", "off"];

/// How long to go on listening for what must not come, after a later packet has made a round trip.
pub const MOMENT: Duration = Duration::from_millis(200);

/// One client of each kind, all at node A.
pub fn clients() -> [Client; 3] {
    [
        Client::Pod(manifests::CLIENT_A),
        Client::Node(manifests::A),
        Client::Outside(manifests::office(1), manifests::A),
    ]
}

/// Every pair of an item of `a` and one of `b`.
pub fn cross<A: Copy, B: Copy>(
    a: impl IntoIterator<Item = A>,
    b: impl IntoIterator<Item = B> + Clone,
) -> Vec<(A, B)> {
    a.into_iter().flat_map(|a| b.clone().into_iter().map(move |b| (a, b))).collect()
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    weir_lab::wait_for(what, || Ok(holds().then_some(()))).unwrap();
}

/// A read with a time-out fails at any signal, such as the SIGCHLD of another test's child.
pub fn uninterrupted<T>(mut read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match read() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

/// Runs commands that are separated by ` && `.
#[track_caller]
pub fn run(host: &Host, commands: &str) {
    for command in commands.split(" && ") {
        host.run(command).unwrap();
    }
}

/// A closed socket keeps its port for as long as a child that another test has forked holds a copy.
#[track_caller]
pub fn bind_when_free(socket: &Socket, address: SocketAddr) {
    eventually(&format!("{address} to be free"), || match socket.bind(&address.into()) {
        Err(error) if error.kind() == io::ErrorKind::AddrInUse => false,
        bound => bound.map(|()| true).unwrap(),
    });
}

/// A socket of `host` for `target`, on a chosen port.
pub fn bound(host: &Host, target: SocketAddr, kind: Type, port: u16) -> Socket {
    let socket = host.socket(Domain::for_address(target), kind, 0).unwrap();
    let own = host.address(Family::of(target.ip())).unwrap();
    socket.set_reuse_address(true).unwrap();
    bind_when_free(&socket, SocketAddr::new(own, port));
    socket
}

pub fn is_refusal(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// What a flow should come to.
#[derive(Clone, Copy, Debug)]
pub enum Want<'a> {
    /// Exactly these pods answer.
    Lands(&'a [Pod]),
    /// Nothing translates it, so whoever holds the target answers.
    Untouched,
    Drop,
    Reject,
}

#[derive(Clone, Copy, Debug)]
pub enum Client {
    Pod(Pod),
    Node(&'static str),
    /// With the node that it enters by.
    Outside(manifests::Dual, &'static str),
}

/// A lab, and the manifests that its agents follow.
pub struct TestCluster {
    pub lab: Lab,
    folder: TempDir,
}

impl TestCluster {
    /// The shared cluster with `services`, routed veths and agents with their defaults.
    pub fn new(services: &[&Service]) -> Self {
        Self::with(&Options::default(), &[], services)
    }

    pub fn with(options: &Options, flags: &[&str], services: &[&Service]) -> Self {
        let cluster = Self::without_agents(options, &manifests::list(&PODS, services));
        cluster.lab.start_agents(&cluster.agent_command(flags)).unwrap();
        cluster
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
        self.build(manifests);
        self.feed_agents(manifests);
    }

    /// Makes the lab's pods those of `manifests`. The agents see only their veths.
    pub fn build(&self, manifests: &impl ToString) {
        self.lab.set_cluster(read(&self.draft(manifests))).unwrap();
    }

    /// Gives the agents `manifests`, and waits until they have followed. The lab stays as it is.
    pub fn feed_agents(&self, manifests: &impl ToString) {
        let draft = self.draft(manifests);
        self.lab.apply(|| Ok(std::fs::rename(&draft, self.file())?)).unwrap();
    }

    fn draft(&self, manifests: &impl ToString) -> PathBuf {
        let draft = self.folder.path().join(".draft");
        std::fs::write(&draft, manifests.to_string()).unwrap();
        draft
    }

    /// Whether the agent of `node` has its programs on `device`.
    pub fn attached(&self, node: &str, device: &str) -> bool {
        let status = self.agent(node).status().unwrap();
        status["devices"].as_array().unwrap().iter().any(|it| it["name"] == device)
    }

    /// Why `device` does not take the short cut.
    pub fn blockers(&self, node: &str, device: &str) -> Vec<String> {
        let status = self.agent(node).status().unwrap();
        let found = status["devices"].as_array().unwrap().iter().find(|it| it["name"] == device);
        let Some(found) = found else { return vec!["not served".into()] };
        let blockers: Vec<String> =
            serde_json::from_value(found["shortCutBlockedBy"].clone()).unwrap();
        assert_eq!(found["shortCut"], blockers.is_empty(), "{found}");
        blockers
    }

    /// Runs `send`, and waits until `node` has counted a drop for a reason that ends in `reason`.
    /// Silence alone could be a slow machine.
    #[track_caller]
    pub fn expect_drop<T>(&self, node: &str, reason: &str, send: impl FnOnce() -> T) -> T {
        let drops = || -> u64 {
            let status = self.agent(node).status().unwrap();
            let counts = status["counters"]["dropped"].as_object().unwrap().iter();
            counts.filter(|it| it.0.ends_with(reason)).filter_map(|it| it.1.as_u64()).sum()
        };
        let (before, outcome) = (drops(), send());
        eventually(&format!("a drop for {reason}"), || drops() > before);
        outcome
    }

    /// The value of one series of a node's metrics.
    pub fn metric(&self, node: &str, series: &str) -> f64 {
        let page = self.node(node).http_get((Ipv4Addr::LOCALHOST, 10249).into(), "/metrics");
        let page = page.unwrap().body;
        let value = page.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok());
        value.unwrap_or_else(|| panic!("no {series} in\n{page}"))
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
            Client::Outside(ips, via) => self.outside(ips.ip(Family::of(target.ip())), via),
        }
    }

    pub fn flow(&self, client: Client, target: SocketAddr, protocol: Protocol) -> Flow {
        let (from, via) = match client {
            Client::Pod(pod) => (key(pod).to_string(), None),
            Client::Node(node) => (format!("node:{node}"), None),
            Client::Outside(ips, via) => {
                (ips.ip(Family::of(target.ip())).to_string(), Some(via.into()))
            }
        };
        let to = Target {
            host: weir_model::Host::Address(target.ip()),
            port: Some(target.port()),
            protocol,
            portless: None,
        };
        resolve(&self.lab.cluster(), &Query { from: from.parse().unwrap(), to, via }).unwrap()
    }

    pub fn probe(&self, client: Client, target: SocketAddr, protocol: Protocol) -> Outcome {
        self.lab.probe(&[self.flow(client, target, protocol)]).unwrap().remove(0)
    }

    /// Checks each row in TCP, UDP and SCTP.
    #[track_caller]
    pub fn expect<'a>(&self, rows: impl IntoIterator<Item = (Client, SocketAddr, Want<'a>)>) {
        self.expect_in(&Protocol::ALL, rows);
    }

    #[track_caller]
    pub fn expect_in<'a>(
        &self,
        protocols: &[Protocol],
        rows: impl IntoIterator<Item = (Client, SocketAddr, Want<'a>)>,
    ) {
        let rows = cross(rows, protocols.iter().copied()).into_iter();
        let rows = rows
            .map(|((client, target, want), protocol)| (self.flow(client, target, protocol), want));
        self.check(rows.collect(), |flow, want, outcome| match want {
            Want::Lands(pods) => {
                let at = |pod: &Pod| (pod.reported(), pod.ips().ip(Family::of(flow.target.ip())));
                let got =
                    outcome.reports.iter().map(|report| (report.host.clone(), report.local.ip()));
                // With too few tries, as when the lab lacks some backends, it would pass by luck.
                outcome.verdict() == Verdict::Allow
                    && outcome.reports.len() >= 21 * pods.len() * usize::from(pods.len() > 1)
                    && BTreeSet::from_iter(got) == pods.iter().map(at).collect()
            }
            Want::Untouched => {
                outcome.verdict() == Verdict::Allow && outcome.addresses() == [flow.target].into()
            }
            Want::Drop => outcome.verdict() == Verdict::Drop,
            Want::Reject => outcome.verdict() == Verdict::Reject,
        });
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

impl Drop for TestCluster {
    fn drop(&mut self) {
        for agent in self.lab.agents().iter().filter(|_| std::thread::panicking()) {
            let log = agent.log();
            let last = log.lines().skip(log.lines().count().saturating_sub(15));
            eprintln!("--- the agent of {}\n{}", agent.node, last.collect::<Vec<_>>().join("\n"));
            if let Ok(status) = agent.status() {
                eprintln!("{}", status["counters"]);
            }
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
    let seen: BTreeSet<_> = reports
        .iter()
        .map(|report| format!("{} on {} from {}", report.host, report.local, report.peer.ip()))
        .collect();
    format!("{} answered, {rejected} rejected, {silent} silent {seen:?}", reports.len())
}
