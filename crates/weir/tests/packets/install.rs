//! What weir puts on a node that has nothing, and that `weir cleanup` takes all of it away again.

use std::fs;

use weir_lab::Options;
use weir_model::Family;

use crate::bed::{Bed, Client, WEIR, Want, eventually};
use crate::manifests::*;

fn config(plugin: &str) -> String {
    format!(r#"{{"cniVersion": "1.0.0", "name": "pods", "plugins": [{{"type": "{plugin}"}}]}}"#)
}

#[test]
fn the_bpffs_and_the_plugin_come_and_go() {
    let web = Service::new(1, &[WEB_A]);
    let bed = Bed::without_agents(&Options::default(), &list(&PODS, &[&web]));
    let (node, dir) = (bed.node(A), bed.lab.dir().join("root"));
    let (root, cgroup) = (dir.display(), bed.agent(A).cgroup.display());
    // A sysfs that only the lab sees, and so with no bpffs on it.
    node.run(&format!("mkdir -p {root}/sys {root}/conf {root}/bin")).unwrap();
    node.run(&format!("mount -t sysfs sysfs {root}/sys")).unwrap();
    fs::write(dir.join("conf/10-pods.conflist"), config("ptp")).unwrap();
    let state = || {
        let lines = [
            format!("find {root}/conf {root}/bin {root}/sys/fs/bpf"),
            format!("grep {root} /proc/mounts"),
            "nft list ruleset".into(),
            "tc qdisc".into(),
            "ip route show table all root 0/0".into(),
        ];
        (lines.map(|line| node.run(&line).unwrap()), dir.join("run").exists())
    };
    let before = state();

    let places =
        format!("--pin-dir {root}/sys/fs/bpf/weir --run-dir {root}/run --cni-conf-dir {root}/conf");
    // Twice, as at an upgrade.
    for _ in 0..2 {
        node.run(&format!("{WEIR} chart prepare --install-in {root}/bin")).unwrap();
    }
    let version = node.run(&format!("env CNI_COMMAND=VERSION {root}/bin/weir")).unwrap();
    assert!(version.contains("supportedVersions"));
    let flags = format!("agent --node-name {A} --cgroup-root {cgroup} {places} -f");
    let mut agent = node.command(WEIR).unwrap();
    agent.args(flags.split(' ')).arg(bed.file()).stderr(std::process::Stdio::null());
    let mut agent = agent.spawn().unwrap();
    let chained = || fs::read_to_string(dir.join("conf/00-weir.conflist")).unwrap_or_default();
    eventually("the agent", || {
        node.run(&format!("{WEIR} chart ready --run-dir {root}/run")).is_ok()
    });
    assert!(chained().contains("ptp") && chained().contains(&format!("{root}/run")));
    let served = |want| bed.expect([(Client::Pod(CLIENT_A), web.balancer(Family::V4), want)]);
    served(Want::Lands(&[WEB_A]));

    fs::write(dir.join("conf/10-pods.conflist"), config("bridge")).unwrap();
    eventually("the copy to follow", || chained().contains("bridge"));
    let cleanup = format!("{WEIR} cleanup {places} --cni-bin-dir {root}/bin");
    assert!(node.run(&cleanup).is_err());
    agent.kill().unwrap();
    agent.wait().unwrap();
    assert!(chained().contains("weir"));

    // Somebody else has come to use the bpffs, and then left it.
    node.run(&format!("mkdir {root}/sys/fs/bpf/other")).unwrap();
    assert!(!node.run(&cleanup).unwrap().contains("Unmounted"));
    node.run(&format!("rmdir {root}/sys/fs/bpf/other")).unwrap();
    assert!(node.run(&cleanup).unwrap().contains("Unmounted"));
    assert_eq!(state(), before);
    served(Want::Untouched);
}
