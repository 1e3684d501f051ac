//! Objects that are their own key in a set. A map would hold every key twice, and an index a third
//! time.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::Arc;

use crate::{EndpointSlice, Key, Pod, Service};

pub(crate) trait Keyed: Eq {
    fn key(&self) -> &Key;
}

impl Keyed for Pod {
    fn key(&self) -> &Key {
        &self.key
    }
}

impl Keyed for EndpointSlice {
    fn key(&self) -> &Key {
        &self.key
    }
}

impl Keyed for Service {
    fn key(&self) -> &Key {
        &self.key
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ByKey<T>(pub Arc<T>);

impl<T: Keyed> Borrow<Key> for ByKey<T> {
    fn borrow(&self) -> &Key {
        self.0.key()
    }
}

impl<T: Keyed> Ord for ByKey<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.key().cmp(other.0.key())
    }
}

impl<T: Keyed> PartialOrd for ByKey<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Objects by something that several may share. `None` is never stored: it starts a range.
pub(crate) type Index<K, T> = BTreeSet<(K, Option<ByKey<T>>)>;

/// Those under `wanted`, by key.
pub(crate) fn under<K: Ord + Clone, T: Keyed>(
    index: &Index<K, T>,
    wanted: K,
) -> impl Iterator<Item = &T> {
    let entries = index.range((wanted.clone(), None)..).take_while(move |(key, _)| *key == wanted);
    entries.filter_map(|(_, object)| Some(object.as_ref()?.0.as_ref()))
}
