//! The addresses that a new pod could get.

use std::net::IpAddr;

use ipnet::IpNet;
use weir_model::{Cluster, Family, Peer, Settings};

use crate::{Addresses, peers};

/// Where pods are taken to be if nothing says so. IPv6 pods often have public addresses.
const USUAL: [&str; 5] = ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "::/0"];

/// The addresses that a new pod could get.
///
/// They may have thousands of gaps, which no set of pods should have to carry. So such a set is
/// *spread*: with each address of the pool, it holds the gap that follows.
pub(super) struct Pool(Addresses);

impl Pool {
    pub fn of(clusters: &[&Cluster], settings: &Settings) -> Self {
        let stated = Addresses::from_iter(clusters.iter().flat_map(|it| settings.pod_ranges(it)));
        let held = Addresses::from_iter(clusters.iter().flat_map(|cluster| {
            let ips = cluster.pods().filter(|pod| pod.is_selectable()).flat_map(|pod| &pod.ips);
            ips.filter(|&&ip| !cluster.is_made_up(ip)).map(|&ip| IpNet::from(ip))
        }));
        let mut blocks = Vec::new();
        for cluster in clusters {
            let rules = cluster.policies().flat_map(|it| it.rules.values().flatten());
            let written = rules.flat_map(peers::written).filter(|it| peers::may_match_pods(it));
            blocks.extend(
                Peer::distinct_leaves(written).flat_map(|peer| peers::cidrs(peer, cluster)),
            );
        }
        // A pod's address is not for keeps, so a block of one address means something else.
        let hosts =
            blocks.iter().copied().filter(|it: &IpNet| it.prefix_len() == it.max_prefix_len());
        let usual = Addresses::from_iter(USUAL.iter().filter_map(|cidr| cidr.parse().ok()));
        let (hosts, blocks) = (Addresses::from_iter(hosts), Addresses::from_iter(blocks.clone()));

        let mut all = Addresses::default();
        for family in Family::ALL.map(Addresses::family) {
            let (seen, held) = (stated.or(&held), held.and(&family));
            if !seen.is_empty() && !seen.meets(&family) && !blocks.meets(&family) {
                continue;
            }
            // Some CNIs pay no heed to the Nodes' podCIDRs.
            let choices = [stated.and(&family), usual.and(&family).minus(&hosts.minus(&held))];
            let fitting =
                choices.into_iter().find(|it| !it.is_empty() && held.minus(it).is_empty());
            all = all.or(&fitting.unwrap_or(family));
        }
        Self(all)
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.contains(address)
    }

    /// Those of `set` that are in the pool, each with the gap after it.
    pub fn spread(&self, set: &Addresses) -> Addresses {
        let [v4, v6] = Family::ALL.map(|family| {
            let (pool, whole) = (self.0.ranges(family), Addresses::family(family));
            let next = |from: u128| {
                pool.get(pool.partition_point(|range| range.1 < from)).map(|it| it.0.max(from))
            };
            let ranges = set.ranges(family).iter().filter_map(|&(first, last)| {
                let after = last.checked_add(1).and_then(next);
                Some((next(first)?, after.map_or(whole.ranges(family)[0].1, |after| after - 1)))
            });
            Addresses::of_ranges(family, ranges)
        });
        v4.or(&v6)
    }

    /// How many ranges a spread set has without its gaps.
    pub fn size(&self, spread: &Addresses) -> usize {
        let of_family = |family| {
            let pool = self.0.ranges(family);
            spread.ranges(family).iter().map(|&(first, last)| {
                pool.partition_point(|it| it.0 <= last) - pool.partition_point(|it| it.1 < first)
            })
        };
        Family::ALL.into_iter().flat_map(of_family).sum()
    }

    /// A spread set without its gaps.
    pub fn narrow(&self, spread: &Addresses) -> Addresses {
        self.0.and(spread)
    }
}
