//! Cilium's and Calico's rules, which may name what the input does not hold.

use super::Case;
use super::callers::webhook;
use crate::manifests::*;

pub fn cases() -> Vec<Case> {
    let cilium = |rules: &str| {
        let spec = format!("spec: {{endpointSelector: {{matchLabels: {{app: db}}}}, {rules}}}");
        object("cilium.io/v2", "CiliumNetworkPolicy", "shop/p", "", &spec)
    };
    let calico = |name: &str| {
        let rule = format!(
            "{{action: Allow, destination: {{services: {{name: {name}, namespace: kube-system}}}}}}"
        );
        let spec = format!("spec: {{selector: app == 'db', types: [Egress], egress: [{rule}]}}");
        object("projectcalico.org/v3", "NetworkPolicy", "shop/p", "", &spec)
    };
    let to_service = |name: &str| {
        cilium(&format!(
            "egress: [{{toServices: [{{k8sService: {{serviceName: {name}, namespace: kube-system}}}}]}}]"
        ))
    };
    let hook = webhook("namespace: shop, name: db, port: 80");
    vec![
        ("Cilium names the DNS Service", to_service("kube-dns"), ""),
        ("Cilium names another", to_service("metrics"), "error dns-blocked"),
        ("Calico names the DNS Service", calico("kube-dns"), ""),
        ("Calico names another", calico("metrics"), "error dns-blocked"),
        (
            "the API server by name",
            hook.clone() + &cilium("ingress: [{fromEntities: [kube-apiserver]}]"),
            "",
        ),
        (
            "Cilium's own Envoy",
            hook.clone() + &cilium("ingress: [{fromEntities: [ingress]}]"),
            "warning not-enforced",
        ),
        (
            "only the neighbours",
            hook + &cilium("ingress: [{fromEndpoints: [{}]}]"),
            "error caller-blocked",
        ),
        (
            "clients behind a Service elsewhere",
            object(
                "projectcalico.org/v3",
                "NetworkPolicy",
                "shop/p",
                "",
                "spec: {selector: app == 'db', ingress: [{action: Allow, source: {services: {name: x, namespace: far}}}]}",
            ),
            "note missing-reference",
        ),
    ]
}
