//! One text of a repository: a plain file, or the output for a kustomization or a chart.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::tool::Rendered;
use crate::Omission;
use crate::files::Source;

/// A text, with the part that it plays.
pub(super) struct Unit {
    pub source: Source,
    pub role: Role,
    /// The kustomization's or chart's own, or the one that holds the file.
    pub folder: PathBuf,
    /// The file or that folder in the work tree, also for a git revision. For what was rendered as
    /// a deployer asks, it is the deployer's name in the deployer's folder.
    pub path: PathBuf,
    /// The paths of the bases and files that it is made from.
    pub parts: Vec<PathBuf>,
    /// The folder of the nearest kustomization or chart above it, which does not name it.
    pub owner: Option<PathBuf>,
    /// Nothing applies it, so only its FlowTests count.
    pub is_stray: bool,
    pub install: Option<Install>,
    /// What rendering had to go without.
    pub left_out: Vec<Omission>,
}

/// How a text came to be in the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    File,
    Kustomization,
    Chart,
    /// A kustomization or a chart that has only an omission to show.
    Unrendered,
}

/// The deployer that a text was rendered for.
pub(super) struct Install {
    pub by: DeployerId,
    /// Of a chart's release.
    pub namespace: Option<String>,
}

/// The name of the text that holds a deployer, and its line there.
pub(super) type DeployerId = (Arc<str>, u32);

impl Unit {
    pub fn new(source: Source, role: Role, folder: &Path, path: PathBuf) -> Self {
        Self {
            source,
            role,
            folder: folder.into(),
            path,
            parts: Vec::new(),
            owner: None,
            is_stray: false,
            install: None,
            left_out: Vec::new(),
        }
    }

    /// Takes a renderer's output, and returns the texts that its places point into.
    pub fn fill(&mut self, rendered: Rendered) -> Vec<Source> {
        (self.source.text, self.source.places) = (rendered.text, Some(rendered.places.into()));
        self.left_out = rendered.left_out;
        rendered.originals
    }

    pub fn fail(&mut self, omission: Omission) {
        (self.role, self.left_out) = (Role::Unrendered, vec![omission]);
    }

    pub fn is_rendered(&self) -> bool {
        matches!(self.role, Role::Kustomization | Role::Chart)
    }
}
