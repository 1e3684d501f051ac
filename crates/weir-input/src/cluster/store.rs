//! What the receiver has been told of one kind, and the events that bring it up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};

use hashbrown::HashTable;
use weir_model::{Interner, Key, Kind, Object, Update};

use super::item::{Item, subject};
use super::selection::Selection;
use crate::decode::KindRow;
use crate::{Event, Problem};

/// The objects of one kind, and what is wrong with them.
pub struct Store {
    row: &'static KindRow,
    kind: Kind,
    interner: Interner,
    delivered: Delivered,
    /// Those of them that only stand in for a policy that has never been readable.
    salvaged: BTreeSet<Key>,
    /// What has been reported. The empty key is the kind as a whole.
    problems: BTreeMap<Key, Vec<Problem>>,
}

/// A list on its way in. It counts only once it is whole.
#[derive(Default)]
pub struct Listing {
    objects: Vec<Object>,
    salvaged: BTreeSet<Key>,
    problems: BTreeMap<Key, Vec<Problem>>,
}

impl Store {
    pub fn new(selection: &Selection) -> Self {
        let (row, kind) = (selection.row, selection.resource.kind);
        let (interner, delivered, salvaged, problems) = Default::default();
        Self { row, kind, interner, delivered, salvaged, problems }
    }

    pub fn is_empty(&self) -> bool {
        self.delivered.objects.is_empty()
    }

    pub fn add_to(&mut self, listing: &mut Listing, mut item: Item) {
        // The pod that last had its name may have gone meanwhile, and another have its address.
        let is_doubtful = item.is_bad && self.kind == Kind::Pod;
        if !is_doubtful && let Some((object, stands_in)) = self.version_to_hold(&mut item) {
            listing.salvaged.extend(stands_in.then(|| item.key.clone()));
            listing.objects.push(object);
        }
        if !item.problems.is_empty() {
            listing.problems.insert(item.key, item.problems);
        }
    }

    pub fn replace(&mut self, Listing { objects, salvaged, mut problems }: Listing) -> Vec<Event> {
        self.interner.forget_unused_rules();
        self.salvaged = salvaged;
        self.delivered.replace(&objects);
        let mut events = vec![Event::Update(Update::Replace(self.kind, objects))];
        for key in self.problems.keys() {
            problems.entry(key.clone()).or_default();
        }
        events.extend(problems.into_iter().filter_map(|(key, it)| self.report(&key, it)));
        events
    }

    pub fn put(&mut self, mut item: Item) -> Vec<Event> {
        self.interner.forget_unused_rules();
        let held = self.version_to_hold(&mut item);
        let mut events = Vec::from_iter(self.report(&item.key, item.problems));
        let Some((object, stands_in)) = held else {
            events.extend(self.forget(item.key));
            return events;
        };
        let is_new = !item.is_bad || self.delivered.get(&item.key) != Some(&object);
        match stands_in {
            true => self.salvaged.insert(item.key),
            false => self.salvaged.remove(&item.key),
        };
        if is_new {
            self.delivered.insert(object.clone());
            events.push(Event::Update(Update::Put(object)));
        }
        events
    }

    pub fn delete(&mut self, key: Key) -> Vec<Event> {
        self.report(&key, Vec::new()).into_iter().chain(self.forget(key)).collect()
    }

    /// Makes `problems` all that is wrong with `key`, and reports it if that is new.
    pub fn report(&mut self, key: &Key, problems: Vec<Problem>) -> Option<Event> {
        if self.problems.get(key).map_or(&[][..], Vec::as_slice) == problems {
            return None;
        }
        match problems.is_empty() {
            true => self.problems.remove(key),
            false => self.problems.insert(key.clone(), problems.clone()),
        };
        Some(Event::Problems { subject: subject(self.row, key).trim_end().into(), problems })
    }

    fn forget(&mut self, key: Key) -> Option<Event> {
        self.salvaged.remove(&key);
        self.delivered.remove(&key).then_some(Event::Update(Update::Delete(self.kind, key)))
    }

    /// What the receiver should hold of `item`, and whether that is only a stand-in.
    fn version_to_hold(&mut self, item: &mut Item) -> Option<(Object, bool)> {
        let stands_in = self.salvaged.contains(&item.key);
        match (self.delivered.get(&item.key), item.object.take()) {
            // A bad object keeps its last good version. A stand-in is none, and gives way to the next.
            (Some(last), new) if item.is_bad && (new.is_none() || !stands_in) => {
                Some((last.clone(), stands_in))
            }
            // The copy is dropped at once, or listing a large cluster again would double the memory.
            (Some(last), Some(new)) if *last == new => Some((last.clone(), item.is_bad)),
            (_, new) => {
                let mut new = new?;
                self.interner.share_object(&mut new);
                Some((new, item.is_bad))
            }
        }
    }
}

/// The objects are shared with the receiver. It is not a map, which would hold each key twice.
#[derive(Default)]
struct Delivered {
    objects: HashTable<Object>,
    hasher: RandomState,
}

impl Delivered {
    fn get(&self, key: &Key) -> Option<&Object> {
        self.objects.find(self.hasher.hash_one(key.names()), |it| it.names() == key.names())
    }

    fn insert(&mut self, object: Object) {
        let hash = |object: &Object| self.hasher.hash_one(object.names());
        self.objects.entry(hash(&object), |it| it.names() == object.names(), hash).insert(object);
    }

    /// Says whether it was there.
    fn remove(&mut self, key: &Key) -> bool {
        let hash = self.hasher.hash_one(key.names());
        let found = self.objects.find_entry(hash, |it| it.names() == key.names());
        found.map(|entry| entry.remove()).is_ok()
    }

    fn replace(&mut self, objects: &[Object]) {
        self.objects = HashTable::with_capacity(objects.len());
        objects.iter().cloned().for_each(|object| self.insert(object));
    }
}
