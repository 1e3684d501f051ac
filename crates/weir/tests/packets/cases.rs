//! Every Service case, through `weir test --packets`.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::test_cluster::WEIR;

/// The files of one folder of cases.
pub fn files(folder: &str) -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cases").join(folder);
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|it| it == "yaml"));
    files.sort();
    assert!(!files.is_empty());
    files
}

/// Each case is one or more files.
pub fn hold(cases: impl IntoIterator<Item = Vec<PathBuf>>, flags: &[&str]) {
    let mut failures = String::new();
    for files in cases {
        let mut weir = Command::new(WEIR);
        weir.args(["test", "--packets"]).args(flags);
        weir.args(files.iter().flat_map(|file| [Path::new("-f"), file]));
        let output = weir.output().unwrap();
        if !output.status.success() {
            let said =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            // The indented lines are the model's history, which `weir explain` can tell again.
            let lines = said.lines().filter(|line| !line.is_empty() && !line.starts_with(' '));
            failures += &format!("{files:?}: {}\n", output.status);
            failures.extend(lines.flat_map(|line| [line, "\n"]));
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

fn all_hold(wiring: &str, socket_translation: &str) {
    let cases = files("services").into_iter().map(|file| vec![file]);
    hold(cases, &["--wiring", wiring, "--socket-translation", socket_translation]);
}

#[test]
fn on_routed_veths_with_socket_translation() {
    all_hold("routed", "all");
}

#[test]
fn on_routed_veths_without_socket_translation() {
    all_hold("routed", "off");
}

#[test]
fn on_a_bridge_with_socket_translation() {
    all_hold("bridge", "all");
}

#[test]
fn on_a_bridge_without_socket_translation() {
    all_hold("bridge", "off");
}

#[test]
fn replicas_headless_services_and_host_ports() {
    hold(files("workloads").into_iter().map(|file| vec![file]), &[]);
}
