//! Paths: where files are, and what output calls them.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::problem::printable;

/// A copy of a git revision, which stands for the repository's own folder.
#[derive(Clone, Debug)]
pub struct Checkout {
    pub revision: String,
    pub copy: PathBuf,
    pub original: PathBuf,
}

/// Names files as the user would: from the current folder, or by revision.
#[derive(Clone, Copy)]
pub(super) struct Namer<'a> {
    pub checkout: Option<&'a Checkout>,
    /// `None` if the user wrote absolute paths.
    pub here: Option<&'a Path>,
}

impl Namer<'_> {
    /// `path` is absolute.
    pub fn name(self, path: &Path) -> Arc<str> {
        let name = match (self.checkout, self.here) {
            (Some(it), _) => {
                let within = path.strip_prefix(&it.copy).or(path.strip_prefix(&it.original));
                format!("{}:{}", it.revision, within.unwrap_or(path).display())
            }
            (None, Some(here)) => relative(here, path).display().to_string(),
            (None, None) => path.display().to_string(),
        };
        printable(&name).into()
    }

    /// Where a file of the checkout is in the work tree.
    pub fn original(self, path: &Path) -> PathBuf {
        let moved =
            self.checkout.and_then(|it| Some(it.original.join(path.strip_prefix(&it.copy).ok()?)));
        moved.unwrap_or_else(|| path.into())
    }

    /// The revision's version of a file of the work tree, if it has one.
    pub fn in_revision(self, path: &Path) -> PathBuf {
        let path = real(path);
        let moved =
            self.checkout.and_then(|it| Some(it.copy.join(path.strip_prefix(&it.original).ok()?)));
        moved.filter(|it| it.exists()).unwrap_or(path)
    }
}

/// With `..` resolved by the letter, as kustomize does.
pub(super) fn absolute(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for part in std::path::absolute(Path::new(".").join(path)).unwrap_or_default().components() {
        if part == Component::ParentDir {
            clean.pop();
        } else {
            clean.push(part);
        }
    }
    clean
}

/// With links resolved too, if it exists.
pub(super) fn real(path: &Path) -> PathBuf {
    Path::new(".").join(path).canonicalize().unwrap_or_else(|_| absolute(path))
}

pub(super) fn folder_of(file: &Path) -> PathBuf {
    real(file.parent().unwrap_or(file))
}

/// What a folder holds, which is nothing if it cannot be read.
pub(super) fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path())
}

/// Both are absolute.
pub(super) fn relative(from: &Path, to: &Path) -> PathBuf {
    let shared = from.iter().zip(to).take_while(|(a, b)| a == b).count();
    let up = from.iter().skip(shared).map(|_| "..".as_ref());
    let path: PathBuf = up.chain(to.iter().skip(shared)).collect();
    if path.as_os_str().is_empty() { ".".into() } else { path }
}
