//! The event loop: waits for an input, hands it to the reconciler, and carries out the effects.
//!
//! It runs on one thread with the servers and the API server's watches.

use std::collections::{BTreeMap, VecDeque};
use std::iter::{from_fn, once};
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, spawn_blocking, yield_now};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval, sleep_until};
use weir_input::Feed;
use weir_input::cluster::Writer;
use weir_model::Name;
use weir_plan::Datapath;

use crate::cni::install::ConfigInstaller;
use crate::config::Config;
use crate::reconciler::messages::{Effect, Input, Now, Timer};
use crate::reconciler::redirects::reporter::{Request, Write};
use crate::reconciler::{Reconciler, Startup};
use crate::server::control::Control;
use crate::server::http::Listeners;
use crate::sources::node::{self, NodeState};
use crate::veth_store::VethStore;

const TICK: Duration = Duration::from_secs(1);
/// How many of the servers' requests may wait for the reconciler. Further ones wait to be queued.
const REQUEST_QUEUE: usize = 64;

/// Runs until SIGTERM or SIGINT, and leaves the datapath in place. `load` runs on another thread
/// while the feed lists the cluster.
pub fn run<D: Datapath + Send + 'static>(
    config: &Config,
    feed: impl FnOnce() -> Result<Feed>,
    load: impl FnOnce() -> Result<D> + Send + 'static,
) -> Result<()> {
    crate::heap::prepare();
    // The datapath holds two descriptors for each device.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).context("cannot raise the limit on files")?;
    let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = tokio.block_on(async {
        let signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        let loading = spawn_blocking(load);
        let feed = feed();
        let datapath = Box::new(loading.await??);
        let mut runtime = Runtime::start(config, feed?, signals)?;
        let mut reconciler = Reconciler::new(config.clone(), runtime.startup(datapath), now());
        loop {
            let input = runtime.next_input().await;
            for effect in reconciler.handle(input, now()) {
                if let Break(outcome) = runtime.perform(effect).await {
                    return outcome;
                }
            }
        }
    });
    tokio.shutdown_background();
    outcome
}

fn now() -> Now {
    Now { instant: std::time::Instant::now(), wall: SystemTime::now() }
}

/// The sources of inputs, and the means to carry out effects.
struct Runtime {
    node_name: Name,
    feed: Feed,
    node: watch::Receiver<NodeState>,
    requests: mpsc::Receiver<Input>,
    signals: [Signal; 2],
    ticks: Interval,
    timers: BTreeMap<Timer, Instant>,
    /// The results of effects that ended at once, and requests. They come before any other input.
    ready: VecDeque<Input>,
    /// The effects that run in the background.
    tasks: JoinSet<Input>,
    listeners: Listeners,
    veth_store: VethStore,
    cni_installer: Option<ConfigInstaller>,
}

impl Runtime {
    fn start(config: &Config, feed: Feed, signals: [Signal; 2]) -> Result<Self> {
        let control = Control::bind(&config.run_dir)?;
        let node = node::watch().context("cannot list the node's devices")?;
        let (reconciler, requests) = mpsc::channel(REQUEST_QUEUE);
        tokio::spawn(control.serve(reconciler.clone()));
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let cni_conf_dir = config.cni_conf_dir.as_ref();
        Ok(Self {
            node_name: config.node_name.clone(),
            feed,
            node,
            requests,
            signals,
            ticks,
            timers: BTreeMap::new(),
            ready: VecDeque::new(),
            tasks: JoinSet::new(),
            listeners: Listeners::new(reconciler),
            veth_store: VethStore::open(&config.run_dir),
            cni_installer: cni_conf_dir.map(|dir| ConfigInstaller::new(dir, &config.run_dir)),
        })
    }

    fn startup(&self, datapath: Box<dyn Datapath>) -> Startup {
        Startup {
            datapath,
            node: self.node.borrow().clone(),
            veth_records: self.veth_store.stored.clone(),
            api_meter: self.feed.meter(),
            watches_all_nodes: self.feed.follows_all_nodes(),
        }
    }

    async fn next_input(&mut self) -> Input {
        if let Some(input) = self.ready.pop_front() {
            return input;
        }
        // Lets the servers write their replies before another sync takes the thread.
        yield_now().await;
        let [terminate, interrupt] = &mut self.signals;
        let input = tokio::select! {
            event = self.feed.next() => {
                Input::Cluster(once(event).chain(from_fn(|| self.feed.try_next())).collect())
            }
            Ok(()) = self.node.changed() => Input::Node(self.node.borrow_and_update().clone()),
            Some(request) = self.requests.recv() => request,
            Some(Ok(result)) = self.tasks.join_next() => result,
            Some(timer) = next_timer(&mut self.timers) => Input::Timer(timer),
            _ = self.ticks.tick() => Input::Tick,
            _ = terminate.recv() => Input::Shutdown,
            _ = interrupt.recv() => Input::Shutdown,
        };
        // So that under churn a request waits for one sync, and not for one for each request before it.
        self.ready.extend(from_fn(|| self.requests.try_recv().ok()).take(REQUEST_QUEUE));
        input
    }

    async fn perform(&mut self, effect: Effect) -> ControlFlow<Result<()>> {
        match effect {
            // These fail only if the client has hung up or has long stopped reading.
            Effect::Reply(to, line) => drop(to.try_send(line)),
            Effect::Respond(to, page) => drop(to.send(page)),
            Effect::SetTimer(timer, delay) => {
                self.timers.insert(timer, Instant::now() + delay);
            }
            Effect::ScanLinks => drop(self.tasks.spawn_blocking(|| Input::Links(node::scan()))),
            Effect::WatchAllPods(wanted) => self.feed.want_all_pods(wanted),
            Effect::StoreVethRecords(records) => {
                self.ready.push_back(Input::VethRecordsStored(self.veth_store.store(records)));
            }
            Effect::Listen(sites) => {
                self.ready.push_back(Input::Listening(self.listeners.set(sites).await));
            }
            Effect::InstallCniConfig(runtime) => {
                if let Some(installer) = &mut self.cni_installer {
                    let (chain, result) = installer.sync(runtime, now().instant);
                    self.ready.push_back(Input::CniConfigInstalled(chain, result));
                }
            }
            // With objects from files there is no API server to write to, and these three never end.
            Effect::RemoveTaint => {
                if let Some(api) = self.feed.writer() {
                    let node = self.node_name.clone();
                    let remove = async move { Input::TaintRemoved(api.remove_taint(&node).await) };
                    self.tasks.spawn(remove);
                }
            }
            Effect::WriteRedirect(request) => {
                if let Some(api) = self.feed.writer() {
                    self.tasks.spawn(write_redirect(api, request));
                }
            }
            Effect::PostNotice(notice) => {
                if let Some(api) = self.feed.writer() {
                    let node = self.node_name.clone();
                    self.tasks.spawn(async move {
                        let written = api.notice(&notice, &node).await;
                        Input::NoticePosted(notice, written)
                    });
                }
            }
            Effect::Warn { kind, key, reason, message } => {
                self.feed.warn_about(kind, &key, reason, &self.node_name, &message);
            }
            Effect::Exit(outcome) => return Break(outcome),
        }
        Continue(())
    }
}

/// Waits for the earliest timer, if any is set. It stays set if this is cancelled.
async fn next_timer(timers: &mut BTreeMap<Timer, Instant>) -> Option<Timer> {
    let (&timer, &deadline) = timers.iter().min_by_key(|(_, deadline)| **deadline)?;
    sleep_until(deadline).await;
    timers.remove(&timer);
    Some(timer)
}

async fn write_redirect(api: Writer, request: Box<Request>) -> Input {
    let Request { id, stored, write } = &*request;
    let written = match write {
        Write::Status(status) => api.status(id, stored, status).await,
        Write::Event { digest, node_rejection, .. } => {
            api.event(id, stored, *digest, node_rejection).await
        }
    };
    Input::RedirectWritten(request, written)
}
