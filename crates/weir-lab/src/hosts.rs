//! Lines for `/etc/hosts` that stand in for the cluster's DNS.

use std::fmt::Write;
use std::net::IpAddr;

use itertools::Itertools;
use weir_model::services::headless::{Record, records};
use weir_model::{Cluster, Key};

pub(crate) fn hosts(cluster: &Cluster) -> String {
    let plain = |name: &str| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    let namesakes = cluster.services().counts_by(|service| &service.key.name);
    let mut text = String::new();
    for service in cluster.services() {
        let Key { namespace, name } = &service.key;
        if !plain(name) || !plain(namespace) {
            continue;
        }
        let mut add = |address: IpAddr, host: &str| {
            let long = format!("{host}.{namespace}");
            let short = if namesakes[name] == 1 { host } else { "" };
            let _ = writeln!(text, "{address} {long}.svc.cluster.local {long}.svc {long} {short}");
        };
        service.cluster_ips.iter().for_each(|&address| add(address, name));
        let records = if service.headless { records(cluster, service) } else { Vec::new() };
        for Record { ip, pod } in records {
            add(ip, name);
            let own = pod.and_then(|pod| pod.labels.get("statefulset.kubernetes.io/pod-name"));
            if let Some(own) = own.filter(|own| plain(own)) {
                add(ip, &format!("{own}.{name}"));
            }
        }
    }
    text
}
