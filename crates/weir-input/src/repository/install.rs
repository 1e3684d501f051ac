//! Renders folders as their deployers would: with their patches, or a chart with their values.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::deployer::{Deployer, Release, Takes, Work};
use super::gitops::Deployers;
use super::helm::Chart;
use super::kustomization::Plan;
use super::kustomize;
use super::options::Options;
use super::paths::{Namer, real};
use super::tool::{self, Rendered, cannot_stage};
use super::unit::{Install, Role, Unit};
use crate::Problem;
use crate::files::Source;
use crate::files::contents::Settings;
use crate::files::walk::is_template_name;
use crate::syntax::{Body, Doc, Scalar, digest};

/// Deployers may install each other without end. Those past a limit stay left out.
const MAX_ROUNDS: usize = 10;
const MAX_INSTALLS: usize = 2000;

/// Settles which units are strays, and puts what deployers make of a folder in its place. Returns
/// the texts that those were made from. `roots` are the input's kustomizations and charts.
pub(super) fn install(
    units: &mut Vec<Unit>,
    roots: &HashSet<PathBuf>,
    options: &Options,
    namer: Namer<'_>,
) -> Vec<Source> {
    let (mut originals, mut done) = (Vec::new(), HashSet::new());
    for _ in 0..MAX_ROUNDS {
        let deployers = adopt_strays(units);
        let covered = |it: &Deployer| {
            Vec::from_iter(units.iter().positions(|unit| unit.install.is_none() && it.covers(unit)))
        };
        let needs_its_own = |it: &&Deployer| {
            let (holder, covered) = (&units[it.holder], covered(it));
            let is_due = match it.work {
                // It is also another's base, or is applied in several namespaces.
                Work::Nothing => {
                    covered.is_empty() || !covered.iter().all(|&at| deployers.agree(at))
                }
                Work::Kustomize(_) => true,
                Work::Helm(_) => it.namespace.is_some() || deployers.agree(it.holder),
                Work::Unknown(_) => false,
            };
            is_due
                && (roots.contains(&it.folder) || !covered.is_empty())
                && !done.contains(&it.id)
                && !(holder.install.is_some() && it.covers(holder))
        };
        let due = Vec::from_iter(deployers.all.iter().filter(needs_its_own));
        // One that is about to be patched itself waits for that.
        let waits = |it: &Deployer| {
            let holder = &units[it.holder];
            let replaces = |other: &&Deployer| other.covers(holder);
            holder.install.is_none() && !it.covers(holder) && due.iter().any(replaces)
        };
        let now = due.iter().copied().filter(|it| !waits(it));
        let now = Vec::from_iter(now.take(MAX_INSTALLS - done.len()));
        if now.is_empty() {
            break;
        }
        let made = tool::in_parallel(&now, |it| {
            let inputs = Vec::from_iter(covered(it).into_iter().filter(|&at| is_input(&units[at])));
            let parts = Vec::from_iter(inputs.iter().map(|&at| &units[at]));
            (render(it, &units[it.holder], &parts, &deployers, options, namer), inputs)
        });
        done.extend(now.iter().map(|it| it.id.clone()));
        let mut replaced = HashSet::new();
        for ((unit, texts), inputs) in made {
            replaced.extend(inputs.into_iter().filter(|_| unit.is_rendered()));
            originals.extend(texts);
            units.push(unit);
        }
        // Another deployer may still take the folder as it is.
        let deployers = Deployers::of(&Vec::from_iter(&*units));
        for at in replaced.into_iter().filter(|&at| deployers.of_unit[at].is_empty()).sorted().rev()
        {
            originals.push(units.remove(at).source);
        }
    }
    originals
}

/// What a deployer applies is no stray, and may hold more deployers.
fn adopt_strays(units: &mut [Unit]) -> Deployers {
    loop {
        let deployers = Deployers::of(&Vec::from_iter(&*units));
        let is_adopted =
            |unit: &&mut Unit| unit.is_stray && deployers.all.iter().any(|it| it.covers(unit));
        if units.iter_mut().filter(is_adopted).map(|it| it.is_stray = false).count() == 0 {
            return deployers;
        }
    }
}

/// Whether kustomize can be given it.
fn is_input(unit: &Unit) -> bool {
    let is_object = |it: &Doc| it.get("kind").and(it.at("metadata.name")).is_some();
    unit.role != Role::File
        || !is_template_name(&unit.path) && Doc::objects(&unit.source.text).iter().any(is_object)
}

fn render(
    deployer: &Deployer,
    holder: &Unit,
    parts: &[&Unit],
    deployers: &Deployers,
    options: &Options,
    namer: Namer<'_>,
) -> (Unit, Vec<Source>) {
    let beside = if holder.role == Role::File {
        namer.original(&holder.folder)
    } else {
        holder.path.clone()
    };
    let path = beside.join(deployer.name().replace('/', "-"));
    let source = Source::new(&namer.name(&path), String::new());
    let (role, namespace, result) = match &deployer.work {
        Work::Helm(release) => {
            let outer =
                deployers.settings(deployer.holder, holder, Settings::new(&options.namespace));
            let own = deployer
                .object
                .text_at("metadata.namespace")
                .filter(|_| !outer.overrides_namespace);
            let target = deployer.namespace.as_ref().map(|it| &*it.0);
            let namespace = target.or(own).unwrap_or(&outer.namespace).to_owned();
            let result = chart(&deployer.folder, release, &namespace, options, namer);
            (Role::Chart, Some(namespace), result)
        }
        Work::Kustomize(fields) => {
            (Role::Kustomization, None, overlay(deployer, fields, holder, parts, options, namer))
        }
        Work::Nothing | Work::Unknown(_) => {
            (Role::Kustomization, None, overlay(deployer, &[], holder, parts, options, namer))
        }
    };
    let mut unit = Unit::new(source, role, &deployer.folder, path);
    unit.install = Some(Install { by: deployer.id.clone(), namespace });
    unit.parts = parts.iter().flat_map(|it| it.parts.iter().chain([&it.path])).cloned().collect();
    let texts = match result {
        Ok(rendered) => unit.fill(rendered),
        Err(problem) => {
            let content = digest((deployer.object.digest, tool::contents(&deployer.folder, [])));
            unit.fail(tool::unrendered(&unit.source.name, &problem, &deployer.location, content));
            Vec::new()
        }
    };
    (unit, texts)
}

fn chart(
    folder: &Path,
    release: &Release,
    namespace: &str,
    options: &Options,
    namer: Namer<'_>,
) -> Result<Rendered, Problem> {
    let inline = tempfile::NamedTempFile::new().map_err(cannot_stage)?;
    std::fs::write(&inline, &release.values).map_err(cannot_stage)?;
    let options = Options {
        namespace: namespace.into(),
        release_name: Some(release.name.clone()),
        values: [&release.files[..], &[inline.path().into()], &options.values].concat(),
        set: [&release.set[..], &options.set].concat(),
        ..options.clone()
    };
    Chart::read(folder, namer)?.render(&options, namer)
}

/// Renders a kustomization beside the folder, which has the deployer's fields at their own lines.
fn overlay(
    deployer: &Deployer,
    fields: &[(String, Doc)],
    holder: &Unit,
    parts: &[&Unit],
    options: &Options,
    namer: Namer<'_>,
) -> Result<Rendered, Problem> {
    let line = deployer.object.line;
    let list = |paths: Vec<PathBuf>| {
        let text = |it: &PathBuf| Body::Scalar(it.to_string_lossy().into(), Scalar::Text);
        Doc::new(line, Body::List(paths.iter().map(|it| Doc::new(line, text(it))).collect()))
    };
    let path = |it: &&Unit| {
        if it.role == Role::File { real(&it.source.found.path) } else { it.folder.clone() }
    };
    let resources = match deployer.takes {
        Takes::Rendering => vec![deployer.folder.clone()],
        Takes::Files | Takes::Tree => parts.iter().map(path).collect(),
    };
    let mut fields = fields.to_vec();
    for (_, value) in fields.iter_mut().filter(|it| it.0 == "components") {
        let names = value.items().iter().filter_map(Doc::text);
        *value = list(
            names
                .map(|it| if it.contains("://") { it.into() } else { deployer.folder.join(it) })
                .collect(),
        );
    }
    fields.push(("resources".into(), list(resources)));

    let folder = deployer.folder.with_file_name(".weir-overlay");
    let mut source = Source::new(&holder.source.name, holder.source.text.clone());
    source.found.path = folder.join("kustomization.yaml");
    let mut plan =
        Plan::written(&folder, source, Doc::new(line, Body::Map(fields)), options, namer);
    // The controllers write these into the folder's own kustomization, in place of what it has.
    if let [below @ .., top] = &mut plan.layers[..]
        && let Some(own) = below.iter_mut().find(|it| it.folder == deployer.folder)
    {
        own.safe.retain(|key, _| !(key.starts_with("name") && top.safe.contains_key(key)));
    }
    let mut rendered = kustomize::render(&folder, &plan, options, namer)?;
    rendered.places.fallback = deployer.location.clone();
    for place in
        rendered.places.all().chain(rendered.left_out.iter_mut().map(|it| &mut it.location))
    {
        if let Some(line) = place.line().filter(|_| place.file() == Some(&holder.source.name)) {
            *place = holder.source.locate(line, false);
        }
    }
    Ok(rendered)
}
