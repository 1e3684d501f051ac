//! Sorts the files below some paths into plain ones, kustomizations and charts, and renders those.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use weir_model::Location;

use super::helm::Chart;
use super::kustomization::{Plan, file_in};
use super::kustomize;
use super::options::Options;
use super::paths::{Checkout, Namer, absolute, folder_of, real};
use super::tool::Rendered;
use super::unit::{Role, Unit};
use crate::files::Source;
use crate::files::contents::MAX_ERRORS;
use crate::files::walk::{CHART, Found, walk_except};
use crate::syntax::digest;
use crate::{Cause, Errors, Omission, Problem};

/// What is rendered.
enum Root {
    Kustomization(Plan),
    Chart(Result<Chart, Problem>),
}

/// The units in the order of their files, and the texts that the rendered ones were made from.
pub(super) fn discover(
    paths: &[PathBuf],
    options: &Options,
    checkout: Option<&Checkout>,
) -> Result<(Vec<Unit>, Vec<Source>), Errors> {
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
    let mut rendered = render_all(&roots, options, namer);
    let named = HashSet::<_>::from_iter(paths.iter().map(|it| real(it)));

    let (mut units, mut originals) = (Vec::new(), Vec::new());
    for found in &listing.files {
        let folder = folder_of(&found.path);
        let unit = |source, role, left_out| Unit {
            source,
            role,
            original: namer.original(&folder),
            folder: folder.clone(),
            left_out,
        };
        if found.is_kustomization() || found.is_chart() {
            let (Some(result), Some(root)) = (rendered.remove(&folder), roots.get(&folder)) else {
                continue;
            };
            let role =
                if matches!(root, Root::Chart(_)) { Role::Chart } else { Role::Kustomization };
            let (name, own) =
                (namer.name(&folder), Location::new(namer.name(&real(&found.path)), 1));
            match result {
                Ok(Rendered { text, places, originals: texts, left_out }) => {
                    originals.extend(texts);
                    let source = Source { places: Some(places.into()), ..Source::new(&name, text) };
                    units.push(unit(source, role, left_out));
                }
                Err(problem) if found.named || named.contains(&folder) => {
                    let message = format!("cannot render {name}: {}", problem.message);
                    errors.push(Problem { message, ..problem });
                }
                Err(problem) => {
                    let help = problem
                        .help
                        .as_deref()
                        .unwrap_or("mend it, or leave it out with --exclude");
                    let message = format!("it cannot be rendered: {}", problem.message);
                    let omission = Omission::new(Cause::Unrendered, &name, &message, help);
                    let omission =
                        omission.at(problem.location.or(&own).clone(), contents(&folder, root));
                    units.push(unit(Source::new(&name, String::new()), Role::File, vec![omission]));
                }
            }
            continue;
        }
        let chart = folder.ancestors().find(|it| owners.get(*it) == Some(&true));
        let role = match (chart, folder.ancestors().find(|it| owners.contains_key(*it))) {
            _ if found.named => Role::File,
            _ if used.contains(&real(&found.path)) => continue,
            (Some(chart), _) if folder.starts_with(chart.join("templates")) => continue,
            (Some(_), _) => Role::BesideChart,
            (None, Some(owner)) => Role::Unlisted(owner.into()),
            (None, None) => Role::File,
        };
        match Source::read(found) {
            Ok(mut source) => {
                if checkout.is_some() {
                    source.name = namer.name(&absolute(&found.path));
                }
                units.push(unit(source, role, Vec::new()));
            }
            Err(error) if role == Role::File => errors.push(error),
            Err(_) => {}
        }
    }
    errors.truncate(MAX_ERRORS);
    if errors.is_empty() { Ok((units, originals)) } else { Err(Errors(errors)) }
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

fn render_all(
    roots: &BTreeMap<PathBuf, Root>,
    options: &Options,
    namer: Namer<'_>,
) -> BTreeMap<PathBuf, Result<Rendered, Problem>> {
    let render = |&(folder, root): &(&PathBuf, &Root)| {
        let rendered = match root {
            Root::Kustomization(plan) => kustomize::render(folder, plan, options, namer),
            Root::Chart(Ok(chart)) => chart.render(options, namer),
            Root::Chart(Err(problem)) => Err(problem.clone()),
        };
        (folder.clone(), rendered)
    };
    let all = Vec::from_iter(roots);
    let share = all.len().div_ceil(std::thread::available_parallelism().map_or(1, usize::from));
    std::thread::scope(|scope| {
        let work = |part| scope.spawn(move || Vec::from_iter(<[_]>::iter(part).map(render)));
        let threads = Vec::from_iter(all.chunks(share.max(1)).map(work));
        threads
            .into_iter()
            .flat_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// A digest of the files that it would have been rendered from.
fn contents(folder: &Path, root: &Root) -> u64 {
    let own = walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().flatten();
    let mut paths = Vec::from_iter(own.map(walkdir::DirEntry::into_path));
    if let Root::Kustomization(plan) = root {
        paths.extend(plan.layers.iter().map(|it| it.source.found.path.clone()));
        paths.extend(plan.files.iter().cloned());
    }
    let files = paths.iter().filter(|it| it.is_file());
    digest(Vec::from_iter(files.map(|it| digest(std::fs::read(it).ok()))))
}
