//! What Flux's Kustomizations and Argo CD's Applications say about folders of the same input.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::kustomization::file_in;
use super::paths::real;
use super::unit::{Role, Unit};
use crate::decode::unread::group;
use crate::files::contents::Settings;
use crate::syntax::Doc;
use crate::variables::Variables;

/// The fields with which Flux or Argo CD change a folder in ways that Weir does not follow.
const CHANGES: [&str; 8] = [
    "spec.patches",
    "spec.components",
    "spec.namePrefix",
    "spec.nameSuffix",
    "spec.source.helm",
    "spec.source.kustomize",
    "spec.source.plugin",
    "spec.sources",
];

/// An object that has a controller apply a folder of the input.
struct Deployer {
    /// The unit that it is in, and its kind and name there.
    id: (usize, String, String),
    folder: PathBuf,
    has_kustomization: bool,
    /// With whether it overrides the objects' own.
    namespace: Option<(String, bool)>,
    variables: BTreeMap<String, String>,
    changes_more: bool,
}

/// The deployers of a repository.
#[derive(Default)]
pub(super) struct Deployers(Vec<Deployer>);

impl Deployer {
    fn applies(&self, unit: &Unit) -> bool {
        match &unit.role {
            Role::Kustomization if unit.folder == self.folder => true,
            Role::File | Role::Kustomization => {
                !self.has_kustomization && unit.folder.starts_with(&self.folder)
            }
            Role::Unlisted(owner) => {
                !owner.starts_with(&self.folder) && unit.folder.starts_with(&self.folder)
            }
            Role::Chart | Role::BesideChart => false,
        }
    }
}

impl Deployers {
    pub fn of(units: &[&Unit]) -> Self {
        let objects = |words: &'static [&str]| {
            let read = units
                .iter()
                .enumerate()
                .filter(|(_, it)| it.role == Role::File || it.is_rendered());
            let read =
                read.filter(move |(_, it)| words.iter().any(|word| it.source.text.contains(word)));
            read.flat_map(|(at, it)| {
                Doc::objects(&it.source.text).into_iter().map(move |doc| (at, doc))
            })
        };
        let found = Vec::from_iter(objects(&["kustomize.toolkit.fluxcd.io/v", "argoproj.io/v"]));
        let wants_maps =
            found.iter().any(|(_, it)| it.at("spec.postBuild.substituteFrom").is_some());
        let maps = objects(if wants_maps { &["ConfigMap"] } else { &[] }).map(|it| it.1);
        let maps = Vec::from_iter(maps.filter(|it| it.text_at("kind") == Some("ConfigMap")));
        let all = found.iter().filter_map(|(at, object)| deployer(*at, units[*at], object, &maps));
        Self(all.filter(|it| units.iter().any(|unit| it.applies(unit))).collect())
    }

    /// Those of the innermost folder.
    fn of_unit(&self, unit: &Unit) -> Vec<&Deployer> {
        self.0.iter().filter(|it| it.applies(unit)).max_set_by_key(|it| it.folder.as_os_str().len())
    }

    pub fn apply(&self, unit: &Unit) -> bool {
        self.0.iter().any(|it| it.applies(unit))
    }

    /// `given` are the user's own, whose variables win.
    pub fn settings(&self, unit: &Unit, given: &Settings) -> Settings {
        let (deployers, mut settings) = (self.of_unit(unit), given.clone());
        if let Ok(Some((name, overrides))) =
            deployers.iter().map(|it| &it.namespace).all_equal_value()
        {
            (settings.namespace, settings.overrides_namespace) = (name.clone(), *overrides);
        }
        let names = deployers.iter().flat_map(|it| it.variables.keys());
        let agreed = |name: &String| {
            deployers.iter().map(|it| it.variables.get(name)).all_equal_value().ok()?.cloned()
        };
        let theirs = Variables::from_iter(names.map(|name| (name.clone(), agreed(name))));
        settings.variables = theirs.into_iter().chain(settings.variables).collect();
        settings
    }

    /// The unit, kind and name of those whose folder is read just as they would apply it.
    pub fn followed(&self) -> HashSet<(usize, String, String)> {
        let agrees = |one: &Deployer| {
            self.0.iter().all(|it| it.folder != one.folder || it.namespace == one.namespace)
        };
        self.0.iter().filter(|it| !it.changes_more && agrees(it)).map(|it| it.id.clone()).collect()
    }
}

fn deployer(at: usize, unit: &Unit, object: &Doc, maps: &[Doc]) -> Option<Deployer> {
    let kind = object.text_at("kind")?;
    let (path, namespace) = match (group(object.text_at("apiVersion")?), kind) {
        ("kustomize.toolkit.fluxcd.io", "Kustomization") => (
            object.text_at("spec.path"),
            object.text_at("spec.targetNamespace").map(|it| (it.into(), true)),
        ),
        ("argoproj.io", "Application") => {
            let namespace = object.text_at("spec.destination.namespace");
            (Some(object.text_at("spec.source.path")?), namespace.map(|it| (it.into(), false)))
        }
        _ => return None,
    };
    // A path starts at the top of a repository that is known only by its URL. That the folder is
    // here is taken as proof that it is this one, which the top folder itself cannot give.
    let path = Path::new(path.unwrap_or_default().trim_start_matches('/'));
    path.file_name()?;
    let folder = real(&unit.folder.ancestors().map(|it| it.join(path)).find(|it| it.is_dir())?);

    let from = object.items_at("spec.postBuild.substituteFrom").iter();
    let from = from.filter(|it| it.text_at("kind") == Some("ConfigMap")).filter_map(|wanted| {
        let named = maps.iter().filter(|it| it.text_at("metadata.name") == wanted.text_at("name"));
        Some(
            named
                .filter_map(|it| it.get("data"))
                .unique_by(|it| it.digest)
                .exactly_one()
                .ok()?
                .entries(),
        )
    });
    let own = object.at("spec.postBuild.substitute").map(Doc::entries);
    let pairs = from.chain(own).flatten();
    let variables =
        pairs.filter_map(|(name, it)| Some((name.clone(), it.text()?.replace('\n', ""))));
    let has_rivals = |wanted: &Doc| {
        let named = maps.iter().filter(|it| it.text_at("metadata.name") == wanted.text_at("name"));
        !named.map(|it| it.get("data").map(|it| it.digest)).all_equal()
    };
    Some(Deployer {
        id: (at, kind.into(), object.text_at("metadata.name")?.into()),
        has_kustomization: file_in(&folder).is_some(),
        folder,
        namespace,
        variables: variables.collect(),
        changes_more: CHANGES.iter().any(|it| object.at(it).is_some())
            || object.items_at("spec.postBuild.substituteFrom").iter().any(has_rivals),
    })
}
