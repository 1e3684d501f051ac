//! Turns rules into statements, and statements into flows.

use std::borrow::Cow;
use std::rc::Rc;

use indexmap::IndexMap;
use itertools::Itertools;
use weir_model::{Action, Cluster, Direction, L4, Name, Policy, Protocol, Rule};

use super::end::Who;
use super::flows::Flows;
use super::names::{PortName, PortNames};
use super::pods::Role;
use super::services::for_new_endpoints;
use super::statement::{Scope, Statement};
use super::universe::Universe;
use super::{Budget, TooIntricate};
use crate::{Citation, Ports};

impl<'a> Statement<'a> {
    pub fn of_policy(
        universe: &Universe,
        cluster: &Cluster,
        policy: &'a Policy,
        direction: Direction,
    ) -> Vec<Self> {
        let (selected, mut statements) = (universe.selected(cluster, &policy.subject), Vec::new());
        let everyone = selected.subjects();
        let rules = policy.rules[direction].iter().enumerate().flat_map(|(index, rule)| {
            let added = for_new_endpoints(cluster, rule).into_iter().map(Cow::Owned);
            [Cow::Borrowed(rule)].into_iter().chain(added).map(move |rule| (index, rule))
        });
        for (index, rule) in rules {
            let rule = &*rule;
            let narrowed = rule
                .subject
                .as_ref()
                .map(|wanted| universe.narrowed(cluster, &selected, wanted).subjects());
            let (subjects, ports) = (narrowed.as_ref().unwrap_or(&everyone), ports(rule));
            let peers = universe.peers(cluster, rule).into_iter();
            for (at, peer) in peers.filter(|(_, it)| rule.binds_own_node || is_seen(it, direction))
            {
                let (is_block, peer) = (universe.is_block(&peer), Rc::new(peer));
                let pairs = subjects.iter().cartesian_product(ports.iter().cloned());
                statements.extend(pairs.map(|(subject, (ports, port_name, not_named))| Self {
                    scope: Scope {
                        subject: subject.clone(),
                        peer: peer.clone(),
                        ports,
                        port_name,
                        not_named,
                    },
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
    ) -> Vec<Self> {
        let subjects = universe.selected(cluster, &policy.subject).subjects();
        let peers = universe.anyone().iter().filter(|peer| is_seen(peer, direction));
        let statement = |(peer, subject): (&Rc<Who>, _)| Self {
            scope: Scope {
                subject,
                peer: peer.clone(),
                ports: Ports::all(),
                port_name: None,
                not_named: Box::default(),
            },
            line: Citation { policy, direction, rule: None },
            is_block: true,
            more_blocks: 0,
        };
        peers.cartesian_product(subjects).map(statement).collect()
    }

    /// Where at least `least` of them differ only in their blocks, one statement stands for them
    /// all, in the place of the first.
    pub fn bundled<'s>(statements: impl IntoIterator<Item = &'s Self>, least: usize) -> Vec<Self>
    where
        'a: 's,
    {
        let (mut alike, mut all) = (IndexMap::<_, Vec<_>>::new(), Vec::new());
        for (at, it) in statements.into_iter().enumerate() {
            let Scope { subject, peer, ports, port_name, not_named } = &it.scope;
            if it.is_block {
                let class = (
                    subject,
                    peer.role(),
                    (ports, port_name, not_named),
                    it.line.direction,
                    it.line.action(),
                );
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
        let Scope { subject, peer, ports, port_name, not_named } = &self.scope;
        let names = PortNames {
            with: port_name.iter().cloned().collect(),
            without: not_named.iter().map(|it| (PortName::exactly(it), ports.clone())).collect(),
        };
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

/// Ingress from a pod's own node passes every default, and every rule that does not bind it.
fn is_seen(peer: &Who, direction: Direction) -> bool {
    direction == Direction::Egress || peer.role() != Role::OwnNode
}

/// Some ports, what must be true of their name, and the names that they must not have.
type Named = (Ports, Option<PortName>, Box<[Name]>);

/// Its numbered ports as one, and then each entry that depends on the target.
fn ports(rule: &Rule) -> Vec<Named> {
    let Some(entries) = &rule.ports else { return vec![(Ports::all(), None, Box::default())] };
    let (plain, named): (Vec<_>, Vec<_>) = entries
        .iter()
        .flat_map(|entry| of_entry(&entry.value))
        .partition(|it| it.1.is_none() && it.2.is_empty());
    let numbered = (Ports::from_iter(plain.into_iter().map(|it| it.0)), None, Box::default());
    [numbered].into_iter().chain(named).filter(|it| !it.0.is_empty()).collect()
}

fn of_entry(entry: &L4) -> Vec<Named> {
    let named = |name: &Name, protocol: &Option<Protocol>, or_above, last| {
        let protocols =
            Protocol::ALL.into_iter().filter(|&it| protocol.is_none_or(|only| only == it));
        let ports = protocols.map(|it| Ports::range(it, 1, last)).collect();
        (ports, Some(PortName { name: name.clone(), or_above }), Box::default())
    };
    match entry {
        L4::Ports { .. } | L4::Portless { .. } => {
            vec![(Ports::of_entry(entry, &[]), None, Box::default())]
        }
        L4::Named { name, protocol } => vec![named(name, protocol, false, u16::MAX)],
        L4::From { name, protocol, last } => {
            vec![named(name, protocol, false, u16::MAX), named(name, protocol, true, *last)]
        }
        L4::Except { ports, names } => {
            let with_ports =
                Protocol::ALL.into_iter().map(|it| Ports::range(it, 1, u16::MAX)).collect();
            let narrowed = |(ports, name, not_named): Named| {
                (ports.and(&with_ports), name, not_named.iter().chain(names).cloned().collect())
            };
            ports.iter().flat_map(of_entry).map(narrowed).collect()
        }
    }
}
