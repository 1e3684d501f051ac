//! Which port table each subject has for each class, kept within the budget.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use super::budget::{Excess, MAX_ENTRIES, MAX_WORK};
use super::classes::{Class, Classes};
use super::subject::Subject;
use super::tables::{NO_CLASS, PolicyChanges, Rules};
use super::verdicts::{View, port_table};
use crate::id::{Id, id_of};

/// The rules that the datapath has.
#[derive(Debug, Default)]
pub struct Rulebook {
    /// By subject, then by class.
    pairs: BTreeMap<Id, HashMap<Id, Id>>,
    tables: HashMap<Id, PortTable>,
    /// Those that are new or have lost their last user, in this update.
    unsettled: Vec<Id>,
    entries: usize,
    /// Each with how many classes there were then.
    refused: BTreeMap<Id, (Excess, usize)>,
}

#[derive(Debug)]
struct PortTable {
    entries: usize,
    users: usize,
    /// Until the datapath is given them.
    new_rules: Option<Rules>,
}

impl Rulebook {
    pub fn refusal(&self, subject: &Id) -> Option<Excess> {
        self.refused.get(subject).map(|&(excess, _)| excess)
    }

    /// Adds the rules for each pair of a subject and a class of which either is new. `limit` is how many
    /// entries there may be. Says whether the refusals have changed.
    pub fn update(
        &mut self,
        subjects: &BTreeMap<Id, Rc<Subject>>,
        classes: &mut Classes,
        limit: usize,
        changes: &mut PolicyChanges,
    ) -> bool {
        let (new_classes, gone) = classes.settle();
        let (refused_before, class_count) = (self.refused.clone(), classes.ids().len());
        let ended =
            Vec::from_iter(self.pairs.keys().filter(|id| !subjects.contains_key(*id)).copied());
        ended.into_iter().for_each(|subject| self.remove(subject, changes));
        let tables =
            self.pairs.values_mut().flat_map(|pairs| gone.iter().filter_map(|it| pairs.remove(it)));
        Vec::from_iter(tables).into_iter().for_each(|table| self.release(table));
        changes.gone.extend(gone);

        // Others' rules and classes may have been what made one too large.
        let room = limit.saturating_sub(self.entries);
        self.refused.retain(|subject, &mut (excess, classes_then)| match excess {
            _ if !subjects.contains_key(subject) => false,
            Excess::RulesFull { entries, .. } => entries > room,
            _ => class_count > classes_then / 2,
        });

        let with_parent = |id| Some((id, classes.with_parent(id)?));
        let new_classes = Vec::from_iter(new_classes.iter().filter_map(with_parent));
        let all_classes = LazyCell::new(|| Vec::from_iter(classes.ids().filter_map(with_parent)));
        let mut added = Vec::new();
        for (&id, subject) in subjects {
            let is_known = self.pairs.contains_key(&id);
            if self.refused.contains_key(&id) || (is_known && new_classes.is_empty()) {
                continue;
            }
            let wanted = if is_known { &new_classes } else { &*all_classes };
            if let Err(excess) = self.add(subject, wanted, &mut added) {
                self.refused.insert(id, (excess, class_count));
                self.remove(id, changes);
            }
        }
        if self.entries > limit {
            let mut by_size = Vec::from_iter(self.pairs.keys().map(|&id| (self.size_of(&id), id)));
            by_size.sort_unstable();
            while let Some((entries, id)) = by_size.pop().filter(|_| self.entries > limit) {
                self.refused.insert(id, (Excess::RulesFull { entries, limit }, class_count));
                self.remove(id, changes);
            }
        }
        added.retain(|((subject, _), _)| self.pairs.contains_key(subject));
        changes.new_rules.extend(added);
        self.settle_tables(changes);
        self.refused != refused_before
    }

    fn add(
        &mut self,
        subject: &Subject,
        wanted: &[(&Id, (&Class, Option<&Class>))],
        added: &mut Vec<((Id, Id), Rules)>,
    ) -> Result<(), Excess> {
        let (mut known, mut work, before) = (HashMap::default(), 0, added.len());
        self.pairs.entry(subject.id).or_default();
        for &(&class_id, (class, parent)) in wanted {
            let views = (View::new(subject, class), parent.map(|it| View::new(subject, it)));
            work += views.0.cost();
            let table = match known.entry(views) {
                Entry::Occupied(found) => *found.get(),
                Entry::Vacant(place) => {
                    let (own, parent) = place.key();
                    let (rules, cost) = port_table(subject, own, parent.as_ref());
                    work += cost;
                    let table = (!rules.is_empty()).then(|| id_of(&rules));
                    table
                        .into_iter()
                        .for_each(|id| self.note_table(id, Rules::Ports(rules.clone())));
                    *place.insert(table)
                }
            };
            if work > MAX_WORK {
                return Err(Excess::Work);
            }
            if let Some(table) = table {
                self.take(table);
                self.pairs.entry(subject.id).or_default().insert(class_id, table);
                added.push(((subject.id, class_id), Rules::Table(table)));
            }
        }
        // Others' peers make classes too, so only its tables count against it.
        let size = if added.len() > before { self.size_of_tables(&subject.id) } else { 0 };
        if size > MAX_ENTRIES { Err(Excess::Rules(size)) } else { Ok(()) }
    }

    /// The entries that a subject would take if it were alone.
    fn size_of(&self, subject: &Id) -> usize {
        self.pairs.get(subject).map_or(0, HashMap::len) + self.size_of_tables(subject)
    }

    fn size_of_tables(&self, subject: &Id) -> usize {
        let tables: HashSet<&Id> =
            self.pairs.get(subject).into_iter().flat_map(HashMap::values).collect();
        tables
            .into_iter()
            .filter_map(|table| self.tables.get(table))
            .map(|table| table.entries)
            .sum()
    }

    fn remove(&mut self, subject: Id, changes: &mut PolicyChanges) {
        let pairs = self.pairs.remove(&subject).unwrap_or_default();
        pairs.into_values().for_each(|table| self.release(table));
        changes.gone.push(subject);
    }

    fn note_table(&mut self, id: Id, rules: Rules) {
        self.tables.entry(id).or_insert_with(|| {
            self.unsettled.push(id);
            PortTable { entries: rules.entries(), users: 0, new_rules: Some(rules) }
        });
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
                changes.new_rules.extend(new_rules.map(|rules| ((id, NO_CLASS), rules)));
            } else {
                self.tables.remove(&id);
                changes.gone.extend(new_rules.is_none().then_some(id));
            }
        }
    }
}
