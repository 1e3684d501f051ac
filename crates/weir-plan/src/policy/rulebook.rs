//! Which port table each endpoint policy has for each identity, kept within the budget.
//!
//! Rule numbers can keep port ranges from merging and tables from being shared. They only serve to
//! explain verdicts, so an endpoint policy loses them before any is refused for its size, and gets
//! them back when there is room again.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::changes::PolicyChanges;
use super::endpoint_policy::EndpointPolicy;
use super::identities::{Identities, Identity};
use super::limits::{Excess, MAX_ENTRIES, MAX_WORK};
use super::tables::{IdentityId, PortRule, Rules};
use super::verdicts::{View, port_table};
use crate::id::{Id, id_of};

/// The rules that the datapath has.
#[derive(Debug, Default)]
pub struct Rulebook {
    /// By endpoint policy, then by identity.
    pairs: BTreeMap<Id, HashMap<IdentityId, Id>>,
    tables: HashMap<Id, PortTable>,
    /// Those that are new or have lost their last user, in this update.
    unsettled: Vec<Id>,
    entries: usize,
    /// Each with how many identities there were then.
    refused: BTreeMap<Id, (Excess, usize)>,
    /// The endpoint policies whose entries name no rule.
    unnumbered: BTreeMap<Id, Retry>,
}

/// The conditions under which an endpoint policy's rule numbers may fit again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Retry {
    least_room: usize,
    most_identities: usize,
}

impl Retry {
    const SOON: Self = Self { least_room: 0, most_identities: usize::MAX };

    fn with_half_of(identities: usize) -> Self {
        Self { most_identities: identities / 2, ..Self::SOON }
    }
}

/// An identity's id, itself, and its parent.
type Lineage<'a> = (&'a IdentityId, (&'a Identity, Option<&'a Identity>));

#[derive(Debug)]
struct PortTable {
    entries: usize,
    users: usize,
    /// Until the datapath is given them.
    new_rules: Option<Rules>,
}

impl Rulebook {
    pub fn refusal(&self, policy: &Id) -> Option<Excess> {
        self.refused.get(policy).map(|&(excess, _)| excess)
    }

    /// The id by which the datapath knows `policy`. Entries never change, so those without rule
    /// numbers go by another.
    pub fn datapath_id(&self, mut policy: Id) -> Id {
        policy[15] ^= u8::from(self.unnumbered.contains_key(&policy));
        policy
    }

    /// Adds the entries for each pair of an endpoint policy and an identity of which either is new.
    /// `limit` is how many there may be. Says whether a refusal or a datapath id has changed.
    pub fn update(
        &mut self,
        policies: &BTreeMap<Id, Rc<EndpointPolicy>>,
        identities: &mut Identities,
        limit: usize,
        changes: &mut PolicyChanges,
    ) -> bool {
        let (new_identities, gone) = identities.settle();
        let (refused_before, unnumbered_before) = (self.refused.clone(), self.unnumbered.clone());
        let identity_count = identities.ids().len();
        let ended =
            Vec::from_iter(self.pairs.keys().filter(|id| !policies.contains_key(*id)).copied());
        ended.into_iter().for_each(|policy| self.remove(policy, changes));
        self.unnumbered.retain(|id, _| policies.contains_key(id));
        let tables =
            self.pairs.values_mut().flat_map(|pairs| gone.iter().filter_map(|it| pairs.remove(it)));
        Vec::from_iter(tables).into_iter().for_each(|table| self.release(table));
        changes.gone_identities.extend(gone);

        // Others' rules and identities may have been what made one too large.
        let room = limit.saturating_sub(self.entries);
        self.refused.retain(|policy, &mut (excess, identities_then)| {
            policies.contains_key(policy)
                && match excess.left_out() {
                    [0, _] => identity_count > identities_then / 2,
                    [entries, _] => entries > room,
                }
        });
        let is_full = self.is_full();

        let lineage = |id| Some((id, identities.with_parent(id)?));
        let new_identities = Vec::from_iter(new_identities.iter().filter_map(lineage));
        let all_identities = LazyCell::new(|| Vec::from_iter(identities.ids().filter_map(lineage)));
        let mut added = Vec::new();
        for (&id, policy) in policies {
            let is_known = self.pairs.contains_key(&id);
            if self.refused.contains_key(&id) || (is_known && new_identities.is_empty()) {
                continue;
            }
            // Numbers must not take the room that a refused endpoint policy waits for.
            self.unnumbered.extend((is_full && !is_known).then_some((id, Retry::SOON)));
            let wanted = if is_known { &new_identities } else { &*all_identities };
            let mut outcome = self.add(policy, wanted, &mut added);
            if matches!(outcome, Err(Excess::Rules(_)))
                && self.drop_numbers(id, Retry::with_half_of(identity_count), changes)
            {
                outcome = self.add(policy, &all_identities, &mut added);
            }
            if let Err(excess) = outcome {
                self.refuse(id, (excess, identity_count), changes);
            }
        }
        for (_, id) in self.largest_first(limit) {
            if self.entries > limit
                && let Some(policy) = policies.get(&id)
                && self.drop_numbers(id, Retry::SOON, changes)
                && let Err(excess) = self.add(policy, &all_identities, &mut added)
            {
                self.refuse(id, (excess, identity_count), changes);
            }
        }
        for (entries, id) in self.largest_first(limit) {
            if self.entries > limit {
                self.refuse(id, (Excess::RulesFull { entries, limit }, identity_count), changes);
            }
        }
        // Not those that have just lost their numbers, whose numbered id is among the gone.
        for (id, retry) in unnumbered_before.iter().filter(|_| !self.is_full()).collect::<Vec<_>>()
        {
            if let Some(policy) = policies.get(id).filter(|_| self.pairs.contains_key(id))
                && self.entries.saturating_add(retry.least_room) <= limit
                && identity_count <= retry.most_identities
            {
                self.restore_numbers(policy, &all_identities, limit, &mut added, changes);
            }
        }
        if !added.is_empty() {
            let kept = HashSet::from_iter(self.pairs.keys().map(|&id| self.datapath_id(id)));
            changes.new_rules.extend(added.into_iter().filter(|((id, _), _)| kept.contains(id)));
        }
        self.settle_tables(changes);
        self.refused != refused_before || self.unnumbered != unnumbered_before
    }

    /// The endpoint policies with their sizes, if together they are over `limit`.
    fn largest_first(&self, limit: usize) -> Vec<(usize, Id)> {
        let ids = self.pairs.keys().take_while(|_| self.entries > limit);
        let mut by_size = Vec::from_iter(ids.map(|&id| (self.size_of(&id), id)));
        by_size.sort_unstable_by(|a, b| b.cmp(a));
        by_size
    }

    /// Removes `policy` so that it can be added without rule numbers, unless it has none already.
    fn drop_numbers(&mut self, policy: Id, retry: Retry, changes: &mut PolicyChanges) -> bool {
        let has_numbers = !self.unnumbered.contains_key(&policy);
        if has_numbers {
            self.remove(policy, changes);
            self.unnumbered.insert(policy, retry);
        }
        has_numbers
    }

    /// Replaces the entries of `policy` by numbered ones if those fit, and otherwise changes none.
    fn restore_numbers(
        &mut self,
        policy: &EndpointPolicy,
        identities: &[Lineage],
        limit: usize,
        added: &mut Vec<((Id, IdentityId), Rules)>,
        changes: &mut PolicyChanges,
    ) {
        let (old_id, entries_before) = (self.datapath_id(policy.id), self.entries);
        let old_pairs = self.take_pairs(policy.id);
        self.unnumbered.remove(&policy.id);
        let retry = match self.add(policy, identities, added) {
            Ok(()) if self.entries <= limit => return changes.gone.push(old_id),
            Ok(()) => Retry { least_room: self.entries - entries_before, ..Retry::SOON },
            Err(_) => Retry::with_half_of(identities.len()),
        };
        self.take_pairs(policy.id);
        old_pairs.values().for_each(|&table| self.take(table));
        self.pairs.insert(policy.id, old_pairs);
        self.unnumbered.insert(policy.id, retry);
    }

    /// Whether an endpoint policy is refused for want of room in the map.
    fn is_full(&self) -> bool {
        self.refused.values().any(|(excess, _)| excess.left_out()[0] > 0)
    }

    fn refuse(&mut self, policy: Id, why: (Excess, usize), changes: &mut PolicyChanges) {
        self.refused.insert(policy, why);
        self.remove(policy, changes);
    }

    fn add(
        &mut self,
        policy: &EndpointPolicy,
        wanted: &[Lineage],
        added: &mut Vec<((Id, IdentityId), Rules)>,
    ) -> Result<(), Excess> {
        let (mut known, mut work, before) = (HashMap::default(), 0, added.len());
        let with_numbers = !self.unnumbered.contains_key(&policy.id);
        let datapath_id = self.datapath_id(policy.id);
        self.pairs.entry(policy.id).or_default();
        for &(&identity_id, (identity, parent)) in wanted {
            let (view, cost) = View::new(policy, identity);
            let views = (view, parent.map(|it| View::new(policy, it).0));
            work += cost;
            let table = match known.entry(views) {
                Entry::Occupied(found) => *found.get(),
                Entry::Vacant(vacant) => {
                    let (own, parent) = vacant.key();
                    let (rules, cost) = port_table(policy, own, parent.as_ref(), with_numbers);
                    work += cost;
                    *vacant.insert(self.note_table(rules))
                }
            };
            if work > MAX_WORK {
                return Err(Excess::Work);
            }
            if let Some((id, rule_base)) = table {
                self.take(id);
                self.pairs.entry(policy.id).or_default().insert(identity_id, id);
                added.push(((datapath_id, identity_id), Rules::Table { id, rule_base }));
            }
        }
        // Others' peers make identities too, so only its tables count against it.
        let size = if added.len() > before { self.size_of_tables(&policy.id) } else { 0 };
        if size > MAX_ENTRIES { Err(Excess::Rules(size)) } else { Ok(()) }
    }

    /// The entries that an endpoint policy would take if it were alone.
    fn size_of(&self, policy: &Id) -> usize {
        self.pairs.get(policy).map_or(0, HashMap::len) + self.size_of_tables(policy)
    }

    fn size_of_tables(&self, policy: &Id) -> usize {
        let tables: HashSet<&Id> =
            self.pairs.get(policy).into_iter().flat_map(HashMap::values).collect();
        tables
            .into_iter()
            .filter_map(|table| self.tables.get(table))
            .map(|table| table.entries)
            .sum()
    }

    fn remove(&mut self, policy: Id, changes: &mut PolicyChanges) {
        self.take_pairs(policy);
        changes.gone.push(self.datapath_id(policy));
    }

    fn take_pairs(&mut self, policy: Id) -> HashMap<IdentityId, Id> {
        let pairs = self.pairs.remove(&policy).unwrap_or_default();
        pairs.values().for_each(|&table| self.release(table));
        pairs
    }

    /// The id of the port table for `rules`, and the base that is taken out of their numbers.
    fn note_table(&mut self, mut rules: Vec<PortRule>) -> Option<(Id, u32)> {
        let base = rules.iter().map(|rule| rule.rule_offset).min()?;
        rules.iter_mut().for_each(|rule| rule.rule_offset -= base);
        let id = id_of(&rules);
        self.tables.entry(id).or_insert_with(|| {
            self.unsettled.push(id);
            let rules = Rules::Ports(rules);
            PortTable { entries: rules.entries(), users: 0, new_rules: Some(rules) }
        });
        Some((id, base))
    }

    /// Counts one more pair that has `table`.
    fn take(&mut self, table: Id) {
        if let Some(table) = self.tables.get_mut(&table) {
            self.entries += 1 + if table.users == 0 { table.entries } else { 0 };
            table.users += 1;
        }
    }

    fn release(&mut self, id: Id) {
        if let Some(table) = self.tables.get_mut(&id) {
            table.users -= 1;
            self.entries -= 1 + if table.users == 0 { table.entries } else { 0 };
            self.unsettled.extend((table.users == 0).then_some(id));
        }
    }

    fn settle_tables(&mut self, changes: &mut PolicyChanges) {
        self.unsettled.sort_unstable();
        for id in self.unsettled.drain(..) {
            let Some(table) = self.tables.get_mut(&id) else { continue };
            let new_rules = table.new_rules.take();
            if table.users > 0 {
                changes.new_rules.extend(new_rules.map(|rules| ((id, IdentityId::NONE), rules)));
            } else {
                self.tables.remove(&id);
                changes.gone.extend(new_rules.is_none().then_some(id));
            }
        }
    }
}
