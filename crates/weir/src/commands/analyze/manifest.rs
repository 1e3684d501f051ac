//! The policies that `isolate` plans, as manifests.

use itertools::Itertools;
use serde_json::{Map, Value, json};
use weir_model::{Direction, L4, Namespace, Namespaces, Operator, Peer, Policy, Rule, Selector};

use crate::output::inert;

pub fn list(policies: &[Policy]) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(policies.iter().map(object))})
}

fn object(policy: &Policy) -> Value {
    let rules = |direction, list: &str| -> Vec<Value> {
        let rules = policy.rules[direction].iter();
        rules.map(|rule| json!({list: peers(policy, rule), "ports": ports(rule)})).collect()
    };
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": policy.key.name, "namespace": policy.key.namespace},
        "spec": {
            "podSelector": selector(&policy.subject.pods),
            "policyTypes": ["Ingress", "Egress"],
            "ingress": rules(Direction::Ingress, "from"),
            "egress": rules(Direction::Egress, "to"),
        },
    })
}

pub fn yaml(policies: &[Policy]) -> String {
    let mut text = String::new();
    for policy in policies {
        let (metadata, subject) =
            (flow(&object(policy)["metadata"]), flow(&selector(&policy.subject.pods)));
        text += "---\napiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\n";
        text += &format!(
            "metadata: {metadata}\nspec:\n  podSelector: {subject}\n  policyTypes: [Ingress, Egress]\n"
        );
        for (direction, list) in [(Direction::Ingress, "from"), (Direction::Egress, "to")] {
            let rules = &policy.rules[direction];
            text.extend((!rules.is_empty()).then(|| format!("  {direction}:\n")));
            for rule in rules {
                text += &format!("    - {list}:\n");
                for peer in peers(policy, rule) {
                    for (at, (key, value)) in peer.iter().enumerate() {
                        text += &format!(
                            "        {} {key}: {}\n",
                            if at == 0 { '-' } else { ' ' },
                            flow(value)
                        );
                    }
                }
                text += &format!("      ports: {}\n", flow(&ports(rule).into()));
            }
        }
    }
    text
}

fn peers(policy: &Policy, rule: &Rule) -> Vec<Map<String, Value>> {
    let fields = |peer: &Peer| match peer {
        Peer::Pods(pods) => {
            let home = match &pods.namespaces {
                Namespaces::Named(name) if *name == policy.key.namespace => None,
                Namespaces::Named(name) => {
                    Some(json!({"matchLabels": {Namespace::NAME_LABEL: name}}))
                }
                Namespaces::Matching(labels) => Some(selector(labels)),
            };
            let home = home.map(|home| ("namespaceSelector".into(), home));
            Some(home.into_iter().chain([("podSelector".into(), selector(&pods.pods))]).collect())
        }
        Peer::Cidr { cidr, .. } => {
            Some(Map::from_iter([("ipBlock".into(), json!({"cidr": cidr.to_string()}))]))
        }
        Peer::Nodes(_)
        | Peer::Addresses(_)
        | Peer::OwnNode
        | Peer::Outside
        | Peer::All(_)
        | Peer::Not(_) => None,
    };
    rule.peers.iter().flatten().filter_map(|peer| fields(&peer.value)).collect()
}

fn ports(rule: &Rule) -> Vec<Value> {
    let entry = |entry: &L4| {
        let &L4::Ports { protocol, first, last } = entry else { return None };
        let mut entry = json!({"port": first, "protocol": protocol.name().to_uppercase()});
        if last > first {
            entry["endPort"] = last.into();
        }
        Some(entry)
    };
    rule.ports.iter().flatten().filter_map(|it| entry(&it.value)).collect()
}

fn selector(selector: &Selector) -> Value {
    let (mut json, mut expressions) = (json!({}), Vec::new());
    for requirement in selector.requirements() {
        let key = requirement.key.as_str();
        let expression = match &requirement.operator {
            Operator::In(values) if values.len() == 1 => {
                json["matchLabels"][key] = json!(values[0]);
                continue;
            }
            Operator::In(values) => json!({"key": key, "operator": "In", "values": values}),
            Operator::NotIn(values) => json!({"key": key, "operator": "NotIn", "values": values}),
            Operator::Exists => json!({"key": key, "operator": "Exists"}),
            Operator::DoesNotExist => json!({"key": key, "operator": "DoesNotExist"}),
            // A plan selects by the labels that pods have.
            Operator::Text { .. } => unreachable!("isolate makes no test of text"),
        };
        expressions.push(expression);
    }
    if !expressions.is_empty() {
        json["matchExpressions"] = expressions.into();
    }
    json
}

/// YAML's flow style, with quotes around all that any reader could take for something else.
fn flow(value: &Value) -> String {
    const WORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let is_plain = |text: &str| {
        text.starts_with(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c))
            && !WORDS.iter().any(|word| word.eq_ignore_ascii_case(text))
    };
    match value {
        Value::String(text) if is_plain(text) => text.clone(),
        Value::Array(items) => format!("[{}]", items.iter().map(flow).join(", ")),
        Value::Object(fields) => {
            let fields = fields
                .iter()
                .map(|(key, value)| format!("{}: {}", flow(&key.as_str().into()), flow(value)));
            format!("{{{}}}", fields.format(", "))
        }
        other => inert(&other.to_string()),
    }
}
