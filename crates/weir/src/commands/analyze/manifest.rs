//! The policies that `isolate` and `convert` make, as manifests. One with a namespace is a
//! NetworkPolicy, and any other a ClusterNetworkPolicy.

use itertools::Itertools;
use serde_json::{Value, json};
use weir_model::{
    Action, Direction, Kind, L4, Namespace, Namespaces, Operator, Peer, PodSelector, Policy, Rule,
    Selector,
};

use crate::output::inert;

/// Each direction with its word in `policyTypes`, and the name of its lists of peers.
const DIRECTIONS: [(Direction, &str, &str); 2] =
    [(Direction::Ingress, "Ingress", "from"), (Direction::Egress, "Egress", "to")];

pub fn list<'a>(policies: impl IntoIterator<Item = &'a Policy>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(policies.into_iter().map(object))})
}

fn object(policy: &Policy) -> Value {
    let mut metadata = json!({"name": policy.key.name});
    let (version, mut spec) = if policy.is_namespaced() {
        metadata["namespace"] = json!(policy.key.namespace);
        let types =
            DIRECTIONS.iter().filter(|it| policy.isolates[it.0]).map(|it| it.1).collect_vec();
        let spec = json!({"podSelector": selector(&policy.subject.pods), "policyTypes": types});
        ("networking.k8s.io/v1", spec)
    } else {
        let (priority, subject) = (policy.order.number() as u32, pods(policy, &policy.subject));
        let spec = json!({"tier": policy.tier.0, "priority": priority, "subject": subject});
        ("policy.networking.k8s.io/v1alpha2", spec)
    };
    for (direction, _, list) in DIRECTIONS.into_iter().filter(|it| policy.applies(it.0)) {
        spec[direction.name()] =
            policy.rules[direction].iter().map(|it| rule(policy, it, list)).collect();
    }
    let kind = Kind::from(policy.kind).name();
    json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
}

pub fn yaml(policies: &[Policy]) -> String {
    policies.iter().map(|policy| format!("---\n{}", document(policy))).collect()
}

/// A line for each peer, and flow style for all that is smaller.
pub fn document(policy: &Policy) -> String {
    let object = object(policy);
    let lines = |indent: &str, value: &Value, keys: &[&str]| -> String {
        let line = |key: &&str| Some(format!("{indent}{key}: {}\n", flow(value.get(key)?)));
        keys.iter().filter_map(line).collect()
    };
    let entry = |indent: &str, lines: String| match lines.trim_start() {
        "" => format!("{indent}- {{}}\n"),
        lines => format!("{indent}- {lines}"),
    };
    let mut text = lines("", &object, &["apiVersion", "kind", "metadata"]) + "spec:\n";
    text += &lines(
        "  ",
        &object["spec"],
        &["tier", "priority", "subject", "podSelector", "policyTypes"],
    );
    for (direction, _, list) in DIRECTIONS.into_iter().filter(|it| !policy.rules[it.0].is_empty()) {
        text += &format!("  {direction}:\n");
        for rule in object["spec"][direction.name()].as_array().into_iter().flatten() {
            let mut fields = lines("      ", rule, &["action"]);
            if let Some(peers) = rule[list].as_array() {
                let keys = [
                    "namespaceSelector",
                    "podSelector",
                    "ipBlock",
                    "namespaces",
                    "pods",
                    "nodes",
                    "networks",
                ];
                fields += &format!("      {list}:\n");
                fields.extend(
                    peers.iter().map(|it| entry("        ", lines("          ", it, &keys))),
                );
            }
            text += &entry("    ", fields + &lines("      ", rule, &["ports", "protocols"]));
        }
    }
    text
}

fn rule(policy: &Policy, rule: &Rule, list: &str) -> Value {
    let mut json = json!({});
    if !policy.is_namespaced() {
        json["action"] = json!(match rule.action {
            Action::Allow => "Accept",
            Action::Deny => "Deny",
            Action::Pass => "Pass",
        });
    }
    if let Some(peers) = &rule.peers {
        json[list] = peers.iter().filter_map(|it| peer(policy, &it.value)).collect();
    }
    if let Some(ports) = &rule.ports {
        let name = if policy.is_namespaced() { "ports" } else { "protocols" };
        json[name] = ports.iter().filter_map(|it| port(policy, &it.value)).collect();
    }
    json
}

fn peer(policy: &Policy, peer: &Peer) -> Option<Value> {
    Some(match peer {
        Peer::Pods(selector) => pods(policy, selector),
        Peer::Cidr { cidr, .. } if !policy.is_namespaced() => {
            json!({"networks": [cidr.to_string()]})
        }
        Peer::Cidr { cidr, except } => {
            let mut block = json!({"cidr": cidr.to_string()});
            if !except.is_empty() {
                block["except"] = except.iter().map(ToString::to_string).collect();
            }
            json!({"ipBlock": block})
        }
        Peer::Nodes(labels) => json!({"nodes": selector(labels)}),
        Peer::Addresses(_) | Peer::OwnNode | Peer::Outside | Peer::All(_) | Peer::Not(_) => {
            return None;
        }
    })
}

fn pods(policy: &Policy, PodSelector { namespaces, pods }: &PodSelector) -> Value {
    let namespaces = match namespaces {
        Namespaces::Named(name) if *name == policy.key.namespace => {
            return json!({"podSelector": selector(pods)});
        }
        Namespaces::Named(name) => json!({"matchLabels": {Namespace::NAME_LABEL: name}}),
        Namespaces::Matching(labels) => selector(labels),
    };
    let both = json!({"namespaceSelector": namespaces, "podSelector": selector(pods)});
    match (policy.is_namespaced(), pods.is_empty()) {
        (true, _) => both,
        (false, true) => json!({"namespaces": namespaces}),
        (false, false) => json!({"pods": both}),
    }
}

fn port(policy: &Policy, entry: &L4) -> Option<Value> {
    Some(match (entry, policy.is_namespaced()) {
        (&L4::Ports { protocol, first, last }, true) => {
            let mut entry = json!({"port": first, "protocol": protocol.name().to_uppercase()});
            if last > first {
                entry["endPort"] = last.into();
            }
            entry
        }
        (&L4::Ports { protocol, first, last }, false) => {
            let port = match last > first {
                true => json!({"range": {"start": first, "end": last}}),
                false => json!({"number": first}),
            };
            json!({protocol.name(): {"destinationPort": port}})
        }
        (L4::Named { name, protocol }, true) => {
            json!({"port": name, "protocol": protocol.as_ref()?.name().to_uppercase()})
        }
        (L4::Named { name, .. }, false) => json!({"destinationNamedPort": name}),
        (L4::From { .. } | L4::Except { .. } | L4::Portless { .. }, _) => return None,
    })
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
            Operator::Text { .. } => unreachable!("no policy is made with a test of text"),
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
