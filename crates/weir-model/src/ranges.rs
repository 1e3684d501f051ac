//! Sets of numbers, which ports and addresses both are.

use ipnet::IpNet;

use crate::{Family, address_bits};

/// A set of numbers, as inclusive ranges that are sorted and merged, so that equal sets are equal
/// values.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ranges(Vec<(u128, u128)>);

impl Ranges {
    /// A range that ends before it starts is empty.
    pub fn new(ranges: impl IntoIterator<Item = (u128, u128)>) -> Self {
        let mut set = Self::merged(Vec::from_iter(ranges));
        // A node's netfilter rules hold one for each match, so spare capacity adds up.
        set.0.shrink_to_fit();
        set
    }

    fn merged(mut ranges: Vec<(u128, u128)>) -> Self {
        ranges.retain(|(first, last)| first <= last);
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

    pub fn of<T: Into<u128>>(values: impl IntoIterator<Item = T>) -> Self {
        Self::new(values.into_iter().map(Into::into).map(|value| (value, value)))
    }

    pub fn between(first: impl Into<u128>, last: impl Into<u128>) -> Self {
        Self::new([(first.into(), last.into())])
    }

    /// The addresses of those of `networks` that are of `family`.
    pub fn networks(family: Family, networks: impl IntoIterator<Item = IpNet>) -> Self {
        let ours = networks.into_iter().filter(|network| family.holds(network.addr()));
        Self::new(ours.map(|it| (address_bits(it.network()), address_bits(it.broadcast()))))
    }

    pub fn ranges(&self) -> &[(u128, u128)] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, number: u128) -> bool {
        let at = self.0.partition_point(|range| range.1 < number);
        self.0.get(at).is_some_and(|range| range.0 <= number)
    }

    /// The one value, if there is no other.
    pub fn single(&self) -> Option<u128> {
        match *self.0 {
            [(first, last)] if first == last => Some(first),
            _ => None,
        }
    }

    pub fn values(&self) -> impl Iterator<Item = u128> {
        self.0.iter().flat_map(|&(first, last)| first..=last)
    }

    pub fn or(&self, other: &Self) -> Self {
        Self::merged([&*self.0, &*other.0].concat())
    }

    pub fn and(&self, other: &Self) -> Self {
        let (few, many) = if self.0.len() < other.0.len() { (self, other) } else { (other, self) };
        Self(few.0.iter().flat_map(|&range| many.within(range)).collect())
    }

    pub fn meets(&self, other: &Self) -> bool {
        let (few, many) = if self.0.len() < other.0.len() { (self, other) } else { (other, self) };
        few.0.iter().any(|&range| many.within(range).next().is_some())
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|&range| self.within(range).next() == Some(range))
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

    pub fn complement(&self) -> Self {
        Self::new(Self::between(0u8, u128::MAX).minus(self).0)
    }

    pub fn inverted_if(self, invert: bool) -> Self {
        if invert { self.complement() } else { self }
    }

    pub fn within(&self, (first, last): (u128, u128)) -> impl Iterator<Item = (u128, u128)> {
        let from_there = self.0.iter().skip(self.0.partition_point(|range| range.1 < first));
        from_there
            .take_while(move |range| range.0 <= last)
            .map(move |range| (range.0.max(first), range.1.min(last)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn set_operations_agree_with_those_on_bits_at_both_ends_of_the_numbers() {
        for base in [0, u128::MAX - 5] {
            let set = |bits: u8| {
                Ranges::of((0..6).filter(|bit| bits >> bit & 1 == 1).map(|bit| base + bit))
            };
            for (a, b) in (0..64).flat_map(|a| (0..64).map(move |b| (a, b))) {
                assert_eq!(set(a).or(&set(b)), set(a | b));
                assert_eq!(set(a).and(&set(b)), set(a & b));
                assert_eq!(set(a).minus(&set(b)), set(a & !b));
                assert_eq!(set(a).meets(&set(b)), a & b != 0);
            }
        }
    }

    #[test]
    fn operations_agree_with_those_on_single_values() {
        let mut random = fastrand::Rng::with_seed(1);
        // Both ends of the numbers, where arithmetic would overflow.
        let values = Vec::from_iter((0..8).chain(u128::MAX - 7..=u128::MAX));
        for _ in 0..2000 {
            let [a, b] = [(); 2].map(|()| {
                let count = random.usize(..4);
                let mut value = || values[random.usize(..values.len())];
                Ranges::new(Vec::from_iter((0..count).map(|_| (value(), value()))))
            });
            for &value in &values {
                let (in_a, in_b) = (a.contains(value), b.contains(value));
                assert_eq!(a.and(&b).contains(value), in_a && in_b, "{a:?} {b:?}");
                assert_eq!(a.or(&b).contains(value), in_a || in_b, "{a:?} {b:?}");
                assert_eq!(a.minus(&b).contains(value), in_a && !in_b, "{a:?} {b:?}");
            }
            assert_eq!(a.complement().complement(), a);
            assert_eq!(a.covers(&b), b.minus(&a).is_empty(), "{a:?} {b:?}");
        }
    }
}
