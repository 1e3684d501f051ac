//! What a kustomization draws on, and a version of it that fetches nothing and runs no plugin.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use weir_model::Location;

use super::options::Options;
use super::paths::{Namer, absolute, real, relative};
use crate::files::Source;
use crate::files::walk::{Found, KUSTOMIZATIONS};
use crate::syntax::{Body, Doc};
use crate::{Cause, Omission, Problem, Scope};

const MAX_DEPTH: usize = 100;
/// The fields whose strings kustomize loads, from a file or from a URL. It ignores their case.
const LOADED: &[&str] = &[
    "crds",
    "configurations",
    "patchesstrategicmerge",
    "path",
    "paths",
    "files",
    "envs",
    "env",
    "targetfilepath",
    "valuesfile",
    "additionalvaluesfiles",
];

/// A kustomization with all its bases and components.
#[derive(Default)]
pub(super) struct Plan {
    /// In the order in which they are applied, so the last is the one that was asked for.
    pub layers: Vec<Layer>,
    /// Every other file that they name.
    pub files: BTreeSet<PathBuf>,
    /// Those that a Secret is made from and that are missing, as they are when git ignores them.
    pub blanks: Vec<PathBuf>,
    /// The folders of the charts that they inflate.
    pub charts: Vec<PathBuf>,
    pub left_out: Vec<Omission>,
    pub failure: Option<Problem>,
}

/// One kustomization file.
pub(super) struct Layer {
    pub folder: PathBuf,
    pub source: Source,
    pub written: Doc,
    /// What kustomize is given in its place.
    pub safe: Map<String, Value>,
}

impl Plan {
    pub fn of(folder: &Path, options: &Options, namer: Namer<'_>) -> Self {
        Self::made(options, namer, |planner| planner.layer(folder))
    }

    /// For a kustomization that is in no file.
    pub fn written(
        folder: &Path,
        source: Source,
        written: Doc,
        options: &Options,
        namer: Namer<'_>,
    ) -> Self {
        Self::made(options, namer, |planner| planner.add(folder, source, written))
    }

    fn made(
        options: &Options,
        namer: Namer<'_>,
        start: impl FnOnce(&mut Planner<'_>) -> Result<(), Problem>,
    ) -> Self {
        let mut planner =
            Planner { options, namer, plan: Self::default(), open: BTreeMap::new(), depth: 0 };
        let failure = start(&mut planner).err();
        Self { failure, ..planner.plan }
    }

    pub fn is_component(&self) -> bool {
        let kind = self.layers.last().and_then(|it| it.written.text_at("kind"));
        self.failure.is_none() && kind == Some("Component")
    }
}

pub(super) fn file_in(folder: &Path) -> Option<PathBuf> {
    KUSTOMIZATIONS.iter().map(|name| folder.join(name)).find(|path| path.is_file())
}

pub(super) fn read(path: &Path, namer: Namer<'_>) -> Result<Source, Problem> {
    let mut source = Source::read(&Found { path: path.into(), named: true })?;
    source.name = namer.name(path);
    Ok(source)
}

struct Planner<'a> {
    options: &'a Options,
    namer: Namer<'a>,
    plan: Plan,
    /// Each folder that has been met, and whether it is still being read.
    open: BTreeMap<PathBuf, bool>,
    depth: usize,
}

impl Planner<'_> {
    fn layer(&mut self, folder: &Path) -> Result<(), Problem> {
        let name = self.namer.name(folder);
        match self.open.get(folder) {
            Some(false) => return Ok(()),
            None if self.depth < MAX_DEPTH => self.open.insert(folder.into(), true),
            _ => {
                return Err(Problem::new(format!(
                    "{name} is among its own bases, or has over {MAX_DEPTH} levels of them"
                )));
            }
        };
        let path = file_in(folder)
            .ok_or_else(|| Problem::new(format!("{name} has no kustomization.yaml")))?;
        let source = read(&path, self.namer)?;
        let docs = Doc::parse(&source.text).map_err(|it| source.problem(it))?;
        let written = docs.into_iter().next().filter(|it| matches!(it.body, Body::Map(_)));
        let written = written
            .ok_or_else(|| Problem::new(format!("{} holds no kustomization", source.name)))?;
        self.add(folder, source, written)
    }

    fn add(&mut self, folder: &Path, source: Source, written: Doc) -> Result<(), Problem> {
        let mut layer = Layer { folder: folder.into(), source, written, safe: Map::new() };
        self.depth += 1;
        let mut safe = Map::new();
        for (key, value) in layer.written.entries() {
            let field = key.to_lowercase();
            let mut entry = |it| self.entry(&layer, &field, it).transpose();
            let kept = match &value.body {
                Body::List(items) => {
                    Some(items.iter().filter_map(entry).collect::<Result<_, _>>()?)
                }
                _ if layer.written.get(key).is_none() => None,
                _ => entry(value).transpose()?,
            };
            safe.extend(kept.map(|it| (key.clone(), it)));
        }
        layer.safe = safe;
        self.depth -= 1;
        self.open.insert(folder.into(), false);
        self.plan.layers.push(layer);
        Ok(())
    }

    /// What stands for one entry of a field, if anything does.
    fn entry(&mut self, layer: &Layer, field: &str, entry: &Doc) -> Result<Option<Value>, Problem> {
        let text = entry.text().unwrap_or_default();
        let is_plugin_list = matches!(field, "generators" | "transformers" | "validators");
        let is_path = matches!(field, "resources" | "bases" | "components")
            || is_plugin_list && !text.contains('\n');
        let path = absolute(&layer.folder.join(text));
        if matches!(field, "helmcharts" | "helmchartinflationgenerator") {
            let home = layer.written.text_at("helmGlobals.chartHome").unwrap_or("charts");
            self.plan.charts.push(real(&layer.folder.join(home)));
            if !self.options.fetch {
                let name = entry.text_at("name").or(entry.text_at("chartName")).unwrap_or_default();
                let namespace = entry.text_at("namespace").or(layer.written.text_at("namespace"));
                let scope = namespace.map_or(Scope::Everywhere, Scope::namespace);
                self.leave_out(layer, entry, Cause::Remote, &format!("the chart {name}"), scope);
                return Ok(None);
            }
        }
        if is_path && is_remote(text) && !path.exists() {
            if !self.options.fetch {
                self.leave_out(layer, entry, Cause::Remote, text, Scope::Everywhere);
            }
            return Ok(self.options.fetch.then(|| entry.json()));
        }
        let mut configs = if is_plugin_list && !is_path { Doc::objects(text) } else { Vec::new() };
        if is_path && path.is_dir() {
            self.layer(&real(&path))?;
            if is_plugin_list {
                let Some(found) = self.plain_configs(&real(&path)) else {
                    if self.options.plugins && self.options.fetch {
                        return Ok(Some(entry.json()));
                    }
                    let cause = if self.options.plugins { Cause::Remote } else { Cause::Plugin };
                    self.leave_out(layer, entry, cause, text, Scope::Everywhere);
                    return Ok(None);
                };
                configs = found;
            }
        } else if is_path {
            self.plan.files.insert(path.clone());
            if is_plugin_list {
                configs = self.objects(&path);
            }
        }
        let foreign = configs.iter().find(|it| !is_builtin(it));
        if let Some(config) = foreign.filter(|_| !self.options.plugins) {
            let kind = config.text_at("kind").unwrap_or_default();
            // A validator changes nothing, and KSOPS makes Secrets.
            let scope = if field == "validators" || kind == "ksops" {
                Scope::Nowhere
            } else {
                Scope::Everywhere
            };
            self.leave_out(layer, entry, Cause::Plugin, &format!("the plugin {kind}"), scope);
            return Ok(None);
        }
        let mut loads = loaded(field, entry);
        loads.extend(configs.iter().flat_map(|it| loaded("", it)));
        let inflates =
            configs.iter().any(|it| it.text_at("kind") == Some("HelmChartInflationGenerator"));
        let remote =
            loads.iter().copied().find(|it| it.contains("://")).or(inflates.then_some(text));
        if let Some(remote) = remote.filter(|_| !self.options.fetch) {
            self.leave_out(layer, entry, Cause::Remote, remote, Scope::Everywhere);
            return Ok(None);
        }
        // A generator's file may be written `KEY=PATH`.
        let names = loads.iter().flat_map(|it| [*it, it.split_once('=').map_or(*it, |it| it.1)]);
        let paths =
            names.filter(|it| !it.starts_with('/')).map(|it| absolute(&layer.folder.join(it)));
        self.plan.files.extend(paths.filter(|path| path.is_file()));
        if field == "secretgenerator" {
            let names = loads.iter().map(|it| it.split_once('=').map_or(*it, |it| it.1));
            let paths = names.map(|it| absolute(&layer.folder.join(it)));
            self.plan.blanks.extend(paths.filter(|path| !path.exists()));
        }
        if !is_path || entry.text().is_none() {
            return Ok(Some(entry.json()));
        }
        // With `./` before it, no path can be taken for a git URL.
        let path = if path.is_dir() { real(&path) } else { path };
        Ok(Some(format!("./{}", relative(&layer.folder, &path).display()).into()))
    }

    /// The plugins that a folder configures, if it only lists files. Otherwise its patches could
    /// make anything of them.
    fn plain_configs(&self, folder: &Path) -> Option<Vec<Doc>> {
        let written = &self.plan.layers.iter().find(|it| it.folder == folder)?.written;
        let is_plain = |key: &str| matches!(key, "apiVersion" | "kind" | "resources");
        let paths = written.items_at("resources").iter().filter_map(Doc::text);
        let paths = Vec::from_iter(paths.map(|it| folder.join(it)));
        (written.entries().iter().all(|it| is_plain(&it.0)) && paths.iter().all(|it| it.is_file()))
            .then(|| paths.iter().flat_map(|it| self.objects(it)).collect())
    }

    fn objects(&self, path: &Path) -> Vec<Doc> {
        read(path, self.namer).map_or(Vec::new(), |it| Doc::objects(&it.text))
    }

    fn leave_out(&mut self, layer: &Layer, entry: &Doc, cause: Cause, subject: &str, scope: Scope) {
        let (message, help) = match cause {
            Cause::Plugin => ("weir runs no plugin unless asked", "pass --enable-plugins"),
            _ => ("weir fetches nothing unless asked", "pass --fetch"),
        };
        // Its values or its configuration may be in files of their own.
        let names = loaded("path", entry).into_iter().map(|it| absolute(&layer.folder.join(it)));
        let files = Vec::from_iter(names.filter(|it| it.is_file()));
        let contents = Vec::from_iter(files.iter().map(|it| std::fs::read(it).ok()));
        self.plan.files.extend(files);
        let digest = crate::syntax::digest((entry.digest, contents));
        let place = Location::new(layer.source.name.clone(), entry.line);
        self.plan
            .left_out
            .push(Omission::new(cause, subject, message, help).within(scope).at(place, digest));
    }
}

/// The strings of a field that name a file. One with several lines is the content itself.
fn loaded<'d>(field: &'d str, doc: &'d Doc) -> Vec<&'d str> {
    let mut names = Vec::new();
    if !matches!(field, "commonlabels" | "commonannotations" | "labels" | "metadata") {
        doc.visit(field, &mut |key, it| {
            if LOADED.iter().any(|it| it.eq_ignore_ascii_case(key)) {
                names.extend(it.text().filter(|it| !it.contains('\n')));
            }
        });
    }
    names
}

fn is_remote(text: &str) -> bool {
    let text = text.to_lowercase();
    let host = text.split('/').next().unwrap_or_default();
    text.contains("://") || host.contains(['@', ':']) || host == "github.com"
}

fn is_builtin(config: &Doc) -> bool {
    config.text_at("apiVersion") == Some("builtin")
}
