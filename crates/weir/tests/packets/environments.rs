//! Weir beside what a CNI and a host firewall put on a node.

use weir_lab::{Between, HostPort, Options, PodWiring};
use weir_model::{Family, Protocol, Verdict};

use crate::manifests::*;
use crate::test_cluster::{
    Client, NO_SOCKETS, SLOW, TestCluster, Want, bridged, clients, cross, key,
};

const HOST_PORT: u16 = 8888;
const BULK: usize = 1 << 20;

/// Every netfilter rule and the strict reverse-path check.
fn strict(options: Options) -> Options {
    let host_port = |protocol| HostPort {
        pod: key(WEB_A),
        protocol,
        host_port: HOST_PORT,
        host_ip: None,
        container_port: BACKEND_PORT,
    };
    Options {
        masquerade: true,
        drop_invalid: true,
        strict_rp_filter: true,
        host_ports: [Protocol::Tcp, Protocol::Udp].map(host_port).into(),
        ..options
    }
}

fn everything_works(options: &Options, flags: &[&str]) {
    let backends = [[WEB_A], [WEB_B], [HOST_A], [HOST_B]];
    let services = [0, 1, 2, 3].map(|at| Service::new(at as u8 + 1, &backends[at]));
    let local = Service::new(5, &[WEB_A]).external_local().ranges(&OFFICE);
    let empty = Service::new(6, &[]);
    let cluster = TestCluster::with(
        options,
        flags,
        &services.iter().chain([&local, &empty]).collect::<Vec<_>>(),
    );

    let mut rows = Vec::new();
    for (client, family) in cross(clients(), Family::ALL) {
        for (service, pods) in services.iter().zip(&backends) {
            let frontends = [service.cluster_ip(family), service.node_port(A, family)];
            rows.extend(frontends.map(|target| (client, target, Want::Lands(pods))));
        }
        // By way of A, its answers would bypass A, whose firewall would then drop the rest.
        let to_b =
            if let Client::Outside(..) = client { Client::Outside(office(2), B) } else { client };
        rows.push((to_b, services[0].node_port(B, family), Want::Lands(&[WEB_A])));
        rows.push((client, empty.balancer(family), Want::Reject));
        let admitted = matches!(client, Client::Outside(..));
        rows.push((
            client,
            local.balancer(family),
            if admitted { Want::Lands(&[WEB_A]) } else { Want::Drop },
        ));
    }
    for family in Family::ALL {
        let hairpins = [services[0].cluster_ip(family), services[0].balancer(family)];
        rows.extend(hairpins.map(|target| (Client::Pod(WEB_A), target, Want::Lands(&[WEB_A]))));
        for client in [Client::Pod(CLIENT_A), Client::Node(A)] {
            rows.extend(
                [WEB_A, WEB_B]
                    .map(|pod| (client, pod.ips().at(family, BACKEND_PORT), Want::Untouched)),
            );
            rows.push((client, cafe(9).at(family, 443), Want::Untouched));
        }
    }
    cluster.expect(rows.clone());

    // A handshake can pass where full windows, large segments and a firewall's tracking do not.
    for (client, target, want) in rows {
        if matches!(want, Want::Lands(_) | Want::Untouched) {
            let connection = cluster.host(client, target).connect(target).unwrap();
            connection
                .echo(BULK)
                .unwrap_or_else(|error| panic!("{client:?} to {target}: {error:#}"));
        }
    }
    if options.masquerade {
        for family in Family::ALL {
            let seen = cluster.pod(CLIENT_A).connect(cafe(9).at(family, 443)).unwrap().report.peer;
            assert_eq!(seen.ip(), node_ip(A).ip(family), "the CNI's masquerade was skipped");
        }
    }
    if !options.host_ports.is_empty() {
        host_ports_work(&cluster, options);
    }
}

fn host_ports_work(cluster: &TestCluster, options: &Options) {
    let mut clients = vec![Client::Node(A), Client::Pod(CLIENT_B), Client::Outside(office(1), A)];
    // With or without weir, netfilter must see the answers that cross a bridge to translate them back.
    if options.pods == PodWiring::Routed || options.br_netfilter {
        clients.push(Client::Pod(CLIENT_A));
    }
    let mut rows = Vec::new();
    for (client, (family, protocol)) in
        cross(clients, cross(Family::ALL, [Protocol::Tcp, Protocol::Udp]))
    {
        let target = node_ip(A).at(family, HOST_PORT);
        rows.push((cluster.flow(client, target, protocol), WEB_A.ips().at(family, BACKEND_PORT)));
    }
    cluster.check(rows, |_, want, outcome| {
        outcome.verdict() == Verdict::Allow && outcome.addresses() == [*want].into()
    });
}

#[test]
fn plain_routes() {
    everything_works(&Options::default(), &[]);
}

#[test]
fn routes_under_a_strict_firewall() {
    everything_works(&strict(Options::default()), &[]);
}

#[test]
fn routes_under_a_strict_firewall_with_no_fast_path_and_no_offloads() {
    everything_works(&strict(Options { no_offloads: true, ..Options::default() }), SLOW);
}

#[test]
fn flannel_with_its_bridge_overlay_and_br_netfilter() {
    everything_works(
        &strict(Options { between: Between::Vxlan, br_netfilter: true, ..bridged() }),
        &[],
    );
}

#[test]
fn flannel_with_no_fast_path() {
    everything_works(
        &strict(Options { between: Between::Vxlan, br_netfilter: true, ..bridged() }),
        SLOW,
    );
}

#[test]
fn a_bridge_with_no_hairpin_mode_and_no_br_netfilter_and_no_offloads() {
    let pods = PodWiring::Bridge { hairpin: false };
    everything_works(
        &strict(Options { pods, no_offloads: true, ..Options::default() }),
        NO_SOCKETS,
    );
}

#[test]
fn a_bridge_with_no_br_netfilter_and_no_fast_path() {
    everything_works(&strict(bridged()), SLOW);
}

#[test]
fn an_uplink_with_no_ethernet_header() {
    everything_works(&strict(Options { between: Between::Tun, ..Options::default() }), NO_SOCKETS);
}

#[test]
fn an_uplink_with_no_ethernet_header_and_a_bridge_and_no_fast_path() {
    everything_works(&Options { between: Between::Tun, ..bridged() }, SLOW);
}
