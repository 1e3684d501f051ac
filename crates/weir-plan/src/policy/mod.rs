//! Compiles the policies of one node's pods into the tables that `tables` describes.
// A new kind of peer, port or action must be a compile error wherever it is matched.
#![deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]

mod budget;
mod changes;
mod cidrs;
mod compiler;
mod endpoint_policy;
mod flat_rule;
mod identities;
mod limits;
mod own_node;
mod peer_sets;
mod peer_table;
mod peers;
mod rulebook;
mod rules;
mod tables;
#[cfg(test)]
mod tests;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::rc::Rc;

use weir_model::policy::{Audited, DecidedBy};
use weir_model::{Cluster, Direction, Key, Name, Node, Pod, Touched};

use self::compiler::Compiler;
use self::endpoint_policy::EndpointPolicy;
use self::flat_rule::Context;
use self::own_node::OwnNode;
use self::peers::{PeerIndex, SelectorCache};
use self::rulebook::Rulebook;
use crate::endpoints::veths::{EndpointState, LocalEndpoint};
use crate::{Id, IfIndex};

pub use changes::PolicyChanges;
pub use cidrs::{Difference, differences};
pub use endpoint_policy::Origin;
pub use limits::{Capacity, Excess, Oversize};
pub use peer_table::PeerTable;
pub use rules::{IdentityRule, RuleView};
pub use tables::*;

/// The options of the policy compiler.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PolicyOptions {
    /// The namespaces whose pods may send from any address, as routers and VPNs do.
    pub forging_namespaces: BTreeSet<Name>,
    /// Give a [`RuleView`] in place of the rules of each endpoint policy and identity.
    pub by_rule: bool,
    pub capacity: Capacity,
}

#[derive(Debug, Default)]
pub(crate) struct PolicyPlanner {
    options: PolicyOptions,
    /// The cluster has other nodes' pods too.
    pub all_pods: bool,
    pub compiler: Compiler,
    /// All that some pod has, and of those the ones whose peers fit.
    wanted: BTreeSet<Id>,
    endpoint_policies: BTreeMap<Id, Rc<EndpointPolicy>>,
    too_many_peers: BTreeMap<Id, Excess>,
    rulebook: Rulebook,
    left_out: [usize; 2],
    pub oversized: Vec<Oversize>,
    index: PeerIndex,
    /// Who has an address behind a veth, where the node knows better than the cluster.
    holders: BTreeMap<IpAddr, Option<Key>>,
    /// Before the first update, as an earlier process left them.
    pub veths: BTreeMap<IfIndex, VethPolicy>,
    has_started: bool,
    view: RuleView,
}

impl PolicyPlanner {
    pub fn new(options: PolicyOptions) -> Self {
        Self { options, ..Self::default() }
    }

    /// For the next update, which must have the nodes among what is touched.
    pub fn set_node(&mut self, node: Option<&Node>, on_devices: &BTreeSet<IpAddr>) {
        self.index.own_node = OwnNode::new(node, on_devices);
    }

    /// `moved` says whether `local` or `endpoints` may have changed.
    pub fn update(
        &mut self,
        cluster: &Cluster,
        mut touched: Touched,
        local: &BTreeSet<Key>,
        endpoints: &BTreeMap<IfIndex, LocalEndpoint>,
        moved: bool,
    ) -> PolicyChanges {
        let mut changes = PolicyChanges::default();
        let mut dirty = std::mem::take(&mut touched.addresses);
        let context = Context { cluster, node: &self.index.own_node, all_pods: self.all_pods };
        let recompiled = self.compiler.update(context, &touched, local) || moved;
        let selector_cache =
            (recompiled && self.choose_endpoint_policies()).then(|| self.selector_cache());
        if moved {
            dirty.extend(std::mem::replace(&mut self.holders, holders(cluster, endpoints)).keys());
        }
        // Few, and not found by their addresses in the cluster.
        dirty.extend(self.holders.keys());

        let pod_at = |address| match self.holders.get(&address) {
            Some(holder) => cluster.pod(holder.as_ref()?),
            None => cluster.pod_at(address),
        };
        self.index.update(cluster, touched, selector_cache, dirty, pod_at, &mut changes);
        let mut refusals_changed = false;
        if self.options.by_rule {
            changes.view = self.renew_view(endpoints, recompiled);
        } else {
            let (identities, limit) = (&mut self.index.identities, self.options.capacity.rules);
            refusals_changed =
                self.rulebook.update(&self.endpoint_policies, identities, limit, &mut changes);
        }
        if recompiled || refusals_changed {
            self.note_oversized(&mut changes);
            let with_policy = |(&veth, endpoint): (&IfIndex, &LocalEndpoint)| {
                Some((veth, self.veth_policy(veth, &endpoint.state)?))
            };
            let veths = endpoints.iter().filter_map(with_policy).collect();
            if !std::mem::replace(&mut self.has_started, true) || veths != self.veths {
                self.veths.clone_from(&veths);
                changes.veths = Some(veths);
            }
        }
        changes
    }

    pub fn decided_by<'a>(
        &self,
        cluster: &'a Cluster,
        pod: &Pod,
        direction: Direction,
        rule: RuleRef,
        audited: Audited,
    ) -> Option<DecidedBy<'a>> {
        let policies =
            self.compiler.get(&pod.key).filter(|_| self.compiler.is_current(cluster, pod))?;
        let policy = self
            .in_force(&policies[direction])
            .filter(|it| RuleRef::tag(it.id) == rule.endpoint_policy)?;
        policy.decided_by(cluster, pod, direction, rule.number, audited)
    }

    /// Says whether the pods' endpoint policies are others than before.
    fn choose_endpoint_policies(&mut self) -> bool {
        let all = self
            .compiler
            .endpoint_policies()
            .map(|endpoint_policy| (endpoint_policy.id, endpoint_policy.clone()));
        let mut all = BTreeMap::from_iter(all);
        if all.keys().eq(&self.wanted) {
            return false;
        }
        self.wanted = all.keys().copied().collect();
        self.too_many_peers = match self.options.by_rule {
            true => all.values().filter_map(|it| Some((it.id, it.excess?))).collect(),
            false => budget::refuse_peers(&all, self.options.capacity),
        };
        all.retain(|id, _| !self.too_many_peers.contains_key(id));
        self.endpoint_policies = all;
        true
    }

    fn refusal(&self, endpoint_policy: &Id) -> Option<Excess> {
        self.too_many_peers
            .get(endpoint_policy)
            .copied()
            .or_else(|| self.rulebook.refusal(endpoint_policy))
    }

    fn note_oversized(&mut self, changes: &mut PolicyChanges) {
        let refused = |it: &Rc<EndpointPolicy>| {
            let (policy, is_audited) = (it.largest_policy.clone(), it.without_audited.is_some());
            Some((policy.clone(), Oversize { policy, excess: self.refusal(&it.id)?, is_audited }))
        };
        let by_policy = BTreeMap::from_iter(self.compiler.endpoint_policies().filter_map(refused));
        let sum = |at: usize| by_policy.values().map(|it| it.excess.left_out()[at]).sum();
        let left_out = [sum(0), sum(1)];
        changes.left_out =
            (std::mem::replace(&mut self.left_out, left_out) != left_out).then_some(left_out);
        self.oversized = by_policy.into_values().collect();
    }

    /// The view, if it has changed.
    fn renew_view(
        &mut self,
        endpoints: &BTreeMap<IfIndex, LocalEndpoint>,
        recompiled: bool,
    ) -> Option<RuleView> {
        let (new_identities, gone) = self.index.identities.settle();
        if !recompiled && new_identities.is_empty() && gone.is_empty() {
            return None;
        }
        let pods = endpoints.iter().filter_map(|(&veth, endpoint)| {
            Some((veth, self.compiler.get(endpoint.state.pod()?)?))
        });
        let endpoint_policies = pods
            .flat_map(|(veth, endpoint_policies)| {
                endpoint_policies.iter().map(move |(side, it)| (veth, side, it))
            })
            .filter_map(|(veth, side, endpoint_policy)| {
                Some((veth, side, self.in_force(endpoint_policy)?))
            })
            .filter(|(.., endpoint_policy)| endpoint_policy.excess.is_none());
        let view = RuleView::of(endpoint_policies, &self.index.identities);
        (view != std::mem::replace(&mut self.view, view.clone())).then_some(view)
    }

    fn selector_cache(&self) -> SelectorCache {
        let endpoint_policies = || self.endpoint_policies.values();
        SelectorCache {
            peers: endpoint_policies()
                .flat_map(|endpoint_policy| endpoint_policy.peers.iter().cloned())
                .collect(),
            port_names: endpoint_policies()
                .flat_map(|endpoint_policy| &endpoint_policy.port_names)
                .cloned()
                .collect(),
        }
    }

    /// An audited policy that is too large closes nothing.
    fn in_force<'a>(
        &self,
        endpoint_policy: &'a Option<Rc<EndpointPolicy>>,
    ) -> Option<&'a EndpointPolicy> {
        let endpoint_policy = endpoint_policy.as_deref()?;
        let stand_in = endpoint_policy
            .without_audited
            .as_ref()
            .filter(|_| self.refusal(&endpoint_policy.id).is_some());
        stand_in.map_or(Some(endpoint_policy), Option::as_deref)
    }

    fn sides(&self, pod: &Key) -> [Side; 2] {
        let side = |endpoint_policy| match self.in_force(endpoint_policy) {
            Some(endpoint_policy) if self.refusal(&endpoint_policy.id).is_some() => {
                endpoint_policy.side().failed_closed()
            }
            Some(policy) => {
                Side { endpoint_policy: self.rulebook.datapath_id(policy.id), ..policy.side() }
            }
            None => Side::default(),
        };
        self.compiler
            .get(pod)
            .map(|endpoint_policies| Direction::ALL.map(|it| side(&endpoint_policies[it])))
            .unwrap_or_default()
    }

    fn veth_policy(&self, veth: IfIndex, state: &EndpointState) -> Option<VethPolicy> {
        let ([egress, ingress], check_source) = match state {
            EndpointState::Pod(pod) => {
                (self.sides(pod), !self.options.forging_namespaces.contains(&pod.namespace))
            }
            EndpointState::OneOf(pods) => {
                let strictest = |direction: usize| {
                    let sides = pods.iter().map(|pod| self.sides(pod)[direction].failed_closed());
                    sides.max_by_key(|it| (it.restricts, it.node_access)).unwrap_or_default()
                };
                ([0, 1].map(strictest), !pods.is_empty())
            }
            EndpointState::Deleted => {
                let last = self.veths.get(&veth)?;
                ([last.egress, last.ingress].map(Side::failed_closed), last.check_source)
            }
            EndpointState::UnknownPod => ([Side::CLOSED; 2], true),
            EndpointState::NoPod => return None,
        };
        Some(VethPolicy { egress, ingress, check_source })
    }
}

/// For a pod whose rules cannot be had.
pub(crate) fn closed_if(restricts: bool) -> Side {
    if restricts { Side::CLOSED } else { Side::default() }
}

fn holders(
    cluster: &Cluster,
    endpoints: &BTreeMap<IfIndex, LocalEndpoint>,
) -> BTreeMap<IpAddr, Option<Key>> {
    let mut holders = BTreeMap::new();
    // Of two veths with one address the newer counts, and it comes later.
    for endpoint in endpoints.values() {
        let holder = endpoint.state.pod();
        holders.extend(endpoint.addresses.iter().map(|&address| (address, holder.cloned())));
    }
    holders
        .retain(|&address, holder| cluster.pod_at(address).map(|pod| &pod.key) != holder.as_ref());
    holders
}
