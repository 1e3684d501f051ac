//! What the reader has noticed, as findings.

use weir_analysis::check::{Check, Finding, Severity};
use weir_input::{Problem, Slip};

use crate::output::problems;

/// A warning that is about no file, as a live cluster's are, or about no mistake, goes to standard error.
pub fn findings(warnings: &[Problem]) -> Vec<Finding> {
    let (placed, rest): (Vec<_>, _) = warnings
        .iter()
        .filter(|it| it.slip != Slip::Caveat)
        .cloned()
        .partition(|it| it.location.file().is_some() && it.slip != Slip::Unsupported);
    problems::warn(&rest);
    placed.into_iter().filter_map(finding).collect()
}

fn finding(Problem { location, message, help, slip, culprit, .. }: Problem) -> Option<Finding> {
    let check = match slip {
        Slip::UnknownField => Check::UnknownField,
        Slip::InvalidValue => Check::InvalidValue,
        Slip::Overwritten => Check::Overwritten,
        Slip::Unsupported | Slip::Caveat => return None,
    };
    let object = match culprit {
        Some(it) if it.silenced.iter().any(|name| name == check.name()) => return None,
        Some(it) => it.object.clone(),
        None => location.file().unwrap_or_default().to_owned(),
    };
    // A policy that is refused, or read otherwise than it was meant, leaves its pods open.
    let is_policy = object.split('/').next().is_some_and(|kind| kind.ends_with("NetworkPolicy"));
    let severity = if is_policy { Severity::Error } else { Severity::Warning };
    let help = help.unwrap_or_else(|| "mend it".into());
    Some(Finding { help, ..Finding::new(check, severity, object, location, message) })
}
