//! The pods that one selector matches, summed up once for all the rules that have it.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use weir_model::{ContainerPort, Key, Pod, Protocol};

use crate::matrix::Matrix;
use crate::{Ports, some_of, workload_of};

/// A Service port that leads to a pod.
#[derive(Clone, Copy)]
pub(super) struct Front {
    /// Its position in [`Scene::served`](super::scene::Scene::served).
    pub served: usize,
    /// The pod's position among its backends.
    pub backend: usize,
    pub protocol: Protocol,
    pub port: u16,
    pub target: u16,
}

/// The pods of the input that a selector matches.
pub(super) struct Matched<'a> {
    /// Those that policy can select. Replicas that it cannot tell apart count once.
    pub pods: Vec<&'a Pod>,
    /// One pod of each hostNetwork workload.
    pub on_host: Vec<&'a Pod>,
    /// The workloads of `pods`, for a message.
    pub names: String,
    pub identities: Vec<usize>,
    pub declared: Vec<ContainerPort>,
    /// The ports that some of `pods` declare, or that a Service sends to.
    pub serves: Ports,
    /// The Service ports that lead to `pods`, by their own protocol and number.
    pub fronts: HashMap<(Protocol, u16), Vec<Front>>,
}

impl<'a> Matched<'a> {
    pub fn of(all: Vec<&'a Pod>, matrix: &Matrix, fronts: &HashMap<&Key, Vec<Front>>) -> Self {
        let (on_host, all): (Vec<_>, Vec<_>) = all.into_iter().partition(|pod| pod.host_network);
        let fronts = all.iter().filter_map(|pod| fronts.get(&pod.key)).flatten().copied();
        let fronts = Vec::from_iter(fronts.unique_by(|it| (it.served, it.target)));
        let declared = BTreeSet::from_iter(all.iter().flat_map(|pod| pod.ports.iter()));
        let served = declared.iter().map(|it| (it.protocol, it.number));
        let served = served.chain(fronts.iter().map(|it| (it.protocol, it.target)));
        let alike = |pod: &&Pod| (workload_of(pod), matrix.identities_of(pod));
        let pods = Vec::from_iter(all.into_iter().unique_by(alike));
        let identities = pods.iter().flat_map(|pod| matrix.identities_of(pod)).copied();
        Self {
            on_host: on_host.into_iter().unique_by(|pod| workload_of(pod)).collect(),
            names: names(pods.iter().copied()),
            identities: identities.unique().collect(),
            serves: served.map(|(protocol, port)| Ports::one(protocol, port)).collect(),
            declared: declared.into_iter().cloned().collect(),
            fronts: fronts.into_iter().into_group_map_by(|it| (it.protocol, it.port)),
            pods,
        }
    }

    /// Whether no pod has the labels, with or without hostNetwork.
    pub fn is_empty(&self) -> bool {
        self.pods.is_empty() && self.on_host.is_empty()
    }

    pub fn with_hosts(&self) -> impl Iterator<Item = &'a Pod> + Clone {
        self.pods.iter().chain(&self.on_host).copied()
    }
}

/// The workloads of some pods, for a message.
pub(super) fn names<'p>(pods: impl IntoIterator<Item = &'p Pod>) -> String {
    some_of(BTreeSet::from_iter(pods.into_iter().map(workload_of)), 4)
}
