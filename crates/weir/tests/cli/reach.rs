use serde_json::json;

use crate::manifests::*;
use crate::{piped, weir};

fn shop() -> String {
    let db = format!(
        "{}, ingress: [{{from: [{{{}}}], ports: [{{port: http}}]}}]",
        app("db"),
        app("web")
    );
    let office = "{ipBlock: {cidr: 192.0.2.0/24, except: [192.0.2.0/26]}}";
    let web = format!(
        "{}, ingress: [{{from: [{office}], ports: [{{port: 80, endPort: 90}}, {{port: 91}}]}}]",
        app("web")
    );
    let mute = "podSelector: {}, policyTypes: [Ingress, Egress]";
    [
        pod("shop/web"),
        pod("shop/db"),
        pod("lab/idle"),
        policy("shop/db", &db),
        policy("shop/web", &web),
        policy("lab/mute", mute),
    ]
    .concat()
}

#[test]
fn edges_are_filtered_by_namespace_workload_and_direction() {
    let all = [
        "192.0.2.128/25 > shop/web: tcp 80-91",
        "192.0.2.64/26 > shop/web: tcp 80-91",
        "shop/db > 0.0.0.0/0: all",
        "shop/web > 0.0.0.0/0: all",
        "shop/web > shop/db: tcp 8080-8080",
    ];
    for (flags, kept) in [
        ("", &[0, 1, 2, 3, 4][..]),
        ("--in-namespace shop", &[0, 1, 2, 3, 4]),
        ("--in-namespace lab", &[]),
        ("--workload shop/db", &[2, 4]),
        ("--workload shop/db --direction ingress", &[4]),
        ("--workload shop/web --direction egress", &[3, 4]),
    ] {
        let run = piped(&format!("reach -f - -o json {flags}"), &shop());
        assert_eq!(
            edges(&run.json()["edges"]),
            Vec::from_iter(kept.iter().map(|&at| all[at])),
            "{flags}"
        );
        assert_eq!((run.code, run.stderr.as_str()), (0, ""));
    }
    piped("reach -f - --workload shop/wed", &shop()).refused(&["no pod or workload `shop/wed`"]);
    piped("reach -f - --in-namespace shopp", &shop()).refused(&["no namespace `shopp`"]);
}

#[test]
fn pods_are_known_by_their_workload_which_reaches_itself_if_it_has_several() {
    let replica = |name: &str| {
        let metadata = "labels: {pod-template-hash: abc}, ownerReferences: [{kind: ReplicaSet, name: web-abc}]";
        object("v1", "Pod", name, metadata, "spec: {containers: [{name: main}]}")
    };
    let input = [replica("a/web-abc-1"), replica("a/web-abc-2"), pod("a/lone")].concat();
    let all = edges(&piped("reach -f - -o json", &input).json()["edges"]);
    let inside = Vec::from_iter(all.iter().filter(|edge| !edge.contains("/0")));
    assert_eq!(inside, ["a/lone > a/web: all", "a/web > a/lone: all", "a/web > a/web: all"]);
}

#[test]
fn an_answer_that_rests_on_a_made_up_address_says_so() {
    let input = pod("a/web")
        + &policy("a/p", "podSelector: {}, ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/8}}]}]");
    assert!(piped("reach -f -", &input).stderr.contains("does not give their addresses"));
}

#[test]
fn what_services_expose_is_listed_with_its_source_ranges() {
    let spec = "type: LoadBalancer, selector: {app: web}, loadBalancerSourceRanges: [192.0.2.0/24], \
                ports: [{port: 443, targetPort: http, nodePort: 30443}]";
    let input = pod("a/web") + &service("a/web", spec) + &service("a/inner", "ports: [{port: 80}]");
    let way = |kind, port, source| json!({"service": "a/web", "kind": kind, "address": null, "port": port, "protocol": "tcp", "sources": [source], "backends": ["a/web:8080"]});
    let wanted =
        json!([way("node-port", 30443, "0.0.0.0/0"), way("load-balancer", 443, "192.0.2.0/24")]);
    assert_eq!(piped("reach -f - -o json", &input).json()["exposed"], wanted);
    let table = weir("reach -f shop.yaml").stdout;
    assert!(
        table.contains("load balancer 192.168.77.150 80/tcp  192.168.77.0/24, 192.168.78.0/24"),
        "{table}"
    );
}

#[test]
fn names_and_labels_stay_text_in_every_form() {
    const ODD: &str = r#"'</script><img src=x>"]`@a\&b'"#;
    let rule = format!("podSelector: {{}}, ingress: [{{from: [{{{}}}]}}]", app(ODD));
    let input = object(
        "v1",
        "Pod",
        ODD.replace('/', "").as_str(),
        &format!("labels: {{app: {ODD}}}"),
        "spec: {containers: []}",
    ) + &pod("default/web")
        + &policy("default/p", &rule);
    let output = |format: &str| piped(&format!("reach -f - -o {format}"), &input).stdout;

    let page = output("html");
    assert_eq!((page.matches("</script>").count(), page.matches("<img").count()), (2, 0));
    assert!(page.contains(r"app=\u003c/script>\u003cimg") && !page.contains("innerHTML"));
    assert!(
        !page.contains("src=\"") && !page.contains("href=") && page.contains("default-src 'none'")
    );
    assert!(
        output("dot").contains(r#"[label="<script><img src=x>\"]`@a\\&amp;b"]"#),
        "{}",
        output("dot")
    );
    let mermaid = output("mermaid");
    assert!(
        mermaid.contains(r##"["#60;script#62;#60;img src#61;x#62;#34;#93;#96;#64;a#92;#38;b"]"##),
        "{mermaid}"
    );
}

#[test]
fn mermaid_groups_what_it_could_not_draw() {
    let draw = |namespaces: u32, pods: u32| {
        let each = (0..namespaces * pods).map(|n| {
            let name = format!("n{}/p{n}", n % namespaces);
            let spec = format!("podSelector: {{matchLabels: {{app: p{n}}}}}, ingress: [{{ports: [{{port: {}}}]}}]", n + 1);
            let (namespace, _) = name.split_once('/').unwrap();
            format!(
                "---\n{{apiVersion: v1, kind: Pod, metadata: {{name: p{n}, namespace: {namespace}, labels: {{app: p{n}}}}}, spec: {{}}}}\n\
                 ---\n{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: p{n}, namespace: {namespace}}}, spec: {{{spec}}}}}\n"
            )
        });
        let run = piped("reach -f - -o mermaid", &String::from_iter(each));
        (run.stdout.matches("-->").count(), run.stderr)
    };
    assert_eq!(draw(2, 2).1, "");
    let (edges, said) = draw(4, 10);
    assert!(edges == 24 && said.contains("each namespace is one box"), "{edges}: {said}");
    assert!(draw(40, 1).1.contains("will refuse"));
}

#[test]
fn the_page_draws_a_namespace_that_has_only_policies() {
    let rule = format!("podSelector: {{}}, ingress: [{{from: [{{{}}}]}}]", app("'</script>'"));
    let input =
        pod("shop/web") + &policy("shop/deny", "podSelector: {}") + &policy("later/in", &rule);
    let page = piped("reach -f - -o html", &input).stdout;
    let data = page.split("application/json\">").nth(1).unwrap().split("</script>").next().unwrap();
    let bare = &serde_json::from_str::<serde_json::Value>(data).unwrap()[0]["bare"];
    assert_eq!((bare.as_array().unwrap().len(), bare[0]["name"].as_str()), (1, Some("later")));
    assert!(bare[0]["policies"].to_string().contains("</script>"), "{bare}");
}
