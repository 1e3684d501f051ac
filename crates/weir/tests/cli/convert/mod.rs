//! `weir convert`, on the policies that people write.

mod accepted;
mod random;

use serde_json::Value;

use crate::manifests::*;
use crate::piped;

const WEB: &str = "fromEndpoints: [{matchLabels: {app: web}}]";
const RANGES: &str = "--cluster-cidr 10.244.0.0/16 --node-cidr 192.168.7.0/24";

fn shop() -> String {
    let db = service("shop/db", "selector: {app: db}, ports: [{port: 80, targetPort: http}]");
    pod("shop/web")
        + &pod("shop/db")
        + &pod_with("kube-system/coredns", "k8s-app: kube-dns", "")
        + &db
}

/// What only a live cluster tells: a node, and the API server.
fn live() -> String {
    let node = "spec: {podCIDR: 10.244.0.0/24}\nstatus: {addresses: [{type: InternalIP, address: 192.168.7.1}]}";
    let slice = "addressType: IPv4\nports: [{name: '', port: 6443}]\nendpoints: [{addresses: [192.168.7.1]}]";
    object("v1", "Node", "a", "", node)
        + &service("default/kubernetes", "ports: [{port: 443}]")
        + &object(
            "discovery.k8s.io/v1",
            "EndpointSlice",
            "default/api",
            "labels: {kubernetes.io/service-name: kubernetes}",
            slice,
        )
}

/// Its name, the flags, the input, the kinds that come out, and what it says: nothing if it is
/// proven, and otherwise `kept` or `doubt` with some of the reason.
type Case = (&'static str, &'static str, String, &'static str, &'static str);

#[rustfmt::skip]
fn cilium_cases() -> Vec<Case> {
    let db = |rules: &str| cilium("shop/p", "db", rules);
    let to = |peers: &str| db(&format!("egress: [{{{peers}}}]"));
    let from = |peers: &str| db(&format!("ingress: [{{{peers}}}]"));
    let dns = "toEndpoints: [{matchLabels: {'k8s:io.kubernetes.pod.namespace': kube-system, k8s-app: kube-dns}}], \
               toPorts: [{ports: [{port: '53', protocol: ANY}], rules: {dns: [{matchPattern: '*'}]}}]";
    let metadata = "egressDeny: [{toCIDR: [169.254.77.1/32]}]";
    let group = object("cilium.io/v2", "CiliumCIDRGroup", "office", "", "spec: {externalCIDRs: [203.0.113.0/24]}");
    let mapped = pod("shop/edge").replace("8080", "8080, hostPort: 80");
    let many = Vec::from_iter((0..700).map(|it| format!("203.{}.{}.1/32", it / 250, it % 250))).join(", ");
    let ports = Vec::from_iter((1..30).map(|it| format!("{{port: '{}'}}", 2 * it))).join(", ");
    vec![
        ("default deny", "", cilium("shop/p", "", "ingress: [{}], egress: [{}]"), "N", ""),
        ("same namespace", "", cilium("shop/p", "", "ingress: [{fromEndpoints: [{}]}]"), "N", ""),
        ("DNS", "", to(dns), "N", ""),
        ("named and whole ports", "", from("toPorts: [{ports: [{port: http}, {port: '0', protocol: UDP}]}]"), "N", ""),
        ("all", "", to("toEntities: [all]"), "N", ""),
        ("world and cluster", "", from("fromEntities: [world, cluster]"), "N", ""),
        ("from the own node", "", from("fromEntities: [host]"), "N", ""),
        ("from the own node, to a hostPort", "", mapped + &cilium("shop/p", "", "ingress: [{fromEntities: [host]}]"), "N", "doubt shop/edge cannot call its own hostPort"),
        ("a name that is taken", "", from(WEB) + &policy("shop/p", &app("web")), "N", ""),
        ("to world", "", to(&format!("toEntities: [world], {}", to_port(443))), "NA", ""),
        ("to a CIDR", "", to("toCIDR: [203.0.113.0/24]"), "NA", ""),
        ("to a CIDR, with ranges", RANGES, to("toCIDRSet: [{cidr: 0.0.0.0/0, except: [10.0.0.0/8, 192.168.0.0/16]}]"), "N", ""),
        ("from a CIDR, with ranges", RANGES, from("fromCIDR: [203.0.113.0/24]"), "N", ""),
        ("to nodes", "", to("toEntities: [host, remote-node]"), "NA", ""),
        ("deny of pods", "", db(&format!("ingress: [{{fromEntities: [all]}}], ingressDeny: [{{{WEB}}}]")), "NA", ""),
        ("deny of an address", "", cilium("p", "", &format!("enableDefaultDeny: {{egress: false}}, {metadata}")), "A", ""),
        ("deny beside world", "", to("toEntities: [world]") + &cilium("shop/q", "", metadata), "NANA", ""),
        ("deny of a CIDR on ingress", RANGES, db("ingress: [{fromEntities: [all]}], ingressDeny: [{fromCIDR: [203.0.113.0/24]}]"), "N", ""),
        ("cluster-wide egress", "", cilium("p", "", &format!("egress: [{{{dns}}}]")), "AB", ""),
        ("past the limits", "", db(&format!("egressDeny: [{{toCIDR: [{many}]}}, {{toEndpoints: [{{}}], toPorts: [{{ports: [{ports}]}}]}}]")), "NAAA", ""),
        ("cluster-wide ingress", "", cilium("p", "", "ingress: [{fromEndpoints: [{}]}]"), "NNBB", "doubt in any other only against pods"),
        ("from a CIDR", "", from("fromCIDR: [203.0.113.0/24]"), "N", "doubt a new node"),
        ("from world", "", live() + &from("fromEntities: [world]"), "N", "doubt a new node"),
        ("from cluster", "", live() + &from("fromEntities: [cluster]"), "N", "doubt today's nodes"),
        ("to the API server", "", live() + &to("toEntities: [kube-apiserver]"), "N", "doubt default/kubernetes"),
        ("to cluster", "", live() + &to("toEntities: [cluster]"), "NA", "doubt default/kubernetes"),
        ("to a Service", "", to("toServices: [{k8sService: {serviceName: db}}]"), "N", "doubt will not follow"),
        ("to a group", "", group + &to("toCIDRSet: [{cidrGroupRef: office}]"), "NA", "doubt CIDR group office"),
        ("from world, unknown pods", "", from("fromEntities: [world]"), "", "kept matches pods too"),
        ("an unknown API server", "", to("toEntities: [kube-apiserver]"), "", "kept does not tell"),
        ("from an unknown cluster", "", from("fromEntities: [cluster]"), "", "kept belong to Cilium's `cluster`"),
        ("to the own node", "", to("toEntities: [host]"), "", "kept own node"),
        ("deny of the own node", "", db("ingressDeny: [{fromEntities: [all]}]"), "", "kept own node"),
        ("ICMP", "", from("icmps: [{fields: [{type: 8}]}]"), "", "kept no protocol but"),
        ("HTTP", "", from("toPorts: [{ports: [{port: '80'}], rules: {http: [{}]}}]") + &cilium("shop/q", "", "ingress: [{}]"), "N", "kept rules.http"),
        ("DNS that names need", "", to(dns) + &cilium("shop/q", "", "egress: [{toFQDNs: [{matchName: a.org}]}]"), "", "kept may learn"),
        ("an account", "", from("fromEndpoints: [{matchLabels: {io.cilium.k8s.policy.serviceaccount: a}}]"), "", "kept service account"),
        ("another cluster", "", from("fromEndpoints: [{matchLabels: {io.cilium.k8s.policy.cluster: far}}]"), "", "kept another cluster"),
        ("invalid", "", to("toCIDR: [203.0.113.1]"), "", "kept refuses the whole"),
    ]
}

#[rustfmt::skip]
fn calico_cases() -> Vec<Case> {
    let db = |spec: &str| calico("shop/p", &format!("selector: app == 'db', {spec}"));
    let by = |action: &str, selector: &str| format!("{{action: {action}, source: {{selector: \"{selector}\"}}}}");
    let (allow, deny) = (by("Allow", "app == 'web'"), by("Deny", "has(app)"));
    let guard = |name: &str, order: u8, rules: &str| calico(name, &format!("tier: guard, order: {order}, types: [Egress], egress: [{rules}]"));
    let tier = calico_object("Tier", "guard", "", "order: 5000");
    let to_dns = "{action: Allow, protocol: UDP, destination: {selector: k8s-app == 'kube-dns', ports: [53]}}";
    let no_net = "{action: Deny, destination: {nets: [203.0.113.0/24]}}";
    vec![
        ("default deny", "", calico("shop/p", "types: [Ingress, Egress]"), "N", ""),
        ("or", "", calico("shop/p", &format!("selector: app == 'db' || has(tier), ingress: [{}]", by("Allow", "app == 'web' || !has(app)"))), "NN", ""),
        ("a last Deny", "", db(&format!("order: 10, ingress: [{allow}, {{action: Deny}}]")), "N", ""),
        ("a last Deny of its own", "", db(&format!("order: 10, ingress: [{allow}]")) + &calico("shop/q", "order: 20, ingress: [{action: Deny}]"), "NN", ""),
        ("order within", "", db(&format!("order: 10, ingress: [{allow}, {deny}, {{action: Allow}}]")), "NA", ""),
        ("order across", "", db(&format!("order: 10, ingress: [{allow}]")) + &calico("shop/q", &format!("order: 20, ingress: [{deny}, {{action: Allow}}]")), "NANA", ""),
        ("a Deny that loses", "", db(&format!("ingress: [{deny}, {{action: Allow, source: {{selector: all()}}}}]")), "N", ""),
        ("notNets", "", db("egress: [{action: Allow, destination: {nets: [0.0.0.0/0], notNets: [10.0.0.0/8]}}]"), "N", ""),
        ("notPorts", "", db("ingress: [{action: Allow, protocol: TCP, destination: {notPorts: [22]}}]"), "N", ""),
        ("a destination on ingress", "", calico("shop/p", "ingress: [{action: Allow, destination: {selector: app == 'db'}}]"), "NN", ""),
        ("global egress", "", calico("p", &format!("namespaceSelector: projectcalico.org/name != 'kube-system', egress: [{to_dns}]")), "AB", ""),
        ("global, for one namespace", "", calico("p", &format!("selector: projectcalico.org/namespace == 'shop', ingress: [{allow}]")), "N", ""),
        ("a tier", "", tier.clone() + &guard("a", 1, no_net) + &guard("b", 2, "{action: Pass}"), "AAA", ""),
        ("a tier that passes", "", tier + &guard("a", 1, &format!("{no_net}, {{action: Pass}}")), "A", ""),
        ("after an administrator's", "", admin("own", 7, "ingress: [{action: Accept, from: [{namespaces: {matchLabels: {a: b}}}]}]") + &db(&format!("order: 1, ingress: [{deny}]")), "NA", ""),
        ("a name to mend", "", calico("shop/A_b", "types: [Ingress]"), "N", ""),
        ("a firewall of nodes", "", calico("p", "selector: has(kubernetes-host), types: [Egress]"), "B", "doubt guards no node"),
        ("Log", "", db("ingress: [{action: Log}, {action: Allow}]"), "N", "doubt cannot log"),
        ("a Service", "", db("egress: [{action: Allow, destination: {services: {name: db}}}]"), "N", "doubt shop/db"),
        ("text", "", db(&format!("ingress: [{}]", by("Allow", "app starts with 'w'"))), "", "kept starts with"),
        ("no label", "", db(&format!("ingress: [{}]", by("Allow", "app == 'a b'"))), "", "kept does not allow"),
        ("staged", "", calico_object("StagedNetworkPolicy", "shop/p", "", ""), "", "kept staged"),
        ("a Deny of addresses over others", "", db("order: 1, ingress: [{action: Deny, source: {nets: [203.0.113.0/24]}}]") + &policy("shop/open", "podSelector: {}, ingress: [{}]"), "", "kept no node and no address"),
    ]
}

fn cases() -> Vec<Case> {
    [cilium_cases(), calico_cases()].concat()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[test]
fn each_policy_is_converted_as_far_as_is_honest() {
    let mut wrong = Vec::new();
    for (case, flags, input, wanted, says) in cases() {
        let run = piped(&format!("convert -f - -o json {flags}"), &(shop() + &input));
        let json = run.json();
        let kind = |it: &Value| it["spec"]["tier"].as_str().unwrap_or("N")[..1].to_owned();
        let kinds = String::from_iter(list(&json["items"]).iter().map(kind));
        let told = |objects: &str, field: &str, word: &str| {
            let remarks = list(&json[objects]).iter().flat_map(|it| list(&it[field]));
            let placed = remarks
                .inspect(|it| assert!(it["line"].is_u64() && it["help"] != "", "{case}: {it}"));
            Vec::from_iter(placed.map(|it| (word.to_owned(), it["message"].to_string())))
        };
        let told = [told("kept", "reasons", "kept"), told("converted", "doubts", "doubt")].concat();
        let is_told = says.split_once(' ').map_or(told.is_empty(), |(word, reason)| {
            told.iter().all(|it| it.0 == word) && told.iter().any(|it| it.1.contains(reason))
        });
        let is_proven = says.is_empty();
        if !is_told
            || (kinds.as_str(), run.code, &json["proven"])
                != (wanted, i32::from(!is_proven), &is_proven.into())
            || !list(&json["diff"]["existing"]).is_empty()
        {
            wrong.push(format!("{case}: {kinds} {} {told:?} {}", run.code, json["diff"]));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn weir_diff_finds_no_difference_in_what_is_proven() {
    let proven =
        Vec::from_iter(cases().into_iter().filter(|it| it.1.is_empty() && it.4.is_empty()));
    for (case, _, input, ..) in proven {
        let run = piped("convert -f -", &(shop() + &input));
        assert!(run.code == 0 && run.stdout.starts_with("# Proven"), "{case}: {run:?}");
        let stays =
            |it: &&str| !it.contains("cilium.io/v2") && !it.contains("projectcalico.org/v3");
        let rest = Vec::from_iter(input.split("---\n").filter(stays)).join("---\n");
        let (old, new) = (shop() + &input, shop() + &rest + &run.stdout);
        let diff =
            run_in(folder(&[("old.yaml", &old), ("new.yaml", &new)]), "diff old.yaml new.yaml");
        assert_eq!(diff.code, 0, "{case}: {diff:?}");
    }
}

#[test]
fn a_new_namespace_is_shut_to_the_pods_that_it_was_shut_to() {
    let from_web = "ingress: [{action: Allow, source: {selector: app == 'web'}}]";
    let not_system = "namespaceSelector: projectcalico.org/name != 'kube-system'";
    for policies in [
        cilium("deny", "", "ingress: [{}]") + &cilium("web", "", &format!("ingress: [{{{WEB}}}]")),
        calico("a-deny", &format!("{not_system}, types: [Ingress]"))
            + &calico("web", &format!("{not_system}, {from_web}")),
    ] {
        let converted = piped("convert -f -", &(shop() + &policies)).stdout;
        for (from, to) in
            ["shop/web", "shop/db"].map(|it| ["new/api", "shop/web"].map(|to| (it, to))).concat()
        {
            let verdict = |policies: &str| {
                let line = format!("explain -f - -o json --from {from} --to {to}:8080");
                piped(&line, &(shop() + &pod("new/api") + policies)).json()["verdict"].clone()
            };
            let wanted = if from == "shop/web" { "allow" } else { "drop" };
            assert_eq!(
                [verdict(&policies), verdict(&converted)],
                [wanted; 2],
                "{from} {to}\n{converted}"
            );
        }
    }
}

#[test]
fn beside_host_endpoints_a_global_policy_is_in_doubt_unless_it_needs_a_namespace() {
    let host = calico_object(
        "HostEndpoint",
        "a",
        "labels: {role: worker}",
        "node: a, interfaceName: eth0",
    );
    for (subject, doubts) in
        [("selector: role == 'worker'", 1), ("namespaceSelector: has(team)", 0)]
    {
        let input = host.clone() + &calico("p", &format!("{subject}, types: [Egress]"));
        let json = piped("convert -f - -o json", &input).json();
        assert_eq!(list(&json["converted"][0]["doubts"]).len(), doubts, "{json}");
    }
}

#[test]
fn a_pass_that_would_hide_later_policies_is_noted() {
    let run = piped("convert -f -", &cilium("shop/p", "", "egress: [{toEntities: [world]}]"));
    assert!(run.code == 0 && run.stdout.contains("# Note: what a `Pass` matches"), "{run:?}");
}

#[test]
fn kubernetes_own_policies_cannot_be_left_out() {
    piped("convert -f - --policy-kinds cilium", "").refused(&["must include kubernetes"]);
}

#[test]
fn nothing_is_proven_while_a_policy_is_left_out() {
    let unread = object("crd.antrea.io/v1beta1", "NetworkPolicy", "shop/other", "", "spec: {}");
    let input = shop() + &cilium("shop/p", "", "ingress: [{}]") + &unread;
    let run = piped("convert -f -", &input);
    assert!(run.code == 1 && run.stdout.starts_with("# Not proven"), "{run:?}");
    assert_eq!(piped("convert -f - --accept all", &input).code, 0);
}

#[test]
fn a_users_text_stays_text() {
    let name = r##""a\u2028kind: Secret # }""##;
    let input =
        cilium("shop/p", "'no'", "ingress: [{fromEndpoints: [{matchLabels: {'1': '0x1'}}]}]");
    let run = piped("convert -f -", &input.replace("name: p", &format!("name: {name}")));
    assert!(!(run.stdout.clone() + &run.stderr).contains('\u{2028}'), "{run:?}");
    let [policy] = &weir_testkit::documents(&run.stdout).unwrap()[..] else { panic!("{run:?}") };
    assert_eq!(policy["spec"]["podSelector"]["matchLabels"]["app"], "no");
    assert_eq!(policy["spec"]["ingress"][0]["from"][0]["podSelector"]["matchLabels"]["1"], "0x1");
}

#[test]
fn the_manual_shows_what_it_prints() {
    hold_to_docs(include_str!("../../../../../docs/reference/convert.md"), "examples");
}
