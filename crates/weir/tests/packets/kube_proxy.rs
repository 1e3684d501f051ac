//! The real kube-proxy, on one node of a lab that has an API server.

use std::process::{Child, Command, Stdio};

use weir_lab::Host;
use weir_model::Family;

use crate::bed::eventually;
use crate::live::cluster::Live;
use crate::manifests::Pod;

/// Killed when dropped, which leaves its rules.
pub struct KubeProxy {
    process: Child,
    node: Host,
    mode: &'static str,
}

impl KubeProxy {
    pub fn command(live: &Live, node: &str, mode: &str) -> Command {
        // The zeros keep it from touching settings of the whole machine.
        let flags = format!(
            "--proxy-mode {mode} --hostname-override {node} --oom-score-adj 0 \
             --cluster-cidr 10.244.0.0/16,fd00:10:244::/48 --conntrack-max-per-core 0 \
             --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0"
        );
        let mut command = live.bed.node(node).command("kube-proxy").unwrap();
        command.args(flags.split(' ')).arg("--kubeconfig").arg(live.server.kubeconfig());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    pub fn start(live: &Live, node: &str, mode: &'static str) -> Self {
        let process = Self::command(live, node, mode).spawn();
        let process = process.expect("kube-proxy is not on PATH; `./dev test` installs it");
        Self { process, node: live.bed.node(node), mode }
    }

    /// Waits until its rules name `backend` in both families.
    pub fn wait_for(&self, backend: Pod) {
        let lists = match self.mode {
            "nftables" => ["nft list table ip kube-proxy", "nft list table ip6 kube-proxy"],
            _ => ["iptables-save", "ip6tables-save"],
        };
        for (family, list) in Family::ALL.into_iter().zip(lists) {
            let address = backend.ips().ip(family).to_string();
            let is_named = || self.node.run(list).is_ok_and(|rules| rules.contains(&address));
            eventually("kube-proxy's rules", is_named);
        }
    }
}

impl Drop for KubeProxy {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
