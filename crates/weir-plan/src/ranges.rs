//! Sets of addresses, as lists of prefixes.

use std::net::IpAddr;

use ipnet::IpNet;

pub(crate) fn holds(ranges: &[IpNet], address: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(&address))
}

/// The shortest sorted list with the same addresses.
pub(crate) fn union(ranges: impl IntoIterator<Item = IpNet>) -> Vec<IpNet> {
    let mut ranges = Vec::from_iter(ranges.into_iter().map(|range| range.trunc()));
    ranges.sort_unstable();
    let mut merged: Vec<IpNet> = Vec::new();
    for mut range in ranges {
        if merged.last().is_some_and(|last| last.contains(&range)) {
            continue;
        }
        while let Some(whole) = range.supernet()
            && merged.last().is_some_and(|last| last.is_sibling(&range))
        {
            merged.pop();
            range = whole;
        }
        merged.push(range);
    }
    merged
}

/// The parts of `range` that lie in `bounds`.
pub(crate) fn within(range: IpNet, bounds: &[IpNet]) -> impl Iterator<Item = IpNet> {
    bounds.iter().filter_map(move |&bound| match bound.contains(&range) {
        true => Some(range),
        false => range.contains(&bound).then_some(bound),
    })
}

/// `ranges` without `holes`. Both are as [`union`] gives them.
pub(crate) fn subtract(ranges: &[IpNet], holes: &[IpNet]) -> Vec<IpNet> {
    let mut left = Vec::new();
    let mut pending = Vec::from_iter(ranges.iter().rev().copied());
    while let Some(range) = pending.pop() {
        let next = holes.get(holes.partition_point(|hole| hole.broadcast() < range.network()));
        match next {
            Some(hole) if hole.contains(&range) => {}
            Some(hole) if range.contains(hole) => {
                let half = |address| IpNet::new(address, range.prefix_len() + 1);
                let halves = [range.broadcast(), range.network()].into_iter().flat_map(half);
                pending.extend(halves.map(|half| half.trunc()));
            }
            _ => left.push(range),
        }
    }
    left
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn nets(text: &str) -> Vec<IpNet> {
        text.split_whitespace().map(|net| net.parse().unwrap()).collect()
    }

    #[test]
    fn a_union_is_as_short_as_can_be() {
        for (ranges, want) in [
            ("10.0.1.0/24 10.0.0.0/25 10.0.0.128/25", "10.0.0.0/23"),
            ("10.0.1.0/24 10.0.2.0/24 10.0.1.7/32", "10.0.1.0/24 10.0.2.0/24"),
            ("::/0 fd00::/8 128.0.0.0/1 0.0.0.0/1 10.0.0.9/8", "0.0.0.0/0 ::/0"),
        ] {
            assert_eq!(union(nets(ranges)), nets(want), "{ranges}");
        }
    }

    #[test]
    fn subtraction_leaves_exactly_the_other_addresses() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let [ranges, holes] = [0; 2].map(|_| {
                let net = |_| IpNet::new([10, 0, 0, random.u8(..)].into(), random.u8(25..=32));
                union((0..4).flat_map(net))
            });
            let left = subtract(&ranges, &holes);
            assert_eq!(left, union(left.clone()));
            for address in (0..=255).map(|last| IpAddr::from([10, 0, 0, last])) {
                let want = holds(&ranges, address) && !holds(&holes, address);
                assert_eq!(holds(&left, address), want, "{address} in {ranges:?} - {holes:?}");
            }
        }
    }
}
