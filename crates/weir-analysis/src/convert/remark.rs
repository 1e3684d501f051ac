//! What a conversion has to say about a place in a policy.

use weir_model::Location;

/// Why something has no equivalent, or how its equivalent differs from it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Remark {
    pub location: Location,
    /// It starts in lower case, and has no full stop.
    pub message: String,
    pub help: String,
}

pub(super) type Result<T> = std::result::Result<T, Remark>;

impl Remark {
    pub(super) fn new(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { location: Location::default(), message: message.into(), help: help.into() }
    }

    /// A place that it has already is the closer one, and stays.
    pub(super) fn at(self, location: &Location) -> Self {
        Self { location: self.location.or(location).clone(), ..self }
    }
}

/// Refuses more alternatives than anybody would want to read as separate peers or policies.
pub(super) fn few_enough(count: usize) -> Result<()> {
    match count {
        ..=256 => Ok(()),
        _ => Err(Remark::new("it would take more than 256 alternatives", "split or simplify it")),
    }
}
