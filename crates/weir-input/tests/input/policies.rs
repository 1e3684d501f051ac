//! What policies mean, from their YAML to the verdict. The rows read as the specification.

use weir_model::complete::{Gaps, complete};
use weir_model::policy::{Audited, Question, decide};
use weir_model::trace::{Trace, resolve, trace};
use weir_model::{Cluster, Direction, Key, Query, Settings};

use crate::support::{error, read};

/// `web` and `near` run on node `a`, and `far` and `other/guest` on `b`. `host` is on `a`'s network.
const BASE: &str = include_str!("policies.yaml");

/// A NetworkPolicy of `default`.
fn np(spec: &str) -> String {
    format!(
        "---\n{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: p}},\n spec: {{{spec}}}}}\n"
    )
}

/// Isolates `web`, and lets in what the one rule says.
fn into_web(rule: &str) -> String {
    np(&format!("podSelector: {{matchLabels: {{app: web}}}}, ingress: [{{{rule}}}]"))
}

/// Isolates `near`, and lets out what the one rule says.
fn out_of_near(rule: &str) -> String {
    np(&format!(
        "podSelector: {{matchLabels: {{app: near}}}}, policyTypes: [Egress], egress: [{{{rule}}}]"
    ))
}

/// A cluster-wide policy over every pod.
fn wide(kind: &str, name: &str, spec: &str) -> String {
    let version = if kind == "Cluster" { 2 } else { 1 };
    format!(
        "---\n{{apiVersion: policy.networking.k8s.io/v1alpha{version}, kind: {kind}NetworkPolicy, \
         metadata: {{name: {name}}},\n spec: {{subject: {{namespaces: {{}}}}, {spec}}}}}\n"
    )
}

fn admin_egress(rules: &str) -> String {
    wide("Cluster", "c", &format!("tier: Admin, priority: 1, egress: [{rules}]"))
}

fn cluster(yaml: &str) -> Cluster {
    let manifests = read(format!("{BASE}{yaml}")).unwrap_or_else(|errors| panic!("{yaml}{errors}"));
    complete(manifests.objects, manifests.workloads, Gaps::MakeUp)
}

/// `FROM TO`, where a bare name is of `default`.
fn ask(yaml: &str, flow: &str) -> Trace {
    let full = |end: &str| match end.split(':').next().unwrap() {
        name if name == "node" || name == "svc" || name.contains(['/', '.']) => end.to_owned(),
        _ => format!("default/{end}"),
    };
    let (from, to) = flow.split_once(' ').unwrap();
    let query =
        Query { from: full(from).parse().unwrap(), to: full(to).parse().unwrap(), via: None };
    let cluster = cluster(yaml);
    trace(&cluster, &Settings::default(), &resolve(&cluster, &query).unwrap())
}

/// Each flow begins with `+` if it is allowed, `<` if ingress drops it, and `>` if egress does.
fn holds(rows: &[(&str, String, &str)]) {
    for (case, yaml, flows) in rows {
        for flow in flows.split(", ") {
            let trace = ask(yaml, &flow[1..]);
            let want = match &flow[..1] {
                "+" => ("allow", None),
                "<" => ("drop", Some("ingress-policy")),
                _ => ("drop", Some("egress-policy")),
            };
            let got = (trace.verdict.word(), trace.reason.map(|reason| reason.word()));
            assert_eq!(got, want, "{case}: {flow}\n{:#?}", trace.steps);
        }
    }
}

#[test]
#[rustfmt::skip]
fn a_network_policy_means_what_the_api_says() {
    holds(&[
        ("an empty spec shuts the namespace's ingress", np(""), "<far web:80, +web other/guest:80"),
        ("egress rules alone shut ingress too", np("egress: [{}]"), "<far web:80"),
        ("no egress rule, no egress isolation", np("policyTypes: [], egress: []"), "+web other/guest:80"),
        ("rules of an omitted direction", np("policyTypes: [Ingress], egress: [{ports: [{port: 1}]}]"), "+web other/guest:80"),
        ("egress is told where both deny", np("policyTypes: [Ingress, Egress]"), ">far web:80"),
        ("a null rule is an empty one", np("ingress: [null]"), "+203.0.113.1 web:80"),
        ("a null port is all of TCP", into_web("ports: [null]"), "+far web:9, <far web:9/udp"),
        ("podSelector alone", into_web("from: [{podSelector: {}, namespaceSelector: null}]"), "+far web:80, <other/guest web:80"),
        ("all namespaces are only pods", into_web("from: [{namespaceSelector: {}}]"), "+other/guest web:80, <node:b web:80, <203.0.113.1 web:80"),
        ("both in one peer", into_web("from: [{namespaceSelector: {matchLabels: {team: x}}, podSelector: {matchLabels: {app: far}}}]"), "<far web:80, <other/guest web:80"),
        ("each in its own", into_web("from: [{namespaceSelector: {matchLabels: {team: x}}}, {podSelector: {matchLabels: {app: far}}}]"), "+far web:80, +other/guest web:80, <near web:80"),
        ("an implied namespace has its name", into_web("from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: default}}}]"), "+far web:80"),
        ("no namespace can borrow a name", into_web("from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}}]"), "<other/guest web:80"),
        ("an empty peer is nobody", into_web("from: [{}]"), "<far web:80"),
        ("host bits are cleared", into_web("from: [{ipBlock: {cidr: 203.0.113.77/24}}]"), "+203.0.113.1 web:80"),
        ("an except as wide as its block", into_web("from: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.0.0.0/8]}}]"), "<far web:80"),
        ("a quoted number is a name", into_web("ports: [{port: '80'}]"), "<far web:80"),
        ("a sidecar's port, by name and protocol", into_web("ports: [{port: stats, protocol: UDP}]"), "+far web:9125/udp, <far web:9125"),
        ("an init container's is not", into_web("ports: [{port: setup}]"), "<far web:7000"),
        ("a name means nothing outside", out_of_near("ports: [{port: http}]"), "+near web:8080, >near far:8080, >near 203.0.113.1:8080"),
    ]);
}

#[test]
#[rustfmt::skip]
fn what_the_api_leaves_open_is_settled() {
    let shut = || np("policyTypes: [Ingress]");
    let from_app = |app: &str| into_web(&format!("from: [{{podSelector: {{matchLabels: {{app: {app}}}}}}}]"));
    let from_block = |cidr: &str| into_web(&format!("from: [{{ipBlock: {{cidr: {cidr}}}}}]"));
    let to_block = |cidr: &str| out_of_near(&format!("to: [{{ipBlock: {{cidr: {cidr}}}}}]"));
    let heir = |more: &str| format!(
        "{}---\n{{apiVersion: v1, kind: Pod, metadata: {{name: heir, {more}}}, spec: {{nodeName: b}}, status: {{podIP: 10.244.2.10}}}}",
        from_app("far"),
    );
    holds(&[
        ("a block holds pods and nodes", from_block("0.0.0.0/0"), "+far web:80, +node:b web:80"),
        ("a node reaches its own pod", shut(), "+node:a web:80, +node:a svc:default/web:80, +node:a node:a:30080, +host web:80"),
        ("but not by way of another", shut(), "<node:a node:b:30080, <node:b web:80, <node:b node:a:30080"),
        ("above every tier", wide("Cluster", "c", "tier: Admin, priority: 0, ingress: [{action: Deny, from: [{}]}]"), "+node:a web:80, <node:b web:80"),
        ("SNAT on delivery does not make a client the node", shut(), "<203.0.113.1 node:a:30080"),
        ("the entry node's pod sees the client", from_block("203.0.113.0/24"), "+203.0.113.1 node:a:30080, <203.0.113.1 node:b:30080"),
        ("another node's sees the entry node", from_block("172.18.0.2/32"), "<203.0.113.1 node:a:30080, +203.0.113.1 node:b:30080"),
        ("and no pod behind it", from_app("far"), "+far node:a:30080, <far node:b:30080, +far svc:default/web:80"),
        ("egress applies to the pod's own node", out_of_near("to: [{podSelector: {}}]"), ">near node:a:22, >near host:22"),
        ("a hostNetwork pod is no subject", np("policyTypes: [Ingress, Egress]"), "+other/guest host:80, +host other/guest:80"),
        ("nor a peer", np("ingress: [{from: [{podSelector: {}}]}]"), "<host far:80"),
        ("its own address", np("policyTypes: [Ingress, Egress]"), "+web web:80, +web 127.0.0.1:80"),
        ("to itself through a Service: ingress", from_app("far"), "<web svc:default/web:80"),
        ("egress", np("policyTypes: [Egress]"), ">web svc:default/web:80"),
        ("as its own peer", from_app("web"), "+web svc:default/web:80"),
        ("egress never sees a cluster IP", to_block("10.96.0.0/12"), ">near svc:default/web:80"),
        ("it sees the backend", to_block("10.244.1.10/32"), "+near svc:default/web:80, +near node:a:30080, >near node:b:30080"),
        ("or another node's port, which that node translates", to_block("172.18.0.2/32"), "+near node:b:30080"),
        ("of two pods with one address, the newer", heir("creationTimestamp: '2030-01-01T00:00:00Z'"), "<10.244.2.10 web:80"),
        ("unless it is being deleted", heir("creationTimestamp: '2030-01-01T00:00:00Z', deletionTimestamp: '2030-01-01T00:00:00Z'"), "+10.244.2.10 web:80"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_tiers_decide_in_order() {
    let rule = |action: &str| format!("ingress: [{{action: {action}, from: [{{namespaces: {{}}}}]}}]");
    let cnp = |name, tier, priority, action| wide("Cluster", name, &format!("tier: {tier}, priority: {priority}, {}", rule(action)));
    let anp = |name, priority, action| wide("Admin", name, &format!("priority: {priority}, {}", rule(action)));
    let banp = |action| wide("BaselineAdmin", "default", &rule(action));
    let (yes, no) = ("+far web:80", "<far web:80");
    holds(&[
        ("Accept is final", cnp("a", "Admin", 1, "Accept") + &np(""), yes),
        ("and so is Deny", cnp("a", "Admin", 1, "Deny") + &into_web(""), no),
        ("Pass leaves the whole tier", cnp("a", "Admin", 1, "Pass") + &cnp("b", "Admin", 2, "Deny"), yes),
        ("for NetworkPolicy", cnp("a", "Admin", 1, "Pass") + &np(""), no),
        ("which is final if it isolates", into_web("") + &cnp("a", "Baseline", 1, "Deny"), "+far web:80, <web far:80"),
        ("either way", np("") + &cnp("a", "Baseline", 1, "Accept"), no),
        ("Pass in the Baseline tier allows", cnp("a", "Baseline", 1, "Pass") + &banp("Deny"), yes),
        ("the older baseline is last", cnp("z", "Baseline", 1000, "Deny") + &banp("Allow"), no),
        ("both Admin kinds go by priority", anp("z", 1, "Allow") + &cnp("a", "Admin", 2, "Deny"), yes),
        ("then by name", anp("a", 1, "Deny") + &cnp("b", "Admin", 1, "Accept"), no),
        ("to be a subject does not isolate", cnp("a", "Admin", 1, "Accept"), "+203.0.113.1 web:80"),
        ("networks hold pods", admin_egress("{action: Deny, to: [{networks: [10.244.1.0/24]}]}"), ">far web:80, +web far:80"),
        ("nodes go by label", admin_egress("{action: Deny, to: [{nodes: {matchLabels: {role: edge}}}]}"), ">web node:b:22, >web 198.51.100.2:22, +web node:a:22, +web far:22"),
        ("a range", admin_egress("{action: Deny, to: [{namespaces: {}}], protocols: [{udp: {destinationPort: {range: {start: 5, end: 7}}}}]}"), "+far web:4/udp, >far web:5/udp, >far web:7/udp, +far web:8/udp, +far web:6"),
        ("a name brings its protocol", admin_egress("{action: Deny, to: [{namespaces: {}}], protocols: [{destinationNamedPort: stats}]}"), ">far web:9125/udp, +far web:9125"),
        ("the older ports are TCP", wide("Admin", "a", "priority: 1, egress: [{action: Deny, to: [{namespaces: {}}], ports: [{portNumber: {port: 1}}, {portRange: {start: 3, end: 4}}, {namedPort: http}]}]"), ">far web:1, +far web:1/udp, +far web:2, >far web:4, >far web:8080"),
        ("an unknown peer voids an Accept", admin_egress("{action: Accept, to: [{namespaces: {}}, {domainNames: [a.example]}]}, {action: Deny, to: [{namespaces: {}}]}"), ">far web:80"),
        ("and makes a Pass deny everything", admin_egress("{action: Pass, to: [{planets: {}}], protocols: [{tcp: {destinationPort: {number: 1}}}]}"), ">far web:80, >far 203.0.113.1:53/udp"),
        ("as does an unknown port", admin_egress("{action: Deny, to: [{namespaces: {}}], protocols: [{tcp: {sourcePort: 1}}]}"), ">far 203.0.113.1:53/udp"),
        ("an early draft's selector", admin_egress("{action: Deny, to: [{namespaces: {namespaceSelector: {matchLabels: {team: x}}}}]}"), ">web other/guest:80, +web far:80"),
        ("and its relations", admin_egress("{action: Accept, to: [{namespaces: {sameLabels: [team]}}]}") + &np("policyTypes: [Egress]"), ">far web:80"),
    ]);
}

#[test]
fn only_a_rule_without_ports_matches_another_protocol() {
    for (rule, want) in [("", true), ("ports: [{}]", false), ("ports: [{port: http}]", false)] {
        let cluster = cluster(&into_web(rule));
        let question = Question {
            subject: cluster.pod(&Key::new("default", "web")).unwrap(),
            direction: Direction::Ingress,
            peer: "203.0.113.1".parse().unwrap(),
            peer_pod: None,
            traffic: weir_model::Traffic::Portless(weir_model::Portless::of_protocol(47)),
        };
        assert_eq!(decide(&cluster, &question, Audited::LeftOut).allows(), want, "{rule}");
    }
}

fn steps(yaml: &str, flow: &str) -> String {
    let steps = ask(yaml, flow).steps;
    steps.iter().map(|step| format!("{}: {}\n", step.topic, step.text)).collect()
}

#[test]
#[rustfmt::skip]
fn the_trace_names_what_to_mend() {
    let audited = |yaml: String| yaml.replace("{name: p}", "{name: q, annotations: {weir.dev/audit: 'true'}}");
    let dns_then_web = np("policyTypes: [Egress], egress: [{ports: [{port: 53}]}, {to: [{podSelector: {matchLabels: {app: wbe}}}], ports: [{port: 8080}]}]");
    let tie = |name| wide("Admin", name, "priority: 1, egress: [{action: Deny, to: [{namespaces: {}}]}]");
    for (yaml, flow, words) in [
        (dns_then_web, "near web:8080", "rule 2 of NetworkPolicy default/p comes closest, but:\nnearest: it wants a pod with app=wbe, and default/web has app=web"),
        (into_web("from: [{podSelector: {}}]"), "other/guest web:80", "it means pods in default, and other/guest is in other"),
        (into_web("from: [{namespaceSelector: {matchLabels: {team: y}}}]"), "other/guest web:80", "a namespace with team=y, and other has team=x"),
        (into_web("from: [{podSelector: {}}]"), "node:b web:80", "node b, hostNetwork pods included, needs an ipBlock"),
        (into_web("ports: [{port: 53}]"), "far web:53/udp", "it allows 53/tcp, not 53/udp"),
        (into_web("ports: [{port: http}, {port: https}]"), "far web:80", "http/tcp (8080 on default/web) and https/tcp (which default/web lacks)"),
        (into_web("ports: [{port: 80}]"), "far svc:default/web:80", "80 is the Service's port"),
        (out_of_near("to: [{ipBlock: {cidr: 10.96.0.0/12}}]"), "near svc:default/web:80", "holds the Service's address"),
        (out_of_near("to: [{ipBlock: {cidr: 0.0.0.0/0, except: [203.0.113.0/24]}}]"), "near 203.0.113.1:80", "it excepts 203.0.113.0/24"),
        (into_web("from: [{ipBlock: {cidr: 203.0.113.0/24}}]"), "203.0.113.1 node:b:30080", "its policies see b, not the client"),
        (np("egress: [{}]"), "far web:80", "has no policyTypes, and so shuts ingress"),
        (np("policyTypes: [Ingress], egress: [{}]"), "web other/guest:80", "its policyTypes omit Egress"),
        (tie("a") + &tie("b"), "far web:80", "AdminNetworkPolicy b has the same priority"),
        (audited(np("")), "far web:80", "audit: With the audited policies enforced, ingress would drop it."),
        (audited(into_web("")) + &np(""), "far web:80", "would allow it.\naudit: Ingress rule 1 of NetworkPolicy default/q allows"),
    ] {
        let steps = steps(&yaml, flow);
        assert!(steps.contains(words), "{words}\n{steps}");
    }
    assert!(!steps(&(audited(np("")) + &into_web("")), "far web:80").contains("audit:"));
}

#[test]
#[rustfmt::skip]
fn a_guess_never_decides_in_silence() {
    // Its address is made up within node a's range, and so is its place on that node.
    let loose = "---\n{apiVersion: v1, kind: Pod, metadata: {name: loose}}\n";
    let to = |block: &str| out_of_near(&format!("to: [{{ipBlock: {{{block}}}}}]"));
    for (case, yaml, flow, want) in [
        ("every address", to("cidr: 0.0.0.0/0"), "near loose:80", false),
        ("all of the node's range", to("cidr: 10.244.0.0/16"), "near loose:80", false),
        ("none of it", to("cidr: 0.0.0.0/0, except: [10.0.0.0/8]"), "near loose:80", false),
        ("a part of it", to("cidr: 10.244.1.0/31"), "near loose:80", true),
        ("a hole in it", to("cidr: 0.0.0.0/0, except: [10.244.1.255/32]"), "near loose:80", true),
        ("a selector allows it anyway", out_of_near("to: [{ipBlock: {cidr: 10.244.1.0/25}}, {podSelector: {}}]"), "near loose:80", false),
        ("as a source", into_web("from: [{ipBlock: {cidr: 10.244.1.0/25}}]"), "loose web:80", true),
        ("its node may be any", np(""), "node:a loose:80", true),
        ("which other pods need not mind", np(""), "far loose:80", false),
    ] {
        let steps = steps(&(yaml + loose), flow);
        assert_eq!(steps.contains("made up:"), want, "{case}\n{steps}");
    }
}

#[test]
#[rustfmt::skip]
fn what_has_one_sensible_reading_is_read_with_a_warning() {
    let older = |rule: &str| wide("Admin", "a", &format!("priority: 1, egress: [{rule}]"));
    for (yaml, words) in [
        (into_web("from: [{}]"), "matches nobody"),
        (into_web("form: []"), "unknown field `form`"),
        (into_web("from: [{podSelector: {app: web}}]"), "unknown field `app`"),
        (into_web("ports: [{port: '80'}]"), "is read as a port's name"),
        (into_web("from: [{ipBlock: {cidr: 10.0.0.0/8, except: ['fd00::/8']}}]"), "excepts nothing"),
        (np("podSelector: {matchExpressions: [{key: a, operator: In}]}"), "need `values`"),
        (np("").replace("{name: p}", "{name: p, annotations: {weir.dev/audit: 'on'}}"), "nothing is audited"),
        (admin_egress("{action: Allow, to: [{namespaces: {}}]}"), "read as `Accept`"),
        (admin_egress("{action: Accept, to: [{domainNames: [a.example]}]}"), "`domainNames`, so this rule allows nothing"),
        (admin_egress("{action: Deny}"), "no peer, so this rule denies everything"),
        (older("{action: Deny, to: [{pods: {podSelector: {}}}]}"), "no `namespaceSelector`"),
        (wide("BaselineAdmin", "mine", ""), "it is named `default`"),
    ] {
        let warnings = read(&yaml).unwrap().warnings;
        assert!(matches!(&warnings[..], [one] if one.message.contains(words)), "{words}: {warnings:?}");
    }
}

#[test]
#[rustfmt::skip]
fn what_has_none_is_an_error_with_its_line() {
    for (yaml, words) in [
        (into_web("from: [{ipBlock: {cidr: 10.0.0.0/8}, podSelector: {}}]"), "both `ipBlock` and a selector"),
        (into_web("from: [{ipBlock: {cidr: 10.0.0.1}}]"), "must be a CIDR"),
        (into_web("from: [{ipBlock: {}}]"), "`cidr` is missing"),
        (into_web("ports: [{port: 90, endPort: 80}]"), "from 90 to 65535"),
        (into_web("ports: [{port: http, endPort: 80}]"), "`endPort` needs a number"),
        (into_web("ports: [{port: 0}]"), "from 1 to 65535"),
        (into_web("ports: [{protocol: ICMP}]"), "one of TCP, UDP, SCTP"),
        (np("podSelector: {matchExpressions: [{key: a, operator: Gt}]}"), "one of In, NotIn"),
        (wide("Cluster", "c", "priority: 1"), "`tier` is missing"),
        (wide("Admin", "a", "priority: 1001"), "from 0 to 1000"),
        (wide("Admin", "a", "priority: 1").replace("namespaces: {}", ""), "`subject` must have one of"),
        (admin_egress("{action: Deny, to: [{namespaces: {}, nodes: {}}]}"), "cannot stand together"),
        (admin_egress("{to: [{namespaces: {}}]}"), "`action` is missing"),
    ] {
        let problem = error(&yaml);
        assert!(problem.message.contains(words), "{words}: {problem}");
        assert_eq!(problem.location.line(), Some(3), "{words}");
    }
}
