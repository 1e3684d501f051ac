//! Plays the workload controllers: makes the pods that stand in for a workload's own.

use super::draft::{Draft, free_key};
use crate::{Key, OwnerRef, Pod, Replicas, Workload};

/// The most pods that one workload gets where each has labels of its own.
const MOST_NUMBERED: usize = 100;

pub(super) const POD_INDEX: &str = "apps.kubernetes.io/pod-index";

pub(super) fn add(draft: &mut Draft, workloads: Vec<Workload>) {
    let mut seconds = Vec::new();
    for Workload { kind, template, replicas, other_templates, .. } in workloads {
        let owner_ref = Some(OwnerRef { kind: Some(kind), name: template.key.name.clone() });
        let stand_in = |pod| Pod { owner_ref: owner_ref.clone(), stand_in: true, ..pod };
        let pod = stand_in(template);
        let pods = match replicas {
            Replicas::OnEachNode if pod.node.is_none() => Vec::from_iter(
                draft.nodes.keys().map(|it| Pod { node: Some(it.clone()), ..suffixed(&pod, it) }),
            ),
            Replicas::Ordinals(ordinals) => numbered(&pod, ordinals, label_ordinal),
            Replicas::Indexes(count) => numbered(&pod, 0..count, |pod, index| {
                pod.labels = pod.labels.with([("batch.kubernetes.io/job-completion-index", index)]);
            }),
            // Two show all that more would. On the node's network the second would be the first.
            Replicas::Alike(2..) if !pod.host_network => {
                seconds.push(pod.clone());
                vec![pod]
            }
            Replicas::Alike(_) | Replicas::OnEachNode => vec![pod],
        };
        for pod in pods.into_iter().chain(other_templates.into_iter().map(stand_in)) {
            insert(draft, pod);
        }
    }
    // These come last, so that they take no name which another workload has.
    for pod in seconds {
        let key = insert(draft, pod);
        draft.made_up.second_replicas.insert(key);
    }
}

/// As the StatefulSet controller does.
pub(super) fn label_ordinal(pod: &mut Pod, ordinal: &str) {
    let name = ("statefulset.kubernetes.io/pod-name", &*pod.key.name);
    pod.labels = pod.labels.with([name, (POD_INDEX, ordinal)]);
}

fn suffixed(pod: &Pod, suffix: &str) -> Pod {
    let key = Key::new(pod.key.namespace.clone(), format!("{}-{suffix}", pod.key.name));
    Pod { key, ..pod.clone() }
}

/// One at least, so that a workload which is scaled to zero can still be asked about.
fn numbered(pod: &Pod, numbers: std::ops::Range<u32>, label: fn(&mut Pod, &str)) -> Vec<Pod> {
    let one = |number: u32| {
        let number = number.to_string();
        let mut pod = suffixed(pod, &number);
        label(&mut pod, &number);
        pod
    };
    (numbers.start..=u32::MAX).take(numbers.len().clamp(1, MOST_NUMBERED)).map(one).collect()
}

fn insert(draft: &mut Draft, mut pod: Pod) -> Key {
    let key = free_key(&draft.pods, pod.key);
    pod.key = key.clone();
    draft.pods.insert(key.clone(), pod);
    key
}
