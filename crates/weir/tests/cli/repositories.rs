//! Kustomizations and charts, with the real `kubectl` and `helm`.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use crate::manifests::{app, folder, object, pod, policy, run_in};
use crate::{Run, WEIR, command};

pub const POLICY: &str = "\
# The database takes only the web's calls.
kind: NetworkPolicy
apiVersion: networking.k8s.io/v1
metadata:
  name: db
spec:
  podSelector:
    matchLabels: {app: db}
  ingress:
    - ports: [{port: 8080}]
      from:
        - podSelector: {matchLabels: {app: web}}
";

pub const TEMPLATE: &str = "\
{{- if .Values.policy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  labels:
    {{- toYaml .Values.labels | nindent 4 }}
spec:
  podSelector: {matchLabels: {app: db}}
  ingress:
    {{- range .Values.clients }}
    - from:
        - podSelector:
            {{ $.Values.field }}: {app: {{ . }}}
    {{- end }}
{{- end }}
";

fn overlays() -> tempfile::TempDir {
    let patch = "\
resources: [../../base]
namespace: dev
namePrefix: dev-
patches:
  - target: {kind: NetworkPolicy}
    patch: |-
      - op: add
        path: /spec/ingress/-
        value:
          from: [{podSelector: {app: guest}}]
";
    folder(&[
        ("deploy/base/kustomization.yaml", "resources: [pods.yaml, policy.yaml]"),
        ("deploy/base/pods.yaml", &(pod("web") + &pod("db") + &pod("guest"))),
        ("deploy/base/policy.yaml", POLICY),
        ("deploy/base/forgotten.yaml", &policy("open", "podSelector: {}, ingress: [{}]")),
        ("deploy/overlays/dev/kustomization.yaml", patch),
        ("deploy/overlays/prod/kustomization.yaml", "resources: [../../base]\nnamespace: shop"),
        (
            "deploy/overlays/stage/kustomization.yaml",
            "resources: [../../base]\nnamespace: shop\ncomponents: [../../guests]",
        ),
        (
            "deploy/guests/kustomization.yaml",
            "apiVersion: kustomize.config.k8s.io/v1alpha1\nkind: Component\npatches: [{path: patch.yaml}]",
        ),
        ("deploy/guests/patch.yaml", &POLICY.replace("app: web", "app: guest")),
    ])
}

fn chart() -> tempfile::TempDir {
    folder(&[
        ("chart/Chart.yaml", "apiVersion: v2\nname: shop\nversion: 1.0.0"),
        (
            "chart/values.yaml",
            "policy: true\nclients: [web]\nfield: matchLabels\nlabels: {a: b, c: d}",
        ),
        ("chart/templates/pods.yaml", &(pod("web") + &pod("db") + &pod("guest"))),
        ("chart/templates/policy.yaml", TEMPLATE),
        ("prod.yaml", "clients: [web]"),
    ])
}

/// The places of the steps, or of the findings of one rule.
fn places(run: &Run, list: &str, rule: Option<&str>) -> Vec<String> {
    let json = run.json();
    let all = json[list].as_array().unwrap().iter().filter(|it| it["rule"].as_str() == rule);
    all.filter_map(|it| Some(format!("{}:{}", it["file"].as_str()?, it["line"]))).collect()
}

#[track_caller]
pub fn cites(run: &Run, place: &str) {
    let places = places(run, "steps", None);
    assert!(run.code == 0 && places.iter().any(|it| it == place), "{places:?} {run:?}");
}

#[test]
fn overlays_are_rendered_and_their_places_are_in_the_files_that_people_wrote() {
    let root = overlays();
    let explain = |rest: &str| run_in(&root, &format!("explain -o json -f deploy {rest}"));
    explain("--from shop/web --to shop/db:8080").refused(&[
        "overlays/prod",
        "overlays/stage",
        "--overlay",
    ]);
    let run = explain("--overlay prod --from shop/web --to shop/db:8080");
    cites(&run, "deploy/base/policy.yaml:10");
    let input = &run.json()["input"];
    assert_eq!(
        input["kustomizations"],
        serde_json::json!(["deploy/overlays/dev", "deploy/overlays/prod"])
    );
    assert_eq!(input["leftOut"][0]["subject"], "deploy/base/forgotten.yaml");
    cites(
        &explain("--overlay stage --from shop/guest --to shop/db:8080"),
        "deploy/guests/patch.yaml:10",
    );

    let run = run_in(&root, "check -o json -f deploy");
    assert_eq!(
        places(&run, "findings", Some("unknown-field")),
        ["deploy/overlays/dev/kustomization.yaml:10"]
    );
    assert_eq!(places(&run, "findings", Some("overwritten")), [""; 0]);
    assert_eq!(run.json()["input"]["kustomizations"].as_array().unwrap().len(), 3);
}

#[test]
fn a_chart_is_rendered_with_its_values_and_its_places_are_in_its_templates() {
    let root = chart();
    let explain = |rest: &str| {
        run_in(
            &root,
            &format!("explain -o json -f chart -n shop --from shop/guest --to shop/db:8080 {rest}"),
        )
    };
    assert_eq!(explain("--values prod.yaml").code, 1);
    let run = explain("--set clients={web,guest}");
    cites(&run, "chart/templates/policy.yaml:12");
    cites(&run, "chart/templates/pods.yaml:7");
    let run = run_in(&root, "check -o json -f . --set field=labels");
    assert_eq!(places(&run, "findings", Some("unknown-field")), ["chart/templates/policy.yaml:14"]);
}

#[test]
fn a_missing_tool_is_named_with_its_cure() {
    for (root, path, tool) in [(overlays(), "deploy/base", "kubectl"), (chart(), "chart", "Helm")] {
        let mut check = command(&format!("check -f {path}"), "");
        Run::of(check.current_dir(&root).env("PATH", "/nowhere"))
            .refused(&["not on the PATH", &format!("install {tool}")]);
    }
}

#[test]
fn nothing_is_fetched_and_no_plugin_is_run_unless_asked() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let url = format!("http://{}", server.local_addr().unwrap());
    let kustomization = format!(
        "Resources: [pods.yaml, '{url}/a.yaml', '{url}/org/repo.git//base']\ncomponents: ['{url}/org/repo.git//part']\n\
         patches: [{{path: '{url}/b.yaml'}}]\nhelmCharts: [{{name: far, repo: '{url}'}}]\n\
         transformers: [patch.yaml]\ngenerators: [plugin.yaml]"
    );
    let function = "annotations: {config.kubernetes.io/function: 'exec: {path: ./run}'}";
    let dependencies = format!(
        "apiVersion: v2\nname: c\nversion: 1.0.0\ndependencies:\n\
         - {{name: needed, version: 1.x, repository: '{url}'}}\n\
         - {{name: unused, version: 1.x, repository: '{url}', condition: unused.enabled}}\n\
         - {{name: near, version: 1.0.0, repository: 'file://../near'}}"
    );
    let root = folder(&[
        ("k/kustomization.yaml", &kustomization),
        ("k/pods.yaml", &pod("web")),
        (
            "k/patch.yaml",
            &object("builtin", "PatchTransformer", "p", "", &format!("path: {url}/c.yaml")),
        ),
        ("k/plugin.yaml", &object("example.com/v1", "Maker", "m", function, "")),
        ("c/Chart.yaml", &dependencies),
        ("c/values.yaml", "unused: {enabled: false}"),
        ("c/values.schema.json", &format!(r#"{{"$ref": "{url}/schema.json"}}"#)),
        ("near/Chart.yaml", "apiVersion: v2\nname: near\nversion: 1.0.0"),
        ("near/templates/pod.yaml", &pod("near")),
        ("far/kustomization.yaml", &format!("resources: ['{url}/a.yaml']")),
    ]);
    let run = run_in(&root, "reach -o json -f .");
    let input = &run.json()["input"];
    let left_out = input["leftOut"].as_array().unwrap().iter();
    let mut subjects =
        Vec::from_iter(left_out.map(|it| it["subject"].as_str().unwrap().replace(&url, "")));
    subjects.sort();
    let wanted = "/a.yaml,/a.yaml,/b.yaml,/c.yaml,/org/repo.git//base,/org/repo.git//part,the chart far,the chart needed,the plugin Maker";
    assert_eq!(
        (run.code, subjects.join(","), &input["objects"]),
        (1, wanted.into(), &2.into()),
        "{run:?}"
    );
    assert_eq!(server.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

    server.set_nonblocking(false).unwrap();
    std::thread::spawn(move || {
        let (mut client, body) = (server.accept().unwrap().0, pod("far"));
        assert!(client.read(&mut [0; 4096]).unwrap() > 0);
        write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    });
    let run = run_in(&root, "reach -f far --fetch");
    assert!(run.code == 0 && run.stdout.contains("default/far"), "{run:?}");
}

#[test]
fn what_decides_nothing_or_is_not_ours_neither_refuses_nor_changes_the_rest() {
    let open = policy("open", "podSelector: {}, ingress: [{}]");
    let gate = "{{- if .Capabilities.APIVersions.Has \"networking.k8s.io/v1/NetworkPolicy\" }}";
    let root = folder(&[
        (
            "k/kustomization.yaml",
            "resources: [pods.yaml]\nsecretGenerator: [{name: s, envs: [.env]}]",
        ),
        ("k/pods.yaml", &(pod("guest") + &pod("db"))),
        ("k/off/kustomization.yaml", "resources: [open.yaml]"),
        ("k/off/open.yaml", &open),
        (
            "c/Chart.yaml",
            "apiVersion: v2\nname: c\nversion: 1.0.0\ndependencies: [{name: s, version: 1.0.0, alias: a}]",
        ),
        ("c/charts/sub/Chart.yaml", "apiVersion: v2\nname: s\nversion: 1.0.0"),
        ("c/charts/sub/templates/policy.yaml", &format!("{gate}\n{POLICY}{{{{- end }}}}")),
        ("c/example.yaml", &open),
        ("node_modules/x/open.yaml", &open),
        ("vendor/modules.txt", ""),
        ("vendor/x/open.yaml", &open),
        ("s.yaml", "apiVersion: ENC[a]\nkind: ENC[b]\nmetadata: {}\ndata: {}\nsops: {mac: c}"),
    ]);
    let run = run_in(&root, "explain -f . --from default/guest --to default/db:8080");
    let unlisted = "no bearing on this answer: ./c/example.yaml, k/off.";
    assert!(run.code == 1 && run.stdout.contains(unlisted), "{run:?}");
    assert!(
        run.stdout.contains("sub/templates/policy.yaml") && !run.stdout.contains("could change"),
        "{run:?}"
    );

    // As `-f k/*.yaml` names them.
    let run = run_in(&root, "check -o json -f k/kustomization.yaml -f k/pods.yaml");
    assert_eq!(run.json()["input"]["objects"], 3);
}

/// This one needs root.
#[test]
fn a_lab_enforces_what_was_rendered() {
    let flows = "flows: [{from: shop/web, to: 'shop/db:8080', expect: allow},
                         {from: shop/guest, to: 'shop/db:8080', expect: drop}]";
    let root = folder(&[
        ("kustomization.yaml", "resources: [pods.yaml, policy.yaml]\nnamespace: shop"),
        ("pods.yaml", &(pod("web") + &pod("db") + &pod("guest"))),
        ("policy.yaml", &POLICY.replace("8080", "'${PORT}'")),
        ("test.yaml", &object("weir.dev/v1alpha1", "FlowTest", "t", "", flows)),
    ]);
    let run = run_in(&root, "test --packets -f . --var PORT=8080");
    assert!(run.code == 0 && run.stdout.contains("ok: 2 flows"), "{run:?}");
}

pub fn commit(root: &Path) {
    for line in [
        "init -q",
        "add --no-warn-embedded-repo .",
        "-c user.name=a -c user.email=a@example.invalid commit -qm first",
    ] {
        assert!(
            Command::new("git").args(line.split(' ')).current_dir(root).status().unwrap().success()
        );
    }
}

/// Runs the script of the guide, and returns its exit code and its report.
pub fn recipe(root: &Path, arguments: &str) -> (i32, String) {
    let guide = include_str!("../../../../docs/guides/ci.md");
    let script = guide.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
    let path =
        format!("{}:{}", WEIR.strip_suffix("/weir").unwrap(), std::env::var("PATH").unwrap());
    let mut shell = Command::new("sh");
    let run = Run::of(
        shell
            .args(["-c", script, "-"])
            .args(arguments.split(' '))
            .env("PATH", path)
            .current_dir(root),
    );
    (
        run.code,
        std::fs::read_to_string(root.join("network.md")).unwrap_or_default()
            + &run.stdout
            + &run.stderr,
    )
}

#[test]
fn the_script_for_ci_works_on_overlays_and_fails_when_rendering_does() {
    let root = overlays();
    let write = |path: &str, text: &str| std::fs::write(root.path().join(path), text).unwrap();
    std::fs::remove_dir_all(root.path().join("deploy/overlays/dev")).unwrap();
    commit(root.path());
    write("deploy/guests/patch.yaml", &POLICY.replace("ports: [{port: 8080}]\n      from", "from"));
    let (code, report) = recipe(root.path(), "HEAD deploy");
    let (prod, stage) = report.split_once("## deploy/overlays/stage").expect(&report);
    assert!(
        code == 0 && prod.contains("No difference") && stage.contains("+ shop/web -> shop/db"),
        "{report}"
    );
    assert!(stage.contains("HEAD:deploy/guests/patch.yaml:12"), "{report}");

    write("deploy/overlays/stage/kustomization.yaml", "resources: [gone.yaml]");
    let (code, report) = recipe(root.path(), "HEAD deploy");
    assert!(code != 0 && report.contains("gone.yaml"), "{report}");
}

#[test]
fn the_script_for_ci_works_on_a_chart_and_fails_when_rendering_does() {
    let root = chart();
    let write = |path: &str, text: &str| std::fs::write(root.path().join(path), text).unwrap();
    commit(root.path());
    write("prod.yaml", "clients: [web, guest]");
    let (code, report) = recipe(root.path(), "HEAD chart -n shop --values prod.yaml");
    assert!(code == 0 && report.contains("+ shop/guest -> shop/db"), "{report}");

    write(
        "chart/templates/policy.yaml",
        &format!("{{{{ fail \"no good\" }}}}\n{}", policy("db", &app("db"))),
    );
    let (code, report) = recipe(root.path(), "HEAD chart");
    assert!(code != 0 && report.contains("no good"), "{report}");
}
