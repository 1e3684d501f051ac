//! Tiers, which order policies.
//!
//! In each direction a flow goes through the tiers in order. Within a tier, the first matching rule
//! of the policies that select the pod allows the flow, denies it, or passes it to the next tier.
//! If none matches and one of those policies isolates the pod, the tier's default action applies. A
//! flow that no tier decides is allowed.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use derive_more::Display;

use crate::{Key, Located, Name};

/// The name by which a policy refers to its [`Tier`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display)]
pub struct TierId(pub Name);

impl TierId {
    pub const ADMIN: Self = Self(Name::new_static("Admin"));
    /// The tier of a policy that names none.
    pub const DEFAULT: Self = Self(Name::new_static("NetworkPolicy"));
    pub const BASELINE: Self = Self(Name::new_static("Baseline"));

    /// The name that a Tier object has for it, by which tiers of equal order sort.
    pub fn object_name(&self) -> &str {
        let built_in = [
            (Self::ADMIN, "kube-admin"),
            (Self::DEFAULT, "default"),
            (Self::BASELINE, "kube-baseline"),
        ];
        built_in.into_iter().find(|(id, _)| id == self).map_or(&self.0, |(_, name)| name)
    }
}

impl Default for TierId {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// The position of a tier among the tiers, or of a policy in its tier. The lowest goes first. It
/// holds a float, as bits that sort as the numbers do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Order(u64);

impl Order {
    /// Before any number.
    pub const FIRST: Self = Self::of(f64::NEG_INFINITY);
    /// After any number: that of a policy or tier that states none.
    pub const LAST: Self = Self::of(f64::INFINITY);
    const SIGN: u64 = 1 << 63;

    pub const fn of(number: f64) -> Self {
        // The sum turns -0 into 0.
        let bits = (number + 0.0).to_bits();
        Self(if bits & Self::SIGN == 0 { bits | Self::SIGN } else { !bits })
    }

    /// Just before it, with no other between them.
    pub fn previous(self) -> Self {
        Self::of(self.number().next_down())
    }

    pub fn number(self) -> f64 {
        f64::from_bits(if self.0 & Self::SIGN == 0 { !self.0 } else { self.0 ^ Self::SIGN })
    }
}

impl Default for Order {
    /// That of a NetworkPolicy.
    fn default() -> Self {
        Self::from(1000)
    }
}

impl From<u32> for Order {
    fn from(number: u32) -> Self {
        Self::of(number.into())
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number().fmt(f)
    }
}

impl fmt::Debug for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Order({self})")
    }
}

/// A group of policies that is evaluated as one step. Tiers sort in the order of evaluation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tier {
    pub order: Order,
    pub id: TierId,
    pub default: DefaultAction,
}

impl Tier {
    /// Every cluster has these, and no object replaces them.
    pub fn built_in() -> &'static [Self] {
        static ALL: [Tier; 3] = [
            Tier { order: Order::of(1e3), id: TierId::ADMIN, default: DefaultAction::Pass },
            Tier { order: Order::of(1e6), id: TierId::DEFAULT, default: DefaultAction::Deny },
            Tier { order: Order::of(1e7), id: TierId::BASELINE, default: DefaultAction::Pass },
        ];
        &ALL
    }
}

impl Ord for Tier {
    fn cmp(&self, other: &Self) -> Ordering {
        let by_name = || match self.id == other.id {
            true => Ordering::Equal,
            false => (self.id.object_name(), &self.id).cmp(&(other.id.object_name(), &other.id)),
        };
        self.order.cmp(&other.order).then_with(by_name).then(self.default.cmp(&other.default))
    }
}

impl PartialOrd for Tier {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// The action that a tier takes on a flow of an isolated pod when no rule matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DefaultAction {
    Deny,
    Pass,
}

/// The Tier objects of one cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tiers(pub BTreeMap<Key, Arc<Located<Tier>>>);

impl Tiers {
    /// A policy whose tier is missing fails closed, in a last tier that denies.
    pub fn get(&self, id: &TierId) -> &Tier {
        // It comes even after the tiers that state no order.
        static MISSING: Tier = Tier {
            order: Order(u64::MAX),
            id: TierId(Name::new_static("missing")),
            default: DefaultAction::Deny,
        };
        self.find(id).unwrap_or(&MISSING)
    }

    pub fn find(&self, id: &TierId) -> Option<&Tier> {
        let written = || Some(&self.0.get(&Key::cluster_scoped(id.0.clone()))?.value);
        Tier::built_in().iter().find(|tier| tier.id == *id).or_else(written)
    }
}
