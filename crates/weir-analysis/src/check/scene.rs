//! What several checks need to know of the cluster, worked out once.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use indexmap::IndexMap;
use weir_model::{
    Cluster, Declaration, Declared, Direction, Key, Located, Name, Peer, Pod, PodSelector, Policy,
    Rule, Service, ServicePort, Settings,
};

use super::census::Census;
use super::index::SubjectIndex;
use super::matched::{Front, Matched};
use super::report::Culprit;
use super::stand_ins::StandIns;
use crate::backends::{self, Backend};
use crate::matrix::Matrix;
use crate::redirects::{Resolutions, resolutions};
use crate::workload_of;

/// How many objects a check looks through for evidence about one finding. The bound keeps its cost
/// in line with the input.
pub(super) const MANY: usize = 100;

pub(super) struct Served<'a> {
    pub service: &'a Service,
    pub port: &'a ServicePort,
    pub backends: Vec<Backend<'a>>,
}

pub(super) struct Scene<'a> {
    pub cluster: &'a Cluster,
    pub settings: &'a Settings,
    pub census: &'a Census<'a>,
    pub stand_ins: &'a StandIns<'a>,
    pub resolutions: Resolutions,
    /// It knows the stand-ins too.
    pub matrix: Matrix<'a>,
    /// The identities of an address outside the cluster.
    pub outsider: Vec<usize>,
    /// By Service.
    pub served: Vec<Served<'a>>,
    /// Of namesakes, the last.
    pub declarations: Vec<&'a Declaration>,
    /// The pods of each workload that still run, by namespace and name.
    pub workloads: BTreeMap<Name, BTreeMap<Name, Vec<&'a Pod>>>,
    pub subjects: SubjectIndex<'a>,
    fronts: HashMap<&'a Key, Vec<Front>>,
    /// The declarations of pods and workloads.
    habits: HashMap<&'a Key, &'a Declaration>,
    matched: RefCell<HashMap<PodSelector, Rc<Matched<'a>>>>,
}

impl<'a> Scene<'a> {
    pub fn of(
        census: &'a Census<'a>,
        stand_ins: &'a StandIns<'a>,
        declarations: &'a [Declaration],
        settings: &'a Settings,
    ) -> Self {
        let cluster = census.cluster;
        let (mut served, mut fronts) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        for service in cluster.services() {
            for port in &service.ports {
                let backends = backends::behind(cluster, service, port);
                for (at, backend) in backends.iter().enumerate() {
                    let Some(pod) = backend.pod else { continue };
                    fronts.entry(&pod.key).or_default().push(Front {
                        served: served.len(),
                        backend: at,
                        protocol: port.protocol,
                        port: port.port,
                        target: backend.address.port(),
                    });
                }
                served.push(Served { service, port, backends });
            }
        }
        let mut workloads = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for pod in cluster.pods().filter(|pod| !pod.finished) {
            let Key { namespace, name } = workload_of(pod);
            workloads.entry(namespace).or_default().entry(name).or_default().push(pod);
        }
        let declarations = declarations.iter().map(|it| ((&it.kind, &it.key), it));
        let declarations = Vec::from_iter(IndexMap::<_, _>::from_iter(declarations).into_values());
        let habits = declarations.iter().filter(|it| matches!(it.declared, Declared::Pods(_)));
        let matrix = Matrix::of(&stand_ins.cluster, |_| false);
        Self {
            cluster,
            settings,
            census,
            stand_ins,
            resolutions: resolutions(cluster, settings),
            outsider: StandIns::OUTSIDE
                .iter()
                .filter_map(|&it| matrix.identity_at(it, None))
                .collect(),
            matrix,
            served,
            habits: habits.map(|&it| (&it.key, it)).collect(),
            declarations,
            workloads,
            subjects: SubjectIndex::of(cluster.policies()),
            fronts,
            matched: RefCell::default(),
        }
    }

    pub fn matched(&self, selector: &PodSelector) -> Rc<Matched<'a>> {
        let find = || {
            Rc::new(Matched::of(
                self.census.labelled(selector).collect(),
                &self.matrix,
                &self.fronts,
            ))
        };
        self.matched.borrow_mut().entry(selector.clone()).or_insert_with(find).clone()
    }

    /// The pods whose ports a rule is about. `None` if it may be about addresses, or anyone.
    pub fn targets(
        &self,
        policy: &Policy,
        direction: Direction,
        rule: &Rule,
    ) -> Option<Vec<Rc<Matched<'a>>>> {
        if direction == Direction::Ingress {
            return Some(vec![self.matched(&policy.subject)]);
        }
        rule.peers.as_ref()?.iter().map(|peer| Some(self.matched(pods_of(peer)?))).collect()
    }

    /// The policies that select `pod`, audited ones too, in the order of evaluation.
    pub fn policies_of(&self, pod: &Pod) -> Vec<&'a Policy> {
        let labels = pod.labels.iter().map(|(key, value)| (&**key, &**value));
        let near = self.subjects.near(&pod.key.namespace, labels);
        let mut policies = Vec::from_iter(near.filter(|it| self.cluster.selects(&it.subject, pod)));
        policies.sort_by_key(|policy| (self.cluster.tier_of(policy), policy.rank()));
        policies
    }

    pub fn ports_of(&self, service: &Key) -> &[Served<'a>] {
        let from_there =
            &self.served[self.served.partition_point(|it| it.service.key < *service)..];
        &from_there[..from_there.partition_point(|it| it.service.key == *service)]
    }

    /// The Service ports that lead to `pod`.
    pub fn fronts_of(&self, pod: &Pod) -> &[Front] {
        self.fronts.get(&pod.key).map_or(&[], Vec::as_slice)
    }

    /// The pods of one workload.
    pub fn replicas(&self, workload: &Key) -> &[&'a Pod] {
        let pods = self.workloads.get(&workload.namespace).and_then(|it| it.get(&workload.name));
        pods.map_or(&[], Vec::as_slice)
    }

    /// That of `pod`'s workload, else its own.
    pub fn declaration_of(&self, pod: &Pod) -> Option<&'a Declaration> {
        self.habits.get(&workload_of(pod)).or_else(|| self.habits.get(&pod.key)).copied()
    }

    pub fn culprit(&self, pod: &'a Pod) -> Culprit<'a> {
        self.declaration_of(pod).map_or(Culprit::Pod(pod), Culprit::Declared)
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
