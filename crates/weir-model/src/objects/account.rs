use crate::{Key, Labels, Location};

/// A Kubernetes ServiceAccount. One that a pod names and the cluster lacks has no labels.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServiceAccount {
    pub key: Key,
    pub location: Location,
    pub labels: Labels,
}
