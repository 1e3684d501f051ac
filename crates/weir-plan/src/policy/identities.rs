//! The identities of peers, kept for as long as an address or another identity has them.

use std::collections::{BTreeMap, BTreeSet};

use weir_model::{ContainerPort, Family};

use super::peer_sets::{Compound, Peers};
use super::tables::IdentityId;
use crate::id::{Id, id_of};

/// The properties of a peer that rules can tell apart. Peers with the same get the same verdicts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub family: Family,
    /// The blocks and node selectors that hold its CIDR. `None` is the family outside all CIDRs.
    pub blocks: Option<BTreeSet<Id>>,
    pub pod: Option<Matches>,
    /// It is [`IdentityId::OWN_NODE`], and the other fields mean nothing.
    pub is_own_node: bool,
}

/// The selectors that match a pod, and its named ports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Matches {
    pub selectors: Vec<Id>,
    /// Those whose names some rule uses.
    pub ports: Vec<ContainerPort>,
}

impl Identity {
    pub fn of_family(family: Family) -> Self {
        Self { family, blocks: None, pod: None, is_own_node: false }
    }

    pub fn id(&self) -> IdentityId {
        match (&self.blocks, &self.pod) {
            _ if self.is_own_node => IdentityId::OWN_NODE,
            (None, None) => IdentityId::of_family(self.family),
            (_, Some(matches)) if *matches == Matches::default() => {
                Self { pod: None, ..self.clone() }.id().any_pod()
            }
            _ => IdentityId(id_of(self)),
        }
    }

    fn parent(&self) -> Option<Self> {
        match &self.pod {
            Some(matches) => Some(Self {
                pod: (*matches != Matches::default()).then(Matches::default),
                ..self.clone()
            }),
            None => self.blocks.as_ref().map(|_| Self::of_family(self.family)),
        }
    }

    pub fn ports(&self) -> &[ContainerPort] {
        self.pod.as_ref().map_or(&[], |matches| &matches.ports)
    }

    /// The blocks and selectors that hold it.
    pub fn peer_ids(&self) -> impl Iterator<Item = &Id> {
        let selectors = self.pod.iter().flat_map(|matches| &matches.selectors);
        self.blocks.iter().flatten().chain(selectors)
    }

    pub fn is_among(&self, peers: &Peers) -> bool {
        let by_address = match &self.blocks {
            Some(blocks) => !blocks.is_disjoint(&peers.ids),
            None => peers.families.contains(&self.family),
        };
        let as_pod = |matches: &Matches| {
            peers.any_pod || matches.selectors.iter().any(|id| peers.ids.contains(id))
        };
        let in_compound = |it: &Compound| {
            it.family.is_none_or(|family| family == self.family)
                && it.all.iter().all(|part| self.is_among(part))
                && !self.is_among(&it.except)
        };
        !self.is_own_node
            && (peers.anyone
                || by_address
                || self.pod.as_ref().is_some_and(as_pod)
                || peers.compounds.iter().any(in_compound))
    }
}

#[derive(Debug)]
struct Entry {
    identity: Identity,
    parent: Option<IdentityId>,
    users: usize,
}

/// The identities in use, each with a count of its users.
#[derive(Debug)]
pub struct Identities {
    entries: BTreeMap<IdentityId, Entry>,
    /// Those that came, and those that may have gone, since the last `settle`.
    new: BTreeSet<IdentityId>,
    idle: Vec<IdentityId>,
}

impl Default for Identities {
    /// Those of the two families and of the node, which are never released.
    fn default() -> Self {
        let mut identities =
            Self { entries: BTreeMap::new(), new: BTreeSet::new(), idle: Vec::new() };
        for family in Family::ALL {
            identities.take(Identity::of_family(family));
        }
        identities.take(Identity { is_own_node: true, ..Identity::of_family(Family::V4) });
        identities
    }
}

impl Identities {
    pub fn get(&self, id: &IdentityId) -> Option<&Identity> {
        self.entries.get(id).map(|entry| &entry.identity)
    }

    /// Counts one more user of `identity`.
    pub fn take(&mut self, identity: Identity) -> IdentityId {
        let id = identity.id();
        if !self.entries.contains_key(&id) {
            let parent = identity.parent().map(|parent| self.take(parent));
            self.entries.insert(id, Entry { identity, parent, users: 0 });
            self.new.insert(id);
        }
        self.share(id)
    }

    /// Counts one more user of an identity that has been taken since the last `settle`.
    pub fn share(&mut self, id: IdentityId) -> IdentityId {
        self.entries.entry(id).and_modify(|entry| entry.users += 1);
        id
    }

    pub fn release(&mut self, id: IdentityId) {
        self.entries.entry(id).and_modify(|entry| entry.users -= 1);
        if self.entries.get(&id).is_some_and(|entry| entry.users == 0) {
            self.idle.push(id);
        }
    }

    /// Drops the identities that nobody uses. Gives the new ones and the dropped.
    pub fn settle(&mut self) -> (BTreeSet<IdentityId>, Vec<IdentityId>) {
        let mut gone = Vec::new();
        while let Some(id) = self.idle.pop() {
            if self.entries.get(&id).is_some_and(|entry| entry.users == 0) {
                if let Some(parent) = self.entries.remove(&id).and_then(|entry| entry.parent) {
                    self.release(parent);
                }
                gone.extend((!self.new.remove(&id)).then_some(id));
            }
        }
        (std::mem::take(&mut self.new), gone)
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = &IdentityId> {
        self.entries.keys()
    }

    pub fn with_parent(&self, id: &IdentityId) -> Option<(&Identity, Option<&Identity>)> {
        let entry = self.entries.get(id)?;
        Some((&entry.identity, entry.parent.as_ref().and_then(|parent| self.get(parent))))
    }
}
