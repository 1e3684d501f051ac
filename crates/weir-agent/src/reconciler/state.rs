//! The cluster, the node, their plan and the datapath, and the sync that brings the last two up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use weir_input::Event;
use weir_model::{
    Cluster, Family, Key, Kind, Node, Object, Pod, Policy, PolicyId, Touched, Update,
};
use weir_plan::policy::{Oversize, PolicyOptions};
use weir_plan::{
    Changes, Datapath, IfIndex, NodeFacts, Planner, Pressure, Report, ShortCutOptions, VethRecord,
};

use super::caveats::{self, Flagged};
use super::health::Health;
use super::messages::Now;
use super::metrics::Metrics;
use super::problems::{self, Problems};
use crate::api::status::Problem;
use crate::cni::install::Chain;
use crate::config::Config;
use crate::sources::node::{self, NodeState, Snapshot};

/// After so long it is a problem that a policy waits for other nodes' pods to be listed.
const POD_LIST_TIMEOUT: Duration = Duration::from_secs(5);
/// The subject of the problem that the API server cannot be watched.
pub const API_SERVER: &str = "the API server";

/// The state of the agent. Only the reconciler's own modules can reach it.
pub struct State {
    pub config: Config,
    pub cluster: Cluster,
    /// The cluster has every node's pods, and not only this one's.
    pub all_pods: bool,
    /// The cluster has every ServiceAccount of a live cluster.
    pub all_accounts: bool,
    /// The feed holds back changes of policy, until what they refer to is listed.
    pub awaits_referents: bool,
    pub caveats: Vec<Flagged>,
    node: NodeState,
    pub facts: NodeFacts,
    pub planner: Planner,
    pub datapath: Box<dyn Datapath>,
    /// `None` if it is not this agent's job to chain the CNI plugin.
    pub chain: Option<Chain>,
    pub health: Health,
    pub metrics: Metrics,
    pub problems: Problems,
    /// How many batches of changed objects the datapath has taken whole.
    pub generation: u64,
    pub changed: Changed,
    phase: Phase,
    pending: Pending,
    /// A whole list has come since the heap was last trimmed.
    has_garbage: bool,
    /// How many times all that was pending has been planned, and how many of those the datapath has whole.
    plans_made: u64,
    plans_applied: u64,
    /// The policies that cannot be enforced without other nodes' pods.
    need_all_pods: BTreeSet<PolicyId>,
    /// Since when those pods have been needed and not known.
    lacks_pods_since: Option<Instant>,
}

/// The changes of past syncs that still need an effect.
#[derive(Default)]
pub struct Changed {
    /// The set of HTTP ports.
    pub sites: bool,
    /// A redirect policy, or its status on this node.
    pub redirects: bool,
    pub veth_records: bool,
    /// What is not enforced of some policy.
    pub caveats: bool,
    /// The policies that have become too large.
    pub oversized: Vec<Oversize>,
}

/// A point that the datapath has passed once it has all that was known when the barrier was set.
/// It need not have what came later, or a tenant that edits a large policy without end would keep
/// every pod from starting.
#[derive(Clone, Copy)]
pub struct Barrier {
    /// The number of the next plan.
    plan: u64,
    /// That plan is needed even if the datapath is idle.
    needs_plan: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The cluster is not yet known whole, so the datapath keeps whatever state it has.
    Listing,
    Listed,
    Running,
}

/// What has come since the last sync.
#[derive(Default)]
struct Pending {
    updates: bool,
    devices: bool,
    /// It is time to list the listening sockets again.
    listeners: bool,
    /// The planner's devices have yet to be served.
    serving: bool,
    /// The last sync planned only the Services, since the datapath was busy with policy.
    is_deferred: bool,
    touched: Touched,
    /// When the cause of each changed slice happened.
    triggers: Vec<(Family, SystemTime)>,
}

impl State {
    pub fn new(
        config: Config,
        datapath: Box<dyn Datapath>,
        node: NodeState,
        veth_records: &BTreeMap<IfIndex, VethRecord>,
        metrics: Metrics,
    ) -> Self {
        let by_rule = datapath.capabilities().policy_by_rule;
        let planner = Planner::new(
            config.node_name.clone(),
            config.settings.clone(),
            config.policy.clone().map(|options| PolicyOptions { by_rule, ..options }),
            datapath.veth_addresses(),
        );
        let short_cut =
            ShortCutOptions { mode: config.short_cut, policy_is_off: config.policy.is_none() };
        let mut cluster = Cluster::default();
        cluster.set_name(config.cluster_name.clone(), &mut Touched::default());
        Self {
            cluster,
            all_accounts: false,
            awaits_referents: false,
            caveats: Vec::new(),
            all_pods: false,
            node,
            facts: NodeFacts::default(),
            planner: planner.with_short_cut(short_cut).with_veth_records(veth_records),
            datapath,
            chain: config.cni_conf_dir.as_ref().map(|_| Chain::NoConfig),
            health: Health::default(),
            metrics,
            problems: Problems::default(),
            generation: 0,
            changed: Changed { sites: true, ..Changed::default() },
            phase: Phase::Listing,
            pending: Pending { devices: true, ..Pending::default() },
            has_garbage: false,
            plans_made: 0,
            plans_applied: 0,
            need_all_pods: BTreeSet::new(),
            lacks_pods_since: None,
            config,
        }
    }

    pub fn update_cluster(&mut self, event: Event, now: Now) {
        match event {
            Event::Update(update) => {
                self.measure(&update);
                self.has_garbage |=
                    matches!(&update, Update::Replace(_, objects) if !objects.is_empty());
                self.cluster.apply(update, &mut self.pending.touched);
                self.pending.updates = true;
                self.health.last_queued = Some(now.wall);
            }
            Event::Synced => self.phase = Phase::Listed,
            Event::AllPods(all) => self.all_pods = all,
            Event::Accounts(all) => self.all_accounts = all,
            Event::Withholding(is_waiting) => self.awaits_referents = is_waiting,
            Event::Problems { subject, problems } => {
                self.problems.set(&subject, problems.iter().map(ToString::to_string))
            }
            Event::Unreachable(problem) => self.problems.set(API_SERVER, [problem.to_string()]),
            Event::Reachable => self.problems.set(API_SERVER, []),
        }
    }

    fn measure(&mut self, update: &Update) {
        let (kind, objects) = match update {
            Update::Put(object) => (object.kind(), std::slice::from_ref(object)),
            Update::Delete(kind, _) => (*kind, &[][..]),
            Update::Replace(kind, objects) => (*kind, objects.as_slice()),
        };
        let count = if matches!(update, Update::Delete(..)) { 1 } else { objects.len() };
        match kind {
            Kind::Service => self.metrics.service_changes.add(count),
            Kind::EndpointSlice => self.metrics.endpoint_changes.add(count),
            _ => {}
        }
        // A change from before the agent started does not count as programming latency.
        for object in objects.iter().filter(|_| self.phase == Phase::Running) {
            if let Object::EndpointSlice(slice) = object
                && self.cluster.slice(&slice.key).is_none_or(|old| old.triggered != slice.triggered)
                && let Some(millis) = slice.triggered.and_then(|millis| u64::try_from(millis).ok())
                && let Some(time) =
                    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis))
            {
                self.pending.triggers.push((slice.family, time));
            }
        }
    }

    pub fn update_node(&mut self, node: NodeState) {
        let snapshot = std::mem::replace(&mut self.node, node).snapshot;
        self.update_links(snapshot);
    }

    pub fn update_links(&mut self, snapshot: Snapshot) {
        // A scan for the CNI plugin can overtake another, which would then lack the new veth.
        if snapshot.begun > self.node.snapshot.begun {
            self.node.snapshot = snapshot;
        }
        self.pending.devices = true;
    }

    /// Brings the datapath up to date. It fails only if the first attachment to the node does.
    pub fn sync(&mut self, now: Now) -> Result<()> {
        if self.phase == Phase::Listing {
            return Ok(());
        }
        let (started, first) = (Instant::now(), self.phase == Phase::Listed);
        self.phase = Phase::Running;
        self.pending.is_deferred = self.datapath.is_behind();
        let changes = match self.pending.is_deferred {
            true => self.planner.update_services(&self.cluster, &mut self.pending.touched),
            false => self.plan(),
        };
        self.apply(changes)?;
        self.check_datapath(now);

        // A change counts as applied once all of it is.
        let updates = self.pending.updates;
        self.pending.updates &= self.is_behind();
        if updates || first {
            let finished = now.wall + now.instant.elapsed();
            self.generation += u64::from(!self.pending.updates);
            self.metrics.synced(started.elapsed(), first);
            for (family, time) in take(&mut self.pending.triggers) {
                self.metrics.programmed(family, finished.duration_since(time).unwrap_or_default());
            }
            if self.health.stuck_since.is_none() {
                self.health.last_updated = Some(finished);
            }
        }
        if first {
            let totals = self.planner.services().totals();
            tracing::info!(
                "serving {} Services with {} backends on {}",
                totals.services,
                totals.backends,
                self.config.node_name.escape_debug()
            );
        }
        if take(&mut self.has_garbage) {
            crate::heap::trim();
        }
        Ok(())
    }

    /// Plans all that is pending.
    fn plan(&mut self) -> Changes {
        let Pending { devices, listeners, touched, .. } = &mut self.pending;
        let (devices, listeners, touched) = (take(devices), take(listeners), take(touched));
        self.plans_made += 1;
        if devices || touched.nodes {
            let node = self.cluster.node(&self.config.node_name);
            let ownership = take(&mut self.facts.ownership);
            let ovs_ports = self.datapath.capabilities().serves_ovs_ports;
            self.facts = NodeFacts { ownership, ..node::facts(&self.node, node, ovs_ports) };
            let missing = || {
                format!(
                    "there is no Node `{}`, so /healthz fails; check --node-name",
                    self.config.node_name.escape_debug()
                )
            };
            self.problems.set("this Node", node.is_none().then(missing));
        }

        self.find_listeners(&touched, listeners);
        for id in &touched.policies {
            match self.cluster.policy(id).is_some_and(Policy::needs_all_pods) {
                true => self.need_all_pods.insert(id.clone()),
                false => self.need_all_pods.remove(id),
            };
        }

        if self.enforces_policy() && (touched.written || !touched.policies.is_empty()) {
            self.changed.caveats |= caveats::update(&mut self.caveats, &self.cluster);
        }
        if touched.policies.iter().any(|id| id.key.namespace.is_empty()) {
            self.problems.set("policies' priorities", problems::equal_priorities(&self.cluster));
        }

        // Memory peaks during planning, so what decoding the lists has freed is returned first.
        if self.has_garbage {
            crate::heap::trim();
        }
        let redirects_touched = touched.redirects;
        let oversized = self.planner.oversized_policies().to_vec();
        let changes = self.planner.update(&self.cluster, touched, &self.facts, self.all_pods);
        self.note_oversized(&oversized);
        self.changed.redirects |= redirects_touched || changes.redirect_statuses;
        // Served again after every scan, which is when another program on a veth is noticed, and
        // when the datapath puts back what somebody has flushed.
        self.pending.serving |= devices || changes.devices;
        changes
    }

    fn apply(&mut self, changes: Changes) -> Result<()> {
        let (veth_records, node_changed) = (changes.veth_records, changes.node.is_some());
        self.changed.sites |= changes.health_ports || node_changed;
        if changes.health_ports {
            let checks = self.planner.services().health_checks().values();
            let ports = BTreeSet::from_iter(checks.map(|check| check.port));
            self.datapath.admit_health_checks(Vec::from_iter(ports));
        }
        if !changes.is_empty() || self.datapath.is_behind() {
            self.datapath.apply(changes);
        }
        let mut serves = false;
        if !self.datapath.is_behind() {
            (self.plans_applied, serves) = (self.plans_made, take(&mut self.pending.serving));
        }
        if serves {
            self.datapath.serve(self.planner.devices()).map_err(anyhow::Error::from_boxed)?;
        }
        self.changed.veth_records |= veth_records;
        if self.enforces_policy() && (serves || node_changed) {
            let rule = self.planner.masquerade_between_pods();
            self.problems.set(Problem::MASQUERADE, rule.map(problems::masquerade));
        }
        Ok(())
    }

    /// Whether a large change of policy is being written, or has held up other changes.
    fn is_writing_policy(&self) -> bool {
        self.datapath.is_behind() || self.pending.is_deferred
    }

    /// Whether another sync has work to do, even if no input comes.
    pub fn is_behind(&self) -> bool {
        self.planner.is_behind() || self.is_writing_policy()
    }

    pub fn barrier(&self, needs_plan: bool) -> Barrier {
        Barrier { plan: self.plans_made + 1, needs_plan }
    }

    pub fn has_passed(&self, barrier: Barrier) -> bool {
        self.plans_applied >= barrier.plan || !(barrier.needs_plan || self.is_writing_policy())
    }

    /// Whether the links are known as they were at `time` or later.
    pub fn has_scanned_since(&self, time: Instant) -> bool {
        self.node.snapshot.begun >= Some(time)
    }

    fn note_oversized(&mut self, before: &[Oversize]) {
        let now = self.planner.oversized_policies();
        if now != before {
            let is_new = |it: &&Oversize| !before.iter().any(|old| old.policy == it.policy);
            self.changed.oversized.extend(now.iter().filter(is_new).cloned());
            self.problems.set(Problem::OVERSIZED, now.iter().map(ToString::to_string));
        }
    }

    /// Looks at listeners and cgroups if it is time, or if a redirect could otherwise be resolved on
    /// old facts. What cannot be seen proves nothing, and so ends the redirects that need proof.
    fn find_listeners(&mut self, touched: &Touched, is_time: bool) {
        let on_host = |key| {
            self.cluster
                .pod(key)
                .filter(|pod| pod.host_network && pod.node.as_ref() == Some(&self.config.node_name))
        };
        if !is_time && !touched.redirects && !touched.pods.iter().any(|key| on_host(key).is_some())
        {
            return;
        }
        let ports: BTreeSet<_> = self
            .cluster
            .redirects()
            .flat_map(|policy| &policy.backend_ports)
            .map(|port| (port.protocol, port.port))
            .collect();
        let found = match &self.config.cgroup_root {
            Some(root) if !ports.is_empty() => {
                let pods = self.planner.pods().chain(&touched.pods).filter_map(on_host);
                node::ownership(root, &ports, &pods.map(Pod::kubelet_uid).collect())
            }
            _ => Ok(Default::default()),
        };
        let problem = found.as_ref().err().map(|error| {
            format!("cannot list the node's sockets: {error}; redirects need sock_diag")
        });
        self.problems.set("the node's sockets", problem);
        self.facts.ownership = found.unwrap_or_default();
    }

    /// The work of each second: expiry, retries, and the problems that only time reveals.
    pub fn maintain(&mut self, now: Now) {
        self.pending.listeners = true;
        if self.phase == Phase::Running {
            self.note_wait_for_pods(now.instant);
            self.datapath.maintain();
            self.check_datapath(now);
            let pressure = BTreeSet::from_iter(self.pressure().iter().map(problems::pressure));
            self.problems.set("pressure", pressure);
            let memory =
                self.config.memory_limit.and_then(|it| problems::memory(self.report().memory, it));
            self.problems.set("memory", memory);
        }
    }

    fn note_wait_for_pods(&mut self, now: Instant) {
        let waiting = self.need_all_pods.first().filter(|_| !self.all_pods);
        self.lacks_pods_since = waiting.map(|_| self.lacks_pods_since.unwrap_or(now));
        let is_overdue = self.lacks_pods_since.is_some_and(|it| now - it > POD_LIST_TIMEOUT);
        let problem = waiting.filter(|_| is_overdue).map(problems::waits_for_pods);
        self.problems.set("other nodes' pods", problem);
    }

    /// The clients that have used up their share, each with its pod if the agent knows it.
    pub fn pressure(&self) -> Vec<Pressure> {
        let named = |pressure: Pressure| {
            let pod = match pressure.veth {
                Some(veth) => self.planner.pod_behind(veth),
                None => self.cluster.pod_at(pressure.client).map(|pod| &pod.key),
            };
            Pressure { pod: pod.map(Key::to_string), ..pressure }
        };
        self.datapath.connections().into_iter().flat_map(|it| it.pressure()).map(named).collect()
    }

    /// The datapath's report, with the process's own memory added.
    pub fn report(&self) -> Report {
        let (mut report, own) =
            (self.datapath.report(), crate::sources::memory::peak().unwrap_or(0));
        report.memory.with_full_flow_table_bytes += own;
        report.memory.with_full_maps_bytes += own;
        report
    }

    fn check_datapath(&mut self, now: Now) {
        let errors = self.datapath.errors();
        self.problems.set("the datapath", errors.iter().map(|error| error.message.clone()));
        self.problems.set("what the datapath lacks", self.datapath.refusals());
        self.health.ready |= errors.is_empty();
        // A table that is full here is full on every node. If that failed the health check, load
        // balancers would take all nodes out.
        let stuck = errors.iter().any(|error| !error.out_of_room);
        self.health.stuck_since = stuck.then(|| self.health.stuck_since.unwrap_or(now.wall));
    }

    pub fn wants_all_pods(&self) -> bool {
        // A pod that waits for its turn may still have a policy that needs them.
        let is_kept = self.all_pods && self.planner.is_behind();
        !self.need_all_pods.is_empty() || self.planner.redirects().needs_all_pods || is_kept
    }

    /// Whether the policy of `pod` waits for other nodes' pods.
    pub fn is_catching_up(&self, pod: &Pod) -> bool {
        !self.all_pods && self.cluster.policies_of(pod).into_iter().any(Policy::needs_all_pods)
    }

    /// Whether the labels of its ServiceAccount may decide which policies `pod` has.
    pub fn may_select_by_account(&self, pod: &Pod) -> bool {
        let mut near =
            self.cluster.policies_in("").chain(self.cluster.policies_in(&pod.key.namespace));
        near.any(weir_input::reads_accounts)
    }

    /// The cluster has been listed, and the datapath has been given it.
    pub fn is_running(&self) -> bool {
        self.phase == Phase::Running
    }

    pub fn own_node(&self) -> Option<&Node> {
        self.cluster.node(&self.config.node_name)
    }

    /// The agent was not started with `--policy off`.
    pub fn enforces_policy(&self) -> bool {
        self.config.policy.is_some()
    }
}
