//! Cilium's and Calico's policies, where they ask more of the datapath than Kubernetes' own.

use serde_json::json;
use weir_lab::HostPort;
use weir_model::Protocol;
use weir_model::Verdict::{Allow, Drop};

use super::scene::*;
use super::*;
use crate::cases::{files, hold};

fn all_hold(wiring: &str) {
    hold(files("vendor").into_iter().map(|file| vec![file]), &["--wiring", wiring]);
}

#[test]
fn every_case_holds_on_routed_veths() {
    all_hold("routed");
}

#[test]
fn every_case_holds_on_a_bridge() {
    all_hold("bridge");
}

/// It keeps the pod's own node out, and isolates nothing.
fn denies_its_node(pod: Pod) -> Value {
    json!({
        "apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy", "metadata": {"name": "no-host"},
        "spec": {
            "endpointSelector": named(pod)["podSelector"], "enableDefaultDeny": {"ingress": false},
            "ingressDeny": [{"fromEntities": ["host"]}],
        },
    })
}

#[test]
fn a_rule_that_denies_the_own_node_holds_on_every_way_from_it() {
    let web = Service::new(1, &[WEB_A]);
    let plain = Scene::new(&[&web]);
    both_ways(&plain.with([denies_its_node(WEB_A)]), |cluster| {
        let own = [Client::Node(A), by(HOST_A)];
        let direct = Family::ALL.map(|family| WEB_A.ips().at(family, BACKEND_PORT));
        let targets =
            [direct.to_vec(), Family::ALL.map(|it| web.frontends(A, it)).concat()].concat();
        let expect = |want| {
            cluster.expect(cross(own, &targets).into_iter().map(|(by, &to)| (by, to, want)));
        };
        expect(Want::Drop);
        reach(
            cluster,
            &[
                (Client::Node(A), WEB_A2, Allow),
                (Client::Node(B), WEB_A, Allow),
                (by(CLIENT_A), WEB_A, Allow),
                // The node's replies are not its connections.
                (by(WEB_A), HOST_A, Allow),
            ],
        );
        // These arrive with the node's address, after SNAT.
        let others =
            [Client::Outside(office(1), A), by(WEB_A)].map(|it| (it, Want::Lands(&[WEB_A])));
        through(cluster, |family| web.node_port(A, family), &others);

        cluster.feed_agents(&plain.with([audited(denies_its_node(WEB_A))]));
        expect(Want::Lands(&[WEB_A]));
        assert!(counted(cluster, A, "audited", "would-drop") > 0);
    });
}

#[test]
fn it_holds_through_a_host_port_too() {
    let (host_port, container_port) = (7000, BACKEND_PORT);
    let mapping = HostPort {
        pod: key(WEB_A),
        protocol: Protocol::Tcp,
        host_port,
        host_ip: None,
        container_port,
    };
    let options =
        Options { masquerade: true, br_netfilter: true, host_ports: vec![mapping], ..bridged() };
    let cluster = start_with(&options, &[], &Scene::new(&[]).with([denies_its_node(WEB_A)]));
    let clients = [(Client::Node(A), Drop), (Client::Outside(office(1), A), Allow)];
    let rows = cross(clients, Family::ALL).into_iter().map(|((client, verdict), family)| {
        (cluster.flow(client, node_ip(A).at(family, host_port), Protocol::Tcp), verdict)
    });
    cluster.check(rows.collect(), |_, &verdict, outcome| outcome.verdict() == verdict);
}
