//! Every case, through `weir test --packets --datapath ovs`.

use std::path::PathBuf;

use crate::cases::{files, hold};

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
