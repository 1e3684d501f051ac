//! The plan as flows. It is cut into parts, and only those that a change touches are written again.

mod frame;
mod node;
mod policy;
mod refusal;
mod services;
mod sheet;
mod stage;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use weir_model::Protocol;
use weir_plan::policy::{IdentityId, RuleView, VethPolicy};
use weir_plan::{Changes, ClusterIp, IfIndex, NodePlan, PortKey, PortPlan, RedirectPlan};

use crate::numbers::{self, Numbers};

pub use refusal::{Refusal, out_of_range};
pub use sheet::{Port, Sheet, Wiring};

/// A part of the pipeline that is written again as a whole.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// What never changes.
    Frame,
    /// The node's addresses, and the bridge's ports.
    Node,
    Policy,
    Cidrs,
    Peer(IpAddr),
    ClusterIp(ClusterIp),
    Service(PortKey),
    Redirect(SocketAddr, Protocol),
}

/// The node's plan, from which each part's flows are written.
#[derive(Default)]
pub struct Pipeline {
    pub node: NodePlan,
    pub wiring: Wiring,
    pub services: BTreeMap<PortKey, Arc<PortPlan>>,
    pub redirects: BTreeMap<(SocketAddr, Protocol), RedirectPlan>,
    pub veths: BTreeMap<IfIndex, VethPolicy>,
    cluster_ips: BTreeSet<ClusterIp>,
    view: RuleView,
    pub peers: HashMap<IpAddr, IdentityId>,
    cidrs: BTreeMap<IpNet, IdentityId>,
    /// Of the parts that have groups.
    numbers: Numbers<Part>,
    /// What cannot be served of each Service port.
    lacks: BTreeMap<PortKey, String>,
    dirty: BTreeSet<Part>,
}

impl Part {
    fn hash(&self) -> u32 {
        numbers::hash(&match self {
            Self::Service(PortKey { service, family, protocol, port }) => {
                format!("{service} {family} {protocol} {port}")
            }
            Self::Redirect(frontend, protocol) => format!("{frontend} {protocol}"),
            _ => String::new(),
        })
    }
}

impl Pipeline {
    pub fn new() -> Self {
        Self { dirty: [Part::Frame, Part::Node, Part::Policy].into(), ..Self::default() }
    }

    pub fn apply(&mut self, changes: Changes) {
        for (key, plan) in changes.ports {
            self.renumber(Part::Service(key.clone()), plan.is_some());
            self.lacks.remove(&key);
            match plan {
                Some(plan) => {
                    self.lacks.extend(services::lack(&key, &plan).map(|lack| (key.clone(), lack)));
                    self.services.insert(key, plan)
                }
                None => self.services.remove(&key),
            };
        }
        for (address, present) in changes.cluster_ips {
            self.dirty.insert(Part::ClusterIp(address));
            if present {
                self.cluster_ips.insert(address)
            } else {
                self.cluster_ips.remove(&address)
            };
        }
        if let Some(redirects) = changes.redirects {
            let keyed = redirects.into_iter().map(|plan| ((plan.frontend, plan.protocol), plan));
            let before = std::mem::replace(&mut self.redirects, keyed.collect());
            for key in BTreeSet::from_iter(before.keys().chain(self.redirects.keys()).copied()) {
                self.renumber(Part::Redirect(key.0, key.1), self.redirects.contains_key(&key));
            }
        }
        for (address, peer) in changes.policy.peers {
            self.dirty.insert(Part::Peer(address));
            match peer {
                Some(peer) => self.peers.insert(address, peer.identity),
                None => self.peers.remove(&address),
            };
        }
        let dirty = &mut self.dirty;
        if let Some(node) = &changes.node {
            let moved = |ip: &&ClusterIp| node.is_host(ip.address) != self.node.is_host(ip.address);
            dirty.extend(self.cluster_ips.iter().filter(moved).map(|&ip| Part::ClusterIp(ip)));
        }
        renew(&mut self.node, changes.node, dirty, &[Part::Node]);
        renew(&mut self.cidrs, changes.policy.cidrs, dirty, &[Part::Cidrs]);
        renew(&mut self.veths, changes.policy.veths, dirty, &[Part::Node, Part::Policy]);
        renew(&mut self.view, changes.policy.view, dirty, &[Part::Policy]);
    }

    pub fn rewire(&mut self, wiring: Wiring) {
        renew(&mut self.wiring, Some(wiring), &mut self.dirty, &[Part::Node, Part::Policy]);
    }

    fn renumber(&mut self, part: Part, present: bool) {
        self.dirty.extend(self.numbers.set(part.hash(), &part, present));
        self.dirty.insert(part);
    }

    /// The parts that may have changed since the last call.
    pub fn take_dirty(&mut self) -> BTreeSet<Part> {
        std::mem::take(&mut self.dirty)
    }

    /// Empty for a part that is gone.
    pub fn sheet(&self, part: &Part) -> Sheet {
        let mut sheet = Sheet::default();
        let number = || self.numbers.get(part.hash(), part);
        match part {
            Part::Frame => sheet.frame(),
            Part::Node => sheet.node(&self.node, &self.wiring, &self.veths),
            Part::Policy => sheet.policy(&self.view, &self.wiring, &self.veths),
            Part::Cidrs => self.cidrs.iter().for_each(|(range, id)| sheet.cidr(*range, id)),
            Part::Peer(address) => {
                self.peers.get(address).into_iter().for_each(|id| sheet.peer(*address, id))
            }
            Part::ClusterIp(ip) => {
                if self.cluster_ips.contains(ip) {
                    // A real host's other ports are as little weir's as another proxy's are.
                    let foreign = ip.foreign || self.node.is_host(ip.address);
                    sheet.cluster_ip(ClusterIp { foreign, ..*ip });
                }
            }
            Part::Service(key) => {
                if let Some((plan, number)) = self.services.get(key).zip(number()) {
                    sheet.service(key, plan, number);
                }
            }
            Part::Redirect(frontend, protocol) => {
                if let Some((plan, number)) =
                    self.redirects.get(&(*frontend, *protocol)).zip(number())
                {
                    sheet.redirect(plan, number);
                }
            }
        }
        sheet
    }

    /// What the plan asks for and the flows cannot do.
    pub fn refusals(&self) -> Vec<String> {
        const NAMED: usize = 20;
        let mut refusals = Vec::from_iter(self.lacks.values().take(NAMED).cloned());
        refusals.extend(
            self.lacks.len().checked_sub(NAMED + 1).map(|more| {
                format!("{} more Service ports want SCTP or a longer affinity", more + 1)
            }),
        );
        refusals.extend(policy::lacks(&self.view));
        // A port in two families is told of once.
        BTreeSet::from_iter(refusals).into_iter().collect()
    }
}

fn renew<T: PartialEq>(held: &mut T, new: Option<T>, dirty: &mut BTreeSet<Part>, users: &[Part]) {
    if let Some(new) = new.filter(|new| new != held) {
        *held = new;
        dirty.extend(users.iter().cloned());
    }
}
