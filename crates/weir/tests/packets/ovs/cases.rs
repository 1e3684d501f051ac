//! Every case, through `weir test --packets --datapath ovs`.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::cases::{files, hold};
use crate::test_cluster::WEIR;

fn all_hold(cases: impl IntoIterator<Item = Vec<PathBuf>>) {
    hold(cases, &["--datapath", "ovs"]);
}

fn each_alone(folder: &str) -> impl Iterator<Item = Vec<PathBuf>> {
    files(folder).into_iter().map(|file| vec![file])
}

#[test]
fn services() {
    all_hold(each_alone("services"));
}

#[test]
fn policy() {
    all_hold(each_alone("policy"));
}

#[test]
fn redirects() {
    all_hold(each_alone("redirect"));
}

#[test]
fn control_plane() {
    let (base, variants): (Vec<_>, Vec<_>) =
        files("control-plane").into_iter().partition(|file| file.ends_with("base.yaml"));
    all_hold(variants.into_iter().map(|variant| [&base[..], &[variant]].concat()));
}

#[test]
fn replicas_headless_services_and_host_ports() {
    all_hold(each_alone("workloads"));
}

/// A file, its one flow that this datapath cannot let through, and the words that report that.
const LACKING: [(&str, &str, &str); 2] = [
    ("calico-protocols.yaml", "shop/icmp:3.4/icmp", "lacks ICMP messages"),
    ("cilium-protocols.yaml", "shop/any:9/sctp", "lacks SCTP"),
];

#[test]
fn vendors() {
    let is_whole = |it: &Vec<PathBuf>| !LACKING.iter().any(|(name, ..)| it[0].ends_with(name));
    all_hold(each_alone("vendor").filter(is_whole));
}

#[test]
fn what_it_lacks_of_the_vendors_rules_is_dropped_and_reported() {
    for (name, target, words) in LACKING {
        let file = files("vendor").into_iter().find(|it| it.ends_with(name)).unwrap();
        let weir = |arguments: &[&str]| -> Value {
            let mut command = Command::new(WEIR);
            let output =
                command.args(arguments).args(["-o", "json", "-f"]).arg(&file).output().unwrap();
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
        };
        let result = weir(&["test", "--packets", "--datapath", "ovs"]);
        let failed = result["flows"].as_array().unwrap().iter().filter(|it| it["passed"] == false);
        let dropped = json!([{"expected": "allow", "got": "drop with real packets"}]);
        assert_eq!(
            Vec::from_iter(failed.map(|it| (&it["to"], &it["failures"]))),
            [(&json!(target), &dropped)]
        );

        let refused = ["node-a", "node-b"]
            .map(|node| weir(&["flows", "--node", node])["refused"].to_string());
        assert!(refused.concat().contains(words), "{name}: {refused:?}");
    }
}
