//! The traps of Cilium's and Calico's policies, and what the other checks make of those kinds.

use super::{Case, base, into};
use crate::manifests::*;
use crate::piped;

const WEB: &str = "fromEndpoints: [{matchLabels: {app: web}}]";
const DNS_PODS: &str =
    "toEndpoints: [{matchLabels: {io.kubernetes.pod.namespace: kube-system, k8s-app: kube-dns}}]";

fn dns(rules: &str) -> String {
    format!("{{{DNS_PODS}, toPorts: [{{ports: [{{port: '53'}}], {rules}}}]}}")
}

fn db(rules: &str) -> String {
    cilium("shop/p", "db", rules)
}

/// Cilium's policy for `shop/web`, with DNS and one more egress rule.
fn out(rule: &str) -> String {
    cilium("shop/out", "web", &format!("egress: [{}, {{{rule}}}]", dns("")))
}

pub fn cases() -> Vec<Case> {
    [cilium_cases(), calico_cases()].concat()
}

#[rustfmt::skip]
fn cilium_cases() -> Vec<Case> {
    let allowed = db(&format!("ingress: [{{{WEB}}}]"));
    let node = object("v1", "Node", "a", "", "spec: {podCIDR: 10.9.1.0/24}\nstatus: {addresses: [{type: InternalIP, address: 192.168.7.1}]}");
    let block = |block: &str| into("web", &format!("{{from: [{{ipBlock: {{{block}}}}}]}}"));
    let names = out("toFQDNs: [{matchName: example.org}]");
    let any_name = dns("rules: {dns: [{matchPattern: '*'}]}");
    let port = to_port(8080);
    vec![
        ("an ordinary policy", allowed.clone() + &out("toEndpoints: [{}]"), ""),
        ("the usual default deny", cilium("shop/p", "web", "ingress: [{}]"), ""),
        ("a default deny by a deny rule", cilium("shop/p", "web", "ingressDeny: [{}]"), ""),
        ("a default deny by no peers", cilium("shop/p", "web", "ingress: [{fromEndpoints: []}]"), ""),
        ("allow-all that denies", cilium("shop/allow-all", "web", "ingress: [{}]"), "warning empty-rule"),
        ("allow-all in earnest", allowed.clone() + &cilium("shop/allow-all", "", "ingress: [{fromEntities: [all]}]"), "note redundant-rule"),
        ("a deny of nothing", db(&format!("ingress: [{{{WEB}}}], ingressDeny: [{{}}]")), "warning empty-rule"),
        ("no peers beside ports", db(&format!("ingress: [{{fromEndpoints: [], {port}}}]")), "warning empty-rule, warning service-unreachable"),
        ("no ports", db(&format!("ingress: [{{{WEB}, toPorts: [{{}}]}}]")), "warning empty-rule, warning service-unreachable"),
        ("an empty list", db(&format!("ingress: [], egress: [{}]", dns(""))), "warning empty-rule"),
        ("an empty list under a default deny", db(&format!("ingress: [], egress: [{}]", dns(""))) + &policy("shop/deny", "podSelector: {}") + &into("db", "{ports: [{port: 8080}]}"), ""),
        ("no rule", db("ingress: []"), "error invalid-policy"),
        ("two kinds of peer", db(&format!("ingress: [{{{WEB}}}, {{{WEB}, fromEntities: [world]}}]")), "error invalid-policy"),
        ("a bare address", out("toCIDR: [203.0.113.1]"), "error invalid-policy"),
        ("HTTP", db(&format!("ingress: [{{{WEB}}}, {{toPorts: [{{ports: [{{port: '8080'}}], rules: {{http: [{{}}]}}}}]}}]")), "warning not-enforced"),
        ("Cilium's Envoy", db(&format!("ingress: [{{{WEB}}}, {{fromEntities: [ingress]}}]")), "warning not-enforced"),
        ("on nodes", object("cilium.io/v2", "CiliumClusterwideNetworkPolicy", "p", "", "spec: {nodeSelector: {}, ingress: [{}]}"), "warning not-enforced"),
        ("an ignored label", db(&format!("ingress: [{{{WEB}}}, {{fromEndpoints: [{{matchLabels: {{pod-template-hash: a}}}}]}}]")), "warning ineffective-field"),
        ("names without DNS", names.clone(), "warning names-without-dns, warning not-enforced"),
        ("names with DNS", names.clone() + &cilium("shop/dns", "", &format!("egress: [{any_name}]")), "note redundant-rule, warning not-enforced"),
        ("names with others' DNS", names + &db(&format!("egress: [{any_name}]")), "warning names-without-dns, warning not-enforced"),
        ("deny alone", cilium("shop/p", "web", "ingressDeny: [{fromEntities: [world]}]"), "warning deny-isolates"),
        ("deny that does not isolate", db("enableDefaultDeny: {ingress: false}, ingressDeny: [{fromEntities: [world]}]"), ""),
        ("deny beside an allow", allowed.clone() + &cilium("shop/q", "db", "ingressDeny: [{fromEntities: [world]}]"), "note unprotected-workload"),
        ("deny of the own node", db(&format!("ingress: [{{{WEB}}}], ingressDeny: [{{fromEntities: [host]}}]")), "warning probes-denied"),
        ("deny of another port", db(&format!("ingress: [{{{WEB}}}], ingressDeny: [{{{}}}]", to_port(22))), "note probes-denied"),
        ("a CIDR of pods", node.clone() + &out("toCIDR: [10.9.1.0/24]"), "warning cidr-misses-cluster"),
        ("a CIDR of a node", node.clone() + &out("toCIDR: [192.168.7.1/32]"), "warning cidr-misses-cluster"),
        ("a CIDR around pods", node.clone() + &out("toCIDR: [10.0.0.0/8]"), "note cidr-misses-cluster"),
        ("a CIDR outside", node.clone() + &out("toCIDRSet: [{cidr: 0.0.0.0/0, except: [172.16.0.0/12]}]"), ""),
        ("an ipBlock with pods", node.clone() + &allowed + &block("cidr: 10.0.0.0/8"), "warning wider-ip-block"),
        ("an ipBlock without", node.clone() + &allowed + &block("cidr: 10.0.0.0/8, except: [10.9.0.0/16]"), ""),
        ("an ipBlock without Cilium", node + &block("cidr: 10.0.0.0/8"), ""),
        ("a missing Service", out("toServices: [{k8sService: {serviceName: bd, namespace: shop}}]"), "warning missing-reference"),
        ("a Service elsewhere", out("toServices: [{k8sService: {serviceName: db, namespace: far}}]"), "note missing-reference"),
        ("a Service", out("toServices: [{k8sService: {serviceName: db, namespace: shop}}]"), ""),
        ("a missing group", out("toCIDRSet: [{cidrGroupRef: office}]"), "note missing-reference"),
        ("both vendors", allowed + &calico("shop/q", "selector: app == 'web'"), "warning mixed-vendors"),
        ("no DNS in Cilium's", cilium("shop/p", "web", "egress: [{toEntities: [world]}]"), "error dns-blocked"),
        ("no egress in Cilium's", cilium("shop/p", "web", "egress: [{}]"), "note dns-blocked"),
        ("DNS for some names", cilium("shop/p", "web", &format!("egress: [{}]", dns("rules: {dns: [{matchName: a.org}]}"))), "note dns-blocked, warning not-enforced"),
        ("a stray dash in Cilium's", db(&format!("ingress: [{{{WEB}}}, {{{port}}}]")), "warning split-rule"),
        ("a misspelt subject", cilium("shop/p", "wed", "ingress: [{}]"), "warning idle-policy"),
    ]
}

#[rustfmt::skip]
fn calico_cases() -> Vec<Case> {
    let db = |spec: &str| calico("shop/p", &format!("selector: app == 'db', {spec}"));
    let deny = "{action: Deny, source: {selector: app == 'web'}}";
    let open = into("db", &format!("{{from: [{{{}}}]}}", app("web")));
    let set = calico_object("NetworkSet", "shop/office", "labels: {site: office}", "nets: [203.0.113.0/24]");
    let all_out = "selector: app == 'web', egress: [{action: Allow}]";
    let stored = |text: String| text.replace("projectcalico.org/v3", "crd.projectcalico.org/v1");
    let shut = |scope: &str| calico("p", &format!("{scope}, types: [Ingress], ingress: [{{action: Allow, notProtocol: SCTP}}]"));
    vec![
        ("Deny alone", calico("shop/p", "selector: app == 'web', ingress: [{action: Deny, source: {selector: app == 'db'}}]"), "warning deny-isolates"),
        ("Deny, then Allow", db(&format!("ingress: [{deny}, {{action: Allow}}]")), ""),
        ("Deny of all", calico("shop/p", "selector: app == 'web', ingress: [{action: Deny}]"), ""),
        ("Deny without order", open.clone() + &db(&format!("ingress: [{deny}]")), "note unprotected-workload, warning deny-loses"),
        ("Deny of others without order", open.clone() + &db("ingress: [{action: Deny, source: {selector: app == 'db'}}]"), "note unprotected-workload"),
        ("last Deny without order", open + &db("ingress: [{action: Deny}]"), "note unprotected-workload"),
        ("egress alone", calico("shop/p", all_out), "note implied-types"),
        ("egress alone, as stored", stored(calico("shop/p", all_out)), "warning implied-types"),
        ("egress alone, and said", stored(calico("shop/p", &format!("types: [Egress], {all_out}"))), ""),
        ("rules beyond types", calico("shop/p", &format!("types: [Ingress], {all_out}")), "warning ineffective-field"),
        ("Log", db("ingress: [{action: Log}, {action: Allow}]"), "note not-enforced"),
        ("a port without a protocol", db("ingress: [{action: Allow, destination: {ports: [80]}}, {action: Allow}]"), "error invalid-policy"),
        ("a missing tier", db("tier: gone, ingress: [{action: Allow}]"), "warning missing-reference"),
        ("a set", set + &db("ingress: [{action: Allow, source: {selector: site == 'office'}}]"), ""),
        ("a missing set", db("ingress: [{action: Allow, source: {namespaceSelector: global(), selector: has(site)}}, {action: Allow, protocol: TCP}]"), "note missing-reference"),
        ("every namespace", shut("selector: all()"), "warning selects-system"),
        ("all but kube-system", shut("namespaceSelector: projectcalico.org/name != 'kube-system'"), ""),
        ("some pods anywhere", shut("selector: app == 'db'"), ""),
    ]
}

#[test]
fn a_caveat_is_said_once_and_can_be_silenced() {
    let policy = out("toCIDR: [203.0.113.1]");
    let run = piped("check -f -", &(base() + &policy));
    assert_eq!(
        (run.stdout.matches("no prefix length").count(), run.stderr.as_str()),
        (1, ""),
        "{run:?}"
    );
    let silenced = super::annotated(policy, "weir.dev/ignore: invalid-policy");
    let run = piped("check -f -", &(base() + &silenced));
    assert_eq!((run.code, run.stderr.as_str()), (0, ""), "{run:?}");
}
