//! Replaces what Kubernetes' policies cannot name by what it stands for today.

use ipnet::IpNet;
use itertools::Itertools;
use weir_model::{
    Addresses, Cluster, Direction, Located, Namespace, Operator, Peer, PodSelector, Policy,
    Requirement, Rule, Selector, Settings, Term, some_of,
};

use super::crowd::Crowd;
use super::remark::{Remark, Result};
use super::selectors::{alternatives, flat, listed};

/// Where pods may well be, if nothing tells.
const PRIVATE: [&str; 5] =
    ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"];

/// What is known of the addresses of a cluster's pods and nodes.
pub(super) struct Snapshot<'a> {
    cluster: &'a Cluster,
    /// `None` unless the input gives ranges, and they hold every pod.
    pub pod_ranges: Option<Addresses>,
    /// The ranges, or else wherever pods could be.
    pods: Addresses,
    nodes: Addresses,
    /// Where nodes can ever be.
    pub node_ranges: Addresses,
}

impl<'a> Snapshot<'a> {
    pub fn of(cluster: &'a Cluster, settings: &Settings, node_cidrs: &[IpNet]) -> Self {
        let given = |ips: &mut dyn Iterator<Item = std::net::IpAddr>| -> Addresses {
            ips.filter(|&ip| !cluster.is_made_up(ip)).map(IpNet::from).collect()
        };
        let pods = cluster.pods().filter(|pod| pod.is_selectable());
        let pods = given(&mut pods.flat_map(|pod| pod.ips.iter().copied()));
        let nodes = given(&mut cluster.nodes().flat_map(|node| node.addresses()));
        let pod_ranges = Some(Addresses::from_iter(settings.pod_ranges(cluster)))
            .filter(|ranges| !ranges.is_empty() && ranges.covers(&pods));
        let private = || pods.or(&PRIVATE.iter().filter_map(|it| it.parse().ok()).collect());
        let node_ranges = match node_cidrs {
            [] => Addresses::all(),
            cidrs => nodes.or(&cidrs.iter().copied().collect()),
        };
        let pods = pod_ranges.clone().unwrap_or_else(private);
        Self { cluster, pod_ranges, pods, nodes, node_ranges }
    }

    /// Makes plain blocks of those for outsiders that can hold no pod and no node anyway.
    pub fn simplify(&self, policy: &mut Policy, direction: Direction) {
        for rule in policy.rules[direction].iter_mut() {
            let Ok(parts) = Crowd::of(rule.peers.as_deref()).and_then(|it| it.parts(direction))
            else {
                continue;
            };
            let outside = &parts.outside;
            if !outside.is_empty()
                && !outside.meets(&self.pods)
                && !outside.meets(&self.node_ranges)
            {
                rule.peers.get_or_insert_default().push(Peer::from(parts.outside).into());
            }
        }
    }

    /// Leaves `policy` with nothing but namespaces by name, pods and blocks. Returns what that costs.
    pub fn freeze(&self, policy: &mut Policy, direction: Direction) -> Result<Vec<Remark>> {
        let mut doubts = Vec::from_iter(self.subject(policy, direction)?);
        for rule in policy.rules[direction].iter_mut() {
            let found = self.peers(rule, direction).map_err(|it| it.at(&rule.location))?;
            doubts.extend(found.into_iter().map(|it| it.at(&rule.location)));
        }
        Ok(doubts)
    }

    fn subject(&self, policy: &mut Policy, direction: Direction) -> Result<Option<Remark>> {
        let subjects = alternatives(&flat(&policy.subject))?;
        if subjects.iter().all(|it| listed(it).is_some()) {
            return Ok(None);
        }
        let homes = |subject: &PodSelector| {
            let matching = self.cluster.namespaces().filter(|it| subject.namespaces.matches(it));
            listed(subject).unwrap_or_else(|| matching.map(|it| it.name.clone()).collect())
        };
        let names = subjects.iter().flat_map(homes).unique().collect_vec();
        if names.is_empty() {
            return Err(Remark::new(
                format!(
                    "its {direction} takes a NetworkPolicy in each namespace that it selects, and the input has none"
                ),
                "add the namespaces to the input, or convert from the live cluster",
            ));
        }
        let pinned = subjects.iter().map(|subject| {
            let operator = Operator::In(homes(subject).into());
            let names = Requirement { key: Namespace::NAME_LABEL.into(), operator };
            Selector::all_of([Term::Namespace(names.into()).into(), subject.pods.clone()])
        });
        policy.subject = PodSelector::new(None, Selector::any_of(pinned));
        let message = format!(
            "its {direction} takes a NetworkPolicy in each namespace, so it holds in {}, and in any other only against pods",
            some_of(names, 3)
        );
        Ok(Some(
            Remark::new(message, "give each new namespace a copy of the NetworkPolicy")
                .at(&policy.location),
        ))
    }

    fn peers(&self, rule: &mut Rule, direction: Direction) -> Result<Vec<Remark>> {
        let parts = Crowd::of(rule.peers.as_deref())?.parts(direction)?;
        let (mut blocks, mut doubts) = (parts.blocks, Vec::new());
        if !parts.nodes.is_empty() {
            if self.nodes.is_empty() {
                return Err(Remark::new(
                    "a NetworkPolicy can name nodes only by their addresses, which the input lacks",
                    "add the Nodes to the input, or convert from the live cluster",
                ));
            }
            let of = |labels| Addresses::of_peer(&Peer::Nodes(labels), self.cluster);
            let each = parts.nodes.into_iter().map(of).collect_vec();
            blocks = blocks.or(&Addresses::union(&each).and(&self.nodes));
            doubts.push(Remark::new(
                "the rule gets the addresses of today's nodes, and will not match a new one",
                "if nodes have a range of their own, write that instead",
            ));
        }
        if !parts.outside.is_empty() {
            if self.pod_ranges.is_none() && parts.outside.meets(&self.pods) {
                return Err(Remark::new(
                    "an `ipBlock` matches pods too, and the input does not tell which addresses to except for them",
                    "give the pods' ranges in --cluster-cidr",
                ));
            }
            blocks = blocks.or(&parts.outside.minus(&self.pods).minus(&self.nodes));
            doubts.push(Remark::new(
                "the rule becomes an `ipBlock`, which will also match a new node or pod with an address in it",
                "if no node can have one, give the nodes' ranges in --node-cidr",
            ));
        }
        if !doubts.is_empty() {
            let peers = parts.pods.into_iter().map(Peer::Pods).chain([blocks.into()]);
            rule.peers = Some(peers.map(Located::from).collect());
        }
        Ok(doubts)
    }
}
