//! Turns the flows that `weir monitor` saw into demands on the cluster of the input.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use itertools::Itertools;
use weir_model::trace::trace;
use weir_model::{
    Cluster, Family, Host, Key, Name, Pod, Query, Service, ServicePort, ServiceType, Settings,
    Source, Target, TrafficPolicy,
};

use super::addresses::{in_pod_range, is_a_nodes, snat_addresses};
use super::demand::{Demand, Doubt, Need};
use super::sighting::{Party, Sighting, likely_pod_range, share_names, workload_named};
use crate::reach::Filter;
use crate::{Addresses, backends, workload_of};

/// What a recording asks of the isolated pods.
#[derive(Default)]
pub struct Recording {
    pub demands: Vec<Demand>,
    pub doubts: Vec<Doubt>,
    /// As [`Plan::assumes_snat`](super::Plan::assumes_snat).
    pub assumes_snat: bool,
    /// How many distinct flows were of a node calling its own pod, as the kubelet's probes do.
    pub probes: usize,
}

impl Recording {
    pub fn of(
        cluster: &Cluster,
        settings: &Settings,
        (chosen, group_by): (&Filter, &[Name]),
        mut sightings: Vec<Sighting>,
    ) -> Self {
        share_names(&mut sightings);
        let mut reader = Reader {
            cluster,
            settings,
            chosen,
            isolated: isolated(cluster, chosen, group_by),
            pod_range: likely_pod_range(cluster, settings, &sightings),
            said: HashSet::new(),
            recording: Self::default(),
        };
        // Most lines differ from an earlier one only in their time and the client's port.
        let mut read = HashSet::new();
        for seen in &sightings {
            let Sighting { node, protocol, from, to, dialled, .. } = seen;
            let ends = (from.address.ip(), &from.pod, to.address, &to.pod);
            if read.insert((node, protocol, ends, dialled)) {
                reader.read(seen);
            }
        }
        reader.recording
    }
}

/// The chosen workloads, and those that are grouped with one.
fn isolated(cluster: &Cluster, chosen: &Filter, group_by: &[Name]) -> HashSet<Key> {
    let group = |pod: &Pod| {
        let label = group_by.iter().find_map(|key| Some((key, pod.labels.get(key)?.clone())))?;
        Some((pod.key.namespace.clone(), label))
    };
    let is_chosen = |pod: &&Pod| chosen.chooses(&workload_of(pod));
    let groups: HashSet<_> = cluster.pods().filter(is_chosen).filter_map(group).collect();
    let is_grouped = |pod: &Pod| group(pod).is_some_and(|it| groups.contains(&it));
    cluster.pods().filter(|pod| is_chosen(pod) || is_grouped(pod)).map(workload_of).collect()
}

struct Reader<'a> {
    cluster: &'a Cluster,
    settings: &'a Settings,
    chosen: &'a Filter,
    isolated: HashSet<Key>,
    pod_range: Addresses,
    /// The demands and doubts so far, in words.
    said: HashSet<String>,
    recording: Recording,
}

/// Who one end of a sighting is in the input.
enum Who {
    /// The input may lack it.
    Workload(Key),
    Address(IpAddr),
    /// Some pod, or a node's tunnel.
    Unknown(IpAddr),
}

impl<'a> Reader<'a> {
    fn read(&mut self, seen: &Sighting) {
        let (from, to) = (self.who(seen, &seen.from), self.who(seen, &seen.to));
        let service = seen.service.as_ref().and_then(|key| self.cluster.service(key));
        let port = service.and_then(|service| self.port_of(service, seen));
        let behind = service.zip(port).map(|(it, port)| backends::behind(self.cluster, it, port));
        let mut pods = behind.iter().flatten().filter_map(|backend| backend.pod);
        let is_isolated = |who: &Who| matches!(who, Who::Workload(key) if self.isolated.contains(key) || self.chosen.chooses(key));
        let matters = is_isolated(&from)
            || is_isolated(&to)
            || pods.any(|pod| self.isolated.contains(&workload_of(pod)));
        if !matters || self.is_assumed_dns(seen, &to) {
            return;
        } else if self.is_probe(seen) {
            self.recording.probes += 1;
            return;
        }

        let node = seen.from.node.as_ref().filter(|name| self.cluster.node(name).is_some());
        let source = match (from, node) {
            (Who::Workload(key), _) => Source::Pod(key),
            // Towards its own pods a node has an address in their range, and elsewhere its usual.
            (Who::Unknown(_), Some(node)) if *node == seen.node => Source::Node(node.clone()),
            (Who::Address(ip), _) => Source::Address(ip),
            (Who::Unknown(ip), _) => return self.doubt(seen, in_pod_range(ip)),
        };
        let is_followed = seen.dialled.is_some_and(|it| self.follow(seen, &source, it, port));
        let host = match to {
            // The Service's backends stand for one that has gone since.
            Who::Unknown(_) if is_followed => return,
            Who::Unknown(ip) => return self.doubt(seen, in_pod_range(ip)),
            Who::Workload(key) => Host::Pod(key),
            Who::Address(ip) => Host::Address(ip),
        };
        self.demand(seen, &source, host, seen.to.address.port());
    }

    fn who(&self, seen: &Sighting, end: &Party) -> Who {
        let (cluster, ip) = (self.cluster, end.address.ip());
        if let Some(key) = &end.pod {
            return Who::Workload(workload_named(cluster, key));
        }
        let had_it_then = |pod: &&Pod| {
            !cluster.is_made_up(ip)
                && pod.created.zip(seen.time).is_none_or(|(made, at)| made <= at)
        };
        let is_a_pods = self.pod_range.contains(ip) || cluster.pod_at(ip).is_some();
        let is_named_node = end.node.as_ref().is_some_and(|_| {
            !self.settings.pod_ranges(cluster).iter().any(|range| range.contains(&ip))
        });
        match cluster.pod_at(ip).filter(had_it_then) {
            Some(pod) => Who::Workload(workload_of(pod)),
            None if is_a_pods && !is_a_nodes(cluster, ip) && !is_named_node => Who::Unknown(ip),
            None => Who::Address(ip),
        }
    }

    /// No NetworkPolicy stops a node from calling its own pods, so such a flow needs no rule.
    fn is_probe(&self, seen: &Sighting) -> bool {
        let node = self.cluster.node(&seen.node);
        let is_from_node = seen.from.node.as_ref() == Some(&seen.node)
            || node.is_some_and(|node| node.holds(seen.from.address.ip()));
        let pod = self.cluster.pod_at(seen.to.address.ip()).filter(|pod| !pod.stand_in);
        let is_elsewhere = pod.is_some_and(|pod| pod.node.as_ref() != Some(&seen.node));
        is_from_node && seen.dialled.is_none() && !is_elsewhere
    }

    /// A query to a cluster DNS that the input lacks. Every plan allows those.
    fn is_assumed_dns(&self, seen: &Sighting, to: &Who) -> bool {
        let is_dns = |key: &Key| key.namespace == "kube-system" && key.name.contains("dns");
        let is_missing =
            |key: &Key| !self.cluster.pods_in(&key.namespace).any(|pod| workload_of(pod) == *key);
        seen.to.address.port() == 53
            && match to {
                Who::Workload(key) => is_dns(key) && is_missing(key),
                Who::Unknown(_) => seen
                    .service
                    .as_ref()
                    .is_some_and(|key| is_dns(key) && self.cluster.service(key).is_none()),
                Who::Address(_) => false,
            }
    }

    /// Manifests seldom give the node port, so it may have to be told by where it led.
    fn port_of(&self, service: &'a Service, seen: &Sighting) -> Option<&'a ServicePort> {
        let (dialled, ports) = (seen.dialled?.port(), || {
            service.ports.iter().filter(|port| port.protocol == seen.protocol)
        });
        let leads_there = |port: &&ServicePort| {
            let mut behind = backends::behind(self.cluster, service, port).into_iter();
            behind.any(|backend| backend.address.port() == seen.to.address.port())
        };
        let named = ports().find(|port| port.port == dialled || port.node_port == Some(dialled));
        named.or_else(|| ports().find(leads_there))
    }

    /// Demands what the client dialled, since its next connection may get any backend by any node.
    fn follow(
        &mut self,
        seen: &Sighting,
        source: &Source,
        dialled: SocketAddr,
        port: Option<&ServicePort>,
    ) -> bool {
        let cluster = self.cluster;
        let Some(key) = &seen.service else {
            // A redirect took it. If the input has that, it leads to the same workload on any node.
            let is_known = cluster.redirects().next().is_some()
                && self.lands(seen, source, Host::Address(dialled.ip()), dialled.port());
            if is_known {
                self.demand(seen, source, Host::Address(dialled.ip()), dialled.port());
            }
            return is_known;
        };
        let found = cluster.service(key).zip(port);
        let Some((service, port)) =
            found.filter(|(it, port)| !backends::behind(cluster, it, port).is_empty())
        else {
            let message = format!(
                "the input does not give the backends of Service {key}, and the next call may get \
                 another; add the Service with its workload or EndpointSlices"
            );
            self.doubt(seen, message);
            return false;
        };

        let is_given = cluster.services_at(dialled.ip()).any(|it| it.key == *key);
        if is_given && self.lands(seen, source, Host::Address(dialled.ip()), dialled.port()) {
            self.demand(seen, source, Host::Address(dialled.ip()), dialled.port());
            return true;
        }
        let has_others =
            service.kind == ServiceType::LoadBalancer || !service.external_ips.is_empty();
        if dialled.port() == port.port && !has_others {
            self.demand(seen, source, Host::Service(key.clone()), port.port);
            return true;
        }
        // The input lacks the frontend, so the flow is put as policy would see it at each backend.
        let mut sources = vec![source.clone()];
        let is_masked = service.external_policy.value == TrafficPolicy::Cluster;
        let behind = backends::behind(cluster, service, port);
        let mut pods = behind.iter().filter_map(|backend| backend.pod);
        if is_masked && pods.any(|pod| self.isolated.contains(&workload_of(pod))) {
            match snat_addresses(cluster, Family::of(dialled.ip())) {
                Ok(addresses) => {
                    self.recording.assumes_snat |= !addresses.is_empty();
                    sources.extend(addresses.into_iter().map(Source::Address));
                }
                Err(doubt) => self.doubt(seen, doubt),
            }
        }
        for (source, backend) in sources.iter().cartesian_product(&behind) {
            let (ip, pod) = (backend.address.ip(), backend.pod.map(workload_of));
            self.demand(
                seen,
                source,
                pod.map_or(Host::Address(ip), Host::Pod),
                backend.address.port(),
            );
        }
        true
    }

    /// Whether something in the input translates such a flow, on some node.
    fn lands(&self, seen: &Sighting, source: &Source, host: Host, port: u16) -> bool {
        let flows = demand(seen, source, host, port).flows(self.cluster).unwrap_or_default();
        flows.iter().any(|flow| {
            let trace = trace(self.cluster, self.settings, flow);
            // Egress policy may stop it before that, and is then the proof's to report.
            trace.translated_late || trace.backends.iter().any(|it| it.address != flow.target)
        })
    }

    fn demand(&mut self, seen: &Sighting, source: &Source, host: Host, port: u16) {
        let demand = demand(seen, source, host, port);
        if self.said.insert(format!("{} {}", demand.query.from, demand.query.to)) {
            self.recording.demands.push(demand);
        }
    }

    fn doubt(&mut self, seen: &Sighting, message: String) {
        if self.said.insert(message.clone()) {
            self.recording.doubts.push(Doubt { message, location: seen.location.clone() });
        }
    }
}

fn demand(seen: &Sighting, source: &Source, host: Host, port: u16) -> Demand {
    let to = Target { host, port: Some(port), protocol: seen.protocol, portless: None };
    let query = Query { from: source.clone(), to, via: None };
    Demand { query, need: Need::NotStopped, location: seen.location.clone() }
}
