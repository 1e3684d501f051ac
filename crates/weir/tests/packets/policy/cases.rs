//! Every policy case, through `weir test --packets`.

use crate::cases::{files, hold};

fn all_hold(wiring: &str, socket_translation: &str, short_cut: &str) {
    let (base, variants): (Vec<_>, Vec<_>) =
        files("control-plane").into_iter().partition(|file| file.ends_with("base.yaml"));
    let variants = variants.into_iter().map(|variant| [&base[..], &[variant]].concat());
    hold(
        files("policy").into_iter().map(|file| vec![file]).chain(variants),
        &["--wiring", wiring, "--socket-translation", socket_translation, "--short-cut", short_cut],
    );
}

#[test]
fn on_routed_veths_with_both_fast_paths() {
    all_hold("routed", "all", "on");
}

#[test]
fn on_routed_veths_with_only_socket_translation() {
    all_hold("routed", "all", "off");
}

#[test]
fn on_routed_veths_with_only_the_short_cut() {
    all_hold("routed", "off", "on");
}

#[test]
fn on_routed_veths_with_no_fast_path() {
    all_hold("routed", "off", "off");
}

#[test]
fn on_a_bridge_with_both_fast_paths() {
    all_hold("bridge", "all", "on");
}

#[test]
fn on_a_bridge_with_only_socket_translation() {
    all_hold("bridge", "all", "off");
}

#[test]
fn on_a_bridge_with_only_the_short_cut() {
    all_hold("bridge", "off", "on");
}

#[test]
fn on_a_bridge_with_no_fast_path() {
    all_hold("bridge", "off", "off");
}
