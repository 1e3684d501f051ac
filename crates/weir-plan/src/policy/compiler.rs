//! Decides when each local pod gets the endpoint policies that its policies now ask for.
//!
//! A pod keeps its last one while the pods that the new one selects are being listed, so that an
//! edit never drops what both versions allow. It also waits its turn if much has changed at once,
//! so that Services' changes get theirs in between.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::HashMap;
use weir_model::{Cluster, ContainerPort, Direction, Key, PerDirection, Pod, Policy, Touched, Uid};

use super::endpoint_policy::{EndpointPolicy, size_of};
use super::flat_rule::{Context, subject_families};
use super::own_node::OwnNode;
use super::peer_sets::Lists;

/// How much one update compiles for pods that can wait, by [`cost`].
const TURN: usize = 32_768;

/// The endpoint policies of one pod. It has none in a direction in which no policy applies.
pub type EndpointPolicies = PerDirection<Option<Rc<EndpointPolicy>>>;

/// The endpoint policies of each local pod.
#[derive(Debug, Default)]
pub struct Compiler {
    compiled: BTreeMap<Key, (Option<Uid>, EndpointPolicies)>,
    /// The pods whose policies may have changed since, each with the turn in which that first
    /// happened.
    stale: BTreeMap<Key, u64>,
    turn: u64,
    /// Those of them that may not wait.
    urgent: BTreeSet<Key>,
    /// Other nodes' pods are known too.
    all_pods: bool,
    /// As of the last update.
    node: OwnNode,
    lists: Lists,
    /// Some of those wait only for their turn.
    pub is_behind: bool,
}

impl Compiler {
    pub fn get(&self, pod: &Key) -> Option<&EndpointPolicies> {
        self.compiled.get(pod).map(|(_, endpoint_policies)| endpoint_policies)
    }

    /// Whether `pod`'s endpoint policies were compiled from the policies that it has now.
    pub fn is_current(&self, cluster: &Cluster, pod: &Pod) -> bool {
        !self.stale.contains_key(&pod.key)
            && (self.all_pods || !cluster.policies_of(pod).into_iter().any(Policy::needs_all_pods))
    }

    /// Has the next update compile `pod`, and says whether it was waiting.
    pub fn hurry(&mut self, pod: &Key) -> bool {
        let waits = self.is_behind && self.stale.contains_key(pod);
        self.urgent.extend(waits.then(|| pod.clone()));
        waits
    }

    pub fn endpoint_policies(&self) -> impl Iterator<Item = &Rc<EndpointPolicy>> {
        let all = self.compiled.values().flat_map(|(_, both)| both.values()).flatten();
        all.flat_map(|it| [it].into_iter().chain(it.without_audited.iter().flatten()))
    }

    /// Says whether any pod's endpoint policies may have changed.
    pub fn update(&mut self, context: Context, touched: &Touched, local: &BTreeSet<Key>) -> bool {
        let Context { cluster, node, all_pods } = context;
        self.lists.forget_unused();
        let node_has_changed = touched.nodes && *node != self.node;
        if node_has_changed {
            self.node = node.clone();
        }
        let asks_about_node = |key: &Key| {
            let policies = cluster.pod(key).into_iter().flat_map(|pod| cluster.policies_of(pod));
            policies.flat_map(|it| &it.rules.ingress).any(|rule| rule.binds_own_node)
        };
        let caught_up = std::mem::replace(&mut self.all_pods, all_pods) != all_pods;
        let namespaces: BTreeSet<&str> =
            touched.policies.iter().map(|id| id.key.namespace.as_str()).collect();
        let everywhere = caught_up || namespaces.contains("");
        let is_touched = |key: &&Key| {
            everywhere
                || touched.pods.contains(key)
                || namespaces.contains(key.namespace.as_str())
                || touched.namespaces.contains(&key.namespace)
                || (node_has_changed && asks_about_node(key))
        };
        let newly_stale = Vec::from_iter(local.iter().filter(is_touched).cloned());
        let before = self.compiled.len();
        self.compiled.retain(|key, _| local.contains(key));
        self.stale.retain(|key, _| local.contains(key));
        let any_gone = self.compiled.len() != before;
        if newly_stale.is_empty() && !self.is_behind {
            return any_gone;
        }
        self.turn += 1;
        for key in newly_stale {
            self.stale.entry(key).or_insert(self.turn);
        }
        self.compile_stale(context) || any_gone
    }

    fn compile_stale(&mut self, context: Context) -> bool {
        let Context { cluster, all_pods, .. } = context;
        let pods = self.stale.keys().filter_map(|key| cluster.pod(key));
        let pods = pods.map(|pod| (pod, cluster.policies_of(pod)));
        let mut pods = Vec::from_iter(pods.map(|(pod, all)| (cost(&all), pod, all)));
        // Small changes go first. But every other turn is for those that have waited longest, or
        // endless edits would keep the costliest pods on their old rules.
        let since = |pod: &Pod| self.stale.get(&pod.key).copied().filter(|_| self.turn % 2 == 1);
        let urgent = std::mem::take(&mut self.urgent);
        pods.sort_by_cached_key(|&(cost, pod, _)| (!urgent.contains(&pod.key), since(pod), cost));

        let (mut known, mut spent) = (HashMap::<Likeness, EndpointPolicies>::default(), 0);
        self.is_behind = false;
        for (cost, pod, policies) in pods {
            let before = self.compiled.get(&pod.key).filter(|(uid, _)| *uid == pod.uid);
            let key = Likeness::of(cluster, pod, &policies);
            if !known.contains_key(&key) {
                let can_wait = before.is_some() && !urgent.contains(&pod.key);
                if can_wait && spent > 0 && spent + cost > TURN {
                    self.is_behind = true;
                    continue;
                }
                spent += cost;
            }
            let compile = |side| {
                EndpointPolicy::of(context, pod, &policies, side, &mut self.lists).map(Rc::new)
            };
            let mut endpoint_policies =
                known.entry(key).or_insert_with(|| PerDirection::from_fn(compile)).clone();
            if let Some((_, before)) = before.filter(|_| !all_pods) {
                for (side, before) in before.iter() {
                    if policies.iter().flat_map(|it| &it.rules[side]).any(|it| it.needs_pods(side))
                    {
                        endpoint_policies[side].clone_from(before);
                    }
                }
            }
            self.compiled.insert(pod.key.clone(), (pod.uid, endpoint_policies));
            self.stale.remove(&pod.key);
        }
        !known.is_empty()
    }
}

/// All that a pod's endpoint policies depend on. Pods that are alike in it share them.
#[derive(PartialEq, Eq, Hash)]
struct Likeness<'a> {
    policies: Vec<*const Policy>,
    ports: &'a [ContainerPort],
    /// For each rule that has a condition on the pod itself.
    subjects: Vec<Option<[bool; 2]>>,
}

impl<'a> Likeness<'a> {
    fn of(cluster: &Cluster, pod: &'a Pod, policies: &[&Policy]) -> Self {
        let rules = policies.iter().flat_map(|it| it.rules.values()).flatten();
        let conditional = rules.filter(|rule| rule.subject.is_some());
        Self {
            policies: policies.iter().map(|&it| std::ptr::from_ref(it)).collect(),
            ports: &pod.ports,
            subjects: conditional.map(|rule| subject_families(cluster, rule, pod)).collect(),
        }
    }
}

/// Each peer and port takes a step, each rule may make an identity, and each identity looks at all
/// ports.
fn cost(policies: &[&Policy]) -> usize {
    let of = |side: Direction| {
        let rules = || policies.iter().flat_map(|it| &it.rules[side]);
        let ports: usize = rules().map(|rule| rule.ports.as_ref().map_or(0, Vec::len)).sum();
        policies.iter().map(|it| size_of(it, side)).sum::<usize>()
            + rules().count() * (8 + ports / 8)
    };
    Direction::ALL.into_iter().map(of).sum()
}

#[cfg(test)]
mod tests {
    use weir_model::{L4, Object, Protocol, Rule, Update};

    use super::*;

    /// Each pod is a turn's work, and each step edits the policy that all have.
    #[test]
    fn endless_edits_keep_no_pod_waiting_for_ever_and_none_that_is_starting() {
        let keys = Vec::from_iter((0..5).map(|at| Key::new("a", format!("pod-{at}"))));
        let pod = |(key, port): (&Key, u16)| {
            let ports = [ContainerPort {
                name: "p".into(),
                protocol: Protocol::Tcp,
                number: port,
                host_port: None,
            }]
            .into();
            Object::from(Pod { key: key.clone(), ports, ..Pod::default() })
        };
        let policy = |version: u16| {
            let port = |_| L4::Ports { protocol: Protocol::Tcp, first: version, last: version };
            let ports = Some((0..TURN * 2 / 3).map(port).map(Into::into).collect());
            let policy = Policy { key: Key::new("a", "large"), ..Policy::default() };
            Object::from(
                policy.isolating(Direction::Ingress, vec![Rule { ports, ..Rule::default() }]),
            )
        };
        let mut cluster = Cluster::from_iter(keys.iter().zip(1..).map(pod));
        let (mut compiler, local) = (Compiler::default(), BTreeSet::from_iter(keys.clone()));
        let mut edit = |compiler: &mut Compiler, version| {
            let mut touched = Touched::default();
            cluster.apply(Update::Put(policy(version)), &mut touched);
            let context = Context { cluster: &cluster, node: &OwnNode::default(), all_pods: true };
            compiler.update(context, &touched, &local);
            let id = |key| compiler.get(key).unwrap().ingress.as_ref().unwrap().id;
            Vec::from_iter(keys.iter().map(id))
        };
        let first = edit(&mut compiler, 1);
        assert!(edit(&mut compiler, 2)[4] == first[4] && compiler.hurry(&keys[4]));
        assert_ne!(edit(&mut compiler, 3)[4], first[4]);
        let last = (4..12).map(|version| edit(&mut compiler, version)).last().unwrap();
        assert!(last.iter().all(|it| !first.contains(it)));
    }
}
