//! The controllers that stand for their pods.

use weir_model::{Labels, Pod, Replicas, Workload, WorkloadKind};

use super::pod;
use crate::decode::context::{Decoded, Result};
use crate::decode::field::{Field, Known, known};
use crate::decode::meta::{METADATA, Meta, OBJECT};

const DEPLOYMENT: Known = known![
    replicas selector template minReadySeconds paused progressDeadlineSeconds revisionHistoryLimit
    strategy
];
const STATEFUL_SET: Known = known![
    replicas selector template minReadySeconds ordinals persistentVolumeClaimRetentionPolicy
    podManagementPolicy revisionHistoryLimit serviceName updateStrategy volumeClaimTemplates
];
const DAEMON_SET: Known =
    known![selector template minReadySeconds revisionHistoryLimit updateStrategy];
const REPLICA_SET: Known = known![replicas selector template minReadySeconds];
const JOB: Known = known![
    selector template activeDeadlineSeconds backoffLimit backoffLimitPerIndex completionMode
    completions managedBy manualSelector maxFailedIndexes parallelism podFailurePolicy
    podReplacementPolicy scheduling successPolicy suspend ttlSecondsAfterFinished
];
const CRON_JOB: Known = known![
    jobTemplate schedule concurrencyPolicy failedJobsHistoryLimit startingDeadlineSeconds
    successfulJobsHistoryLimit suspend timeZone
];
const TEMPLATE: Known = known![metadata spec];

pub fn workload(kind: WorkloadKind, object: Field<'_>) -> Result<Decoded> {
    let spec = object.get("spec");
    // The one that holds the pod template.
    let spec = match kind {
        WorkloadKind::Deployment => spec.object(DEPLOYMENT)?,
        WorkloadKind::StatefulSet => spec.object(STATEFUL_SET)?,
        WorkloadKind::DaemonSet => spec.object(DAEMON_SET)?,
        WorkloadKind::ReplicaSet | WorkloadKind::ReplicationController => {
            spec.object(REPLICA_SET)?
        }
        WorkloadKind::Custom(_) => spec.map()?,
        WorkloadKind::Job => spec.object(JOB)?,
        WorkloadKind::CronJob => {
            spec.object(CRON_JOB)?.get("jobTemplate").object(TEMPLATE)?.get("spec").object(JOB)?
        }
    };
    let meta = Meta::of(object.object(OBJECT)?)?;
    let template = spec.get("template");
    if !template.is_present() {
        template.warn(
            "this workload has no pod template, so it is passed over",
            "if it is a patch, give weir the output of `kubectl kustomize`",
        );
        return Ok(Decoded::Nothing);
    }
    Ok(Decoded::Workload(Box::new(controller(kind, object, &meta, spec, template)?)))
}

/// The workload that `object` is. `spec` is the map that holds `template` and counts its pods.
pub(super) fn controller(
    kind: WorkloadKind,
    object: Field<'_>,
    meta: &Meta<'_>,
    spec: Field<'_>,
    template: Field<'_>,
) -> Result<Workload> {
    let metadata = template.object(TEMPLATE)?.get("metadata").object(METADATA)?;
    let count = |field: Field<'_>| field.number(0..=i32::MAX as u32);
    let replicas = count(spec.get("replicas"))?.unwrap_or(1);
    let mut pod = Pod {
        ready: replicas != 0,
        ..pod::template(object, meta, metadata, template.get("spec"))?
    };
    // Where a controller picks a label's value, this one lets `Exists` match and no other value.
    let picked = format!("{}-made-up", meta.name);
    let replicas = match kind {
        WorkloadKind::StatefulSet => {
            pod.labels = pod.labels.with([("controller-revision-hash", &*picked)]);
            let start = count(spec.get("ordinals").get("start"))?.unwrap_or(0);
            Replicas::Ordinals(start..start + replicas)
        }
        WorkloadKind::DaemonSet => Replicas::OnEachNode,
        WorkloadKind::Job | WorkloadKind::CronJob => {
            if spec.get("manualSelector").flag()? != Some(true) {
                let name = if kind == WorkloadKind::Job { &*meta.name } else { &*picked };
                pod.labels = with_job_labels(&pod.labels, name, &picked);
            }
            let at_once = count(spec.get("parallelism"))?.unwrap_or(1);
            match (spec.get("completionMode").text()?, count(spec.get("completions"))?) {
                (Some("Indexed"), Some(completions)) => Replicas::Indexes(completions),
                (_, completions) => Replicas::Alike(at_once.min(completions.unwrap_or(at_once))),
            }
        }
        _ => Replicas::Alike(replicas),
    };
    Ok(Workload { replicas, ..Workload::new(kind, pod) })
}

/// The API server adds these to a Job's template, where the template lacks them.
pub(super) fn with_job_labels(labels: &Labels, name: &str, uid: &str) -> Labels {
    let added = [
        ("job-name", name),
        ("batch.kubernetes.io/job-name", name),
        ("controller-uid", uid),
        ("batch.kubernetes.io/controller-uid", uid),
    ];
    labels.with(added.into_iter().filter(|(key, _)| labels.get(key).is_none()))
}
