//! The cluster as it would be with nothing stopped.

use weir_model::{Cluster, Kind, Touched, Update};

pub(super) fn without_policies(cluster: &Cluster) -> Cluster {
    let mut open = cluster.clone();
    for &kind in Kind::ALL.iter().filter(|kind| kind.as_policy().is_some()) {
        open.apply(Update::Replace(kind, Vec::new()), &mut Touched::default());
    }
    open
}
