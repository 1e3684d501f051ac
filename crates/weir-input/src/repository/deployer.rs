//! Flux's and Argo CD's objects that have a controller apply a folder.

use std::path::{Path, PathBuf};

use weir_model::Location;

use super::kustomization::file_in;
use super::paths::real;
use super::unit::{DeployerId, Role, Unit};
use crate::decode::unread::group;
use crate::files::walk::CHART;
use crate::syntax::{Body, Doc};

/// A Flux Kustomization or HelmRelease, or a source of an Argo CD Application.
pub(super) struct Deployer {
    /// The number of the unit that it is in.
    pub holder: usize,
    pub id: DeployerId,
    pub location: Location,
    pub object: Doc,
    pub is_flux: bool,
    /// What it calls the repository that it takes the folder from.
    pub repository: String,
    pub folder: PathBuf,
    pub takes: Takes,
    /// With whether it overrides the objects' own.
    pub namespace: Option<(String, bool)>,
    pub work: Work,
}

/// What a deployer takes from its folder.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Takes {
    Rendering,
    Files,
    /// With the files and kustomizations of its subfolders.
    Tree,
}

/// What a deployer does to what it takes.
pub(super) enum Work {
    Nothing,
    /// These fields of a kustomization.
    Kustomize(Vec<(String, Doc)>),
    Helm(Release),
    /// Something that Weir does not follow, by the field that asks for it.
    Unknown(String),
}

/// What a chart is rendered with.
#[derive(Default)]
pub(super) struct Release {
    pub name: String,
    pub files: Vec<PathBuf>,
    /// The text of one more file of values.
    pub values: String,
    pub set: Vec<String>,
}

/// The settings that mean the same in a kustomization.
const KUSTOMIZE: [&str; 5] = ["patches", "components", "namePrefix", "nameSuffix", "namespace"];

impl Deployer {
    /// Those of an object whose folders are on this machine.
    pub fn of(holder: usize, unit: &Unit, object: &Doc) -> Vec<Self> {
        // A path starts at the top of a repository that is known only by its URL. That the folder
        // is here is a sign that it is this one, which the top folder itself cannot give.
        let new = |path: Option<&str>, repository: Option<&str>| {
            let path = Path::new(path?.trim_start_matches('/'));
            path.file_name()?;
            let mut folders = unit.folder.ancestors().map(|it| it.join(path));
            let folder = real(&folders.find(|it| it.is_dir())?);
            let is_rendered = file_in(&folder).is_some() || folder.join(CHART).exists();
            Some(Self {
                holder,
                id: (unit.source.name.clone(), object.line),
                location: unit.source.locate(object.line, true),
                object: object.clone(),
                is_flux: true,
                repository: repository.unwrap_or_default().into(),
                folder,
                takes: if is_rendered { Takes::Rendering } else { Takes::Tree },
                namespace: None,
                work: Work::Nothing,
            })
        };
        let text = |path| object.text_at(path);
        match (group(text("apiVersion").unwrap_or_default()), text("kind").unwrap_or_default()) {
            ("kustomize.toolkit.fluxcd.io", "Kustomization") => Vec::from_iter(
                new(text("spec.path"), text("spec.sourceRef.name")).map(Self::kustomization),
            ),
            ("helm.toolkit.fluxcd.io", "HelmRelease")
                if text("spec.chart.spec.sourceRef.kind") == Some("GitRepository") =>
            {
                let it = new(text("spec.chart.spec.chart"), text("spec.chart.spec.sourceRef.name"));
                Vec::from_iter(it.filter(Self::has_chart).map(Self::helm_release))
            }
            ("argoproj.io", "Application") => {
                let sources = match object.items_at("spec.sources") {
                    [] => Vec::from_iter(object.at("spec.source")),
                    sources => sources.iter().collect(),
                };
                let one = |source: &&Doc| {
                    // HTTPS and SSH spell the rest of a URL differently.
                    let url = source.text_at("repoURL").map(|it| it.trim_end_matches('/'));
                    let name = url.and_then(|it| it.trim_end_matches(".git").rsplit('/').next());
                    Some(new(source.text_at("path"), name)?.application(source))
                };
                sources.iter().filter_map(one).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn name(&self) -> &str {
        self.object.text_at("metadata.name").unwrap_or_default()
    }

    pub fn has_chart(&self) -> bool {
        self.folder.join(CHART).exists()
    }

    /// Whether the unit is made of what it takes.
    pub fn covers(&self, unit: &Unit) -> bool {
        match self.takes {
            Takes::Rendering => unit.role != Role::File && unit.folder == self.folder,
            Takes::Files => unit.role == Role::File && unit.folder == self.folder,
            Takes::Tree => {
                unit.role != Role::Chart
                    && unit.folder.starts_with(&self.folder)
                    && unit.owner.as_ref().is_none_or(|it| !it.starts_with(&self.folder))
            }
        }
    }

    fn kustomization(mut self) -> Self {
        self.namespace = self.object.text_at("spec.targetNamespace").map(|it| (it.into(), true));
        self.work = match self.has_chart() {
            true => Work::Unknown("path".into()),
            false => kustomize(self.object.get("spec")),
        };
        self
    }

    fn helm_release(mut self) -> Self {
        let text = |path| self.object.text_at(path);
        let target = text("spec.targetNamespace");
        let own = target.map_or(self.name().into(), |it| format!("{it}-{}", self.name()));
        let name = text("spec.releaseName").map_or(own, String::from);
        let values = self.object.at("spec.values");
        let unknown = ["valuesFrom", "postRenderers", "chart.spec.valuesFiles"];
        self.work = match unknown.iter().find(|it| self.object.at(&format!("spec.{it}")).is_some())
        {
            Some(field) => Work::Unknown((*field).into()),
            None => helm(Release { name, values: values_text(values), ..Release::default() }),
        };
        self.namespace = target.map(|it| (it.into(), false));
        self
    }

    fn application(mut self, source: &Doc) -> Self {
        let namespace = self.object.text_at("spec.destination.namespace");
        (self.is_flux, self.namespace) = (false, namespace.map(|it| (it.into(), false)));
        if self.takes == Takes::Tree && source.text_at("directory.recurse") != Some("true") {
            self.takes = Takes::Files;
        }
        let other = |key: &str, known: &dyn Fn(&str) -> bool| {
            let mut fields = source.get(key)?.entries().iter().map(|it| &it.0);
            fields.find(|it| !known(it)).map(|it| format!("{key}.{it}"))
        };
        let has = |doc: &Doc, path: &str| doc.at(path).map(|_| path.to_owned());
        let unknown = (self.object.items_at("spec.sources").len() > 1)
            .then(|| "sources".into())
            .or(has(&self.object, "spec.syncPolicy.managedNamespaceMetadata.labels"))
            .or(has(source, "plugin"))
            .or(has(source, "directory.include"))
            .or(has(source, "directory.exclude"))
            .or(other("kustomize", &|it| {
                KUSTOMIZE.contains(&it) || ["images", "version", "commonAnnotations"].contains(&it)
            }))
            .or(other("helm", &|it| {
                let known = "releaseName valueFiles values valuesObject parameters version";
                known.split(' ').any(|known| known == it)
                    || it.starts_with("skip")
                    || it == "ignoreMissingValueFiles"
            }));
        self.work = match unknown {
            Some(field) => Work::Unknown(field),
            None if self.has_chart() => self.argo_release(source),
            None => kustomize(source.get("kustomize")),
        };
        self
    }

    fn argo_release(&self, source: &Doc) -> Work {
        let files = source.items_at("helm.valueFiles").iter().filter_map(Doc::text);
        let (files, missing): (Vec<_>, Vec<_>) = files
            .map(|it| self.folder.join(it))
            .partition(|it| it.starts_with(&self.folder) && it.is_file());
        let may_lack = |path: &PathBuf| {
            source.text_at("helm.ignoreMissingValueFiles") == Some("true")
                && path.starts_with(&self.folder)
                && !path.to_string_lossy().contains([':', '$', '*'])
        };
        if !missing.iter().all(may_lack) {
            return Work::Unknown("helm.valueFiles".into());
        }
        let set = source.items_at("helm.parameters").iter().filter_map(|it| {
            let value = it.text_at("value").unwrap_or_default();
            let value =
                if value.starts_with('{') { value.into() } else { value.replace(',', "\\,") };
            Some(format!("{}={value}", it.text_at("name")?))
        });
        helm(Release {
            name: source.text_at("helm.releaseName").unwrap_or(self.name()).into(),
            files,
            values: values_text(source.at("helm.valuesObject").or(source.at("helm.values"))),
            set: set.collect(),
        })
    }
}

fn kustomize(settings: Option<&Doc>) -> Work {
    let fields = settings.iter().flat_map(|it| it.entries());
    let is_set = |it: &Doc| it.text().is_some() || !it.items().is_empty();
    let fields =
        Vec::from_iter(fields.filter(|it| KUSTOMIZE.contains(&&*it.0) && is_set(&it.1)).cloned());
    if fields.is_empty() { Work::Nothing } else { Work::Kustomize(fields) }
}

fn values_text(values: Option<&Doc>) -> String {
    values.map_or(String::new(), |it| match &it.body {
        Body::Scalar(text, _) => text.clone(),
        Body::List(_) | Body::Map(_) => it.json().to_string(),
    })
}

/// A template would branch on a variable's name, and not on its value.
fn helm(release: Release) -> Work {
    let has_variable = |it: &String| it.contains("${") || it.contains("$ARGOCD_");
    if release.set.iter().chain([&release.name, &release.values]).any(has_variable) {
        return Work::Unknown("values".into());
    }
    Work::Helm(release)
}
