//! What several checks need to know of the cluster, worked out once.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use weir_model::{
    Cluster, Direction, Key, Located, Namespace, Namespaces, Peer, Pod, PodSelector, Policy, Rule,
    Service, ServicePort, Settings,
};

use crate::backends::{self, Backend};
use crate::dns::Dns;
use crate::matrix::Matrix;
use crate::redirects::{Resolutions, resolutions};
use crate::{Ports, some_of, words, workload_of};

pub(super) struct Served<'a> {
    pub service: &'a Service,
    pub port: &'a ServicePort,
    pub backends: Vec<Backend<'a>>,
}

pub(super) struct Scene<'a> {
    pub cluster: &'a Cluster,
    pub settings: &'a Settings,
    pub resolutions: Resolutions,
    pub matrix: Matrix<'a>,
    pub dns: Option<Dns<'a>>,
    pub served: Vec<Served<'a>>,
    /// The namespaces that have pods.
    inhabited: Vec<Namespace>,
    targeted: HashMap<&'a Key, Ports>,
    matched: RefCell<HashMap<PodSelector, Rc<[&'a Pod]>>>,
}

impl<'a> Scene<'a> {
    pub fn of(cluster: &'a Cluster, settings: &'a Settings) -> Self {
        let (mut served, mut targeted) = (Vec::new(), HashMap::<_, Ports>::new());
        for service in cluster.services() {
            for port in &service.ports {
                let backends = backends::behind(cluster, service, port);
                for (pod, number) in
                    backends.iter().filter_map(|it| Some((it.pod?, it.address.port())))
                {
                    let ports = targeted.entry(&pod.key).or_default();
                    *ports = ports.or(&Ports::one(port.protocol, number));
                }
                served.push(Served { service, port, backends });
            }
        }
        let names = BTreeSet::from_iter(cluster.pods().map(|pod| &pod.key.namespace));
        Self {
            cluster,
            settings,
            resolutions: resolutions(cluster, settings),
            matrix: Matrix::of(cluster, |_| false),
            dns: Dns::find(cluster),
            served,
            inhabited: names.into_iter().map(|name| cluster.namespace(name).into_owned()).collect(),
            targeted,
            matched: RefCell::default(),
        }
    }

    /// Those of `namespaces` that have pods in the input.
    pub fn homes(&self, namespaces: &Namespaces) -> impl Iterator<Item = &Namespace> {
        let near = match words::named_namespace(namespaces) {
            Some(name) => {
                let at = self.inhabited.binary_search_by(|it| it.name.as_str().cmp(name));
                at.map_or(&[][..], |at| &self.inhabited[at..=at])
            }
            None => &self.inhabited,
        };
        near.iter().filter(|namespace| namespaces.matches(namespace))
    }

    /// The pods whose labels match, hostNetwork ones too.
    pub fn labelled(&self, selector: &PodSelector) -> Rc<[&'a Pod]> {
        let find = || {
            let pods =
                self.homes(&selector.namespaces).flat_map(|it| self.cluster.pods_in(&it.name));
            pods.filter(|pod| !pod.finished && self.cluster.selects(selector, pod)).collect()
        };
        self.matched.borrow_mut().entry(selector.clone()).or_insert_with(find).clone()
    }

    pub fn selected(&self, selector: &PodSelector) -> Vec<&'a Pod> {
        self.labelled(selector).iter().copied().filter(|pod| pod.is_selectable()).collect()
    }

    /// The pods whose ports a rule is about. `None` if it may be about addresses, or anyone.
    pub fn targets(
        &self,
        policy: &Policy,
        direction: Direction,
        rule: &Rule,
    ) -> Option<Vec<&'a Pod>> {
        if direction == Direction::Ingress {
            return Some(self.selected(&policy.subject));
        }
        let each = rule.peers.as_ref()?.iter().map(|peer| Some(self.selected(pods_of(peer)?)));
        Some(each.collect::<Option<Vec<_>>>()?.concat())
    }

    /// The ports that some of `pods` declare, or that a Service sends to.
    pub fn serves(&self, pods: &[&Pod]) -> Ports {
        let declared = pods
            .iter()
            .flat_map(|pod| pod.ports.iter())
            .map(|it| Ports::one(it.protocol, it.number));
        declared.chain(pods.iter().filter_map(|pod| self.targeted.get(&pod.key).cloned())).collect()
    }
}

pub(super) fn pods_of(peer: &Located<Peer>) -> Option<&PodSelector> {
    peer.value.as_pods()
}

/// The rules as they are written, with their directions.
pub(super) fn rules_of(policy: &Policy) -> impl Iterator<Item = (Direction, &Rule)> {
    let all = Direction::ALL
        .into_iter()
        .flat_map(|way| policy.rules[way].iter().map(move |it| (way, it)));
    all.filter(|(_, rule)| !rule.failed_closed)
}

/// The workloads of some pods, for a message.
pub(super) fn names<'p>(pods: impl IntoIterator<Item = &'p Pod>) -> String {
    some_of(BTreeSet::from_iter(pods.into_iter().map(workload_of)), 4)
}
