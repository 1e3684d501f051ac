//! Every Service case, through `weir test --packets`.

use std::path::Path;
use std::process::Command;

use crate::bed::WEIR;

fn all_hold(wiring: &str, socket_translation: &str) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cases/services");
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    assert!(!files.is_empty());
    let mut failures = String::new();
    for file in files {
        let mut weir = Command::new(WEIR);
        weir.args([
            "test",
            "--packets",
            "--wiring",
            wiring,
            "--socket-translation",
            socket_translation,
        ]);
        let output = weir.arg("-f").arg(&file).output().unwrap();
        if !output.status.success() {
            let said =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            // The indented lines are the model's story, which `weir explain` can tell again.
            let lines = said.lines().filter(|line| !line.is_empty() && !line.starts_with(' '));
            failures += &format!("{}: {}\n", file.display(), output.status);
            failures.extend(lines.flat_map(|line| [line, "\n"]));
        }
    }
    assert!(failures.is_empty(), "{failures}");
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
