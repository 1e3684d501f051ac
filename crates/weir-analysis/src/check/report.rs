//! Findings, and the list that the checks add them to.

use weir_model::{
    Declaration, Kind, Location, Name, Pod, Policy, RedirectPolicy, Service, WrittenPolicy,
};

use super::rules::Check;

/// The severity of a finding, gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Severity {
    Error,
    Warning,
    Note,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Note => "note",
        }
    }

    pub(super) fn warning_if(sure: bool) -> Self {
        if sure { Self::Warning } else { Self::Note }
    }
}

/// A mistake that a check found, with its location and how to mend it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub check: Check,
    pub severity: Severity,
    /// `Kind/namespace/name`.
    pub object: String,
    pub location: Location,
    pub message: String,
    /// How to mend it.
    pub help: String,
    /// Another line that takes part, and what it does.
    pub related: Option<(Location, String)>,
    /// The findings elsewhere that say the same, once they are [folded](super::fold).
    pub repeats: Vec<Finding>,
}

/// The object that a finding is about.
#[derive(Clone, Copy)]
pub(super) enum Culprit<'a> {
    Policy(&'a Policy),
    Written(&'a WrittenPolicy),
    Service(&'a Service),
    Redirect(&'a RedirectPolicy),
    Declared(&'a Declaration),
    Pod(&'a Pod),
}

impl<'a> Culprit<'a> {
    pub(super) fn parts(self) -> (String, &'a Location, &'a [Name]) {
        let (kind, key, location, silenced): (_, _, _, &[Name]) = match self {
            Self::Policy(it) => (Kind::from(it.kind).name(), &it.key, &it.location, &it.silenced),
            Self::Written(it) => (Kind::from(it.kind).name(), &it.key, &it.location, &it.silenced),
            Self::Redirect(it) => (Kind::from(it.kind).name(), &it.key, &it.location, &it.silenced),
            Self::Service(it) => (Kind::Service.name(), &it.key, &it.location, &it.silenced),
            Self::Declared(it) => (it.kind.as_str(), &it.key, &it.location, &it.silenced),
            Self::Pod(it) => (Kind::Pod.name(), &it.key, &it.location, &[]),
        };
        (format!("{kind}/{key}"), location, silenced)
    }
}

#[derive(Default)]
pub(super) struct Report(pub Vec<(Finding, bool)>);

impl Report {
    pub(super) fn add(
        &mut self,
        check: Check,
        severity: Severity,
        culprit: Culprit,
        location: &Location,
        message: String,
    ) -> &mut Finding {
        let (object, own_location, silenced) = culprit.parts();
        let location = location.or(own_location).clone();
        let finding = Finding::new(check, severity, object, location, message);
        &mut self.0.push_mut((finding, silenced.iter().any(|name| name == check.name()))).0
    }
}

impl Finding {
    pub fn new(
        check: Check,
        severity: Severity,
        object: String,
        location: Location,
        message: String,
    ) -> Self {
        let (help, related, repeats) = Default::default();
        Self { check, severity, object, location, message, help, related, repeats }
    }

    pub(super) fn help(&mut self, help: impl Into<String>) -> &mut Self {
        self.help = help.into();
        self
    }

    pub(super) fn related(&mut self, location: &Location, what: impl Into<String>) {
        self.related = Some((location.clone(), what.into()));
    }
}
