//! Conditions on the name of the target's port. A new pod may name its ports as freely as it is
//! labelled.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use itertools::Itertools;
use weir_model::{ContainerPort, Name, Protocol};

use crate::Ports;

/// One thing that may be true of the target's port.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortName {
    pub name: Name,
    /// It is enough that a lower port of the same protocol has the name.
    pub or_above: bool,
}

impl PortName {
    pub(super) fn exactly(name: &Name) -> Self {
        Self { name: name.clone(), or_above: false }
    }

    /// The ports of which it is true, on a target that declares `declared`.
    fn ports(&self, declared: &[ContainerPort]) -> Ports {
        let last = |port: &ContainerPort| if self.or_above { u16::MAX } else { port.number };
        let named = declared.iter().filter(|port| port.name == self.name);
        named.map(|port| Ports::range(port.protocol, port.number, last(port))).collect()
    }
}

impl fmt::Display for PortName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}named {}", if self.or_above { "at or above one " } else { "" }, self.name)
    }
}

/// Conditions on the name of the target's port.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PortNames {
    /// All of these are true of it.
    pub with: BTreeSet<PortName>,
    /// Each of these is false of it while it is among those ports.
    pub without: BTreeMap<PortName, Ports>,
}

impl PortNames {
    pub(super) fn forbid(&mut self, name: PortName, among: &Ports) {
        let ports = self.without.entry(name).or_default();
        *ports = ports.or(among);
    }

    /// Takes from `ports` those on which the conditions clash, and drops the conditions that are left
    /// with nothing to say.
    pub(super) fn tidy(&mut self, ports: &mut Ports) {
        for wanted in &self.with {
            let other = PortName { or_above: !wanted.or_above, ..wanted.clone() };
            let mut clash = self.without.remove(wanted).unwrap_or_default();
            if !wanted.or_above {
                clash = clash.or(&self.without.remove(&other).unwrap_or_default());
            } else if let Some(among) = self.without.get(&other) {
                // No port is below the first.
                clash = clash
                    .or(&among
                        .and(&Protocol::ALL.map(|it| Ports::one(it, 1)).into_iter().collect()));
            }
            *ports = ports.minus(&clash);
        }
        let wider = Vec::from_iter(
            self.without
                .iter()
                .filter(|it| it.0.or_above)
                .map(|(it, among)| (PortName::exactly(&it.name), among.clone())),
        );
        let is_implied = |name: &PortName, among: &Ports| {
            wider.iter().any(|it| it.0 == *name && it.1.covers(&among.and(ports)))
        };
        self.without.retain(|name, among| among.meets(ports) && !is_implied(name, among));
    }

    /// Those of `ports` that meet the conditions, on a target that declares `declared`.
    pub fn on(&self, ports: &Ports, declared: &[ContainerPort]) -> Ports {
        let named = self.with.iter().fold(ports.clone(), |left, it| left.and(&it.ports(declared)));
        (self.without.iter())
            .fold(named, |left, (it, among)| left.minus(&it.ports(declared).and(among)))
    }

    /// `named http`, or nothing if there is no condition. `ports` are those that it is about.
    pub fn words(&self, ports: &Ports) -> String {
        let with = self.with.iter().map(|name| name.to_string());
        let without = self.without.iter().map(|(name, among)| {
            let has = |set: &Ports, protocol| set.ranges(protocol).next().is_some();
            let is_partial = Protocol::ALL.into_iter().any(|it| has(ports, it) && !has(among, it));
            let protocols = Protocol::ALL.into_iter().filter(|&it| is_partial && has(among, it));
            format!("not {name}{}", String::from_iter(protocols.map(|it| format!("/{it}"))))
        });
        with.chain(without).join(" and ")
    }
}
