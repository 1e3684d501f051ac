//! An ICMP flow's entry stands for one type, its replies and the errors about it.

use std::net::IpAddr;

use etherparse::{IpFragOffset, Ipv4Header};
use weir_model::*;

use super::node::{NAME, Node, ip, local_pod_ip, sealed};
use super::packet::message;
use crate::Options;
use crate::abi::{CtEntry, Tuple};

const STRANGER: [u8; 4] = [203, 0, 113, 1];

fn icmp(family: Family, (icmp_type, code): (u8, u8)) -> Portless {
    Portless { icmp_type, code, ..Portless::echo_request(family) }
}

/// One pod, which may send nothing and receive only `allowed`.
fn start(options: Options, allowed: &[Portless]) -> Node {
    let (key, ips) = (Key::new("a", "web"), super::node::both(local_pod_ip(0)));
    let pod = Pod { key: key.clone(), node: Some(NAME.into()), ips, ..Pod::default() };
    let ports =
        Some(allowed.iter().map(|&it| L4::Portless { first: it, last: it }.into()).collect());
    let policy = Policy { key, ..Policy::default() }
        .isolating(Direction::Ingress, vec![Rule { ports, ..Rule::default() }])
        .isolating(Direction::Egress, Vec::new());
    Node::start(options, [pod.into(), policy.into()].into_iter().collect(), Settings::default())
}

fn ends(family: Family) -> [IpAddr; 2] {
    [STRANGER, local_pod_ip(0)].map(|it| ip(family, it))
}

fn passes(node: &mut Node, [from, to]: [IpAddr; 2], kind: (u8, u8)) -> bool {
    node.pass(from, to, &message(from, to, icmp(Family::of(from), kind), &[])).is_ok()
}

#[test]
fn only_its_own_type_its_replies_and_errors_about_it_pass() {
    // An echo and its reply, another request and its reply, and an error.
    let types = [(Family::V4, [8, 0, 13, 14, 3]), (Family::V6, [128, 129, 139, 140, 1])];
    let allowed = types.map(|(family, [echo, _, request, ..])| {
        [echo, request, 200].map(|it| icmp(family, (it, 0)))
    });
    sealed(|options| {
        let mut node = start(options, &allowed.concat());
        for (family, [echo, echo_reply, request, reply, error]) in types {
            let inward @ [stranger, pod] = ends(family);
            let outward = [pod, stranger];
            for (way, kind, want) in [
                (outward, (echo_reply, 0), false),
                (inward, (echo, 0), true),
                (outward, (echo_reply, 0), true),
                (inward, (echo, 1), false),
                (inward, (echo_reply, 0), false),
                (outward, (echo, 0), false),
                // All the others have one tuple.
                (inward, (200, 0), true),
                (inward, (200, 1), false),
                (inward, (201, 0), false),
                (inward, (error, 0), false),
                (outward, (200, 0), false),
                (outward, (201, 0), false),
                (outward, (reply, 0), false),
                (inward, (request, 0), true),
                (outward, (reply, 0), true),
                (inward, (reply, 0), false),
                (outward, (request, 0), false),
                (inward, (200, 0), true),
            ] {
                assert_eq!(passes(&mut node, way, kind), want, "{kind:?} from {}", way[0]);
            }
            let quote = message(stranger, pod, icmp(family, (echo, 0)), &[]);
            let error = message(pod, stranger, icmp(family, (error, 0)), &quote[14..]);
            assert_eq!(node.pass(pod, stranger, &error), Ok(()), "{family}");
        }
    });
}

#[test]
fn a_later_fragment_has_the_type_of_its_first() {
    sealed(|options| {
        let mut node = start(options, &[(8, 0), (3, 4)].map(|it| icmp(Family::V4, it)));
        let [from, to] = ends(Family::V4);
        for (id, (kind, want)) in
            (1..).zip([((3, 4), true), ((13, 0), false), ((8, 0), true), ((8, 1), false)])
        {
            for offset in [0, 1] {
                let mut frame = message(
                    from,
                    to,
                    icmp(Family::V4, if offset == 0 { kind } else { (8, 0) }),
                    &[],
                );
                let (mut header, _) = Ipv4Header::from_slice(&frame[14..]).unwrap();
                (header.identification, header.more_fragments) = (id, offset == 0);
                header.fragment_offset = IpFragOffset::try_new(offset).unwrap();
                frame[14..34].copy_from_slice(&header.to_bytes());
                assert_eq!(node.pass(from, to, &frame).is_ok(), want, "{kind:?} at {offset}");
            }
        }
    });
}

#[test]
fn an_older_programs_entry_keeps_its_ping_and_opens_nothing_else() {
    sealed(|options| {
        let mut node = start(options, &[(8, 0), (13, 0)].map(|it| icmp(Family::V4, it)));
        let inward @ [stranger, pod] = ends(Family::V4);
        let outward = [pod, stranger];
        assert!(passes(&mut node, inward, (8, 0)) && passes(&mut node, inward, (13, 0)));
        let flows = node.datapath.maps.table::<Tuple, CtEntry>("flows").unwrap();
        // Layout 1 had a number of its own where `icmp_requests` is.
        let older = |(key, entry)| {
            (key, CtEntry { knows_icmp: 0, icmp: [0; 2], icmp_requests: u32::MAX, ..entry })
        };
        flows.write(flows.read_all().unwrap().into_iter().map(older)).unwrap();
        for (way, kind, want) in [
            (outward, 0, true),
            (outward, 14, true),
            (inward, 8, true),
            (inward, 0, false),
            (outward, 8, false),
            (inward, 200, false),
            (inward, 13, true),
            (inward, 14, false),
        ] {
            assert_eq!(passes(&mut node, way, (kind, 0)), want, "{kind} from {}", way[0]);
        }
    });
}
