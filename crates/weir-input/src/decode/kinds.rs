//! The kinds that Weir reads, and which of them a manifest is.

use weir_model::{Kind, Object, PolicyKind, RedirectKind, SetKind, WorkloadKind};

use super::calico::{self, Group};
use super::cilium;
use super::context::{Context, Decoded, Result};
use super::field::Field;
use super::kubernetes::account;
use super::kubernetes::workload::workload;
use super::kubernetes::{namespace, node, pod, policy, service, slice};
use super::redirect::redirect;
use super::resource::{Resource, Watch};
use super::unread::group;
use super::{flow_test, refusals, spelling};
use crate::problem::{Diagnostic, quoted};
use crate::syntax::Value;

/// A kind that Weir reads, with its decoder.
pub struct KindRow {
    pub name: &'static str,
    pub api_version: &'static str,
    /// How to get it from a live cluster, if it is read there.
    pub resource: Option<Resource>,
    decode: fn(Field<'_>) -> Result<Decoded>,
}

pub(super) const fn kind(
    api_version: &'static str,
    name: &'static str,
    decode: fn(Field<'_>) -> Result<Decoded>,
) -> KindRow {
    KindRow { name, api_version, resource: None, decode }
}

impl KindRow {
    const fn live(self, kind: Kind, plural: &'static str, watch: Watch) -> Self {
        Self { resource: Some(Resource { kind, plural, optional: false, watch }), ..self }
    }

    const fn optional(mut self) -> Self {
        if let Some(resource) = &mut self.resource {
            resource.optional = true;
        }
        self
    }
}

#[rustfmt::skip]
pub static KINDS: &[KindRow] = &[
    // Another proxy's Services too, since their cluster IPs must not count as unallocated.
    kind("v1", "Service", service::service).live(Kind::Service, "services", Watch::All),
    kind("discovery.k8s.io/v1", "EndpointSlice", slice::slice).live(Kind::EndpointSlice, "endpointslices", slice::OURS),
    kind("networking.k8s.io/v1", "ServiceCIDR", service::cidr).live(Kind::ServiceCidr, "servicecidrs", Watch::All).optional(),
    kind("v1", "Node", node::node).live(Kind::Node, "nodes", Watch::Nodes),
    kind("v1", "Pod", pod::pod).live(Kind::Pod, "pods", Watch::Pods),
    kind("v1", "Namespace", namespace::namespace).live(Kind::Namespace, "namespaces", Watch::ForPolicy),
    kind("networking.k8s.io/v1", "NetworkPolicy", policy::network).live(Kind::NetworkPolicy, "networkpolicies", Watch::ForPolicy),
    kind("policy.networking.k8s.io/v1alpha2", "ClusterNetworkPolicy", policy::cluster).live(Kind::ClusterNetworkPolicy, "clusternetworkpolicies", Watch::ForPolicy).optional(),
    kind("policy.networking.k8s.io/v1alpha1", "AdminNetworkPolicy", policy::admin).live(Kind::AdminNetworkPolicy, "adminnetworkpolicies", Watch::ForPolicy).optional(),
    kind("policy.networking.k8s.io/v1alpha1", "BaselineAdminNetworkPolicy", policy::baseline_admin).live(Kind::BaselineAdminNetworkPolicy, "baselineadminnetworkpolicies", Watch::ForPolicy).optional(),
    kind("weir.dev/v1alpha1", "LocalRedirectPolicy", |it| redirect(RedirectKind::Weir, it)).live(Kind::LocalRedirectPolicy, "localredirectpolicies", Watch::All).optional(),
    kind("cilium.io/v2", "CiliumLocalRedirectPolicy", |it| redirect(RedirectKind::Cilium, it)).live(Kind::CiliumLocalRedirectPolicy, "ciliumlocalredirectpolicies", Watch::All).optional(),
    kind("v1", "ServiceAccount", account::account).live(Kind::ServiceAccount, "serviceaccounts", Watch::OnDemand).optional(),
    kind("cilium.io/v2", "CiliumNetworkPolicy", |it| cilium::policy(PolicyKind::Cilium, it)).live(Kind::CiliumNetworkPolicy, "ciliumnetworkpolicies", Watch::Discovered).optional(),
    kind("cilium.io/v2", "CiliumClusterwideNetworkPolicy", |it| cilium::policy(PolicyKind::CiliumClusterwide, it)).live(Kind::CiliumClusterwideNetworkPolicy, "ciliumclusterwidenetworkpolicies", Watch::Discovered).optional(),
    // Of two rows for one kind, a live cluster is read by the first that it serves.
    kind("cilium.io/v2", "CiliumCIDRGroup", cilium::cidr_group).live(Kind::CiliumCidrGroup, "ciliumcidrgroups", Watch::Discovered).optional(),
    kind("cilium.io/v2alpha1", "CiliumCIDRGroup", cilium::cidr_group).live(Kind::CiliumCidrGroup, "ciliumcidrgroups", Watch::Discovered).optional(),
    kind("crd.projectcalico.org/v1", "NetworkPolicy", |it| calico::policy(PolicyKind::Calico, Group::Storage, it)).live(Kind::CalicoNetworkPolicy, "networkpolicies", Watch::Discovered).optional(),
    kind("projectcalico.org/v3", "NetworkPolicy", |it| calico::policy(PolicyKind::Calico, Group::Public, it)).live(Kind::CalicoNetworkPolicy, "networkpolicies", Watch::Discovered).optional(),
    kind("crd.projectcalico.org/v1", "GlobalNetworkPolicy", |it| calico::policy(PolicyKind::CalicoGlobal, Group::Storage, it)).live(Kind::GlobalNetworkPolicy, "globalnetworkpolicies", Watch::Discovered).optional(),
    kind("projectcalico.org/v3", "GlobalNetworkPolicy", |it| calico::policy(PolicyKind::CalicoGlobal, Group::Public, it)).live(Kind::GlobalNetworkPolicy, "globalnetworkpolicies", Watch::Discovered).optional(),
    kind("crd.projectcalico.org/v1", "StagedNetworkPolicy", |it| calico::policy(PolicyKind::Staged, Group::Storage, it)).live(Kind::StagedNetworkPolicy, "stagednetworkpolicies", Watch::Discovered).optional(),
    kind("projectcalico.org/v3", "StagedNetworkPolicy", |it| calico::policy(PolicyKind::Staged, Group::Public, it)).live(Kind::StagedNetworkPolicy, "stagednetworkpolicies", Watch::Discovered).optional(),
    kind("crd.projectcalico.org/v1", "StagedGlobalNetworkPolicy", |it| calico::policy(PolicyKind::StagedGlobal, Group::Storage, it)).live(Kind::StagedGlobalNetworkPolicy, "stagedglobalnetworkpolicies", Watch::Discovered).optional(),
    kind("projectcalico.org/v3", "StagedGlobalNetworkPolicy", |it| calico::policy(PolicyKind::StagedGlobal, Group::Public, it)).live(Kind::StagedGlobalNetworkPolicy, "stagedglobalnetworkpolicies", Watch::Discovered).optional(),
    kind("crd.projectcalico.org/v1", "StagedKubernetesNetworkPolicy", calico::staged_kubernetes).live(Kind::StagedKubernetesNetworkPolicy, "stagedkubernetesnetworkpolicies", Watch::Discovered).optional(),
    kind("projectcalico.org/v3", "StagedKubernetesNetworkPolicy", calico::staged_kubernetes).live(Kind::StagedKubernetesNetworkPolicy, "stagedkubernetesnetworkpolicies", Watch::Discovered).optional(),
    kind("crd.projectcalico.org/v1", "Tier", calico::tier).live(Kind::Tier, "tiers", Watch::Discovered).optional(),
    kind("projectcalico.org/v3", "Tier", calico::tier).live(Kind::Tier, "tiers", Watch::Discovered).optional(),
    kind("crd.projectcalico.org/v1", "NetworkSet", |it| calico::network_set(SetKind::Calico, it)).live(Kind::NetworkSet, "networksets", Watch::Discovered).optional(),
    kind("projectcalico.org/v3", "NetworkSet", |it| calico::network_set(SetKind::Calico, it)).live(Kind::NetworkSet, "networksets", Watch::Discovered).optional(),
    kind("crd.projectcalico.org/v1", "GlobalNetworkSet", |it| calico::network_set(SetKind::CalicoGlobal, it)).live(Kind::GlobalNetworkSet, "globalnetworksets", Watch::Discovered).optional(),
    kind("projectcalico.org/v3", "GlobalNetworkSet", |it| calico::network_set(SetKind::CalicoGlobal, it)).live(Kind::GlobalNetworkSet, "globalnetworksets", Watch::Discovered).optional(),
    kind("crd.projectcalico.org/v1", "HostEndpoint", |it| calico::unenforced(PolicyKind::HostEndpoint, it)).live(Kind::HostEndpoint, "hostendpoints", Watch::Discovered).optional(),
    kind("projectcalico.org/v3", "HostEndpoint", |it| calico::unenforced(PolicyKind::HostEndpoint, it)).live(Kind::HostEndpoint, "hostendpoints", Watch::Discovered).optional(),
    // Where Calico keeps its data in Kubernetes, it derives every Profile and stores none.
    kind("projectcalico.org/v3", "Profile", |it| calico::unenforced(PolicyKind::Profile, it)).live(Kind::Profile, "profiles", Watch::Off).optional(),
    kind("apps/v1", "Deployment", |it| workload(WorkloadKind::Deployment, it)),
    kind("apps/v1", "StatefulSet", |it| workload(WorkloadKind::StatefulSet, it)),
    kind("apps/v1", "DaemonSet", |it| workload(WorkloadKind::DaemonSet, it)),
    kind("apps/v1", "ReplicaSet", |it| workload(WorkloadKind::ReplicaSet, it)),
    kind("v1", "ReplicationController", |it| workload(WorkloadKind::ReplicationController, it)),
    kind("batch/v1", "Job", |it| workload(WorkloadKind::Job, it)),
    kind("batch/v1", "CronJob", |it| workload(WorkloadKind::CronJob, it)),
    kind("weir.dev/v1alpha1", "FlowTest", flow_test::flow_test),
];

impl Context<'_> {
    /// What stands for a live policy that cannot be read: its good parts, and in the place of each
    /// bad one something that fails closed.
    pub fn salvage(row: &KindRow, object: Value<'_>) -> Option<Object> {
        row.resource.as_ref()?.kind.as_policy()?;
        match (Context { salvaging: true, ..Context::new(None, "") }).decode(row, object) {
            Ok(Decoded::Object(policy)) => Some(policy),
            _ => None,
        }
    }

    pub fn decode(&self, row: &KindRow, object: Value<'_>) -> Result<Decoded> {
        (row.decode)(Field::root(self, row.name, object))
    }

    /// Decodes a manifest by the kind that it, or the typed list that holds it, names.
    pub fn manifest(&self, object: Value<'_>, list: Option<Value<'_>>) -> Result<Decoded> {
        match self.identify(object, list)? {
            Some(row) => self.decode(row, object).inspect(|_| {
                if !row.api_version.contains('.') || row.api_version.contains(".k8s.io/") {
                    let _ = refusals::check(row.name, Field::root(self, row.name, object));
                }
            }),
            None => Ok(self.custom_workload(object, list)),
        }
    }

    fn identify(
        &self,
        object: Value<'_>,
        list: Option<Value<'_>>,
    ) -> Result<Option<&'static KindRow>> {
        let (version, kind) = type_of(object, list);
        let diagnostic =
            |key, message| Diagnostic::new(object.get(key).unwrap_or(object).mark(), message);
        // A chart's values may well say `kind: DaemonSet`.
        if object.get("metadata").is_none() && version.is_none() {
            return Ok(None);
        }
        let Some(kind) = kind else {
            if version.is_some() && object.get("metadata").is_some() {
                let message = "this object has no `kind`, so it is passed over".into();
                self.warn(|| diagnostic("kind", message).help("add one, such as `kind: Service`"));
            }
            return Ok(None);
        };

        let ours = KINDS.iter().filter(|row| row.may_be(version.unwrap_or_default()));
        let named = ours.clone().filter(|row| row.name.eq_ignore_ascii_case(kind));
        let distance = |row: &&KindRow| {
            (version != Some(row.api_version), version.map(group) != Some(group(row.api_version)))
        };
        let Some(row) = named.min_by_key(distance) else {
            if let Some(meant) = spelling::nearest(kind, ours.map(|row| row.name)) {
                let diagnostic = diagnostic("kind", format!("there is no kind {}", quoted(kind)))
                    .help(format!("did you mean `{meant}`?"));
                if meant == "FlowTest" {
                    return Err(diagnostic);
                }
                let message = format!("{}, so this is passed over", diagnostic.message);
                self.warn(|| Diagnostic { message, ..diagnostic });
            } else if !kind.starts_with("ENC[")
                && !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
            {
                let message = format!("{} cannot be a kind, so this is passed over", quoted(kind));
                self.warn(|| {
                    diagnostic("kind", message).help("write it in plain letters and digits")
                });
            }
            return Ok(None);
        };
        if kind != row.name {
            let message = format!("{} is read as `{}`", quoted(kind), row.name);
            self.warn(|| diagnostic("kind", message).help("the API server minds the case"));
        }
        if version != Some(row.api_version) {
            let message = match version {
                Some(version) => format!("{} is read as `{}`", quoted(version), row.api_version),
                None => format!("this {} has no `apiVersion`", row.name),
            };
            let help = format!("write `apiVersion: {}`", row.api_version);
            self.warn(|| diagnostic("apiVersion", message).help(help));
        }
        Ok(Some(row))
    }
}

/// The `apiVersion` and `kind` of an object, or those that its typed list gives it.
pub fn type_of<'t>(
    object: Value<'t>,
    list: Option<Value<'t>>,
) -> (Option<&'t str>, Option<&'t str>) {
    let version = text(object, "apiVersion").or_else(|| text(list?, "apiVersion"));
    (version, text(object, "kind").or_else(|| item_kind(list?)))
}

/// Told from the name, since no manifest says so.
pub fn is_cluster_scoped(kind: &str) -> bool {
    matches!(kind, "Namespace" | "Node" | "ServiceCIDR" | "APIService")
        || matches!(kind, "Tier" | "Profile" | "HostEndpoint" | "CiliumCIDRGroup")
        || ["Cluster", "Global", "AdminNetwork", "Webhook"].iter().any(|it| kind.contains(it))
            && (kind.ends_with("Policy")
                || kind.ends_with("Configuration")
                || kind.ends_with("Set"))
}

/// `Kind/namespace/name`, as findings name an object.
pub fn subject(kind: &str, namespace: &str, name: &str) -> String {
    match is_cluster_scoped(kind) || namespace.is_empty() {
        true => format!("{kind}/{name}"),
        false => format!("{kind}/{namespace}/{name}"),
    }
}

impl KindRow {
    /// Whether `api_version` can mean this kind. A custom resource's group always has a dot, so a
    /// group without one is an old or mistaken name for a built-in group, not somebody else's.
    fn may_be(&self, api_version: &str) -> bool {
        let (ours, theirs) = (group(self.api_version), group(api_version));
        // Many programs have a kind of such a name.
        let is_common = matches!(self.name, "Tier" | "Profile");
        ours == theirs
            || (!theirs.contains('.') && !is_common)
            || spelling::nearest(theirs, [ours]).is_some()
    }
}

pub fn text<'t>(map: Value<'t>, key: &str) -> Option<&'t str> {
    let text = map.get(key).filter(|value| !value.is_null())?.written()?.trim();
    (!text.is_empty()).then_some(text)
}

/// `Service` for a `ServiceList`.
fn item_kind(list: Value<'_>) -> Option<&str> {
    text(list, "kind")?.strip_suffix("List").filter(|kind| !kind.is_empty())
}

/// Whether an item can be decoded with no more than this of its list.
pub fn is_identified(item: Value<'_>, list: Option<Value<'_>>) -> bool {
    let has = |key| text(item, key).or_else(|| text(list?, key)).is_some();
    list.is_none() || has("kind") && has("apiVersion")
}
