//! Keeps one tenant's policy from filling the tables, or the agent's time, that all share.

use std::collections::{BTreeMap, BTreeSet};

use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use weir_model::Name;

use super::endpoint_policy::EndpointPolicy;
use super::limits::{Capacity, Excess, MAX_ENTRIES, MAX_OVERLAPS, MAX_SETS, MAX_WIDE_SELECTORS};
use super::peer_sets::PeerSet;
use super::peers::is_wide;
use crate::Id;

/// A list of this many blocks is counted as a whole, so that each further endpoint policy that has
/// it costs nothing for its length.
const HUGE_LIST: usize = 1024;

/// What an endpoint policy adds to those that have been admitted.
#[derive(Default)]
struct Demand<'a> {
    sets: HashSet<Id>,
    wide_selectors: usize,
    /// Blocks and exceptions, each time that a set has them.
    blocks: usize,
    /// How many of its sets begin at each prefix. An exception has a zero.
    prefixes: HashMap<IpNet, usize>,
    /// The huge lists, which `prefixes` leaves out.
    lists: Vec<(Id, &'a [IpNet])>,
    /// One block of each set.
    samples: Vec<IpNet>,
}

impl<'a> Demand<'a> {
    fn of(endpoint_policy: &'a EndpointPolicy, known: &HashSet<Id>) -> Self {
        let mut demand = Self::default();
        for (id, set) in &endpoint_policy.peers {
            if known.contains(id) || !demand.sets.insert(*id) {
                continue;
            }
            let (cidrs, except) = match set.as_ref() {
                PeerSet::Blocks { cidrs, except } => (cidrs, &except[..]),
                PeerSet::List(cidrs) => (cidrs, &[][..]),
                PeerSet::Pods(selector) => {
                    demand.wide_selectors += usize::from(is_wide(selector));
                    continue;
                }
                PeerSet::Nodes(_) | PeerSet::OwnNode => continue,
            };
            demand.blocks += cidrs.len() + except.len();
            demand.samples.extend(except.first().or(cidrs.first()));
            if matches!(**set, PeerSet::List(_)) && cidrs.len() >= HUGE_LIST {
                demand.lists.push((*id, cidrs));
                continue;
            }
            cidrs.iter().for_each(|&it| *demand.prefixes.entry(it).or_default() += 1);
            except.iter().for_each(|&it| *demand.prefixes.entry(it).or_default() += 0);
        }
        demand
    }

    /// What it costs all others, roughly. The cheapest are admitted first.
    fn weight(&self) -> usize {
        let overlap = self.prefixes.values().max().map_or(0, |most| most.saturating_sub(1));
        self.blocks + 8 * self.sets.len() + 128 * self.wide_selectors + 1024 * overlap
    }
}

/// What the admitted endpoint policies take together.
struct Ledger<'a> {
    capacity: Capacity,
    sets: HashSet<Id>,
    /// Sets and wide selectors, by the namespace that brought them.
    namespaces: HashMap<Name, [usize; 2]>,
    /// How many sets begin at each prefix, and the most that do at any one of each length.
    prefixes: HashMap<IpNet, usize>,
    most: [usize; 129],
    /// How many endpoint policies name each prefix that has others within it, and the lengths of
    /// those.
    wide_blocks: HashMap<IpNet, usize>,
    lengths: BTreeSet<u8>,
    /// The same for the huge lists.
    lists: HashMap<Id, (&'a [IpNet], usize)>,
    /// An endpoint policy needs a rule for each identity that another cuts out of its blocks.
    caused_rules: usize,
}

impl<'a> Ledger<'a> {
    /// `own` is its demand on an empty ledger.
    fn admit(&mut self, endpoint_policy: &EndpointPolicy, own: &Demand<'a>) -> Result<(), Excess> {
        if own.blocks > endpoint_policy.most_blocks {
            return Err(Excess::Blocks { count: own.blocks, limit: endpoint_policy.most_blocks });
        }
        let mut new = Demand::of(endpoint_policy, &self.sets);
        for &prefix in new.lists.iter().flat_map(|(_, cidrs)| *cidrs) {
            *new.prefixes.entry(prefix).or_default() += 1;
        }
        let namespace = &endpoint_policy.largest_policy.key.namespace;
        let [sets, wide] = self.namespaces.get(namespace).copied().unwrap_or_default();
        let [sets, wide] = [sets + new.sets.len(), wide + new.wide_selectors];
        let (mut most, mut cidrs) = (self.most, self.prefixes.len());
        for (prefix, count) in &mut new.prefixes {
            cidrs += usize::from(!self.prefixes.contains_key(prefix));
            *count += self.prefixes.get(prefix).unwrap_or(&0);
            let most = &mut most[usize::from(prefix.prefix_len())];
            *most = (*most).max(*count);
        }
        let depth: usize = most.iter().map(|most| most - 1).sum();
        let caused: usize = new.samples.iter().map(|&it| self.endpoint_policies_around(it)).sum();
        let Capacity { rules: rules_limit, cidrs: cidrs_limit } = self.capacity;
        let excesses = [
            (sets > MAX_SETS, Excess::Sets),
            (wide > MAX_WIDE_SELECTORS, Excess::WideSelectors),
            (cidrs > cidrs_limit, Excess::CidrsFull { entries: own.blocks, limit: cidrs_limit }),
            (depth * cidrs > MAX_OVERLAPS, Excess::Work),
            (caused > MAX_ENTRIES, Excess::Rules(caused)),
            (
                self.caused_rules + caused > rules_limit / 2,
                Excess::RulesFull { entries: caused, limit: rules_limit },
            ),
        ];
        if let Some((_, excess)) = excesses.into_iter().find(|(is_over, _)| *is_over) {
            return Err(excess);
        }

        self.namespaces.insert(namespace.clone(), [sets, wide]);
        self.sets.extend(new.sets);
        self.prefixes.extend(new.prefixes);
        (self.most, self.caused_rules) = (most, self.caused_rules + caused);
        // An identity in a /0 has its family's rules, and so needs none.
        for &prefix in
            own.prefixes.keys().filter(|it| (1..it.max_prefix_len()).contains(&it.prefix_len()))
        {
            *self.wide_blocks.entry(prefix).or_default() += 1;
            self.lengths.insert(prefix.prefix_len());
        }
        for &(id, cidrs) in &own.lists {
            self.lists.entry(id).or_insert((cidrs, 0)).1 += 1;
        }
        Ok(())
    }

    fn endpoint_policies_around(&self, block: IpNet) -> usize {
        let wider = self.lengths.range(..block.prefix_len());
        let wider = wider.filter_map(|&length| IpNet::new(block.addr(), length).ok());
        let in_lists = self.lists.values().filter(|(cidrs, _)| {
            let before = cidrs[..cidrs.partition_point(|it| *it < block)].last();
            before.is_some_and(|it| it.prefix_len() > 0 && it.contains(&block))
        });
        let in_lists = in_lists.map(|(_, users)| users);
        wider.filter_map(|it| self.wide_blocks.get(&it.trunc())).chain(in_lists).sum()
    }
}

/// The endpoint policies whose peers do not fit beside those of all that ask for less.
pub fn refuse_peers(
    endpoint_policies: &BTreeMap<Id, Rc<EndpointPolicy>>,
    capacity: Capacity,
) -> BTreeMap<Id, Excess> {
    let mut ledger = Ledger {
        capacity,
        sets: HashSet::default(),
        namespaces: HashMap::default(),
        prefixes: HashMap::default(),
        most: [1; 129],
        wide_blocks: HashMap::default(),
        lengths: BTreeSet::new(),
        lists: HashMap::default(),
        caused_rules: 0,
    };
    let mut demands =
        Vec::from_iter(endpoint_policies.values().map(|it| (it, Demand::of(it, &ledger.sets))));
    demands.sort_by_cached_key(|(_, demand)| demand.weight());
    let refusal = |(endpoint_policy, demand): (&Rc<EndpointPolicy>, _)| {
        let excess =
            endpoint_policy.excess.or_else(|| ledger.admit(endpoint_policy, &demand).err())?;
        Some((endpoint_policy.id, excess))
    };
    demands.into_iter().filter_map(refusal).collect()
}
