//! Compiles the policies of one node's pods into the tables that `tables` describes.

mod classes;
mod peer_table;
mod peers;
mod regions;
mod rules;
mod subject;
mod tables;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::rc::Rc;

use weir_model::{Cluster, Direction, Key, Name, Touched};

pub use self::peer_table::PeerTable;
use self::peers::{PeerIndex, Questions};
pub use self::regions::longest_match;
pub use self::rules::{ClassRule, Origin, PortRange, RuleView};
use self::subject::Subject;
pub use self::tables::*;
use crate::Id;
use crate::veths::{Occupant, Tenancy};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PolicyOptions {
    /// The namespaces whose pods may send from any address, as routers and VPNs do.
    pub forging_namespaces: BTreeSet<Name>,
    /// Give a [`RuleView`] in place of the rules of each subject and class.
    pub by_rule: bool,
}

#[derive(Debug)]
pub(crate) struct PolicyPlanner {
    options: PolicyOptions,
    /// Whether the cluster has every node's pods, and whether it had at the last update.
    pub all_pods: bool,
    had_all_pods: bool,
    /// Of each local pod, in the order of [`Direction::ALL`].
    compiled: BTreeMap<Key, [Option<Rc<Subject>>; 2]>,
    subjects: BTreeMap<Id, Rc<Subject>>,
    index: PeerIndex,
    /// Who has an address behind a veth, where the node knows better than the cluster.
    holders: BTreeMap<IpAddr, Option<Key>>,
    veths: Option<BTreeMap<u32, VethPolicy>>,
    view: RuleView,
}

impl PolicyPlanner {
    pub fn new(options: PolicyOptions) -> Self {
        Self {
            options,
            all_pods: false,
            had_all_pods: false,
            compiled: BTreeMap::new(),
            subjects: BTreeMap::new(),
            index: PeerIndex::new(),
            holders: BTreeMap::new(),
            veths: None,
            view: RuleView::default(),
        }
    }

    /// `moved` says whether `local` or `tenancies` may have changed.
    pub fn update(
        &mut self,
        cluster: &Cluster,
        mut touched: Touched,
        local: &BTreeSet<Key>,
        tenancies: &BTreeMap<u32, Tenancy>,
        moved: bool,
    ) -> PolicyChanges {
        let mut changes = PolicyChanges::default();
        let mut dirty = std::mem::take(&mut touched.addresses);
        let mut new_subjects = BTreeSet::new();
        let mut questions = None;

        let recompiled = self.compile(cluster, &touched, local) || moved;
        if recompiled {
            let subjects = self
                .compiled
                .values()
                .flatten()
                .flatten()
                .map(|subject| (subject.id, subject.clone()))
                .collect();
            let before = std::mem::replace(&mut self.subjects, subjects);
            changes.gone.extend(before.keys().filter(|id| !self.subjects.contains_key(*id)));
            new_subjects.extend(self.subjects.keys().filter(|id| !before.contains_key(*id)));
            if !new_subjects.is_empty() || !changes.gone.is_empty() {
                questions = Some(self.questions());
            }
            let veths = Some(
                tenancies
                    .iter()
                    .filter_map(|(&index, tenancy)| {
                        Some((index, self.police(index, &tenancy.occupant)?))
                    })
                    .collect(),
            );
            if veths != self.veths {
                self.veths.clone_from(&veths);
                changes.veths = veths;
            }
        }
        if moved {
            dirty.extend(std::mem::replace(&mut self.holders, holders(cluster, tenancies)).keys());
        }
        // Few, and not found by their addresses in the cluster.
        dirty.extend(self.holders.keys());

        let owner = |address| match self.holders.get(&address) {
            Some(holder) => cluster.pod(holder.as_ref()?),
            None => cluster.pod_at(address),
        };
        self.index.update(cluster, touched, questions, dirty, owner, &mut changes);
        if self.options.by_rule {
            changes.view = self.renew_view(tenancies, recompiled);
        } else {
            self.add_rules(&new_subjects, &mut changes);
        }
        changes
    }

    /// The view, if it has changed.
    fn renew_view(
        &mut self,
        tenancies: &BTreeMap<u32, Tenancy>,
        recompiled: bool,
    ) -> Option<RuleView> {
        let (new_classes, gone) = self.index.classes.settle();
        if !recompiled && new_classes.is_empty() && gone.is_empty() {
            return None;
        }
        let pods = tenancies.iter().filter_map(|(&veth, tenancy)| match &tenancy.occupant {
            Occupant::Pod(pod) => Some((veth, self.compiled.get(pod)?)),
            _ => None,
        });
        let subjects = pods.flat_map(|(veth, subjects)| {
            let sides = Direction::ALL.into_iter().zip(subjects);
            sides.filter_map(move |(side, subject)| Some((veth, side, subject.as_deref()?)))
        });
        let view = RuleView::of(subjects, &self.index.classes);
        (view != std::mem::replace(&mut self.view, view.clone())).then_some(view)
    }

    /// Compiles the local pods whose rules may have changed, and says whether there were any.
    fn compile(&mut self, cluster: &Cluster, touched: &Touched, local: &BTreeSet<Key>) -> bool {
        let caught_up = std::mem::replace(&mut self.had_all_pods, self.all_pods) != self.all_pods;
        let namespaces: BTreeSet<&str> =
            touched.policies.iter().map(|id| id.key.namespace.as_str()).collect();
        let everywhere = caught_up || namespaces.contains("");
        let is_stale = |key: &&Key| {
            everywhere
                || touched.pods.contains(key)
                || namespaces.contains(key.namespace.as_str())
                || touched.namespaces.contains(&key.namespace)
        };

        let before = self.compiled.len();
        self.compiled.retain(|key, _| local.contains(key));
        let mut changed = self.compiled.len() != before;
        for pod in local.iter().filter(is_stale).filter_map(|key| cluster.pod(key)) {
            let subjects = Direction::ALL
                .map(|direction| Subject::of(cluster, pod, direction, self.all_pods).map(Rc::new));
            self.compiled.insert(pod.key.clone(), subjects);
            changed = true;
        }
        changed
    }

    fn questions(&self) -> Questions {
        let subjects = || self.subjects.values();
        Questions {
            peers: subjects().flat_map(|subject| subject.peers.iter().cloned()).collect(),
            port_names: subjects().flat_map(|subject| subject.port_names()).cloned().collect(),
        }
    }

    fn sides(&self, pod: &Key) -> [Side; 2] {
        let side = |subject: &Option<Rc<Subject>>| {
            subject.as_ref().map(|subject| subject.side()).unwrap_or_default()
        };
        self.compiled.get(pod).map(|subjects| subjects.each_ref().map(side)).unwrap_or_default()
    }

    fn police(&self, veth: u32, occupant: &Occupant) -> Option<VethPolicy> {
        let closed_if = |restricts: bool| if restricts { Side::CLOSED } else { Side::default() };
        let ([egress, ingress], check_source) = match occupant {
            Occupant::Pod(pod) => {
                (self.sides(pod), !self.options.forging_namespaces.contains(&pod.namespace))
            }
            Occupant::OneOf(pods) => {
                let closed = [0, 1]
                    .map(|direction| pods.iter().any(|pod| self.sides(pod)[direction].restricts));
                (closed.map(closed_if), !pods.is_empty())
            }
            Occupant::Departed => {
                let last = self.veths.as_ref()?.get(&veth)?;
                (
                    [last.egress, last.ingress].map(|side| closed_if(side.restricts)),
                    last.check_source,
                )
            }
            Occupant::Unheard => ([Side::CLOSED; 2], true),
            Occupant::NoPod => return None,
        };
        Some(VethPolicy { egress, ingress, check_source })
    }

    /// For each pair of a subject and a class of which either is new.
    fn add_rules(&mut self, new_subjects: &BTreeSet<Id>, changes: &mut PolicyChanges) {
        let (new_classes, gone) = self.index.classes.settle();
        changes.gone.extend(gone);
        let classes = &self.index.classes;
        for (&subject_id, subject) in &self.subjects {
            let wanted: Vec<&Id> = match new_subjects.contains(&subject_id) {
                true => classes.ids().collect(),
                false => new_classes.iter().collect(),
            };
            for (&class_id, (class, parent)) in
                wanted.into_iter().filter_map(|id| Some((id, classes.with_parent(id)?)))
            {
                let rules = verdicts::rules(subject, class, parent);
                changes
                    .new_rules
                    .extend((!rules.is_empty()).then_some(((subject_id, class_id), rules)));
            }
        }
    }
}

fn holders(cluster: &Cluster, tenancies: &BTreeMap<u32, Tenancy>) -> BTreeMap<IpAddr, Option<Key>> {
    let mut holders = BTreeMap::new();
    // Of two veths with one address the newer counts, and it comes later.
    for tenancy in tenancies.values() {
        let holder = match &tenancy.occupant {
            Occupant::Pod(pod) => Some(pod.clone()),
            _ => None,
        };
        holders.extend(tenancy.addresses.iter().map(|&address| (address, holder.clone())));
    }
    holders
        .retain(|&address, holder| cluster.pod_at(address).map(|pod| &pod.key) != holder.as_ref());
    holders
}
