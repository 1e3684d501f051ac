//! The policies of the benchmark, as Kubernetes, Cilium and Calico each write them.

use clap::ValueEnum;
use serde_json::{Value, json};

/// Whose kind the policies are of.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Form {
    Kubernetes,
    Cilium,
    Calico,
}

impl Form {
    /// As the replayed server knows it.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Kubernetes => "networkpolicies",
            Self::Cilium => "cilium.io/v2/ciliumnetworkpolicies",
            Self::Calico => "crd.projectcalico.org/v1/networkpolicies",
        }
    }

    /// The spec that isolates a namespace both ways, but for egress within it, to DNS and to the
    /// internet.
    pub fn isolate(self) -> Value {
        match self {
            Self::Kubernetes => {
                let home = labels("kubernetes.io/metadata.name", "namespace-1");
                let dns = json!({"namespaceSelector": home, "podSelector": labels("app", "app-2")});
                let internet = json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}});
                json!({"policyTypes": ["Ingress", "Egress"], "egress": [
                    {"to": [{"podSelector": {}}]},
                    {"to": [dns], "ports": [{"port": 53, "protocol": "UDP"}, {"port": 53}]},
                    {"to": [internet], "ports": [{"port": 443}]},
                ]})
            }
            Self::Cilium => {
                let dns = json!({"matchLabels": {"k8s:io.kubernetes.pod.namespace": "namespace-1", "app": "app-2"}});
                let internet = json!({"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]});
                json!({"endpointSelector": {}, "ingress": [{}], "egress": [
                    {"toEndpoints": [{}]},
                    {"toEndpoints": [dns], "toPorts": [{"ports": [{"port": "53", "protocol": "UDP"}, tcp(53)]}]},
                    {"toCIDRSet": [internet], "toPorts": [{"ports": [tcp(443)]}]},
                ]})
            }
            Self::Calico => {
                let home = "projectcalico.org/name == 'namespace-1'";
                let dns =
                    json!({"namespaceSelector": home, "selector": "app == 'app-2'", "ports": [53]});
                let internet =
                    json!({"nets": ["0.0.0.0/0"], "notNets": ["10.0.0.0/8"], "ports": [443]});
                json!({"types": ["Ingress", "Egress"], "egress": [
                    {"action": "Allow", "destination": {"selector": "all()"}},
                    {"action": "Allow", "protocol": "UDP", "destination": dns},
                    {"action": "Allow", "protocol": "TCP", "destination": dns},
                    {"action": "Allow", "protocol": "TCP", "destination": internet},
                ]})
            }
        }
    }

    /// The spec that opens an app's named port to a neighbour, and to an app in `team`'s namespaces.
    pub fn serve(self, team: &str) -> Value {
        let app = |app| labels("app", app);
        match self {
            Self::Kubernetes => {
                let team =
                    json!({"namespaceSelector": labels("team", team), "podSelector": app("app-1")});
                let from = [team, json!({"podSelector": app("app-2")})];
                json!({"podSelector": app("app-0"), "ingress": [{"from": from, "ports": [{"port": "http"}]}]})
            }
            Self::Cilium => {
                let team = json!({"matchLabels": {"io.cilium.k8s.namespace.labels.team": team, "app": "app-1"}});
                let rule = json!({"fromEndpoints": [team, app("app-2")], "toPorts": [{"ports": [tcp("http")]}]});
                json!({"endpointSelector": app("app-0"), "ingress": [rule]})
            }
            Self::Calico => {
                let team = json!({"namespaceSelector": format!("team == '{team}'"), "selector": "app == 'app-1'"});
                let rules = [team, json!({"selector": "app == 'app-2'"})]
                    .map(|it| allow(it, json!(["http"])));
                json!({"selector": "app == 'app-0'", "types": ["Ingress"], "ingress": rules})
            }
        }
    }

    /// The spec that opens TCP `ports` of a namespace's pods to `cidrs`.
    pub fn open(self, cidrs: &[String], ports: &[u32]) -> Value {
        match self {
            Self::Kubernetes => {
                let from = Vec::from_iter(cidrs.iter().map(|it| json!({"ipBlock": {"cidr": it}})));
                let ports = Vec::from_iter(ports.iter().map(|it| json!({"port": it})));
                json!({"ingress": [{"from": from, "ports": ports}]})
            }
            Self::Cilium => {
                // Cilium takes 40 in one entry.
                let entry = |ports: &[u32]| json!({"ports": Vec::from_iter(ports.iter().map(tcp))});
                let ports = Vec::from_iter(ports.chunks(40).map(entry));
                json!({"endpointSelector": {}, "ingress": [{"fromCIDR": cidrs, "toPorts": ports}]})
            }
            Self::Calico => {
                json!({"types": ["Ingress"], "ingress": [allow(json!({"nets": cidrs}), json!(ports))]})
            }
        }
    }
}

fn labels(key: &str, value: &str) -> Value {
    json!({"matchLabels": {key: value}})
}

/// A port of Cilium's.
fn tcp(port: impl ToString) -> Value {
    json!({"port": port.to_string(), "protocol": "TCP"})
}

/// An ingress rule of Calico's.
fn allow(source: Value, ports: Value) -> Value {
    json!({"action": "Allow", "protocol": "TCP", "source": source, "destination": {"ports": ports}})
}
