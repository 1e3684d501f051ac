use std::process::Command;

use serde_json::json;
use tempfile::TempDir;
use weir_testkit::{ApiServer, documents};

use crate::manifests::*;
use crate::{Run, command, piped};

fn diff(old: &str, new: &str, flags: &str) -> Run {
    run_in(
        folder(&[("old.yaml", old), ("new.yaml", new)]),
        &format!("diff old.yaml new.yaml {flags}"),
    )
}

fn into_db(rules: &str) -> String {
    policy("shop/db", &format!("{}, ingress: [{rules}]", app("db")))
}

#[test]
fn sets_are_compared_and_not_their_spelling() {
    let block = |cidr: &str| format!("{{from: [{{ipBlock: {{cidr: {cidr}}}}}]}}");
    for (old, new, code) in [
        (
            "{ports: [{port: 80}, {port: 81}]}".into(),
            "{ports: [{port: 80, endPort: 81}]}".into(),
            0,
        ),
        (block("192.0.2.0/24"), block("192.0.2.0/25") + "," + &block("192.0.2.128/25"), 0),
        (block("192.0.2.0/24, except: [192.0.2.0/25]"), block("192.0.2.128/25"), 0),
        ("{}".into(), block("0.0.0.0/0") + "," + &block("'::/0'"), 0),
        ("{}".into(), block("0.0.0.0/0"), 1),
        (block("192.0.2.0/24"), block("192.0.2.0/24, except: [192.0.2.7/32]"), 1),
        ("{}".into(), "{ports: [{protocol: TCP}, {protocol: UDP}, {protocol: SCTP}]}".into(), 1),
        ("{ports: [{port: 8080}]}".into(), "{ports: [{port: http}]}".to_owned(), 1),
    ] {
        let [old, new]: [String; 2] = [old, new];
        let run = diff(&(pod("shop/db") + &into_db(&old)), &(pod("shop/db") + &into_db(&new)), "");
        assert_eq!(run.code, code, "{old} to {new}: {run:?}");
    }
}

#[test]
fn each_change_is_laid_to_its_cause() {
    let from_web = into_db(&format!("{{from: [{{{}}}]}}", app("web")));
    let pods = pod("shop/web") + &pod("shop/db");
    let deny = admin("guard", 1, "ingress: [{action: Deny, from: [{namespaces: {}}]}]");
    let audited = into_db("")
        .replace("namespace: shop,", "namespace: shop, annotations: {weir.dev/audit: 'true'}");
    for (old, new, wanted) in [
        (
            into_db(""),
            from_web.clone(),
            "Opened by NetworkPolicy shop/db, ingress rule 1 (new.yaml:15)\n+ shop/web -> shop/db: all ports",
        ),
        (
            String::new(),
            into_db(""),
            "Closed by NetworkPolicy shop/db, which isolates for ingress (new.yaml:12)\n- shop/web -> shop/db",
        ),
        (
            into_db(""),
            audited,
            "Opened by what was NetworkPolicy shop/db, which isolates for ingress (old.yaml:12)",
        ),
        (
            from_web.clone(),
            from_web + &deny,
            "Closed by ClusterNetworkPolicy guard, ingress rule 1 (Deny) (new.yaml:20)",
        ),
        (String::new(), pod("shop/cache"), "Opened by the new workload shop/cache (new.yaml:12)"),
    ] {
        let run = diff(&(pods.clone() + &old), &(pods.clone() + &new), "");
        assert!(run.stdout.starts_with(wanted), "{wanted}\n{}", run.stdout);
    }
}

#[test]
fn backends_and_source_ranges_are_rerouted() {
    let front = |target: u16, ranges: &str| {
        let spec = format!(
            "type: LoadBalancer, selector: {{app: web}}, ports: [{{port: 80, targetPort: {target}}}], loadBalancerSourceRanges: [{ranges}]"
        );
        pod("a/web") + &service("a/web", &spec)
    };
    let rerouted = |new: &str| {
        let json = diff(&front(8080, "192.0.2.0/24"), new, "-o json").json();
        json!(Vec::from_iter(json["rerouted"].as_array().unwrap().iter().map(|it| [
            &it["what"],
            &it["old"],
            &it["new"]
        ])))
    };
    assert_eq!(rerouted(&front(8080, "192.0.2.0/25, 192.0.2.129/25")), json!([]));
    assert_eq!(
        rerouted(&front(9090, "192.0.2.0/24")),
        json!([["backends", ["a/web:8080"], ["a/web:9090"]]])
    );
    assert_eq!(
        rerouted(&front(8080, "")),
        json!([["source-ranges", ["192.0.2.0/24"], ["0.0.0.0/0"]]])
    );
    assert_eq!(rerouted(&pod("a/web")), json!([["port", ["a/web:8080"], []]]));
}

#[test]
fn markdown_keeps_the_input_inside_a_fence_that_it_cannot_close() {
    let run = diff(
        &into_db(""),
        &into_db(&format!("{{from: [{{{}}}]}}", app("'```` @all <b>'"))),
        "-o markdown",
    );
    let lines = Vec::from_iter(run.stdout.lines());
    assert_eq!(
        (lines[0], lines[2], lines[5], lines.len()),
        ("### Network changes: 1 opening", "`````diff", "`````", 8),
        "{run:?}"
    );
    assert!(lines[4].contains("@all <b>"));
}

fn git(folder: &TempDir, line: &str) -> String {
    let mut git = Command::new("git");
    git.args("-c user.name=test -c user.email=test@example.com".split(' ')).args(line.split(' '));
    git.env("GIT_CONFIG_GLOBAL", "/dev/null").env_remove("GIT_DIR").env_remove("GIT_INDEX_FILE");
    let run = Run::of(git.current_dir(folder));
    assert_eq!(run.code, 0, "{run:?}");
    run.stdout
}

fn repository(files: &[(&str, &str)]) -> TempDir {
    let repository = folder(files);
    for line in ["init -q", "add .", "commit -qm first"] {
        git(&repository, line);
    }
    repository
}

#[test]
fn a_side_may_be_a_git_revision() {
    let repository = repository(&[("deploy/db.yaml", &into_db("")), ("docs/readme", "")]);
    assert_eq!(run_in(&repository, "diff git:HEAD .").code, 0);
    std::fs::write(repository.path().join("deploy/db.yaml"), "# Nothing is left.\n").unwrap();
    for (within, line) in [
        ("", "git:HEAD:deploy deploy"),
        ("deploy", "git:HEAD ."),
        ("docs", "git:HEAD:../deploy/db.yaml ../deploy"),
    ] {
        let run = run_in(repository.path().join(within), &format!("diff {line}"));
        assert!(run.code == 1 && run.stdout.contains("(HEAD:deploy/db.yaml:2)"), "{line}: {run:?}");
    }
    assert_eq!(git(&repository, "status --short"), " M deploy/db.yaml\n");
    run_in(&repository, "diff git:nowhere .").refused(&["cannot read `git:nowhere`"]);
    run_in(&repository, "diff git:HEAD:deplyo .").refused(&["there is no `deplyo`"]);
    run_in(&repository, "diff git:--help .").refused(&["names no revision"]);
}

#[test]
fn a_side_may_be_the_live_cluster_with_files_on_top() {
    let server = ApiServer::start_alone().unwrap();
    server.enter().unwrap();
    let isolating = policy("default/db", &app("db"));
    server
        .apply(&documents(&isolating).unwrap().into_iter().find(|it| it.is_object()).unwrap())
        .unwrap();
    let diff = |sides: &str, input: &str| {
        Run::of(
            command(&format!("diff {sides} -o json --kubeconfig"), input).arg(server.kubeconfig()),
        )
    };

    assert_eq!(diff("live live,-", &isolating).code, 0);
    let wider =
        policy("default/db", &format!("{}, ingress: [{{from: [{{{}}}]}}]", app("db"), app("web")));
    let opened = edges(&diff("live live,-", &wider).json()["opened"]);
    assert_eq!(opened, ["any app=web pod in default > any app=db pod in default: all"]);
}

#[test]
fn standard_input_serves_one_side_or_both() {
    assert_eq!(piped("diff -f - shop.yaml shop.yaml", &into_db("")).code, 0);
    assert_eq!(piped("diff - shop.yaml", &into_db("")).code, 1);
    piped("diff - -", "").refused(&["only once"]);
}

#[test]
fn the_script_for_ci_reports_a_change_and_fails_on_a_mistake() {
    let docs = include_str!("../../../../docs/guides/ci.md");
    let script = docs.split("```sh\n").nth(1).unwrap().split("```").next().unwrap();
    let case = |name: &str| {
        std::fs::read_to_string(format!("{ROOT}/tests/cases/control-plane/{name}.yaml")).unwrap()
    };
    let repository = repository(&[
        ("deploy/base.yaml", &case("base")),
        ("deploy/policies.yaml", &case("before")),
    ]);
    let path = format!(
        "{}:{}",
        crate::WEIR.strip_suffix("/weir").unwrap(),
        std::env::var("PATH").unwrap()
    );
    for (variant, code, words) in
        [("fixed", 0, "tenant-a/backup: all ports"), ("slip-ports", 1, "0.0.0.0/0: 8443/tcp")]
    {
        std::fs::write(repository.path().join("deploy/policies.yaml"), case(variant)).unwrap();
        let run = Run::of(
            Command::new("sh")
                .args(["-c", script, "-", "HEAD", "deploy"])
                .env("PATH", &path)
                .current_dir(&repository),
        );
        let report = std::fs::read_to_string(repository.path().join("network.md")).unwrap();
        assert!(run.code == code && report.contains(words), "{run:?} {report}");
    }
}

#[test]
fn a_redirect_is_rerouted_unless_only_its_name_changes() {
    let cached = dns_cache();
    assert_eq!(
        diff(&cached, &cached.replace("name: dns, namespace", "name: other, namespace"), "").code,
        0
    );
    let run = diff(cached.rsplit_once("---").unwrap().0, &cached, "");
    let wanted = [
        "Rerouted by CiliumLocalRedirectPolicy kube-system/dns",
        "kube-dns 53/udp lands on kube-system/cache:8080",
    ];
    assert!(run.code == 1 && wanted.iter().all(|it| run.stdout.contains(it)), "{run:?}");
}

#[test]
fn a_host_port_is_rerouted() {
    let with = |fields: &str| pod("a/web").replace("8080}", &format!("8080, {fields}}}"));
    let (none, open, local) =
        (with(""), with("hostPort: 80"), with("hostPort: 80, hostIP: 127.0.0.1"));
    assert_eq!(diff(&open, &open, "").code, 0);
    for (old, new, wanted) in [
        (&none, &open, json!(["host-port", 80, [], ["a/web:8080"]])),
        (&open, &none, json!(["host-port", 80, ["a/web:8080"], []])),
        (&local, &open, json!(["host-port", 80, ["a/web:8080 by 127.0.0.1"], ["a/web:8080"]])),
    ] {
        let json = diff(old, new, "-o json").json();
        assert_eq!(
            json!(["what", "port", "old", "new"].map(|it| &json["rerouted"][0][it])),
            wanted
        );
    }
}
