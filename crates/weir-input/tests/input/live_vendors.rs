//! Cilium's and Calico's kinds on a real kube-apiserver.

use std::time::Duration;

use serde_json::{Value, json};
use weir_input::cluster::{Connection, left_out, snapshot};
use weir_input::{Event, Feed, LiveOptions};
use weir_model::{Action, Cluster, Key, Kind, Policy, Touched};
use weir_testkit::vendors::{CALICO_PUBLIC, CALICO_STORAGE, CILIUM, crd, crds};
use weir_testkit::{ApiServer, HttpProxy};

use crate::api_client::proxied;
use crate::live::started;
use crate::live_policies::create_soon;
use crate::support::Receiver;

const STORED: &str = "crd.projectcalico.org/v1";
const PUBLIC: &str = "projectcalico.org/v3";

fn feed(connection: &Connection, kinds: &str) -> Feed {
    let (node, kinds) = (Some("a".into()), kinds.parse().unwrap());
    let options = LiveOptions { node, policy: true, kinds, ..LiveOptions::default() };
    Feed::live(connection.clone(), options).unwrap()
}

const ALL: &str = "kubernetes,cilium,calico";

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// As Calico's API server stores it, with the public metadata as JSON in an annotation.
fn stored(kind: &str, name: &str, public: Value, spec: Value) -> Value {
    let mut object = object(STORED, kind, name, spec);
    object["metadata"]["annotations"] = json!({"projectcalico.org/metadata": public.to_string()});
    object
}

fn cilium(name: &str, mut spec: Value) -> Value {
    spec["endpointSelector"] = json!({});
    object("cilium.io/v2", "CiliumNetworkPolicy", name, spec)
}

fn policy<'a>(cluster: &'a Cluster, name: &str) -> Option<&'a Policy> {
    cluster.policies().find(|policy| policy.key.name == name)
}

/// The peers of its first egress rule, in words.
fn peers(cluster: &Cluster, name: &str) -> Option<String> {
    let peers = policy(cluster, name)?.rules.egress[0].peers.iter().flatten();
    Some(Vec::from_iter(peers.map(|it| it.value.to_string())).join("; "))
}

/// Checks every state that the events lead through, and not only the last.
#[track_caller]
fn always(events: &[Event], holds: impl Fn(&Cluster) -> bool) {
    let mut cluster = Cluster::default();
    for event in events {
        if let Event::Update(update) = event {
            cluster.apply(update.clone(), &mut Touched::default());
            assert!(holds(&cluster), "after {update:?}");
        }
    }
}

fn listed(connection: &Connection, kinds: &str) -> Cluster {
    let list = || snapshot(connection, kinds.parse().unwrap());
    let (objects, problems) = std::thread::scope(|it| it.spawn(list).join()).unwrap().unwrap();
    assert_eq!(problems, []);
    let unread = || left_out(connection, kinds.parse().unwrap());
    assert_eq!(std::thread::scope(|it| it.spawn(unread).join()).unwrap().unwrap(), []);
    objects.into_iter().collect()
}

#[tokio::test]
async fn with_the_charts_rights_the_kinds_come_and_go() {
    let (server, _) = started();
    let guest = Connection { kubeconfig: Some(server.guest_kubeconfig()), context: None };
    // These are the rights of a release that knew no vendor, and they do while there is no CRD.
    server.grant_as_chart("policyKinds={kubernetes}").unwrap();
    let mut receiver = Receiver::synced(feed(&guest, ALL)).await;
    receiver.until("no problem", |it| it.problems.is_empty() && it.unreachable.is_none()).await;

    server.create_all(crds(CALICO_STORAGE).chain(crds(CALICO_PUBLIC))).unwrap();
    server.create(&crd(CILIUM, "v2", "CiliumNetworkPolicy")).unwrap();
    server.create(&crd(CILIUM, "v2alpha1", "CiliumCIDRGroup")).unwrap();
    let deny = json!([{"action": "Deny", "destination": {"selector": "bad == 'yes'"}}]);
    let by_group = json!({"egressDeny": [{"toCIDRSet": [{"cidrGroupRef": "bad"}]}]});
    let objects = [
        stored("Tier", "guard", json!({}), json!({"order": 10})),
        stored(
            "GlobalNetworkSet",
            "bad",
            json!({"labels": {"bad": "yes"}}),
            json!({"nets": ["192.0.2.0/24"]}),
        ),
        stored(
            "GlobalNetworkPolicy",
            "guard.sets",
            json!({"name": "guard.sets"}),
            json!({"tier": "guard", "egress": deny}),
        ),
        stored(
            "NetworkPolicy",
            "default.web",
            json!({"name": "web", "annotations": {"weir.dev/audit": "true", "weir.dev/ignore": "a"}}),
            json!({"egress": [{"action": "Allow"}]}),
        ),
        object(PUBLIC, "NetworkPolicy", "public", json!({"egress": [{"action": "Allow"}]})),
        object(
            "cilium.io/v2alpha1",
            "CiliumCIDRGroup",
            "bad",
            json!({"externalCIDRs": ["198.51.100.0/24"]}),
        ),
        cilium("groups", by_group),
    ];
    for object in &objects {
        create_soon(&server, object).await;
    }

    // An agent that may not see them leaves the datapath as it is, unless it is told to do without.
    let mut early = Receiver::new(feed(&guest, ALL));
    let help = "out of --policy-kinds";
    early
        .until("the refusal", |it| it.unreachable.as_ref().is_some_and(|it| it.contains(help)))
        .await;
    let without = Receiver::synced(feed(&guest, "kubernetes")).await;
    assert_eq!((without.cluster.policies().count(), without.unreachable), (0, None));
    assert_eq!((early.synced, listed(&guest, "kubernetes").policies().count()), (0, 0));

    server.grant_as_chart("").unwrap();
    for receiver in [&mut early, &mut receiver] {
        let is_whole = |it: &Receiver| it.cluster.policies().count() == 3 && it.synced == 1;
        receiver.until("the policies", |it| is_whole(it) && it.unreachable.is_none()).await;
        assert!(receiver.problems.is_empty(), "{:?}", receiver.problems);
        always(&receiver.events, |it| {
            peers(it, "guard.sets").is_none_or(|it| it.contains("192.0.2.0/24"))
                && peers(it, "groups").is_none_or(|it| it.contains("198.51.100.0/24"))
                && it.policies().all(|policy| it.tier(&policy.tier).is_some())
        });
    }
    let web = policy(&receiver.cluster, "web").expect("it has its public name");
    assert!(web.isolates.ingress, "nothing defaults `types` in storage");
    assert!(web.audit && *web.silenced == ["a"], "its own annotations are in that JSON too");
    assert!(listed(&guest, ALL).policies().eq(receiver.cluster.policies()));

    unreadable_objects_fail_alone_and_closed(&server, &mut receiver).await;

    server.delete(&crd(CALICO_STORAGE, "v1", "NetworkPolicy")).unwrap();
    receiver.until("the other group", |it| policy(&it.cluster, "public").is_some()).await;
    assert!(!policy(&receiver.cluster, "public").unwrap().isolates.ingress);
    server.delete(&crd(CILIUM, "v2", "CiliumNetworkPolicy")).unwrap();
    let is_clean = |it: &Receiver| it.problems.is_empty() && it.unreachable.is_none();
    receiver.until("their end", |it| it.cluster.policies().count() == 2 && is_clean(it)).await;
}

async fn unreadable_objects_fail_alone_and_closed(server: &ApiServer, receiver: &mut Receiver) {
    let before = policy(&receiver.cluster, "groups").cloned();
    let bad_edit = cilium("groups", json!({"egressDeny": [{"toCIDR": ["nonsense"]}]}));
    server.patch(&bad_edit, &bad_edit).unwrap();
    let rules = json!([{"action": "Allow", "source": {"nets": ["nonsense"]}},
                       {"action": "Pass", "source": {"selector": "a ==="}}]);
    let born_bad = [
        cilium("bad-rule", json!({"ingress": [{"fromCIDR": ["nonsense"]}]})),
        cilium("bad-flag", json!({"ingress": [{}], "enableDefaultDeny": {"ingress": "perhaps"}})),
        object("cilium.io/v2", "CiliumNetworkPolicy", "bad-specs", json!(7)),
        object(STORED, "NetworkPolicy", "bad-rules", json!({"ingress": rules})),
        object(STORED, "NetworkPolicy", "bad-spec", json!(7)),
        object(
            STORED,
            "NetworkPolicy",
            "bad-order",
            json!({"order": "first", "ingress": [{"action": "Allow"}]}),
        ),
    ];
    server.create_all(born_bad.clone()).unwrap();
    receiver.until("the reports", |it| it.problems.len() == born_bad.len() + 1).await;
    assert_eq!(policy(&receiver.cluster, "groups"), before.as_ref(), "the last good version stays");
    for name in born_bad.iter().map(|it| it["metadata"]["name"].as_str().unwrap()) {
        let parts = Vec::from_iter(receiver.cluster.policies().filter(|it| it.key.name == name));
        let rules = parts.iter().flat_map(|it| &it.rules.ingress);
        let mut allowing = rules.filter(|it| it.action != Action::Deny);
        assert!(parts.iter().any(|it| it.isolates.ingress), "{name}");
        assert!(allowing.all(|it| it.peers == Some(Vec::new())), "{name}");
    }
}

fn asked(proxy: &HttpProxy, part: &str) -> Vec<String> {
    proxy.take_requests().into_iter().map(|it| it.1).filter(|url| url.contains(part)).collect()
}

#[tokio::test]
async fn nothing_is_asked_for_before_it_is_needed_and_no_policy_comes_before_what_it_needs() {
    let (server, proxy, connection) = proxied();
    // Calico's API server has outlived its storage, or was never reachable.
    let spec = json!({"group": CALICO_PUBLIC, "version": "v3", "insecureSkipTLSVerify": true,
                      "service": {"namespace": "default", "name": "gone"},
                      "groupPriorityMinimum": 1500, "versionPriority": 200});
    let aggregated =
        object("apiregistration.k8s.io/v1", "APIService", "v3.projectcalico.org", spec);
    server.create(&aggregated).unwrap();
    Receiver::synced(feed(&connection, ALL)).await;
    let urls = asked(&proxy, "/");
    let is_extra = |url: &&String| {
        ["calico", "networkpolicies?", "cidrgroups", "serviceaccounts"]
            .iter()
            .any(|it| url.contains(it))
            && !url.contains("networking.k8s.io")
    };
    assert_eq!(urls.iter().find(is_extra), None);

    server.create(&crd(CALICO_STORAGE, "v1", "GlobalNetworkPolicy")).unwrap();
    let global = |name, spec| object(STORED, "GlobalNetworkPolicy", name, spec);
    let by_name = json!([{"action": "Deny", "source": {"serviceAccounts": {"names": ["robot"]}}}]);
    create_soon(&server, &global("names", json!({"ingress": by_name}))).await;
    let mut receiver = Receiver::synced(feed(&connection, ALL)).await;
    receiver.until("the policy", |it| policy(&it.cluster, "names").is_some()).await;
    assert_eq!(asked(&proxy, "serviceaccounts"), [""; 0], "a pod names its account itself");

    // The set's CRD is newer than the last look at discovery.
    server.create(&crd(CALICO_STORAGE, "v1", "GlobalNetworkSet")).unwrap();
    let labels = json!({"labels": {"bad": "yes"}});
    create_soon(
        &server,
        &stored("GlobalNetworkSet", "bad", labels, json!({"nets": ["192.0.2.0/24"]})),
    )
    .await;
    let deny = json!([{"action": "Deny", "destination": {"selector": "bad == 'yes'"}}]);
    server.create(&global("sets", json!({"egress": deny}))).unwrap();
    receiver.until("the policy", |it| policy(&it.cluster, "sets").is_some()).await;
    always(&receiver.events, |it| peers(it, "sets").is_none_or(|it| it.contains("192.0.2.0/24")));

    let metadata = json!({"name": "robot", "labels": {"trust": "low"}});
    server
        .create(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}))
        .unwrap();
    let robot = Key::new("default", "robot");
    proxy.respond_by(|url| url.contains("serviceaccounts").then(|| HttpProxy::refusal(403, "")));
    let by_label = global("labels", json!({"serviceAccountSelector": "trust == 'low'"}));
    server.create(&by_label).unwrap();
    server.delete(&global("names", json!({}))).unwrap();
    receiver.until("the refusal", |it| it.unreachable.is_some()).await;
    let mut restarted = Receiver::new(feed(&connection, ALL));
    restarted.until("the refusal", |it| it.unreachable.is_some()).await;
    receiver.wait(Duration::from_millis(300)).await;
    assert!(receiver.events.contains(&Event::Withholding(true)) && restarted.synced == 0);
    assert!(policy(&receiver.cluster, "names").is_some(), "a later change waits its turn");

    proxy.respond_by(|_| None);
    for receiver in [&mut restarted, &mut receiver] {
        let is_now = |it: &Cluster| policy(it, "labels").is_some() && policy(it, "names").is_none();
        receiver.until("the policy", |it| is_now(&it.cluster) && it.synced == 1).await;
        always(&receiver.events, |it| {
            policy(it, "labels").is_none() || it.account(&robot).is_some()
        });
    }
    server.delete(&by_label).unwrap();
    receiver.until("the accounts to go", |it| it.cluster.accounts().count() == 0).await;
    always(&receiver.events, |it| policy(it, "labels").is_none() || it.account(&robot).is_some());
    assert_eq!(asked(&proxy, PUBLIC), [""; 0]);

    drop((receiver, restarted));
    only_the_named_groups_are_tried_on_an_old_server(&server, &proxy, &connection).await;
}

async fn only_the_named_groups_are_tried_on_an_old_server(
    server: &ApiServer,
    proxy: &HttpProxy,
    connection: &Connection,
) {
    server.create(&crd(CILIUM, "v2alpha1", "CiliumCIDRGroup")).unwrap();
    let spec = json!({"externalCIDRs": ["198.51.100.0/24"]});
    create_soon(server, &object("cilium.io/v2alpha1", "CiliumCIDRGroup", "old", spec)).await;
    let groups = json!({"kind": "APIGroupList", "groups": [{"name": CILIUM}]});
    proxy.respond_by(move |url| {
        (url == "/apis").then(|| format!("HTTP/1.0 200 OK\r\n\r\n{groups}"))
    });
    proxy.take_requests();
    let receiver = Receiver::synced(feed(connection, ALL)).await;
    assert_eq!(asked(proxy, "calico"), [""; 0]);
    assert_eq!(receiver.cluster.address_sets().count(), 1);
    assert_eq!(listed(connection, "cilium").address_sets().count(), 1);
}

#[tokio::test]
async fn files_too_give_only_the_chosen_kinds() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let objects = json!([
        cilium("a", json!({"ingress": [{}]})),
        object(PUBLIC, "NetworkPolicy", "b", json!({}))
    ]);
    std::fs::write(&file, objects.to_string()).unwrap();
    let (gaps, kinds) = (weir_model::complete::Gaps::Leave, "calico".parse().unwrap());
    let feed = Feed::files(&[file.path().into()], "default", gaps, kinds).unwrap();
    let receiver = Receiver::synced(feed).await;
    let kinds = Vec::from_iter(receiver.cluster.policies().map(|it| Kind::from(it.kind)));
    assert_eq!(kinds, [Kind::CalicoNetworkPolicy]);
}
