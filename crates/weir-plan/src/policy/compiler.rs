//! Decides when each local pod gets the subjects that its policies now ask for.
//!
//! A pod keeps its last one while the pods that the new one selects are being listed, so that an
//! edit never drops what both versions allow. It also waits its turn if much has changed at once, so
//! that Services' changes get theirs in between.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use foldhash::HashMap;
use weir_model::{Cluster, ContainerPort, Direction, Key, Pod, Policy, Touched, Uid};

use super::subject::{Subject, size_of};

/// How much one update compiles for pods that can wait, by [`cost`].
const TURN: usize = 32_768;

/// What is known of other nodes' pods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OtherPods {
    Known,
    /// They will be known soon, if they are needed.
    #[default]
    Awaited,
    /// Rules that need them fail closed.
    Overdue,
}

/// In the order of [`Direction::ALL`].
pub type Subjects = [Option<Rc<Subject>>; 2];

/// The subjects of each local pod.
#[derive(Debug, Default)]
pub struct Compiler {
    compiled: BTreeMap<Key, (Option<Uid>, Subjects)>,
    /// The pods whose policies may have changed since.
    stale: BTreeSet<Key>,
    other_pods: OtherPods,
    /// Some of those wait only for their turn.
    pub is_behind: bool,
}

impl Compiler {
    pub fn get(&self, pod: &Key) -> Option<&Subjects> {
        self.compiled.get(pod).map(|(_, subjects)| subjects)
    }

    pub fn subjects(&self) -> impl Iterator<Item = &Rc<Subject>> {
        let all = self.compiled.values().flat_map(|(_, subjects)| subjects).flatten();
        all.flat_map(|it| [it].into_iter().chain(it.without_audited.iter().flatten()))
    }

    /// Says whether any pod's subjects may have changed.
    pub fn update(
        &mut self,
        cluster: &Cluster,
        touched: &Touched,
        local: &BTreeSet<Key>,
        other_pods: OtherPods,
    ) -> bool {
        let caught_up = std::mem::replace(&mut self.other_pods, other_pods) != other_pods;
        let namespaces: BTreeSet<&str> =
            touched.policies.iter().map(|id| id.key.namespace.as_str()).collect();
        let everywhere = caught_up || namespaces.contains("");
        let is_touched = |key: &&Key| {
            everywhere
                || touched.pods.contains(key)
                || namespaces.contains(key.namespace.as_str())
                || touched.namespaces.contains(&key.namespace)
        };
        let newly_stale = Vec::from_iter(local.iter().filter(is_touched).cloned());
        let before = self.compiled.len();
        self.compiled.retain(|key, _| local.contains(key));
        self.stale.retain(|key| local.contains(key));
        let any_gone = self.compiled.len() != before;
        if newly_stale.is_empty() && !self.is_behind {
            return any_gone;
        }
        self.stale.extend(newly_stale);
        self.compile_stale(cluster) || any_gone
    }

    fn compile_stale(&mut self, cluster: &Cluster) -> bool {
        let pods = self.stale.iter().filter_map(|key| cluster.pod(key));
        let pods = pods.map(|pod| (pod, cluster.policies_of(pod)));
        let mut pods = Vec::from_iter(pods.map(|(pod, all)| (cost(&all), pod, all)));
        pods.sort_by_key(|&(cost, ..)| cost);

        // Pods with the same policies and named ports have the same subjects.
        let mut known = HashMap::<(Vec<*const Policy>, &[ContainerPort]), Subjects>::default();
        let (mut spent, all_pods) = (0, self.other_pods == OtherPods::Known);
        self.is_behind = false;
        for (cost, pod, policies) in pods {
            let before = self.compiled.get(&pod.key).filter(|(uid, _)| *uid == pod.uid);
            let key = (policies.iter().map(|&it| std::ptr::from_ref(it)).collect(), &pod.ports[..]);
            if !known.contains_key(&key) {
                if before.is_some() && spent > 0 && spent + cost > TURN {
                    self.is_behind = true;
                    continue;
                }
                spent += cost;
            }
            let mut subjects = known
                .entry(key)
                .or_insert_with(|| subjects_of(cluster, pod, &policies, all_pods))
                .clone();
            if let Some((_, before)) = before.filter(|_| self.other_pods == OtherPods::Awaited) {
                for ((subject, before), side) in subjects.iter_mut().zip(before).zip(Direction::ALL)
                {
                    let mut rules = policies.iter().filter_map(|it| it.rules(side)).flatten();
                    if rules.any(|rule| rule.needs_pods(side)) {
                        subject.clone_from(before);
                    }
                }
            }
            self.compiled.insert(pod.key.clone(), (pod.uid, subjects));
            self.stale.remove(&pod.key);
        }
        !known.is_empty()
    }
}

/// Each peer and port takes a step, each rule may make a class, and each class looks at all ports.
fn cost(policies: &[&Policy]) -> usize {
    let of = |side| {
        let rules = || policies.iter().filter_map(|it| it.rules(side)).flatten();
        let ports: usize = rules().map(|rule| rule.ports.as_ref().map_or(0, Vec::len)).sum();
        policies.iter().map(|it| size_of(it, side)).sum::<usize>()
            + rules().count() * (8 + ports / 8)
    };
    Direction::ALL.into_iter().map(of).sum()
}

fn subjects_of(cluster: &Cluster, pod: &Pod, policies: &[&Policy], all_pods: bool) -> Subjects {
    Direction::ALL.map(|side| Subject::of(cluster, pod, policies, side, all_pods).map(Rc::new))
}
