//! The kinds that have no decoder and could still decide traffic: other engines' policies, and
//! objects that have a controller install more objects.

use weir_model::Name;

use crate::omission::{Cause, LOOSE_FILES, Omission, Scope};
use crate::syntax::{Doc, Value, digest};

/// What a kind of policy can do.
#[derive(Clone, Copy, PartialEq)]
enum Power {
    Decides,
    /// It is checked on top of network policy.
    Denies,
}

/// The policies whose names do not give them away, by API group.
const POLICIES: &[(&str, &str, Power)] = &[
    ("security.istio.io", "AuthorizationPolicy PeerAuthentication", Power::Denies),
    ("networking.istio.io", "Sidecar", Power::Denies),
    ("policy.linkerd.io", "Server ServerAuthorization AuthorizationPolicy", Power::Denies),
    ("policy.linkerd.io", "EgressNetwork", Power::Denies),
    ("k8s.ovn.org", "EgressFirewall", Power::Denies),
    ("k8s.cni.cncf.io", "MultiNetworkPolicy", Power::Denies),
    ("kubeovn.io", "SecurityGroup", Power::Decides),
    ("kuma.io", "MeshTrafficPermission TrafficPermission", Power::Denies),
    ("consul.hashicorp.com", "ServiceIntentions", Power::Denies),
    ("access.smi-spec.io", "TrafficTarget", Power::Denies),
    ("vpcresources.k8s.aws", "SecurityGroupPolicy", Power::Denies),
    ("neuvector.com", "NvSecurityRule NvClusterSecurityRule", Power::Denies),
    ("crd.nsx.vmware.com", "SecurityPolicy", Power::Decides),
    ("k8s.otterize.com", "ClientIntents ProtectedService", Power::Decides),
];

const RELEASES: &[(&str, &str)] = &[
    ("helm.toolkit.fluxcd.io", "HelmRelease"),
    ("kustomize.toolkit.fluxcd.io", "Kustomization"),
    ("argoproj.io", "Application"),
    ("argoproj.io", "ApplicationSet"),
    ("helm.cattle.io", "HelmChart"),
    ("fleet.cattle.io", "GitRepo"),
    ("kappctrl.k14s.io", "App"),
    ("packaging.carvel.dev", "PackageInstall"),
    ("helm.crossplane.io", "Release"),
];

pub fn group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

fn power(group: &str, kind: &str) -> Option<Power> {
    let known = POLICIES.iter().find(|it| it.0 == group && it.1.split(' ').any(|it| it == kind));
    // Calico's staged kinds are previews, which nothing enforces.
    let by_name = kind.ends_with("NetworkPolicy") && !kind.starts_with("Staged");
    known.map(|it| it.2).or(by_name.then_some(Power::Decides))
}

pub fn is_policy(group: &str, kind: &str) -> bool {
    power(group, kind).is_some()
}

pub fn is_release(group: &str, kind: &str) -> bool {
    RELEASES.contains(&(group, kind))
}

/// Whether a release may take values or its version from an object of this kind.
pub fn feeds_releases(group: &str, kind: &str) -> bool {
    matches!((group, kind), ("", "ConfigMap" | "Secret") | ("source.toolkit.fluxcd.io", _))
}

/// Of all that an object says, but for what a server or a renderer adds.
pub fn content_digest(object: &Doc) -> u64 {
    let said = object.entries().iter().filter(|it| !matches!(&*it.0, "metadata" | "status"));
    said.map(|(key, value)| digest((key, value.digest))).fold(0, u64::wrapping_add)
}

/// What is lost by passing over an object. `namespace` is its own, if it is known to have one.
pub fn omission(
    (group, kind): (&str, &str),
    subject: &str,
    namespace: Option<&str>,
    object: Value<'_>,
) -> Option<Omission> {
    let power = power(group, kind);
    // Only a custom resource can have a controller make policies, and a CRD only describes one.
    if power.is_none() && (!group.contains('.') || group.ends_with(".k8s.io")) {
        return None;
    }
    let object = Doc::of(object);
    let omission = if let Some(power) = power {
        let message = format!("weir does not read this policy kind of {group}");
        let help = "judge it with its own engine's tools";
        let scope = policy_scope(group, kind, namespace, &object);
        let omission = Omission::new(Cause::Policy, subject, &message, help).within(scope);
        Omission { only_denies: power == Power::Denies, ..omission }
    } else if is_release(group, kind) {
        release(kind, subject, namespace, &object)
    } else if makes_policies(group, &object) {
        let message = "it makes or changes network policies in the cluster";
        let help = "add the policies that it makes to the input";
        let own = namespace.filter(|_| (group, kind) == ("kyverno.io", "Policy"));
        let scope = own.map_or(Scope::Everywhere, Scope::namespace);
        Omission::new(Cause::Policy, subject, message, help).within(scope)
    } else {
        return None;
    };
    Some(Omission { digest: content_digest(&object), ..omission })
}

fn policy_scope(group: &str, kind: &str, namespace: Option<&str>, object: &Doc) -> Scope {
    let is_wide = ["Cluster", "Global", "Admin", "SecurityGroup"].iter().any(|it| kind.contains(it))
        && kind != "SecurityGroupPolicy"
        // These name their subjects in other namespaces.
        || matches!(group, "kuma.io" | "consul.hashicorp.com" | "k8s.otterize.com");
    // What is in Istio's root namespace holds for the whole mesh.
    let scope = match namespace.filter(|&it| !is_wide && it != "istio-system") {
        Some(namespace) => Scope::namespace(namespace),
        None => Scope::Everywhere,
    };
    let paths = ["spec.selector.matchLabels", "spec.podSelector.matchLabels"];
    let (Scope::Pods(name, _), Some(labels)) = (&scope, paths.iter().find_map(|it| object.at(it)))
    else {
        return scope;
    };
    let plain = labels.entries().iter().filter_map(|(key, value)| {
        Some((Name::new(key), Name::new(value.text().filter(|it| !it.contains("${"))?)))
    });
    Scope::Pods(name.clone(), plain.collect())
}

fn release(kind: &str, subject: &str, namespace: Option<&str>, object: &Doc) -> Omission {
    let target = ["spec.targetNamespace", "spec.destination.namespace"];
    let target = target.iter().find_map(|it| object.text_at(it));
    // A chart nearly always keeps to its namespace. A folder of manifests often does not.
    let scope = match kind {
        "HelmRelease" | "HelmChart" => target.or(namespace),
        "Application" => target.filter(|_| object.at("spec.source.chart").is_some()),
        "Kustomization" => target,
        _ => None,
    };
    let mut inputs = Vec::from_iter((kind == "ApplicationSet").then(|| LOOSE_FILES.into()));
    object.visit("", &mut |key, it| {
        if matches!(key, "valuesFrom" | "substituteFrom" | "chartRef" | "sourceRef") {
            inputs.extend(it.text_at("name").map(String::from));
        }
        if let Some(path) = it.text().filter(|_| matches!(key, "valueFiles" | "valuesFiles")) {
            inputs.extend(path.rsplit('/').next().map(String::from));
        }
    });
    let message = "what it installs is not in the input";
    let help = "render what it installs, and add that with -f";
    let omission = Omission::new(Cause::Release, subject, message, help);
    Omission { inputs, ..omission.within(scope.map_or(Scope::Everywhere, Scope::namespace)) }
}

/// Whether it holds a policy, as a template does, or has a rule that generates or mutates one.
fn makes_policies(group: &str, object: &Doc) -> bool {
    let mentions_one = |doc: &Doc| {
        let mut found = false;
        doc.visit("", &mut |_, it| {
            let text = it.text().unwrap_or_default();
            found |= text.contains("NetworkPolicy") || text.contains("networkpolicies");
        });
        found
    };
    let mut found = false;
    object.visit("", &mut |key, it| {
        let kind = it.text_at("kind").filter(|_| it.get("spec").is_some());
        let version = it.text_at("apiVersion").unwrap_or_default();
        found |= kind.is_some_and(|kind| is_policy(self::group(version), kind));
        found |= key == "networkPolicies" && group == "capsule.clastix.io";
        if group.ends_with("kyverno.io") {
            found |= it.get("generate").is_some_and(mentions_one);
            found |= it.get("mutate").or(it.get("mutations")).is_some() && mentions_one(it);
        }
    });
    found
}
