//! What is left out is told in every output, and stops a good answer only if it could change it.

use serde_json::json;
use weir_testkit::ApiServer;

use crate::manifests::{folder, object, pod, policy, run_in};
use crate::{Run, command, piped};

fn shop() -> String {
    let test = "flows: [{from: shop/web, to: 'shop/db:8080', expect: allow}]";
    pod("shop/web") + &pod("shop/db") + &object("weir.dev/v1alpha1", "FlowTest", "t", "", test)
}

fn antrea(key: &str) -> String {
    object("crd.antrea.io/v1beta1", "NetworkPolicy", key, "", "spec: {priority: 1}")
}

#[test]
fn every_output_tells_what_was_left_out_and_succeeds_only_once_that_is_accepted() {
    let root = folder(&[("old.yaml", &shop()), ("new.yaml", &(shop() + &antrea("shop/<b>")))]);
    for (line, formats) in [
        ("explain -f new.yaml --from shop/web --to shop/db:8080", "text json"),
        ("test -f new.yaml", "text json"),
        ("reach -f new.yaml", "text json dot mermaid html"),
        ("diff old.yaml new.yaml", "text json markdown"),
        ("check -f new.yaml", "text json sarif"),
        ("isolate shop -f new.yaml", "text json"),
        ("flows -f new.yaml", "text json"),
    ] {
        for format in formats.split(' ') {
            let name = format!(
                "NetworkPolicy/shop/{}",
                if format == "html" { "&lt;b&gt;" } else { "<b>" }
            );
            let [run, accepted] = ["", "--accept policy"]
                .map(|it| run_in(&root, &format!("{line} -o {format} {it}")));
            assert_eq!((run.code, accepted.code), (1, 0), "{line} {format}: {run:?} {accepted:?}");
            assert!(
                run.stdout.contains(&name) && accepted.stdout.contains(&name),
                "{line} {format}: {run:?}"
            );
            assert!(
                !run.stdout.contains("Proven") && !run.stdout.contains("No difference"),
                "{run:?}"
            );
            if format == "json" {
                assert_eq!(run.json()["input"]["complete"], false);
            }
        }
    }
}

#[test]
fn a_flow_is_in_doubt_only_if_what_is_left_out_could_touch_it() {
    let istio = |key, spec| object("security.istio.io/v1", "AuthorizationPolicy", key, "", spec);
    let release = |key| object("helm.toolkit.fluxcd.io/v2", "HelmRelease", key, "", "spec: {}");
    let kyverno = |kind: &str| {
        object(
            "kyverno.io/v1",
            "ClusterPolicy",
            "k",
            "",
            &format!("spec: {{rules: [{{generate: {{kind: {kind}}}}}]}}"),
        )
    };
    let sops = "\nsops: {mac: x}";
    let variable =
        |key| policy(key, "podSelector: {}, ingress: [{from: [{ipBlock: {cidr: '${NET}'}}]}]");
    let env =
        pod("shop/job").replace("name: main,", "name: main, env: [{name: A, value: '${B}'}],");
    for (file, text, cause, matters) in [
        ("a.yaml", antrea("shop/a"), "policy", true),
        ("a.yaml", antrea("other/a"), "policy", false),
        ("a.yaml", object("example.com/v9", "GlobalNetworkPolicy", "a", "", ""), "policy", true),
        (
            "a.yaml",
            object("k8s.ovn.org/v1", "EgressFirewall", "shop/default", "", ""),
            "policy",
            true,
        ),
        ("a.yaml", object("policy.linkerd.io/v1beta3", "Server", "shop/a", "", ""), "policy", true),
        (
            "a.yaml",
            object("k8s.cni.cncf.io/v1beta1", "MultiNetworkPolicy", "shop/a", "", ""),
            "policy",
            true,
        ),
        ("a.yaml", istio("shop/a", "spec: {selector: {matchLabels: {app: db}}}"), "policy", true),
        ("a.yaml", istio("shop/a", "spec: {selector: {matchLabels: {app: api}}}"), "policy", false),
        ("a.yaml", istio("istio-system/a", "spec: {}"), "policy", true),
        ("a.yaml", kyverno("NetworkPolicy"), "policy", true),
        ("a.yaml", kyverno("ResourceQuota"), "", false),
        ("a.yaml", release("shop/a"), "release", true),
        ("a.yaml", release("other/a"), "release", false),
        (
            "a.yaml",
            object(
                "argoproj.io/v1alpha1",
                "Application",
                "argocd/a",
                "",
                "spec: {source: {path: far}}",
            ),
            "release",
            true,
        ),
        ("a.yaml", policy("shop/a", "podSelector: 'ENC[x]'") + sops, "encrypted", true),
        ("a.yaml", object("v1", "Secret", "shop/a", "", sops), "", false),
        ("a.yaml", "\0GITCRYPT\0x".into(), "encrypted", true),
        ("a.yaml.j2", policy("shop/a", "{{ spec }}"), "template", true),
        ("a.yaml", object("v1", "ConfigMap", "shop/a", "", "{% if a %}\nb: ["), "", false),
        ("a.yaml", variable("shop/a"), "variable", true),
        ("a.yaml", variable("other/a"), "variable", false),
        ("a.yaml", env, "", false),
        (
            "a.yaml",
            object("v1", "ConfigMap", "shop/a", "", "data: [") + &pod("shop/job"),
            "broken",
            false,
        ),
        ("k/kustomization.yaml", "resources: [.]".into(), "unrendered", true),
    ] {
        let root = folder(&[("shop.yaml", &shop()), (file, &text)]);
        let run = run_in(&root, "explain -o json -f . --from shop/web --to shop/db:8080");
        let json = run.json();
        let got = json["input"]["leftOut"][0]["cause"].as_str().unwrap_or_default();
        assert_eq!(
            (got, run.code, &json["verdict"]),
            (cause, i32::from(matters), &json!("allow")),
            "{text}: {run:?}"
        );
    }
}

#[test]
fn a_diff_is_in_doubt_only_if_what_is_left_out_or_what_it_could_select_has_changed() {
    let release = |values: &str| {
        let spec = "spec: {valuesFrom: [{kind: ConfigMap, name: values}]}";
        object("helm.toolkit.fluxcd.io/v2", "HelmRelease", "shop/a", "", spec)
            + &object("v1", "ConfigMap", "shop/values", "", &format!("data: {{a: {values}}}"))
    };
    let old = shop() + &antrea("shop/a") + &release("x");
    for (new, code) in [
        (format!("# moved\n{old}"), 0),
        (old.replace("priority: 1", "priority: 2"), 1),
        (old.replace("{a: x}", "{a: z}"), 1),
        (old.replace("app: db", "app: db, tier: data"), 1),
    ] {
        let run =
            run_in(folder(&[("old.yaml", &old), ("new.yaml", &new)]), "diff old.yaml new.yaml");
        assert_eq!(
            (run.code, run.stdout.contains("No difference")),
            (code, code == 0),
            "{new}: {run:?}"
        );
    }
}

#[test]
fn input_with_no_object_is_refused() {
    for line in [
        "check -f -",
        "reach -f -",
        "test -f -",
        "diff shop.yaml -",
        "diff -f shop.yaml chart.yaml -",
    ] {
        piped(line, "# helm failed\n").refused(&["holds no object"]);
    }
}

#[test]
fn a_live_cluster_tells_of_other_engines_policies() {
    let server = ApiServer::start_alone().unwrap();
    server.enter().unwrap();
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "networkpolicies.crd.antrea.io"},
        "spec": {"group": "crd.antrea.io", "scope": "Namespaced",
                 "names": {"kind": "NetworkPolicy", "plural": "networkpolicies"},
                 "versions": [{"name": "v1beta1", "served": true, "storage": true, "schema": schema}]},
    });
    server.create(&definition).unwrap();
    let reach = || Run::of(command("reach -o json --kubeconfig", "").arg(server.kubeconfig()));
    assert_eq!(reach().code, 0);
    let policy = &weir_testkit::documents(&antrea("default/a")).unwrap()[0];
    // The kind is served, and then discovered, a moment after it is defined.
    let told = (0..300).find_map(|_| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        let _ = server.create(policy);
        Some(reach()).filter(|run| run.code == 1)
    });
    assert_eq!(told.unwrap().json()["input"]["leftOut"][0]["subject"], "NetworkPolicy/default/a");
}
