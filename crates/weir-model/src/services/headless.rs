//! The pods that a headless Service stands for: those whose addresses DNS gives for its name.

use std::net::IpAddr;

use itertools::Itertools;

use crate::{Cluster, Key, Pod, Service};

/// One address in the DNS answer for a headless Service.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub ip: IpAddr,
    pub pod: Option<&'a Pod>,
}

/// By its slices if the input has any, else by its selector. Only ready endpoints are published.
pub fn records<'a>(cluster: &'a Cluster, service: &Service) -> Vec<Record<'a>> {
    let namespace = &service.key.namespace;
    let mut slices = cluster.slices_of(&service.key).peekable();
    if slices.peek().is_some() || service.selector.is_empty() {
        let ready = slices.flat_map(|slice| &slice.endpoints).filter(|endpoint| endpoint.ready);
        let records = ready.unique_by(|endpoint| endpoint.ip).map(|endpoint| {
            let named = || cluster.pod(&Key::new(namespace.clone(), endpoint.pod.clone()?));
            Record { ip: endpoint.ip, pod: cluster.pod_at(endpoint.ip).or_else(named) }
        });
        return records.collect();
    }
    let is_published = |pod: &&Pod| {
        pod.labels.include(&service.selector)
            && !pod.finished
            && (service.publish_not_ready || pod.ready && !pod.terminating)
            && !cluster.made_up.second_replicas.contains(&pod.key)
    };
    let pods = cluster.pods_in(namespace).filter(is_published);
    let all = pods.flat_map(|pod| pod.ips.iter().map(move |&ip| Record { ip, pod: Some(pod) }));
    let is_asked_for = |record: &Record| {
        service.families.is_empty() || service.families.iter().any(|it| it.holds(record.ip))
    };
    all.filter(is_asked_for).unique_by(|record| record.ip).collect()
}
