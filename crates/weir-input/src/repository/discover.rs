//! Sorts the files below some paths into plain ones, kustomizations and charts, and renders those.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use weir_model::Location;

use super::deployer::Takes;
use super::gitops::Deployers;
use super::helm::Chart;
use super::install::install;
use super::kustomization::{Plan, file_in};
use super::options::Options;
use super::paths::{Checkout, Namer, absolute, folder_of, real};
use super::unit::{Role, Unit};
use super::{kustomize, tool};
use crate::files::Source;
use crate::files::contents::MAX_ERRORS;
use crate::files::walk::{CHART, Found, walk_except};
use crate::{Errors, Problem};

/// What is rendered.
enum Root {
    Kustomization(Plan),
    Chart(Result<Chart, Problem>),
}

/// The first path in the work tree, the units in the order of their files, and the texts that the
/// rendered ones were made from.
pub(super) fn discover(
    paths: &[PathBuf],
    options: &Options,
    checkout: Option<&Checkout>,
) -> Result<(PathBuf, Vec<Unit>, Vec<Source>), Errors> {
    let here = real(Path::new("."));
    let namer = Namer { checkout, here: paths.iter().any(|it| it.is_relative()).then_some(&here) };
    let is_excluded =
        |path: &Path| options.exclude.iter().any(|it| it.matches(&namer.original(path)));
    let listing = walk_except(paths, is_excluded);
    let mut errors = listing.errors;

    let mut roots = roots(&listing.files, options, namer);
    let owners: BTreeMap<_, _> =
        roots.iter().map(|(folder, it)| (folder.clone(), matches!(it, Root::Chart(_)))).collect();
    let used = keep_outermost(&mut roots);
    let rendered = tool::in_parallel(&Vec::from_iter(&roots), |(folder, root)| match root {
        Root::Kustomization(plan) => kustomize::render(folder, plan, options, namer),
        Root::Chart(chart) => chart.as_ref().map_err(Problem::clone)?.render(options, namer),
    });
    let mut rendered = BTreeMap::from_iter(roots.keys().zip(rendered));
    let named = HashSet::<_>::from_iter(paths.iter().map(|it| real(it)));

    let (mut units, mut originals) = (Vec::new(), Vec::new());
    for found in &listing.files {
        let (folder, path) = (folder_of(&found.path), real(&found.path));
        let is_named = found.named || named.contains(&path);
        let owner = |skip| folder.ancestors().skip(skip).find(|it| owners.contains_key(*it));
        if found.is_kustomization() || found.is_chart() {
            let (Some(result), Some(root)) = (rendered.remove(&folder), roots.get(&folder)) else {
                continue;
            };
            let (name, is_named) = (namer.name(&folder), is_named || named.contains(&folder));
            let source = Source::new(&name, String::new());
            let mut unit = Unit::new(source, Role::Chart, &folder, namer.original(&folder));
            let mut parts = Vec::new();
            if let Root::Kustomization(plan) = root {
                (unit.role, unit.owner) = (Role::Kustomization, owner(1).map(Path::to_path_buf));
                let folders = plan.layers.iter().map(|it| &it.folder).filter(|it| **it != folder);
                // An overlay of something else stands for itself, wherever it is kept.
                unit.is_stray = !is_named
                    && owner(1).is_some_and(|it| !owners[it])
                    && folders.clone().all(|it| it.starts_with(&folder));
                unit.parts =
                    folders.chain(&plan.files).map(|it| namer.original(&real(it))).collect();
                let layers = plan.layers.iter().map(|it| &it.source.found.path);
                parts.extend(layers.chain(&plan.files).cloned());
            }
            match result {
                Ok(rendered) => originals.extend(unit.fill(rendered)),
                Err(problem) if is_named => {
                    let message = format!("cannot render {name}: {}", problem.message);
                    errors.push(Problem { message, ..problem });
                }
                Err(problem) => {
                    let own = Location::new(namer.name(&path), 1);
                    unit.fail(tool::unrendered(
                        &name,
                        &problem,
                        &own,
                        tool::contents(&folder, parts),
                    ));
                }
            }
            units.push(unit);
            continue;
        }
        let chart = folder.ancestors().find(|it| owners.get(*it) == Some(&true));
        let is_template = chart.is_some_and(|it| folder.starts_with(it.join("templates")));
        if used.contains(&path) || is_template && !is_named {
            continue;
        }
        let owner = owner(0).filter(|_| !is_named).map(Path::to_path_buf);
        match Source::read(found) {
            Ok(mut source) => {
                if checkout.is_some() {
                    source.name = namer.name(&absolute(&found.path));
                }
                let unit = Unit::new(source, Role::File, &folder, namer.original(&path));
                units.push(Unit { is_stray: owner.is_some(), owner, ..unit });
            }
            Err(error) => errors.extend(owner.is_none().then_some(error)),
        }
    }
    if !errors.is_empty() {
        errors.truncate(MAX_ERRORS);
        return Err(Errors(errors));
    }
    settle_subfolders(&mut units, &named);
    originals.extend(install(&mut units, &owners.into_keys().collect(), options, namer));
    let top = paths.first().map(|it| namer.original(&real(it)));
    Ok((top.unwrap_or_default(), units, originals))
}

/// Argo CD passes over an Application's subfolders unless told otherwise, and an ApplicationSet may
/// apply any folder.
fn settle_subfolders(units: &mut [Unit], named: &HashSet<PathBuf>) {
    if units.iter().any(|it| it.source.text.contains("kind: ApplicationSet")) {
        units.iter_mut().for_each(|it| it.is_stray &= it.role == Role::File);
        return;
    }
    let deployers = Deployers::of(&Vec::from_iter(&*units));
    for deployer in deployers.all.iter().filter(|it| it.takes == Takes::Files) {
        for (at, unit) in units.iter_mut().enumerate().filter(|it| it.1.role == Role::File) {
            unit.is_stray |= at != deployer.holder
                && unit.folder.parent().is_some_and(|it| it.starts_with(&deployer.folder))
                && !named.contains(&unit.path);
        }
    }
}

fn roots(files: &[Found], options: &Options, namer: Namer<'_>) -> BTreeMap<PathBuf, Root> {
    let folders = files.iter().filter(|it| it.is_kustomization() || it.is_chart());
    let root = |folder: PathBuf| {
        let root = match file_in(&folder) {
            Some(_) if !folder.join(CHART).exists() => {
                Root::Kustomization(Plan::of(&folder, options, namer))
            }
            _ => Root::Chart(Chart::read(&folder, namer)),
        };
        (folder, root)
    };
    folders.map(|it| folder_of(&it.path)).map(root).collect()
}

/// Removes those that are only a part of another, and returns the files that kustomizations name.
fn keep_outermost(roots: &mut BTreeMap<PathBuf, Root>) -> HashSet<PathBuf> {
    let (mut files, mut parts, mut holders) = (HashSet::new(), HashSet::new(), HashSet::new());
    for (folder, root) in roots.iter() {
        match root {
            Root::Kustomization(plan) => {
                files.extend(plan.files.iter().map(|it| real(it)));
                parts.extend(
                    plan.layers.iter().map(|it| it.folder.clone()).filter(|it| it != folder),
                );
                parts.extend(plan.is_component().then(|| folder.clone()));
                holders.extend(plan.charts.iter().filter(|it| !folder.starts_with(it)).cloned());
            }
            Root::Chart(chart) => {
                holders.insert(folder.clone());
                parts.extend(
                    chart.iter().flat_map(Chart::local_dependencies).filter(|it| it != folder),
                );
                parts.extend(chart.as_ref().is_ok_and(Chart::is_library).then(|| folder.clone()));
            }
        }
    }
    roots.retain(|folder, root| {
        let is_held = folder.ancestors().skip(1).any(|it| {
            holders.contains(it)
                && (matches!(root, Root::Chart(_)) || folder.starts_with(it.join("templates")))
        });
        !parts.contains(folder) && !is_held
    });
    files
}
