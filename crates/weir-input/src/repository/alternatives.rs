//! Which overlays can be in one cluster together.

use std::collections::{BTreeMap, BTreeSet, HashMap};

/// The units that define an object which another defines too. They are known by their numbers.
#[derive(Default)]
pub(super) struct Rivals {
    /// For each, the others, with one of the objects.
    pub of: BTreeMap<usize, BTreeMap<usize, String>>,
}

impl Rivals {
    /// Takes each unit's objects. Two of one name clash, unless both have the same digest.
    pub fn new(units: impl Iterator<Item = (usize, Vec<(String, Option<u64>)>)>) -> Self {
        let (mut rivals, mut owners) = (Self::default(), HashMap::<_, Vec<_>>::new());
        for (unit, objects) in units {
            for (name, digest) in objects {
                let earlier = owners.entry(name.clone()).or_default();
                for &(other, theirs) in earlier.iter() {
                    if other != unit && (digest.is_none() || digest != theirs) {
                        for (a, b) in [(unit, other), (other, unit)] {
                            rivals
                                .of
                                .entry(a)
                                .or_default()
                                .entry(b)
                                .or_insert_with(|| name.clone());
                        }
                    }
                }
                earlier.push((unit, digest));
            }
        }
        rivals
    }

    /// Those that are left once `chosen` have pushed their rivals out.
    pub fn without_rivals_of(&self, chosen: &BTreeSet<usize>) -> BTreeSet<usize> {
        let stays = |unit: &usize| chosen.contains(unit) || !self.clashes(*unit, chosen);
        self.of.keys().copied().filter(stays).collect()
    }

    pub fn clashes(&self, unit: usize, others: &BTreeSet<usize>) -> bool {
        self.of.get(&unit).is_some_and(|rivals| rivals.keys().any(|it| others.contains(it)))
    }

    /// Sets that have no clash, with each of `open` in at least one. `likeness` says which belong
    /// together, as `apps/prod` and `infra/prod` do.
    pub fn turns(
        &self,
        open: &[usize],
        likeness: impl Fn(usize, usize) -> (bool, usize),
    ) -> Vec<BTreeSet<usize>> {
        let mut turns = Vec::<BTreeSet<usize>>::new();
        let mut seen = BTreeSet::new();
        for &first in open {
            if seen.contains(&first) {
                continue;
            }
            let mut others = open.to_vec();
            others.sort_by_cached_key(|&it| {
                (std::cmp::Reverse(likeness(first, it)), seen.contains(&it))
            });
            let mut turn = BTreeSet::from([first]);
            for other in others {
                if !self.clashes(other, &turn) {
                    turn.insert(other);
                }
            }
            seen.extend(turn.iter().copied());
            turns.push(turn);
        }
        if turns.is_empty() { vec![BTreeSet::new()] } else { turns }
    }
}
