//! The traps of Cilium's and Calico's policies.

mod addresses;
mod caveats;
mod denials;
mod kinds;
mod quirks;
mod references;

use super::report::Report;
use super::scene::Scene;

pub(super) fn check(scene: &Scene, report: &mut Report) {
    if scene.cluster.written_policies().next().is_none() {
        return;
    }
    let checks = [
        caveats::check,
        quirks::check,
        denials::check,
        addresses::check,
        references::check,
        kinds::check,
    ];
    checks.into_iter().for_each(|check| check(scene, report));
}
