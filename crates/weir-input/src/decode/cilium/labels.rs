//! Cilium's selectors, whose keys may name a source, a pod's namespace or its service account.

use weir_model::{Concern, Name, Namespace, Operator, Requirement, Selector, Term};

use crate::decode::caveats::Caveats;
use crate::decode::field::Field;
use crate::problem::quoted;

pub const NAMESPACE: &str = "io.kubernetes.pod.namespace";
const NAMESPACE_LABEL: &str = "io.cilium.k8s.namespace.labels.";
const ACCOUNT: &str = "io.cilium.k8s.policy.serviceaccount";
const CLUSTER: &str = "io.cilium.k8s.policy.cluster";

/// Cilium leaves a pod's label out of its identity if the key starts with one of these.
const IGNORED: [&str; 15] = [
    "annotation",
    "apps.kubernetes.io/pod-index",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-completion-index",
    "controller-revision-hash",
    "controller-uid",
    "etcd_node",
    "io.cilium.k8s",
    "io.kubernetes",
    "k8s.io",
    "kubernetes.io",
    "pod-template-generation",
    "pod-template-hash",
    "statefulset.kubernetes.io/pod-name",
    "topology.kubernetes.io",
];

/// A selector of endpoints.
#[derive(Default)]
pub struct Endpoints {
    /// What it asks of a pod.
    pub pods: Selector,
    /// What it asks of the cluster's name.
    pub cluster: Vec<Operator>,
    /// It mentions the namespace or one of its labels.
    pub names_namespace: bool,
    /// Its requirements on `reserved:` keys, without that source.
    pub reserved: Vec<Requirement>,
    /// Its other requirements hold for what has none of a pod's labels.
    pub admits_others: bool,
    /// A source by which Cilium labels addresses, names or nodes.
    pub foreign_source: Option<Name>,
}

impl Endpoints {
    pub fn of(written: &[Requirement], field: Field<'_>, caveats: &Caveats) -> Self {
        let (mut read, mut parts) = (Self { admits_others: true, ..Self::default() }, Vec::new());
        for Requirement { key, operator } in written {
            let on = |key: &str| Requirement { key: key.into(), operator: operator.clone() };
            let absent = Selector::constant(operator.admits(None));
            let (source, key) = match key.split_once(':').unwrap_or(("k8s", key)) {
                ("any" | "", key) => ("k8s", key),
                other => other,
            };
            read.admits_others &= source == "reserved" || operator.admits(None);
            parts.push(match (source, key, key.strip_prefix(NAMESPACE_LABEL)) {
                ("reserved", ..) => {
                    read.reserved.push(on(key));
                    absent
                }
                ("k8s", NAMESPACE, label) | ("k8s", _, label @ Some(_)) => {
                    read.names_namespace = true;
                    Term::Namespace(on(label.unwrap_or(Namespace::NAME_LABEL)).into()).into()
                }
                ("k8s", ACCOUNT, _) => Term::Account(on(Namespace::NAME_LABEL).into()).into(),
                ("k8s", CLUSTER, _) => {
                    read.cluster.push(operator.clone());
                    continue;
                }
                ("k8s", ..) if !is_ignored(key) => on(key).into(),
                ("cidr" | "cidrgroup" | "fqdn" | "node", ..) => {
                    read.foreign_source = Some(source.into());
                    absent
                }
                _ => {
                    let key = quoted(&if is_ignored(key) {
                        key.into()
                    } else {
                        format!("{source}:{key}")
                    });
                    let message = format!("to Cilium's policies no pod has the label {key}");
                    caveats.note(field, Concern::Ineffective, &message, "select by another label");
                    absent
                }
            });
        }
        Self { pods: Selector::all_of(parts), ..read }
    }

    /// Whether it matches what has just these `reserved:` labels.
    pub fn matches_entity(&self, labels: &[&str]) -> bool {
        let value = Name::default();
        let holds =
            |it: &Requirement| it.operator.admits(labels.contains(&&*it.key).then_some(&value));
        self.admits_others && !self.reserved.is_empty() && self.reserved.iter().all(holds)
    }
}

fn is_ignored(key: &str) -> bool {
    IGNORED.iter().any(|start| key.starts_with(start)) || key.contains("beta.kubernetes.io")
}

/// A selector of nodes, Services or CIDR groups, whose labels have just one source.
pub fn without_sources(selector: &Selector) -> Selector {
    let bare = |Requirement { key, operator }: &Requirement| Requirement {
        key: key.split_once(':').map_or(key.clone(), |(_, key)| key.into()),
        operator: operator.clone(),
    };
    selector.requirements().iter().map(bare).collect()
}
