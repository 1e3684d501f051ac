//! The words for traffic policies, backends, affinity and SNAT.

use super::renderer::{Cite, Renderer};
use crate::services::{Frontend, FrontendKind, LeftOut};
use crate::trace::facts::{Client, Member, Snat};
use crate::trace::outcome::Backend;
use crate::{Family, Located, Pod, Selector, Service, TargetPort};

impl Renderer<'_> {
    /// `short_circuited` is the client, if it gets the short circuit.
    pub(super) fn local_policy(
        &mut self,
        frontend: &Frontend,
        node: &str,
        short_circuited: Option<Client>,
    ) {
        let field = match frontend.kind {
            FrontendKind::ClusterIp => "internalTrafficPolicy",
            FrontendKind::LoadBalancer | FrontendKind::ExternalIp | FrontendKind::NodePort => {
                "externalTrafficPolicy"
            }
        };
        let effect = match short_circuited {
            None => format!("so only endpoints on {node} count"),
            Some(Client::ThisNode) => "but the node itself may use any endpoint".into(),
            Some(_) => "but a pod's address may use any endpoint".into(),
        };
        let cite = Cite::service(frontend.service, &frontend.policy().location);
        self.say("traffic", format!("{field} is Local, {effect}."), cite);
    }

    pub(super) fn backends(&mut self, frontend: &Frontend, chosen: &[Member]) {
        let draining = chosen.iter().all(|backend| !backend.candidate.endpoint.ready);
        let text = match (chosen.len(), draining) {
            (1, false) => "It lands on the one backend:".into(),
            (count, false) => format!("It lands on one of {count} backends, picked at random:"),
            (_, true) => "None is ready, so it lands on one that is terminating but serves:".into(),
        };
        self.say(
            "backends",
            text,
            Cite::service(frontend.service, &frontend.service_port.location),
        );
        self.list("backends", chosen, Self::backend);
    }

    fn backend(&self, backend: &Member) -> (String, Cite) {
        let (candidate, made_up) = (backend.candidate, &self.cluster.made_up);
        let address = self.address(candidate.address);
        let mut text = match backend.pod.map(Pod::own_name).or_else(|| backend.name()) {
            Some(name) if self.cluster.is_made_up(candidate.address.ip()) => {
                format!("{name}, {address}")
            }
            Some(name) => format!("{name} at {address}"),
            None => address,
        };
        let node_is_made_up = backend.pod.is_some_and(|pod| made_up.placements.contains(&pod.key));
        if let Some(node) = candidate.endpoint.node.as_ref().filter(|_| !node_is_made_up) {
            text = format!("{text} on {node}");
        }
        let cite = match backend.pod {
            Some(pod) if made_up.slices_of.contains(&candidate.slice.service_key()) => {
                Cite::pod(pod)
            }
            _ => Cite::new("EndpointSlice", &candidate.slice.key, &candidate.endpoint.location),
        };
        (text, cite)
    }

    pub(super) fn unused(&mut self, unused: &[(Member, LeftOut)]) {
        self.list("left out", unused, |renderer, (backend, why)| {
            let (name, cite) = renderer.backend(backend);
            let why = match why {
                LeftOut::NotReady => "is not ready",
                LeftOut::Terminating => "is terminating, and others are ready",
                LeftOut::OnAnotherNode if backend.candidate.endpoint.node.is_none() => {
                    "has no nodeName, so it is local nowhere"
                }
                LeftOut::OnAnotherNode => "is not local",
                LeftOut::HintedForAnotherNode => "is hinted for another node",
                LeftOut::HintedForAnotherZone => "is hinted for another zone",
            };
            (format!("{name} {why}"), cite)
        });
    }

    pub(super) fn no_endpoints(&mut self, frontend: &Frontend) {
        let (service, port) = (frontend.service, frontend.service_port);
        let family = Family::of(self.flow.target.ip());
        let all: Vec<_> = self.cluster.slices_of(&service.key).collect();
        let made_up = self.cluster.made_up.slices_of.contains(&service.key);
        let filled: Vec<_> = all
            .iter()
            .filter(|slice| slice.family == family && !slice.endpoints.is_empty())
            .collect();
        let has_port = (filled.iter().flat_map(|slice| &slice.ports))
            .any(|served| served.name == port.name && served.protocol == port.protocol);

        let why = match &port.target {
            _ if has_port => "none of its endpoints is ready".into(),
            _ if all.is_empty() && service.selector.is_empty() => {
                "it has no selector and no EndpointSlice".into()
            }
            _ if all.is_empty() && !made_up => "it has no EndpointSlice".into(),
            _ if filled.is_empty() && made_up => {
                let labels = Selector::from(&service.selector);
                let namespace = &service.key.namespace;
                format!("no {family} pod in {namespace} matches its selector {labels}")
            }
            _ if filled.is_empty() => format!("its EndpointSlices list no {family} endpoint"),
            Some(TargetPort::Named(name)) if made_up => {
                format!("no pod that it selects has a {} port named `{name}`", port.protocol)
            }
            _ => format!("its EndpointSlices have no {} port named `{}`", port.protocol, port.name),
        };
        let text = format!("There is no backend: {why}.");
        self.say("backends", text, Cite::service(service, &port.location));
    }

    pub(super) fn no_local_endpoints(&mut self, frontend: &Frontend, node: &str) {
        let cite = Cite::service(frontend.service, &frontend.service_port.location);
        self.say("backends", format!("There are usable endpoints, but none on {node}."), cite);
    }

    pub(super) fn affinity(&mut self, service: &Service, seconds: &Located<u32>) {
        let text = format!(
            "The client keeps its backend until it has not connected for {} seconds.",
            seconds.value
        );
        self.say("affinity", text, Cite::service(service, &seconds.location));
    }

    pub(super) fn snat(
        &mut self,
        frontend: &Frontend,
        node: &str,
        groups: &[(Snat, Vec<Backend>)],
    ) {
        // The exceptions sort last, and are listed first.
        for (at, (snat, backends)) in groups.iter().rev().enumerate() {
            let who = match (backends.as_slice(), groups.len()) {
                (_, 1) => "The backend".into(),
                ([only], _) => match &only.pod {
                    Some(pod) => pod.to_string(),
                    None => self.address(only.address),
                },
                _ if at == 0 => format!("Each of {} backends", backends.len()),
                _ => "Any other backend".into(),
            };
            let sees = match (snat.applies(), self.cluster.made_up.nodes.contains(node)) {
                (false, _) => "the client's address".into(),
                (true, false) => format!("an address of {node}"),
                (true, true) => "an address of the node".into(),
            };
            let why = match snat {
                Snat::PodToClusterIp => "",
                Snat::OtherToClusterIp => ", since the client is not a pod",
                Snat::MasqueradeAll => ", because of --masquerade-all",
                Snat::ExternalCluster => ", since externalTrafficPolicy is Cluster",
                Snat::ExternalLocal => ", since externalTrafficPolicy is Local",
                Snat::NodeShortCircuit | Snat::RoutedPodShortCircuit => {
                    ", so that its replies find the way back"
                }
                Snat::Hairpin => ", since it is calling itself",
                Snat::BackendOnNode => ", since it is on the node's own network",
            };
            let cite = match matches!(snat, Snat::ExternalCluster | Snat::ExternalLocal) {
                true => Cite::service(frontend.service, &frontend.policy().location),
                false => Cite::default(),
            };
            self.say("snat", format!("{who} sees {sees}{why}."), cite);
        }
    }
}
