use weir_model::{FlowSyntaxError, NodePortAddresses, Source, Target};

use crate::build::*;

#[test]
fn a_source_is_a_name_a_node_or_an_address() {
    for (text, want) in [
        ("ns/web", Some(Source::Pod(key("web")))),
        ("node:a", Some(Source::Node("a".into()))),
        (" 10.0.0.1 ", Some(Source::Address(ip("10.0.0.1")))),
        ("fd00::1", Some(Source::Address(ip("fd00::1")))),
        ("[fd00::1]", Some(Source::Address(ip("fd00::1")))),
        ("::ffff:10.0.0.1", Some(Source::Address(ip("10.0.0.1")))),
        ("web", None),
        ("10.0.0.0/8", None),
        ("ns/web:80", None),
        ("svc:ns/web", None),
        ("node:", None),
        ("", None),
    ] {
        assert_eq!(text.parse().ok(), want, "{text}");
    }
}

#[test]
fn a_target_is_written_back_in_its_shortest_form() {
    for (text, want) in [
        ("ns/web:80", "ns/web:80"),
        ("svc:ns/web:80/tcp", "svc:ns/web:80"),
        ("node:a:30080/UDP", "node:a:30080/udp"),
        ("10.0.0.1:65535/sctp", "10.0.0.1:65535/sctp"),
        ("[FD00:0::1]:1", "[fd00::1]:1"),
        ("[::ffff:10.0.0.1]:80", "10.0.0.1:80"),
    ] {
        assert_eq!(text.parse::<Target>().unwrap().to_string(), want);
    }
}

#[test]
fn a_bad_target_is_told_from_a_bad_port() {
    for text in ["ns/web", "web:80", "svc:web:80", "fd00::1:80", "10.0.0.0/8:80", "[x]:80", ""] {
        assert_eq!(text.parse::<Target>(), Err(FlowSyntaxError::Target(text.into())));
    }
    for port in ["0", "65536", "http", "256/icmp", ""] {
        let got = format!("ns/web:{port}").parse::<Target>();
        assert_eq!(got, Err(FlowSyntaxError::Port(port.into())));
    }
}

#[test]
fn node_port_addresses_are_primary_or_ranges() {
    assert_eq!("primary".parse(), Ok(NodePortAddresses::Primary));
    let within = NodePortAddresses::Within(nets("10.0.0.0/8 fd00::/8"));
    assert_eq!("10.1.2.3/8, fd00::/8".parse(), Ok(within));
    assert!("10.0.0.1".parse::<NodePortAddresses>().unwrap_err().contains("not a CIDR"));
}
