//! What counts as the node's own traffic, and what a Service does to a flow's source.

use serde_json::json;
use weir_lab::HostPort;
use weir_model::Protocol;
use weir_model::Verdict::{Allow, Drop};

use super::scene::*;
use super::*;

#[test]
fn a_pod_cannot_be_shut_off_from_its_own_node_but_can_be_kept_from_calling_it() {
    let web = Service::new(1, &[WEB_A]);
    let deny_all = tiered("Admin", WEB_A, "ingress", json!([from("Deny", any_pod())]));
    let scene = Scene::new(&[&web]).with([
        no_ingress(WEB_A),
        no_egress(WEB_A),
        deny_all,
        // A hostNetwork pod is its node: no policy selects it, as subject or as peer.
        no_ingress(HOST_A),
        no_egress(HOST_A),
        admits(WEB_A2, [any_pod()]),
        calls(CLIENT_A, [any_pod()]),
        admits(WEB_B, blocks(cidrs(&[node_ip(A)]))),
        calls(CLIENT_B, blocks(cidrs(&[node_ip(B)]))),
    ]);
    both_ways(&scene, |cluster| {
        reach(
            cluster,
            &[
                (Client::Node(A), WEB_A, Allow),
                (by(HOST_A), WEB_A, Allow),
                (Client::Node(B), WEB_A, Drop),
                (by(HOST_B), WEB_A2, Drop),
                (by(HOST_A), WEB_B, Allow),
                (by(WEB_A), HOST_A, Drop),
                (by(CLIENT_A), HOST_A, Drop),
                (by(WEB_A2), HOST_A, Allow),
                (by(CLIENT_B), HOST_B, Allow),
                (by(CLIENT_B), HOST_A, Drop),
            ],
        );
        let targets = Family::ALL.map(|family| web.frontends(A, family)).concat();
        let clients = [(Client::Node(A), Want::Lands(&[WEB_A])), (Client::Node(B), Want::Drop)];
        cluster.expect(cross(clients, targets).into_iter().map(|((by, want), to)| (by, to, want)));
        through(cluster, |family| gateway(A).at(family, BACKEND_PORT), &[(by(WEB_A), Want::Drop)]);
    });
}

#[test]
fn outside_traffic_is_checked_as_it_reached_the_node_and_never_as_the_nodes_own() {
    let web = Service::new(1, &[WEB_A]);
    let plain = Scene::new(&[&web]);
    let own_addresses = cidrs(&[node_ip(A), second_node_ip(A), gateway(A)]);
    let outside = [(office(1), A), (cafe(1), A), (office(2), B)];
    both_ways(&plain, |cluster| {
        let lands = Want::Lands(&[WEB_A]);
        for (policy, wants) in [
            (admits(WEB_A, blocks(&own_addresses)), [Want::Drop; 3]),
            (admits(WEB_A, blocks(OFFICE)), [lands, Want::Drop, Want::Drop]),
            (admits(WEB_A, blocks(cidrs(&[node_ip(B)]))), [Want::Drop, Want::Drop, lands]),
        ] {
            cluster.feed_agents(&plain.with([policy]));
            let rows = cross(outside.into_iter().zip(wants), Family::ALL).into_iter();
            cluster.expect(rows.flat_map(|(((source, via), want), family)| {
                [web.node_port(via, family), web.balancer(family)]
                    .map(|target| (Client::Outside(source, via), target, want))
            }));
        }

        cluster.feed_agents(&plain.with([no_ingress(WEB_A)]));
        assert_never_delivered(cluster, &[WEB_A], b"from the node", || {
            for (own, family) in cross([node_ip(A), second_node_ip(A), gateway(A)], Family::ALL) {
                let targets = [WEB_A.ips().at(family, BACKEND_PORT), web.balancer(family)];
                let packets =
                    targets.map(|to| craft::udp(own.at(family, 4000), to, b"from the node"));
                cluster.outside(cafe(1).ip(family), A).send_packets(&packets).unwrap();
                cluster.pod(CLIENT_A).send_packets(&packets).unwrap();
            }
        });
    });
}

#[test]
fn what_netfilter_gives_the_nodes_address_is_not_the_nodes_own() {
    let host_port = |protocol| HostPort {
        pod: key(WEB_A),
        protocol,
        host_port: 7000,
        host_ip: None,
        container_port: BACKEND_PORT,
    };
    let host_ports = [Protocol::Tcp, Protocol::Udp].map(host_port).into();
    let scene = Scene::new(&[]).with([no_ingress(WEB_A)]);
    let options = Options { masquerade: true, br_netfilter: true, host_ports, ..bridged() };
    let cluster = start_with(&options, &[], &scene);
    let clients = [
        (Client::Node(A), Allow),
        (Client::Outside(office(1), A), Drop),
        (by(CLIENT_A), Drop),
        (by(WEB_A), Drop),
    ];
    let check = |clients: &[(Client, Verdict)]| {
        let rows = cross(cross(clients, Family::ALL), [Protocol::Tcp, Protocol::Udp]).into_iter();
        let rows = rows.map(|((&(client, verdict), family), protocol)| {
            (cluster.flow(client, node_ip(A).at(family, 7000), protocol), verdict)
        });
        cluster.check(rows.collect(), |_, &verdict, outcome| {
            outcome.verdict() == verdict && outcome.hosts().iter().all(|it| *it == WEB_A.reported())
        });
    };
    check(&clients);
    cluster.feed_agents(
        &scene.with([admits(WEB_A, [blocks(OFFICE), vec![named(CLIENT_A)]].concat())]),
    );
    check(&[(clients[1].0, Allow), (clients[2].0, Allow), (Client::Outside(cafe(1), A), Drop)]);
}

#[test]
fn a_pod_that_a_service_sends_back_to_itself_is_checked_as_if_it_had_left() {
    let web = Service::new(1, &[WEB_A]);
    let plain = Scene::new(&[&web]);
    let itself = || [named(WEB_A)];
    let deny = tiered("Admin", WEB_A, "ingress", json!([from("Deny", named(WEB_A))]));
    both_ways(&plain, |cluster| {
        for (policies, want) in [
            (vec![no_ingress(WEB_A)], Want::Drop),
            (vec![admits(WEB_A, itself()), calls(WEB_A, itself())], Want::Lands(&[WEB_A])),
            (vec![admits(WEB_A, itself()), no_egress(WEB_A)], Want::Drop),
            (vec![deny.clone()], Want::Drop),
        ] {
            cluster.feed_agents(&plain.with(policies));
            let rows = Family::ALL.map(|family| {
                [
                    (by(WEB_A), web.cluster_ip(family), want),
                    (by(WEB_A), web.node_port(A, family), want),
                    (by(WEB_A), WEB_A.ips().at(family, BACKEND_PORT), Want::Lands(&[WEB_A])),
                ]
            });
            cluster.expect(rows.concat());
        }
    });
}
