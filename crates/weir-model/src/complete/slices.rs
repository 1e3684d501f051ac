//! Plays the EndpointSlice controller for Services that have a selector and no slice.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::draft::{Draft, free_key};
use crate::{
    Distribution, Endpoint, EndpointSlice, Family, Hints, Key, Name, Node, Pod, Service, SlicePort,
};

pub(super) fn add(draft: &mut Draft) {
    let sliced: HashSet<Key> = draft.slices.values().map(EndpointSlice::service_key).collect();
    let wanting = |service: &&Service| {
        !service.selector.is_empty()
            && service.why_ignored().is_none()
            && !sliced.contains(&service.key)
    };
    let services: Vec<&Service> = draft.services.values().filter(wanting).collect();
    if services.is_empty() {
        return;
    }
    let seconds = &draft.made_up.second_replicas;
    let listed = draft.pods.values().filter(|pod| !pod.finished && !seconds.contains(&pod.key));
    let index = ByLabel::of(listed);
    for service in services {
        draft.made_up.slices_of.insert(service.key.clone());
        for (number, mut slice) in slices(service, &index, &draft.nodes).enumerate() {
            let name = format!("{}-made-up-{}", service.key.name, number + 1);
            slice.key = free_key(&draft.slices, Key::new(service.key.namespace.clone(), name));
            draft.slices.insert(slice.key.clone(), slice);
        }
    }
}

/// Pods by namespace, label key and label value.
struct ByLabel<'a>(HashMap<(&'a str, &'a str, &'a str), Vec<&'a Pod>>);

impl<'a> ByLabel<'a> {
    fn of(pods: impl Iterator<Item = &'a Pod>) -> Self {
        let mut index = HashMap::<_, Vec<_>>::new();
        for pod in pods {
            for (key, value) in pod.labels.iter() {
                index.entry((&*pod.key.namespace, &**key, &**value)).or_default().push(pod);
            }
        }
        Self(index)
    }

    /// Only the pods that carry the selector's rarest label are looked at.
    fn selected_by(&self, service: &'a Service) -> impl Iterator<Item = &'a Pod> {
        let carrying = |(key, value): &'a (Name, Name)| {
            self.0.get(&(&*service.key.namespace, &**key, &**value)).map_or(&[][..], Vec::as_slice)
        };
        let fewest = service.selector.iter().map(carrying).min_by_key(|pods| pods.len());
        fewest.into_iter().flatten().copied().filter(|pod| pod.labels.include(&service.selector))
    }
}

/// One slice for each family and each way in which the pods number the Service's ports.
fn slices<'a>(
    service: &'a Service,
    index: &ByLabel<'a>,
    nodes: &BTreeMap<Name, Node>,
) -> impl Iterator<Item = EndpointSlice> + use<'a> {
    let mut groups = BTreeMap::<_, Vec<Endpoint>>::new();
    for pod in index.selected_by(service) {
        let numbers: Vec<_> = service.ports.iter().map(|port| port.target_on(pod)).collect();
        for family in Family::ALL.into_iter().filter(|&family| service.served_ip(family).is_some())
        {
            let Some(ip) = family.first(pod.ips.iter().copied()) else { continue };
            groups.entry((family, numbers.clone())).or_default().push(Endpoint {
                ip,
                location: pod.location.clone(),
                ready: service.publish_not_ready || (pod.ready && !pod.terminating),
                serving: pod.ready,
                terminating: pod.terminating,
                node: pod.node.clone(),
                pod: Some(pod.key.name.clone()),
                hints: hints(service, pod, nodes),
            });
        }
    }
    groups.into_iter().map(|((family, numbers), endpoints)| {
        let ports = service.ports.iter().zip(numbers).filter_map(|(port, number)| {
            Some(SlicePort { name: port.name.clone(), protocol: port.protocol, port: number? })
        });
        EndpointSlice {
            location: service.location.clone(),
            service: service.key.name.clone(),
            family,
            ports: ports.collect(),
            endpoints,
            ..EndpointSlice::default()
        }
    })
}

fn hints(service: &Service, pod: &Pod, nodes: &BTreeMap<Name, Node>) -> Option<Box<Hints>> {
    let (distribution, node) = (service.distribution?, pod.node.as_ref()?);
    let hints = Hints {
        nodes: Vec::from_iter((distribution == Distribution::SameNode).then(|| node.clone())),
        zones: Vec::from_iter(nodes.get(node).and_then(|node| node.zone.clone())),
    };
    (hints != Hints::default()).then(|| Box::new(hints))
}
