//! Whose kinds the input has.

use weir_model::{Cluster, PolicyKind, WrittenPolicy};

use crate::check::report::{Culprit, Report, Severity};
use crate::check::rules::Check;
use crate::check::scene::Scene;

pub(super) const CILIUM: &[PolicyKind] = &[PolicyKind::Cilium, PolicyKind::CiliumClusterwide];
/// Those that are enforced.
pub(super) const CALICO: &[PolicyKind] = &[PolicyKind::Calico, PolicyKind::CalicoGlobal];

pub(super) fn first<'a>(cluster: &'a Cluster, kinds: &[PolicyKind]) -> Option<&'a WrittenPolicy> {
    cluster.written_policies().find(|it| kinds.contains(&it.kind))
}

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let Some((cilium, calico)) = first(scene.cluster, CILIUM).zip(first(scene.cluster, CALICO))
    else {
        return;
    };
    let message = "the input has both Calico's and Cilium's policies: Weir enforces them together, and each vendor only its own";
    (report.add(Check::MixedVendors, Severity::Warning, Culprit::Written(calico), &calico.location, message.into()))
        .help("if they are for different clusters, check them apart; otherwise `weir convert` rewrites them")
        .related(&cilium.location, "this is Cilium's");
}
