//! Finds the files that the paths on a command line stand for.

use std::collections::HashSet;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use walkdir::WalkDir;

use crate::Problem;
use crate::problem::printable;

/// The names that kustomize looks for.
pub(crate) const KUSTOMIZATIONS: [&str; 3] =
    ["kustomization.yaml", "kustomization.yml", "Kustomization"];
pub(crate) const CHART: &str = "Chart.yaml";
/// Where tools keep their own state, which may hold old or foreign copies of manifests.
const PRIVATE: &[&str] = &[
    ".git",
    ".hg",
    ".svn",
    ".jj",
    ".bzr",
    ".cache",
    ".direnv",
    ".idea",
    ".snapshot",
    ".terraform",
    ".terragrunt-cache",
    ".tox",
    ".venv",
    ".vscode",
    ".weir.yaml",
    ".~tmp~",
    "node_modules",
];

#[derive(Debug, Default)]
pub(crate) struct Listing {
    /// In the order given, and by name within a folder. Each is there once, whatever links to it.
    pub files: Vec<Found>,
    pub folders: Vec<PathBuf>,
    pub errors: Vec<Problem>,
}

#[derive(Clone, Debug)]
pub(crate) struct Found {
    pub path: PathBuf,
    /// Named by the user, rather than found in a folder.
    pub named: bool,
}

impl Found {
    /// What locations call the file.
    pub fn name(&self) -> Arc<str> {
        match self.path.to_string_lossy().as_ref() {
            "-" => "<stdin>".into(),
            path => printable(path).into(),
        }
    }

    pub fn is_kustomization(&self) -> bool {
        KUSTOMIZATIONS.iter().any(|name| self.path.ends_with(name))
    }

    pub fn is_chart(&self) -> bool {
        self.path.ends_with(CHART)
    }
}

pub(crate) fn walk(paths: &[PathBuf]) -> Listing {
    walk_except(paths, |_| false)
}

/// What is named in `paths` is never excluded.
pub(crate) fn walk_except(paths: &[PathBuf], is_excluded: impl Fn(&Path) -> bool) -> Listing {
    let mut listing = Listing::default();
    let mut seen = HashSet::new();
    let mut is_new = |metadata: &Metadata| seen.insert((metadata.dev(), metadata.ino()));
    let is_hidden = |path: &Path| {
        let is_gos = path.ends_with("vendor") && path.join("modules.txt").exists();
        is_private(path) || is_gos || is_excluded(path)
    };
    for root in paths {
        if root == Path::new("-") {
            listing.files.push(Found { path: root.clone(), named: true });
            continue;
        }
        let walk = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
        let mut walk = walk.filter_entry(|it| it.depth() == 0 || !is_hidden(it.path()));
        while let Some(entry) = walk.next() {
            match entry.and_then(|it| Ok((it.metadata()?, it.depth() == 0, it.into_path()))) {
                Ok((metadata, _, path)) if metadata.is_dir() => match is_new(&metadata) {
                    true => listing.folders.push(path),
                    false => walk.skip_current_dir(),
                },
                // A named pipe is read only if asked for, as by `-f <(helm template .)`.
                Ok((metadata, named, path)) => {
                    if (named || has_manifest_name(&path) && metadata.is_file())
                        && is_new(&metadata)
                    {
                        listing.files.push(Found { path, named });
                    }
                }
                Err(error) => {
                    let path = error.path().unwrap_or(root);
                    let matters = path == root
                        || !is_hidden(path) && (has_manifest_name(path) || path.is_dir());
                    // A link to a folder above it has no cause, and all that it leads to is read.
                    listing.errors.extend(
                        error.io_error().filter(|_| matters).map(|it| unreadable(path, it)),
                    );
                }
            }
        }
    }
    listing
}

/// The prefixes are of a ConfigMap volume's `..data`, Emacs's locks and macOS's resource forks.
pub(crate) fn is_private(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    PRIVATE.contains(&&*name) || ["..", ".#", "._"].iter().any(|it| name.starts_with(it))
}

pub(crate) fn has_manifest_name(path: &Path) -> bool {
    has_extension(path, &["yaml", "yml", "json"])
        || is_template_name(path)
        || path.ends_with("Kustomization")
}

/// Whether it is named as the source from which another tool makes manifests.
pub(crate) fn is_template_name(path: &Path) -> bool {
    has_extension(path, &["jsonnet", "libsonnet", "cue"])
        || has_extension(
            path,
            &["j2", "jinja", "jinja2", "tpl", "tmpl", "gotmpl", "template", "erb"],
        ) && has_extension(&path.with_extension(""), &["yaml", "yml", "json"])
}

fn has_extension(path: &Path, known: &[&str]) -> bool {
    let extension = path.extension().unwrap_or_default();
    known.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Problem {
    let cause = error.to_string();
    let cause = cause.split(" (os error").next().unwrap_or_default();
    Problem::new(format!("cannot read {}: {cause}", path.display())).help(match error.kind() {
        io::ErrorKind::FileTooLarge => "split it into several files",
        io::ErrorKind::PermissionDenied => "run weir as a user who may read it",
        _ => "check the path, and where it points if it is a link",
    })
}
