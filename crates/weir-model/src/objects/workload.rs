//! The controllers that own pods.

use std::ops::Range;

use crate::{Name, Pod};

/// An owner reference. Manifests that people write may leave out the kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnerRef {
    pub kind: Option<WorkloadKind>,
    pub name: Name,
}

/// The kind of a controller that owns pods.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WorkloadKind {
    Deployment,
    StatefulSet,
    DaemonSet,
    ReplicaSet,
    ReplicationController,
    Job,
    CronJob,
    /// A custom resource's. Behind a pointer, since every pod has room for a kind.
    Custom(Box<Name>),
}

impl WorkloadKind {
    pub fn named(name: &str) -> Self {
        use WorkloadKind::*;
        let own =
            [Deployment, StatefulSet, DaemonSet, ReplicaSet, ReplicationController, Job, CronJob];
        own.into_iter().find(|kind| kind.name() == name).unwrap_or_else(|| Self::custom(name))
    }

    pub fn custom(name: &str) -> Self {
        Self::Custom(Box::new(name.into()))
    }

    /// As the API spells it.
    pub fn name(&self) -> &str {
        match self {
            Self::Deployment => "Deployment",
            Self::StatefulSet => "StatefulSet",
            Self::DaemonSet => "DaemonSet",
            Self::ReplicaSet => "ReplicaSet",
            Self::ReplicationController => "ReplicationController",
            Self::Job => "Job",
            Self::CronJob => "CronJob",
            Self::Custom(name) => name,
        }
    }

    pub fn is_custom(&self) -> bool {
        matches!(self, Self::Custom(_))
    }
}

/// How many pods a workload runs at once, and what tells them apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Replicas {
    Alike(u32),
    /// A StatefulSet's, each with its ordinal in its name and labels.
    Ordinals(Range<u32>),
    /// An indexed Job's, each with its index in a label.
    Indexes(u32),
    OnEachNode,
}

/// A controller, which in manifests stands for its pods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workload {
    pub kind: WorkloadKind,
    /// The pod template, with the workload's own key, location and owner reference. It is not ready
    /// where the workload asks for no replicas.
    pub template: Pod,
    pub replicas: Replicas,
    /// Further templates, as of a custom resource with a leader and workers. Each makes one pod.
    pub other_templates: Vec<Pod>,
    /// The workload whose template it uses in the place of its own: a Rollout's `workloadRef`.
    pub template_of: Option<OwnerRef>,
}

impl Workload {
    /// With as many replicas as its kind has by default.
    pub fn new(kind: WorkloadKind, template: Pod) -> Self {
        let replicas = match kind {
            WorkloadKind::StatefulSet => Replicas::Ordinals(0..1),
            WorkloadKind::DaemonSet => Replicas::OnEachNode,
            WorkloadKind::Deployment
            | WorkloadKind::ReplicaSet
            | WorkloadKind::ReplicationController
            | WorkloadKind::Job
            | WorkloadKind::CronJob
            | WorkloadKind::Custom(_) => Replicas::Alike(1),
        };
        Self { kind, template, replicas, other_templates: Vec::new(), template_of: None }
    }
}
