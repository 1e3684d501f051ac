//! `weir lab` and `weir test --packets`, as people run them.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::test_cluster::{WEIR, eventually};

fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples").join(name)
}

fn lab(file: &Path, arguments: &[&str]) -> Command {
    let mut weir = Command::new(WEIR);
    weir.args(["lab", "-f"]).arg(file).args(arguments);
    weir
}

fn fed(mut command: Command, input: &str) -> Output {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    child.wait_with_output().unwrap()
}

#[track_caller]
fn assert_says(output: &Output, code: i32, text: &str) {
    let said = String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned();
    assert!(output.status.code() == Some(code) && said.contains(text), "{}: {said}", output.status);
}

/// Its flows hold only together with the policies that `weir isolate` writes for them.
const VIRTUAL_CLUSTER: &str = "virtual-cluster.yaml";

#[test]
fn the_policies_that_isolate_writes_hold_with_real_packets() {
    let (input, policies) = (example(VIRTUAL_CLUSTER), tempfile::NamedTempFile::new().unwrap());
    let isolate = "isolate tenant-a tenant-b --group-by release --group-by managed-by -f";
    let written = Command::new(WEIR).args(isolate.split(' ')).arg(&input).output().unwrap();
    std::fs::write(&policies, written.stdout).unwrap();
    let mut weir = Command::new(WEIR);
    weir.args(["test", "--packets", "-f"]).arg(input).arg("-f").arg(policies.path());
    assert_says(&weir.output().unwrap(), 0, "ok");
}

#[test]
fn every_example_holds_with_real_packets() {
    // The other examples of redirects name real metadata addresses, and so are checked only offline.
    let all = example("").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let all = all.filter(|path| !path.ends_with("redirects") && !path.ends_with(VIRTUAL_CLUSTER));
    for path in all.chain([example("redirects/node-local-dns.yaml")]) {
        let mut weir = Command::new(WEIR);
        weir.args(["test", "--packets", "--datapath", "ebpf", "-f"]).arg(path);
        assert_says(&weir.output().unwrap(), 0, "ok");
    }
}

#[test]
fn both_commands_build_a_real_network_by_its_name() {
    let file = example("source-ranges.yaml");
    let mut weir = Command::new(WEIR);
    weir.args(["test", "--packets", "--network", "calico-vxlan", "-f"]).arg(&file);
    assert_says(&weir.output().unwrap(), 0, "ok");
    let links = |network| lab(&file, &["--network", network, "--", "ip", "link"]).output().unwrap();
    assert_says(&links("flannel-vxlan"), 0, "flannel.1");
    assert_says(&links("flanel"), 2, "flannel-vxlan");
}

#[test]
fn curl_reaches_a_service_as_a_pod_a_node_and_an_outside_address() {
    for (source, url, reply) in [
        ("default/client", "web", "from 10.244.1.11:"),
        ("node:node-b", "web.default.svc.cluster.local", "default/web-"),
        ("192.168.77.10", "192.168.77.150", "default/web-"),
        ("default/client", "203.0.113.9:1234", "outside was reached on 203.0.113.9:1234"),
    ] {
        let curl = ["--as", source, "--", "curl", "-sSf", "-m", "20", url];
        assert_says(&lab(&example("source-ranges.yaml"), &curl).output().unwrap(), 0, reply);
    }
}

#[test]
fn a_chart_with_no_nodes_or_addresses_runs_from_standard_input_or_a_pipe() {
    let chart = std::fs::read_to_string(example("chart.yaml")).unwrap();
    for file in ["-", "/dev/stdin"] {
        let curl = ["-n", "shop", "--as", "shop/frontend", "--", "curl", "-sSf", "-m", "20", "api"];
        assert_says(&fed(lab(Path::new(file), &curl), &chart), 0, "shop/api was reached");
    }
}

#[test]
fn the_shell_reads_standard_input_and_its_exit_code_is_passed_on() {
    let mut weir = lab(&example("source-ranges.yaml"), &["--as", "default/client"]);
    weir.env("SHELL", "/bin/sh");
    assert_says(&fed(weir, "cat /proc/net/fib_trie; exit 7"), 7, "10.244.1.11");
}

#[test]
fn nothing_is_left_behind_however_the_lab_ends() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL] {
        let script = "sleep 100 & echo $!; grep -o 'weir-lab-[^/]*' /proc/self/cgroup; wait";
        let mut weir = lab(&example("source-ranges.yaml"), &["--", "sh", "-c", script]);
        let mut weir = weir.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(weir.stdout.take().unwrap()).lines().map(Result::unwrap);
        let (sleeper, name) = (lines.next().unwrap(), lines.next().unwrap());
        let mounts = std::fs::read_to_string("/proc/mounts").unwrap();
        assert!(!mounts.contains(&name), "the lab's mounts show outside it");
        let dir = std::env::temp_dir().join(name);
        assert!(dir.exists());

        kill(Pid::from_raw(weir.id() as i32), signal).unwrap();
        let status = weir.wait().unwrap();
        if signal == Signal::SIGKILL {
            eventually("the janitor", || !dir.exists());
        } else {
            assert_eq!((status.code(), dir.exists()), (Some(128 + signal as i32), false));
        }
        // The folder goes last, once the cgroup is empty and removed.
        let left = std::fs::read(format!("/proc/{sleeper}/cmdline")).unwrap_or_default();
        assert_eq!(left, b"");
    }
}

#[test]
fn the_next_lab_sweeps_up_after_one_that_died_with_its_janitor() {
    let file = example("source-ranges.yaml");
    let script = "grep -o 'weir-lab-[^/]*' /proc/self/cgroup; sleep 100";
    let mut weir = lab(&file, &["--", "sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
    let name = BufReader::new(weir.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let dir = std::env::temp_dir().join(name);

    let children =
        std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", weir.id())).unwrap();
    let is_janitor = |pid: &&str| {
        std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap().contains("janitor")
    };
    let janitor = children.split_whitespace().find(is_janitor).unwrap();
    kill(Pid::from_raw(janitor.parse().unwrap()), Signal::SIGKILL).unwrap();
    weir.kill().unwrap();
    weir.wait().unwrap();

    assert!(lab(&file, &["--", "true"]).status().unwrap().success());
    assert!(!dir.exists());
}

#[test]
fn packets_that_contradict_a_flow_fail_it() {
    let manifests = std::fs::read_to_string(example("source-ranges.yaml")).unwrap();
    let mut weir = Command::new(WEIR);
    weir.args(["test", "--packets", "-f", "-"]);
    let output = fed(weir, &manifests.replace("expect: drop", "expect: reject"));
    assert_says(&output, 1, "expected reject, got drop with real packets");
}

#[test]
fn the_agents_of_a_lab_read_policies_as_its_command_does() {
    let manifests = "
{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: {containers: [{name: c, image: i}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: b}, spec: {containers: [{name: c, image: i}]}}
---
{apiVersion: projectcalico.org/v3, kind: NetworkPolicy, metadata: {name: p}, spec: {types: [Egress]}}
---
apiVersion: cilium.io/v2
kind: CiliumNetworkPolicy
metadata: {name: p}
spec:
  endpointSelector: {}
  ingress: [{fromEndpoints: [{matchLabels: {io.cilium.k8s.policy.cluster: east}}]}]
---
apiVersion: weir.dev/v1alpha1
kind: FlowTest
metadata: {name: t}
flows: [{from: default/a, to: 'default/b:80', expect: allow}]
";
    let mut weir = Command::new(WEIR);
    weir.args("test --packets -f - --policy-kinds cilium --cilium-cluster-name east".split(' '));
    assert_says(&fed(weir, manifests), 0, "ok");
}

#[test]
fn what_the_lab_cannot_do_is_refused_with_the_cure() {
    let file = example("source-ranges.yaml");
    let weir = |arguments: &[&str]| Command::new(WEIR).args(arguments).output().unwrap();
    assert_says(&weir(&["lab", "--", "true"]), 2, "kubectl get");
    assert_says(
        &weir(&["test", "--wiring", "bridge", "-f", file.to_str().unwrap()]),
        2,
        "--packets",
    );
    assert_says(
        &lab(&file, &["--as", "default/clint", "--", "true"]).output().unwrap(),
        2,
        "default/client",
    );

    let manifests = std::fs::read_to_string(&file).unwrap();
    let clashing = manifests.replace("172.18.0.12", "198.18.124.1");
    assert_says(&fed(lab(Path::new("-"), &["--", "true"]), &clashing), 2, "its own links");

    // In a user namespace with no mapping, a process is nobody but can still read its own files.
    let mut nobody = Command::new("unshare");
    nobody.args(["--user", WEIR, "lab", "-f", "-", "--", "true"]);
    assert_says(&fed(nobody, &manifests), 2, "sudo");
}
