//! What the user may ask of the reading of a repository.

use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

use super::paths::absolute;
use crate::Problem;
use crate::problem::quoted;

/// How to read a repository.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// For objects that name none, and for a chart's release.
    pub namespace: String,
    pub exclude: Vec<PathPattern>,
    /// The later of two values counts.
    pub variables: Vec<(String, String)>,
    /// Helm's `--values`, `--set`, `--api-versions` and release name.
    pub values: Vec<PathBuf>,
    pub set: Vec<String>,
    pub api_versions: Vec<String>,
    pub release_name: Option<String>,
    /// Whether the renderers may use the network.
    pub fetch: bool,
    /// Whether kustomize may run plugins.
    pub plugins: bool,
    /// Whether to fill [`Reading::json`](super::Reading::json).
    pub keeps_json: bool,
}

/// A pattern for paths, as in `.gitignore`: one with no `/` inside matches a name at any depth.
#[derive(Clone, Debug)]
pub struct PathPattern {
    pattern: Pattern,
    base: PathBuf,
    is_anchored: bool,
}

impl PathPattern {
    /// `base` is the folder that it starts from.
    pub fn new(text: &str, base: &Path) -> Result<Self, Problem> {
        let (base, trimmed) = (absolute(base), text.trim_end_matches('/'));
        let is_anchored = trimmed.contains('/');
        let whole = match is_anchored {
            true if Path::new(trimmed).starts_with(&base) => trimmed.into(),
            true => {
                let start = PathBuf::from(Pattern::escape(&base.to_string_lossy()));
                absolute(&start.join(trimmed.trim_start_matches('/')))
                    .to_string_lossy()
                    .into_owned()
            }
            false => trimmed.into(),
        };
        let pattern = Pattern::new(&whole).map_err(|error| {
            Problem::new(format!("{} is no pattern: {}", quoted(text), error.msg))
        })?;
        Ok(Self { pattern, base, is_anchored })
    }

    /// Whether it matches the path, or a folder that holds it.
    pub fn matches(&self, path: &Path) -> bool {
        let path = absolute(path);
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        if self.is_anchored {
            return path.ancestors().any(|it| self.pattern.matches_path_with(it, options));
        }
        // The folders above the repository are no part of it.
        let shared = path.iter().zip(&self.base).take_while(|(a, b)| a == b).count();
        path.iter().skip(shared).any(|name| self.pattern.matches(&name.to_string_lossy()))
    }
}
