//! The clusters that a repository's overlays describe, and the user's choice among them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use weir_model::some_of;

use super::alternatives::Rivals;
use super::paths::real;
use super::unit::{Role, Unit};
use crate::Problem;

/// One way to choose among the overlays that are alternatives.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    /// What `--overlay` takes for it, which is nothing if there is nothing to choose.
    pub names: Vec<String>,
    pub(super) rejected: BTreeSet<usize>,
}

/// The units of a repository, with which exclude each other and which bring each other along.
pub struct Overlays<'a> {
    pub(super) units: Vec<&'a Unit>,
    pub(super) rivals: Rivals,
    /// For each unit, the others that hold its deployers.
    pub(super) holders: Vec<Vec<usize>>,
}

impl Overlays<'_> {
    /// The overlays that a name stands for: by their path, or by the end of it. With `above`, by
    /// that of a folder that holds them, as `prod` holds `clusters/prod/flux-system`.
    fn named(&self, name: &str, above: bool) -> impl Iterator<Item = usize> {
        let (whole, end, here) = (real(Path::new(name)), PathBuf::from(name), real(Path::new(".")));
        let is_it = move |unit: &&Unit| {
            let folders = unit.path.ancestors().take(if above { usize::MAX } else { 1 });
            let mut folders = folders.take_while(|it| *it == unit.path || !here.starts_with(it));
            unit.role != Role::File && folders.any(|it| it == whole || it.ends_with(&end))
        };
        self.units.iter().positions(is_it)
    }

    pub fn has(&self, name: &str) -> bool {
        self.named(name, true).next().is_some()
    }

    /// These units, with all that they deploy and all that that does.
    fn with_deployed(&self, mut all: BTreeSet<usize>) -> BTreeSet<usize> {
        loop {
            let (before, is_in) = (all.len(), |it: &usize| all.contains(it));
            let more = Vec::from_iter(self.holders.iter().positions(|it| it.iter().any(is_in)));
            all.extend(more);
            if all.len() == before {
                return all;
            }
        }
    }

    fn turns(&self, wanted: &[String]) -> (BTreeSet<usize>, Vec<BTreeSet<usize>>) {
        let rivals = &self.rivals;
        let named = |above| wanted.iter().flat_map(move |name| self.named(name, above));
        let exact = BTreeSet::from_iter(named(false));
        let fits = |it: &usize, with: &BTreeSet<_>| with.contains(it) || !rivals.clashes(*it, with);
        let named = BTreeSet::from_iter(named(true).filter(|it| fits(it, &exact)));
        let chosen = self.with_deployed(named.clone()).into_iter().filter(|it| fits(it, &named));
        let chosen = BTreeSet::from_iter(chosen);
        // One side of a diff may be from before the overlay was added.
        let is_absent = chosen.is_empty() && !wanted.is_empty();
        let open = if is_absent { BTreeSet::new() } else { rivals.without_rivals_of(&chosen) };
        let families = open.iter().filter(|&&it| self.holders[it].is_empty());
        let families = Vec::from_iter(families.map(|&it| self.with_deployed([it].into())));
        let likeness = |a: usize, b: usize| {
            let shared =
                self.units[a].path.iter().filter(|it| self.units[b].path.iter().contains(it));
            (
                families.iter().find(|it| it.contains(&a)).is_some_and(|it| it.contains(&b)),
                shared.count(),
            )
        };
        // A cluster's own overlay leads, so that each turn is one cluster's.
        let order =
            Vec::from_iter(open.iter().copied().sorted_by_key(|&it| !self.holders[it].is_empty()));
        (named, rivals.turns(&order, likeness))
    }

    /// Enough choices for each overlay to be in one, but for the rivals of those that are `wanted`.
    pub fn choices(&self, wanted: &[String]) -> Vec<Choice> {
        let (named, turns) = self.turns(wanted);
        let choice =
            |turn| Choice { names: self.names(turn), rejected: self.rejected(turn, &named) };
        turns.iter().map(choice).collect()
    }

    /// One word if that chooses all of them, as `prod` may, or else their folders.
    fn names(&self, turn: &BTreeSet<usize>) -> Vec<String> {
        let words = self.environments(turn).map(|it| it.0.to_string_lossy().into_owned());
        let chooses = |word: &String| self.turns(std::slice::from_ref(word)).1 == [turn.clone()];
        match words.unique().filter(|_| turn.len() > 1).take(3).find(chooses) {
            Some(word) => vec![word],
            None => turn.iter().map(|&it| self.units[it].source.name.to_string()).collect(),
        }
    }

    /// Where the paths of two rivals differ in one name, as in `prod` and `staging`: that of the one
    /// in the turn, and the other's.
    fn environments(&self, turn: &BTreeSet<usize>) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        let pairs = turn.iter().flat_map(|a| self.rivals.of[a].keys().map(move |b| [*a, *b]));
        pairs.filter_map(|pair| {
            let [a, b] = pair.map(|it| &self.units[it].path);
            let different = a.iter().zip(b).filter(|(a, b)| a != b).exactly_one().ok();
            different.filter(|_| a.iter().count() == b.iter().count())
        })
    }

    /// The rivals of a turn, what else is in their environments, and what only those deploy.
    fn rejected(&self, turn: &BTreeSet<usize>, named: &BTreeSet<usize>) -> BTreeSet<usize> {
        let mut foreign = BTreeSet::from_iter(self.environments(turn).map(|it| it.1));
        foreign.retain(|name| !turn.iter().any(|&it| self.units[it].path.iter().contains(name)));
        let mut rejected = BTreeSet::new();
        loop {
            let goes = |&at: &usize| {
                let (unit, holders) = (self.units[at], &self.holders[at]);
                let is_orphan =
                    !holders.is_empty() && holders.iter().all(|it| rejected.contains(it));
                match (self.rivals.of.contains_key(&at), named.contains(&at)) {
                    (true, _) => !turn.contains(&at) || is_orphan && unit.install.is_some(),
                    (false, true) => false,
                    (false, false) => {
                        is_orphan
                            || holders.is_empty() && unit.path.iter().any(|it| foreign.contains(it))
                    }
                }
            };
            let all = BTreeSet::from_iter((0..self.units.len()).filter(goes));
            if all.len() == rejected.len() {
                return all;
            }
            rejected = all;
        }
    }

    /// The one choice that `wanted` leaves, or the question which.
    pub fn choose(&self, wanted: &[String]) -> Result<Choice, Problem> {
        let choices = match self.choices(wanted).into_iter().exactly_one() {
            Ok(choice) => return Ok(choice),
            Err(several) => Vec::from_iter(several),
        };
        let names = choices.iter().flat_map(|it| &it.names).unique();
        let open = names.filter(|name| choices.iter().any(|it| !it.names.contains(name)));
        let is_open = |at: &usize| !choices.iter().map(|it| it.rejected.contains(at)).all_equal();
        let object =
            self.rivals.of.iter().find(|it| is_open(it.0)).and_then(|it| it.1.values().next());
        let message = format!(
            "which overlay? {} define the same objects, such as {}",
            some_of(Vec::from_iter(open), 8),
            object.map_or("", String::as_str),
        );
        Err(Problem::new(message).help("choose with --overlay FOLDER, or name only that folder"))
    }
}
