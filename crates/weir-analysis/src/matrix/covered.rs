//! Keeps blocks from overlapping where the overlap decides nothing.

use std::collections::BTreeMap;

use weir_model::Family;

use crate::Addresses;

/// A set of addresses that grows, at a cost that follows what is added.
#[derive(Default)]
pub(super) struct Covered {
    /// The first set, until there is a second. Most have none, and so need no index.
    only: Option<Addresses>,
    /// Each range is under its first address.
    index: [BTreeMap<u128, u128>; 2],
}

impl Covered {
    /// Returns those that are new.
    pub fn add(&mut self, set: &Addresses) -> Addresses {
        if let Some(first) = self.only.take() {
            self.insert(&first);
        }
        if self.index.iter().all(BTreeMap::is_empty) {
            return self.only.insert(set.clone()).clone();
        }
        self.insert(set)
    }

    fn insert(&mut self, set: &Addresses) -> Addresses {
        let [v4, v6] = Family::ALL.map(|family| {
            let (ranges, mut had) = (&mut self.index[family as usize], Vec::new());
            for &added in set.ranges(family) {
                let (mut first, mut last) = added;
                while let Some((&start, &end)) =
                    ranges.range(..=last).next_back().filter(|range| *range.1 >= first)
                {
                    ranges.remove(&start);
                    // The rest of it may be what an earlier range of `set` added.
                    had.push((start.max(added.0), end.min(added.1)));
                    (first, last) = (first.min(start), last.max(end));
                }
                ranges.insert(first, last);
            }
            Addresses::of_ranges(family, had)
        });
        set.minus(&v4).minus(&v6)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_new_is_what_no_earlier_set_had() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (mut covered, mut all) = (Covered::default(), Addresses::default());
            for _ in 0..4 {
                let set = Addresses::of_ranges(
                    Family::V4,
                    [(); 4].map(|()| (random.u128(..20), random.u128(..20))),
                );
                assert_eq!(covered.add(&set), set.minus(&all), "{set:?} after {all:?}");
                all = all.or(&set);
            }
        }
    }
}
