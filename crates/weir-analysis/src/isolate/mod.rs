//! Least-privilege policies from the flows that must work.

mod parties;
mod proof;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use parties::Parties;
pub use proof::{Objection, prove};
use weir_model::trace::{Origin, resolve, trace};
use weir_model::{
    Cluster, Direction, Family, Key, L4, Location, Name, Namespaces, Peer, PerDirection, Pod,
    PodSelector, Policy, Protocol, Query, Requirement, Rule, Settings, Verdict,
};

pub use crate::dns::ASSUMPTION;
use crate::dns::{self, Dns};
use crate::reach::Filter;
use crate::{Ports, workload_of};

/// A requirement that a flow be allowed, or that it be denied.
#[derive(Clone, Debug)]
pub struct Demand {
    pub query: Query,
    pub allow: bool,
    pub location: Location,
}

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
    for demand in demands.iter().filter(|demand| demand.allow) {
        planner
            .allow(settings, &demand.query)
            .map_err(|message| IsolateError { message, location: demand.location.clone() })?;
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
        subjects: planner.subjects.into_keys().collect(),
        grants: planner.grants,
    })
}

struct Planner<'a> {
    cluster: &'a Cluster,
    parties: Parties<'a>,
    subjects: BTreeMap<PodSelector, Key>,
    grants: BTreeMap<(Peer, Peer), Ports>,
}

impl<'a> Planner<'a> {
    fn is_subject(&self, pod: Option<&Pod>) -> bool {
        pod.is_some_and(|pod| self.subjects.keys().any(|it| self.cluster.selects(it, pod)))
    }

    fn peer(&mut self, pod: Option<&'a Pod>, address: IpAddr) -> Result<Peer, String> {
        match pod.filter(|pod| pod.is_selectable()) {
            Some(pod) => Ok(Peer::Pods(self.parties.of(pod)?.1)),
            None if self.cluster.is_made_up(address) => {
                Err("a rule for this flow must name a node's address, and the input gives none; add the Nodes".into())
            }
            None => Ok(Peer::Cidr { cidr: address.into(), except: Vec::new() }),
        }
    }

    fn grant(&mut self, from: Peer, to: Peer, protocol: Protocol, port: u16) {
        let ports = self.grants.entry((from, to)).or_default();
        *ports = ports.or(&Ports::one(protocol, port));
    }

    /// Grants the flow as policy will see it: at each backend, from each source that it may bear.
    fn allow(&mut self, settings: &Settings, query: &Query) -> Result<(), String> {
        let cluster = self.cluster;
        let flow = resolve(cluster, query).map_err(|error| error.to_string())?;
        let client = if let Origin::Pod(key) = &flow.origin { cluster.pod(key) } else { None };
        for backend in trace(cluster, settings, &flow).backends {
            let server = cluster.pod_at(backend.address.ip());
            if !self.is_subject(client) && !self.is_subject(server) {
                continue;
            }
            let to = self.peer(server, backend.address.ip())?;
            let mut sources = vec![self.peer(client, flow.source)?];
            // Whichever node takes it in may send it on under its own address.
            if backend.snat
                && flow.source != backend.address.ip()
                && self.is_subject(server)
                && cluster.nodes().nth(1).is_some()
            {
                for address in
                    cluster.nodes().filter_map(|node| node.primary_ip(Family::of(flow.source)))
                {
                    sources.push(self.peer(None, address)?);
                }
            }
            sources.into_iter().for_each(|from| {
                self.grant(from, to.clone(), flow.protocol, backend.address.port())
            });
        }
        Ok(())
    }

    /// Says whether the input holds cluster DNS.
    fn allow_dns(&mut self, settings: &Settings) -> Result<bool, String> {
        let found = Dns::find(self.cluster);
        let (cluster, mut targets) = (self.cluster, Vec::new());
        let resolutions = crate::redirects::resolutions(cluster, settings);
        for (at, protocol) in dns::PROTOCOLS.into_iter().enumerate() {
            let Some(found) = &found else {
                let pods = [Requirement::equals(dns::LABEL.0, dns::LABEL.1)].into_iter().collect();
                let assumed =
                    PodSelector { namespaces: Namespaces::Named(dns::NAMESPACE.into()), pods };
                targets.push((Peer::Pods(assumed), protocol, dns::PORT));
                continue;
            };
            // A node without a backend of the redirect sends queries to the Service.
            let clients =
                cluster.pods().filter(|pod| !resolutions.is_empty() && self.is_subject(Some(pod)));
            let detours = Vec::from_iter(
                clients.filter_map(|pod| found.redirected(cluster, &resolutions, pod, protocol)),
            );
            for backend in found.backends[at].iter().chain(detours.iter().flat_map(|it| &it.1)) {
                targets.push((
                    self.peer(backend.pod, backend.address.ip())?,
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
        Ok(found.is_some())
    }

    /// Peers that need the same ports share a rule.
    fn rules(&self, subject: &PodSelector, direction: Direction) -> Vec<Rule> {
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

fn is_met(cluster: &Cluster, settings: &Settings, demand: &Demand) -> Result<(), String> {
    let flow = resolve(cluster, &demand.query).map_err(|error| error.to_string())?;
    let trace = trace(cluster, settings, &flow);
    let Query { from, to, .. } = &demand.query;
    let reason = trace.reason.map_or(String::new(), |reason| format!(" ({reason})"));
    match (demand.allow, trace.verdict) {
        (true, Verdict::Allow) | (false, Verdict::Drop | Verdict::Reject) => Ok(()),
        (true, verdict) => {
            Err(format!("{from} -> {to} must work, but its verdict would be {verdict}{reason}"))
        }
        (false, verdict) => {
            Err(format!("{from} -> {to} must not work, but its verdict would be {verdict}"))
        }
    }
}
