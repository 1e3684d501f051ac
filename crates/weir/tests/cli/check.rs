//! Each check, with the mistake and with its nearest innocent neighbour.

mod callers;
mod open;
mod repeats;
mod resolvers;
mod scale;
mod selection;
mod traps;
mod vendors;

use std::collections::BTreeSet;

use weir_analysis::check::Check;

use crate::manifests::*;
use crate::{Run, command, piped};

const DNS: &str = "{ports: [{port: 53, protocol: UDP}, {port: 53}]}";

/// `shop/web` and `shop/db`, with a Service that leads from 80 to db's 8080, and the API server.
fn base() -> String {
    let slice = "addressType: IPv4\nports: [{name: '', port: 6443}]\nendpoints: [{addresses: [192.168.50.10]}]";
    [
        pod("shop/web"),
        pod("shop/db"),
        pod_with("kube-system/coredns", "k8s-app: kube-dns", "")
            .replace("8080", "53, protocol: UDP"),
        service(
            "shop/db",
            "clusterIP: 10.96.1.1, selector: {app: db}, ports: [{port: 80, targetPort: 8080}]",
        ),
        service("default/kubernetes", "clusterIP: 10.96.0.1, ports: [{port: 443}]"),
        object(
            "discovery.k8s.io/v1",
            "EndpointSlice",
            "default/api",
            "labels: {kubernetes.io/service-name: kubernetes}",
            slice,
        ),
    ]
    .concat()
}

fn out_of(name: &str, rules: &str) -> String {
    policy(
        &format!("shop/from-{name}"),
        &format!("{}, policyTypes: [Egress], egress: [{rules}]", app(name)),
    )
}

fn into(name: &str, rules: &str) -> String {
    policy(&format!("shop/to-{name}"), &format!("{}, ingress: [{rules}]", app(name)))
}

fn to(peer: &str, port: &str) -> String {
    out_of("web", &format!("{DNS}, {{to: [{{{peer}}}], ports: [{{port: {port}}}]}}"))
}

fn balancer(spec: &str, ingress: &str) -> String {
    let spec = format!("type: LoadBalancer, loadBalancerSourceRanges: [192.0.2.0/24], {spec}");
    service("shop/front", &spec) + &format!("status: {{loadBalancer: {{ingress: [{ingress}]}}}}\n")
}

fn annotated(object: String, annotation: &str) -> String {
    object.replacen(
        "namespace: shop,",
        &format!("namespace: shop, annotations: {{{annotation}}}"),
        1,
    )
}

/// Its name, what it adds to [`base`], and the findings, sorted.
type Case = (&'static str, String, &'static str);

fn cases() -> Vec<Case> {
    [
        policy_cases(),
        open::cases(),
        selection::cases(),
        callers::cases(),
        traps::cases(),
        vendors::cases(),
    ]
    .concat()
}

fn policy_cases() -> Vec<Case> {
    let (web, db) = (app("web"), app("db"));
    let system = "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}";
    let kube_dns = "podSelector: {matchLabels: {k8s-app: kube-dns}}";
    let to_db = format!("{{to: [{{{db}}}], ports: [{{port: 8080}}]}}");
    let dns_pods = format!(
        "{{to: [{{{system}, {kube_dns}}}], ports: [{{port: 53, protocol: UDP}}, {{port: 53}}]}}"
    );
    let from_web = format!("{{from: [{{{web}}}]}}");
    let [accept, deny] = ["Accept", "Deny"]
        .map(|action| format!("{{action: {action}, to: [{{networks: [192.0.2.0/24]}}]}}"));
    let operated = policy(
        "shop/pg",
        &format!(
            "podSelector: {{matchLabels: {{cluster: pg}}}}, policyTypes: [Egress], egress: [{to_db}]"
        ),
    );
    let plain = "ports: [{port: 80}]";
    let on_host = pod_with("shop/agent", "", "hostNetwork: true");
    vec![
        ("no policy", String::new(), ""),
        ("no DNS", out_of("web", &to_db), "error dns-blocked"),
        ("DNS over TCP only", out_of("web", "{ports: [{port: 53}]}"), "error dns-blocked"),
        (
            "DNS over UDP only",
            out_of("web", "{ports: [{port: 53, protocol: UDP}]}"),
            "warning dns-blocked",
        ),
        (
            "DNS by another policy",
            out_of("web", &to_db)
                + &policy(
                    "shop/dns",
                    &format!("podSelector: {{}}, policyTypes: [Egress], egress: [{DNS}]"),
                ),
            "",
        ),
        ("DNS is redirected", dns_cache() + &out_of("web", DNS), "error dns-blocked"),
        (
            "the redirect is allowed",
            dns_cache() + &out_of("web", &format!("{{to: [{{{system}, {}}}]}}", app("cache"))),
            "",
        ),
        (
            "redirect of a cluster IP",
            redirect(
                "shop/thief",
                "addressMatcher: {ip: 10.96.0.1, toPorts: [{name: dns-tcp, port: '443', protocol: TCP}]}",
                "web",
            ),
            "error redirect-rejected",
        ),
        ("DNS refuses", policy("kube-system/shut", "podSelector: {}"), "error dns-blocked"),
        (
            "DNS denied above",
            admin("a", 1, "egress: [{action: Deny, to: [{namespaces: {}}]}]"),
            "error dns-blocked",
        ),
        ("no egress at all", out_of("web", ""), "note dns-blocked"),
        (
            "a resolver of its own",
            out_of(
                "web",
                "{to: [{ipBlock: {cidr: 192.0.2.53/32}}], ports: [{port: 53, protocol: UDP}]}",
            ),
            "note dns-blocked",
        ),
        (
            "pods that the input lacks",
            operated.clone(),
            "error dns-blocked, note unmatched-selector",
        ),
        (
            "they may opt in to DNS",
            operated
                + &policy(
                    "shop/dns",
                    &format!(
                        "podSelector: {{matchLabels: {{dns: wanted}}}}, policyTypes: [Egress], egress: [{DNS}]"
                    ),
                ),
            "note dns-blocked, note unmatched-selector, note unmatched-selector",
        ),
        (
            "the node's resolver",
            pod_with("shop/own", "", "dnsPolicy: Default") + &out_of("own", &to_db),
            "",
        ),
        ("audited", annotated(out_of("web", &to_db), "weir.dev/audit: 'true'"), ""),
        (
            "silenced",
            annotated(out_of("web", &to_db), "weir.dev/ignore: 'split-peer, dns-blocked'"),
            "",
        ),
        (
            "silenced amiss",
            annotated(out_of("web", DNS), "weir.dev/ignore: dns"),
            "note unknown-check",
        ),
        (
            "split peer",
            out_of("web", &format!("{{to: [{{{system}}}, {{{kube_dns}}}]}}")),
            "warning split-peer",
        ),
        (
            "split the other way",
            out_of("web", &format!("{{to: [{{{kube_dns}}}, {{{system}}}]}}")),
            "warning split-peer",
        ),
        ("two peers", out_of("web", &format!("{{to: [{{{system}}}, {{{db}}}]}}")), ""),
        (
            "split rule",
            into("db", &format!("{from_web}, {{ports: [{{port: 8080}}]}}")),
            "warning split-rule",
        ),
        (
            "split with the Service's port",
            out_of(
                "web",
                &format!(
                    "{{ports: [{{port: 80}}, {{port: 8080}}]}}, {{to: [{{{db}}}]}}, {dns_pods}"
                ),
            ),
            "warning split-rule",
        ),
        (
            "only the Service's port, which may be the internet's",
            out_of("web", &format!("{{ports: [{{port: 80}}]}}, {{to: [{{{db}}}]}}, {dns_pods}")),
            "note split-rule",
        ),
        (
            "a port, then its own replicas",
            into("db", &format!("{{ports: [{{port: 8080}}]}}, {{from: [{{{db}}}]}}")),
            "",
        ),
        (
            "the DNS pods, then a port",
            out_of(
                "web",
                &format!("{{to: [{{{system}, {kube_dns}}}]}}, {{ports: [{{port: 8080}}]}}"),
            ),
            "",
        ),
        (
            "one of two Services is meant",
            open::listener("shop/a", "tier: t", 8443)
                + &open::listener("shop/b", "tier: t", 6443)
                + &service("shop/a", "selector: {app: a}, ports: [{port: 444, targetPort: 8443}]")
                + &service("shop/b", "selector: {app: b}, ports: [{port: 444, targetPort: 6443}]")
                + &to("podSelector: {matchLabels: {tier: t}}", "444}, {port: 6443"),
            "",
        ),
        (
            "the API's ports, then the neighbours and DNS",
            out_of(
                "web",
                &format!(
                    "{{ports: [{{port: 80}}, {{port: 8080}}]}}, {{to: [{{podSelector: {{}}}}, {{{system}, {kube_dns}}}]}}"
                ),
            ),
            "note split-rule",
        ),
        ("DNS, then peers", out_of("web", &format!("{DNS}, {{to: [{{{db}}}]}}")), ""),
        (
            "a port, then every pod",
            out_of("web", "{ports: [{port: 8080}]}, {to: [{namespaceSelector: {}}]}"),
            "note split-rule",
        ),
        ("the Service's port", to(&db, "80"), "warning service-port"),
        (
            "the Service's port inbound",
            into("db", "{ports: [{port: 80}]}"),
            "warning service-port, warning service-unreachable",
        ),
        ("the backend's port", to(&db, "8080"), ""),
        ("the API's port", to("ipBlock: {cidr: 192.168.50.10/32}", "443"), "warning service-port"),
        (
            "the internet",
            to("ipBlock: {cidr: 0.0.0.0/0}", "443"),
            "note service-port, note wide-internet",
        ),
        ("the API's cluster IP", to("ipBlock: {cidr: 10.96.0.1/32}", "443"), "warning service-ip"),
        ("the API's backend", to("ipBlock: {cidr: 192.168.50.10/32}", "6443"), ""),
        (
            "refused",
            to(&db, "8080") + &into("db", "{from: [{ipBlock: {cidr: 192.0.2.0/24}}]}"),
            "warning ingress-refuses",
        ),
        ("admitted", to(&db, "8080") + &into("db", &from_web), ""),
        ("shut Service", into("db", ""), "warning service-unreachable"),
        (
            "clients elsewhere",
            into("db", &format!("{{from: [{{{}, {web}}}]}}", system.replace("kube-system", "far"))),
            "",
        ),
        (
            "ignored",
            policy("shop/p", &format!("{web}, policyTypes: [Ingress], egress: [{DNS}]")),
            "warning ignored-rules",
        ),
        (
            "shut by accident",
            policy("shop/p", &format!("{web}, egress: [{DNS}]")),
            "warning ingress-shut",
        ),
        (
            "shut anyway",
            policy("shop/p", &format!("{web}, egress: [{DNS}]")) + &into("web", "{}"),
            "note ingress-shut, note unprotected-workload",
        ),
        (
            "default deny",
            pod("lab/x") + &policy("lab/deny", "podSelector: {}, policyTypes: [Ingress]"),
            "",
        ),
        (
            "pointless",
            into("db", &format!("{from_web}, {{from: [{{podSelector: {{}}}}]}}")),
            "note redundant-rule",
        ),
        ("twice", into("db", &format!("{from_web}, {from_web}")), "note redundant-rule"),
        (
            "overruled",
            admin("a", 1, &format!("egress: [{accept}, {deny}]")),
            "warning redundant-rule",
        ),
        ("misspelt", to(&app("bd"), "8080"), "note unmatched-selector"),
        ("no such port name", to(&db, "postgres"), "warning unmatched-port-name"),
        ("a port name", to(&db, "http"), ""),
        (
            "claimable",
            into("web", "{from: [{namespaceSelector: {matchLabels: {name: shop}}}]}"),
            "note claimable-label",
        ),
        (
            "any namespace",
            into("web", &format!("{{from: [{{namespaceSelector: {{}}, {db}}}]}}")),
            "note claimable-label",
        ),
        ("host network", on_host.clone() + &into("agent", ""), "warning host-network"),
        (
            "host network among all",
            on_host + &policy("shop/p", "podSelector: {}, ingress: [{}]"),
            "note host-network",
        ),
        (
            "equal",
            admin("a", 1, &format!("egress: [{accept}]"))
                + &admin("b", 1, &format!("egress: [{}]", deny.replace("192.0", "192.1"))),
            "warning equal-priority",
        ),
        (
            "by name",
            admin("a", 1, "egress: [{action: Accept, to: [{domainNames: [example.com]}]}]"),
            "warning unsupported-rule",
        ),
        ("misspelt", object("v1", "Namespace", "a", "lables: {}", ""), "warning unknown-field"),
        ("refused", object("v1", "Namespace", "a.b", "", ""), "warning invalid-value"),
        ("namesakes", pod("a/b").repeat(2), "warning overwritten"),
        ("guarded", balancer(plain, "{ip: 198.51.100.1}"), ""),
        (
            "two families",
            balancer(
                &format!("ipFamilies: [IPv4, IPv6], ipFamilyPolicy: RequireDualStack, {plain}"),
                "",
            ),
            "warning ranges-open-family",
        ),
        ("node port", balancer("ports: [{port: 80, nodePort: 30080}]", ""), "note ranges-bypassed"),
        (
            "external IP",
            balancer(&format!("externalIPs: [198.51.100.2], {plain}"), ""),
            "warning ranges-bypassed",
        ),
        ("proxied", balancer(plain, "{ip: 198.51.100.1, ipMode: Proxy}"), "note ranges-ignored"),
        (
            "legacy",
            annotated(
                service("shop/front", &format!("type: LoadBalancer, {plain}")),
                "service.beta.kubernetes.io/load-balancer-source-ranges: 192.0.2.0/24",
            ),
            "warning ranges-ignored",
        ),
        (
            "clash",
            service("shop/thief", &format!("externalIPs: [10.96.1.1], {plain}")),
            "error frontend-clash",
        ),
        (
            "shared address",
            service("shop/other", "externalIPs: [10.96.1.1], ports: [{port: 81}]"),
            "",
        ),
    ]
}

#[test]
fn each_mistake_is_found_and_its_neighbour_is_not() {
    let mut wrong = Vec::new();
    for (case, input, wanted) in cases() {
        let run = piped("check -f - -o json", &(base() + &input));
        let json = run.json();
        let findings = json["findings"].as_array().unwrap();
        let summary = |it: &serde_json::Value| {
            format!("{} {}", it["severity"].as_str().unwrap(), it["rule"].as_str().unwrap())
        };
        let mut found = Vec::from_iter(findings.iter().map(summary));
        found.sort();
        let code = i32::from(wanted.contains("error") || wanted.contains("warning"));
        if (found.join(", ").as_str(), run.code) != (wanted, code) {
            wrong.push(format!("{case}: {found:?} {}", run.stderr));
        }
        assert!(
            findings.iter().all(|it| it["help"] != "" && it["line"].is_u64()),
            "{case}: {json}"
        );
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn every_check_has_a_case_and_an_entry_in_the_docs() {
    let docs = include_str!("../../../../docs/reference/check.md");
    let tested = BTreeSet::from_iter(cases().into_iter().flat_map(|case| case.2.split([' ', ','])));
    for name in Check::ALL.iter().map(|check| check.name()) {
        assert!(tested.contains(name) && docs.contains(&format!("\n### {name}\n")), "{name}");
    }
}

#[test]
fn the_rule_that_is_suggested_for_dns_mends_it() {
    let blocked = |extra: &str| {
        let spec = format!(
            "spec:\n  podSelector: {{}}\n  policyTypes: [Egress]\n  egress:\n  - ports: [{{port: 1}}]\n{extra}"
        );
        piped(
            "check -f - -o json",
            &(base() + &object("networking.k8s.io/v1", "NetworkPolicy", "shop/p", "", &spec)),
        )
        .json()
    };
    let help = blocked("")["findings"][0]["help"].as_str().unwrap().to_owned();
    assert!(help.starts_with("add this egress rule"));
    let rule = String::from_iter(help.lines().skip(1).map(|line| format!("  {line}\n")));
    assert!(!blocked(&rule).to_string().contains("dns-blocked"));
}

#[test]
fn sarif_points_at_the_line_and_keeps_names_as_text() {
    let files = folder(&[(
        "my chart.yaml",
        &(base() + &into("'[x](y){0}'", "").replace("to-'[x](y){0}'", "p")),
    )]);
    let log = run_in(&files, "check -f . -o sarif").json();
    // The first is that no label may have such a value.
    let (run, result) = (&log["runs"][0], &log["runs"][0]["results"][1]);
    assert_eq!((&log["version"], &result["level"]), (&"2.1.0".into(), &"note".into()));
    assert_eq!(
        run["tool"]["driver"]["rules"][result["ruleIndex"].as_u64().unwrap() as usize]["id"],
        result["ruleId"]
    );
    let location = &result["locations"][0]["physicalLocation"];
    assert_eq!(
        (&location["artifactLocation"]["uri"], &location["region"]["startLine"]),
        (&"my%20chart.yaml".into(), &34.into())
    );
    assert!(result["message"]["text"].as_str().unwrap().contains(r"app=\[x\](y){{0}}"), "{result}");
}

#[test]
fn sarif_from_a_pipe_has_a_path_that_github_takes() {
    let log = piped("check -f - -o sarif", &(base() + &into("wed", ""))).json();
    let location = &log["runs"][0]["results"][0]["locations"][0]["physicalLocation"];
    assert_eq!(location["artifactLocation"]["uri"], "stdin");
}

#[test]
fn piped_input_is_quoted_and_cannot_steer_the_terminal() {
    let input = base()
        + &into("\"a\\u202eb\"", "")
            .replace("to-\"a\\u202eb\"", "p")
            .replace("kind: N", "# \u{202e}\nkind: N");
    let input = input.replace("networking.k8s.io/v1", "networking.k8s.io/v1 # \u{202e}");
    for format in ["text", "json", "sarif"] {
        let run = piped(&format!("check -f - -o {format}"), &input);
        assert!(!run.stdout.contains('\u{202e}'), "{run:?}");
    }
    let drawn = piped("check -f -", &(base() + &into("wed", ""))).stdout;
    assert!(
        drawn.contains("<stdin>:34:1") && drawn.contains("34 | apiVersion: networking.k8s.io/v1"),
        "{drawn}"
    );
}

#[test]
fn a_dump_is_read_and_a_template_or_a_bomb_is_refused_by_every_command() {
    let items = weir_testkit::documents(&(base() + &into("db", ""))).unwrap();
    let dump = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
    assert!(piped("check -f -", &dump).stdout.starts_with("warning[service-unreachable]"));

    let template = "{{- if .Values.on }}\napiVersion: v1\nkind: Pod\nmetadata:\n  name: {{ .Release.Name }}\n{{- end }}\n";
    let aliases = String::from_iter(
        (1..12).map(|at| format!("a{at}: &a{at} [{}]\n", format!("*a{},", at - 1).repeat(9))),
    );
    for line in ["check -f -", "reach -f -", "diff - shop.yaml", "isolate shop -f -"] {
        Run::of(&mut command(line, template)).refused(&["render it first"]);
        piped(line, &format!("a0: &a0 x\n{aliases}")).refused(&["alias"]);
        piped(line, &"[".repeat(10_000)).refused(&["100"]);
    }
}
