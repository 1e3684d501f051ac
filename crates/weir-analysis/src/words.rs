//! Lists and selectors for people.

use itertools::Itertools;
use weir_model::{Key, Namespace, Namespaces, Peer, PodSelector};

/// `shop/{db,web}, kube-system/coredns`. The keys are sorted.
pub fn list_workloads(keys: &[Key]) -> Vec<String> {
    let of_namespace = |keys: &[Key]| match keys {
        [first, _, ..] => {
            format!("{}/{{{}}}", first.namespace, keys.iter().map(|key| &key.name).join(","))
        }
        _ => keys.iter().map(Key::to_string).collect(),
    };
    keys.chunk_by(|a, b| a.namespace == b.namespace).map(of_namespace).collect()
}

/// The one namespace that a selector asks for by name.
pub(crate) fn named_namespace(namespaces: &Namespaces) -> Option<&str> {
    match namespaces {
        Namespaces::Named(name) => Some(name),
        Namespaces::Matching(selector) => {
            let (key, name) = selector.exact_labels().next()?;
            (key == Namespace::NAME_LABEL
                && selector.requirements().len() == 1
                && selector.terms().is_empty())
            .then_some(name)
        }
    }
}

pub(crate) fn namespaces(namespaces: &Namespaces) -> String {
    match (named_namespace(namespaces), namespaces) {
        (Some(name), _) => name.into(),
        (_, Namespaces::Matching(labels)) if !labels.is_empty() => {
            format!("namespaces with {labels}")
        }
        _ => "any namespace".into(),
    }
}

/// `app=db pods in shop`.
pub(crate) fn selector(selector: &PodSelector) -> String {
    let pods = if selector.pods.is_empty() { "all".into() } else { selector.pods.to_string() };
    format!("{pods} pods in {}", namespaces(&selector.namespaces))
}

pub(crate) fn peer(peer: &Peer) -> String {
    match peer {
        Peer::Pods(pods) => selector(pods),
        Peer::Cidr { cidr, except } if except.is_empty() => cidr.to_string(),
        Peer::Cidr { cidr, except } => format!("{cidr} except {}", except.iter().join(", ")),
        Peer::Nodes(labels) if labels.is_empty() => "all nodes".into(),
        Peer::Nodes(labels) => format!("{labels} nodes"),
        Peer::Addresses(_) | Peer::OwnNode | Peer::Outside | Peer::All(_) | Peer::Not(_) => {
            peer.to_string()
        }
    }
}

/// `the Service shop/db`, or `the CIDR group office`.
pub(crate) fn referent(to: &weir_model::Referent) -> String {
    use weir_model::{Referent, SetKind, Which};
    let chosen = |noun: &str, Which { namespace, name, labels }: &Which| match (namespace, name) {
        (Some(home), Some(name)) => format!("the {noun} {home}/{name}"),
        (None, Some(name)) => format!("the {noun} {name}"),
        (_, None) => {
            let home = namespace.as_ref().map_or(String::new(), |it| format!(" in {it}"));
            let with = if labels.is_empty() { String::new() } else { format!(" with {labels}") };
            format!("the {noun}s{home}{with}")
        }
    };
    match to {
        Referent::Sets { kinds: [SetKind::CiliumGroup], which } => chosen("CIDR group", which),
        Referent::Sets { which, .. } => chosen("network set", which),
        Referent::Backends(which) => chosen("Service", which),
        Referent::Endpoints { service, .. } => format!("the endpoints of the Service {service}"),
        Referent::PodsIfCluster(pods, _) => selector(pods),
    }
}
