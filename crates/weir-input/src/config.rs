//! `.weir.yaml`: a repository's own settings for the offline commands.

use std::path::{Path, PathBuf};

use weir_model::{Located, Location};

use crate::Problem;
use crate::decode::nearest;
use crate::files::Source;
use crate::files::walk::Found;
use crate::problem::quoted;
use crate::syntax::{Body, Doc, Scalar};

const KEYS: [&str; 10] = [
    "exclude",
    "accept",
    "disable",
    "failOn",
    "clusterDNS",
    "variables",
    "values",
    "set",
    "apiVersions",
    "releaseName",
];

/// The settings of a `.weir.yaml`. It cannot turn on fetching or plugins, since whoever wrote the
/// manifests may have written it too.
#[derive(Debug, Default)]
pub struct Config {
    /// What its paths start from.
    pub folder: PathBuf,
    pub exclude: Vec<Located<String>>,
    pub accept: Vec<Located<String>>,
    pub disable: Vec<Located<String>>,
    pub fail_on: Option<Located<String>>,
    pub cluster_dns: Option<Located<String>>,
    pub variables: Vec<(String, String)>,
    pub values: Vec<Located<String>>,
    pub set: Vec<Located<String>>,
    pub api_versions: Vec<Located<String>>,
    pub release_name: Option<Located<String>>,
}

impl Config {
    /// The nearest one at or above `start`, within its git repository.
    pub fn find(start: &Path) -> Option<PathBuf> {
        for folder in start.canonicalize().ok()?.ancestors() {
            let path = folder.join(".weir.yaml");
            if path.is_file() {
                return Some(path);
            }
            if folder.join(".git").exists() {
                break;
            }
        }
        None
    }

    pub fn read(path: &Path) -> Result<Self, Problem> {
        let source = Source::read(&Found { path: path.into(), named: true })?;
        let docs = Doc::parse(&source.text).map_err(|it| source.problem(it))?;
        let place = |line| Location::new(source.name.clone(), line);
        let wrong = |doc: &Doc, message: String| Problem::new(message).at(place(doc.key_line));
        let folder = std::path::absolute(path).unwrap_or_default().with_file_name("");
        let mut config = Self { folder, ..Self::default() };
        if let Some(odd) =
            docs.get(1).or(docs.first().filter(|it| !matches!(it.body, Body::Map(_))))
        {
            return Err(
                wrong(odd, "the settings must be one map".into()).help("write `name: value` pairs")
            );
        }
        for (key, value) in docs.iter().flat_map(Doc::entries) {
            let one = |doc: &Doc| match doc.text() {
                Some(text) => Ok(Located { value: text.to_owned(), location: place(doc.line) }),
                None => {
                    Err(wrong(doc, format!("`{key}` takes a string here, not a map or a list")))
                }
            };
            let list = || match &value.body {
                Body::List(items) => items.iter().map(one).collect(),
                _ => one(value).map(|it| vec![it]),
            };
            match key.as_str() {
                key if KEYS.contains(&key)
                    && matches!(value.body, Body::Scalar(_, Scalar::Null)) => {}
                "exclude" => config.exclude = list()?,
                "accept" => config.accept = list()?,
                "disable" => config.disable = list()?,
                "values" => config.values = list()?,
                "set" => config.set = list()?,
                "apiVersions" => config.api_versions = list()?,
                "failOn" => config.fail_on = Some(one(value)?),
                "clusterDNS" => config.cluster_dns = Some(one(value)?),
                "releaseName" => config.release_name = Some(one(value)?),
                "variables" if matches!(value.body, Body::Map(_)) => {
                    for (name, value) in value.entries() {
                        config.variables.push((name.clone(), one(value)?.value));
                    }
                }
                "variables" => {
                    return Err(wrong(
                        value,
                        "`variables` must be a map of names to values".into(),
                    ));
                }
                _ => {
                    let help = match nearest(key, KEYS) {
                        Some(meant) => format!("did you mean `{meant}`?"),
                        None => format!("the settings are {}", KEYS.join(", ")),
                    };
                    return Err(
                        wrong(value, format!("there is no setting {}", quoted(key))).help(help)
                    );
                }
            }
        }
        Ok(config)
    }
}
