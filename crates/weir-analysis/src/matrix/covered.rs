//! Keeps blocks from overlapping where the overlap decides nothing.

use std::collections::BTreeMap;

use weir_model::Family;

use crate::Addresses;

/// A set of addresses that grows, at a cost that follows what is added. Each range is under its
/// first address.
#[derive(Default)]
pub(super) struct Covered([BTreeMap<u128, u128>; 2]);

impl Covered {
    /// Returns those that are new.
    pub fn add(&mut self, set: &Addresses) -> Addresses {
        let [v4, v6] = Family::ALL.map(|family| {
            let (ranges, mut had) = (&mut self.0[family as usize], Vec::new());
            for &(mut first, mut last) in set.ranges(family) {
                while let Some((&start, &end)) =
                    ranges.range(..=last).next_back().filter(|range| *range.1 >= first)
                {
                    ranges.remove(&start);
                    had.push((start, end));
                    (first, last) = (first.min(start), last.max(end));
                }
                ranges.insert(first, last);
            }
            Addresses::of_ranges(family, had)
        });
        set.minus(&v4).minus(&v6)
    }
}
