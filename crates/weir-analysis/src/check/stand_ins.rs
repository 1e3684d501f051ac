//! Pods that the input lacks, made up so that policy can be asked about them.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use weir_model::{Cluster, Family, Key, Labels, Operator, Pod, Policy, Selector, Settings};

use super::census::Census;
use super::options::Options;
use super::resolvers::{Resolver, resolvers};

/// The stand-ins, and a cluster that holds them. Each has a space in its name, as no real pod does.
pub(super) struct StandIns<'a> {
    pub cluster: Cow<'a, Cluster>,
    /// A pod without labels, in a namespace that the input does not know.
    pub stranger: Pod,
    /// For each policy that isolates the egress of pods which the input lacks, one such pod.
    pub subjects: Vec<(Pod, &'a Policy)>,
    /// Where DNS queries may go, the likeliest first.
    pub resolvers: Vec<Resolver>,
}

impl<'a> StandIns<'a> {
    /// Addresses of the ranges that are kept for benchmarks, which no policy has a reason to name.
    pub const OUTSIDE: [IpAddr; 2] = [
        IpAddr::V4(Ipv4Addr::new(198, 19, 255, 1)),
        IpAddr::V6(Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 1)),
    ];

    pub fn of(census: &Census<'a>, settings: &Settings, options: &Options) -> Self {
        let cluster = census.cluster;
        let ranges = settings.pod_ranges(cluster);
        let usual: [IpAddr; 2] =
            [[10, 244, 0, 53].into(), Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 0x53).into()];
        let in_range = |usual| Family::of(usual).first(ranges.iter().map(|it| it.network()));
        let blank =
            Pod { ips: usual.map(|it| in_range(it).unwrap_or(it)).into(), ..Pod::default() };

        let lacks_pods = |policy: &&Policy| {
            policy.isolates.egress && census.labelled(&policy.subject).next().is_none()
        };
        let policies = cluster.enforced_policies().filter(|it| it.is_namespaced());
        let subjects = policies.filter(lacks_pods).enumerate().map(|(at, policy)| {
            let key = Key::new(policy.key.namespace.clone(), format!("subject {at}"));
            (Pod { key, labels: labels_for(&policy.subject.pods), ..blank.clone() }, policy)
        });
        // Labels alone cannot meet every selector.
        let subjects =
            Vec::from_iter(subjects.filter(|(pod, it)| cluster.selects(&it.subject, pod)));
        let resolvers = resolvers(cluster, options.dns.as_ref(), &blank);
        let stranger = Pod { key: Key::new("another namespace", "any pod"), ..blank };

        let mut cluster = Cow::Borrowed(cluster);
        if cluster.enforced_policies().next().is_some() {
            let pods = subjects.iter().map(|it| &it.0).chain([&stranger]);
            let pods = pods.chain(resolvers.iter().filter_map(Resolver::stand_in));
            cluster.to_mut().extend(pods.map(|pod| pod.clone().into()));
        }
        Self { cluster, stranger, subjects, resolvers }
    }
}

/// The fewest labels that `selector` asks for.
fn labels_for(selector: &Selector) -> Labels {
    Labels::from_iter(selector.requirements().iter().filter_map(|it| {
        if let Operator::In(values) = &it.operator {
            return Some((it.key.clone(), values.first()?.clone()));
        }
        (it.operator == Operator::Exists).then(|| (it.key.clone(), "some".into()))
    }))
}
