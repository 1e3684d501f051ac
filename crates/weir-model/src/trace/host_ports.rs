//! The hostPort stage. The CNI's portmap plugin translates in netfilter, which is after a client's
//! egress policy and before the pod's ingress policy.

use std::net::{IpAddr, SocketAddr};

use super::backends::allowed;
use super::facts::Fact;
use super::outcome::Backend;
use super::tracer::Tracer;
use crate::{Family, Pod, address_bits};

/// The pod that has a hostPort, and the address that the port leads to.
pub(super) type Mapping<'a> = (&'a Pod, SocketAddr);

impl<'a> Tracer<'a> {
    /// The hostPort on `node` that takes the flow.
    pub(super) fn host_port(&mut self, node: &str) -> Option<Mapping<'a>> {
        let (cluster, flow) = (self.cluster, self.flow);
        let mapping = |pod: &'a Pod| {
            let port = pod.ports.iter().find(|port| {
                port.protocol == flow.protocol
                    && port.host_port.is_some_and(|binding| binding.takes(flow.target))
            })?;
            let ip = Family::of(flow.target.ip()).first(pod.ips.iter().copied())?;
            Some((pod, SocketAddr::new(ip, port.number)))
        };
        let all = cluster.pods().filter(|pod| pod.is_selectable()).filter_map(mapping);
        let all = Vec::from_iter(all);
        let is_placed = |(pod, _): &Mapping| cluster.made_up.placements.contains(&pod.key);
        if cluster.node_count() > 1 && all.iter().any(is_placed) {
            self.note_placement();
        }
        all.into_iter().find(|(pod, _)| pod.node.as_deref() == Some(node))
    }

    /// The source that a pod sees when it calls its own hostPort: its gateway, which is the first
    /// address of the node's pod range, or without one the node's own.
    pub(super) fn hairpin_mask(&self) -> Option<IpAddr> {
        let (source, family) = (self.flow.source, Family::of(self.flow.source));
        let is_own =
            |fact: &Fact| matches!(fact, Fact::HostPort(pod, _) if pod.ips.contains(&source));
        let node = self.cluster.node(&self.flow.node).filter(|_| self.facts.iter().any(is_own))?;
        let range = node.pod_cidrs.iter().find(|range| range.contains(&source));
        let gateway = range.map(|it| family.address(address_bits(it.network()).wrapping_add(1)));
        gateway.or_else(|| node.primary_ip(family))
    }

    pub(super) fn map_port(&mut self, node: &'a str, (pod, address): Mapping<'a>) -> Vec<Backend> {
        self.facts.push(Fact::HostPort(pod, address.port()));
        // portmap masquerades only what the pod could not otherwise answer.
        let snat = self.flow.source == address.ip() || self.flow.source.is_loopback();
        let mut backends = vec![allowed(Some(pod.shown()), address, snat)];
        self.enforce_ingress(node, &mut backends);
        backends
    }
}
