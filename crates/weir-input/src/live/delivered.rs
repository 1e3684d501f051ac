//! The objects of one kind that the receiver holds. They are shared with it, not copied.

use std::hash::{BuildHasher, RandomState};

use hashbrown::HashTable;
use weir_model::{Key, Object};

/// Not a map, which would hold each key a second time.
#[derive(Default)]
pub struct Delivered {
    objects: HashTable<Object>,
    hasher: RandomState,
}

impl Delivered {
    pub fn get(&self, key: &Key) -> Option<&Object> {
        self.objects.find(self.hasher.hash_one(key.names()), |it| it.names() == key.names())
    }

    pub fn insert(&mut self, object: Object) {
        let hash = |object: &Object| self.hasher.hash_one(object.names());
        self.objects.entry(hash(&object), |it| it.names() == object.names(), hash).insert(object);
    }

    /// Says whether it was there.
    pub fn remove(&mut self, key: &Key) -> bool {
        let hash = self.hasher.hash_one(key.names());
        let found = self.objects.find_entry(hash, |it| it.names() == key.names());
        found.map(|entry| entry.remove()).is_ok()
    }

    pub fn replace(&mut self, objects: &[Object]) {
        self.objects = HashTable::with_capacity(objects.len());
        objects.iter().cloned().for_each(|object| self.insert(object));
    }
}
