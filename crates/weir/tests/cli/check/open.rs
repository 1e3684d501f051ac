//! Policies that leave more open than they seem to.

use super::{Case, DNS, into, out_of, to};
use crate::manifests::*;

/// A pod with one port, which has no name.
pub fn listener(key: &str, labels: &str, port: u16) -> String {
    pod_with(key, labels, "")
        .replace("name: http, containerPort: 8080", &format!("containerPort: {port}"))
}

pub fn cases() -> Vec<Case> {
    let all = |name: &str, rest: &str| {
        policy(&format!("shop/{name}"), &format!("podSelector: {{}}, {rest}"))
    };
    let guarded = into("db", &format!("{{from: [{{{}}}]}}", app("web")));
    let lab = |name: &str, selected: &str| policy(&format!("lab/{name}"), &app(selected));
    let node = object("v1", "Node", "a", "", "spec: {podCIDR: 10.9.1.0/24}");
    let block = |cidr: &str| into("web", &format!("{{from: [{{ipBlock: {{cidr: {cidr}}}}}]}}"));
    let internet =
        |except: &str| to(&format!("ipBlock: {{cidr: 0.0.0.0/0, except: [{except}]}}"), "25");
    let private = "10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16";
    let store = listener("lab/db", "", 5432);
    let for_port = |selector: &str, port| {
        policy("lab/p", &format!("{selector}, ingress: [{{ports: [{{port: {port}}}]}}]"))
    };
    vec![
        (
            "allow-all over a policy",
            guarded.clone() + &all("p", "ingress: [{}]"),
            "warning allow-all",
        ),
        ("a lone dash", guarded.clone() + &all("p", "ingress: [null]"), "warning allow-all"),
        (
            "empty lists",
            guarded.clone() + &all("p", "ingress: [{from: [], ports: []}]"),
            "warning allow-all",
        ),
        ("a deny that allows", all("default-deny", "ingress: [{}]"), "warning allow-all"),
        (
            "egress opened in so many words",
            all("deny", "policyTypes: [Egress]")
                + &all("allow-egress", "policyTypes: [Egress], egress: [{}]"),
            "note allow-all",
        ),
        ("an exception to a default deny", all("deny", "ingress: []") + &into("db", "{}"), ""),
        (
            "a deny for one direction",
            all("deny", "ingress: [{from: [{podSelector: {}}]}], egress: [{}]"),
            "",
        ),
        (
            "allow-all the other way",
            guarded.clone() + &all("p", "policyTypes: [Egress], egress: [{}]"),
            "",
        ),
        ("a typo in the subject", into("wed", ""), "warning idle-policy"),
        (
            "another key for the name",
            policy("shop/p", "podSelector: {matchLabels: {app.kubernetes.io/name: web}}"),
            "warning idle-policy",
        ),
        (
            "named after an open workload",
            store.clone() + &lab("db", "postgres"),
            "warning idle-policy",
        ),
        (
            "with an open workload's port",
            store.clone() + &for_port(&app("postgres"), 5432),
            "warning idle-policy",
        ),
        (
            "for a part that is switched off",
            store.clone() + &for_port(&app("cache"), 6379),
            "note idle-policy",
        ),
        ("for a sibling", pod("lab/db-1") + &lab("p", "db-2"), "note idle-policy"),
        (
            "for an operator's pods",
            store.clone()
                + &for_port("podSelector: {matchLabels: {example.com/cluster: pg}}", 5432),
            "note unmatched-selector",
        ),
        (
            "a typo under a default deny",
            store + &lab("p", "dbb") + &policy("lab/deny", "podSelector: {}"),
            "note unmatched-selector",
        ),
        (
            "the one left out",
            pod("shop/api") + &guarded + &into("api", ""),
            "note unprotected-workload",
        ),
        (
            "its policy selects another",
            pod("lab/core")
                + &pod("lab/exporter")
                + &lab("core", "core")
                + &lab("exporter", "core"),
            "warning unprotected-workload",
        ),
        (
            "the one left out serves nothing",
            pod("lab/a")
                + &pod("lab/b")
                + &lab("a", "a")
                + &lab("b", "b")
                + &pod("lab/c").replace("{name: http, containerPort: 8080}", ""),
            "",
        ),
        ("most are left out", pod("shop/api") + &guarded, ""),
        ("inside the pod range", node.clone() + &block("10.9.1.16/28"), "warning pod-range-block"),
        (
            "a pod's own address",
            pod("lab/x") + "status: {podIP: 10.9.1.7}\n" + &block("10.9.1.7/32"),
            "warning pod-range-block",
        ),
        (
            "the node's address among its pods",
            node.clone() + &block("10.9.1.1/32"),
            "note pod-range-block",
        ),
        ("the whole pod range", node.clone() + &block("10.9.0.0/16"), ""),
        ("beside the pod range", node + &block("10.9.2.16/28"), ""),
        ("everywhere", internet(""), "note wide-internet"),
        ("all but the private ranges", internet(private), "note wide-internet"),
        ("only the internet", internet(&format!("{private}, 169.254.0.0/16")), ""),
        ("everywhere in IPv6", to("ipBlock: {cidr: '::/0'}", "25"), "note wide-internet"),
        ("only the IPv6 internet", to("ipBlock: {cidr: '::/0', except: ['fc00::/7']}", "25"), ""),
        (
            "everywhere, and the pods by name",
            out_of(
                "web",
                &format!(
                    "{DNS}, {{to: [{{namespaceSelector: {{}}}}, {{ipBlock: {{cidr: 0.0.0.0/0}}}}], ports: [{{port: 25}}]}}"
                ),
            ),
            "",
        ),
    ]
}

#[test]
fn a_lone_dash_is_pointed_at() {
    let spec = "spec:\n  podSelector: {}\n  ingress:\n    -\n\n  policyTypes: [Ingress]";
    let input = object("networking.k8s.io/v1", "NetworkPolicy", "shop/deny", "", spec);
    assert_eq!(crate::piped("check -f - -o json", &input).json()["findings"][0]["line"], 8);
}
