//! From policies in a real API server to the packets of two nodes.

use serde_json::json;
use weir_lab::{AgentCommand, Outcome};
use weir_model::Protocol;
use weir_model::Verdict::{Allow, Drop};
use weir_testkit::vendors::{CALICO_STORAGE, CILIUM, crds};

use super::scene::*;
use super::*;
use crate::live::cluster::Live;

/// A server that has the nodes and the pods, and no agent yet.
pub fn with_pods(widest: &[&Service]) -> Live {
    let live = Live::without_agents(widest);
    for it in PODS {
        live.server.apply(&pod(it)).unwrap();
    }
    live
}

/// Waits until new connections come to what `holds` wants.
#[track_caller]
pub fn becomes(
    cluster: &TestCluster,
    client: Client,
    target: SocketAddr,
    holds: impl Fn(&Outcome) -> bool,
) {
    eventually(&format!("a change for {client:?} to {target}"), || {
        holds(&cluster.probe(client, target, Protocol::Tcp))
    });
}

/// As [`reach`], once the agents have followed.
#[track_caller]
fn soon(cluster: &TestCluster, rows: &[(Client, Pod, Verdict)]) {
    for &(client, pod, verdict) in rows {
        becomes(cluster, client, pod.ips().at(Family::V4, BACKEND_PORT), |it| {
            it.verdict() == verdict
        });
    }
    reach(cluster, rows);
}

#[test]
fn packets_follow_policies_and_kinds_of_policy() {
    let live = with_pods(&[]);
    live.cluster.lab.start_agents(&live.agent_command()).unwrap();
    assert_eq!(problems(&live.cluster, A), "");
    // The agents look for a missing kind only now and then, so other scenarios fill the wait.
    live.server.create(&crd()).unwrap();
    other_nodes_pods_are_watched_only_while_a_policy_needs_them(&live);
    a_kind_that_was_installed_meanwhile_is_enforced(&live);
    an_odd_object_is_reported_and_the_rest_go_on(&live);
}

/// It checks nothing, so that objects can be stored which weir cannot read.
fn crd() -> Value {
    let (group, plural) = ("policy.networking.k8s.io", "clusternetworkpolicies");
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{plural}.{group}"),
            "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
        },
        "spec": {
            "group": group, "scope": "Cluster",
            "names": {"kind": "ClusterNetworkPolicy", "plural": plural},
            "versions": [{
                "name": "v1alpha2", "served": true, "storage": true,
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

fn other_nodes_pods_are_watched_only_while_a_policy_needs_them(live: &Live) {
    let (server, cluster) = (&live.server, &live.cluster);
    let all_pods =
        || [A, B].map(|node| cluster.agent(node).status().unwrap()["allPods"].as_bool().unwrap());
    let by_address = admits(WEB_A, blocks(cidrs(&[WEB_B.ips()])));
    server.apply(&by_address).unwrap();
    soon(cluster, &[(by(CLIENT_B), WEB_A, Drop), (by(WEB_B), WEB_A, Allow)]);
    assert_eq!(all_pods(), [false, false]);

    server.apply(&admits(WEB_A, [role("friend")])).unwrap();
    eventually("all pods", || all_pods()[0]);
    server.apply(&playing("friend", CLIENT_B)).unwrap();
    soon(cluster, &[(by(CLIENT_B), WEB_A, Allow), (by(WEB_B), WEB_A, Drop)]);

    // A new agent must not act on the half that it has listed.
    let friends = Family::ALL.map(|family| (CLIENT_B, WEB_A.ips().at(family, BACKEND_PORT)));
    super::changes::under_flows(cluster, &friends, &friends.map(|(_, to)| (WEB_B, to)), || {
        cluster.agent(A).kill().unwrap();
        cluster.agent(A).start().unwrap();
    });

    server.delete(&by_address).unwrap();
    eventually("only local pods", || all_pods() == [false, false]);
    soon(cluster, &[(by(WEB_B), WEB_A, Allow)]);
}

fn a_kind_that_was_installed_meanwhile_is_enforced(live: &Live) {
    let (server, cluster) = (&live.server, &live.cluster);
    // Node B's agent is the one that has run since before the kind was there.
    let deny = tiered("Admin", WEB_B, "ingress", json!([from("Deny", named(CLIENT_A))]));
    server.apply(&deny).unwrap();
    soon(cluster, &[(by(CLIENT_A), WEB_B, Drop), (by(WEB_A), WEB_B, Allow)]);
    server.delete(&deny).unwrap();
    soon(cluster, &[(by(CLIENT_A), WEB_B, Allow)]);
}

fn an_odd_object_is_reported_and_the_rest_go_on(live: &Live) {
    let (server, cluster) = (&live.server, &live.cluster);
    let rule = json!([{"action": "Deny", "to": [{"networks": ["10.0.0.0/99"]}]}]);
    let odd = renamed("odd", tiered("Admin", WEB_A2, "egress", rule));
    server.apply(&odd).unwrap();
    eventually("the report", || problems(cluster, A).contains("ClusterNetworkPolicy odd"));
    // A block with host bits, and one of each family.
    let nets = ["10.244.2.11/31", "fd00:10:244:2::11/127"];
    let rules = json!([{"action": "Deny", "to": [{"networks": nets}]}]);
    server.apply(&tiered("Admin", CLIENT_A, "egress", rules)).unwrap();
    server.apply(&admits(WEB_A, blocks(["::/0"]))).unwrap();
    becomes(cluster, by(CLIENT_B), WEB_A.ips().at(Family::V4, BACKEND_PORT), |it| {
        it.verdict() == Drop
    });
    cluster.expect([(
        by(CLIENT_B),
        WEB_A.ips().at(Family::V6, BACKEND_PORT),
        Want::Lands(&[WEB_A]),
    )]);
    soon(
        cluster,
        &[(by(CLIENT_A), CLIENT_B, Drop), (by(CLIENT_A), WEB_A2, Allow), (by(WEB_A2), WEB_B, Drop)],
    );
    assert_eq!(live.health(), [Some(200); 2]);

    server.delete(&odd).unwrap();
    soon(cluster, &[(by(WEB_A2), WEB_B, Allow)]);
    eventually("the report to go", || !problems(cluster, A).contains("ClusterNetworkPolicy odd"));
}

#[test]
fn with_the_charts_rights_vendors_policies_are_enforced_and_their_caveats_told() {
    let live = with_pods(&[]);
    let (server, cluster) = (&live.server, &live.cluster);
    server.grant_as_chart("").unwrap();
    server.create_all(crds(CILIUM).chain(crds(CALICO_STORAGE))).unwrap();
    let peer = |pod: Pod| json!([{"matchLabels": {"name": pod.name, "io.cilium.k8s.policy.cluster": "east"}}]);
    let http = json!([{"ports": [{"port": BACKEND_PORT.to_string()}], "rules": {"http": [{"path": "/"}]}}]);
    let cilium = json!({
        "apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy", "metadata": {"name": "web"},
        "spec": {
            "endpointSelector": {"matchLabels": {"name": WEB_A.name}},
            "ingress": [{"fromEndpoints": peer(CLIENT_B)}, {"fromEndpoints": peer(WEB_B), "toPorts": http}],
        },
    });
    let calico = json!({
        "apiVersion": "crd.projectcalico.org/v1", "kind": "GlobalNetworkPolicy",
        "metadata": {"name": "default.risky", "annotations": {"projectcalico.org/metadata": r#"{"name":"risky"}"#}},
        "spec": {
            "selector": format!("name == '{}'", WEB_B.name), "serviceAccountSelector": "has(risky)",
            "types": ["Ingress"],
            "ingress": [{"action": "Log"}, {"action": "Allow", "source": {"selector": format!("name == '{}'", WEB_A.name)}}],
        },
    });
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount",
                         "metadata": {"name": "default", "labels": {"risky": "yes"}}});
    for object in [&cilium, &calico, &account] {
        eventually("the CRD", || server.apply(object).is_ok());
    }
    let arguments = vec!["--kubeconfig".into(), server.guest_kubeconfig().into()];
    let agents = AgentCommand { program: WEIR.into(), arguments };
    cluster.lab.start_agents(&agents.with(["--cilium-cluster-name=east"])).unwrap();
    reach(cluster, &[(by(CLIENT_B), WEB_A, Allow), (by(WEB_B), WEB_A, Drop)]);
    reach(cluster, &[(by(WEB_A), WEB_B, Allow), (by(CLIENT_A), WEB_B, Drop)]);

    let status = cluster.agent(A).status().unwrap();
    let caveats = status["caveats"].as_array().unwrap().iter();
    let caveats = Vec::from_iter(caveats.map(|it| json!([it["policy"], it["concern"]])));
    assert_eq!(
        caveats,
        [json!(["default/web", "fails-closed"]), json!(["default.risky", "not-enforced"])]
    );
    assert_eq!(status["problems"], json!([]));
    assert_eq!(cluster.metric(A, "weir_policies_with_caveats"), 2.0);
    let text = cluster.agent(A).weir("status").unwrap().output().unwrap().stdout;
    assert!(String::from_utf8(text).unwrap().contains("caveat: CiliumNetworkPolicy default/web: "));
    let events = || {
        let path = "/api/v1/events?fieldSelector=reason%3DNotEnforcedAsWritten";
        let mut list: Value = serde_json::from_str(&server.get(&[path]).unwrap()[0]).unwrap();
        serde_json::from_value::<Vec<Value>>(list["items"].take()).unwrap()
    };
    eventually("an Event on each", || events().len() >= 2);

    server.patch(&account, &json!({"metadata": {"labels": null}})).unwrap();
    soon(cluster, &[(by(CLIENT_A), WEB_B, Allow)]);
    let uids = [&calico, &cilium].map(|it| server.apply(it).unwrap()["metadata"]["uid"].take());
    let about = Vec::from_iter(events().iter().map(|it| it["involvedObject"]["uid"].clone()));
    assert_eq!(about, uids, "two agents, and one Event for each policy");
    server.delete(&cilium).unwrap();
    soon(cluster, &[(by(WEB_B), WEB_A, Allow)]);
    assert_eq!(cluster.agent(A).status().unwrap()["caveats"].as_array().unwrap().len(), 1);
}
