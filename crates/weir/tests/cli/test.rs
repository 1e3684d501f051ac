use std::fs;

use serde_json::json;

use crate::{Run, command, piped, weir};

/// Checks `flows`, the first of which is on line 5, against `shop.yaml`.
fn check(flags: &str, flows: &[&str]) -> Run {
    let head = "apiVersion: weir.dev/v1alpha1\nkind: FlowTest\nmetadata: {name: office}\nflows:\n";
    let flows: String = flows.iter().map(|flow| format!("  - {{{flow}}}\n")).collect();
    piped(&format!("test -f shop.yaml -f - {flags}"), &format!("{head}{flows}"))
}

const ADMITTED: &str = "from: 192.168.77.1, to: '192.168.77.150:80'";
const STRANGER: &str = "from: 192.168.79.1, to: '192.168.77.150:80'";

#[test]
fn every_service_case_holds() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/cases/services");
    let files: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(files.len() >= 29);
    for file in files {
        let run = Run::of(command("test -o json -f", "").arg(&file));
        let flows = fs::read_to_string(&file).unwrap().matches("expect:").count();
        assert_eq!(
            (run.code, &run.json()["passed"]),
            (0, &json!(flows)),
            "{file:?}: {}",
            run.stdout
        );
    }
}

#[test]
fn a_pass_is_one_line_after_the_summary() {
    let exact = format!(
        "{ADMITTED}, expect: allow, pods: [default/web-1], addresses: ['10.244.1.10:8080']"
    );
    let run = check("", &[&exact, &format!("{STRANGER}, expect: drop")]);
    assert_eq!(
        (run.code, run.stdout.as_str()),
        (0, "Read 5 objects from 2 files.\nok: 2 flows in 1 FlowTest\n")
    );
}

#[test]
fn a_failure_has_its_line_what_was_expected_what_came_and_the_story() {
    for (flow, expectation, want) in [
        (STRANGER, "expect: allow", "expected allow, got drop (source-range)"),
        (
            STRANGER,
            "expect: drop, reason: no-endpoints",
            "expected drop (no-endpoints), got drop (source-range)",
        ),
        (ADMITTED, "expect: allow, pods: []", "expected pods [], got pods [default/web-1]"),
        (
            ADMITTED,
            "expect: allow, pods: [default/web-1, default/web-2]",
            "got pods [default/web-1]",
        ),
        (
            ADMITTED,
            "expect: allow, addresses: ['10.244.1.10:80']",
            "got addresses [10.244.1.10:8080]",
        ),
    ] {
        let run =
            check("", &[&format!("{ADMITTED}, expect: allow"), &format!("{flow}, {expectation}")]);
        let first = run.stdout.lines().next().unwrap();
        assert!(first.starts_with("FAIL <stdin>:6: 192.168.7") && first.ends_with(want), "{first}");
        assert!(run.stdout.contains("192.168.77.0/24"), "{run:?}");
        assert!(run.stdout.ends_with("\nfailed: 1 of 2 flows in 1 FlowTest\n"), "{run:?}");
        assert_eq!(run.code, 1);
    }
}

#[test]
fn the_json_has_every_flow() {
    let flows = [&format!("{ADMITTED}, expect: allow")[..], &format!("{STRANGER}, expect: allow")];
    let run = check("-o json", &flows);
    let json = run.json();
    assert_eq!((run.code, &json["passed"], &json["failed"]), (1, &json!(1), &json!(1)));
    let want = json!({
        "test": "office", "file": "<stdin>", "line": 6, "passed": false,
        "from": "192.168.79.1", "to": "192.168.77.150:80", "node": "node-a",
        "failures": [{"expected": "allow", "got": "drop (source-range)"}],
        "verdict": "drop", "reason": "source-range", "backends": [],
    });
    for (field, value) in want.as_object().unwrap() {
        assert_eq!(&json["flows"][1][field], value, "{field}");
    }
}

#[test]
fn a_test_that_cannot_be_run_is_bad_input() {
    weir("test").refused(&["-f"]);
    weir("test -f shop.yaml").refused(&["no FlowTest"]);
    let flows = [
        "from: default/web-3, to: '10.0.0.1:80', expect: allow",
        "from: 'node:node-a', to: 'svc:default/db:80', expect: drop",
    ];
    check("", &flows).refused(&[
        "default/web-3",
        "<stdin>:5",
        "no Service default/db",
        "<stdin>:6",
    ]);
}

#[test]
fn what_no_proxy_serves_has_no_frontend_or_backend() {
    let run = weir("test -f ignored.yaml");
    assert_eq!(
        (run.code, run.stdout.as_str()),
        (0, "Read 8 objects from 1 file.\nok: 3 flows in 1 FlowTest\n"),
        "{run:?}"
    );
    assert!(run.stderr.contains("names no Service"), "{run:?}");
}
