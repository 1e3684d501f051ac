//! Renders a chart with `helm template`, with a stub for each dependency that would be fetched.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use serde_json::json;
use walkdir::WalkDir;
use weir_model::Location;

use super::kustomization::read;
use super::options::Options;
use super::paths::{Namer, entries, real};
use super::template_lines;
use super::tool::{self, Rendered, cannot_stage};
use crate::decode::unread::group;
use crate::decode::{KINDS, KindRow};
use crate::files::Source;
use crate::files::walk::CHART;
use crate::places::Places;
use crate::syntax::{Doc, digest};
use crate::{Cause, Omission, Problem, Scope};

const CURE: &str =
    "install Helm 3.16 or later (https://helm.sh/docs/intro/install), which renders charts";
/// A stub's one template. Helm decides by the values whether the dependency is on, and so prints it.
const STUB: &str = "templates/not-fetched.yaml";

/// A chart's folder, and what its `Chart.yaml` says.
pub(super) struct Chart {
    pub folder: PathBuf,
    source: Source,
    written: Doc,
}

impl Chart {
    pub fn read(folder: &Path, namer: Namer<'_>) -> Result<Self, Problem> {
        let source = read(&folder.join(CHART), namer)?;
        let written = Doc::parse(&source.text).map_err(|it| source.problem(it))?.into_iter().next();
        let written = written.ok_or_else(|| Problem::new(format!("{} is empty", source.name)))?;
        Ok(Self { folder: folder.into(), source, written })
    }

    pub fn is_library(&self) -> bool {
        self.written.text_at("type") == Some("library")
    }

    /// The folders of the charts that it takes from the same repository.
    pub fn local_dependencies(&self) -> impl Iterator<Item = PathBuf> {
        self.written.items_at("dependencies").iter().filter_map(|it| self.local(it))
    }

    fn local(&self, dependency: &Doc) -> Option<PathBuf> {
        Some(real(&self.folder.join(dependency.text_at("repository")?.strip_prefix("file://")?)))
    }

    fn has(&self, name: &str) -> bool {
        let is_packed = |path: PathBuf| {
            let file = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let version = file.strip_prefix(name).and_then(|it| it.strip_prefix('-'));
            version.is_some_and(|it| {
                it.trim_start_matches('v').starts_with(|c: char| c.is_ascii_digit())
            })
        };
        subchart(&self.folder, name).is_some()
            || entries(&self.folder.join("charts")).any(is_packed)
    }

    pub fn render(&self, options: &Options, namer: Namer<'_>) -> Result<Rendered, Problem> {
        let scratch = tempfile::tempdir().map_err(cannot_stage)?;
        let copy = scratch.path().join("chart");
        let missing = self.stage(&copy, options.fetch, namer, 0).map_err(cannot_stage)?;
        let values = Vec::from_iter(options.values.iter().map(|it| namer.in_revision(it)));

        let mut command = Command::new("helm");
        command.args(["template", "--skip-tests", "--namespace", &options.namespace]);
        // Without a cluster, Helm's `.Capabilities` has the built-in groups but not their kinds.
        let (built_in, custom): (Vec<_>, Vec<_>) = KINDS.iter().partition(|it| {
            ["", "apps", "batch", "discovery.k8s.io", "networking.k8s.io"]
                .contains(&group(it.api_version))
        });
        command.args(capabilities(&built_in));
        command.args(options.api_versions.iter().flat_map(|it| ["--api-versions", it]));
        command.args(values.iter().flat_map(|it| ["--values".as_ref(), it.as_os_str()]));
        command.args(options.set.iter().flat_map(|it| ["--set", it]));
        if options.fetch {
            command.args((!missing.is_empty()).then_some("--dependency-update"));
        } else if may_fetch_schemas(&copy) {
            command.arg("--skip-schema-validation");
        }
        if !options.plugins {
            command.env("HELM_PLUGINS", scratch.path().join("plugins"));
        }
        let name = namer.name(&self.folder);
        let run = |kinds: &[&KindRow]| {
            let mut helm = Command::new(command.get_program());
            helm.envs(command.get_envs().filter_map(|(key, value)| Some((key, value?))));
            helm.args(command.get_args()).args(capabilities(kinds));
            tool::run(helm.arg("--").args(&options.release_name).arg(&copy), CURE, (&copy, &name))
        };
        let failed = |problem: Problem| match missing.is_empty()
            || options.fetch
            || problem.help.is_some()
        {
            true => problem,
            false => problem
                .help("its dependencies are missing; run `helm dependency build`, or pass --fetch"),
        };
        let text = run(&[]).map_err(failed)?;

        let mut places = Places::new(Location::new(self.source.name.clone(), 1));
        let originals = self.trace(&text, &copy, namer, &mut places);
        let mut left_out = Vec::new();
        // Only the user can say which CRDs the cluster has.
        if options.api_versions.is_empty()
            && let Ok(with_crds) = run(&custom)
        {
            left_out.extend(self.gated(&name, &custom, [&text, &with_crds]));
        }
        for (dependency, place) in missing {
            let name =
                dependency.text_at("alias").or(dependency.text_at("name")).unwrap_or_default();
            if text.contains(&format!("/charts/{name}/{STUB}")) {
                let help = "run `helm dependency build`, or pass --fetch";
                let omission = Omission::new(
                    Cause::Remote,
                    &format!("the chart {name}"),
                    "weir fetches nothing unless asked",
                    help,
                );
                // What it renders depends on its part of the values.
                let files =
                    [self.folder.join("values.yaml")].into_iter().chain(values.iter().cloned());
                let docs =
                    files.flat_map(|it| Doc::objects(&fs::read_to_string(it).unwrap_or_default()));
                let given = Vec::from_iter(
                    docs.map(|doc| [name, "global"].map(|it| doc.get(it).map(|it| it.digest))),
                );
                let omission = omission.within(Scope::namespace(&options.namespace));
                left_out.push(omission.at(place, digest((dependency.digest, given))));
            }
        }
        Ok(Rendered { text, places, originals, left_out })
    }

    /// The objects of the `custom` kinds that it renders only where the cluster has their CRDs.
    fn gated(&self, name: &str, custom: &[&KindRow], texts: [&str; 2]) -> Option<Omission> {
        let is_custom =
            |doc: &Doc| custom.iter().any(|it| doc.text_at("apiVersion") == Some(it.api_version));
        let [without, mut gated] =
            texts.map(|text| Vec::from_iter(Doc::objects(text).into_iter().filter(is_custom)));
        gated.get(without.len())?;
        let known = HashSet::<_>::from_iter(without.iter().map(|it| it.digest));
        gated.retain(|it| !known.contains(&it.digest));
        let (version, kind) = (gated.first()?.text_at("apiVersion")?, gated[0].text_at("kind")?);
        let message = format!("it renders a {kind} only if the cluster serves that kind");
        let help = format!("if the cluster does, pass --api-versions {version},{version}/{kind}");
        let content = digest(Vec::from_iter(gated.iter().map(|it| it.digest)));
        let omission = Omission::new(Cause::Capability, name, &message, &help);
        Some(omission.at(Location::new(self.source.name.clone(), 1), content))
    }

    /// Links its files into `copy`, and returns the dependencies that are not at hand.
    fn stage(
        &self,
        copy: &Path,
        fetch: bool,
        namer: Namer<'_>,
        depth: usize,
    ) -> io::Result<Vec<(Doc, Location)>> {
        let charts = copy.join("charts");
        fs::create_dir_all(&charts)?;
        for (from, to) in [(&self.folder, copy), (&self.folder.join("charts"), &charts)] {
            for path in entries(from) {
                let name = path.file_name().unwrap_or_default();
                // Helm writes to the lock, which must not be the user's.
                if ![CHART, "charts", "Chart.lock", ".git"].iter().any(|it| name == *it) {
                    symlink(&path, to.join(name))?;
                }
            }
        }
        let (mut written, mut missing) = (self.written.json(), Vec::new());
        for key in ["version", "appVersion"] {
            self.written.text_at(key).inspect(|&text| written[key] = json!(text));
        }
        for (at, dependency) in self.written.items_at("dependencies").iter().enumerate() {
            let Some(name) = dependency.text_at("name").filter(|it| !it.contains('/')) else {
                continue;
            };
            let local = self.local(dependency);
            if let Some(local) = &local {
                written["dependencies"][at]["repository"] =
                    json!(format!("file://{}", local.display()));
            }
            let place = charts.join(format!("dependency-{name}"));
            if self.has(name) {
                continue;
            }
            if let Some(chart) =
                local.filter(|_| depth < 8).and_then(|it| Self::read(&it, namer).ok())
            {
                if !place.exists() {
                    missing.extend(chart.stage(&place, false, namer, depth + 1)?);
                }
                continue;
            }
            missing.push((
                dependency.clone(),
                Location::new(self.source.name.clone(), dependency.line),
            ));
            if !fetch {
                written["dependencies"][at]["version"] = json!("0.0.0");
                fs::create_dir_all(place.join("templates"))?;
                fs::write(
                    place.join(CHART),
                    json!({"apiVersion": "v2", "name": name, "version": "0.0.0"}).to_string(),
                )?;
                fs::write(place.join(STUB), "fetched: false\n")?;
            }
        }
        fs::write(copy.join(CHART), written.to_string())?;
        Ok(missing)
    }

    /// Fills in the places, and returns the templates that they are in.
    fn trace(&self, text: &str, copy: &Path, namer: Namer<'_>, places: &mut Places) -> Vec<Source> {
        let lines = Vec::from_iter(text.lines());
        let (mut templates, mut first) = (BTreeMap::new(), 1);
        for document in lines.chunk_by(|_, next| *next != "---") {
            let path = document.iter().take(2).find_map(|it| it.strip_prefix("# Source: "));
            let path = path
                .and_then(|it| it.split_once('/'))
                .map(|it| it.1)
                .filter(|it| !it.ends_with(STUB));
            let source = path.and_then(|path| {
                let found = || read(&real(&template(copy, path)?), namer).ok();
                templates.entry(path).or_insert_with(found).as_ref()
            });
            if let Some(template) = source {
                for (line, origin) in (first..).zip(template_lines::align(document, &template.text))
                {
                    places.set(line, true, Location::new(template.name.clone(), origin));
                }
            }
            first += document.len() as u32;
        }
        let own = Source::new(&self.source.name, self.source.text.clone());
        templates.into_values().flatten().chain([own]).collect()
    }
}

/// Helm's arguments for a cluster that serves `kinds`.
fn capabilities(kinds: &[&KindRow]) -> impl Iterator<Item = String> {
    kinds.iter().map(|it| format!("--api-versions={0},{0}/{1}", it.api_version, it.name))
}

fn written(chart: &Path) -> Option<Doc> {
    Doc::objects(&fs::read_to_string(chart.join(CHART)).ok()?).into_iter().next()
}

/// The folder of an unpacked dependency, which may be called anything.
fn subchart(chart: &Path, name: &str) -> Option<PathBuf> {
    let is_it = |path: &PathBuf| written(path).is_some_and(|it| it.text_at("name") == Some(name));
    entries(&chart.join("charts")).find(is_it)
}

/// The file that Helm's output names, where a dependency goes by its alias.
fn template(chart: &Path, path: &str) -> Option<PathBuf> {
    let Some((alias, rest)) = path.strip_prefix("charts/").and_then(|it| it.split_once('/')) else {
        return Some(chart.join(path));
    };
    let own = written(chart)?;
    let aliased = own.items_at("dependencies").iter().find(|it| it.text_at("alias") == Some(alias));
    template(&subchart(chart, aliased.and_then(|it| it.text_at("name")).unwrap_or(alias))?, rest)
}

/// Helm follows the URLs in a schema of values. A packed chart may hold any schema.
fn may_fetch_schemas(chart: &Path) -> bool {
    WalkDir::new(chart).follow_links(true).into_iter().flatten().any(|entry| {
        let names_a_url = || {
            let schema = fs::read_to_string(entry.path()).unwrap_or_default();
            let mut found = false;
            let docs = Doc::parse(&schema);
            for doc in docs.iter().flatten() {
                doc.visit("", &mut |key, it| {
                    let text = it.text().filter(|_| key.starts_with('$')).unwrap_or_default();
                    let is_built_in = key == "$schema" && text.contains("://json-schema.org/");
                    found |= text.contains("//") && !is_built_in;
                });
            }
            found || docs.is_err()
        };
        entry.path().extension().is_some_and(|it| it == "tgz")
            || entry.file_name() == "values.schema.json" && names_a_url()
    })
}
