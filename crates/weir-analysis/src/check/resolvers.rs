//! Where the pods' DNS queries may go: what the user says, what the input holds, or the usual
//! places that its policies name.

use std::net::{IpAddr, Ipv4Addr};

use itertools::Itertools;
use weir_model::{
    Action, Cluster, ContainerPort, Direction, Key, Labels, Peer, Pod, Protocol, Rule,
};

use super::options::DnsServer;
use crate::dns::{Dns, LABEL, NAMESPACE, PORT, SERVICES};
use crate::{Ports, words};

const OPENSHIFT: (&str, &str) = ("openshift-dns", "dns-default");
const OPENSHIFT_LABEL: (&str, &str) = ("dns.operator.openshift.io/daemonset-dns", "default");
pub(super) const OPENSHIFT_PORT: u16 = 5353;
/// The labels of CoreDNS's chart and of node-local caches, in kube-system.
const OTHER_LABELS: [(&str, &str); 5] = [
    ("k8s-app", "coredns"),
    ("app.kubernetes.io/name", "coredns"),
    ("app.kubernetes.io/name", "rke2-coredns"),
    ("k8s-app", "node-local-dns"),
    ("app.kubernetes.io/name", "node-local-dns"),
];
/// Where NodeLocal DNSCache listens by its own docs, and under Kubespray.
const CACHES: [Ipv4Addr; 2] = [Ipv4Addr::new(169, 254, 20, 10), Ipv4Addr::new(169, 254, 25, 10)];
/// The most sets of labels that are tried for a Service whose pods the input lacks.
const MOST_GUESSES: usize = 8;

/// One place that may answer DNS queries.
pub(super) enum Resolver {
    /// A Service whose backends are in the input, or with `None` what [`Dns::find`] finds.
    Found(Option<Key>),
    /// A Service that the input lacks, with a stand-in for its pods.
    Assumed(Key, Box<Pod>),
    Address(IpAddr),
}

impl Resolver {
    pub fn stand_in(&self) -> Option<&Pod> {
        match self {
            Self::Assumed(_, pod) => Some(pod),
            Self::Found(_) | Self::Address(_) => None,
        }
    }
}

/// The likeliest first. `blank` is the pattern for stand-ins.
pub(super) fn resolvers(
    cluster: &Cluster,
    named: Option<&DnsServer>,
    blank: &Pod,
) -> Vec<Resolver> {
    let allowing = cluster.enforced_policies().flat_map(|it| &it.rules[Direction::Egress]);
    let rules = Vec::from_iter(allowing.filter(|it| it.action == Action::Allow));
    let peers = || rules.iter().flat_map(|it| it.peers.iter().flatten()).map(|it| &it.value);
    let assume = |service: Key, labels: Labels| {
        let number = if service.namespace == OPENSHIFT.0 { OPENSHIFT_PORT } else { PORT };
        let port = |name: &str, protocol| ContainerPort {
            name: name.into(),
            protocol,
            number,
            ..ContainerPort::default()
        };
        let ports = [port("dns", Protocol::Udp), port("dns-tcp", Protocol::Tcp)].into();
        let key = Key::new(service.namespace.clone(), format!("dns {labels:?}"));
        Resolver::Assumed(service, Box::new(Pod { key, labels, ports, ..blank.clone() }))
    };
    let usual =
        |(namespace, name), label| assume(Key::new(namespace, name), Labels::from_iter([label]));
    let is_asked_for = |label: &(&str, &str)| {
        peers().filter_map(Peer::as_pods).any(|it| it.pods.exact_labels().contains(label))
    };
    let others = OTHER_LABELS.into_iter().filter(is_asked_for);
    let others = others.map(|label| usual((NAMESPACE, label.1), label));
    let kube_dns = usual((NAMESPACE, LABEL.1), LABEL);

    let service = match named {
        Some(DnsServer::Service(key)) => key,
        Some(&DnsServer::Address(address)) => match cluster.services_at(address).next() {
            Some(service) => &service.key,
            None => return vec![Resolver::Address(address)],
        },
        None => {
            let is_named = |address: &IpAddr| {
                let is_local =
                    |peer: &&Peer| peer.as_cidr().is_some_and(|it| it.0.prefix_len() >= 16);
                peers().filter(is_local).any(|peer| peer.cidr_holds(*address))
            };
            let caches =
                CACHES.into_iter().map(IpAddr::from).filter(is_named).map(Resolver::Address);
            if Dns::find(cluster).is_some() {
                return [Resolver::Found(None)].into_iter().chain(caches).collect();
            }
            let is_openshift = rules.iter().any(|rule| names_openshift(rule));
            let openshift = is_openshift.then(|| usual(OPENSHIFT, OPENSHIFT_LABEL));
            return openshift.into_iter().chain([kube_dns]).chain(others).chain(caches).collect();
        }
    };
    let selector = cluster.service(service).map(|it| &it.selector).filter(|it| !it.is_empty());
    let names = (service.namespace.as_str(), service.name.as_str());
    if Dns::of(cluster, service).is_some() {
        vec![Resolver::Found(Some(service.clone()))]
    } else if let Some(selector) = selector {
        vec![assume(service.clone(), selector.clone())]
    } else if names == OPENSHIFT {
        vec![usual(OPENSHIFT, OPENSHIFT_LABEL)]
    } else if SERVICES.contains(&names) {
        [kube_dns].into_iter().chain(others).collect()
    } else {
        // Nothing shows its pods' labels, so a rule for DNS in its namespace is believed.
        let for_dns =
            rules.iter().filter(|it| Ports::of_rule(it, &[]).contains(Protocol::Udp, PORT));
        let peers =
            for_dns.flat_map(|it| it.peers.iter().flatten()).filter_map(|it| it.value.as_pods());
        let home = cluster.namespace(names.0);
        let guesses = peers.filter(|it| it.namespaces.matches(&home));
        let guesses = guesses.map(|it| Labels::from_iter(it.pods.exact_labels()));
        let guesses = [Labels::default()].into_iter().chain(guesses).unique().take(MOST_GUESSES);
        guesses.map(|labels| assume(service.clone(), labels)).collect()
    }
}

fn names_openshift(rule: &Rule) -> bool {
    let mut peers = rule.peers.iter().flatten().filter_map(|it| it.value.as_pods());
    let ports = Ports::of_rule(rule, &[]);
    // A range that happens to hold the port says nothing.
    ports.contains(Protocol::Udp, OPENSHIFT_PORT)
        && !ports.contains(Protocol::Udp, OPENSHIFT_PORT + 1)
        || peers.any(|it| {
            words::named_namespace(&it.namespaces) == Some(OPENSHIFT.0)
                || it.pods.exact_labels().contains(&OPENSHIFT_LABEL)
        })
}

/// Whether a selector asks for a label that DNS pods usually have.
pub(super) fn is_dns_label(label: (&str, &str)) -> bool {
    [LABEL, OPENSHIFT_LABEL].iter().chain(&OTHER_LABELS).contains(&label)
}
