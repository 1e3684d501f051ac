//! One Service with 10,000 endpoints.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use weir_model::*;

use super::node::{Fate, LIMITS, Node, ip, local_pod_ip, sealed};
use super::packet::{Ends, Turn};
use crate::{Limits, Options};

const ENDPOINTS: u32 = 10_000;
const CLUSTER_IP: [u8; 4] = [10, 96, 0, 1];

fn backend(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(0x0a80_0000 + number).into()
}

fn slice(numbers: impl Iterator<Item = u32>) -> Object {
    let slice = EndpointSlice {
        key: Key::new("a", "web"),
        service: "web".into(),
        ports: vec![SlicePort { port: 8080, ..SlicePort::default() }],
        endpoints: numbers.map(|number| Endpoint::at(backend(number))).collect(),
        ..EndpointSlice::default()
    };
    slice.into()
}

fn with_large_service(test: impl FnOnce(Node) + Send) {
    let service = Service {
        key: Key::new("a", "web"),
        cluster_ips: vec![CLUSTER_IP.into()],
        ports: vec![ServicePort { port: 80, ..ServicePort::default() }],
        ..Service::default()
    };
    let cluster = Cluster::from_iter([service.into(), slice(0..ENDPOINTS)]);
    sealed(|options| {
        let options = Options { limits: Limits { backends: 2 * ENDPOINTS, ..LIMITS }, ..options };
        test(Node::start(options, cluster, Settings::default()));
    });
}

#[test]
fn ten_thousand_endpoints_share_the_connections_evenly() {
    const EACH: u32 = 5;
    with_large_service(|mut node| {
        let client = ip(Family::V4, local_pod_ip(0));
        let mut landed = HashMap::<IpAddr, u32>::new();
        for flow in 0..EACH * ENDPOINTS {
            if flow % 10_000 == 0 {
                node.forget_flows();
            }
            let from = SocketAddr::new(client, 10_000 + flow as u16);
            let ends = Ends { from, to: (CLUSTER_IP, 80).into(), protocol: Protocol::Tcp };
            match node.send(node.side_of(client), ends, Turn::Opening) {
                Fate::Delivered(seen) => *landed.entry(seen.to.ip()).or_default() += 1,
                refused => panic!("{ends:?}: {refused:?}"),
            }
        }
        let counts = (0..ENDPOINTS).map(|number| landed.remove(&backend(number)).unwrap_or(0));
        let off = |count: u32| f64::from(count.abs_diff(EACH).pow(2)) / f64::from(EACH);
        // Chi-squared has a mean of 9,999 here and a deviation of 141, so chance never gets this far.
        // Leaving out one backend in fifty would.
        let chi_squared: f64 = counts.map(off).sum();
        assert!(chi_squared < 10_900.0, "{chi_squared}");
        assert_eq!(landed, HashMap::new());
    });
}

#[test]
fn changing_one_of_ten_thousand_endpoints_changes_an_entry_or_two() {
    with_large_service(|mut node| {
        for (case, numbers, want) in [
            ("one replaces the first", 1..ENDPOINTS + 1, 1),
            ("one comes", 0..ENDPOINTS + 1, 1),
            ("one goes, and the last fills its slot", 0..ENDPOINTS, 2),
        ] {
            let before = node.datapath.writer.read().unwrap().backends;
            node.update([Update::Put(slice(numbers))]);
            let after = node.datapath.writer.read().unwrap().backends;
            let written = after.iter().filter(|(key, value)| before.get(key) != Some(value));
            let deleted = before.keys().filter(|key| !after.contains_key(key));
            assert_eq!(written.count() + deleted.count(), want, "{case}");
        }
    });
}
