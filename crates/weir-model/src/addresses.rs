//! Sets of IP addresses over both families.

use std::fmt;
use std::net::IpAddr;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};
use itertools::Itertools;

use crate::{Family, Ranges, address_bits};

/// A set of IP addresses, of both families.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Addresses([Ranges; 2]);

fn width(family: Family) -> u32 {
    if family == Family::V4 { 32 } else { 128 }
}

/// The number with the lowest `bits` bits set.
fn mask(bits: u32) -> u128 {
    u128::MAX.checked_shr(128 - bits).unwrap_or(0)
}

impl Addresses {
    pub fn all() -> Self {
        Self::family(Family::V4).or(&Self::family(Family::V6))
    }

    pub fn family(family: Family) -> Self {
        Self::of_ranges(family, [(0, mask(width(family)))])
    }

    pub fn of_ranges(family: Family, ranges: impl IntoIterator<Item = (u128, u128)>) -> Self {
        let mut set = Self::default();
        set.0[family as usize] = Ranges::new(ranges);
        set
    }

    pub fn ranges(&self, family: Family) -> &[(u128, u128)] {
        self.0[family as usize].ranges()
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Ranges::is_empty)
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.0[Family::of(address) as usize].contains(address_bits(address))
    }

    pub fn or(&self, other: &Self) -> Self {
        Self([0, 1].map(|at| self.0[at].or(&other.0[at])))
    }

    /// Costs one sort, where a chain of [`Self::or`] would cost one for each set.
    pub fn union<'a>(sets: impl IntoIterator<Item = &'a Self>) -> Self {
        let sets = Vec::from_iter(sets);
        let ranges = |family| sets.iter().flat_map(move |set| set.ranges(family)).copied();
        Self(Family::ALL.map(|family| Ranges::new(ranges(family))))
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(ours, theirs)| ours.covers(theirs))
    }

    pub fn and(&self, other: &Self) -> Self {
        Self([0, 1].map(|at| self.0[at].and(&other.0[at])))
    }

    pub fn minus(&self, other: &Self) -> Self {
        Self([0, 1].map(|at| self.0[at].minus(&other.0[at])))
    }

    pub fn meets(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|(ours, theirs)| ours.meets(theirs))
    }

    pub fn last(&self, family: Family) -> Option<IpAddr> {
        self.ranges(family).last().map(|range| family.address(range.1))
    }

    /// The fewest CIDRs that hold exactly these addresses.
    pub fn cidrs(&self) -> Vec<IpNet> {
        let v4 = self.ranges(Family::V4).iter().flat_map(|&(first, last)| {
            IpSubnets::from(Ipv4Subnets::new((first as u32).into(), (last as u32).into(), 0))
        });
        let v6 = (self.ranges(Family::V6).iter()).flat_map(|&(first, last)| {
            IpSubnets::from(Ipv6Subnets::new(first.into(), last.into(), 0))
        });
        v4.chain(v6).collect()
    }

    /// Cuts the addresses of `family` wherever one of `sets` starts or ends. Each segment comes
    /// with the indices of the sets that hold it.
    pub fn cut(family: Family, sets: &[&Self]) -> Vec<((u128, u128), Vec<usize>)> {
        let top = mask(width(family));
        let ranges = sets.iter().flat_map(|set| set.ranges(family));
        let edges = ranges.flat_map(|&(first, last)| [Some(first), (last < top).then(|| last + 1)]);
        let starts = edges.flatten().chain([0]).sorted_unstable().dedup().collect_vec();
        let ends = starts.iter().skip(1).map(|next| next - 1).chain([top]);
        let mut segments: Vec<_> =
            starts.iter().copied().zip(ends).map(|it| (it, Vec::new())).collect();
        for (index, set) in sets.iter().enumerate() {
            for &(first, last) in set.ranges(family) {
                let held = starts.partition_point(|&at| at < first)
                    ..starts.partition_point(|&at| at <= last);
                segments[held].iter_mut().for_each(|segment| segment.1.push(index));
            }
        }
        segments
    }

    /// As a list of CIDRs, or as one with holes where that is shorter.
    fn words(&self, family: Family) -> Option<String> {
        let (first, last) = (self.ranges(family).first()?.0, self.ranges(family).last()?.1);
        let spread = mask(128 - (first ^ last).leading_zeros());
        let around = Self::of_ranges(family, [(first & !spread, first | spread)]);
        let (held, holes) = (around.and(self).cidrs(), around.minus(self).cidrs());
        Some(if holes.len() + 1 < held.len() {
            format!("{} except {}", around.cidrs().iter().join(", "), holes.iter().join(", "))
        } else {
            held.iter().join(", ")
        })
    }
}

impl FromIterator<IpNet> for Addresses {
    fn from_iter<I: IntoIterator<Item = IpNet>>(cidrs: I) -> Self {
        let cidrs = Vec::from_iter(cidrs);
        Self(Family::ALL.map(|family| Ranges::networks(family, cidrs.iter().copied())))
    }
}

impl fmt::Display for Addresses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Family::ALL.into_iter().filter_map(|family| self.words(family)).join(" and "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cidrs_reach_both_ends_of_each_family() {
        let set =
            |cidrs: &str| Addresses::from_iter(cidrs.split(' ').map(|it| it.parse().unwrap()));
        for cidrs in [
            "0.0.0.0/0 ::/0",
            "0.0.0.0/32 255.255.255.255/32 ::/128 ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff/128",
            "64.0.0.0/2 128.0.0.0/1 4000::/2 8000::/1",
            "255.255.255.252/31 255.255.255.254/32",
        ] {
            let listed = Vec::from_iter(set(cidrs).cidrs().iter().map(IpNet::to_string));
            assert_eq!(listed.join(" "), cidrs);
            let rest = Addresses::all().minus(&set(cidrs));
            assert_eq!(Addresses::from_iter(rest.cidrs()), rest, "all but {cidrs}");
        }
    }

    #[test]
    fn subtraction_leaves_exactly_the_other_addresses() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let [ranges, holes] = [0; 2].map(|_| {
                let net = |_| IpNet::new([10, 0, 0, random.u8(..)].into(), random.u8(25..=32));
                Addresses::from_iter((0..4).flat_map(net))
            });
            let left = ranges.minus(&holes).cidrs();
            assert_eq!(left, IpNet::aggregate(&left));
            for address in (0..=255).map(|last| IpAddr::from([10, 0, 0, last])) {
                let want = ranges.contains(address) && !holes.contains(address);
                let is_left = left.iter().any(|cidr| cidr.contains(&address));
                assert_eq!(is_left, want, "{address} in {ranges:?} - {holes:?}");
            }
        }
    }
}
