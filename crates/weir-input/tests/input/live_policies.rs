//! The feed of an agent that enforces policy, against a real kube-apiserver.

use std::time::Duration;

use serde_json::{Value, json};
use weir_input::cluster::{Connection, snapshot};
use weir_input::{Event, Feed, LiveOptions};
use weir_model::{Action, Key, Kind, Object, Policy, TierId, Uid, Update};
use weir_testkit::ApiServer;

use crate::live::{grant, node, started};
use crate::support::{Receiver, placeless, read};

const GROUP: &str = "policy.networking.k8s.io";

fn feed(connection: &Connection) -> Feed {
    let options = LiveOptions {
        only_node: Some("a".into()),
        node: Some("a".into()),
        policy: true,
        ..LiveOptions::default()
    };
    Feed::live(connection.clone(), options).unwrap()
}

pub fn pod(name: &str, node: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name},
           "spec": {"nodeName": node, "containers": [{"name": "main", "image": "app"}]}})
}

fn network_policy(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
           "metadata": {"name": name}, "spec": spec})
}

/// It checks nothing, so that objects can be stored which weir cannot read.
fn crd(kind: &str, version: &str) -> Value {
    let plural = kind.to_lowercase().replace("policy", "policies");
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
           "metadata": {"name": format!("{plural}.{GROUP}"),
                        "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"}},
           "spec": {"group": GROUP, "scope": "Cluster", "names": {"kind": kind, "plural": plural},
                    "versions": [{"name": version, "served": true, "storage": true,
                                  "schema": {"openAPIV3Schema": schema}}]}})
}

fn wide(kind: &str, version: &str, name: &str, mut spec: Value) -> Value {
    spec["subject"] = json!({"namespaces": {}});
    json!({"apiVersion": format!("{GROUP}/{version}"), "kind": kind,
           "metadata": {"name": name}, "spec": spec})
}

/// A new CRD is served only after a moment.
pub async fn create_soon(server: &ApiServer, object: &Value) {
    for _ in 0..300 {
        if server.create(object).is_ok() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    server.create(object).unwrap();
}

fn pods(receiver: &Receiver) -> String {
    Vec::from_iter(receiver.cluster.pods().map(|pod| pod.key.name.as_str())).join(" ")
}

fn policy<'a>(receiver: &'a Receiver, name: &str) -> Option<&'a Policy> {
    receiver.cluster.policies().find(|policy| policy.key.name == name)
}

#[tokio::test]
async fn other_nodes_pods_are_followed_only_while_they_are_wanted() {
    let (server, connection) = started();
    let mine = server.create(&pod("mine", "a")).unwrap();
    let shut = network_policy("shut", json!({}));
    server
        .create_all([node("a"), node("b"), pod("theirs", "b"), pod("unplaced", ""), shut])
        .unwrap();

    let mut receiver = Receiver::synced(feed(&connection)).await;
    assert_eq!((pods(&receiver).as_str(), receiver.all_pods), ("mine", false));
    assert_eq!((receiver.cluster.nodes().count(), receiver.cluster.policies().count()), (2, 1));
    assert!(receiver.cluster.namespaces().any(|it| it.name == "default"));
    assert!(receiver.problems.is_empty(), "missing CRDs are no problem: {:?}", receiver.problems);
    let uid = receiver.cluster.pod(&Key::new("default", "mine")).unwrap().uid;
    assert_eq!(uid, mine["metadata"]["uid"].as_str().map(Uid::of));

    for (wanted, names) in [(true, "mine theirs"), (false, "mine"), (true, "mine theirs")] {
        receiver.forget();
        receiver.feed.want_all_pods(wanted);
        receiver.until("the switch", |it| it.all_pods == wanted).await;
        let is_list = |it: &&Event| matches!(it, Event::Update(Update::Replace(Kind::Pod, _)));
        assert_eq!(receiver.events.iter().filter(is_list).count(), 1);
        assert_eq!(pods(&receiver), names);
        assert_eq!(Vec::from_iter(&receiver.touched.pods), [&Key::new("default", "theirs")]);
    }
    server.create_all([pod("new-here", "a"), pod("new-there", "b")]).unwrap();
    server.delete(&pod("mine", "a")).unwrap();
    server.patch_status(&pod("theirs", "b"), &json!({"phase": "Succeeded"})).unwrap();
    receiver.until("both watches", |it| pods(it) == "new-here new-there").await;

    // An agent that starts now must know every pod before it acts, whatever it asks meanwhile.
    let peers = json!({"ingress": [{"from": [{"podSelector": {}}]}]});
    server.create(&network_policy("friends", peers)).unwrap();
    receiver.until("the policy", |it| policy(it, "friends").is_some()).await;
    let mut restarted = feed(&connection);
    let mut all_pods = false;
    loop {
        restarted.want_all_pods(false);
        match restarted.next().await {
            Event::AllPods(all) => all_pods = all,
            Event::Synced => break,
            _ => {}
        }
    }
    assert!(all_pods);
}

const KINDS: [(&str, &str); 3] = [
    ("ClusterNetworkPolicy", "v1alpha2"),
    ("AdminNetworkPolicy", "v1alpha1"),
    ("BaselineAdminNetworkPolicy", "v1alpha1"),
];

fn rule(action: &str, cidr: &str) -> Value {
    json!({"action": action, "to": [{"networks": [cidr]}]})
}

fn cnp(name: &str, tier: &str, rules: Value) -> Value {
    wide(KINDS[0].0, KINDS[0].1, name, json!({"tier": tier, "priority": 5, "egress": rules}))
}

#[tokio::test]
async fn crds_come_and_go_and_live_policies_read_as_their_manifests_do() {
    let (server, connection) = started();
    let mut receiver = Receiver::synced(feed(&connection)).await;
    server.create_all(KINDS.map(|(kind, version)| crd(kind, version))).unwrap();
    let deny = json!([rule("Deny", "10.0.0.0/8")]);
    let good = [
        cnp("good", "Admin", deny.clone()),
        wide(KINDS[1].0, KINDS[1].1, "older", json!({"priority": 1, "egress": deny})),
        wide(KINDS[2].0, KINDS[2].1, "default", json!({"egress": deny})),
        // The server fills in the defaults here, and weir must arrive at the same.
        network_policy(
            "defaults",
            json!({"ingress": [null], "egress": [{"ports": [{"port": 1}, null]}]}),
        ),
    ];
    for object in &good {
        create_soon(&server, object).await;
    }
    receiver.until("all four kinds", |it| it.cluster.policies().count() == 4).await;
    let (listed, problems) =
        std::thread::scope(|it| it.spawn(|| snapshot(&connection, Default::default())).join())
            .unwrap()
            .unwrap();
    for object in read(Value::from(good.to_vec()).to_string()).unwrap().objects {
        let Object::Policy(written) = object else { panic!("{object:?}") };
        let mut written = (*written).clone();
        let live = receiver.cluster.policy(&written.id()).unwrap();
        written.policy_types.clone_from(&live.policy_types);
        assert_eq!(placeless(&written), placeless(live));
        assert!(listed.contains(&live.clone().into()) && problems.is_empty());
    }

    server.delete(&crd(KINDS[0].0, KINDS[0].1)).unwrap();
    let is_clean = |it: &Receiver| it.problems.is_empty() && it.unreachable.is_none();
    receiver.until("its end", |it| it.cluster.policies().count() == 3 && is_clean(it)).await;
}

#[tokio::test]
async fn a_policy_that_cannot_be_read_keeps_its_last_good_version_or_fails_closed() {
    let (server, connection) = started();
    let mut receiver = Receiver::synced(feed(&connection)).await;
    server.create(&crd(KINDS[0].0, KINDS[0].1)).unwrap();
    let good = cnp("good", "Admin", json!([rule("Deny", "10.0.0.0/8")]));
    create_soon(&server, &good).await;
    receiver.until("the policy", |it| policy(it, "good").is_some()).await;

    let before = policy(&receiver, "good").cloned();
    server.patch(&good, &cnp("good", "Admin", json!([rule("Deny", "nonsense")]))).unwrap();
    receiver.until("the bad edit", |it| it.reports("good cannot be read")).await;
    assert_eq!(policy(&receiver, "good"), before.as_ref(), "the last good version stays");

    let actions = |it: &Receiver, name| {
        let rules = policy(it, name).into_iter().flat_map(|policy| &policy.rules.egress);
        Vec::from_iter(rules.map(|rule| (rule.action, rule.failed_closed)))
    };
    let (accept, bad) = (rule("Accept", "10.0.0.0/8"), rule("Pass", "nonsense"));
    let born_bad = cnp("born-bad", "Baseline", json!([accept, rule("Accept", "nonsense"), bad]));
    server.create(&born_bad).unwrap();
    let want = [(Action::Allow, false), (Action::Allow, true), (Action::Deny, true)];
    receiver.until("its stand-in", |it| actions(it, "born-bad") == want).await;
    assert!(receiver.reports("born-bad cannot be read"));
    server.patch(&born_bad, &cnp("born-bad", "Future", json!([accept]))).unwrap();
    receiver.until("the next", |it| actions(it, "born-bad") == [(Action::Allow, true)]).await;
    assert_eq!(policy(&receiver, "born-bad").unwrap().tier, TierId::ADMIN);

    let mut restarted = Receiver::synced(feed(&connection)).await;
    restarted
        .until("a stand-in from a list", |it| actions(it, "good") == [(Action::Deny, true)])
        .await;
}

#[tokio::test]
async fn a_policy_whose_crd_moves_to_another_version_stays_in_force() {
    let (server, connection) = started();
    let (kind, old) = ("ClusterNetworkPolicy", "v1alpha2");
    let mut moved = crd(kind, old);
    server.create(&moved).unwrap();
    let deny = json!([{"action": "Deny", "to": [{"networks": ["10.0.0.0/8"]}]}]);
    let spec = json!({"tier": "Admin", "priority": 5, "egress": deny});
    create_soon(&server, &wide(kind, old, "deny", spec)).await;
    let mut receiver = Receiver::synced(feed(&connection)).await;

    let versions = moved["spec"]["versions"].as_array_mut().unwrap();
    versions.push(crd(kind, "v1")["spec"]["versions"][0].take());
    (versions[0]["served"], versions[0]["storage"]) = (false.into(), false.into());
    server.patch(&moved, &moved).unwrap();
    let is_told = |it: &Receiver| {
        it.unreachable.as_ref().is_some_and(|it| it.contains("in v1, and weir reads v1alpha2"))
    };
    receiver.until("the report", is_told).await;
    assert!(policy(&receiver, "deny").is_some());
    // An agent that starts now leaves the datapath as it is.
    let mut restarted = Receiver::new(feed(&connection));
    restarted.until("the report", is_told).await;
    restarted.wait(Duration::from_secs(1)).await;
    assert_eq!(restarted.synced, 0);

    moved["spec"]["versions"][0]["served"] = true.into();
    server.patch(&moved, &moved).unwrap();
    restarted.until("its return", |it| it.synced == 1 && policy(it, "deny").is_some()).await;
}

#[tokio::test]
async fn nothing_is_synced_while_a_kind_of_policy_is_forbidden() {
    let (server, _) = started();
    let mut resources = vec![
        "services",
        "endpointslices",
        "servicecidrs",
        "nodes",
        "pods",
        "namespaces",
        "networkpolicies",
        "clusternetworkpolicies",
        "baselineadminnetworkpolicies",
    ];
    grant(&server, &resources);
    let guest = Connection { kubeconfig: Some(server.guest_kubeconfig()), context: None };
    let mut receiver = Receiver::new(feed(&guest));
    let is_refused = |it: &Receiver| {
        let lists = it.events.iter().filter(|it| matches!(it, Event::Update(Update::Replace(..))));
        lists.count() >= 9
            && it.unreachable.as_ref().is_some_and(|it| it.contains("on adminnetworkpolicies"))
    };
    receiver.until("the refusal", is_refused).await;
    assert_eq!(receiver.synced, 0);
    resources.push("adminnetworkpolicies");
    grant(&server, &resources);
    receiver.until("the sync", |it| it.synced == 1 && it.unreachable.is_none()).await;
}
