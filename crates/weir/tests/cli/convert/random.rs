//! On random clusters, what is converted without a doubt leaves every verdict as it was.

use std::net::{IpAddr, SocketAddr};

use weir_analysis::convert::convert;
use weir_model::trace::{Flow, Origin, trace};
use weir_model::{Cluster, Family, Object, Portless, Settings};
use weir_testkit::random::node::NAME;
use weir_testkit::random::vendor::{VENDOR_OBJECTS, decode};
use weir_testkit::random::{Random, seeds};

/// The vendors' policies come first among [`Random::vendor_manifest`]'s objects.
const POLICIES: u8 = 10;

fn flow(random: &mut Random, cluster: &Cluster) -> Flow {
    let family: Family = random.family();
    let (source, (service, port, protocol)) =
        (random.source(family), random.target(cluster, family));
    let pods = Vec::from_iter(cluster.pods().flat_map(|it| family.first(it.ips.iter().copied())));
    let (pod, other): (IpAddr, _) = (random.pick(&pods), random.source(family));
    let target = random.pick(&[service, pod, pod, other]);
    let client = cluster.pod_at(source);
    let host = cluster.node_at(source).map(|it| it.name.clone());
    let origin = match client {
        Some(pod) => Origin::Pod(pod.key.clone()),
        None if host.is_some() => Origin::Node,
        None => Origin::Outside,
    };
    let portless = random.one_in(8).then(|| Portless::echo_request(family));
    let port = random.pick(&[port, 1, 79, 80, 81, 8080, 8081, 65535]);
    Flow {
        origin,
        host_pod: None,
        node: client.and_then(|it| it.node.clone()).or(host).unwrap_or(NAME.into()),
        source,
        target: SocketAddr::new(target, if portless.is_some() { 0 } else { port }),
        protocol,
        portless,
    }
}

#[test]
fn what_is_proven_gives_the_same_verdicts() {
    let (mut proven, mut ranked, mut converted, mut all, mut refuted) = (0, 0, 0, 0, 0);
    for seed in seeds(150) {
        let mut random = Random::new(seed);
        let has_policies = random.one_in(2);
        let mut cluster = random.cluster(has_policies);
        let mut indices = random.some(3, |it| it.pick(&Vec::from_iter(0..POLICIES)));
        indices.extend([(seed % 9) as u8].into_iter().chain(POLICIES..VENDOR_OBJECTS));
        let mut manifests =
            Vec::from_iter(indices.into_iter().map(|it| random.vendor_manifest(it)));
        for spec in manifests.iter_mut().filter_map(|it| it.get_mut("spec")?.as_object_mut()) {
            spec.remove("serviceAccountSelector");
            if let Some(selector) = spec.get_mut("selector").filter(|_| !random.one_in(4)) {
                *selector = random.pick(&["all()", "app == 'x'", "has(tier) || app != 'y'"]).into();
            }
        }
        // Few random policies have an equivalent as a whole, so most lose some of their rules.
        for list in ["ingress", "ingressDeny", "egress", "egressDeny"] {
            for rules in manifests
                .iter_mut()
                .filter_map(|it| it.get_mut("spec")?.get_mut(list)?.as_array_mut())
            {
                rules.retain(|_| random.one_in(2));
            }
        }
        cluster.extend(decode(&manifests));

        let settings = Settings::default();
        let conversion = convert(&cluster, &settings, &[]);
        all += conversion.converted.len() + conversion.kept.len();
        converted += conversion.converted.iter().filter(|it| !it.policies.is_empty()).count();
        if conversion.converted.is_empty()
            || conversion.converted.iter().any(|it| !it.doubts.is_empty())
        {
            continue;
        }
        let written = Vec::from_iter(conversion.policies().cloned().map(Object::from));
        let (proof, after) =
            (conversion.prove(&settings, written.clone()), conversion.applied(written));
        // A trial knows no node's addresses, so now and then only the proof notices a change.
        if !proof.holds() {
            refuted += 1;
            continue;
        }
        proven += 1;
        ranked += usize::from(conversion.policies().any(|it| !it.is_namespaced()));
        for _ in 0..150 {
            let flow = flow(&mut random, &cluster);
            let [old, new] = [&cluster, &after].map(|it| trace(it, &settings, &flow).verdict);
            assert_eq!(old, new, "seed {seed}: {flow:?}");
        }
    }
    let tally = format!(
        "{proven} proven, {ranked} ranked, {refuted} refuted, {converted} of {all} objects"
    );
    assert!(
        8 * converted >= all && proven >= 25 && ranked >= 3 && 10 * refuted <= proven,
        "{tally}"
    );
}
