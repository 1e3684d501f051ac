//! What the decoders have noted of each object.

use std::collections::HashSet;

use weir_model::Concern;

use crate::check::report::{Culprit, Report, Severity};
use crate::check::rules::Check;
use crate::check::scene::Scene;

pub(super) fn check(scene: &Scene, report: &mut Report) {
    for written in scene.cluster.written_policies() {
        // What is invalid also fails closed, with the same cure.
        let mut invalid = HashSet::new();
        for caveat in &written.caveats {
            let cure = (caveat.location.line(), &caveat.help);
            let (check, severity) = match caveat.concern {
                Concern::Invalid => {
                    invalid.insert(cure);
                    (Check::InvalidPolicy, Severity::Error)
                }
                Concern::FailsClosed if invalid.contains(&cure) => continue,
                Concern::FailsClosed | Concern::OnNodes => (Check::NotEnforced, Severity::Warning),
                Concern::NotEnforced => {
                    (Check::NotEnforced, Severity::warning_if(!written.only_logs(caveat)))
                }
                Concern::Ineffective => (Check::IneffectiveField, Severity::Warning),
            };
            let message = caveat.message.clone();
            report
                .add(check, severity, Culprit::Written(written), &caveat.location, message)
                .help(&caveat.help);
        }
    }
}
