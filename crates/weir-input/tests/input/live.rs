//! The live readers against a real kube-apiserver.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::sync::Arc;

use serde_json::{Value, json};
use weir_input::cluster::{Connection, snapshot};
use weir_input::{Event, Feed, LiveOptions};
use weir_model::{Key, Kind, Object, Update};
use weir_testkit::{ApiServer, documents};

use crate::support::{Receiver, cases, placeless, read};

pub fn service(name: &str, port: u16) -> Value {
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name},
           "spec": {"ports": [{"port": port}]}})
}

pub fn slice(name: &str, port: u32) -> Value {
    json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
           "metadata": {"name": name, "labels": {"kubernetes.io/service-name": "web"}},
           "ports": [{"port": port}], "endpoints": [{"addresses": ["10.244.1.5"]}]})
}

pub fn node(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
}

fn slice_port(receiver: &Receiver, name: &str) -> Option<u16> {
    Some(receiver.cluster.slice(&Key::new("default", name))?.ports[0].port)
}

/// Lets the guest list and watch `resources`, and no others.
pub fn grant(server: &ApiServer, resources: &[&str]) {
    let rbac = "rbac.authorization.k8s.io/v1";
    let rule = json!({"apiGroups": ["*"], "resources": resources, "verbs": ["list", "watch"]});
    let role = json!({"apiVersion": rbac, "kind": "ClusterRole", "metadata": {"name": "weir"},
                          "rules": [rule]});
    let binding = json!({"apiVersion": rbac, "kind": "ClusterRoleBinding",
                             "metadata": {"name": "weir"},
                             "roleRef": {"kind": "ClusterRole", "name": "weir"},
                             "subjects": [{"kind": "User", "name": "guest"}]});
    server.apply(&role).and(server.apply(&binding)).unwrap();
}

pub fn started() -> (ApiServer, Connection) {
    let server = ApiServer::start_alone().unwrap();
    server.enter().unwrap();
    let connection = Connection { kubeconfig: Some(server.kubeconfig()), context: None };
    (server, connection)
}

/// A server with Services and slices of every sort, and a feed that has listed them for node `a`.
async fn followed() -> (ApiServer, Receiver) {
    let (server, connection) = started();
    let (mut headless, mut foreign) = (service("headless", 1), service("foreign", 1));
    headless["spec"]["clusterIP"] = "None".into();
    foreign["metadata"]["labels"] = json!({"service.kubernetes.io/service-proxy-name": ""});
    let nodes = [node("a"), node("b")];
    let slices = [slice("web-1", 8080), slice("web-2", 8080), slice("born-bad", 70_000)];
    let services = [service("web", 80), service("doomed", 80), headless, foreign];
    server.create_all(nodes.into_iter().chain(slices).chain(services)).unwrap();

    let feed = Feed::live(
        connection,
        LiveOptions { only_node: Some("a".into()), ..LiveOptions::default() },
    )
    .unwrap();
    (server, Receiver::synced(feed).await)
}

/// Makes the slice `web-1` unreadable.
async fn spoil(server: &ApiServer, receiver: &mut Receiver) {
    server.patch(&slice("web-1", 0), &slice("web-1", 70_000)).unwrap();
    receiver.until("a bad object", |it| it.reports("web-1 cannot be read: `port`")).await;
    assert_eq!(slice_port(receiver, "web-1"), Some(8080), "the last good version stays");
}

#[tokio::test]
async fn the_feed_lists_and_follows_edits_and_a_bad_object_fails_alone() {
    let (server, mut receiver) = followed().await;
    let names = Vec::from_iter(receiver.cluster.services().map(|it| it.key.name.as_str()));
    assert_eq!(names, ["doomed", "foreign", "headless", "kubernetes", "web"]);
    assert_eq!(Vec::from_iter(receiver.cluster.nodes().map(|it| it.name.as_str())), ["a"]);
    assert_eq!(receiver.cluster.service_cidrs().count(), 1);
    assert_eq!(
        (slice_port(&receiver, "web-1"), slice_port(&receiver, "born-bad")),
        (Some(8080), None)
    );
    assert_eq!(Vec::from_iter(receiver.problems.keys()), ["EndpointSlice default/born-bad"]);

    server.patch(&service("web", 0), &service("web", 81)).unwrap();
    server.delete(&slice("born-bad", 0)).unwrap();
    receiver.until("an edit", |it| it.port("web") == Some(81) && it.problems.is_empty()).await;
    spoil(&server, &mut receiver).await;
}

#[tokio::test]
async fn the_feed_lists_again_after_its_server_has_forgotten_the_past() {
    let (mut server, mut receiver) = followed().await;
    server.delete(&slice("born-bad", 0)).unwrap();
    spoil(&server, &mut receiver).await;
    receiver.forget();
    server.stop();
    receiver.until("the loss of the server", |it| it.unreachable.is_some()).await;
    assert!(receiver.touched.is_empty());
    // The feed does not run while this thread blocks, and the server forgets what came before, so
    // the feed can learn of these only by listing.
    server.restart().unwrap();
    server.delete(&service("doomed", 0)).unwrap();
    server.delete(&slice("web-2", 0)).unwrap();
    server.restart().unwrap();
    let caught_up =
        |it: &Receiver| it.port("doomed").is_none() && slice_port(it, "web-2").is_none();
    receiver.until("the relist", |it| it.unreachable.is_none() && caught_up(it)).await;
    let is_relist = |it: &&Event| matches!(it, Event::Update(Update::Replace(Kind::Service, _)));
    assert_ne!(receiver.events.iter().filter(is_relist).count(), 0);
    assert!(!receiver.touched.nodes && !receiver.touched.service_cidrs);
    assert_eq!(slice_port(&receiver, "web-1"), Some(8080), "the last good version stays");
    assert!(receiver.reports("web-1"));

    server.patch(&slice("web-1", 0), &slice("web-1", 9090)).unwrap();
    receiver.until("the mended object", |it| slice_port(it, "web-1") == Some(9090)).await;
    assert_eq!((receiver.problems.len(), receiver.synced), (0, 1));
}

/// As behind a firewall that has forgotten the connection.
#[tokio::test]
async fn the_feed_notices_a_connection_that_dies_with_no_reset() {
    let (server, mut receiver) = followed().await;
    let nft = |rules| assert!(Command::new("nft").arg(rules).status().unwrap().success());
    nft("table inet cut { chain in { type filter hook input priority 0; tcp dport 6443 drop; }; }");
    receiver.until("the dead connection", |it| it.unreachable.is_some()).await;
    nft("delete table inet cut");
    receiver.until("the return", |it| it.unreachable.is_none()).await;
    server.delete(&service("web", 0)).unwrap();
    receiver.until("a delete", |it| it.port("web").is_none()).await;
}

#[tokio::test]
async fn service_cidrs_may_be_forbidden() {
    let (server, _) = started();
    let guest = Connection { kubeconfig: Some(server.guest_kubeconfig()), context: None };
    let mut receiver = Receiver::new(Feed::live(guest, LiveOptions::default()).unwrap());
    receiver.until("the refusal", |it| it.unreachable.is_some()).await;
    assert!(receiver.unreachable.as_ref().unwrap().contains("grant `list` and `watch`"));
    assert_eq!(receiver.synced, 0);

    grant(&server, &["services", "endpointslices", "nodes"]);
    receiver.until("a sync", |it| it.synced == 1 && it.unreachable.is_none()).await;
    assert!(receiver.reports("may not list servicecidrs"), "{:?}", receiver.problems);
    grant(&server, &["*"]);
    let whole = |it: &Receiver| it.cluster.service_cidrs().count() == 1 && it.problems.is_empty();
    receiver.until("the ServiceCIDRs", whole).await;
}

/// Without what only the server chooses.
fn comparable(objects: Vec<Object>, written: &[Object]) -> BTreeMap<(Kind, Key), String> {
    let mut all = BTreeMap::new();
    for mut object in objects {
        let id = (object.kind(), object.key());
        let Some(written) = written.iter().find(|it| (it.kind(), it.key()) == id) else { continue };
        match (&mut object, written) {
            (Object::Pod(pod), _) => {
                let pod = Arc::make_mut(pod);
                (pod.created, pod.uid) = (None, None);
            }
            (Object::Service(service), Object::Service(written)) => {
                let service = Arc::make_mut(service);
                (service.created, service.families) = (None, Vec::new());
                let health = &mut service.health_check_node_port;
                *health = written.health_check_node_port.and(*health);
                for (port, written) in service.ports.iter_mut().zip(&written.ports) {
                    port.node_port = written.node_port.and(port.node_port);
                }
            }
            _ => {}
        }
        all.insert(id, placeless(&object));
    }
    all
}

#[test]
fn a_cluster_reads_like_the_files_that_made_it() {
    let (server, connection) = started();
    for case in cases() {
        let text = fs::read_to_string(&case).unwrap();
        let written = read(&text).unwrap().objects;
        let objects = documents(&text).unwrap();
        let mut dump = Vec::new();
        for object in &objects {
            let mut object = object.clone();
            // The server sets this itself, on a delete; here a finalizer holds the object then.
            let metadata = object["metadata"].as_object_mut().unwrap();
            let terminating = metadata.remove("deletionTimestamp").is_some();
            if terminating {
                metadata.insert("finalizers".into(), json!(["weir.dev/test"]));
            }
            dump.push(server.apply(&object).unwrap_or_else(|error| panic!("{case:?}: {error:#}")));
            if terminating {
                server.delete(&object).unwrap();
            }
        }
        let (live, problems) = snapshot(&connection, Default::default()).unwrap();
        assert_eq!(problems, [], "{case:?}");
        assert_eq!(comparable(live, &written), comparable(written.clone(), &written), "{case:?}");
        // What `kubectl get -o json` would print holds every field that the server fills in.
        assert_eq!(read(Value::from(dump).to_string()).unwrap().warnings, [], "{case:?}");

        for object in &objects {
            server.patch(object, &json!({"metadata": {"finalizers": null}})).unwrap();
            if object["metadata"].get("deletionTimestamp").is_none() {
                server.delete(object).unwrap();
            }
        }
    }

    let lost = Connection { context: Some("other".into()), ..connection };
    assert!(snapshot(&lost, Default::default()).unwrap_err().to_string().contains("one of: test"));
}
