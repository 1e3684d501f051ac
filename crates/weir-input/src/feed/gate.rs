//! Holds back changes of policy until the sets, tiers and accounts that they refer to are listed.
//!
//! A rule that denies the members of an unlisted set would deny nobody. All policies wait together,
//! since a later change may count on the one that waits, and so the receiver always has policies
//! that the cluster once had.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;
use weir_model::{Key, Kind, Update};

use crate::needs;

/// The changes of policy that wait, and the kinds that they wait for.
#[derive(Default)]
pub struct Gate {
    /// The kinds whose objects the receiver has.
    listed: BTreeSet<Kind>,
    /// Each with the time at which a policy first asked for it.
    awaited: BTreeMap<Kind, Instant>,
    /// The last change of each policy, after any whole list of its kind, which has no key.
    held: BTreeMap<(Kind, Option<Key>), Update>,
    /// The policies, held or not, that read the labels of service accounts.
    account_readers: BTreeSet<(Kind, Key)>,
}

impl Gate {
    /// Takes a change of policy, and says whether another kind is awaited for it.
    pub fn hold(&mut self, update: Update, now: Instant) -> bool {
        let (kind, key, objects) = match &update {
            Update::Put(object) => {
                (object.kind(), Some(object.key()), std::slice::from_ref(object))
            }
            Update::Delete(kind, key) => (*kind, Some(key.clone()), &[][..]),
            Update::Replace(kind, objects) => (*kind, None, &objects[..]),
        };
        match &key {
            Some(key) => drop(self.account_readers.remove(&(kind, key.clone()))),
            None => {
                self.account_readers.retain(|it| it.0 != kind);
                self.held.retain(|it, _| it.0 != kind);
            }
        }
        let mut lacks = false;
        for object in objects {
            for needed in needs::of(object) {
                if needed == Kind::ServiceAccount {
                    self.account_readers.insert((kind, object.key()));
                }
                // Its time never moves, or edits without end would keep the gate closed.
                if !self.listed.contains(&needed) && !self.awaited.contains_key(&needed) {
                    self.awaited.insert(needed, now);
                    lacks = true;
                }
            }
        }
        if !self.needs_accounts() {
            self.awaited.remove(&Kind::ServiceAccount);
        }
        self.held.insert((kind, key), update);
        lacks
    }

    /// The changes that were held, if nothing is awaited any more.
    pub fn release(&mut self) -> impl Iterator<Item = Update> + use<> {
        self.awaited
            .is_empty()
            .then(|| std::mem::take(&mut self.held))
            .into_iter()
            .flatten()
            .map(|it| it.1)
    }

    pub fn is_closed(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub fn needs_accounts(&self) -> bool {
        !self.account_readers.is_empty()
    }

    pub fn note_listed(&mut self, kind: Kind) {
        self.listed.insert(kind);
        self.awaited.remove(&kind);
    }

    /// The server lacked `kind` at `time`, which says nothing to a policy that came later.
    pub fn note_absent(&mut self, kind: Kind, time: Instant) {
        self.listed.remove(&kind);
        self.awaited.retain(|&awaited, since| awaited != kind || *since > time);
    }

    /// The kind is no longer followed.
    pub fn forget(&mut self, kind: Kind) {
        self.listed.remove(&kind);
    }
}
