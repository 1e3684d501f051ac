//! What the input holds or names that could decide traffic, and that was not read.

use weir_model::{Labels, Location, Name};

use crate::Problem;
use crate::problem::printable;

/// Among [`Omission::inputs`], all files that hold no object, any of which may hold values.
pub(crate) const LOOSE_FILES: &str = "*";

/// One thing that was left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Omission {
    pub cause: Cause,
    /// `Kind/namespace/name`, a path or a URL.
    pub subject: String,
    pub location: Location,
    /// Why it was not read.
    pub message: String,
    pub help: String,
    pub scope: Scope,
    /// It can refuse a flow, but never let one through.
    pub only_denies: bool,
    /// Of its content, to tell whether it differs between two inputs.
    pub digest: u64,
    /// The names of the ConfigMaps, Secrets, sources and files that its content also depends on.
    pub(crate) inputs: Vec<String>,
}

/// Why something was left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cause {
    Policy,
    Release,
    Remote,
    Plugin,
    Unrendered,
    Capability,
    Template,
    Encrypted,
    Variable,
    Broken,
    Unlisted,
}

impl Cause {
    /// Users accept omissions by these names, so none may change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Policy => "policy",
            Self::Release => "release",
            Self::Remote => "remote",
            Self::Plugin => "plugin",
            Self::Unrendered => "unrendered",
            Self::Capability => "capability",
            Self::Template => "template",
            Self::Encrypted => "encrypted",
            Self::Variable => "variable",
            Self::Broken => "broken",
            Self::Unlisted => "unlisted",
        }
    }
}

/// The pods whose traffic an omission could decide.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    Everywhere,
    /// Those of a namespace that have all these labels.
    Pods(Name, Labels),
    Nowhere,
}

impl Scope {
    pub(crate) fn namespace(name: &str) -> Self {
        if name.contains("${") || name.contains("{{") {
            return Self::Everywhere;
        }
        Self::Pods(name.into(), Labels::default())
    }

    /// With no `labels`, whether it holds any pod of the namespace.
    pub fn holds(&self, namespace: &str, labels: Option<&Labels>) -> bool {
        match self {
            Self::Everywhere => true,
            Self::Pods(name, wanted) => {
                let has = |own: &Labels| wanted.iter().all(|(key, it)| own.get(key) == Some(it));
                name == namespace && labels.is_none_or(has)
            }
            Self::Nowhere => false,
        }
    }
}

impl Omission {
    pub(crate) fn new(cause: Cause, subject: &str, message: &str, help: &str) -> Self {
        Self {
            cause,
            subject: printable(subject),
            location: Location::default(),
            message: printable(message),
            help: printable(help),
            scope: Scope::Everywhere,
            only_denies: false,
            digest: 0,
            inputs: Vec::new(),
        }
    }

    pub(crate) fn at(self, location: Location, digest: u64) -> Self {
        Self { location, digest, ..self }
    }

    pub(crate) fn within(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    pub fn problem(&self) -> Problem {
        let problem = Problem::new(format!("{} is left out: {}", self.subject, self.message));
        problem.at(self.location.clone()).help(&self.help)
    }
}
