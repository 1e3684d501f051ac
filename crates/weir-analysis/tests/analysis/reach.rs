use fastrand::Rng;
use weir_analysis::reach::{Filter, reach};
use weir_model::Cluster;

use crate::random::*;

/// An edge is the union over the addresses of its ends, so a pod with two counts once.
pub fn is_allowed_as_workloads(
    cluster: &Cluster,
    all: &[Party],
    from: &Party,
    to: &Party,
    port: weir_model::Traffic,
) -> bool {
    let same = |a: &Party, b: &Party| a.pod == b.pod && (a.pod.is_some() || a.address == b.address);
    let mut sources = all.iter().filter(|it| same(it, from));
    sources.any(|from| {
        all.iter()
            .any(|it| same(it, to) && can_meet(from, it) && is_allowed(cluster, from, it, port))
    })
}

#[test]
fn reach_agrees_with_the_trace_on_every_pair_and_boundary_port() {
    let mut verdicts = [0, 0];
    for seed in seeds(100) {
        let cluster = cluster(objects(&mut Rng::with_seed(seed)), seed % 2 == 1);
        let (reach, all) = (reach(&cluster, &Filter::default()), parties(&cluster));
        for (from, to) in all
            .iter()
            .flat_map(|from| all.iter().map(move |to| (from, to)))
            .filter(|(a, b)| a.pod != b.pod)
        {
            let links = Vec::from_iter(reach.links.iter().filter(|link| {
                holds(&reach.ends[link.from as usize], from)
                    && holds(&reach.ends[link.to as usize], to)
            }));
            assert!(links.len() < 2, "seed {seed}: {from:?} to {to:?} is listed twice");
            for port in boundary_ports(seed) {
                let listed = links.iter().any(|link| reach.ports[link.ports as usize].holds(port));
                let allowed = is_allowed_as_workloads(&cluster, &all, from, to, port);
                assert_eq!(listed, allowed, "seed {seed}: {from:?} to {to:?} on {port:?}");
                verdicts[usize::from(allowed)] += 1;
            }
        }
    }
    assert!(verdicts.iter().all(|&count| count > 10_000), "{verdicts:?}");
}
