//! The rules of one pod in one direction, in the order in which they are tried.

use std::collections::BTreeSet;
use std::rc::Rc;

use weir_model::{
    Action, Cluster, Direction, Family, Name, Peer, Pod, PodSelector, PortMatch, Rule, Tier,
};

use super::rules::Origin;
use super::tables::Side;
use crate::id::{Id, id_of};

#[derive(Debug, Default)]
pub struct Subject {
    pub id: Id,
    pub rules: Vec<FlatRule>,
    /// Of each rule. They are no part of the id.
    pub origins: Vec<Origin>,
    /// By NetworkPolicies that are enforced, and by any.
    pub isolated: [bool; 2],
    /// The peers that its rules name by id.
    pub peers: Vec<(Id, Rc<Peer>)>,
}

#[derive(Debug, Hash)]
pub struct FlatRule {
    pub tier: Tier,
    pub action: Action,
    pub audited: bool,
    pub peers: Peers,
    /// Names are left only on egress, where each peer has its own numbers.
    pub ports: Option<Vec<PortMatch>>,
}

#[derive(Debug, Default, Hash)]
pub struct Peers {
    pub anyone: bool,
    pub any_pod: bool,
    /// The families of which it has a /0 block.
    pub families: BTreeSet<Family>,
    pub ids: BTreeSet<Id>,
}

impl Subject {
    /// `None` if no policy applies. Unless `all_pods` are known, a rule that could miss a pod to its
    /// gain denies everyone.
    pub fn of(cluster: &Cluster, pod: &Pod, direction: Direction, all_pods: bool) -> Option<Self> {
        let mut subject = Self::default();
        for policy in cluster.policies_of(pod) {
            let Some(rules) = policy.rules(direction) else { continue };
            let audited = cluster.is_audited(policy);
            if policy.tier == Tier::Network {
                subject.isolated = [subject.isolated[0] || !audited, true];
            }
            for (index, rule) in rules.iter().enumerate() {
                let (peers, ports) = (subject.peers_of(rule), ports_of(rule, pod, direction));
                let mut flat =
                    FlatRule { tier: policy.tier, action: rule.action, audited, peers, ports };
                if !all_pods && rule.action != Action::Allow && rule.needs_pods(direction) {
                    flat.action = Action::Deny;
                    flat.peers.anyone = true;
                    flat.ports = flat.ports.filter(|ports| {
                        ports.iter().all(|port| matches!(port, PortMatch::Range { .. }))
                    });
                }
                subject.rules.push(flat);
                let (tier, priority) = (policy.tier, policy.priority);
                subject.origins.push(Origin { tier, priority, policy: policy.id(), index });
            }
        }
        subject.id = id_of(&(&subject.rules, subject.isolated));
        (subject.isolated[1] || !subject.rules.is_empty()).then_some(subject)
    }

    fn peers_of(&mut self, rule: &Rule) -> Peers {
        let mut peers = Peers { anyone: rule.peers.is_none(), ..Peers::default() };
        for peer in rule.peers.iter().flatten().map(|peer| &peer.value) {
            match peer {
                Peer::Pods(selector) if *selector == PodSelector::default() => {
                    peers.any_pod = true;
                    continue;
                }
                Peer::Block { cidr, .. } if cidr.prefix_len() == 0 => {
                    peers.families.extend([Family::of(cidr.addr())])
                }
                _ => {}
            }
            let id = id_of(peer);
            peers.ids.insert(id);
            self.peers.push((id, Rc::new(peer.clone())));
        }
        peers
    }

    pub fn port_names(&self) -> impl Iterator<Item = &Name> {
        self.rules.iter().flat_map(|rule| rule.ports.iter().flatten()).filter_map(|port| match port
        {
            PortMatch::Named { name, .. } => Some(name),
            PortMatch::Range { .. } => None,
        })
    }

    pub fn side(&self) -> Side {
        let enforced = || self.rules.iter().filter(|rule| !rule.audited);
        Side {
            subject: self.id,
            restricts: self.isolated[0] || enforced().any(|rule| rule.action == Action::Deny),
            denies: enforced().any(|rule| rule.action != Action::Allow),
        }
    }
}

fn ports_of(rule: &Rule, pod: &Pod, direction: Direction) -> Option<Vec<PortMatch>> {
    let written = rule.ports.as_ref()?.iter().map(|port| &port.value);
    Some(match direction {
        Direction::Egress => written.cloned().collect(),
        Direction::Ingress => {
            let ranges = written.flat_map(|port| super::verdicts::ranges(port, &pod.ports));
            ranges
                .map(|(protocol, first, last)| PortMatch::Range { protocol, first, last })
                .collect()
        }
    })
}
