//! The texts of a repository, and the one or more clusters that they describe.

use std::collections::HashSet;
use std::path::PathBuf;

use weir_model::Location;

use super::alternatives::Rivals;
use super::discover::discover;
use super::gitops::Deployers;
use super::options::Options;
use super::overlays::{Choice, Overlays};
use super::paths::{Checkout, relative};
use super::unit::{Role, Unit};
use crate::decode::Decoded;
use crate::files::contents::{Contents, Settings};
use crate::files::manifests::Gathered;
use crate::files::{Manifests, Source, file};
use crate::omission::LOOSE_FILES;
use crate::syntax::digest;
use crate::{Cause, Errors, Omission, Scope};

/// Files, kustomizations and charts, read and rendered but not yet decoded.
#[derive(Default)]
pub struct Repository {
    /// The first path that was named, in the work tree.
    top: PathBuf,
    units: Vec<Unit>,
    originals: Vec<Source>,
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
    pub overlays: Overlays<'a>,
    options: &'a Options,
}

impl Repository {
    /// Reads files, folders and `-`, and renders what has to be.
    pub fn read(
        paths: &[PathBuf],
        options: &Options,
        checkout: Option<&Checkout>,
    ) -> Result<Self, Errors> {
        let (top, units, originals) = discover(paths, options, checkout)?;
        Ok(Self { top, units, originals })
    }

    /// Notes a git submodule whose files, as they are in `commit`, were not read.
    pub fn leave_out_submodule(&mut self, path: &str, commit: &str) {
        let message = format!("the revision has it at {commit}, and the work tree does not");
        let help = "check the revision out with its submodules, and compare the folders";
        let omission =
            Omission::new(Cause::Remote, &format!("the submodule {path}"), &message, help);
        let source = Source::new(path, String::new());
        let mut unit = Unit::new(source, Role::Unrendered, path.as_ref(), path.into());
        unit.fail(omission.at(Location::default(), digest(commit)));
        self.units.push(unit);
    }

    /// The texts that locations point into.
    pub fn into_sources(self) -> Vec<Source> {
        let plain = self.units.into_iter().filter(|it| it.role == Role::File);
        plain.map(|it| it.source).chain(self.originals).collect()
    }

    /// A base that has lost its last user looks like an overlay, and a folder that has lost its
    /// deployer like any other. Only another version of the repository shows that they are off.
    pub fn set_aside_unused(&mut self, other: &Self) {
        let place = |of: &Self, path: &PathBuf| relative(&of.top, path);
        let own = HashSet::<_>::from_iter(self.units.iter().map(|it| place(self, &it.path)));
        let theirs = Deployers::of(&Vec::from_iter(&other.units));
        let mut used = HashSet::new();
        for (at, unit) in other.units.iter().enumerate().filter(|it| !it.1.is_stray) {
            let is_deployed = theirs.holders(at).next().is_some();
            used.extend(is_deployed.then(|| place(other, &unit.path)));
            if is_deployed || own.contains(&place(other, &unit.path)) {
                used.extend(unit.parts.iter().map(|it| place(other, it)));
            }
        }
        loop {
            let ours = Deployers::of(&Vec::from_iter(&self.units));
            let units = self.units.iter_mut().zip(&ours.of_unit);
            let unused = units.filter(|(it, deployers)| {
                !it.is_stray
                    && deployers.is_empty()
                    && used.contains(&relative(&self.top, &it.path))
            });
            if unused.map(|it| it.0.is_stray = true).count() == 0 {
                return;
            }
        }
    }
}

impl<'a> Decoder<'a> {
    pub fn new(parts: impl IntoIterator<Item = &'a Repository>, options: &'a Options) -> Self {
        let units = Vec::from_iter(parts.into_iter().flat_map(|it| &it.units));
        let deployers = Deployers::of(&units);
        let rendered = units.iter().enumerate().filter(|it| it.1.is_rendered() && !it.1.is_stray);
        let rendered = Vec::from_iter(rendered);
        let rivals =
            Rivals::new(rendered.iter().filter(|_| rendered.len() > 1).map(|&(at, unit)| {
                let Contents { defined, left_out, .. } = read(at, unit, &deployers, options);
                let unread = left_out
                    .into_iter()
                    .filter(|it| matches!(it.cause, Cause::Policy | Cause::Release));
                (at, defined.into_iter().chain(unread.map(|it| (it.subject, None))).collect())
            }));
        let holders = (0..units.len()).map(|at| deployers.holders(at).collect()).collect();
        Self { overlays: Overlays { units, rivals, holders }, options }
    }

    pub fn decode(&self, choice: &Choice) -> Result<Reading, Errors> {
        let units = self.overlays.units.iter().enumerate();
        let units =
            Vec::from_iter(units.filter(|it| !choice.rejected.contains(&it.0)).map(|it| *it.1));
        // Another cluster's deployers have no say in this one's namespaces and variables.
        let deployers = Deployers::of(&units);
        let (mut all, mut reading, mut json) =
            (Gathered::default(), Reading::default(), Vec::new());
        let mut is_plain = self.options.exclude.is_empty() && self.options.variables.is_empty();
        for (at, unit) in units.iter().enumerate() {
            let mut contents = read(at, unit, &deployers, self.options);
            let is_loose = unit.role == Role::File && contents.count == 0;
            let left_out = contents.left_out.into_iter().chain(unit.left_out.iter().cloned());
            contents.left_out = left_out.filter_map(|it| deployers.judge(at, &units, it)).collect();
            match unit.role {
                _ if unit.is_stray => contents = only_tests(unit, contents),
                Role::Kustomization => reading.kustomizations.push(unit.source.name.to_string()),
                Role::Chart => reading.charts.push(unit.source.name.to_string()),
                Role::File | Role::Unrendered => {}
            }
            if is_loose {
                let name = unit.path.file_name().unwrap_or_default().to_string_lossy();
                let content = digest(&unit.source.text);
                contents.inputs.extend([(name.into(), content), (LOOSE_FILES.into(), content)]);
            }
            reading.files += usize::from(unit.role == Role::File && contents.count > 0);
            is_plain &= unit.role == Role::File
                && !unit.is_stray
                && deployers.of_unit[at].is_empty()
                && contents.left_out.is_empty();
            json.append(&mut contents.json);
            all.add_file(contents);
        }
        reading.json = (self.options.keeps_json && !is_plain).then_some(json);
        Ok(Reading { manifests: all.finish()?, ..reading })
    }
}

fn read(at: usize, unit: &Unit, deployers: &Deployers, options: &Options) -> Contents {
    let variables = options.variables.iter().map(|(name, it)| (name.clone(), Some(it.clone())));
    let given = Settings {
        variables: variables.collect(),
        keeps_json: options.keeps_json,
        ..Settings::new(&options.namespace)
    };
    file::read(&unit.source, &deployers.settings(at, unit, given))
}

/// Nothing applies a stray, but a FlowTest cannot be applied and so belongs in one.
fn only_tests(unit: &Unit, mut contents: Contents) -> Contents {
    let all = contents.decoded.len();
    contents.decoded.retain(|it| matches!(it, Decoded::Test(_)));
    let mut kept = Contents { count: contents.decoded.len(), ..Contents::default() };
    if unit.source.text.contains("FlowTest") {
        (kept.errors, kept.warnings) = (contents.errors, contents.warnings);
    }
    if all > kept.count || contents.left_out.iter().any(|it| it.cause != Cause::Template) {
        let (name, help) = (&unit.source.name, "name it with -f, if it is applied");
        let omission =
            Omission::new(Cause::Unlisted, name, "nothing in the input applies it", help);
        let own = unit.source.places.as_ref().map(|it| it.fallback.clone());
        let place = own.unwrap_or_else(|| Location::new(name.clone(), 1));
        kept.left_out.push(omission.within(Scope::Nowhere).at(place, 0));
    }
    Contents { decoded: contents.decoded, ..kept }
}
