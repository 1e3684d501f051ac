//! A fix to a virtual cluster's chart, and the two stray dashes that came with it.

use crate::Run;
use crate::manifests::{ROOT, edges, hold_to_docs, run_in};

const CASES: &str = "tests/cases/control-plane";
const PLANE: &[&str] = &["tenant-a/api", "tenant-a/etcd", "tenant-a/syncer"];
const WORK: &[&str] = &["tenant-a/web", "tenant-a/db"];
const DNS: &str = "tcp 53-53 udp 53-53";

fn weir(line: &str) -> Run {
    run_in(format!("{ROOT}/{CASES}"), line)
}

fn pairs(from: &[&str], to: &[&str], ports: &str) -> Vec<String> {
    from.iter()
        .flat_map(|from| to.iter().map(move |to| format!("{from} > {to}: {ports}")))
        .collect()
}

#[test]
fn diff_gives_exactly_the_edges_that_changed_and_speaks_of_pods_to_come() {
    let strangers = [
        "kube-system/coredns",
        "kube-system/metrics",
        "tenant-a/backup",
        "tenant-b/api",
        "tenant-b/web",
    ];
    let but_8443 = "tcp 1-8442 tcp 8444-65535 udp 1-65535 sctp 1-65535";
    let rest_of_namespace = "any pod in tenant-a, except managed-by=a pods and release=a pods";
    let any_pod = "any pod, except managed-by=a pods in tenant-a and release=a pods in tenant-a";
    let lookalikes =
        "any k8s-app=kube-dns pod in tenant-a, except managed-by=a pods and release=a pods";
    let system = "any pod in kube-system, except k8s-app=kube-dns pods";
    for (old, new, exactly, also) in [
        (
            "before",
            "fixed",
            [
                pairs(PLANE, &["kube-system/coredns"], DNS),
                pairs(PLANE, &["tenant-a/backup"], "all"),
            ],
            [vec![], pairs(PLANE, &[rest_of_namespace], "all")],
        ),
        (
            "fixed",
            "slip-selectors",
            [pairs(PLANE, &["kube-system/metrics"], DNS), vec![]],
            [pairs(PLANE, &[system, lookalikes], DNS), vec![]],
        ),
        (
            "fixed",
            "slip-ports",
            [
                [pairs(WORK, &strangers, "tcp 8443-8443"), pairs(WORK, PLANE, but_8443)].concat(),
                vec![],
            ],
            [pairs(WORK, &[any_pod, "0.0.0.0/0"], "tcp 8443-8443"), vec![]],
        ),
    ] {
        for (old, new, lists) in
            [(old, new, ["opened", "closed"]), (new, old, ["closed", "opened"])]
        {
            let run = weir(&format!("diff -f base.yaml {old}.yaml {new}.yaml -o json"));
            let json = run.json();
            assert_eq!(
                (run.code, json["rerouted"].as_array().unwrap().len()),
                (1, 0),
                "{old} {new}"
            );
            for (at, list) in lists.into_iter().enumerate() {
                let all = edges(&json[list]);
                let existing =
                    all.iter().filter(|edge| !edge.contains("any ") && !edge.contains("0.0.0.0/0"));
                let mut wanted = exactly[at].clone();
                wanted.sort();
                assert_eq!(Vec::from_iter(existing.cloned()), wanted, "{old} {new} {list}");
                assert!(
                    also[at].iter().all(|edge| all.contains(edge)),
                    "{old} {new} {list}: {all:#?}"
                );
                assert_eq!(all.is_empty(), wanted.is_empty());
            }
        }
    }
    for variant in ["before", "fixed", "slip-selectors", "slip-ports"] {
        assert_eq!(weir(&format!("diff -f base.yaml {variant}.yaml {variant}.yaml")).code, 0);
    }
}

#[test]
fn diff_needs_no_pods() {
    let json = weir("diff fixed.yaml slip-ports.yaml -o json").json();
    let opened = edges(&json["opened"]);
    assert!(
        opened.contains(&"any managed-by=a pod in tenant-a > ::/0: tcp 8443-8443".into()),
        "{opened:#?}"
    );
    let cause = &json["opened"][0]["cause"];
    assert_eq!((&cause["file"], &cause["line"]), (&"slip-ports.yaml".into(), &16.into()));
}

#[test]
fn check_finds_each_mistake_and_nothing_in_the_fix() {
    for (variant, wanted) in [
        (
            "before",
            Some((
                "error dns-blocked control-plane 20",
                &["tenant-a/syncer cannot reach kube-system/kube-dns on port 53"][..],
            )),
        ),
        ("fixed", None),
        (
            "slip-selectors",
            Some((
                "warning split-peer control-plane 36",
                &["no pod in tenant-a", "just above it", "drop the dash"],
            )),
        ),
        (
            "slip-ports",
            Some((
                "warning split-rule workloads 17",
                &["ports alone precedes", "every one of those ports", "drop the dash"],
            )),
        ),
    ] {
        let run = weir(&format!("check -f base.yaml -f {variant}.yaml -o json"));
        let findings = run.json()["findings"].as_array().unwrap().clone();
        assert_eq!(
            (run.code, findings.len()),
            (i32::from(wanted.is_some()), usize::from(wanted.is_some())),
            "{run:?}"
        );
        let Some((summary, words)) = wanted else { continue };
        let text = |field: &str| findings[0][field].as_str().unwrap();
        let name = text("object").strip_prefix("NetworkPolicy/tenant-a/").unwrap();
        assert_eq!(
            format!("{} {} {name} {}", text("severity"), text("rule"), findings[0]["line"]),
            summary
        );
        assert_eq!(text("file"), format!("{variant}.yaml"));
        assert!(words.iter().all(|word| text("message").contains(word)), "{run:?}");
    }
}

#[test]
fn a_chart_alone_is_checked_under_a_stated_assumption() {
    let before = weir("check -f before.yaml");
    assert!(
        before.code == 1 && before.stdout.contains("it is assumed to be the k8s-app=kube-dns pods"),
        "{before:?}"
    );
    assert!(weir("check -f slip-selectors.yaml").stdout.starts_with("warning[split-peer]"));
    assert_eq!(
        weir("check -f fixed.yaml").stdout,
        "Read 3 objects from 1 file.\n0 errors, 0 warnings, 0 notes\n"
    );
}

#[test]
fn the_docs_show_what_weir_prints() {
    hold_to_docs(include_str!("../../../../docs/reference/reach.md"), CASES);
    hold_to_docs(include_str!("../../../../docs/reference/diff.md"), CASES);
    hold_to_docs(include_str!("../../../../docs/reference/check.md"), CASES);
    hold_to_docs(include_str!("../../../../docs/reference/isolate.md"), "examples");
}
