//! Makes up a second pod for a workload that has one, and is asked whether it can call itself.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::pool::{Pool, Use};
use super::stand_ins::{POD_INDEX, label_ordinal};
use crate::services::headless;
use crate::{Cluster, ContainerPort, Family, Host, Key, Node, Pod, Query, Source};

/// Gives a second replica to each workload that calls itself in one of `queries` and has none. An
/// autoscaler or a rolling update would give it one too.
pub fn add_twins<'a>(cluster: &mut Cluster, queries: impl IntoIterator<Item = &'a Query>) {
    let lonely = queries.into_iter().filter_map(|query| lonely_caller(cluster, query));
    for key in BTreeSet::from_iter(lonely.map(|pod| pod.key.clone())) {
        let Some(twin) = cluster.pod(&key).map(|pod| twin(cluster, pod)) else { continue };
        cluster.made_up.addresses.extend(&twin.ips);
        cluster.made_up.placements.insert(twin.key.clone());
        cluster.made_up.second_replicas.insert(twin.key.clone());
        cluster.made_up.twins.insert(twin.key.clone());
        cluster.extend([twin.into()]);
    }
}

fn lonely_caller<'a>(cluster: &'a Cluster, query: &Query) -> Option<&'a Pod> {
    let Source::Pod(workload) = &query.from else { return None };
    let pods = cluster.pods_in(&workload.namespace).filter(|pod| pod.belongs_to(workload));
    let pod = pods.filter(|pod| pod.is_selectable()).exactly_one().ok()?;
    let calls_itself = match &query.to.host {
        Host::Pod(key) => key == workload || *key == pod.key,
        Host::Service(key) => cluster.service(key).filter(|it| it.headless).is_some_and(|it| {
            let records = headless::records(cluster, it);
            records.iter().any(|record| pod.ips.contains(&record.ip))
        }),
        Host::Node(_) | Host::Address(_) => false,
    };
    (calls_itself && pod.stand_in).then_some(pod)
}

fn twin(cluster: &Cluster, pod: &Pod) -> Pod {
    let ordinal = pod.labels.get(POD_INDEX).and_then(|it| it.parse::<u32>().ok());
    let workload = pod.shown();
    let named =
        |number| Key::new(workload.namespace.clone(), format!("{}-{number}", workload.name));
    let first = ordinal.map_or(2, |ordinal| u64::from(ordinal) + 1);
    let number = (first..).find(|&it| cluster.pod(&named(it)).is_none()).unwrap_or(first);
    let key = named(number);

    let endpoints = cluster.services().flat_map(|it| cluster.slices_of(&it.key));
    let used = (cluster.pods().flat_map(|pod| pod.ips.iter().copied()))
        .chain(cluster.nodes().flat_map(Node::addresses))
        .chain(endpoints.flat_map(|slice| &slice.endpoints).map(|endpoint| endpoint.ip));
    let mut pool = Pool::new(used.collect(), &[]);
    let node = pod.node.as_deref().and_then(|name| cluster.node(name));
    let ranges = node.map_or(&[][..], |node| &node.pod_cidrs);
    let ips = pod.ips.iter().filter_map(|&ip| pool.take(Use::Pod, &key, Family::of(ip), ranges));
    let ips = ips.collect();

    // It takes no hostPort and is not ready, so that no other flow lands on it.
    let ports = pod.ports.iter().map(|port| ContainerPort { host_port: None, ..port.clone() });
    let mut twin = Pod { key, ips, ports: ports.collect(), ready: false, ..pod.clone() };
    if ordinal.is_some() {
        label_ordinal(&mut twin, &number.to_string());
    }
    twin
}
