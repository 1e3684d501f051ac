//! What the deployers of a repository say about its other texts.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::deployer::{Deployer, Work};
use super::unit::{Role, Unit};
use crate::files::contents::Settings;
use crate::problem::printable;
use crate::syntax::Doc;
use crate::variables::{OTHERS, Variables};
use crate::{Cause, Omission};

/// The deployers whose folders are here, and the units that they apply, by their numbers.
pub(super) struct Deployers {
    pub all: Vec<Deployer>,
    /// For each unit, its deployers.
    pub of_unit: Vec<Vec<usize>>,
    /// The ConfigMaps and Secrets, if a deployer takes variables from any.
    stores: Vec<Doc>,
}

impl Deployers {
    pub fn of(units: &[&Unit]) -> Self {
        let objects = |words: &'static [&str]| {
            let has_one = move |unit: &Unit| words.iter().any(|it| unit.source.text.contains(it));
            let read = units.iter().enumerate().filter(move |it| !it.1.is_stray && has_one(it.1));
            read.flat_map(|(at, it)| {
                Doc::objects(&it.source.text).into_iter().map(move |it| (at, it))
            })
        };
        let found = objects(&["toolkit.fluxcd.io/v", "argoproj.io/v"]);
        let all = of_this_repository(
            found.flat_map(|(at, it)| Deployer::of(at, units[at], &it)).collect(),
        );
        let wants_stores = all.iter().any(|it| !stores_of(it).is_empty());
        let stores = objects(if wants_stores { &["ConfigMap", "Secret"] } else { &[] });
        let is_store = |it: &Doc| matches!(it.text_at("kind"), Some("ConfigMap" | "Secret"));

        let installs =
            units.iter().filter(|it| it.is_rendered()).filter_map(|it| it.install.as_ref());
        let installed = HashSet::<_>::from_iter(installs.map(|it| &it.by));
        // A root often applies itself, once something else has begun.
        let is_own =
            |it: &Deployer| units[it.holder].install.is_some() && it.covers(units[it.holder]);
        let is_installed =
            Vec::from_iter(all.iter().map(|it| installed.contains(&it.id) || is_own(it)));
        let of_unit = units.iter().enumerate().map(|(at, unit)| {
            let applies = |(it, &is_installed): (&Deployer, &bool)| match &unit.install {
                Some(install) => install.by == it.id || it.holder == at && is_own(it),
                None => !is_installed && it.covers(unit),
            };
            all.iter().zip(&is_installed).positions(applies).collect()
        });
        let of_unit = of_unit.collect();
        Self { all, of_unit, stores: stores.map(|it| it.1).filter(is_store).collect() }
    }

    /// Those of the innermost folder.
    fn nearest(&self, at: usize) -> Vec<&Deployer> {
        self.of_unit[at]
            .iter()
            .map(|&it| &self.all[it])
            .max_set_by_key(|it| it.folder.as_os_str().len())
    }

    /// The numbers of the other units that hold the deployers of a unit.
    pub fn holders(&self, at: usize) -> impl Iterator<Item = usize> {
        self.of_unit[at].iter().map(|&it| self.all[it].holder).filter(move |&it| it != at)
    }

    /// Whether it is known in which namespace a unit is applied.
    pub fn agree(&self, at: usize) -> bool {
        self.nearest(at).iter().map(|it| &it.namespace).all_equal()
    }

    /// `given` are the user's own, whose variables win.
    pub fn settings(&self, at: usize, unit: &Unit, mut given: Settings) -> Settings {
        let deployers = self.nearest(at);
        if let Some(namespace) = unit.install.as_ref().and_then(|it| it.namespace.clone()) {
            given.namespace = namespace;
        } else if let Ok(Some((name, overrides))) =
            deployers.iter().map(|it| &it.namespace).all_equal_value()
            // A chart that was not rendered for them has its own idea of its namespace.
            && unit.role != Role::Chart
        {
            (given.namespace, given.overrides_namespace) = (name.clone(), *overrides);
        }
        let theirs = agreed(deployers.iter().map(|it| self.variables(it)).collect());
        given.variables = theirs.into_iter().chain(given.variables).collect();
        given
    }

    fn variables(&self, deployer: &Deployer) -> Variables {
        let values = |map: Option<&Doc>, is_known: bool| {
            let value = |it: &Doc| it.text().filter(|_| is_known).map(|it| it.replace('\n', ""));
            let entries = map.iter().flat_map(|it| it.entries());
            Variables::from_iter(entries.map(|(name, it)| (name.clone(), value(it))))
        };
        let mut all = Variables::new();
        for wanted in stores_of(deployer) {
            let found = self.stores.iter().filter(|it| {
                it.text_at("kind") == wanted.text_at("kind")
                    && it.text_at("metadata.name") == wanted.text_at("name")
            });
            // A Secret's values must not end up in a report, but its keys say what it sets.
            let found = Vec::from_iter(found.map(|it| {
                let is_open = it.text_at("kind") == Some("ConfigMap") && it.get("sops").is_none();
                let mut all = values(it.get("data"), is_open);
                all.extend(values(it.get("stringData"), false));
                all
            }));
            if found.is_empty() && wanted.text_at("optional") != Some("true") {
                all.insert(OTHERS.into(), None);
            }
            all.extend(agreed(found));
        }
        all.extend(values(deployer.object.at("spec.postBuild.substitute"), true));
        all
    }

    /// What remains of an omission of a unit, now that its deployers are known.
    pub fn judge(&self, at: usize, units: &[&Unit], mut omission: Omission) -> Option<Omission> {
        if omission.cause == Cause::Variable || units[at].source.text.contains("${") {
            let stores = self.nearest(at).into_iter().flat_map(stores_of);
            omission.inputs.extend(stores.filter_map(|it| it.text_at("name")).map(String::from));
        }
        let is_it = |it: &Deployer| {
            (omission.cause, it.holder, &it.location) == (Cause::Release, at, &omission.location)
                && omission.subject.rsplit('/').next() == Some(it.name())
        };
        let Some((number, deployer)) = self.all.iter().find_position(|it| is_it(it)) else {
            return Some(omission);
        };
        let applied = Vec::from_iter(self.of_unit.iter().positions(|it| it.contains(&number)));
        match &deployer.work {
            Work::Unknown(field) => {
                omission.message = format!("weir does not follow its `{}`", printable(field));
            }
            _ if applied.is_empty() => {
                omission.message = "its folder is not in the input".into();
                omission.help = "name the top of the repository with -f".into();
            }
            _ if applied.iter().any(|&it| units[it].install.is_some()) => return None,
            Work::Nothing if applied.iter().all(|&it| self.agree(it)) => return None,
            Work::Nothing | Work::Kustomize(_) | Work::Helm(_) => {}
        }
        Some(omission)
    }
}

fn stores_of(deployer: &Deployer) -> &[Doc] {
    deployer.object.items_at("spec.postBuild.substituteFrom")
}

/// A variable has a value only if all give it the same.
fn agreed(all: Vec<Variables>) -> Variables {
    let value = |name| all.iter().map(|it| it.get(name)).all_equal_value().ok()?.cloned()?;
    all.iter().flat_map(Variables::keys).map(|name| (name.clone(), value(name))).collect()
}

/// Another repository may have a `deploy` too. This is the one with the most folders here.
fn of_this_repository(mut all: Vec<Deployer>) -> Vec<Deployer> {
    let named = all.iter().map(|it| (it.is_flux, it.repository.clone(), &it.folder)).unique();
    let counts: HashMap<_, _> = named.counts_by(|(is_flux, name, _)| (is_flux, name));
    all.retain(|it| {
        let own = (it.is_flux, it.repository.clone());
        counts
            .iter()
            .all(|(other, count)| *other == own || other.0 != own.0 || *count < counts[&own])
    });
    all
}
