//! Finds the files that the paths on a command line stand for.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::Problem;

#[derive(Debug, Default)]
pub(crate) struct Listing {
    /// In the order given, and by name within a folder. Each is there once, whatever links to it.
    pub files: Vec<Found>,
    pub folders: Vec<PathBuf>,
    pub errors: Vec<Problem>,
}

#[derive(Debug)]
pub(crate) struct Found {
    pub path: PathBuf,
    /// Named by the user, rather than found in a folder.
    pub named: bool,
}

pub(crate) fn walk(paths: &[PathBuf]) -> Listing {
    let mut listing = Listing::default();
    let mut seen = HashSet::new();
    let mut is_new = |metadata: &Metadata| seen.insert((metadata.dev(), metadata.ino()));
    let mut stack = Vec::from_iter(paths.iter().rev().map(|path| (path.clone(), true)));
    while let Some((path, named)) = stack.pop() {
        if path == Path::new("-") {
            listing.files.push(Found { path, named });
            continue;
        }
        let wanted = named || has_manifest_name(&path);
        match fs::metadata(&path) {
            Ok(metadata) if metadata.is_dir() && is_new(&metadata) => match entries(&path) {
                Ok(entries) => {
                    stack.extend(entries.into_iter().rev().map(|path| (path, false)));
                    listing.folders.push(path);
                }
                Err(error) => listing.errors.push(unreadable(&path, &error)),
            },
            // A named pipe is read only if asked for, as by `-f <(helm template .)`.
            Ok(metadata) if wanted && (named || metadata.is_file()) && is_new(&metadata) => {
                listing.files.push(Found { path, named })
            }
            Err(error) if wanted => listing.errors.push(unreadable(&path, &error)),
            _ => {}
        }
    }
    listing
}

/// Leaves out hidden names: `.git`, editors' swap files, and a ConfigMap volume's `..data`.
fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            entries.push(entry.path());
        }
    }
    entries.sort();
    Ok(entries)
}

pub(crate) fn has_manifest_name(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known))
}

pub(super) fn unreadable(path: &Path, error: &io::Error) -> Problem {
    let cause = error.to_string();
    let cause = cause.split(" (os error").next().unwrap_or_default();
    Problem::new(format!("cannot read {}: {cause}", path.display())).help(match error.kind() {
        io::ErrorKind::FileTooLarge => "split it into several files",
        io::ErrorKind::PermissionDenied => "run weir as a user who may read it",
        _ => "check the path, and where it points if it is a link",
    })
}
