//! Repositories of Flux and Argo CD, with the real `kubectl` and `helm`.

use tempfile::TempDir;

use crate::Run;
use crate::manifests::{folder, object, pod, policy, run_in};
use crate::repositories::{POLICY, TEMPLATE, cites, commit, recipe};

fn flux(name: &str, path: &str, more: &str) -> String {
    let spec = format!("spec:\n  path: ./{path}\n  sourceRef: {{name: fleet}}\n  {more}");
    let key = format!("flux-system/{name}");
    object("kustomize.toolkit.fluxcd.io/v1", "Kustomization", &key, "", &spec)
}

fn argo(name: &str, repository: &str, source: &str) -> String {
    let source = format!("repoURL: 'https://git.invalid/{repository}', {source}");
    let spec = format!("spec: {{destination: {{namespace: {name}}}, source: {{{source}}}}}");
    object("argoproj.io/v1alpha1", "Application", &format!("argocd/{name}"), "", &spec)
}

/// A database that takes the calls of one client.
fn shop(client: &str) -> String {
    pod("guest") + &pod("db") + "---\n" + &POLICY.replace("app: web", &format!("app: '{client}'"))
}

fn open() -> String {
    policy("shop/open", "podSelector: {}, ingress: [{}]")
}

fn explain(root: &TempDir, namespace: &str, flags: &str) -> Run {
    let flow = format!("--from {namespace}/guest --to {namespace}/db:8080");
    run_in(root, &format!("explain -o json -f . {flow} {flags}"))
}

/// The verdict, and the causes of what could change it.
#[track_caller]
fn answer(run: &Run) -> String {
    assert_ne!(run.code, 2, "{run:?}");
    let json = run.json();
    let doubts =
        json["input"]["leftOut"].as_array().unwrap().iter().filter(|it| it["matters"] == true);
    let words = [&json["verdict"]].into_iter().chain(doubts.map(|it| &it["cause"]));
    Vec::from_iter(words.map(|it| it.as_str().unwrap())).join(" ")
}

fn write(root: &TempDir, path: &str, text: &str) {
    std::fs::write(root.path().join(path), text).unwrap();
}

#[test]
fn flux_says_in_which_namespace_and_with_which_values_a_folder_is_applied() {
    let stores = object("v1", "ConfigMap", "flux-system/vars", "", "data: {CLIENT: guest}")
        + &object("v1", "Secret", "flux-system/vars", "", "stringData: {CLIENT: guest}");
    for (values, flags, want) in [
        ("substitute: {CLIENT: guest}", "", "allow"),
        ("substitute: {CLIENT: guest}", "--var CLIENT=web", "drop"),
        ("substituteFrom: [{kind: ConfigMap, name: vars}]", "", "allow"),
        ("substituteFrom: [{kind: Secret, name: vars}]", "", "drop variable"),
        ("substituteFrom: [{kind: Secret, name: far}]", "", "drop variable"),
        ("substituteFrom: [{kind: Secret, name: far, optional: true}]", "", "drop"),
    ] {
        let more = format!("targetNamespace: shop\n  postBuild: {{{values}}}");
        let root = folder(&[
            ("clusters/shop.yaml", &(flux("shop", "apps/shop", &more) + &stores)),
            (
                "apps/shop/all.yaml",
                &shop("${CLIENT:=web}").replace("guest, ", "guest, namespace: other, "),
            ),
        ]);
        assert_eq!(answer(&explain(&root, "shop", flags)), want, "{values}");
    }
}

#[test]
fn each_cluster_of_a_monorepo_has_only_its_own_folders_and_values() {
    let system = |name: &str| flux("flux-system", &format!("clusters/{name}"), "");
    let apps = |path: &str, client: &str| {
        flux("apps", path, "")
            + &flux(
                "shop",
                "shop",
                &format!("targetNamespace: shop\n  postBuild: {{substitute: {{C: {client}}}}}"),
            )
    };
    let list = "resources: [all.yaml]";
    let root = folder(&[
        ("clusters/production/flux-system/kustomization.yaml", list),
        ("clusters/production/flux-system/all.yaml", &system("production")),
        ("clusters/production/apps.yaml", &apps("apps/live", "web")),
        ("clusters/staging/flux-system/kustomization.yaml", list),
        ("clusters/staging/flux-system/all.yaml", &system("staging")),
        ("clusters/staging/apps.yaml", &(apps("apps/beta", "guest") + &flux("debug", "debug", ""))),
        ("apps/live/kustomization.yaml", list),
        ("apps/live/all.yaml", &pod("shop/web")),
        ("apps/beta/kustomization.yaml", list),
        ("apps/beta/all.yaml", &pod("shop/web")),
        ("shop/all.yaml", &shop("${C}")),
        ("debug/open.yaml", &open()),
        ("by-hand/staging/open.yaml", &open().replace("open", "wide")),
    ]);
    assert_eq!(run_in(&root, "check -f . --list-overlays").stdout, "production\nstaging\n");
    assert_eq!(answer(&explain(&root, "shop", "--overlay production")), "drop");
    let run = explain(&root, "shop", "--overlay staging");
    assert_eq!((answer(&run), &run.json()["input"]["files"]), ("allow".into(), &4.into()));
}

#[test]
fn the_patches_and_components_of_a_deployer_are_applied() {
    let patch = "\
targetNamespace: shop
  patches:
    - target: {kind: NetworkPolicy}
      patch: |
        - op: add
          path: /spec/ingress/-
          value: {from: [{podSelector: {matchLabels: {app: guest}}}]}";
    let root = folder(&[
        ("clusters/shop.yaml", &flux("shop", "apps/shop", patch)),
        ("apps/shop/all.yaml", &shop("web")),
        ("apps/open/kustomization.yaml", "kind: Component\nresources: [open.yaml]"),
        ("apps/open/open.yaml", &open()),
    ]);
    cites(&explain(&root, "shop", ""), "./clusters/shop.yaml:14");

    write(&root, "apps/shop/kustomization.yaml", "resources: [all.yaml]");
    let component = argo("shop", "fleet", "path: apps/shop, kustomize: {components: [../open]}");
    write(
        &root,
        "clusters/shop.yaml",
        &(component + &argo("mall", "fleet.git", "path: apps/shop")),
    );
    assert_eq!(answer(&explain(&root, "shop", "")), "allow");
    assert_eq!(answer(&explain(&root, "mall", "")), "drop");

    write(
        &root,
        "clusters/shop.yaml",
        &flux("shop", "apps/shop", "targetNamespace: shop\n  components: [gone]"),
    );
    assert_eq!(answer(&explain(&root, "shop", "")), "drop unrendered");
}

#[test]
fn an_app_of_apps_is_followed_to_folders_and_charts() {
    let release = |key: &str, more: &str| {
        let chart =
            "chart: {spec: {chart: ./chart, sourceRef: {kind: GitRepository, name: fleet}}}";
        object(
            "helm.toolkit.fluxcd.io/v2",
            "HelmRelease",
            key,
            "",
            &format!("spec: {{{chart}, {more}}}"),
        )
    };
    let apps = argo("root", "fleet", "path: root")
        + &argo("shop", "fleet", "path: plain")
        + &argo("mall", "fleet", "path: chart, helm: {valueFiles: [guests.yaml]}")
        + &release("fair/db", "values: {clients: [guest]}")
        + &release("shop2/db", "valuesFrom: [{kind: Secret, name: far}]");
    let root = folder(&[
        ("root/Chart.yaml", "apiVersion: v2\nname: root\nversion: 1.0.0"),
        ("root/templates/apps.yaml", &apps),
        ("plain/all.yaml", &shop("web")),
        ("plain/drafts/open.yaml", &open()),
        ("chart/Chart.yaml", "apiVersion: v2\nname: shop\nversion: 1.0.0"),
        ("chart/values.yaml", "policy: true\nclients: [web]\nfield: matchLabels\nlabels: {a: b}"),
        ("chart/guests.yaml", "clients: [guest]"),
        ("chart/templates/pods.yaml", &(pod("db") + &pod("guest"))),
        ("chart/templates/policy.yaml", TEMPLATE),
    ]);
    assert_eq!(answer(&explain(&root, "shop", "")), "drop");
    cites(&explain(&root, "mall", ""), "chart/templates/policy.yaml:12");
    let run = explain(&root, "fair", "");
    assert_eq!(answer(&run), "allow");
    assert!(run.stdout.contains("weir does not follow its `valuesFrom`"), "{run:?}");
}

#[test]
fn a_folder_of_the_same_name_in_another_repository_is_not_this_one() {
    let apps = argo("shop", "fleet", "path: deploy")
        + &argo("mall", "fleet", "path: mall")
        + &argo("far", "other", "path: deploy");
    let root = folder(&[
        ("apps.yaml", &apps),
        ("deploy/all.yaml", &shop("web")),
        ("mall/a.yaml", &pod("a")),
    ]);
    assert_eq!(answer(&explain(&root, "shop", "")), "drop release");
}

#[test]
fn a_diff_sees_what_is_switched_off_but_stays_in_the_repository() {
    let root = folder(&[
        ("clusters/all.yaml", &(flux("shop", "prod", "") + &flux("locks", "locks", ""))),
        ("prod/kustomization.yaml", "resources: [pods.yaml, ../base]"),
        ("prod/pods.yaml", &(pod("web") + &pod("db") + &pod("shop/till"))),
        ("base/kustomization.yaml", "resources: [policy.yaml]"),
        ("base/policy.yaml", POLICY),
        ("locks/lock.yaml", &policy("shop/lock", "podSelector: {}")),
    ]);
    commit(root.path());
    write(&root, "prod/kustomization.yaml", "resources: [pods.yaml]");
    write(&root, "clusters/all.yaml", &flux("shop", "prod", ""));
    let (_, report) = recipe(root.path(), "HEAD .");
    for opened in ["-> default/db", "-> shop/till"] {
        assert!(report.lines().any(|it| it.starts_with('+') && it.contains(opened)), "{report}");
    }
}

#[test]
fn a_diff_is_in_doubt_if_the_values_of_what_is_left_out_change() {
    let secret = |value: &str| {
        object("v1", "Secret", "flux-system/vars", "", &format!("stringData: {{C: {value}}}"))
    };
    let from_secret =
        flux("shop", "shop", "postBuild: {substituteFrom: [{kind: Secret, name: vars}]}");
    let application = argo("far", "far", "chart: db, helm: {valueFiles: [$values/db.yaml]}");
    for (name, text, before, after) in [
        ("helmfile.yaml", "releases: []", "a: 1", "a: 2"),
        ("app.yaml", &application, "a: 1", "a: 2"),
        ("flux.yaml", &from_secret, &secret("web"), &secret("guest")),
    ] {
        let root = folder(&[
            (name, text),
            ("db.yaml", before),
            ("shop/all.yaml", &shop(if name == "flux.yaml" { "${C}" } else { "web" })),
        ]);
        commit(root.path());
        assert_eq!(run_in(&root, "diff git:HEAD .").code, 0, "{name}");
        write(&root, "db.yaml", after);
        let run = run_in(&root, "diff git:HEAD .");
        assert!(run.code == 1 && run.stdout.starts_with("Not known"), "{name}: {run:?}");
    }
}

#[test]
fn a_policy_that_a_chart_renders_only_beside_its_crd_is_not_passed_over() {
    let spec = "spec: {endpointSelector: {}, ingress: [{}]}";
    let closed = object("cilium.io/v2", "CiliumNetworkPolicy", "closed", "", spec);
    let gated = format!(
        "{{{{ if .Capabilities.APIVersions.Has \"cilium.io/v2\" }}}}\n{closed}{{{{ end }}}}"
    );
    let chart = |policy: &str| {
        folder(&[
            ("Chart.yaml", "apiVersion: v2\nname: c\nversion: 1.0.0"),
            ("templates/pods.yaml", &(pod("guest") + &pod("db"))),
            ("templates/policy.yaml", policy),
        ])
    };
    let ask = |root: &TempDir, flags: &str| {
        let flow = "--from default/guest --to default/db:8080";
        let run = run_in(root, &format!("explain -o json -f . {flow} {flags}"));
        let json = run.json();
        format!("{} {} {}", run.code, json["verdict"], json["input"]["leftOut"][0]["cause"])
    };
    let root = chart(&gated);
    assert_eq!(ask(&root, ""), r#"1 "allow" "capability""#);
    assert_eq!(ask(&root, "--accept capability"), r#"0 "allow" "capability""#);
    assert_eq!(ask(&root, "--api-versions cilium.io/v2"), r#"1 "drop" null"#);
    assert_eq!(ask(&chart(&closed), ""), r#"1 "drop" null"#);
}

#[test]
fn a_submodule_counts_in_a_revision_or_is_said_to_be_left_out() {
    let root =
        folder(&[("pods.yaml", &(pod("guest") + &pod("db"))), ("shared/policy.yaml", POLICY)]);
    let module = root.path().join("shared");
    commit(&module);
    commit(root.path());
    let run = run_in(&root, "diff git:HEAD .");
    assert!(run.code == 0 && run.stdout.contains("No difference"), "{run:?}");

    std::fs::write(module.join("policy.yaml"), "").unwrap();
    assert!(run_in(&root, "diff git:HEAD .").stdout.contains("the submodule shared"));
    commit(&module);
    commit(root.path());
    let run = run_in(&root, "diff git:HEAD~ git:HEAD");
    assert!(run.code == 1 && run.stdout.contains("the submodule shared"), "{run:?}");
    assert!(!run.stdout.contains("No difference"), "{run:?}");
}
