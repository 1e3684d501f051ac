//! Plays the workload controllers: makes the pods that stand in for a workload's own.

use std::collections::BTreeSet;
use std::ops::Range;

use super::draft::{Draft, free_key};
use crate::{Key, Object, Operator, OwnerRef, Pod, Policy, Replicas, Workload};

/// How many pods a workload gets where each has labels of its own, and how many more of those that
/// a selector singles out.
const MOST_NUMBERED: usize = 100;
const MOST_SINGLED_OUT: usize = 1000;

pub(super) const POD_INDEX: &str = "apps.kubernetes.io/pod-index";
const POD_NAME: &str = "statefulset.kubernetes.io/pod-name";
const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// The labels by which a selector picks one replica.
pub const REPLICA_LABELS: [&str; 3] = [POD_NAME, POD_INDEX, COMPLETION_INDEX];

pub(super) fn add(draft: &mut Draft, workloads: Vec<Workload>) {
    let (mut seconds, wanted) = (Vec::new(), singled_out(draft));
    for Workload { kind, template, replicas, other_templates, .. } in workloads {
        let owner_ref = Some(OwnerRef { kind: Some(kind), name: template.key.name.clone() });
        let stand_in = |pod| Pod { owner_ref: owner_ref.clone(), stand_in: true, ..pod };
        let pod = stand_in(template);
        let pods = match replicas {
            Replicas::OnEachNode if pod.node.is_none() => Vec::from_iter(
                draft.nodes.keys().map(|it| Pod { node: Some(it.clone()), ..suffixed(&pod, it) }),
            ),
            Replicas::Ordinals(ordinals) => numbered(&pod, ordinals, &wanted, label_ordinal),
            Replicas::Indexes(count) => numbered(&pod, 0..count, &wanted, |pod, index| {
                pod.labels = pod.labels.with([(COMPLETION_INDEX, index)]);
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
    let name = (POD_NAME, &*pod.key.name);
    pod.labels = pod.labels.with([name, (POD_INDEX, ordinal)]);
}

fn suffixed(pod: &Pod, suffix: &str) -> Pod {
    let key = Key::new(pod.key.namespace.clone(), format!("{}-{suffix}", pod.key.name));
    Pod { key, ..pod.clone() }
}

/// One at least, so that a workload which is scaled to zero can still be asked about.
fn numbered(
    pod: &Pod,
    numbers: Range<u32>,
    wanted: &BTreeSet<u32>,
    label: fn(&mut Pod, &str),
) -> Vec<Pod> {
    let one = |number: u32| {
        let number = number.to_string();
        let mut pod = suffixed(pod, &number);
        label(&mut pod, &number);
        pod
    };
    let first = (numbers.start..=u32::MAX).take(numbers.len().clamp(1, MOST_NUMBERED));
    let rest = numbers.clone().nth(MOST_NUMBERED).unwrap_or(numbers.end)..numbers.end;
    first.chain(wanted.range(rest).copied().take(MOST_SINGLED_OUT)).map(one).collect()
}

/// The numbers of the replicas that Services and policies name.
fn singled_out(draft: &Draft) -> BTreeSet<u32> {
    let mut policies = Vec::<&Policy>::new();
    for object in &draft.whole {
        if let Object::Policy(policy) = object {
            policies.push(policy);
        } else if let Object::WrittenPolicy(written) = object {
            policies.extend(written.parts.iter().map(|part| &*part.policy));
        }
    }
    let selectors = policies.into_iter().flat_map(|policy| {
        let peers = policy.rules.values().flatten().flat_map(|rule| rule.peers.iter().flatten());
        peers.filter_map(|peer| peer.value.as_pods()).chain([&policy.subject])
    });
    let of_policies = selectors.flat_map(|it| it.pods.requirements()).flat_map(|it| {
        let values = match &it.operator {
            Operator::In(values) | Operator::NotIn(values) => &values[..],
            Operator::Exists | Operator::DoesNotExist | Operator::Text { .. } => &[],
        };
        values.iter().map(|value| (&it.key, value))
    });
    let of_services = draft.services.values().flat_map(|it| it.selector.iter());
    (of_services.map(|(key, value)| (key, value)).chain(of_policies))
        .filter(|(key, _)| REPLICA_LABELS.contains(&key.as_str()))
        .filter_map(|(_, value)| value.rsplit('-').next()?.parse().ok())
        .collect()
}

fn insert(draft: &mut Draft, mut pod: Pod) -> Key {
    let key = free_key(&draft.pods, pod.key);
    pod.key = key.clone();
    draft.pods.insert(key.clone(), pod);
    key
}
