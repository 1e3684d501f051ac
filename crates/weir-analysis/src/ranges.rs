//! Sets of numbers, which ports and addresses both are.

/// Inclusive ranges, sorted and merged, so that equal sets are equal values.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Ranges(Vec<(u128, u128)>);

impl Ranges {
    pub fn as_slice(&self) -> &[(u128, u128)] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, number: u128) -> bool {
        let at = self.0.partition_point(|range| range.1 < number);
        self.0.get(at).is_some_and(|range| range.0 <= number)
    }

    pub fn or(&self, other: &Self) -> Self {
        self.0.iter().chain(&other.0).copied().collect()
    }

    pub fn and(&self, other: &Self) -> Self {
        Self(self.0.iter().flat_map(|&range| other.within(range)).collect())
    }

    pub fn meets(&self, other: &Self) -> bool {
        self.0.iter().any(|&range| other.within(range).next().is_some())
    }

    pub fn minus(&self, other: &Self) -> Self {
        let mut left = Vec::new();
        for &(first, last) in &self.0 {
            let mut next = Some(first);
            for hole in other.within((first, last)) {
                left.extend(next.filter(|&next| next < hole.0).map(|next| (next, hole.0 - 1)));
                next = hole.1.checked_add(1);
            }
            left.extend(next.filter(|&next| next <= last).map(|next| (next, last)));
        }
        Self(left)
    }

    pub fn within(&self, (first, last): (u128, u128)) -> impl Iterator<Item = (u128, u128)> {
        let from_there = self.0.iter().skip(self.0.partition_point(|range| range.1 < first));
        from_there
            .take_while(move |range| range.0 <= last)
            .map(move |range| (range.0.max(first), range.1.min(last)))
    }
}

impl FromIterator<(u128, u128)> for Ranges {
    fn from_iter<I: IntoIterator<Item = (u128, u128)>>(ranges: I) -> Self {
        let mut ranges = Vec::from_iter(ranges.into_iter().filter(|range| range.0 <= range.1));
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn set_operations_agree_with_those_on_bits_at_both_ends_of_the_numbers() {
        for base in [0, u128::MAX - 5] {
            let set = |bits: u8| -> Ranges {
                (0..6)
                    .filter(|bit| bits >> bit & 1 == 1)
                    .map(|bit| (base + bit, base + bit))
                    .collect()
            };
            for (a, b) in (0..64).flat_map(|a| (0..64).map(move |b| (a, b))) {
                assert_eq!(set(a).or(&set(b)), set(a | b));
                assert_eq!(set(a).and(&set(b)), set(a & b));
                assert_eq!(set(a).minus(&set(b)), set(a & !b));
                assert_eq!(set(a).meets(&set(b)), a & b != 0);
            }
        }
    }
}
