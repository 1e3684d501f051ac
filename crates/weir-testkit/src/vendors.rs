//! The CRDs of Cilium's and Calico's kinds, with the vendors' names, scopes and versions.
//!
//! Their schemas check nothing, so that objects can be stored which weir cannot read. Like the
//! vendors', they give Calico's `types` no default.

use serde_json::{Value, json};

pub const CILIUM: &str = "cilium.io";
/// Where Calico usually stores its objects.
pub const CALICO_STORAGE: &str = "crd.projectcalico.org";
/// Calico's public group, which may be CRDs too.
pub const CALICO_PUBLIC: &str = "projectcalico.org";

/// Each with whether it is cluster-scoped.
const CILIUM_KINDS: &[(&str, bool)] = &[
    ("CiliumNetworkPolicy", false),
    ("CiliumClusterwideNetworkPolicy", true),
    ("CiliumCIDRGroup", true),
];
const CALICO_KINDS: &[(&str, bool)] = &[
    ("NetworkPolicy", false),
    ("GlobalNetworkPolicy", true),
    ("StagedNetworkPolicy", false),
    ("StagedGlobalNetworkPolicy", true),
    ("StagedKubernetesNetworkPolicy", false),
    ("Tier", true),
    ("NetworkSet", false),
    ("GlobalNetworkSet", true),
    ("HostEndpoint", true),
];

pub(crate) fn is_cluster_scoped(kind: &str) -> bool {
    CILIUM_KINDS.iter().chain(CALICO_KINDS).any(|it| *it == (kind, true))
}

/// The CRD of each kind of a group, in its present version.
pub fn crds(group: &str) -> impl Iterator<Item = Value> {
    let (kinds, version) = match group {
        CILIUM => (CILIUM_KINDS, "v2"),
        CALICO_STORAGE => (CALICO_KINDS, "v1"),
        _ => (CALICO_KINDS, "v3"),
    };
    kinds.iter().map(move |(kind, _)| crd(group, version, kind))
}

pub fn crd(group: &str, version: &str, kind: &str) -> Value {
    let plural = (kind.to_lowercase() + "s").replace("policys", "policies");
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": if is_cluster_scoped(kind) { "Cluster" } else { "Namespaced" },
            "names": {"kind": kind, "plural": plural},
            "versions": [{
                "name": version, "served": true, "storage": true,
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}
