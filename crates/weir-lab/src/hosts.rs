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

#[cfg(test)]
mod tests {
    use weir_model::complete::{Gaps, complete};
    use weir_model::{Labels, Pod, Service};

    use super::*;

    #[test]
    fn a_headless_service_names_its_ready_pods_and_each_of_a_stateful_set() {
        let pod = |name: &str, last: u8, ready| {
            let labels = [("app", "db"), ("statefulset.kubernetes.io/pod-name", name)];
            let (key, ips) = (Key::new("shop", name), vec![IpAddr::from([10, 244, 0, last])]);
            let labels = Labels::default().with(labels);
            Pod { key, labels, ips: ips.into_iter().collect(), ready, ..Pod::default() }.into()
        };
        let selector = Labels::default().with([("app", "db")]);
        let key = Key::new("shop", "peers");
        let peers = Service { key, selector, headless: true, ..Service::default() };
        let objects = vec![pod("db-0", 2, true), pod("db-1", 3, false), peers.into()];
        assert_eq!(
            hosts(&complete(objects, Vec::new(), Gaps::MakeUp)),
            "10.244.0.2 peers.shop.svc.cluster.local peers.shop.svc peers.shop peers\n\
             10.244.0.2 db-0.peers.shop.svc.cluster.local db-0.peers.shop.svc db-0.peers.shop db-0.peers\n"
        );
    }
}
