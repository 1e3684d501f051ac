//! Keeps the whole plan of one node current: its Services, redirects, veths and policy.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use weir_model::policy::{Audited, DecidedBy};
use weir_model::redirect::{Resolution, Site, resolve};
use weir_model::{Addresses, Cluster, Direction, Key, Name, Pod, Settings, Touched};

use crate::endpoints::veths::{EndpointState, LocalEndpoint, PodAddressing, PodRanges, Veths};
use crate::netfilter::Obstacle;
use crate::policy::{Oversize, PolicyOptions, PolicyPlanner, RuleRef, VethPolicy, closed_if};
use crate::ranges::holds;
use crate::services::redirects;
use crate::{
    Attachment, Changes, Device, IfIndex, NodeFacts, RedirectPlan, Role, ServicePlanner,
    ShortCutOptions, VethRecord, short_cut,
};

/// The planner of one node. It turns a cluster and the node's facts into [`Changes`] for a datapath.
#[derive(Debug, Default)]
pub struct Planner {
    node_name: Name,
    services: ServicePlanner,
    policy: Option<PolicyPlanner>,
    settings: Settings,
    short_cut: ShortCutOptions,
    /// This Node's own.
    pod_cidrs: Vec<IpNet>,
    /// This node's pods, and those of them that have a network of their own.
    pods: BTreeMap<Key, PodAddressing>,
    local: BTreeSet<Key>,
    facts: NodeFacts,
    veths: Veths,
    /// `None` when they must be resolved again.
    endpoints: Option<BTreeMap<IfIndex, LocalEndpoint>>,
    devices: Vec<Device>,
    /// The plan of the node has changed since the last whole update.
    node_has_changed: bool,
    resolution: Resolution,
    redirects: Vec<RedirectPlan>,
}

impl Planner {
    /// `veth_addresses` are those that an earlier process knew the veths by.
    pub fn new(
        node_name: Name,
        settings: Settings,
        policy: Option<PolicyOptions>,
        veth_addresses: BTreeMap<IfIndex, Vec<IpAddr>>,
    ) -> Self {
        Self {
            services: ServicePlanner::new(node_name.clone(), settings.clone()),
            settings,
            policy: policy.map(PolicyPlanner::new),
            veths: Veths::new(veth_addresses),
            node_name,
            ..Self::default()
        }
    }

    /// Must come before the first update.
    pub fn with_short_cut(self, short_cut: ShortCutOptions) -> Self {
        Self { short_cut, ..self }
    }

    /// Takes over the [records](Self::veth_records) of an earlier process, before the first update.
    pub fn with_veth_records(mut self, records: &BTreeMap<IfIndex, VethRecord>) -> Self {
        for (&veth, record) in records {
            if self.veths.restore(veth, record)
                && let Some(policy) = &mut self.policy
            {
                let [egress, ingress] = record.is_isolated.map(closed_if);
                let check_source = record.checks_source;
                policy.veths.insert(veth, VethPolicy { egress, ingress, check_source });
            }
        }
        self
    }

    /// What must outlive the process, by ifindex.
    pub fn veth_records(&self) -> BTreeMap<IfIndex, VethRecord> {
        let mut records = self.veths.records();
        for (veth, record) in &mut records {
            if let Some(policy) = self.policy.as_ref().and_then(|policy| policy.veths.get(veth)) {
                record.is_isolated = [policy.egress.restricts, policy.ingress.restricts];
                record.checks_source = policy.check_source;
            }
        }
        records
    }

    /// Whether it has left some policy for the next update, which should follow at once.
    pub fn is_behind(&self) -> bool {
        self.policy.as_ref().is_some_and(|policy| policy.compiler.is_behind)
    }

    /// Has the next update compile the policy of `pod`, and says whether that was waiting its turn.
    pub fn hurry(&mut self, pod: &Key) -> bool {
        self.policy.as_mut().is_some_and(|policy| policy.compiler.hurry(pod))
    }

    pub fn oversized_policies(&self) -> &[Oversize] {
        self.policy.as_ref().map_or(&[], |policy| &policy.oversized)
    }

    /// The rule or isolation that a datapath means by `rule`, unless `pod`'s policies have changed
    /// since. `audited` says which policies count as isolating it.
    pub fn decided_by<'a>(
        &self,
        cluster: &'a Cluster,
        pod: &Pod,
        direction: Direction,
        rule: RuleRef,
        audited: Audited,
    ) -> Option<DecidedBy<'a>> {
        self.policy.as_ref()?.decided_by(cluster, pod, direction, rule, audited)
    }

    /// Plans the Services alone, and leaves the rest of `touched` for the next [`update`](Self::update).
    pub fn update_services(&mut self, cluster: &Cluster, touched: &mut Touched) -> Changes {
        let changes = self.services.update(cluster, touched, &self.facts, false);
        self.node_has_changed |= changes.node.is_some();
        changes
    }

    /// Plans again what `touched` names, which at the first call must be the whole cluster. Unless
    /// it has `all_pods`, and not only this node's, a policy that needs them waits.
    pub fn update(
        &mut self,
        cluster: &Cluster,
        mut touched: Touched,
        facts: &NodeFacts,
        all_pods: bool,
    ) -> Changes {
        touched.nodes |= facts.addresses != self.facts.addresses;
        let facts_changed = *facts != self.facts;
        let mut changes = self.services.update(cluster, &mut touched, facts, facts_changed);

        let node_changed = std::mem::take(&mut self.node_has_changed) || changes.node.is_some();
        let mut moved = self.note_local_pods(cluster, &touched) || node_changed;
        if touched.nodes {
            let node = cluster.node(&self.node_name);
            let pod_cidrs = node.map(|node| node.pod_cidrs.clone()).unwrap_or_default();
            moved |= pod_cidrs != self.pod_cidrs;
            self.pod_cidrs = pod_cidrs;
        }
        if facts_changed {
            // Routes and rules change often, and have no bearing on policy.
            moved |= facts.devices != self.facts.devices || facts.ownership != self.facts.ownership;
            self.facts = facts.clone();
        }
        // Another node's pod can win or lose an address that a veth has.
        let contested = |endpoints: &BTreeMap<IfIndex, LocalEndpoint>| {
            let held = endpoints.values().flat_map(|endpoint| &endpoint.addresses);
            held.chain(self.veths.addresses()).any(|ip| touched.addresses.contains(ip))
        };
        let all_ours = touched.pods.iter().all(|key| self.pods.contains_key(key));
        let kept = self.endpoints.take().filter(|kept| !moved && (all_ours || !contested(kept)));
        moved = kept.is_none();
        let endpoints = kept.unwrap_or_else(|| self.resolve_endpoints(cluster));
        // Most changes to a pod leave its veth as it was.
        if facts_changed || node_changed || (moved && !self.has_planned(&endpoints)) {
            let devices = self.plan_devices(&endpoints);
            changes.devices = devices != self.devices;
            self.devices = devices;
        }

        if touched.redirects || cluster.redirects().next().is_some() {
            self.redirect(cluster, &endpoints, all_pods, &mut changes);
        }
        if let Some(policy) = &mut self.policy {
            policy.all_pods = all_pods;
            if touched.nodes {
                policy.set_node(cluster.node(&self.node_name), &facts.addresses);
            }
            changes.policy = policy.update(cluster, touched, &self.local, &endpoints, moved);
        }
        self.endpoints = Some(endpoints);
        changes.veth_records = moved || changes.policy.veths.is_some();
        changes
    }

    /// Almost any change can make or end a clash, so this is worked out afresh. It takes time only
    /// in the redirects and the node's own pods.
    fn redirect(
        &mut self,
        cluster: &Cluster,
        endpoints: &BTreeMap<IfIndex, LocalEndpoint>,
        all_pods: bool,
        changes: &mut Changes,
    ) {
        let ownership = &self.facts.ownership;
        let site = Site {
            node: &self.node_name,
            pods: &Vec::from_iter(self.pods.keys().filter_map(|key| cluster.pod(key))),
            addresses: &self.facts.addresses,
            all_pods,
            proof: &|pod, address, protocol| ownership.prove(pod, address, protocol),
        };
        let resolution = resolve(cluster, &self.settings, &site);
        let plans = redirects::plan(cluster, &resolution, ownership, endpoints);
        if plans != self.redirects {
            self.redirects.clone_from(&plans);
            changes.redirects = Some(plans);
        }
        changes.redirect_statuses = resolution != self.resolution;
        self.resolution = resolution;
    }

    /// Says whether any of them has come, gone or changed its [`PodAddressing`].
    fn note_local_pods(&mut self, cluster: &Cluster, touched: &Touched) -> bool {
        let mut any = false;
        for key in &touched.pods {
            let pod = cluster.pod(key).filter(|pod| pod.node.as_ref() == Some(&self.node_name));
            let (before, now) = (self.pods.remove(key), pod.map(PodAddressing::of));
            any |= before != now;
            self.pods.extend(now.map(|now| (key.clone(), now)));
            self.local.remove(key);
            self.local.extend(pod.filter(|pod| pod.is_selectable()).map(|pod| pod.key.clone()));
        }
        any
    }

    fn resolve_endpoints(&mut self, cluster: &Cluster) -> BTreeMap<IfIndex, LocalEndpoint> {
        let all = &self.services.node_plan().pod_ranges;
        let ranges = match self.settings.cluster_cidrs.is_empty() {
            true => PodRanges { all, own: &self.pod_cidrs, by_operator: false },
            false => PodRanges { all, own: all, by_operator: true },
        };
        self.veths.resolve_endpoints(&self.facts.devices, cluster, &self.local, ranges)
    }

    fn has_planned(&self, endpoints: &BTreeMap<IfIndex, LocalEndpoint>) -> bool {
        self.devices.iter().all(|device| match (&device.role, endpoints.get(&device.index)) {
            (Role::Pod { addresses, is_pod, .. }, Some(endpoint)) => {
                *addresses == endpoint.addresses
                    && *is_pod == (endpoint.state != EndpointState::NoPod)
            }
            _ => true,
        })
    }

    fn plan_devices(&self, endpoints: &BTreeMap<IfIndex, LocalEndpoint>) -> Vec<Device> {
        let mut devices = self.facts.devices.clone();
        for device in &mut devices {
            if let (Role::Pod { addresses, is_pod, .. }, Some(endpoint)) =
                (&mut device.role, endpoints.get(&device.index))
            {
                addresses.clone_from(&endpoint.addresses);
                *is_pod = endpoint.state != EndpointState::NoPod;
            }
        }
        let pod_ranges = &self.services.node_plan().pod_ranges;
        let blockers = short_cut::blockers(self.short_cut, &self.facts, &devices, pod_ranges);
        for (device, blockers) in devices.iter_mut().zip(blockers) {
            device.blockers = blockers;
        }
        devices
    }

    /// A rule that hides this node's pods behind its own address from other nodes' pods, so that
    /// selectors there cannot match them.
    pub fn masquerade_between_pods(&self) -> Option<Obstacle> {
        let pod_ranges = &self.services.node_plan().pod_ranges;
        // Ranges that do not hold this node's pods say nothing about where the others are.
        let pods = self.devices.iter().flat_map(Device::pod_addresses).copied();
        let pods = Vec::from_iter(pods.filter(|&pod| holds(pod_ranges, pod)));
        let addresses = self.facts.links.values().flat_map(|link| &link.addresses);
        let here = (addresses.map(|address| address.subnet))
            .chain(self.pod_cidrs.iter().copied())
            .chain(pods.iter().copied().map(IpNet::from));
        let elsewhere = Addresses::from_iter(pod_ranges.iter().copied()).minus(&here.collect());
        self.facts.netfilter.masquerades_between_pods(&pods, &elsewhere.cidrs())
    }

    /// Takes the container runtime's word on whose a veth is, from the next update on and for as
    /// long as the veth is among the facts.
    pub fn attach(&mut self, veth: IfIndex, attachment: Attachment) {
        self.veths.attachments.insert(veth, attachment);
        self.endpoints = None;
    }

    pub fn attachments(&self) -> &BTreeMap<IfIndex, Attachment> {
        &self.veths.attachments
    }

    /// The pod behind a veth, as of the last update.
    pub fn pod_behind(&self, veth: IfIndex) -> Option<&Key> {
        self.endpoints.as_ref()?.get(&veth)?.state.pod()
    }

    /// The node's devices, each veth with the addresses that are rightly its pod's.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// What became of each redirect policy on this node.
    pub fn redirects(&self) -> &Resolution {
        &self.resolution
    }

    /// This node's pods, as of the last update.
    pub fn pods(&self) -> impl Iterator<Item = &Key> {
        self.pods.keys()
    }

    pub fn services(&self) -> &ServicePlanner {
        &self.services
    }
}

#[cfg(test)]
mod tests {
    use weir_model::{Direction, Kind, Object, Peer, Pod, PodSelector, Policy, Rule, Uid, Update};

    use super::*;
    use crate::endpoints::veths::tests::veth;

    #[test]
    fn only_the_direction_that_needs_other_nodes_pods_waits_for_them() {
        let facts = NodeFacts { devices: vec![veth(1, &["10.244.1.1"])], ..NodeFacts::default() };
        let policy = Some(PolicyOptions::default());
        let mut planner = Planner::new("here".into(), Settings::default(), policy, BTreeMap::new());
        let mut cluster = Cluster::default();
        let mut is_isolated_after = |objects: Vec<Object>, all_pods| {
            let mut touched = Touched::default();
            objects.into_iter().for_each(|it| cluster.apply(Update::Put(it), &mut touched));
            planner.update(&cluster, touched, &facts, all_pods);
            planner.veth_records()[&IfIndex(1)].is_isolated
        };
        let (key, ips) = (Key::new("a", "web"), vec![[10, 244, 1, 1].into()]);
        let pod = Pod { key: key.clone(), node: Some("here".into()), ips, ..Pod::default() };
        assert_eq!(is_isolated_after(vec![pod.into()], false), [false, false]);

        let peers = Some(vec![Peer::Pods(PodSelector::default()).into()]);

        let policy = Policy { key, ..Policy::default() }
            .isolating(Direction::Ingress, vec![Rule { peers, ..Rule::default() }])
            .isolating(Direction::Egress, Vec::new());
        assert_eq!(is_isolated_after(vec![policy.into()], false), [true, false]);
        assert_eq!(is_isolated_after(Vec::new(), true), [true, true]);
    }

    #[test]
    fn veths_that_are_not_settled_again_would_have_come_out_the_same() {
        const IPS: [&str; 3] = ["10.244.1.1", "10.244.1.2", "10.244.1.3"];
        let devices = vec![veth(1, &IPS[..1]), veth(2, &IPS[1..2])];
        let facts = NodeFacts { devices, ..NodeFacts::default() };
        let new = || {
            let policy = Some(PolicyOptions::default());
            Planner::new("here".into(), Settings::default(), policy, BTreeMap::new())
        };
        let (mut lazy, mut eager, mut cluster) = (new(), new(), Cluster::default());
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..8000 {
            let key = Key::new("a", format!("pod-{}", random.u8(..3)));
            let blank = || Pod { key: key.clone(), node: Some("here".into()), ..Pod::default() };
            let (mut pod, field) =
                (cluster.pod(&key).cloned().unwrap_or_else(blank), random.u8(..10));
            match field {
                0 => pod.uid = Some(Uid::of(&random.u8(..2).to_string())),
                1 => pod.created = Some(random.i64(0..3)),
                2 => pod.terminating = random.bool(),
                3 => pod.finished = random.u8(..4) == 0,
                4 => pod.host_network = random.u8(..4) == 0,
                5 => pod.node = Some(["here", "there"][random.usize(..2)].into()),
                6 => pod.ready = random.bool(),
                _ => {
                    pod.ips =
                        IPS.iter().filter(|_| random.bool()).flat_map(|ip| ip.parse()).collect()
                }
            }
            let update = match random.u8(..30) {
                0 => Update::Delete(Kind::Pod, key),
                _ => Update::Put(pod.into()),
            };
            let mut touched = Touched::default();
            cluster.apply(update, &mut touched);
            eager.endpoints = None;
            let records = lazy.veth_records();
            let changes = eager.update(&cluster, touched.clone(), &facts, true);
            let lazily = lazy.update(&cluster, touched, &facts, true);
            assert!(lazily.veth_records || lazy.veth_records() == records, "step {step}");
            assert_eq!(Changes { veth_records: true, ..lazily }, changes, "step {step}");
            assert_eq!(lazy.endpoints, eager.endpoints, "step {step}");
        }
    }
}
