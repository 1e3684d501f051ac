//! Sets of addresses, ports and other numbers.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use weir_model::Family;

/// A set of numbers, as sorted inclusive ranges that do not touch. It is cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranges(Arc<[(u128, u128)]>);

impl Ranges {
    /// A range that ends before it starts is empty.
    pub fn new(ranges: impl IntoIterator<Item = (u128, u128)>) -> Self {
        let mut ranges = Vec::from_iter(ranges.into_iter().filter(|(first, last)| first <= last));
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(ranges.into())
    }

    pub fn of<T: Into<u128>>(values: impl IntoIterator<Item = T>) -> Self {
        Self::new(values.into_iter().map(Into::into).map(|value| (value, value)))
    }

    pub fn between(first: impl Into<u128>, last: impl Into<u128>) -> Self {
        Self::new([(first.into(), last.into())])
    }

    /// The addresses of those of `networks` that are of `family`.
    pub(super) fn networks(family: Family, networks: impl IntoIterator<Item = IpNet>) -> Self {
        let number = |address| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        let ours = networks.into_iter().filter(|network| family.holds(network.addr()));
        Self::new(ours.map(|network| (number(network.network()), number(network.broadcast()))))
    }

    pub fn ranges(&self) -> &[(u128, u128)] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, value: u128) -> bool {
        self.overlapping(value, value).next().is_some()
    }

    /// The one value, if there is no other.
    pub fn single(&self) -> Option<u128> {
        match *self.0 {
            [(first, last)] if first == last => Some(first),
            _ => None,
        }
    }

    pub(super) fn values(&self) -> impl Iterator<Item = u128> {
        self.0.iter().flat_map(|&(first, last)| first..=last)
    }

    pub fn complement(&self) -> Self {
        let mut gaps = Vec::new();
        let mut next = Some(0);
        for &(first, last) in self.ranges() {
            gaps.extend(next.zip(first.checked_sub(1)));
            next = last.checked_add(1);
        }
        gaps.extend(next.map(|first| (first, u128::MAX)));
        Self(gaps.into())
    }

    pub fn inverted_if(self, invert: bool) -> Self {
        if invert { self.complement() } else { self }
    }

    pub(super) fn intersection(&self, other: &Self) -> Self {
        let (few, many) = if self.0.len() < other.0.len() { (self, other) } else { (other, self) };
        Self(few.0.iter().flat_map(|&(first, last)| many.overlapping(first, last)).collect())
    }

    pub(super) fn without(&self, other: &Self) -> Self {
        self.intersection(&other.complement())
    }

    pub(super) fn union(&self, other: &Self) -> Self {
        if self == other { self.clone() } else { Self::new([&*self.0, &*other.0].concat()) }
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || other.0.iter().all(|&range| self.overlapping(range.0, range.1).next() == Some(range))
    }

    fn overlapping(&self, first: u128, last: u128) -> impl Iterator<Item = (u128, u128)> {
        let rest = &self.0[self.0.partition_point(|range| range.1 < first)..];
        let within = rest.iter().take_while(move |range| range.0 <= last);
        within.map(move |range| (range.0.max(first), range.1.min(last)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
                assert_eq!(a.intersection(&b).contains(value), in_a && in_b, "{a:?} {b:?}");
                assert_eq!(a.union(&b).contains(value), in_a || in_b, "{a:?} {b:?}");
                assert_eq!(a.without(&b).contains(value), in_a && !in_b, "{a:?} {b:?}");
            }
            assert_eq!(a.complement().complement(), a);
            assert_eq!(a.covers(&b), b.without(&a).is_empty(), "{a:?} {b:?}");
        }
    }
}
