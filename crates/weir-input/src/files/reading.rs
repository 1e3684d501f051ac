//! Reads several files into one set of objects.

use std::collections::HashSet;
use std::path::PathBuf;

use super::contents::{MAX_ERRORS, Settings};
use super::manifests::{Gathered, Manifests};
use super::source::Source;
use super::walk::{Listing, walk};
use super::{damaged, file};
use crate::Errors;

/// Reads files, folders and `-`. Objects that name no namespace are put in `namespace`.
pub fn read(paths: &[PathBuf], namespace: &str) -> Result<Manifests, Errors> {
    Ok(read_listing(&walk(paths), namespace)?.manifests)
}

/// The texts that [`read`] would read.
pub fn sources(paths: &[PathBuf]) -> Result<Vec<Source>, Errors> {
    let Listing { files, errors, .. } = walk(paths);
    if !errors.is_empty() {
        return Err(Errors(errors));
    }
    Ok(files.iter().map(Source::read).collect::<Result<_, _>>()?)
}

pub fn decode<'a>(
    sources: impl IntoIterator<Item = &'a Source>,
    namespace: &str,
) -> Result<Manifests, Errors> {
    let (mut all, settings) = (Gathered::default(), Settings::new(namespace));
    sources.into_iter().for_each(|source| all.add_file(file::read(source, &settings)));
    all.finish()
}

pub(super) struct Reading {
    pub manifests: Manifests,
    /// The files that held objects.
    pub sources: HashSet<PathBuf>,
    /// The files that held none, and may be what is left of one that did.
    pub stubs: Vec<PathBuf>,
}

pub(super) fn read_listing(listing: &Listing, namespace: &str) -> Result<Reading, Errors> {
    let (mut all, settings) = (Gathered::default(), Settings::new(namespace));
    all.errors.clone_from(&listing.errors);
    let (mut sources, mut stubs) = (HashSet::new(), Vec::new());
    for found in &listing.files {
        if all.errors.len() >= MAX_ERRORS {
            break;
        }
        match Source::read(found) {
            Ok(source) => {
                let contents = file::read(&source, &settings);
                if !contents.decoded.is_empty() {
                    sources.insert(found.path.clone());
                } else if damaged::is_stub(&source.text) {
                    stubs.push(found.path.clone());
                }
                all.add_file(contents);
            }
            Err(error) => all.errors.push(error),
        }
    }
    Ok(Reading { manifests: all.finish()?, sources, stubs })
}
