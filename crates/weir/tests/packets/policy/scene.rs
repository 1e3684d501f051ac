//! The shared cluster with labels and policies, and the words to write them in.

use std::fmt;

use serde_json::{Value, json};
use weir_model::Family;

use crate::manifests::*;

/// Each pod has its name as the label `name`. Every change makes a copy.
#[derive(Clone)]
pub struct Scene(Vec<Value>);

impl Scene {
    pub fn new(services: &[&Service]) -> Self {
        let items = list(&[], services)["items"].as_array().unwrap().clone();
        Self(items).with(PODS.map(pod))
    }

    /// Adds objects, in the place of any with the same kind and name.
    pub fn with(&self, objects: impl IntoIterator<Item = Value>) -> Self {
        let name = |it: &Value| (it["kind"].to_string(), it["metadata"]["name"].to_string());
        let all = self.0.iter().cloned().chain(objects).map(|object| (name(&object), object));
        Self(std::collections::BTreeMap::from_iter(all).into_values().collect())
    }

    pub fn objects(&self) -> &[Value] {
        &self.0
    }

    pub fn without(&self, pods: &[Pod]) -> Self {
        let stays = |it: &&Value| {
            it["kind"] != "Pod" || pods.iter().all(|pod| it["metadata"]["name"] != pod.name)
        };
        Self(self.0.iter().filter(stays).cloned().collect())
    }

    /// Adds or replaces `pods`, with the label `role`.
    pub fn cast(&self, role: &str, pods: &[Pod]) -> Self {
        self.with(pods.iter().map(|&it| playing(role, it)))
    }
}

impl fmt::Display for Scene {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        json!({"apiVersion": "v1", "kind": "List", "items": self.0}).fmt(f)
    }
}

pub fn pod(pod: Pod) -> Value {
    let mut object = pod.object();
    object["metadata"]["labels"] = json!({"name": pod.name});
    object["status"]["podIP"] = json!(pod.ips().ip(Family::V4));
    object
}

pub fn playing(role: &str, it: Pod) -> Value {
    let mut object = pod(it);
    object["metadata"]["labels"]["role"] = role.into();
    object
}

pub fn namespace(labels: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default", "labels": labels}})
}

pub fn audited(mut object: Value) -> Value {
    object["metadata"]["annotations"] = json!({"weir.dev/audit": "true"});
    object
}

pub fn renamed(name: &str, mut object: Value) -> Value {
    object["metadata"]["name"] = name.into();
    object
}

/// A peer or subject that is one pod.
pub fn named(pod: Pod) -> Value {
    json!({"podSelector": {"matchLabels": {"name": pod.name}}})
}

/// A peer or subject that is all pods with a role.
pub fn role(role: &str) -> Value {
    json!({"podSelector": {"matchLabels": {"role": role}}})
}

pub fn blocks(cidrs: impl IntoIterator<Item = impl ToString>) -> Vec<Value> {
    cidrs.into_iter().map(|cidr| json!({"ipBlock": {"cidr": cidr.to_string()}})).collect()
}

/// Each address as a CIDR of its own.
pub fn cidrs(hosts: &[Dual]) -> Vec<ipnet::IpNet> {
    hosts.iter().flat_map(|ips| Family::ALL.map(|family| ips.ip(family).into())).collect()
}

/// Each port in TCP, UDP and SCTP.
pub fn ports(ports: impl IntoIterator<Item = u16>) -> Vec<Value> {
    let all = |port| ["TCP", "UDP", "SCTP"].map(|it| json!({"protocol": it, "port": port}));
    ports.into_iter().flat_map(all).collect()
}

fn network_policy(name: String, mut subject: Value, direction: &str, rules: Value) -> Value {
    subject["policyTypes"] = json!([direction]);
    subject[direction.to_lowercase()] = rules;
    json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"name": name}, "spec": subject,
    })
}

pub fn ingress(pod: Pod, rules: Value) -> Value {
    network_policy(format!("into-{}", pod.name), named(pod), "Ingress", rules)
}

pub fn egress(pod: Pod, rules: Value) -> Value {
    network_policy(format!("out-of-{}", pod.name), named(pod), "Egress", rules)
}

/// Lets nothing into `pod` but `peers`.
pub fn admits(pod: Pod, peers: impl Into<Value>) -> Value {
    ingress(pod, json!([{"from": peers.into()}]))
}

/// Lets nothing out of `pod` but to `peers`.
pub fn calls(pod: Pod, peers: impl Into<Value>) -> Value {
    egress(pod, json!([{"to": peers.into()}]))
}

pub fn no_ingress(pod: Pod) -> Value {
    ingress(pod, json!([]))
}

pub fn no_egress(pod: Pod) -> Value {
    egress(pod, json!([]))
}

/// A ClusterNetworkPolicy. `direction` is `ingress` or `egress`.
pub fn tiered(tier: &str, pod: Pod, direction: &str, rules: Value) -> Value {
    json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy",
        "metadata": {"name": format!("{tier}-{direction}-{}", pod.name).to_lowercase()},
        "spec": {"tier": tier, "priority": if direction == "egress" { 11 } else { 10 }, "subject": {"pods": named(pod)}, direction: rules},
    })
}

/// An ingress rule of a ClusterNetworkPolicy.
pub fn from(action: &str, pods: Value) -> Value {
    json!({"action": action, "from": [{"pods": pods}]})
}

pub fn any_pod() -> Value {
    json!({"namespaceSelector": {}, "podSelector": {}})
}
