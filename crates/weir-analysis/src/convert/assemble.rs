//! Makes objects that the API server takes: whole, within its limits, named and numbered.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use itertools::Itertools;
use weir_model::{Cluster, Direction, Key, Order, Policy, PolicyKind, Rule, TierId};

use super::selectors::{is_subdomain, listed};

/// The most rules, peers or ports in one list of a ClusterNetworkPolicy.
const MOST_ENTRIES: usize = 25;
const MOST_PRIORITY: u32 = 1000;

/// The keys that are in use, which gives each new policy its own.
pub(super) struct Names {
    taken: HashSet<Key>,
    /// How often each was asked for.
    counts: HashMap<Key, usize>,
}

impl Names {
    pub fn of(cluster: &Cluster) -> Self {
        let is_rival = |it: &&Policy| [PolicyKind::Network, PolicyKind::Cluster].contains(&it.kind);
        let taken = cluster.policies().filter(is_rival).map(|it| it.key.clone()).collect();
        Self { taken, counts: HashMap::new() }
    }

    fn give(&mut self, policy: &mut Policy, original: &Key) {
        let mut stem = match policy.is_namespaced() || original.namespace.is_empty() {
            true => original.name.to_string(),
            false => format!("{}-{}", original.namespace, original.name),
        };
        if !is_subdomain(&stem) || stem.len() > 240 {
            let words =
                stem.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
            let joined = words.chain(["converted"]).join("-");
            stem = joined.to_lowercase();
            stem.truncate(240);
            stem.truncate(stem.trim_end_matches('-').len());
        }
        let home = policy.key.namespace.clone();
        let count = self.counts.entry(Key::new(home.clone(), &stem)).or_default();
        while policy.key.name.is_empty() {
            *count += 1;
            let name = if *count == 1 { stem.clone() } else { format!("{stem}-{count}") };
            let key = Key::new(home.clone(), name);
            if self.taken.insert(key.clone()) {
                policy.key = key;
            }
        }
    }
}

/// One object for each subject and place that `pieces` have, named after `original`.
pub(super) fn assemble<'a>(
    pieces: impl Iterator<Item = &'a Policy>,
    original: &Key,
    names: &mut Names,
) -> Vec<Policy> {
    let mut whole = IndexMap::<_, Policy>::new();
    for piece in pieces {
        let blank = || Policy { rules: Default::default(), ..piece.clone() };
        let policy = whole.entry((&piece.subject, &piece.tier, piece.order)).or_insert_with(blank);
        for direction in Direction::ALL {
            policy.isolates[direction] |= piece.isolates[direction];
            policy.rules[direction].extend(piece.rules[direction].iter().cloned());
        }
    }
    let whole = whole.into_values().sorted_by_key(|it| (it.kind, it.tier.clone(), it.order));
    let mut policies = whole.flat_map(within_limits).collect_vec();
    policies.iter_mut().for_each(|policy| names.give(policy, original));
    policies
}

fn within_limits(policy: Policy) -> Vec<Policy> {
    fn chunks<T: Clone>(list: &Option<Vec<T>>) -> Vec<Option<Vec<T>>> {
        list.as_ref().map_or(vec![None], |all| {
            all.chunks(MOST_ENTRIES).map(|it| Some(it.to_vec())).collect()
        })
    }
    if policy.is_namespaced() {
        return vec![policy];
    }
    let (blank, mut all) = (Policy { rules: Default::default(), ..policy.clone() }, Vec::new());
    for (direction, rules) in policy.rules.iter() {
        let short = rules.iter().flat_map(|rule| {
            let pairs = chunks(&rule.peers).into_iter().cartesian_product(chunks(&rule.ports));
            pairs.map(|(peers, ports)| Rule {
                action: rule.action,
                peers,
                ports,
                ..Rule::default()
            })
        });
        for (at, rule) in short.enumerate() {
            all.resize(all.len().max(at / MOST_ENTRIES + 1), blank.clone());
            all[at / MOST_ENTRIES].rules[direction].push(rule);
        }
    }
    all
}

/// Turns the orders of the new ClusterNetworkPolicies into priorities, after those that the Admin
/// tier has and before those of the Baseline tier. False if there is no room for that.
pub(super) fn prioritise<'a>(
    cluster: &Cluster,
    policies: impl Iterator<Item = &'a mut Policy>,
) -> bool {
    let mut fits = true;
    let ranked = policies.filter(|it| !it.is_namespaced()).sorted_by_key(|it| it.order);
    for (tier, policies) in ranked.into_group_map_by(|it| it.tier.clone()) {
        let there = cluster.policies().filter(|it| it.tier == tier && it.kind.has_priority());
        let there = there.map(|it| it.order.number() as u32);
        let room = match tier == TierId::ADMIN {
            true => there.max().map_or(0, |last| last + 1)..MOST_PRIORITY + 1,
            false => 0..there.min().unwrap_or(MOST_PRIORITY + 1),
        };
        // If they must, policies for different namespaces can share a priority.
        let must_share = policies.len() > room.len();
        // Otherwise they leave some free ahead of them, for the administrator's own.
        let spare = room.len().saturating_sub(policies.len()) as u32 / 2;
        let (mut floor, mut by_home) = (room.start + spare.min(500), HashMap::new());
        let mut top = floor;
        for policy in policies {
            let home = listed(&policy.subject).filter(|it| must_share && it.len() == 1);
            let priority = match &home {
                Some(home) => floor.max(by_home.get(home).copied().unwrap_or_default()),
                None => top,
            };
            top = top.max(priority + 1);
            match home {
                Some(home) => drop(by_home.insert(home, priority + 1)),
                None => floor = top,
            }
            fits &= room.contains(&priority);
            policy.order = Order::from(priority.min(MOST_PRIORITY));
        }
    }
    fits
}
