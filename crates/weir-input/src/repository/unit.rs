//! One text of a repository: a plain file, or the output for a kustomization or a chart.

use std::path::PathBuf;

use crate::Omission;
use crate::files::Source;

/// A text, with the part that it plays.
pub(super) struct Unit {
    pub source: Source,
    pub role: Role,
    /// The kustomization's or chart's own, or the one that holds the file.
    pub folder: PathBuf,
    /// Where that is in the work tree, which differs for a git revision.
    pub original: PathBuf,
    /// What rendering had to go without.
    pub left_out: Vec<Omission>,
}

/// How a text came to be in the input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Role {
    File,
    Kustomization,
    Chart,
    /// A file below this folder, whose kustomization does not name it. Only its FlowTests count.
    Unlisted(PathBuf),
    /// A file of a chart that is no template. Only its FlowTests count.
    BesideChart,
}

impl Unit {
    pub fn is_rendered(&self) -> bool {
        matches!(self.role, Role::Kustomization | Role::Chart)
    }
}
