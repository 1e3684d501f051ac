//! What the reader notices is a finding.

use weir_testkit::{ApiServer, documents};

use crate::manifests::{object, pod, policy, service};
use crate::piped;

fn rules(manifests: &str) -> Vec<String> {
    let json = piped("check -o json -f -", manifests).json();
    let rules = json["findings"].as_array().unwrap().iter().map(|it| it["rule"].as_str().unwrap());
    rules
        .filter(|it| matches!(*it, "unknown-field" | "invalid-value" | "overwritten"))
        .map(String::from)
        .collect()
}

#[test]
fn a_value_is_a_finding_just_if_the_api_server_refuses_it() {
    let server = ApiServer::start_alone().unwrap();
    let selects = |selector: &str| policy("default/a", &format!("podSelector: {{{selector}}}"));
    let allows =
        |rule: &str| policy("default/a", &format!("podSelector: {{}}, ingress: [{{{rule}}}]"));
    let block = |block: &str| allows(&format!("from: [{{ipBlock: {{{block}}}}}]"));
    let service = |spec: &str| service("default/a", spec);
    let deployment = |selector: &str, ports: &str| {
        let template = format!(
            "{{metadata: {{labels: {{app: a}}}}, spec: {{containers: [{{name: c, image: c, ports: [{ports}]}}]}}}}"
        );
        object(
            "apps/v1",
            "Deployment",
            "default/a",
            "",
            &format!("spec: {{template: {template}, {selector}}}"),
        )
    };
    let own = "selector: {matchLabels: {app: a}}";
    let cases = [
        selects("matchLabels: {example.com/A_b: '', c: D.e}"),
        selects("matchLabels: {app: 'web*'}"),
        selects("matchLabels: {a/b/c: d}"),
        selects("matchLabels: {Example.com/a: d}"),
        selects("matchLabels: {version: 1}"),
        selects("matchExpressions: [{key: a, operator: In, values: ['a b']}]"),
        selects("matchExpressions: [{key: a, operator: In}]"),
        selects("matchExpressions: [{key: a, operator: Exists, values: [b]}]"),
        policy("default/A", "podSelector: {}"),
        policy("default/a", "podSelector: {}, policyTypes: [Ingress, Egress, Ingress]"),
        allows("from: [{}]"),
        allows("ports: [{port: http-2}]"),
        allows("ports: [{port: '80'}]"),
        allows("ports: [{port: a-name-that-is-too-long}]"),
        allows("ports: [{port: 80, protocol: tcp}]"),
        block("cidr: 10.0.0.0/8, except: [10.1.0.0/16]"),
        block("cidr: 10.0.0.0/8, except: [10.0.0.0/8]"),
        block("cidr: '::/0', except: [10.0.0.0/8]"),
        service("ports: [{port: 80, name: a}, {port: 80, name: b, protocol: UDP}]"),
        service("clusterIP: None"),
        service(""),
        service("ports: [{port: 80}, {port: 81}]"),
        service("ports: [{port: 80, name: a}, {port: 81, name: a}]"),
        service("ports: [{port: 80, name: a}, {port: 80, name: b}]"),
        service("ports: [{port: 80, targetPort: Http}]"),
        service("ports: [{port: 80, nodePort: 30080}]"),
        service("type: NodePort, clusterIP: None, ports: [{port: 80}]"),
        deployment(own, "{containerPort: 80, name: http}"),
        deployment(own, "{containerPort: 80, name: http_1}"),
        deployment(own, "{containerPort: 80, name: a}, {containerPort: 81, name: a}"),
        deployment(own, "{name: http}"),
        deployment("selector: {matchLabels: {app: b}}", ""),
        deployment("", ""),
        object("v1", "Namespace", "a.b", "", ""),
    ];
    for text in cases {
        let object = &documents(&text).unwrap()[0];
        let answer = server.create(object).and_then(|_| server.delete(object));
        assert_eq!(
            rules(&text).contains(&"invalid-value".into()),
            answer.is_err(),
            "{text}{answer:?}"
        );
    }
}

#[test]
fn a_namesake_and_a_misspelt_field_are_findings_unless_silenced() {
    assert_eq!(rules(&(pod("a/b") + &pod("a/b"))), ["overwritten"]);
    assert_eq!(rules(&object("v1", "Namespace", "a", "", "").repeat(2)), [""; 0]);
    let slip = |metadata| object("v1", "Namespace", "a", metadata, "sepc: {}");
    assert_eq!(rules(&slip("")), ["unknown-field"]);
    assert_eq!(rules(&slip("annotations: {weir.dev/ignore: unknown-field}")), [""; 0]);
}

#[test]
fn a_container_port_with_a_misspelt_number_does_not_stop_reach() {
    let run = piped("reach -f -", &pod("a/b").replace("containerPort", "contianerPort"));
    assert!(run.code == 0 && run.stderr.contains("did you mean `containerPort`"), "{run:?}");
}
