//! The namespaces, service accounts and addresses that a new pod could have.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use weir_model::{
    Cluster, Family, Key, Labelled, Name, Namespace, Namespaces, Operator, Peer, Pod, Settings,
};

use super::TooIntricate;
use super::accounts::Accounts;
use super::end::{End, Kind, Who};
use super::labels::{ACCOUNT, LabelSet, account_key};
use super::pods::{Homes, Member, Pods, Role};
use super::pool::Pool;
use super::values::Values;
use crate::peers::{self, Blocks};
use crate::{Addresses, workload_of};

/// The label that tells which Service a [`Role::Endpoint`] is of.
pub(super) const SERVICE: Name = Name::new_static("Service");

/// Many rules share a selector of namespaces, and there may be many namespaces to try it on.
type Matched = HashMap<(*const Cluster, Namespaces), Result<Vec<Homes>, TooIntricate>>;

/// The namespaces, service accounts and addresses that a new pod could have.
pub struct Universe {
    /// By name. One that is on both sides of a diff has its labels of the first.
    pub(super) namespaces: Vec<Namespace>,
    pub(super) accounts: Accounts,
    pub(super) pool: Pool,
    /// All pods, and then all hosts of each role that the policies can tell from mere addresses.
    pub(super) everyone: Vec<Pods>,
    anyone: Vec<Rc<Who>>,
    pub(super) blocks: Blocks,
    pub(super) matched: RefCell<Matched>,
    pub(super) is_rough: Cell<bool>,
}

/// The roles of hosts that the policies of `clusters` name, each with all labels that they may have.
fn hosts(clusters: &[&Cluster]) -> Vec<(Role, LabelSet)> {
    let (mut names_nodes, mut services) = (false, BTreeSet::new());
    for cluster in clusters {
        for rule in cluster.policies().flat_map(|it| it.rules.values().flatten()) {
            let is_nodes = |it: &Peer| matches!(it, Peer::Nodes(_) | Peer::OwnNode | Peer::Outside);
            names_nodes |=
                rule.binds_own_node || peers::written(rule).flat_map(Peer::leaves).any(is_nodes);
            services.extend(
                rule.references.iter().filter_map(|it| super::services::unknown(cluster, it)),
            );
        }
    }
    let nodes = [Role::OwnNode, Role::NewNode].into_iter().filter(|_| names_nodes);
    let endpoints = LabelSet::default()
        .with(&SERVICE, &Values::of(&Operator::In(services.into_iter().collect())));
    nodes
        .map(|role| (role, LabelSet::default()))
        .chain(endpoints.map(|it| (Role::Endpoint, it)))
        .collect()
}

impl Universe {
    pub(crate) fn of(clusters: &[&Cluster], settings: &Settings) -> Self {
        let mut namespaces = BTreeMap::new();
        for cluster in clusters.iter().rev() {
            let keys = cluster.policies().map(|it| &it.key).chain(cluster.pods().map(|it| &it.key));
            let keys = keys.chain(cluster.accounts().map(|it| &it.key));
            let named =
                keys.map(|key| &key.namespace).chain(cluster.namespaces().map(|it| &it.name));
            let named = BTreeSet::from_iter(named.filter(|it| !it.is_empty()));
            namespaces.extend(named.into_iter().map(|it| (it, cluster.namespace(it).into_owned())));
        }
        let (namespaces, pool) =
            (Vec::from_iter(namespaces.into_values()), Pool::of(clusters, settings));

        let mut known = FixedBitSet::with_capacity(namespaces.len());
        known.insert_range(..);
        let homes = Homes { role: Role::Pod, known, unknown: Some(Homes::named()) };
        let pods =
            Pods { homes, labels: LabelSet::default(), addresses: pool.spread(&Addresses::all()) };
        let families = Family::ALL.map(Addresses::family);
        let addresses = Addresses::union(families.iter().filter(|it| it.meets(&pods.addresses)));
        let hosts = hosts(clusters).into_iter().map(|(role, labels)| {
            let homes =
                Homes { role, known: FixedBitSet::new(), unknown: Some(LabelSet::default()) };
            Pods { homes, labels, addresses: addresses.clone() }
        });
        let everyone = Vec::from_iter([pods].into_iter().chain(hosts));
        let whole = |pods: &Pods| {
            let addresses =
                if pods.homes.role == Role::Pod { Addresses::all() } else { Addresses::default() };
            Rc::new(Who { pods: Some(pods.clone()), addresses })
        };
        Self {
            accounts: Accounts::of(clusters),
            anyone: everyone.iter().map(whole).collect(),
            namespaces,
            pool,
            everyone,
            blocks: Blocks::default(),
            matched: RefCell::default(),
            is_rough: Cell::new(false),
        }
    }

    /// Whether a new pod could get `address`.
    pub fn is_pod_address(&self, address: IpAddr) -> bool {
        self.pool.contains(address)
    }

    /// Whether a selector or peer that was read had too many alternatives. It then stands as one
    /// label, which is the same wherever its text is.
    pub(crate) fn is_rough(&self) -> bool {
        self.is_rough.get()
    }

    pub(super) fn index_of(&self, name: &Name) -> Option<usize> {
        self.namespaces.binary_search_by(|namespace| namespace.name.cmp(name)).ok()
    }

    pub(super) fn all(&self, role: Role) -> &Pods {
        self.everyone.iter().find(|it| it.homes.role == role).unwrap_or(&self.everyone[0])
    }

    /// Whether `who` asks nothing but an address.
    pub(super) fn is_block(&self, who: &Who) -> bool {
        let all = self.all(who.role());
        who.pods.as_ref().is_none_or(|it| (&it.labels, &it.homes) == (&all.labels, &all.homes))
    }

    /// One for each role.
    pub(super) fn anyone(&self) -> &[Rc<Who>] {
        &self.anyone
    }

    /// All pods, all hosts of each role, and all addresses.
    pub(crate) fn ends(&self) -> impl Iterator<Item = End> {
        self.anyone.iter().flat_map(|who| who.ends())
    }

    /// Whether `end` holds such a pod. `None` for its address means any that a pod could get.
    pub fn holds(&self, end: &End, pod: &Labelled, address: Option<IpAddr>) -> bool {
        let Kind::Pods { all, except } = &end.0 else { return false };
        let member = self.member(pod, address);
        all.contains(&member)
            && (address.is_some() || all.addresses == self.all(Role::Pod).addresses)
            && !except.iter().any(|hole| hole.contains(&member))
    }

    fn member(&self, pod: &Labelled, address: Option<IpAddr>) -> Member {
        let known = pod.namespace.and_then(|it| self.index_of(&it.name));
        let home =
            known.ok_or_else(|| pod.namespace.map(|it| it.labels.clone()).unwrap_or_default());
        let own = pod.own.iter().filter(|label| !label.0.starts_with(ACCOUNT));
        let mut labels = Vec::from_iter(own.map(|(key, value)| (key.clone(), value.clone())));
        if let Some((name, of_account)) = pod.account {
            let others = of_account
                .iter()
                .flat_map(|it| it.iter())
                .filter(|it| it.0 != Namespace::NAME_LABEL);
            labels.extend(others.map(|(key, value)| (account_key(key), value.clone())));
            labels.push((Name::new_static(ACCOUNT), name.clone()));
        }
        Member { home, labels: labels.into_iter().collect(), address }
    }

    /// The end that is this pod alone, at one of its addresses.
    pub(crate) fn only(&self, cluster: &Cluster, pod: &Pod, address: IpAddr) -> End {
        let namespace = cluster.namespace(&pod.key.namespace);
        End(Kind::One(self.member(&cluster.labelled(pod, &namespace), Some(address)).into()))
    }

    /// The workloads of `cluster` that have a pod in `end`.
    pub(crate) fn workloads_in(&self, cluster: &Cluster, end: &End) -> BTreeSet<Key> {
        let Kind::Pods { all, .. } = &end.0 else { return BTreeSet::new() };
        let mut keys = BTreeSet::new();
        for namespace in all.homes.known.ones().map(|at| &self.namespaces[at]) {
            let held = cluster.pods_in(&namespace.name).filter(|pod| {
                let given = |ip| Some(ip).filter(|&ip| !cluster.is_made_up(ip));
                let holds = |&ip| self.holds(end, &cluster.labelled(pod, namespace), given(ip));
                let mut demands = all.labels.demands().filter(|it| !it.0.starts_with(ACCOUNT));
                demands.all(|(key, value)| pod.labels.get(key) == Some(value))
                    && pod.is_selectable()
                    && pod.ips.iter().any(holds)
            });
            keys.extend(held.map(workload_of));
        }
        keys
    }
}
