//! Ways around policy that a bridge might offer.

use serde_json::json;
use weir_lab::{HostPort, Options};
use weir_model::{Family, Protocol, Verdict};

use super::{expect, switched};
use crate::craft;
use crate::manifests::*;
use crate::policy::scene::*;
use crate::policy::{assert_never_delivered, counted, plug_in, start_with, udp_from};
use crate::test_cluster::{Client, Want, cross, eventually, key};

#[test]
fn a_pod_can_neither_forge_its_source_nor_go_around_the_bridge() {
    let policies = [admits(WEB_A, [named(WEB_A2)]), no_egress(CLIENT_A)];
    let cluster = start_with(&switched(), &[], &Scene::new(&[]).with(policies));
    let thief = cluster.pod(CLIENT_A);
    for family in Family::ALL {
        let forged = [WEB_A2.ips(), node_ip(A)].map(|from| {
            craft::udp(from.at(family, 5000), WEB_A.ips().at(family, BACKEND_PORT), b"forged")
        });
        assert_never_delivered(&cluster, &[WEB_A], b"forged", || {
            thief.send_packets(&forged).unwrap()
        });
    }
    eventually("the count", || counted(&cluster, A, "dropped", "forged-source") == 4);

    // The node's own stack takes what bears the MAC of the veth's other end.
    let veth = cluster.lab.veth(&key(CLIENT_A)).unwrap();
    let link = cluster.node(A).run(&format!("ip -br link show {veth}")).unwrap();
    let mac = link.split_whitespace().nth(2).unwrap();
    for family in Family::ALL {
        thief
            .run(&format!("ip neigh replace {} lladdr {mac} dev eth0", gateway(A).ip(family)))
            .unwrap();
        let packet = craft::udp(
            CLIENT_A.ips().at(family, 5000),
            WEB_B.ips().at(family, BACKEND_PORT),
            b"around",
        );
        assert_never_delivered(&cluster, &[WEB_B], b"around", || {
            thief.send_packets(&[packet]).unwrap()
        });
    }
}

#[test]
fn only_what_the_node_made_passes_as_the_nodes() {
    let cluster = start_with(&switched(), &[], &Scene::new(&[]).with([no_ingress(WEB_A)]));
    // As portmap or an egress gateway might, the node gives others' packets its own address.
    let chain =
        "add table inet t ; add chain inet t c { type nat hook postrouting priority 100 ; }";
    cluster
        .node(A)
        .run(&format!("nft {chain} ; add rule inet t c oifname cni0 masquerade"))
        .unwrap();
    expect(
        &cluster,
        Family::ALL.into_iter().flat_map(|family| {
            let target = WEB_A.ips().at(family, BACKEND_PORT);
            [
                (Client::Node(A), target, Want::Lands(&[WEB_A])),
                (Client::Node(B), target, Want::Drop),
            ]
        }),
    );
}

#[test]
fn fragments_and_sctp_open_no_more_than_was_asked() {
    let rule = json!([{"action": "Deny", "from": [{"pods": named(CLIENT_A)}], "protocols": [{"udp": {"destinationPort": {"number": BACKEND_PORT}}}]}]);
    let policies = [
        tiered("Admin", WEB_A, "ingress", rule),
        ingress(WEB_A2, json!([{"ports": ports([BACKEND_PORT])}])),
    ];
    let cluster = start_with(&switched(), &[], &Scene::new(&[]).with(policies));
    for family in Family::ALL {
        let [denied, allowed, open] =
            [WEB_A, WEB_A2, WEB_B].map(|pod| pod.ips().at(family, BACKEND_PORT));
        let client = cluster.pod(CLIENT_A);
        assert_never_delivered(&cluster, &[WEB_A], b"crumb", || {
            client.udp(denied).unwrap().socket.send(&b"crumb".repeat(800)).unwrap();
        });
        let (by_port, unpoliced) = (client.udp(allowed).unwrap(), client.udp(open).unwrap());
        by_port.ask().unwrap();
        for flow in [by_port, unpoliced] {
            flow.echo(4000, weir_lab::TIMEOUT).unwrap();
        }
        let sctp = [allowed, open]
            .map(|to| cluster.probe(Client::Pod(CLIENT_A), to, Protocol::Sctp).verdict());
        assert_eq!(sctp, [Verdict::Drop, Verdict::Allow]);
    }
    let problems = cluster.agent(A).status().unwrap()["problems"].to_string();
    assert!(
        problems.contains("lacks SCTP, so the SCTP ports of NetworkPolicy default/into-web-a2"),
        "{problems}"
    );
}

#[test]
fn a_new_pod_inherits_no_connection_from_its_addresss_last_holder() {
    const HEIR: Pod = Pod { name: "heir", ..WEB_A };
    let scene = Scene::new(&[]).with([no_ingress(HEIR)]);
    let cluster = start_with(&switched(), &[], &scene);
    let flows = cross([CLIENT_A, CLIENT_B], Family::ALL).into_iter();
    let flows = Vec::from_iter(flows.map(|(from, family)| {
        udp_from(&cluster.pod(from), 5000, WEB_A.ips().at(family, BACKEND_PORT))
    }));
    flows.iter().for_each(|flow| drop(flow.ask().unwrap()));

    let later = scene.without(&[WEB_A]).with([pod(HEIR)]);
    cluster.feed_agents(&later);
    plug_in(&cluster, &later, HEIR);
    // The node has learned the old pod's MAC, and the probe that shows the silence is its own.
    for flag in ["-4", "-6"] {
        cluster.node(A).run(&format!("ip {flag} neigh flush dev cni0")).unwrap();
    }
    assert_never_delivered(&cluster, &[HEIR], b"inherited", || {
        for flow in &flows {
            flow.socket.send(b"inherited").unwrap();
        }
    });
}

#[test]
fn what_the_node_routes_or_translates_back_to_a_pod_is_checked_there() {
    let host_port = HostPort {
        pod: key(WEB_A),
        protocol: Protocol::Tcp,
        host_port: 8888,
        host_ip: None,
        container_port: BACKEND_PORT,
    };
    let options = Options { host_ports: vec![host_port], ..switched() };
    let scene = Scene::new(&[]).with([admits(WEB_A, [named(CLIENT_A)])]);
    let cluster = start_with(&options, &["--allow-forged-sources", "default"], &scene);
    for family in Family::ALL {
        // The pod is a router, and this address lies behind it.
        let (behind, router) =
            (Dual::new("192.0.2.9", "2001:db8:2::9").ip(family), cluster.pod(WEB_A));
        router.run(&format!("ip addr add {behind} dev lo")).unwrap();
        cluster
            .node(A)
            .run(&format!("ip route add {behind} via {}", WEB_A.ips().ip(family)))
            .unwrap();
        let _server =
            cluster.lab.listen(&router, (behind, 7000).into(), Protocol::Tcp, false).unwrap();

        for target in [(behind, 7000).into(), node_ip(A).at(family, 8888)] {
            assert_eq!(
                cluster.pod(CLIENT_A).connect(target).unwrap().report.host,
                WEB_A.reported()
            );
            assert_eq!(
                cluster.probe(Client::Pod(WEB_A2), target, Protocol::Tcp).verdict(),
                Verdict::Drop
            );
        }
    }
}
