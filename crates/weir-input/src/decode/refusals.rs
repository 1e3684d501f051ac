//! What the API server would refuse in an object that Weir can read all the same.

use std::collections::HashSet;

use super::context::Result;
use super::field::Field;
use super::kubernetes::policy::selector;
use crate::problem::quoted;

/// Warns of each. The object has been decoded, so an error here is in a part that decides nothing.
pub(super) fn check(kind: &str, object: Field<'_>) -> Result<()> {
    let (metadata, spec) = (object.get("metadata"), object.get("spec"));
    dns_label(metadata.get("namespace"));
    labels(metadata.get("labels"));
    match kind {
        "Namespace" => dns_label(metadata.get("name")),
        "Service" => service(metadata, spec)?,
        "NetworkPolicy" => network_policy(spec)?,
        "Pod" => containers(spec)?,
        "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" => workload(spec)?,
        _ => {}
    }
    Ok(())
}

fn refuse(field: Field<'_>, what: String, help: &str) {
    field.warn(format!("the API server would refuse {what}"), help);
}

fn is_word(text: &str, longest: usize, inner: impl Fn(char) -> bool) -> bool {
    let is_end = |c: char| c.is_ascii_alphanumeric();
    text.len() <= longest
        && text.starts_with(is_end)
        && text.ends_with(is_end)
        && text.chars().all(inner)
}

fn is_lower(c: char) -> bool {
    c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-'
}

fn is_label_part(text: &str) -> bool {
    is_word(text, 63, |c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// Only what a name of any other kind may have and this one may not.
fn dns_label(field: Field<'_>) {
    if let Some(name) = field.peek().filter(|it| it.contains('.') || it.len() > 63) {
        refuse(
            field,
            format!("the name {}", quoted(name)),
            "use at most 63 characters, and no dot",
        );
    }
}

fn label_key(field: Field<'_>, key: &str) {
    let is_domain =
        |it: &str| it.len() <= 253 && it.split('.').all(|it| is_word(it, 253, is_lower));
    let (prefix, name) = key.split_once('/').map_or((None, key), |it| (Some(it.0), it.1));
    let is_valid = prefix.is_none_or(is_domain) && is_label_part(name);
    if !is_valid && !key.contains("${") {
        let help = "write NAME or DOMAIN/NAME, with at most 63 letters, digits and `-_.` in NAME";
        refuse(field, format!("the label key {}", quoted(key)), help);
    }
}

fn label_value(field: Field<'_>) {
    if let Some(value) = field.peek().filter(|it| !is_label_part(it)) {
        let help = "use at most 63 letters, digits and `-_.`, with a letter or digit at each end";
        refuse(field, format!("the label value {}", quoted(value)), help);
    }
}

fn labels(map: Field<'_>) {
    map.for_each_pair(|key, value| {
        label_key(value, key);
        label_value(value);
    });
}

fn label_selector(field: Field<'_>) -> Result<()> {
    labels(field.get("matchLabels"));
    for entry in field.get("matchExpressions").list()? {
        entry.get("key").peek().inspect(|key| label_key(entry.get("key"), key));
        entry.get("values").list()?.for_each(label_value);
    }
    Ok(())
}

/// A name of digits alone has its own warning.
fn port_name(field: Field<'_>) {
    let is_valid = |name: &str| is_word(name, 15, is_lower) && !name.contains("--");
    let name = field.peek().filter(|it| field.is_text() && it.contains(char::is_alphabetic));
    if let Some(name) = name.filter(|name| !is_valid(name)) {
        let help = "use at most 15 lower-case letters, digits and single dashes";
        refuse(field, format!("the port name {}", quoted(name)), help);
    }
}

fn network_policy(spec: Field<'_>) -> Result<()> {
    label_selector(spec.get("podSelector"))?;
    if spec.get("policyTypes").list()?.count() > 2 {
        refuse(spec.get("policyTypes"), "more than two `policyTypes`".into(), "list each once");
    }
    for (direction, peers) in [("ingress", "from"), ("egress", "to")] {
        for rule in spec.get(direction).list()? {
            rule.get("ports").list()?.for_each(|port| port_name(port.get("port")));
            for peer in rule.get(peers).list()? {
                label_selector(peer.get("podSelector"))?;
                label_selector(peer.get("namespaceSelector"))?;
            }
        }
    }
    Ok(())
}

fn service(metadata: Field<'_>, spec: Field<'_>) -> Result<()> {
    dns_label(metadata.get("name"));
    labels(spec.get("selector"));
    let kind = spec.get("type").peek().unwrap_or("ClusterIP");
    let first_ip = spec.get("clusterIPs").list()?.next().unwrap_or(spec.get("clusterIP"));
    let is_headless = first_ip.peek() == Some("None");
    let ports = Vec::from_iter(spec.get("ports").list()?);
    if ports.is_empty() && !is_headless && kind != "ExternalName" {
        refuse(spec, "a Service with no `ports`".into(), "add one, or set `clusterIP: None`");
    }
    if is_headless && matches!(kind, "NodePort" | "LoadBalancer") {
        refuse(first_ip, format!("a headless Service of type {kind}"), "remove one of the two");
    }
    let (mut names, mut numbers) = (HashSet::new(), HashSet::new());
    for &port in &ports {
        match port.get("name").peek() {
            None if ports.len() > 1 => {
                refuse(port, "a port with no name beside others".into(), "give each port a name");
            }
            Some(name) if !is_word(name, 63, is_lower) || !names.insert(name) => {
                let help = "give each port its own name, of lower-case letters, digits and `-`";
                refuse(port.get("name"), format!("the port name {}", quoted(name)), help);
            }
            _ => {}
        }
        if !numbers.insert((port.get("port").peek(), port.get("protocol").peek().unwrap_or("TCP")))
        {
            refuse(port, "the same port and protocol twice".into(), "remove one");
        }
        port_name(port.get("targetPort"));
        if kind == "ClusterIP" && port.get("nodePort").peek().is_some_and(|it| it != "0") {
            let help = "set `type: NodePort`, or remove it";
            refuse(port.get("nodePort"), "a `nodePort` on a ClusterIP Service".into(), help);
        }
    }
    Ok(())
}

fn containers(spec: Field<'_>) -> Result<()> {
    for container in spec.get("containers").list()? {
        let mut names = HashSet::new();
        for name in container.get("ports").list()?.map(|port| port.get("name")) {
            port_name(name);
            if let Some(text) = name.peek().filter(|&it| !names.insert(it)) {
                refuse(name, format!("two ports named {}", quoted(text)), "rename one");
            }
        }
    }
    Ok(())
}

fn workload(spec: Field<'_>) -> Result<()> {
    let (field, template) = (spec.get("selector"), spec.get("template"));
    let own = template.get("metadata").get("labels");
    labels(own);
    containers(template.get("spec"))?;
    if !template.is_present() {
        return Ok(());
    }
    let (wanted, own) = (field.quietly(selector)?, own.quietly(Field::labels)?);
    if !field.is_present() {
        let help = "add `selector.matchLabels`, with labels of the pod template";
        refuse(field, "a workload with no `selector`".into(), help);
    } else if !wanted.matches(&own) {
        let help = "give the pod template every label that the selector asks for";
        refuse(field, "a `selector` that does not match the pod template's labels".into(), help);
    }
    Ok(())
}
