//! Puts names to the addresses of a verdict.

use std::net::SocketAddr;

use weir_model::{Key, Pod, Portless, Protocol, Reason, Traffic};
use weir_plan::{IfIndex, Outcome, RawFlowEvent};

use crate::api::monitor::Filter;
use crate::reconciler::state::State;

/// A flow that the datapath has reported, with its pods and its Service looked up.
pub struct Flow<'a> {
    pub state: &'a State,
    pub seen: &'a RawFlowEvent,
    /// `None` if it has no ports.
    pub protocol: Option<Protocol>,
    pub client: Endpoint<'a>,
    pub server: Endpoint<'a>,
    pub service: Option<&'a Key>,
}

/// The client or the server of a [`Flow`].
pub struct Endpoint<'a> {
    pub address: SocketAddr,
    pub veth: Option<IfIndex>,
    /// The pod that policy takes it for.
    pub pod: Option<&'a Pod>,
    /// The runtime or an EndpointSlice may name a pod whose object the agent does not have.
    pub name: Option<Key>,
}

impl<'a> Endpoint<'a> {
    fn new(state: &'a State, address: SocketAddr, veth: Option<IfIndex>) -> Self {
        // The veth knows best: an address can be forged, or still be listed by a dead pod.
        let pod = match veth {
            Some(veth) => state.planner.pod_behind(veth).and_then(|key| state.cluster.pod(key)),
            None => state.cluster.pod_at(address.ip()),
        };
        let attached = || Some(state.planner.attachments().get(&veth?)?.pod.clone());
        Self { address, veth, pod, name: pod.map(Pod::shown).or_else(attached) }
    }

    fn is_called(&self, wanted: &str) -> bool {
        let Some(key) = &self.name else { return false };
        let (namespace, name) = wanted.split_once('/').unwrap_or((&key.namespace, wanted));
        let owner_ref = self.pod.and_then(|pod| Some(pod.owner_ref.as_ref()?.name.as_str()));
        let names = [Some(key.name.as_str()), owner_ref, self.pod.and_then(Pod::deployment)];
        key.namespace == namespace && names.contains(&Some(name))
    }
}

impl<'a> Flow<'a> {
    pub fn of(state: &'a State, seen: &'a RawFlowEvent) -> Self {
        let protocol = Protocol::ALL.into_iter().find(|it| it.number() == seen.protocol);
        let service = service_of(state, seen, protocol);
        let mut server = Endpoint::new(state, seen.server, seen.server_veth);
        if server.name.is_none()
            && let Some(service) = service
        {
            let mut endpoints = state.cluster.slices_of(service).flat_map(|it| &it.endpoints);
            let name = endpoints.find(|it| it.ip == seen.server.ip()).and_then(|it| it.pod.clone());
            server.name = name.map(|name| Key::new(service.namespace.clone(), name));
        }
        let client = Endpoint::new(state, seen.client, seen.client_veth);
        Self { state, seen, protocol, client, server, service }
    }

    pub fn traffic(&self) -> Traffic {
        let (protocol, [icmp_type, code]) = (self.seen.protocol, self.seen.icmp);
        match self.protocol {
            Some(protocol) => Traffic::Port(protocol, self.server.address.port()),
            None => Traffic::Portless(Portless { protocol, icmp_type, code }),
        }
    }

    /// With the reason for which the flow is refused, or would be.
    pub fn verdict(&self) -> (&'static str, Option<&'static str>) {
        match (self.seen.enforced, self.seen.audited) {
            (Outcome::Allowed, Outcome::Allowed) => ("allow", None),
            (Outcome::Allowed, Outcome::Refused(_, reason)) => ("would-drop", Some(reason)),
            (Outcome::Refused(_, reason), Outcome::Allowed) => ("would-allow", Some(reason)),
            (Outcome::Refused(verdict, reason), _) => (verdict.word(), Some(reason)),
        }
    }

    pub fn matches(&self, filter: &Filter) -> bool {
        let any = |list: &[String], holds: &dyn Fn(&str) -> bool| {
            list.is_empty() || list.iter().any(|entry| holds(entry))
        };
        let keys = [self.client.name.as_ref(), self.server.name.as_ref(), self.service];
        any(&filter.verdicts, &|verdict| verdict == self.verdict().0)
            && any(&filter.pods, &|pod| self.client.is_called(pod) || self.server.is_called(pod))
            && any(&filter.namespaces, &|it| keys.iter().flatten().any(|key| key.namespace == it))
    }
}

fn service_of<'a>(
    state: &'a State,
    seen: &RawFlowEvent,
    protocol: Option<Protocol>,
) -> Option<&'a Key> {
    match seen.enforced {
        Outcome::Refused(_, reason) if reason == Reason::NoSuchPort.word() => {
            let mut services = state.cluster.services();
            services.find(|it| it.cluster_ips.contains(&seen.orig_dst.0.ip())).map(|it| &it.key)
        }
        _ => state.planner.services().service_at(seen.orig_dst, protocol?),
    }
}
