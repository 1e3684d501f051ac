//! Stands in for the runtime: it keeps the clock and the timers, and delivers the replies.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};
use weir_input::Event;
use weir_model::{Settings, Update};
use weir_plan::network::{Link, Links, Peer};
use weir_plan::policy::PolicyOptions;
use weir_plan::{IfIndex, ShortCut};

use super::datapath::{Kernel, Recorder};
use crate::api::request::Request;
use crate::api::status::Status;
use crate::config::Config;
use crate::reconciler::messages::{Effect, HttpQuery, Input, Now, Page, REPLY_QUEUE, Timer};
use crate::reconciler::{Reconciler, Startup};
use crate::sources::node::{NodeState, Snapshot};

pub const SECOND: Duration = Duration::from_secs(1);
pub const VETH: IfIndex = IfIndex(7);
pub const POD_IP: &str = "10.244.1.2";

pub fn config() -> Config {
    Config {
        node_name: "here".into(),
        settings: Settings::default(),
        policy: Some(PolicyOptions::default()),
        policy_kinds: Default::default(),
        cluster_name: "default".into(),
        short_cut: ShortCut::Off,
        run_dir: "/nonexistent".into(),
        cgroup_root: None,
        cni_conf_dir: None,
        healthz: None,
        metrics: None,
        health_ports: true,
        memory_limit: None,
    }
}

/// A reconciler on a node that has no links until a test adds them.
pub struct Agent {
    reconciler: Reconciler,
    kernel: Rc<RefCell<Kernel>>,
    pub links: Links,
    now: Now,
    next_tick: Instant,
    timers: BTreeMap<Timer, Instant>,
    /// Every effect but the timers, in order. A reply is recorded as `None`, and delivered.
    pub effects: Vec<Option<Effect>>,
}

/// A client of the control socket. Dropping it hangs up.
pub struct Client(pub mpsc::Receiver<Bytes>);

impl Client {
    /// The lines that have come since the last call.
    pub fn replies<T: DeserializeOwned>(&mut self) -> Vec<T> {
        let lines = std::iter::from_fn(|| self.0.try_recv().ok());
        lines.map(|line| serde_json::from_slice(&line).unwrap()).collect()
    }
}

impl Agent {
    /// It has yet to list the cluster.
    pub fn new(config: Config) -> Self {
        let kernel = Rc::<RefCell<Kernel>>::default();
        let now = Now { instant: Instant::now(), wall: SystemTime::UNIX_EPOCH + 1000 * SECOND };
        let startup = Startup {
            datapath: Box::new(Recorder(kernel.clone())),
            node: NodeState::default(),
            veth_records: BTreeMap::new(),
            api_meter: None,
            watches_all_nodes: true,
        };
        Self {
            reconciler: Reconciler::new(config, startup, now),
            kernel,
            links: Links::new(),
            now,
            next_tick: now.instant + SECOND,
            timers: BTreeMap::new(),
            effects: Vec::new(),
        }
    }

    /// It has listed a cluster of these manifests.
    pub fn running(manifests: &[&str]) -> Self {
        let mut agent = Self::new(config());
        agent.list(manifests);
        agent
    }

    pub fn kernel(&self) -> RefMut<'_, Kernel> {
        self.kernel.borrow_mut()
    }

    /// Each input comes a microsecond after the last.
    pub fn handle(&mut self, input: Input) {
        self.set_clock(self.now.instant + Duration::from_micros(1));
        for effect in self.reconciler.handle(input, self.now) {
            match effect {
                Effect::SetTimer(timer, delay) => {
                    self.timers.insert(timer, self.now.instant + delay);
                }
                Effect::Respond(to, page) => to.send(page).unwrap(),
                Effect::Reply(to, line) => {
                    to.try_send(line).unwrap();
                    self.effects.push(None);
                }
                effect => self.effects.push(Some(effect)),
            }
        }
    }

    fn set_clock(&mut self, instant: Instant) {
        let passed = instant.saturating_duration_since(self.now.instant);
        self.now = Now { instant: self.now.instant + passed, wall: self.now.wall + passed };
    }

    /// Lets time pass, with the ticks and timers that fall in it.
    pub fn wait(&mut self, time: Duration) {
        let end = self.now.instant + time;
        loop {
            let timers = self.timers.iter().map(|(&timer, &at)| (at, Some(timer)));
            let (at, timer) = timers.fold((self.next_tick, None), Ord::min);
            self.set_clock(at.min(end));
            match timer {
                _ if at > end => return,
                Some(timer) => {
                    self.timers.remove(&timer);
                    self.handle(Input::Timer(timer));
                }
                None => {
                    self.next_tick += SECOND;
                    self.handle(Input::Tick);
                }
            }
        }
    }

    pub fn has_timer(&self, timer: Timer) -> bool {
        self.timers.contains_key(&timer)
    }

    /// How many of the effects so far match.
    pub fn count(&self, matches: impl Fn(&Effect) -> bool) -> usize {
        self.effects.iter().flatten().filter(|effect| matches(effect)).count()
    }

    pub fn put(&mut self, manifests: &[&str]) {
        self.handle(Input::Cluster(updates(manifests).collect()));
    }

    /// Delivers the rest of the first list.
    pub fn list(&mut self, manifests: &[&str]) {
        self.handle(Input::Cluster(updates(manifests).chain([Event::Synced]).collect()));
    }

    /// The reconciler learns of it at the next scan.
    pub fn add_veth(&mut self) {
        let peer = Peer { netns: 1, addresses: vec![POD_IP.parse().unwrap()], ..Peer::default() };
        let link = Link {
            name: "veth7".into(),
            kind: "veth".into(),
            hardware: libc::ARPHRD_ETHER,
            peer: Some(peer),
            ..Link::default()
        };
        self.links.insert(VETH, link);
    }

    /// A scan of the links that begins now.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot { links: self.links.clone(), begun: Some(self.now.instant) }
    }

    pub fn scan(&mut self) {
        self.handle(Input::Links(Ok(self.snapshot())));
    }

    pub fn request(&mut self, request: Request) -> Client {
        let (reply, lines) = mpsc::channel(REPLY_QUEUE);
        self.handle(Input::Request(request, reply));
        Client(lines)
    }

    pub fn status(&mut self) -> Status {
        self.request(Request::Status { services: true }).replies().remove(0)
    }

    pub fn problems(&mut self) -> Vec<String> {
        self.status().problems.into_iter().map(|problem| problem.subject).collect()
    }

    pub fn get(&mut self, query: HttpQuery) -> Page {
        let (to, mut page) = oneshot::channel();
        self.handle(Input::Http(query, to));
        page.try_recv().unwrap()
    }

    /// The backends of every Service port that the datapath has.
    pub fn backends(&self) -> Vec<String> {
        let kernel = self.kernel();
        kernel.ports.values().flat_map(|port| &port.cluster).map(ToString::to_string).collect()
    }

    /// Whether the datapath restricts the veth's egress and its ingress, if it serves the veth.
    pub fn isolation(&self) -> Option<[bool; 2]> {
        let kernel = self.kernel();
        let policy = kernel.veths.get(&VETH).filter(|_| kernel.served == ["veth7"])?;
        Some([policy.egress.restricts, policy.ingress.restricts])
    }
}

fn updates(manifests: &[&str]) -> impl Iterator<Item = Event> {
    let decode = |manifest: &&str| {
        let file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
        std::fs::write(&file, manifest).unwrap();
        weir_input::files::read(&[file.path().into()], "shop").unwrap().objects
    };
    manifests.iter().flat_map(decode).map(|object| Event::Update(Update::Put(object)))
}
