//! The one owner of the agent's state.
//!
//! Sources and servers send [`Input`]s, and the runtime carries out the [`Effect`]s that come back.
//! The reconciler never waits. It writes to the datapath itself, since each sync depends on how the
//! last one went, and it reads a clock only to measure its own work.

mod attach;
mod caveats;
mod health;
pub mod messages;
pub mod metrics;
mod monitor;
mod notices;
mod pacing;
mod ports;
pub mod problems;
mod queries;
pub mod redirects;
mod state;
mod taint;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::mem::take;
use std::time::{Duration, Instant};

use anyhow::Result;
use weir_input::cluster::Meter;
use weir_plan::{Datapath, IfIndex, VethRecord};

use self::attach::CniHandler;
use self::messages::{Effect, Input, Now, Reply, Timer};
use self::metrics::Metrics;
use self::monitor::Broadcaster;
use self::notices::Notices;
use self::ports::Ports;
use self::redirects::Redirects;
use self::state::State;
use self::taint::Taint;
use crate::api::request::{Request, line};
use crate::api::status::Problem;
use crate::cni::install::Runtime;
use crate::config::Config;
use crate::sources::node::NodeState;

/// The pause between the syncs of a large change, in which the watches deliver what has come.
const BETWEEN_SYNCS: Duration = Duration::from_millis(2);
/// The least time between two checks of the CNI's config.
const BETWEEN_CNI_CHECKS: Duration = Duration::from_millis(500);
const VETH_STORE: &str = "the record of veths";

/// The reconciler's starting state, as the runtime has found it before the first input.
pub struct Startup {
    pub datapath: Box<dyn Datapath>,
    pub node: NodeState,
    /// The previous agent's, by ifindex.
    pub veth_records: BTreeMap<IfIndex, VethRecord>,
    /// `None` if the objects come from files.
    pub api_meter: Option<Meter>,
    /// Every Node is watched, so the size of the cluster is known.
    pub watches_all_nodes: bool,
}

/// The state machine that keeps the datapath in step with the cluster and the node.
pub struct Reconciler {
    state: State,
    cni: CniHandler,
    monitors: Broadcaster,
    notices: Notices,
    ports: Ports,
    redirects: Redirects,
    taint: Taint,
    next_cni_check: Instant,
}

impl Reconciler {
    pub fn new(config: Config, startup: Startup, now: Now) -> Self {
        let Startup { datapath, node, veth_records, api_meter, watches_all_nodes } = startup;
        Self {
            cni: CniHandler::default(),
            monitors: Broadcaster::default(),
            notices: Notices::new(config.node_name.clone(), fastrand::Rng::new(), now.instant),
            ports: Ports::default(),
            redirects: Redirects::new(config.node_name.clone(), watches_all_nodes, now),
            taint: Taint::default(),
            next_cni_check: now.instant,
            state: State::new(config, datapath, node, &veth_records, Metrics::new(api_meter)),
        }
    }

    /// Handles one input. Only a change of the cluster or the node, or the passing of time, causes
    /// a sync; a query never does, so the network cannot make the agent plan.
    pub fn handle(&mut self, input: Input, now: Now) -> Vec<Effect> {
        let state = &mut self.state;
        match input {
            Input::Cluster(events) => {
                events.into_iter().for_each(|event| state.update_cluster(event, now));
                self.sync(now)
            }
            Input::Node(node) => {
                state.update_node(node);
                self.sync(now)
            }
            Input::Links(Ok(snapshot)) => {
                state.update_links(snapshot);
                self.cni.scan_finished();
                self.sync(now)
            }
            Input::Tick => {
                state.maintain(now);
                state.changed.sites |= state.problems.about(ports::SUBJECT).is_some();
                self.monitors.report_skipped();
                self.sync(now)
            }
            Input::Timer(Timer::Sync) => self.sync(now),

            Input::Request(request, reply) => self.request(request, reply, now),
            Input::Http(query, to) => vec![Effect::Respond(to, queries::page(state, &query, now))],
            Input::Timer(Timer::FlowEvents) => self.monitors.poll(state),

            Input::Links(Err(error)) => self.cni.scan_failed(state, &error),
            Input::Timer(Timer::Rescan) => {
                self.cni.scan_finished();
                Vec::from_iter(self.cni.scan(state))
            }
            Input::VethRecordsStored(result) => {
                state.problems.set_error(VETH_STORE, result);
                Vec::new()
            }
            Input::Listening(errors) => self.ports.record(errors, &mut state.problems),
            Input::CniConfigInstalled(chain, result) => {
                state.chain = Some(chain);
                state.problems.set_error(Problem::CNI_CONFIG, result);
                Vec::from_iter(self.taint.remove_if_due(state, now))
            }
            Input::TaintRemoved(written) => {
                self.taint.record(written, &mut state.problems, now);
                Vec::new()
            }
            Input::RedirectWritten(request, written) => {
                self.redirects.record(&request, &written, now);
                Vec::from_iter(self.redirects.next_write(state, now))
            }
            Input::Timer(Timer::Redirects) => Vec::from_iter(self.redirects.next_write(state, now)),
            Input::NoticePosted(notice, written) => {
                self.notices.record(&notice, &written, now.instant);
                Vec::from_iter(self.notices.next(now.instant))
            }
            Input::Timer(Timer::Notices) => Vec::from_iter(self.notices.next(now.instant)),

            Input::Shutdown => {
                self.monitors.stop(state);
                tracing::info!("stopping; the datapath stays in place until `weir cleanup`");
                vec![Effect::Exit(Ok(()))]
            }
        }
    }

    fn request(&mut self, request: Request, reply: Reply, now: Now) -> Vec<Effect> {
        match request {
            Request::Status { services } => {
                vec![Effect::Reply(reply, line(&queries::status(&self.state, services)))]
            }
            Request::Monitor(filter) => self.monitors.subscribe(&mut self.state, filter, reply),
            Request::Attach(sandbox) => {
                self.cni.add(sandbox, reply, now);
                Vec::from_iter(self.cni.scan(&self.state))
            }
        }
    }

    fn sync(&mut self, now: Now) -> Vec<Effect> {
        self.try_sync(now).unwrap_or_else(|error| vec![Effect::Exit(Err(error))])
    }

    /// Brings the datapath up to date, and returns all that follows from its new state.
    fn try_sync(&mut self, now: Now) -> Result<Vec<Effect>> {
        let (state, mut effects) = (&mut self.state, Vec::new());
        state.sync(now)?;
        let replies = self.cni.advance(state, now)?;
        let changed = take(&mut state.changed);

        // Before the replies, so that an agent which restarts knows the veth of every running pod.
        if changed.veth_records || state.problems.about(VETH_STORE).is_some() {
            effects.push(Effect::StoreVethRecords(state.planner.veth_records()));
        }
        effects.extend(replies);
        effects.extend(self.cni.scan(state));

        // Only an agent that works may make new pods depend on it.
        if state.chain.is_some() && state.health.ready && self.next_cni_check <= now.instant {
            self.next_cni_check = now.instant + BETWEEN_CNI_CHECKS;
            let runtime = state.own_node().map(|node| Runtime::named(&node.runtime));
            effects.push(Effect::InstallCniConfig(runtime.unwrap_or_default()));
        }
        effects.extend(self.taint.remove_if_due(state, now));
        effects.extend(changed.oversized.into_iter().map(|oversize| Effect::Warn {
            message: oversize.to_string(),
            kind: oversize.policy.kind.into(),
            key: oversize.policy.key,
            reason: "PolicyTooLarge",
        }));
        if changed.redirects {
            self.redirects.log(state.planner.redirects(), &mut state.problems);
            effects.extend(self.redirects.next_write(state, now));
        }
        if changed.caveats {
            let notices = state.caveats.iter().filter_map(caveats::Flagged::notice);
            self.notices.want(notices, state.cluster.node_count());
            effects.extend(self.notices.next(now.instant));
        }
        effects.push(Effect::WatchAllPods(state.wants_all_pods()));
        if changed.sites {
            effects.push(Effect::Listen(ports::wanted(state)));
        }
        if state.is_behind() || self.cni.awaits_sync() {
            effects.push(Effect::SetTimer(Timer::Sync, BETWEEN_SYNCS));
        }
        Ok(effects)
    }
}
