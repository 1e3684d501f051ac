//! Renders a kustomization with `kubectl kustomize`, from a copy in a temporary folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use serde_json::{Value, json};
use weir_model::Location;

use super::kustomization::{Plan, read};
use super::options::Options;
use super::origins;
use super::paths::{Namer, entries};
use super::tool::{self, Rendered, cannot_stage};
use crate::Problem;
use crate::files::Source;
use crate::files::walk::has_manifest_name;
use crate::places::Places;

const CURE: &str = "install kubectl 1.27 or later (https://kubernetes.io/docs/tasks/tools), which renders kustomizations";

pub(super) fn render(
    folder: &Path,
    plan: &Plan,
    options: &Options,
    namer: Namer<'_>,
) -> Result<Rendered, Problem> {
    plan.failure.clone().map_or(Ok(()), Err)?;
    let mut sources = BTreeMap::new();
    for path in plan.files.iter().filter(|it| has_manifest_name(it) && it.is_file()) {
        sources.extend(read(path, namer).ok().map(|it| (path.clone(), it)));
    }
    let scratch = tempfile::tempdir().map_err(cannot_stage)?;
    stage(plan, &sources, options, scratch.path()).map_err(cannot_stage)?;

    let mut command = Command::new("kubectl");
    // Flux lets a kustomization name files outside its folder.
    command.args(["kustomize", "--load-restrictor=LoadRestrictionsNone"]);
    command.args(options.fetch.then_some("--enable-helm"));
    command.args(options.plugins.then_some("--enable-alpha-plugins"));
    command.arg(within(scratch.path(), folder));
    // A patch fails if its object is in what was left out.
    let text =
        tool::run(&mut command, CURE, (scratch.path(), "")).map_err(|problem| {
            match plan.left_out.first().filter(|_| problem.help.is_none()) {
                Some(it) => problem.help(format!("it may need {}; {}", it.subject, it.help)),
                None => problem,
            }
        })?;

    let own = plan.layers.last().map(|it| Location::new(it.source.name.clone(), 1));
    let mut places = Places::new(own.unwrap_or_default());
    origins::trace(&text, folder, plan, &sources, &mut places);
    let layers = plan.layers.iter().map(|it| Source::new(&it.source.name, it.source.text.clone()));
    let originals = layers.chain(sources.into_values()).collect();
    Ok(Rendered { text, places, originals, left_out: plan.left_out.clone() })
}

fn within(scratch: &Path, path: &Path) -> PathBuf {
    scratch.join(path.strip_prefix("/").unwrap_or(path))
}

fn stage(
    plan: &Plan,
    sources: &BTreeMap<PathBuf, Source>,
    options: &Options,
    scratch: &Path,
) -> io::Result<()> {
    let place = |path: &Path| {
        let copy = within(scratch, path);
        copy.parent().map_or(Ok(()), fs::create_dir_all).map(|()| copy)
    };
    // A kustomization file that is named as a resource must not replace its safe version.
    for path in plan.files.iter().filter(|it| it.is_file()) {
        let text = sources.get(path).map(|it| it.text.clone().into_bytes());
        fs::write(place(path)?, text.map_or_else(|| fs::read(path), Ok)?)?;
    }
    for path in &plan.blanks {
        fs::write(place(path)?, "")?;
    }
    for (at, layer) in plan.layers.iter().enumerate() {
        let mut safe = layer.safe.clone();
        // The first keeps kustomize from calling it empty, once what is remote has gone.
        safe.entry("metadata").or_insert(json!({"name": "layer"}));
        if at + 1 == plan.layers.len() {
            safe.insert("buildMetadata".into(), json!(["originAnnotations"]));
        }
        fs::write(place(&layer.source.found.path)?, Value::Object(safe).to_string())?;
    }
    // Nobody can tell which files a chart or a plugin will open.
    for layer in plan.layers.iter().filter(|_| options.fetch || options.plugins) {
        let beside = entries(&layer.folder);
        for path in beside.chain(plan.charts.iter().cloned()).filter(|it| it.exists()) {
            if !within(scratch, &path).exists() {
                std::os::unix::fs::symlink(&path, place(&path)?)?;
            }
        }
    }
    Ok(())
}
