//! Chains of owner references, which tell the workloads whose own pods are not in the input.

use std::collections::{BTreeMap, BTreeSet};

use super::draft::Draft;
use crate::{Key, Name, OwnerRef, Pod, Workload, WorkloadKind};

type Id = (Key, WorkloadKind);

/// Real chains have two links at most. The bound is for owner references that run in a circle.
const LONGEST_CHAIN: usize = 8;

/// Points each pod at its top workload, and returns the top workloads that have no pod.
pub(super) fn without_pods(draft: &mut Draft, workloads: Vec<Workload>) -> Vec<Workload> {
    let by_id = workloads.into_iter().map(|w| ((w.template.key.clone(), w.kind.clone()), w));
    let mut all = Workloads(by_id.collect());
    all.lend_templates();
    let mut covered = BTreeSet::new();
    for pod in draft.pods.values_mut() {
        if let Some(top) = all.top_of(pod) {
            pod.owner_ref = Some(OwnerRef { kind: Some(top.1.clone()), name: top.0.name.clone() });
            // A CronJob's finished pods say nothing of the ones that it will start.
            if !pod.finished {
                covered.insert(top.clone());
            }
        } else if let Some(name) = pod.deployment() {
            pod.owner_ref =
                Some(OwnerRef { kind: Some(WorkloadKind::Deployment), name: name.into() });
        } else {
            // An owner of an unknown kind may be anything, such as the Node of a static pod.
            pod.owner_ref.take_if(|it| it.kind.as_ref().is_some_and(WorkloadKind::is_custom));
        }
    }
    for id in all.0.keys() {
        match (all.parent(id), all.owner(id)) {
            (Some(_), _) => covered.insert(id.clone()),
            // What an operator has made of its resource says more than the resource does.
            (None, Some(operated)) => covered.insert(operated.clone()),
            (None, None) => false,
        };
    }
    all.0.into_iter().filter(|(id, _)| !covered.contains(id)).map(|(_, w)| w).collect()
}

struct Workloads(BTreeMap<Id, Workload>);

impl Workloads {
    /// The workloads that a reference may mean. Without a kind there can be several.
    fn named<'a>(
        &'a self,
        namespace: &Name,
        owner_ref: &OwnerRef,
    ) -> impl Iterator<Item = &'a Id> + use<'a> {
        let key = Key::new(namespace.clone(), owner_ref.name.clone());
        let kind = owner_ref.kind.clone();
        // Deployment is the lowest kind.
        let from_there = self.0.range((key.clone(), WorkloadKind::Deployment)..).map(|(id, _)| id);
        from_there
            .take_while(move |id| id.0 == key)
            .filter(move |id| kind.as_ref().is_none_or(|kind| *kind == id.1))
    }

    /// Gives each workload the template that it refers to. The lender is then only a template,
    /// unless it asks for replicas of its own.
    fn lend_templates(&mut self) {
        let lender = |(id, workload): (&Id, &Workload)| {
            let mut named = self.named(&id.0.namespace, workload.template_of.as_ref()?);
            let lender = named.find(|&lender| lender != id)?;
            Some((id.clone(), lender.clone(), self.0.get(lender)?.template.clone()))
        };
        for (id, lender, lent) in Vec::from_iter(self.0.iter().filter_map(lender)) {
            if !lent.ready {
                self.0.remove(&lender);
            }
            if let Some(Workload { template, .. }) = self.0.get_mut(&id) {
                let Pod { key, location, owner_ref, ready, .. } = std::mem::take(template);
                *template = Pod { key, location, owner_ref, ready, ..lent };
            }
        }
    }

    /// The owner that its pods are known by. An operator's Deployments keep their own names.
    fn parent(&self, id: &Id) -> Option<&Id> {
        use WorkloadKind::*;
        let is_a_part = matches!(id.1, ReplicaSet | ReplicationController | Job);
        self.owner(id).filter(|owner| is_a_part || !owner.1.is_custom())
    }

    fn owner(&self, id: &Id) -> Option<&Id> {
        let owner_ref = self.0.get(id)?.template.owner_ref.as_ref()?;
        self.named(&id.0.namespace, owner_ref).find(|&parent| parent != id)
    }

    fn top_of(&self, pod: &Pod) -> Option<&Id> {
        let find = |owner_ref: &OwnerRef| self.named(&pod.key.namespace, owner_ref).next();
        // `kubectl get deployments,pods` leaves out the ReplicaSet between them.
        let first = find(pod.owner_ref.as_ref()?).or_else(|| {
            let name = Name::new(pod.deployment()?);
            let kinds = [WorkloadKind::Deployment, WorkloadKind::named("Rollout")];
            kinds.into_iter().find_map(|it| find(&OwnerRef { kind: Some(it), name: name.clone() }))
        });
        std::iter::successors(first, |id| self.parent(id)).take(LONGEST_CHAIN).last()
    }
}
