//! Short manifests for the tests of the analysis, and a folder to keep them in.

use std::path::Path;

use serde_json::Value;

use crate::{Run, command};

pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

pub fn object(version: &str, kind: &str, key: &str, metadata: &str, rest: &str) -> String {
    let (namespace, name) = key.split_once('/').unwrap_or(("", key));
    let namespace =
        if namespace.is_empty() { String::new() } else { format!("namespace: {namespace}, ") };
    format!(
        "---\napiVersion: {version}\nkind: {kind}\nmetadata: {{name: {name}, {namespace}{metadata}}}\n{rest}\n"
    )
}

/// A pod with the label `app`, whose port 8080 is named `http`.
pub fn pod(key: &str) -> String {
    pod_with(key, "", "")
}

pub fn pod_with(key: &str, labels: &str, spec: &str) -> String {
    let labels = format!("labels: {{app: {}, {labels}}}", key.rsplit('/').next().unwrap());
    let containers = "containers: [{name: main, ports: [{name: http, containerPort: 8080}]}]";
    object("v1", "Pod", key, &labels, &format!("spec: {{{containers}, {spec}}}"))
}

pub fn policy(key: &str, spec: &str) -> String {
    object("networking.k8s.io/v1", "NetworkPolicy", key, "", &format!("spec: {{{spec}}}"))
}

pub fn admin(name: &str, priority: u16, rules: &str) -> String {
    let spec = format!(
        "spec: {{tier: Admin, priority: {priority}, subject: {{namespaces: {{}}}}, {rules}}}"
    );
    object("policy.networking.k8s.io/v1alpha2", "ClusterNetworkPolicy", name, "", &spec)
}

pub fn service(key: &str, spec: &str) -> String {
    object("v1", "Service", key, "", &format!("spec: {{{spec}}}"))
}

/// `podSelector: {matchLabels: {app: NAME}}`.
pub fn app(name: &str) -> String {
    format!("podSelector: {{matchLabels: {{app: {name}}}}}")
}

pub fn run_in(folder: impl AsRef<Path>, line: &str) -> Run {
    Run::of(
        command(line, "")
            .current_dir(folder.as_ref())
            .env("PATH", std::env::var_os("PATH").unwrap()),
    )
}

pub fn folder(files: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    folder
}

/// Each edge as `FROM > TO: tcp 80-80 …`, sorted.
pub fn edges(list: &Value) -> Vec<String> {
    let line = |edge: &Value| {
        let ports = ["tcp", "udp", "sctp"].into_iter().flat_map(|protocol| {
            let ranges = edge["ports"][protocol].as_array().unwrap().iter();
            ranges.map(move |range| format!(" {protocol} {}-{}", range[0], range[1]))
        });
        let ports =
            String::from_iter(ports).replace(" tcp 1-65535 udp 1-65535 sctp 1-65535", " all");
        format!("{} > {}:{ports}", edge["from"].as_str().unwrap(), edge["to"].as_str().unwrap())
    };
    let mut lines = Vec::from_iter(list.as_array().unwrap().iter().map(line));
    lines.sort();
    lines
}

/// Runs each `console` example of a page in `folder`, and holds it to its output.
pub fn hold_to_docs(page: &str, folder: &str) {
    let examples = Vec::from_iter(page.split("```console\n$ weir ").skip(1));
    assert!(!examples.is_empty());
    for example in examples {
        let (line, shown) = example.split("\n```\n").next().unwrap().split_once('\n').unwrap();
        let run = run_in(Path::new(ROOT).join(folder), line);
        let holds = shown
            .strip_suffix("...")
            .map_or(run.stdout.trim_end() == shown, |start| run.stdout.starts_with(start));
        assert!(holds, "{line}:\n{}{}", run.stdout, run.stderr);
    }
}

/// A redirect from `frontend` to port 8080 of the pods labelled `app=NAME`, for TCP and UDP.
pub fn redirect(key: &str, frontend: &str, name: &str) -> String {
    let ports =
        "[{name: dns, port: '8080', protocol: UDP}, {name: dns-tcp, port: '8080', protocol: TCP}]";
    let backend =
        format!("localEndpointSelector: {{matchLabels: {{app: {name}}}}}, toPorts: {ports}");
    let spec =
        format!("spec: {{redirectFrontend: {{{frontend}}}, redirectBackend: {{{backend}}}}}");
    object("cilium.io/v2", "CiliumLocalRedirectPolicy", key, "", &spec)
}

/// The Service of cluster DNS, and a cache on the node to which it is redirected.
pub fn dns_cache() -> String {
    let ports = "ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53}]";
    let frontend = "serviceMatcher: {serviceName: kube-dns, namespace: kube-system}";
    let cache = pod("kube-system/cache").replace(
        "{name: http, containerPort: 8080}",
        &ports[8..ports.len() - 1].replace("port: 53", "containerPort: 8080"),
    );
    service("kube-system/kube-dns", &format!("selector: {{k8s-app: kube-dns}}, {ports}"))
        + &cache
        + &redirect("kube-system/dns", frontend, "cache")
}

/// Cilium's policy for the pods labelled `app=NAME`, or for all if `name` is empty. A key without a
/// namespace makes it cluster-wide.
pub fn cilium(key: &str, name: &str, rules: &str) -> String {
    let kind =
        if key.contains('/') { "CiliumNetworkPolicy" } else { "CiliumClusterwideNetworkPolicy" };
    let labels =
        if name.is_empty() { String::new() } else { format!("matchLabels: {{app: {name}}}") };
    object(
        "cilium.io/v2",
        kind,
        key,
        "",
        &format!("spec: {{endpointSelector: {{{labels}}}, {rules}}}"),
    )
}

/// Cilium's `toPorts`, with one port of TCP.
pub fn to_port(port: u16) -> String {
    format!("toPorts: [{{ports: [{{port: '{port}', protocol: TCP}}]}}]")
}

/// Calico's policy, which is global if its key has no namespace.
pub fn calico(key: &str, spec: &str) -> String {
    let kind = if key.contains('/') { "NetworkPolicy" } else { "GlobalNetworkPolicy" };
    calico_object(kind, key, "", spec)
}

pub fn calico_object(kind: &str, key: &str, metadata: &str, spec: &str) -> String {
    object("projectcalico.org/v3", kind, key, metadata, &format!("spec: {{{spec}}}"))
}
