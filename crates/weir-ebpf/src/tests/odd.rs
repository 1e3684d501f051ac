//! Packets and histories that no well-behaved client makes.

use std::net::SocketAddr;

use weir_model::*;
use weir_plan::Datapath;

use super::node::{Fate, Node, Side, both, ip, local_pod_ip, sealed};
use super::packet::{Ends, Turn};
use super::random::{Random, range};
use super::seeds;
use crate::layout::{self, Tuple};
use crate::{Limits, Options};

const BALANCER: [u8; 4] = [192, 168, 77, 150];
const ALLOWED: [u8; 4] = [192, 168, 77, 10];
const DENIED: [u8; 4] = [192, 168, 79, 10];

/// One guarded Service on port 80 of every protocol, with one local backend.
fn guarded() -> Cluster {
    let name = |protocol: Protocol| Name::from(protocol.name());
    let service = Service {
        key: Key::new("a", "web"),
        kind: ServiceType::LoadBalancer,
        cluster_ips: both([10, 96, 0, 1]),
        ports: Protocol::ALL
            .map(|protocol| ServicePort {
                name: name(protocol),
                protocol,
                port: 80,
                ..ServicePort::default()
            })
            .to_vec(),
        ingress: both(BALANCER)
            .into_iter()
            .map(|ip| Ingress { ip, place: Place::default(), proxied: false })
            .collect(),
        source_ranges: Family::ALL.map(|family| range(family, ALLOWED, 3).into()).to_vec(),
        ..Service::default()
    };
    let slice = |family: Family| EndpointSlice {
        key: Key::new("a", family.to_string()),
        service: "web".into(),
        family,
        ports: Protocol::ALL
            .map(|protocol| SlicePort { name: name(protocol), protocol, port: 8080 })
            .to_vec(),
        endpoints: vec![Endpoint::at(ip(family, local_pod_ip(0)))],
        ..EndpointSlice::default()
    };
    [service.into(), slice(Family::V4).into(), slice(Family::V6).into()].into_iter().collect()
}

fn call(family: Family, client: [u8; 4], port: u16, protocol: Protocol) -> Ends {
    Ends {
        from: SocketAddr::new(ip(family, client), port),
        to: SocketAddr::new(ip(family, BALANCER), 80),
        protocol,
    }
}

#[test]
fn no_mangled_packet_of_a_denied_source_is_translated_or_answered() {
    sealed(|options| {
        let node = Node::start(options, guarded(), Settings::default());
        for seed in seeds(20_000) {
            let mut random = Random::new(seed);
            let family = random.family();
            let mut frame = call(family, DENIED, 40_000, random.pick(&Protocol::ALL))
                .frame(random.pick(&[Turn::Opening, Turn::Later]));
            let (addresses, header_end) =
                if family == Family::V4 { (26..34, 34) } else { (22..54, 54) };
            for _ in 0..random.0.usize(1..4) {
                let at = random.0.usize(14..frame.len().min(header_end + 24));
                let any = random.0.u8(..);
                if !addresses.contains(&at) {
                    frame[at] = random.pick(&[0, 1, 6, 17, 43, 44, 58, 60, 0x20, 0x46, 0xff, any]);
                }
            }
            frame.truncate(random.0.usize(header_end..2 * frame.len()));
            let out = node.carry(Side::Network, &frame, |_| Side::Network);
            assert!(
                out.is_none_or(|out| out[addresses.clone()] == frame[addresses]),
                "seed {seed}: {frame:02x?}"
            );
        }
    });
}

#[test]
fn an_ipv6_packet_cannot_pose_as_an_allowed_ipv4_one() {
    sealed(|options| {
        let mut node = Node::start(options, guarded(), Settings::default());
        let mapped =
            |address, port| SocketAddr::new(layout::addr(ip(Family::V4, address)).into(), port);
        let ends = Ends {
            from: mapped(ALLOWED, 40_000),
            to: mapped(BALANCER, 80),
            protocol: Protocol::Udp,
        };
        assert_eq!(
            node.send(Side::Network, ends, Turn::Opening),
            Fate::Refused(Verdict::Drop, None)
        );
    });
}

#[test]
fn expired_flows_leave_nothing_behind() {
    sealed(|options| {
        let mut node = Node::start(options, guarded(), Settings::default());
        for (port, protocol) in (40_000..42_000).zip(Protocol::ALL.into_iter().cycle()) {
            assert!(matches!(
                node.connect(Side::Network, call(Family::V6, ALLOWED, port, protocol)),
                Fate::Delivered(_)
            ));
        }
        let aliases = node.datapath.maps.table::<Tuple, Tuple>("aliases").unwrap();
        node.datapath.maintain();
        assert_eq!(aliases.read_all().unwrap().len(), 4000);
        node.forget_flows();
        assert_eq!(aliases.read_all().unwrap().len(), 0);
        assert_eq!(
            node.datapath
                .maps
                .table::<Tuple, layout::Flow>("flows")
                .unwrap()
                .read_all()
                .unwrap()
                .len(),
            0
        );
    });
}

#[test]
fn connections_outlive_a_restart_with_maps_of_another_size() {
    sealed(|options| {
        let mut node = Node::start(options.clone(), guarded(), Settings::default());
        let ends = call(Family::V4, ALLOWED, 40_000, Protocol::Tcp);
        let before = node.connect(Side::Network, ends);
        assert!(matches!(before, Fate::Delivered(seen) if seen.to.port() == 8080));
        drop(node);
        let limits = Limits {
            flows: 64,
            frontends: 64,
            backends: 64,
            ranges: 64,
            policy_rules: 64,
            policy_peers: 64,
        };
        let mut node = Node::start(Options { limits, ..options }, guarded(), Settings::default());
        assert_eq!(node.send(Side::Network, ends, Turn::Later), before);
        assert!(
            node.datapath.report().maps.iter().any(|map| map.name == "flows" && map.limit == 64)
        );
    });
}

#[test]
fn maps_of_another_layout_are_refused_untouched() {
    sealed(|options| {
        let newer = options.pin_dir.join(format!("maps-v{}", layout::LAYOUT_VERSION + 1));
        std::fs::create_dir_all(&newer).unwrap();
        assert!(
            matches!(crate::Ebpf::load(options.clone()), Err(crate::Error::OtherLayout(path)) if path == newer)
        );
        assert_eq!(crate::pins::entries(&options.pin_dir).unwrap(), [newer]);
    });
}
