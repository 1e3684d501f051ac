//! The CNI plugin with no agent behind it.

use serde_json::{Value, json};

use crate::{Run, command, weir};

const POD: &str = "IgnoreUnknown=1;K8S_POD_NAME=web;K8S_POD_NAMESPACE=shop";

fn plugin(verb: &str, arguments: &str, config: &str) -> Run {
    let variables = [("CNI_COMMAND", verb), ("CNI_CONTAINERID", "c1"), ("CNI_ARGS", arguments)];
    Run::of(command("", config).envs(variables))
}

/// A sound config with one field changed, or removed if `value` is null.
fn config(field: &str, value: Value) -> String {
    let mut config = json!({
        "cniVersion": "1.1.0", "name": "pods", "type": "weir",
        "runDir": "/nonexistent/weir", "timeoutSeconds": 1,
        "prevResult": {"cniVersion": "1.1.0", "ips": [{"address": "10.244.1.2/24"}], "x": [1]},
    });
    config[field] = value;
    config.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    config.to_string()
}

fn sound() -> String {
    config("name", json!("pods"))
}

#[test]
fn version_lists_what_it_speaks() {
    let versions = json!(["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]);
    for (input, version) in [(r#"{"cniVersion": "0.4.0"}"#, "0.4.0"), ("", "1.1.0")] {
        let run = plugin("VERSION", "", input);
        assert_eq!(run.code, 0);
        assert_eq!(run.json(), json!({"cniVersion": version, "supportedVersions": versions}));
    }
}

#[test]
fn nothing_stands_in_the_way_of_a_teardown() {
    for verb in ["DEL", "GC"] {
        for config in [sound(), config("prevResult", Value::Null), "{".into()] {
            let run = plugin(verb, POD, &config);
            assert_eq!((run.code, run.stdout.as_str()), (0, ""), "{verb} {config}");
        }
    }
}

/// A failed STATUS would make the node unready, and a failed CHECK make CRI-O tear a pod down.
#[test]
fn a_missing_agent_harms_no_running_pod() {
    for verb in ["STATUS", "CHECK"] {
        let run = plugin(verb, POD, &sound());
        assert_eq!((run.code, run.stdout.as_str()), (0, ""), "{verb}");
    }
}

#[test]
fn a_container_that_is_no_pod_gets_its_result_back_unchanged() {
    let run = plugin("ADD", "IgnoreUnknown=1", &config("timeoutSeconds", json!(3600)));
    assert_eq!(run.code, 0);
    assert_eq!(run.json(), serde_json::from_str::<Value>(&sound()).unwrap()["prevResult"]);
}

#[test]
fn each_failure_is_the_specifications_json() {
    let previous = |result| config("prevResult", result);
    for (verb, arguments, config, code, words) in [
        ("ADD", POD, config("cniVersion", json!("0.2.0")), 1, "0.3.1"),
        ("ADD", POD, config("cniVersion", Value::Null), 1, "cniVersion"),
        ("CHECK", POD, config("cniVersion", json!("0.3.1")), 1, "0.4.0"),
        ("FROB", POD, sound(), 4, "CNI_COMMAND"),
        ("ADD", "K8S_POD_NAME=web;;=;x", sound(), 4, "K8S_POD_NAMESPACE"),
        ("ADD", POD, String::new(), 6, "JSON"),
        ("ADD", POD, "[1]".into(), 6, "JSON"),
        ("ADD", POD, "{\"a\":".repeat(100_000), 6, "JSON"),
        ("ADD", POD, " ".repeat(5 << 20), 6, "4 MiB"),
        ("ADD", POD, previous(json!({"ips": [{"address": "\u{1b}"}]})), 6, "CIDR"),
        ("ADD", POD, previous(json!({"interfaces": 3})), 6, "prevResult"),
        ("ADD", POD, previous(Value::Null), 7, "prevResult"),
        ("ADD", POD, config("runDir", json!("run")), 7, "runDir"),
        ("ADD", POD, config("timeoutSeconds", json!(1e300)), 7, "timeoutSeconds"),
        ("ADD", POD, config("timeoutSeconds", json!(-1)), 7, "timeoutSeconds"),
        ("ADD", POD, sound(), 11, "no agent answers at /nonexistent/weir"),
    ] {
        let run = plugin(verb, arguments, &config);
        let error = run.json();
        assert_eq!((run.code, &error["code"]), (1, &json!(code)), "{run:?}");
        assert!(error["msg"].as_str().unwrap().contains(words), "{run:?}");
        assert!(error["cniVersion"].is_string(), "{run:?}");
    }
}

#[test]
fn a_monitor_needs_an_agent_and_a_known_verdict() {
    weir("monitor --run-dir /nonexistent").refused(&["no agent answers", "--run-dir"]);
    weir("monitor --verdict denied").refused(&["denied", "would-drop"]);
}
