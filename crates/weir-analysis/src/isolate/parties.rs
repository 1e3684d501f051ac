//! Selectors that name one workload, or one group, and no other.

use std::collections::HashMap;

use weir_model::{
    Cluster, Key, Labels, Name, Namespaces, Operator, Pod, PodSelector, Requirement, Selector,
};

use crate::workload_of;

/// Labels that change with a pod, a run or a release. A selector on one would soon match nothing.
const FLEETING: [&str; 22] = [
    "app.kubernetes.io/version",
    "apps.kruise.io/cloneset-instance-id",
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-completion-index",
    "batch.kubernetes.io/job-name",
    "chart",
    "controller-revision-hash",
    "controller-uid",
    "helm.sh/chart",
    "job-name",
    "lifecycle.apps.kruise.io/state",
    "pod-template-generation",
    "pod-template-hash",
    "rollouts-pod-template-hash",
    "service.istio.io/canonical-revision",
    "serving.knative.dev/configurationGeneration",
    "serving.knative.dev/configurationUID",
    "serving.knative.dev/revisionUID",
    "serving.knative.dev/serviceUID",
    "statefulset.kubernetes.io/pod-name",
    "tags.datadoghq.com/version",
];
/// Labels that often change with a release, but may be all that tells two workloads apart.
const DOUBTFUL: [&str; 2] = ["deployment", "version"];

fn lasts(pod: &Pod, (key, value): &(Name, Name)) -> bool {
    // Knative puts the revision's name in `app` too.
    !FLEETING.contains(&key.as_str())
        && pod.labels.get("serving.knative.dev/revision") != Some(value)
}

pub(super) struct Parties<'a> {
    cluster: &'a Cluster,
    group_by: &'a [Name],
    known: HashMap<Key, Selector>,
}

impl<'a> Parties<'a> {
    pub fn new(cluster: &'a Cluster, group_by: &'a [Name]) -> Self {
        Self { cluster, group_by, known: HashMap::new() }
    }

    /// A name for the pod's party, fit for an object's, and its selector.
    pub fn of(&mut self, pod: &Pod) -> Result<(Key, PodSelector), String> {
        let namespaces = Namespaces::Named(pod.key.namespace.clone());
        if let Some((key, value)) =
            self.group_by.iter().find_map(|key| Some((key, pod.labels.get(key)?)))
        {
            let name = format!("{}-{value}", key.rsplit('/').next().unwrap_or(key)).to_lowercase();
            let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
            let pods = [Requirement::equals(key.clone(), value.clone())].into_iter().collect();
            return Ok((
                Key::new(pod.key.namespace.clone(), name.trim_end_matches('-')),
                PodSelector { namespaces, pods },
            ));
        }
        let workload = workload_of(pod);
        let pods = match self.known.get(&workload) {
            Some(known) => known.clone(),
            None => self.select(&workload, pod)?,
        };
        self.known.insert(workload.clone(), pods.clone());
        Ok((workload, PodSelector { namespaces, pods }))
    }

    fn select(&self, workload: &Key, pod: &Pod) -> Result<Selector, String> {
        let near = self.cluster.pods_in(&workload.namespace).filter(|pod| pod.is_selectable());
        let (ours, others): (Vec<_>, Vec<_>) = near.partition(|pod| workload_of(pod) == *workload);
        let is_common = |label: &&(Name, Name)| {
            lasts(pod, label) && ours.iter().all(|it| it.labels.get(&label.0) == Some(&label.1))
        };
        let common = Labels::from_iter(pod.labels.iter().filter(is_common).cloned());
        let sure = common.iter().filter(|label| !DOUBTFUL.contains(&label.0.as_str()));
        let sure = Labels::from_iter(sure.cloned());
        if !sure.is_empty() && !others.iter().any(|other| other.labels.include(&sure)) {
            return Ok(Selector::from(&sure));
        }
        if common.is_empty() {
            return Err(format!(
                "the pods of {workload} share no lasting label by which to select them; give them one"
            ));
        }
        let mut selector = Selector::from(&common);
        for other in others {
            if selector.matches(&other.labels) {
                let mut keys = other.labels.iter().filter(|it| lasts(other, it)).map(|it| &it.0);
                let Some(key) = keys.find(|key| ours.iter().all(|it| it.labels.get(key).is_none()))
                else {
                    return Err(format!(
                        "no label tells {workload} from {}; give it one, or treat them as one with --group-by",
                        workload_of(other)
                    ));
                };
                let absent = Requirement { key: key.clone(), operator: Operator::DoesNotExist };
                selector = selector.requirements().iter().cloned().chain([absent]).collect();
            }
        }
        Ok(selector)
    }
}
