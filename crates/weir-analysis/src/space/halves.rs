//! Flows that meet thousands of blocks are judged in halves, and put together again. Cutting each
//! block out of one set in turn would cost the square of their number.

use indexmap::IndexMap;
use weir_model::{Direction, Family};

use super::flows::Flows;
use super::index::address_spans;
use super::statement::Statement;
use crate::{Addresses, Ports};

/// Some flows, and the statements that they may meet.
pub(super) type Part<'s, 'a> = (Flows, Vec<&'s Statement<'a>>);

/// Two parts that each meet clearly fewer statements, if the peer's addresses or the ports give such.
pub(super) fn halves<'s, 'a>(
    flows: &Flows,
    near: &[&'s Statement<'a>],
    direction: Direction,
) -> Option<[Part<'s, 'a>; 2]> {
    let (subject, peer) = flows.roles(direction);
    let with_statements = |halves: [Flows; 2]| {
        let parts = halves.map(|half| {
            let met = Vec::from_iter(near.iter().copied().filter(|it| half.may_meet(it)));
            (half, met)
        });
        parts.iter().all(|part| part.1.len() * 8 <= near.len() * 7).then_some(parts)
    };
    let by_address = || {
        let (pods, ours) = peer.extent()?;
        let shared = near.iter().filter_map(|it| Some(it.scope.peer.addresses_of(pods)?.and(ours)));
        let starts = shared.filter_map(|set| Some(address_spans(false, &set).last()?.0));
        let (line, middle) = median(starts.collect())?;
        let mut above = Addresses::of_ranges(Family::ALL[usize::from(line)], [(middle, u128::MAX)]);
        if line == 0 {
            above = above.or(&Addresses::family(Family::V6));
        }
        with_statements([ours.minus(&above), ours.and(&above)].map(|half| {
            let (ports, names) = (flows.ports.clone(), flows.names.clone());
            Flows::between(direction, subject.clone(), peer.at(half), ports, names)
        }))
    };
    by_address().or_else(|| {
        let starts =
            near.iter().filter_map(|it| Some(it.scope.ports.and(&flows.ports).numbers().last()?.0));
        let halves = flows.ports.split_at(median(starts.collect())?);
        with_statements(halves.map(|ports| Flows { ports, ..flows.clone() }))
    })
}

fn median<T: Ord + Copy>(mut all: Vec<T>) -> Option<T> {
    let middle = all.len() / 2;
    (!all.is_empty()).then(|| *all.select_nth_unstable(middle).1)
}

/// The same flows, with those as one set that differ only in the peer's addresses or in the ports.
pub(crate) fn joined(all: Vec<Flows>, direction: Direction) -> Vec<Flows> {
    let (mut by_shape, mut whole) = (IndexMap::<_, Vec<_>>::new(), Vec::new());
    for flows in &all {
        let (subject, peer) = flows.roles(direction);
        match peer.anywhere().zip(peer.extent()) {
            Some((shape, (_, addresses))) => by_shape
                .entry((subject, shape, &flows.ports, &flows.names))
                .or_default()
                .push(addresses),
            None => whole.push(flows.clone()),
        }
    }
    whole.extend(by_shape.into_iter().map(|((subject, shape, ports, names), sets)| {
        let peer = shape.at(Addresses::union(sets));
        Flows::between(direction, subject.clone(), peer, ports.clone(), names.clone())
    }));
    let mut by_ends = IndexMap::<_, Vec<Ports>>::new();
    for Flows { from, to, ports, names } in whole {
        by_ends.entry((from, to, names)).or_default().push(ports);
    }
    let flows =
        |((from, to, names), sets)| Flows { from, to, ports: Ports::from_iter(sets), names };
    by_ends.into_iter().map(flows).collect()
}
