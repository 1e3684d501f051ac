//! The smallest part of a policy that the search works on.

use std::rc::Rc;

use indexmap::IndexMap;
use weir_model::{Action, Cluster, Direction, L4, Name, Policy, Protocol, Rule};

use super::end::Who;
use super::flows::{Flows, PortNames};
use super::universe::Universe;
use super::{Budget, TooIntricate};
use crate::{Citation, Ports};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub subject: Rc<Who>,
    pub peer: Rc<Who>,
    pub ports: Ports,
    pub port_name: Option<Name>,
}

/// One peer of a rule, with its numbered ports or with one named port. Or a policy's isolation.
#[derive(Clone)]
pub(crate) struct Statement<'a> {
    pub scope: Scope,
    pub line: Citation<'a>,
    /// Its peer is a matter of addresses alone.
    is_block: bool,
    /// How many blocks it stands for beside that of its line.
    pub more_blocks: usize,
}

impl<'a> Statement<'a> {
    pub fn of_policy(
        universe: &Universe,
        cluster: &Cluster,
        policy: &'a Policy,
        direction: Direction,
    ) -> Vec<Self> {
        let subject = Rc::new(universe.selected(cluster, &policy.subject));
        let mut statements = Vec::new();
        for (index, rule) in policy.rules[direction].iter().enumerate() {
            let peers = match &rule.peers {
                None => vec![universe.anyone()],
                Some(peers) => {
                    peers.iter().map(|peer| universe.peer(cluster, &peer.value)).collect()
                }
            };
            let ports = Vec::from_iter(ports(rule));
            for (at, peer) in peers.into_iter().enumerate() {
                let (is_block, peer) = (universe.is_block(&peer), Rc::new(peer));
                statements.extend(ports.iter().cloned().map(|(ports, port_name)| Self {
                    scope: Scope { subject: subject.clone(), peer: peer.clone(), ports, port_name },
                    line: Citation { policy, direction, rule: Some((index, at)) },
                    is_block,
                    more_blocks: 0,
                }));
            }
        }
        statements
    }

    /// That `policy` has its pods' unmatched flows denied.
    pub(super) fn isolation(
        universe: &Universe,
        cluster: &Cluster,
        policy: &'a Policy,
        direction: Direction,
    ) -> Self {
        let (subject, peer) = (universe.selected(cluster, &policy.subject), universe.anyone());
        let scope = Scope {
            subject: subject.into(),
            peer: peer.into(),
            ports: Ports::all(),
            port_name: None,
        };
        let line = Citation { policy, direction, rule: None };
        Self { scope, line, is_block: true, more_blocks: 0 }
    }

    /// Where at least `least` of them differ only in their blocks, one statement stands for them
    /// all, in the place of the first.
    pub fn bundled<'s>(statements: impl IntoIterator<Item = &'s Self>, least: usize) -> Vec<Self>
    where
        'a: 's,
    {
        let (mut alike, mut all) = (IndexMap::<_, Vec<_>>::new(), Vec::new());
        for (at, it) in statements.into_iter().enumerate() {
            let Scope { subject, ports, port_name, .. } = &it.scope;
            if it.is_block {
                let class = (subject, ports, port_name, it.line.direction, it.line.action());
                alike.entry(class).or_default().push((at, it));
            } else {
                all.push((at, it.clone()));
            }
        }
        for members in alike.into_values() {
            if members.len() < least {
                all.extend(members.into_iter().map(|(at, it)| (at, it.clone())));
                continue;
            }
            let peer = Who::union(&Vec::from_iter(members.iter().map(|it| &*it.1.scope.peer)));
            let (at, mut first) = (members[0].0, members[0].1.clone());
            (first.scope.peer, first.more_blocks) = (peer.into(), members.len() - 1);
            all.push((at, first));
        }
        all.sort_by_key(|it| it.0);
        all.into_iter().map(|it| it.1).collect()
    }

    pub(super) fn meaning(&self) -> (&Scope, Action) {
        (&self.scope, self.line.action())
    }

    /// All that it matches.
    pub fn flows(&self, budget: &Budget) -> Result<Vec<Flows>, TooIntricate> {
        let Scope { subject, peer, ports, port_name } = &self.scope;
        let names = PortNames { with: port_name.iter().cloned().collect(), ..PortNames::default() };
        let pairs =
            subject.ends().flat_map(|subject| peer.ends().map(move |it| (subject.clone(), it)));
        let flows = pairs.map(|(subject, peer)| {
            Flows::between(self.line.direction, subject, peer, ports.clone(), names.clone())
        });
        flows.filter_map(|flows| flows.checked(budget).transpose()).collect()
    }

    /// Takes what it matches out of `open`, and returns that.
    pub fn take(&self, open: &mut Vec<Flows>, budget: &Budget) -> Result<Vec<Flows>, TooIntricate> {
        let (mut taken, mut rest, mut at) = (Vec::new(), Vec::new(), 0);
        while let Some(flows) = open.get(at) {
            budget.glance()?;
            if let Some(inside) = flows.and(self, budget)? {
                rest.extend(open.swap_remove(at).around(&inside, self, budget)?);
                taken.push(inside);
            } else {
                at += 1;
            }
        }
        open.extend(rest);
        Ok(taken)
    }
}

fn ports(rule: &Rule) -> impl Iterator<Item = (Ports, Option<Name>)> {
    let numbered = Some((Ports::of_rule(rule, &[]), None)).filter(|it| !it.0.is_empty());
    let named = rule.ports.iter().flatten().filter_map(|entry| {
        let (name, protocol) = match &entry.value {
            L4::Named { name, protocol } => (name, protocol),
            L4::Ports { .. } => return None,
            // PLACEHOLDER
            L4::From { .. } | L4::Except { .. } | L4::Portless { .. } => return None,
        };
        let protocols =
            Protocol::ALL.into_iter().filter(|&it| protocol.is_none_or(|only| only == it));
        Some((protocols.map(|it| Ports::range(it, 1, u16::MAX)).collect(), Some(name.clone())))
    });
    numbered.into_iter().chain(named)
}
