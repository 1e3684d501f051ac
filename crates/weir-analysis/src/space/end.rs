//! Sets of possible sources or targets.

use std::rc::Rc;

use weir_model::Family;

use super::pods::{Member, Pods, Role};
use super::{Budget, TooIntricate};
use crate::Addresses;

/// Whom a block, or one alternative of a selector, matches.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Who {
    pub(super) pods: Option<Pods>,
    /// Among the addresses that no pod holds.
    pub(super) addresses: Addresses,
}

impl Who {
    pub fn ends(&self) -> impl Iterator<Item = End> + use<> {
        let pods = self.pods.clone().map(|all| End(Kind::Pods { all, except: Vec::new() }));
        let addresses = Some(self.addresses.clone()).filter(|set| !set.is_empty());
        pods.into_iter().chain(addresses.map(|set| End(Kind::Addresses(set))))
    }

    /// All that some blocks match.
    pub(super) fn union(blocks: &[&Self]) -> Self {
        let pods = || blocks.iter().filter_map(|it| it.pods.as_ref());
        let held = Addresses::union(pods().map(|it| &it.addresses));
        Self {
            pods: pods().next().map(|first| Pods { addresses: held, ..first.clone() }),
            addresses: Addresses::union(blocks.iter().map(|it| &it.addresses)),
        }
    }

    /// Its addresses among those of pods, or among the others.
    pub(super) fn addresses_of(&self, pods: bool) -> Option<&Addresses> {
        if pods { self.pods.as_ref().map(|it| &it.addresses) } else { Some(&self.addresses) }
    }

    pub(super) fn role(&self) -> Role {
        self.pods.as_ref().map_or(Role::Pod, |pods| pods.homes.role)
    }
}

/// The sources or the targets of a set of flows: possible pods or hosts, or addresses.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct End(pub(super) Kind);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Pods {
        all: Pods,
        except: Vec<Pods>,
    },
    Addresses(Addresses),
    /// A pod of the input.
    One(Rc<Member>),
}

impl End {
    /// `None` for pods and hosts.
    pub fn addresses(&self) -> Option<&Addresses> {
        match &self.0 {
            Kind::Pods { .. } | Kind::One(_) => None,
            Kind::Addresses(set) => Some(set),
        }
    }

    pub(super) fn role(&self) -> Option<Role> {
        match &self.0 {
            Kind::Pods { all, .. } => Some(all.homes.role),
            Kind::One(_) => Some(Role::Pod),
            Kind::Addresses(_) => None,
        }
    }

    pub fn is_pods(&self) -> bool {
        self.role() == Some(Role::Pod)
    }

    pub(crate) fn is_own_node(&self) -> bool {
        self.role() == Some(Role::OwnNode)
    }

    /// The addresses that its members may have, if they are nodes or endpoints.
    pub(crate) fn hosts_addresses(&self) -> Option<&Addresses> {
        let is_hosts = self.role().is_some_and(|role| role != Role::Pod);
        self.extent().filter(|_| is_hosts).map(|extent| extent.1)
    }

    fn nobody() -> Self {
        Self(Kind::Addresses(Addresses::default()))
    }

    /// Whether it is of pods, and the addresses that its members have. `None` for a single pod.
    pub(super) fn extent(&self) -> Option<(bool, &Addresses)> {
        match &self.0 {
            Kind::Pods { all, .. } => Some((true, &all.addresses)),
            Kind::Addresses(set) => Some((false, set)),
            Kind::One(_) => None,
        }
    }

    /// How many ranges of addresses it takes.
    pub(super) fn size(&self) -> usize {
        let size = |set: &Addresses| Family::ALL.map(|it| set.ranges(it).len()).iter().sum();
        self.extent().map_or(0, |extent| size(extent.1))
    }

    /// Whether it may hold pods of namespaces that the input lacks, or asks nothing of labels.
    pub(crate) fn is_broad(&self) -> bool {
        match &self.0 {
            Kind::Pods { all, .. } => all.homes.unknown.is_some() || all.labels.0.is_empty(),
            Kind::Addresses(_) | Kind::One(_) => false,
        }
    }

    /// Its members at some of its addresses.
    pub(super) fn at(&self, addresses: Addresses) -> Self {
        match &self.0 {
            Kind::Addresses(_) => Self(Kind::Addresses(addresses)),
            Kind::Pods { .. } if addresses.is_empty() => Self::nobody(),
            Kind::Pods { all, except } => {
                let all = Pods { homes: all.homes.clone(), labels: all.labels.clone(), addresses };
                let except = except.iter().filter_map(|it| it.and(&all)).collect();
                Self(Kind::Pods { all, except })
            }
            Kind::One(_) => self.clone(),
        }
    }

    /// The same at every address, unless an exception is about addresses too.
    pub(super) fn anywhere(&self) -> Option<Self> {
        match &self.0 {
            Kind::Addresses(_) => Some(Self(Kind::Addresses(Addresses::all()))),
            Kind::Pods { all, except } => {
                let widened = |it: &Pods| {
                    let (homes, labels) = (it.homes.clone(), it.labels.clone());
                    Pods { homes, labels, addresses: Addresses::all() }
                };
                let is_even = except.iter().all(|hole| hole.addresses == all.addresses);
                let except = except.iter().map(widened).collect();
                is_even.then(|| Self(Kind::Pods { all: widened(all), except }))
            }
            Kind::One(_) => None,
        }
    }

    /// False only if they share nobody.
    pub(super) fn may_meet(&self, who: &Who) -> bool {
        match &self.0 {
            Kind::Pods { all, .. } => who.pods.as_ref().is_some_and(|pods| all.meets(pods)),
            Kind::Addresses(set) => set.meets(&who.addresses),
            Kind::One(member) => who.pods.as_ref().is_some_and(|pods| pods.contains(member)),
        }
    }

    /// True only if `who` matches all of it.
    pub(super) fn is_matched_by(&self, who: &Who) -> bool {
        self.may_meet(who)
            && match &self.0 {
                Kind::Pods { all, .. } => who.pods.as_ref().is_some_and(|it| all.is_within(it)),
                Kind::Addresses(set) => who.addresses.covers(set),
                Kind::One(_) => true,
            }
    }

    pub(super) fn and(&self, who: &Who) -> Option<Self> {
        Some(Self(match &self.0 {
            Kind::Addresses(set) => Kind::Addresses(set.and(&who.addresses)),
            Kind::One(_) => return self.may_meet(who).then(|| self.clone()),
            Kind::Pods { all, except } => {
                let all = all.and(who.pods.as_ref()?)?;
                Kind::Pods { except: except.iter().filter_map(|it| it.and(&all)).collect(), all }
            }
        }))
    }

    pub(super) fn minus(mut self, who: &Who) -> Self {
        match &mut self.0 {
            Kind::Addresses(set) => *set = set.minus(&who.addresses),
            Kind::One(_) => return if self.may_meet(who) { Self::nobody() } else { self },
            Kind::Pods { all, except } => {
                if let Some(hole) = who.pods.as_ref().and_then(|pods| pods.and(all)) {
                    if (&hole.homes, &hole.labels) == (&all.homes, &all.labels) {
                        let left = all.addresses.minus(&hole.addresses);
                        return self.at(left);
                    }
                    except.retain(|smaller| !smaller.is_within(&hole));
                    except.push(hole);
                }
            }
        }
        self
    }

    /// Some of its pods that have an address of `family`.
    pub(super) fn some_pods(
        &self,
        family: Family,
        budget: &Budget,
    ) -> Result<Option<Pods>, TooIntricate> {
        let Kind::Pods { all, except } = &self.0 else { return Ok(None) };
        let addresses = all.addresses.and(&Addresses::family(family));
        (Pods { homes: all.homes.clone(), labels: all.labels.clone(), addresses }.checked())
            .map_or(Ok(None), |it| it.outside(except, budget))
    }

    pub(super) fn has(&self, family: Family, budget: &Budget) -> Result<bool, TooIntricate> {
        match &self.0 {
            Kind::Addresses(set) => Ok(set.last(family).is_some()),
            Kind::One(member) => Ok(member.address.is_none_or(|it| family.holds(it))),
            Kind::Pods { .. } => Ok(self.some_pods(family, budget)?.is_some()),
        }
    }

    /// True only if all of it is in `other`.
    pub(super) fn is_within(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Kind::Addresses(ours), Kind::Addresses(theirs)) => theirs.covers(ours),
            (Kind::One(ours), Kind::One(theirs)) => ours == theirs,
            (Kind::Pods { all, except }, Kind::Pods { all: theirs, except: holes }) => {
                let is_ours = |hole: Pods| except.iter().any(|it| hole.is_within(it));
                all.is_within(theirs) && holes.iter().filter_map(|hole| hole.and(all)).all(is_ours)
            }
            _ => false,
        }
    }
}
