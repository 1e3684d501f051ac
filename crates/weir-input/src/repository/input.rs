//! The texts of a repository, and the one or more clusters that they describe.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use weir_model::{Location, some_of};

use super::alternatives::Rivals;
use super::discover::discover;
use super::gitops::Deployers;
use super::options::Options;
use super::paths::{Checkout, real};
use super::unit::{Role, Unit};
use crate::decode::Decoded;
use crate::files::contents::{Contents, Settings};
use crate::files::manifests::Gathered;
use crate::files::{Manifests, Source, file};
use crate::{Cause, Errors, Omission, Problem, Scope};

/// Files, kustomizations and charts, read and rendered but not yet decoded.
#[derive(Default)]
pub struct Repository {
    units: Vec<Unit>,
    originals: Vec<Source>,
}

/// One way to choose among the overlays that are alternatives.
#[derive(Clone, Debug, Default)]
pub struct Choice {
    /// Their folders, which are none if there is nothing to choose.
    pub names: Vec<String>,
    rejected: BTreeSet<usize>,
}

/// The objects of one cluster, and where they came from.
#[derive(Default)]
pub struct Reading {
    pub manifests: Manifests,
    /// How many plain files held an object.
    pub files: usize,
    pub kustomizations: Vec<String>,
    pub charts: Vec<String>,
    /// The objects as an agent can read them, if the options ask for that and the files do not.
    pub json: Option<Vec<String>>,
}

/// A repository with the options that it is decoded by.
pub struct Decoder<'a> {
    units: Vec<&'a Unit>,
    options: &'a Options,
    deployers: Deployers,
    rivals: OnceCell<Rivals>,
}

impl Repository {
    /// Reads files, folders and `-`, and renders what has to be.
    pub fn read(
        paths: &[PathBuf],
        options: &Options,
        checkout: Option<&Checkout>,
    ) -> Result<Self, Errors> {
        discover(paths, options, checkout).map(|(units, originals)| Self { units, originals })
    }

    /// The texts that locations point into.
    pub fn into_sources(self) -> Vec<Source> {
        let plain = self.units.into_iter().filter(|it| !it.is_rendered());
        plain.map(|it| it.source).chain(self.originals).collect()
    }
}

impl<'a> Decoder<'a> {
    pub fn new(parts: impl IntoIterator<Item = &'a Repository>, options: &'a Options) -> Self {
        let units = Vec::from_iter(parts.into_iter().flat_map(|it| &it.units));
        Self { deployers: Deployers::of(&units), units, options, rivals: OnceCell::new() }
    }

    fn settings(&self, unit: &Unit) -> Settings {
        let variables =
            self.options.variables.iter().map(|(name, it)| (name.clone(), Some(it.clone())));
        let given = Settings {
            variables: variables.collect(),
            keeps_json: self.options.keeps_json,
            ..Settings::new(&self.options.namespace)
        };
        self.deployers.settings(unit, &given)
    }

    fn rivals(&self) -> &Rivals {
        self.rivals.get_or_init(|| {
            let rendered =
                Vec::from_iter(self.units.iter().enumerate().filter(|it| it.1.is_rendered()));
            Rivals::new(rendered.iter().filter(|_| rendered.len() > 1).map(|&(at, unit)| {
                let Contents { defined, left_out, .. } =
                    file::read(&unit.source, &self.settings(unit));
                let unread = left_out
                    .into_iter()
                    .filter(|it| matches!(it.cause, Cause::Policy | Cause::Release));
                (at, defined.into_iter().chain(unread.map(|it| (it.subject, None))).collect())
            }))
        })
    }

    /// The overlays that a name stands for: by their path, or by the end of it. With `above`, by
    /// that of a folder that holds them, as `prod` holds `clusters/prod/flux-system`.
    fn named(&self, name: &str, above: bool) -> impl Iterator<Item = usize> {
        let (whole, end, here) = (real(Path::new(name)), PathBuf::from(name), real(Path::new(".")));
        let is_it = move |unit: &&Unit| {
            let folders = unit.original.ancestors().take(if above { usize::MAX } else { 1 });
            let mut folders =
                folders.take_while(|it| *it == unit.original || !here.starts_with(it));
            // One that cannot be rendered has only its omission.
            (unit.is_rendered() || !unit.left_out.is_empty())
                && folders.any(|it| it == whole || it.ends_with(&end))
        };
        self.units.iter().positions(is_it)
    }

    pub fn has_overlay(&self, name: &str) -> bool {
        self.named(name, true).next().is_some()
    }

    /// Enough choices for each overlay to be in one, but for the rivals of those that are `wanted`.
    pub fn choices(&self, wanted: &[String]) -> Vec<Choice> {
        let rivals = self.rivals();
        let named = |above| wanted.iter().flat_map(move |name| self.named(name, above));
        let exact = BTreeSet::from_iter(named(false));
        let chosen = named(true).filter(|it| exact.contains(it) || !rivals.clashes(*it, &exact));
        let chosen = BTreeSet::from_iter(chosen);
        // One side of a diff may be from before the overlay was added.
        let is_absent = chosen.is_empty() && !wanted.is_empty();
        let open = if is_absent { BTreeSet::new() } else { rivals.without_rivals_of(&chosen) };
        let likeness = |a: usize, b: usize| {
            let [a, b] = [a, b].map(|it| &self.units[it].original);
            a.iter().filter(|name| b.iter().contains(name)).count()
        };
        let choice = |turn: BTreeSet<usize>| Choice {
            names: turn.iter().map(|&it| self.units[it].source.name.to_string()).collect(),
            rejected: rivals.of.keys().copied().filter(|it| !turn.contains(it)).collect(),
        };
        rivals.turns(&open, likeness).into_iter().map(choice).collect()
    }

    /// The one choice that `wanted` leaves, or the question which.
    pub fn choose(&self, wanted: &[String]) -> Result<Choice, Problem> {
        let mut choices = self.choices(wanted);
        if choices.len() == 1 {
            return Ok(choices.remove(0));
        }
        let names = choices.iter().flat_map(|it| &it.names).unique();
        let open =
            Vec::from_iter(names.filter(|name| choices.iter().any(|it| !it.names.contains(name))));
        let rivals = self
            .rivals()
            .of
            .iter()
            .find(|it| open.iter().any(|name| **name == *self.units[*it.0].source.name));
        let object = rivals.and_then(|it| it.1.values().next()).map_or("", String::as_str);
        let message = format!(
            "which overlay? {} define the same objects, such as {object}",
            some_of(&open, 8)
        );
        Err(Problem::new(message).help("choose with --overlay FOLDER, or name only that folder"))
    }

    pub fn decode(&self, choice: &Choice) -> Result<Reading, Errors> {
        let (mut all, mut reading) = (Gathered::default(), Reading::default());
        let (followed, mut json) = (self.deployers.followed(), Vec::new());
        let mut is_plain = self.options.exclude.is_empty() && self.options.variables.is_empty();
        for (at, unit) in
            self.units.iter().enumerate().filter(|it| !choice.rejected.contains(&it.0))
        {
            let mut contents = file::read(&unit.source, &self.settings(unit));
            let is_deployed = self.deployers.apply(unit);
            match &unit.role {
                Role::Kustomization => reading.kustomizations.push(unit.source.name.to_string()),
                Role::Chart => reading.charts.push(unit.source.name.to_string()),
                Role::Unlisted(_) | Role::BesideChart if !is_deployed => {
                    contents = only_tests(unit, contents)
                }
                Role::File | Role::Unlisted(_) | Role::BesideChart => {}
            }
            reading.files += usize::from(!unit.is_rendered() && contents.count > 0);
            contents.left_out.retain(|it| {
                let (kind, name) = (it.subject.split('/').next(), it.subject.rsplit('/').next());
                let id = (at, kind.unwrap_or_default().into(), name.unwrap_or_default().into());
                it.cause != Cause::Release || !followed.contains(&id)
            });
            contents.left_out.extend(unit.left_out.iter().cloned());
            is_plain &= unit.role == Role::File && !is_deployed && contents.left_out.is_empty();
            json.append(&mut contents.json);
            all.add_file(contents);
        }
        reading.json = (self.options.keeps_json && !is_plain).then_some(json);
        Ok(Reading { manifests: all.finish()?, ..reading })
    }
}

/// Nothing applies such a file, but a FlowTest cannot be applied and so belongs in one.
fn only_tests(unit: &Unit, mut contents: Contents) -> Contents {
    let all = contents.decoded.len();
    contents.decoded.retain(|it| matches!(it, Decoded::Test(_)));
    let mut kept = Contents { count: contents.decoded.len(), ..Contents::default() };
    if unit.source.text.contains("FlowTest") {
        (kept.errors, kept.warnings) = (contents.errors, contents.warnings);
    }
    if all > kept.count && unit.role != Role::BesideChart {
        let (name, help) = (&unit.source.name, "add it to `resources`, if it is to be applied");
        let omission = Omission::new(Cause::Unlisted, name, "no kustomization names it", help);
        kept.left_out.push(omission.within(Scope::Nowhere).at(Location::new(name.clone(), 1), 0));
    }
    Contents { decoded: contents.decoded, ..kept }
}
