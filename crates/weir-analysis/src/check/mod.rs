//! Finds mistakes. A warning is for what is almost never meant; what is often meant is a note.

mod allow_all;
mod blocks;
mod callers;
mod census;
mod clients;
mod coverage;
mod dashes;
mod dns;
mod index;
mod matched;
mod options;
mod overlap;
mod policies;
mod refusals;
mod repeats;
mod report;
mod resolvers;
mod rivals;
mod rules;
mod scene;
mod selection;
mod services;
mod slips;
mod stand_ins;
mod suspects;
mod translation;
mod variables;
mod vendors;

use std::collections::HashSet;

use weir_model::{Cluster, Declaration, Location, Settings};

use self::census::Census;
pub use self::options::{DnsServer, Options};
pub use self::repeats::fold;
use self::report::{Culprit, Report};
pub use self::report::{Finding, Severity};
pub use self::rules::Check;
use self::scene::Scene;
use self::stand_ins::StandIns;

/// Every finding that its object does not silence. [`fold`] makes them fit to be shown.
pub fn check(
    cluster: &Cluster,
    declarations: &[Declaration],
    settings: &Settings,
    options: &Options,
) -> Vec<Finding> {
    let census = Census::of(cluster);
    let stand_ins = StandIns::of(&census, settings, options);
    let scene = Scene::of(&census, &stand_ins, declarations, settings);
    let mut report = Report::default();
    for check in [
        dns::check,
        dashes::check,
        policies::check,
        overlap::check,
        allow_all::check,
        coverage::check,
        blocks::check,
        translation::check,
        services::check,
        selection::check,
        callers::check,
        clients::check,
        vendors::check,
        annotations,
    ] {
        check(&scene, &mut report);
    }
    without_echoes(report)
}

fn annotations(scene: &Scene, report: &mut Report) {
    let culprits = (scene.cluster.policies().map(Culprit::Policy))
        .chain(scene.cluster.services().map(Culprit::Service))
        .chain(scene.cluster.redirects().map(Culprit::Redirect))
        .chain(scene.declarations.iter().map(|it| Culprit::Declared(it)));
    for culprit in culprits {
        let (_, location, silenced) = culprit.parts();
        for name in silenced.iter().filter(|&name| Check::ALL.iter().all(|it| it.name() != name)) {
            let message = format!("`weir.dev/ignore` names `{name}`, which is no check");
            report
                .add(Check::UnknownCheck, Severity::Note, culprit, location, message)
                .help("use the name that stands in the finding's brackets");
        }
    }
}

/// Leaves out what is silenced, and the notes that are only the evidence for another finding.
fn without_echoes(Report(all): Report) -> Vec<Finding> {
    let place = |it: &Location| (it.file().map(String::from), it.line());
    let (mut selectors, mut open_rules) = (HashSet::new(), HashSet::new());
    for (finding, _) in &all {
        if matches!(finding.check, Check::SplitPeer | Check::IdlePolicy | Check::DenyLoses) {
            selectors.insert((finding.object.clone(), place(&finding.location)));
        } else if finding.check == Check::AllowAll && finding.location.file().is_some() {
            open_rules.insert(place(&finding.location));
        }
    }
    let is_echo = |it: &Finding| {
        matches!(it.check, Check::UnmatchedSelector | Check::RedundantRule)
            && selectors.contains(&(it.object.clone(), place(&it.location)))
            || it.check == Check::RedundantRule
                && it.related.as_ref().is_some_and(|wide| open_rules.contains(&place(&wide.0)))
    };
    all.into_iter().filter(|(it, silenced)| !silenced && !is_echo(it)).map(|it| it.0).collect()
}
