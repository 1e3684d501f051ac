//! Least-privilege policies from the flows that must work.

mod addresses;
mod demand;
mod open;
mod parties;
mod proof;
mod recording;
mod sighting;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use addresses::{in_pod_range, is_a_nodes, snat_addresses};
pub use demand::{Demand, Doubt, Need};
use ipnet::IpNet;
use open::without_policies;
use parties::Parties;
pub use proof::{Objection, prove};
pub use recording::Recording;
pub use sighting::{Party, Sighting};
use weir_model::trace::{Flow, Origin, trace};
use weir_model::{
    Cluster, Direction, Family, Key, L4, Location, Name, Namespaces, Peer, PerDirection, Pod,
    PodSelector, Policy, Protocol, Requirement, Rule, RuleList, Settings,
};

pub use crate::dns::ASSUMPTION;
use crate::dns::{self, Dns};
use crate::reach::Filter;
use crate::{Ports, workload_of};

/// An error that keeps policies from being generated, with the location that causes it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct IsolateError {
    pub message: String,
    pub location: Location,
}

/// A plan for isolation: the generated policies, and what they were meant to allow.
pub struct Plan {
    pub policies: Vec<Policy>,
    /// Whether it rests on [`ASSUMPTION`].
    pub assumes_dns: bool,
    /// Whether it allows the nodes' own addresses, as those to which they SNAT.
    pub assumes_snat: bool,
    /// By the index of the demand that cannot be proven.
    pub doubts: BTreeMap<usize, Doubt>,
    /// The ports that are needed from a source to a target.
    grants: BTreeMap<(Peer, Peer), Ports>,
    subjects: BTreeSet<PodSelector>,
}

/// Pods that share a label of `group_by` count as one. Otherwise each workload stands alone.
pub fn plan(
    cluster: &Cluster,
    settings: &Settings,
    chosen: &Filter,
    group_by: &[Name],
    demands: &[Demand],
) -> Result<Plan, IsolateError> {
    let mut planner = Planner {
        cluster,
        parties: Parties::new(cluster, group_by),
        subjects: BTreeMap::new(),
        grants: BTreeMap::new(),
        pod_ranges: settings.pod_ranges(cluster),
        assumes_snat: false,
        doubt: None,
    };
    let pods = Vec::from_iter(
        cluster.pods().filter(|pod| pod.is_selectable() && chosen.chooses(&workload_of(pod))),
    );
    for &pod in &pods {
        let (name, selector) = planner
            .parties
            .of(pod)
            .map_err(|message| IsolateError { message, location: pod.location.clone() })?;
        planner.subjects.insert(selector, name);
    }
    if pods.is_empty() {
        let message =
            "there is nothing to isolate: policy does not apply to hostNetwork or finished pods"
                .into();
        return Err(IsolateError { message, location: Location::default() });
    }
    // A trace ends where a policy stops it, and the plan must see where each flow would go.
    let (open, mut doubts) = (without_policies(cluster), BTreeMap::new());
    for (at, demand) in demands.iter().enumerate().filter(|(_, it)| it.need != Need::Stopped) {
        let location = || demand.location.clone();
        let allow =
            |flows: Vec<Flow>| flows.iter().try_for_each(|it| planner.allow(&open, settings, it));
        (demand.flows(cluster).and_then(allow))
            .map_err(|message| IsolateError { message, location: location() })?;
        doubts.extend(
            planner.doubt.take().map(|message| (at, Doubt { message, location: location() })),
        );
    }
    let assumes_dns = !planner
        .allow_dns(settings)
        .map_err(|message| IsolateError { message, location: Location::default() })?;

    let mut subjects = Vec::from_iter(
        planner.subjects.iter().map(|(selector, name)| (name.clone(), selector.clone())),
    );
    // Pods that come to a chosen namespace later start with nothing.
    subjects.extend(chosen.namespaces.iter().map(|namespace| {
        let all = PodSelector {
            namespaces: Namespaces::Named(namespace.clone()),
            ..PodSelector::default()
        };
        (Key::new(namespace.clone(), "namespace"), all)
    }));
    subjects.sort();
    subjects.dedup();
    let mut taken = BTreeSet::new();
    let policies = subjects.into_iter().map(|(party, subject)| {
        let mut key = Key::new(party.namespace, format!("isolate-{}", party.name));
        while !taken.insert(key.clone()) {
            key.name = format!("{}-2", key.name).into();
        }
        let rules = PerDirection::from_fn(|direction| planner.rules(&subject, direction));
        let isolates = PerDirection { egress: true, ingress: true };
        Policy { key, subject, rules, isolates, ..Policy::default() }
    });
    Ok(Plan {
        policies: policies.collect(),
        assumes_dns,
        assumes_snat: planner.assumes_snat,
        doubts,
        subjects: planner.subjects.into_keys().collect(),
        grants: planner.grants,
    })
}

struct Planner<'a> {
    cluster: &'a Cluster,
    parties: Parties<'a>,
    subjects: BTreeMap<PodSelector, Key>,
    grants: BTreeMap<(Peer, Peer), Ports>,
    pod_ranges: Vec<IpNet>,
    assumes_snat: bool,
    /// About the demand at hand.
    doubt: Option<String>,
}

impl<'a> Planner<'a> {
    fn is_subject(&self, pod: Option<&Pod>) -> bool {
        pod.is_some_and(|pod| self.subjects.keys().any(|it| self.cluster.selects(it, pod)))
    }

    /// `None` for an address that no rule may name.
    fn peer(&mut self, pod: Option<&'a Pod>, address: IpAddr) -> Result<Option<Peer>, String> {
        let is_a_pods = self.pod_ranges.iter().any(|range| range.contains(&address));
        match pod.filter(|pod| pod.is_selectable()) {
            Some(pod) => Ok(Some(Peer::Pods(self.parties.of(pod)?.1))),
            None if self.cluster.is_made_up(address) => {
                Err("a rule for this flow must name a node's address, and the input gives none; add the Nodes".into())
            }
            None if is_a_pods && !is_a_nodes(self.cluster, address) => {
                self.doubt = Some(in_pod_range(address));
                Ok(None)
            }
            None => Ok(Some(Peer::Cidr { cidr: address.into(), except: Vec::new() })),
        }
    }

    fn grant(&mut self, from: Peer, to: Peer, protocol: Protocol, port: u16) {
        let ports = self.grants.entry((from, to)).or_default();
        *ports = ports.or(&Ports::one(protocol, port));
    }

    /// Grants the flow as policy will see it: at each backend, from each source that it may bear.
    fn allow(&mut self, open: &Cluster, settings: &Settings, flow: &Flow) -> Result<(), String> {
        let cluster = self.cluster;
        if flow.portless.is_some() {
            return Err(
                "no NetworkPolicy can allow a protocol without ports, short of allowing all".into(),
            );
        }
        let client = if let Origin::Pod(key) = &flow.origin { cluster.pod(key) } else { None };
        let trace = trace(open, settings, flow);
        if trace.translated_late && self.is_subject(client) {
            let ends = self.peer(client, flow.source)?.zip(self.peer(None, flow.target.ip())?);
            ends.into_iter()
                .for_each(|(from, to)| self.grant(from, to, flow.protocol, flow.target.port()));
        }
        for backend in trace.backends {
            let server = cluster.pod_at(backend.address.ip());
            let has_egress = self.is_subject(client) && !trace.translated_late;
            if !has_egress && !self.is_subject(server) {
                continue;
            }
            let Some(to) = self.peer(server, backend.address.ip())? else { continue };
            let mut sources = Vec::from_iter(self.peer(client, flow.source)?);
            if backend.snat && flow.source != backend.address.ip() && self.is_subject(server) {
                sources.extend(self.masks(Family::of(flow.source)));
            }
            for from in sources {
                self.grant(from, to.clone(), flow.protocol, backend.address.port());
            }
        }
        Ok(())
    }

    /// The nodes, as the sources of what they SNAT.
    fn masks(&mut self, family: Family) -> Vec<Peer> {
        let addresses = snat_addresses(self.cluster, family).unwrap_or_else(|doubt| {
            self.doubt = Some(doubt);
            Vec::new()
        });
        self.assumes_snat |= !addresses.is_empty();
        addresses.into_iter().map(|ip| Peer::Cidr { cidr: ip.into(), except: Vec::new() }).collect()
    }

    /// Says whether the input holds cluster DNS.
    fn allow_dns(&mut self, settings: &Settings) -> Result<bool, String> {
        let found = Dns::find(self.cluster);
        let (cluster, mut targets) = (self.cluster, Vec::new());
        let resolutions = crate::redirects::resolutions(cluster, settings);
        let pods = [Requirement::equals(dns::LABEL.0, dns::LABEL.1)].into_iter().collect();
        let namespaces = Namespaces::Named(dns::NAMESPACE.into());
        let (assumed, mut is_known) =
            (Peer::Pods(PodSelector { namespaces, pods }), found.is_some());
        for (at, protocol) in dns::PROTOCOLS.into_iter().enumerate() {
            let Some(found) = &found else {
                targets.push((assumed.clone(), protocol, dns::PORT));
                continue;
            };
            // A node without a backend of the redirect sends queries to the Service.
            let clients =
                cluster.pods().filter(|pod| !resolutions.is_empty() && self.is_subject(Some(pod)));
            let detours = Vec::from_iter(
                clients.filter_map(|pod| found.redirected(cluster, &resolutions, pod, protocol)),
            );
            for backend in found.backends[at].iter().chain(detours.iter().flat_map(|it| &it.1)) {
                // A slice may list pods that the input lacks.
                let peer = self.peer(backend.pod, backend.address.ip())?;
                is_known &= peer.is_some();
                targets.push((
                    peer.unwrap_or_else(|| assumed.clone()),
                    protocol,
                    backend.address.port(),
                ));
            }
        }
        for subject in Vec::from_iter(self.subjects.keys().cloned()) {
            for (to, protocol, port) in &targets {
                self.grant(Peer::Pods(subject.clone()), to.clone(), *protocol, *port);
            }
        }
        Ok(is_known)
    }

    /// Peers that need the same ports share a rule.
    fn rules(&self, subject: &PodSelector, direction: Direction) -> RuleList {
        let mut by_ports = BTreeMap::<&Ports, Vec<_>>::new();
        for ((from, to), ports) in &self.grants {
            let (own, peer) = if direction == Direction::Egress { (from, to) } else { (to, from) };
            if own.as_pods() == Some(subject) {
                by_ports.entry(ports).or_default().push(peer.clone().into());
            }
        }
        let rule = |(ports, peers): (&Ports, _)| {
            let entries = Protocol::ALL.into_iter().flat_map(|protocol| {
                ports
                    .ranges(protocol)
                    .map(move |(first, last)| L4::Ports { protocol, first, last }.into())
            });
            Rule { peers: Some(peers), ports: Some(entries.collect()), ..Rule::default() }
        };
        by_ports.into_iter().map(rule).collect()
    }
}
