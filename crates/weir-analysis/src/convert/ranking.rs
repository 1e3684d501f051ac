//! Where each policy stands among the others.

use std::collections::HashMap;

use weir_model::{Cluster, Order, Policy, PolicyId, Tier, TierId};

/// The place of each policy in the order of evaluation.
pub(super) struct Ranking<'a> {
    pub cluster: &'a Cluster,
    places: HashMap<PolicyId, usize>,
    /// By tier, the place after its last policy.
    ends: HashMap<&'a TierId, usize>,
}

impl<'a> Ranking<'a> {
    pub fn of(cluster: &'a Cluster) -> Self {
        let (mut places, mut ends) = (HashMap::new(), HashMap::new());
        let tiers = cluster.by_tier(cluster.policies());
        for (at, policy) in tiers.into_iter().flat_map(|it| it.1).enumerate() {
            places.insert(policy.id(), 2 * at);
            ends.insert(&policy.tier, 2 * at + 1);
        }
        Self { cluster, places, ends }
    }

    pub fn place(&self, policy: &Policy) -> usize {
        self.places.get(&policy.id()).copied().unwrap_or_default()
    }

    /// The place after the last policy of its tier.
    pub fn end(&self, policy: &Policy) -> usize {
        self.ends.get(&policy.tier).copied().unwrap_or_default()
    }

    /// Whether its tier comes after that of NetworkPolicies.
    pub fn is_late(&self, policy: &Policy) -> bool {
        Some(self.cluster.tier_of(policy))
            > Tier::built_in().iter().find(|it| it.id == TierId::DEFAULT)
    }

    /// Whether its rules come before those of any NetworkPolicy.
    pub fn is_early(&self, policy: &Policy) -> bool {
        match policy.tier == TierId::DEFAULT {
            true => policy.order < Order::default(),
            false => !self.is_late(policy),
        }
    }
}
