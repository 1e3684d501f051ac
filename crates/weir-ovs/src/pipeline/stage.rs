//! The tables that one direction's policy goes through, and the place of each tier in them.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use weir_model::{Action as Effect, Direction, Tier, TierId};
use weir_plan::policy::RuleView;

use super::Refusal;
use crate::flow::Action::{self, Call, Goto};
use crate::flow::Table::{self, *};
use crate::flow::field::*;
use crate::flow::{Match, all};

/// The most tiers in one direction besides the built-in ones. Each may send a packet through its
/// table once more, and the switch allows 64 such turns in all.
pub const MAX_TIERS: usize = 24;

/// The tables of one direction.
pub struct Stage<'a> {
    pub classifier: Table,
    pub peer: Table,
    /// For the tiers before the default one, for that one, and for those after it.
    pub tables: [Table; 3],
    /// The tiers that are in use, for each of those in order.
    tiers: [Vec<&'a Tier>; 3],
    /// Those for which there is no room.
    pub left_out: Vec<&'a Tier>,
    /// Where an allowed packet goes.
    pub next: Table,
    pub refusal: Refusal,
    pub subject: fn(u16) -> Match,
}

/// The place of a tier: the index of its table, and its own among the tiers there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    pub table: usize,
    index: usize,
}

impl<'a> Stage<'a> {
    pub fn of(direction: Direction, view: &'a RuleView) -> Self {
        let with_rules = view.rules.keys().filter(|it| it.direction == direction);
        let isolating = view.isolated.iter().filter(|(key, _)| key.0 == direction);
        let all = with_rules.map(|it| &it.origin.tier).chain(isolating.flat_map(|it| it.1));
        let all = BTreeSet::from_iter(all);
        let added = all.iter().copied().filter(|it| !Tier::built_in().contains(it));
        let left_out = Vec::from_iter(added.skip(MAX_TIERS));
        let mut tiers = <[Vec<&Tier>; 3]>::default();
        for tier in all.into_iter().filter(|it| !left_out.contains(it)) {
            tiers[table_of(tier)].push(tier);
        }
        match direction {
            Direction::Egress => Self {
                classifier: EgressClassifier,
                peer: EgressPeer,
                tables: [EgressAdmin, EgressRule, EgressBaseline],
                tiers,
                left_out,
                next: Destination,
                refusal: Refusal::EgressPolicy,
                subject: Match::InPort,
            },
            Direction::Ingress => Self {
                classifier: IngressClassifier,
                peer: IngressPeer,
                tables: [IngressAdmin, IngressRule, IngressBaseline],
                tiers,
                left_out,
                next: SNATMark,
                refusal: Refusal::IngressPolicy,
                subject: |port| OUTPUT_PORT.is(port.into()).into(),
            },
        }
    }

    pub fn place(&self, tier: &Tier) -> Option<Place> {
        let table = table_of(tier);
        Some(Place { table, index: self.tiers[table].binary_search(&tier).ok()? })
    }

    /// Those of the tiers that share a table with another.
    pub fn shared_places(&self) -> impl Iterator<Item = Place> {
        let places = self.tiers.iter().flatten().filter_map(|tier| self.place(tier));
        places.filter(|&place| self.turn(place).is_some())
    }

    /// What shows that it is this tier's turn, if another has the same table.
    pub fn turn(&self, place: Place) -> Option<Match> {
        (self.tiers[place.table].len() > 1).then(|| TIER.is(place.index as u128).into())
    }

    pub fn after(&self, table: usize) -> Table {
        self.tables.get(table + 1).copied().unwrap_or(self.next)
    }

    pub fn actions(&self, effect: Effect, place: Place) -> Vec<Action> {
        let leave = |to| match place.index {
            0 => all![Goto(to)],
            _ => all![TIER.off(), Goto(to)],
        };
        match effect {
            Effect::Allow => leave(self.next),
            Effect::Pass if place.index + 1 < self.tiers[place.table].len() => {
                all![TIER.is(place.index as u128 + 1), Call(self.tables[place.table])]
            }
            Effect::Pass => leave(self.after(place.table)),
            Effect::Deny => self.refusal.actions(),
        }
    }
}

pub fn table_of(tier: &Tier) -> usize {
    let default = Tier::built_in().iter().find(|it| it.id == TierId::DEFAULT);
    match Some(tier).cmp(&default) {
        Ordering::Less => 0,
        Ordering::Equal => 1,
        Ordering::Greater => 2,
    }
}
