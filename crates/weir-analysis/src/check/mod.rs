//! Finds mistakes. A warning is for what is almost never meant; what is often meant is a note.

mod dashes;
mod dns;
mod options;
mod overlap;
mod policies;
mod repeats;
mod report;
mod rules;
mod scene;
mod services;
mod translation;

use weir_model::{Cluster, Declaration, Settings};

pub use self::options::{DnsServer, Options};
pub use self::repeats::fold;
use self::report::{Culprit, Report};
pub use self::report::{Finding, Severity};
pub use self::rules::Check;
use self::scene::Scene;

/// Every finding that its object does not silence. [`fold`] makes them fit to be shown.
pub fn check(
    cluster: &Cluster,
    _declarations: &[Declaration],
    settings: &Settings,
    _options: &Options,
) -> Vec<Finding> {
    let (scene, mut report) = (Scene::of(cluster, settings), Report::default());
    dns::check(&scene, &mut report);
    dashes::check(&scene, &mut report);
    policies::check(&scene, &mut report);
    overlap::check(&scene, &mut report);
    translation::check(&scene, &mut report);
    services::check(&scene, &mut report);
    for culprit in cluster
        .policies()
        .map(Culprit::Policy)
        .chain(cluster.services().map(Culprit::Service))
        .chain(cluster.redirects().map(Culprit::Redirect))
    {
        let (_, location, silenced) = culprit.parts();
        for name in silenced.iter().filter(|&name| Check::ALL.iter().all(|it| it.name() != name)) {
            let message = format!("`weir.dev/ignore` names `{name}`, which is no check");
            report
                .add(Check::UnknownCheck, Severity::Note, culprit, location, message)
                .help("use the name that stands in the finding's brackets");
        }
    }
    let mut findings = Vec::from_iter(report.0.into_iter().filter(|it| !it.1).map(|it| it.0));
    // Such a selector is the evidence for the stray dash, and no second mistake.
    let split = findings.iter().filter(|it| it.check == Check::SplitPeer);
    let split = Vec::from_iter(split.map(|it| (it.object.clone(), it.location.clone())));
    let is_told = |it: &Finding| {
        split.iter().any(|(object, location)| (object, location) == (&it.object, &it.location))
    };
    findings.retain(|it| it.check != Check::UnmatchedSelector || !is_told(it));
    findings
}
