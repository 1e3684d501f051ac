//! What the feed asks of a real API server, seen and disturbed by a proxy.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use weir_input::cluster::{Connection, snapshot};
use weir_input::{Event, Feed, LiveOptions};
use weir_model::{Cluster, Key, Kind, Update};
use weir_testkit::{ApiServer, HttpProxy, TcpProxy};

use crate::live::{node, service, slice, started};
use crate::support::Receiver;

fn changed(server: &ApiServer, change: impl FnOnce(&mut Value, &mut Value)) -> Connection {
    Connection { kubeconfig: Some(server.kubeconfig_with(change).unwrap()), context: None }
}

/// It refuses streaming lists, which the server has only with a recent etcd.
pub fn proxied() -> (ApiServer, HttpProxy, Connection) {
    let (server, _) = started();
    let proxy = HttpProxy::start().unwrap();
    proxy.respond_by(no_streaming);
    let connection =
        changed(&server, |it, _| it["server"] = format!("http://{}", proxy.address).into());
    (server, proxy, connection)
}

fn no_streaming(url: &str) -> Option<String> {
    url.contains("sendInitialEvents").then(|| HttpProxy::refusal(422, ""))
}

async fn synced(connection: &Connection) -> Receiver {
    Receiver::synced(Feed::live(connection.clone(), LiveOptions::default()).unwrap()).await
}

fn lists(proxy: &HttpProxy, plural: &str) -> Vec<(Instant, String)> {
    let is_list = |url: &String| url.contains(&format!("/{plural}?")) && !url.contains("watch=");
    proxy.take_requests().into_iter().filter(|(_, url)| is_list(url)).collect()
}

#[tokio::test]
async fn a_cut_watch_resumes_in_silence() {
    let (server, proxy, connection) = proxied();
    let mut receiver = synced(&connection).await;
    receiver.forget();
    proxy.take_requests();
    for name in ["a", "b", "c", "d"] {
        server.create(&service(name, 80)).unwrap();
        receiver.until(name, |it| it.port(name).is_some()).await;
        proxy.cut("/services?");
    }
    assert_eq!(lists(&proxy, "services"), []);
    let is_change = |it: &Event| matches!(it, Event::Update(Update::Put(_)));
    assert!(receiver.events.iter().all(is_change), "{:?}", receiver.events);
}

#[tokio::test]
async fn an_overloaded_server_gets_the_pause_that_it_asks_for_and_no_costlier_list() {
    let (_server, proxy, connection) = proxied();
    let mut refusals = vec![(504, ""), (504, ""), (429, "Retry-After: 3\r\n")];
    proxy.respond_by(move |url| {
        no_streaming(url).or_else(|| {
            let (code, headers) = refusals.pop_if(|_| url.contains("/services?"))?;
            Some(HttpProxy::refusal(code, headers))
        })
    });
    synced(&connection).await;
    let lists = lists(&proxy, "services");
    let pauses = Vec::from_iter(lists.windows(2).map(|it| (it[1].0 - it[0].0).as_millis()));
    assert!(matches!(pauses[..], [(3000..), (375..), (750..)]), "{pauses:?}");
    assert!(
        lists.iter().all(|(_, url)| url.contains("resourceVersionMatch=NotOlderThan")),
        "{lists:?}"
    );
}

#[tokio::test]
async fn a_refused_page_is_asked_for_again_and_the_earlier_ones_are_not() {
    let (server, proxy, connection) = proxied();
    server.create_all((0..600).map(|n| slice(&format!("web-{n}"), 80))).unwrap();
    let mut refusals = vec![(504, ""), (429, "Retry-After: 2\r\n")];
    proxy.respond_by(move |url| {
        no_streaming(url).or_else(|| {
            let (code, headers) = refusals.pop_if(|_| url.contains("continue="))?;
            Some(HttpProxy::refusal(code, headers))
        })
    });
    let receiver = synced(&connection).await;
    let pages = lists(&proxy, "endpointslices");
    let are_later = Vec::from_iter(pages.iter().map(|(_, url)| url.contains("continue=")));
    assert_eq!(are_later, [false, true, true, true], "{pages:?}");
    assert!(pages[2].0 - pages[1].0 >= Duration::from_secs(2), "{pages:?}");
    assert!(receiver.cluster.slice(&Key::new("default", "web-599")).is_some());
}

#[tokio::test]
async fn discovery_too_gets_the_pause_that_the_server_asks_for() {
    let (_server, proxy, connection) = proxied();
    let mut refusal = Some(HttpProxy::refusal(429, "Retry-After: 3\r\n"));
    proxy.respond_by(move |url| no_streaming(url).or_else(|| refusal.take_if(|_| url == "/apis")));
    let options = LiveOptions { node: Some("a".into()), policy: true, ..LiveOptions::default() };
    Receiver::synced(Feed::live(connection, options).unwrap()).await;
    let looks = proxy.take_requests().into_iter().filter(|(_, url)| url == "/apis");
    let times = Vec::from_iter(looks.map(|(time, _)| time));
    assert!(times[1] - times[0] >= Duration::from_secs(3), "{times:?}");
}

#[tokio::test]
async fn a_failure_that_was_slow_to_come_is_followed_by_a_pause_too() {
    let (_server, proxy, connection) = proxied();
    let (delay, mut refusal) = (Duration::from_secs(2), Some(HttpProxy::refusal(504, "")));
    proxy.respond_by(move |url| {
        let slowly = |_: &String| std::thread::sleep(delay);
        no_streaming(url)
            .or_else(|| refusal.take_if(|_| url.contains("/services?")).inspect(slowly))
    });
    synced(&connection).await;
    let lists = lists(&proxy, "services");
    assert!(lists[1].0 - lists[0].0 >= delay + Duration::from_millis(180), "{lists:?}");
}

#[tokio::test]
async fn lists_come_in_compressed_pages_and_after_a_restart_from_no_lagging_cache() {
    let (server, proxy, connection) = proxied();
    server.create_all((0..600).map(|n| slice(&format!("web-{n}"), 80))).unwrap();
    let options = LiveOptions { is_restart: true, ..LiveOptions::default() };
    let receiver = Receiver::synced(Feed::live(connection, options).unwrap()).await;
    let pages = lists(&proxy, "endpointslices");
    assert!(pages.len() == 2 && pages[1].1.contains("continue="), "{pages:?}");
    assert!(!pages[0].1.contains("resourceVersion"), "{pages:?}");
    assert!(
        (0..600).all(|n| {
            receiver.cluster.slice(&Key::new("default", format!("web-{n}"))).is_some()
        })
    );

    // The server compresses an answer of over 128 KiB, and so only the first page.
    let each = server.create(&slice("web-600", 80)).unwrap().to_string().len() as u64;
    let received = receiver.feed.meter().unwrap().read().received_bytes;
    assert!(received < 300 * each, "{received} bytes for 600 of {each}");
}

/// Has `proxy` answer lists at `path` as a server would whose cache is stuck at today's state.
fn lag_from_now(server: &ApiServer, proxy: &HttpProxy, path: &'static str) {
    let mut has_forgotten = true;
    let stale = server.get(&[path]).unwrap().remove(0);
    let number =
        |text: &str| text.split(|it: char| !it.is_ascii_digit()).next()?.parse::<u64>().ok();
    let reached = number(stale.split_once(r#""resourceVersion":""#).unwrap().1).unwrap();
    proxy.respond_by(move |url| {
        no_streaming(url).or_else(|| {
            let oldest = number(url.strip_prefix(path)?.split_once("resourceVersion=")?.1)?;
            if url.contains("watch=") {
                let expired = json!({"type": "ERROR", "object": {"code": 410}});
                let is_expired = oldest > reached && std::mem::take(&mut has_forgotten);
                return is_expired.then(|| format!("HTTP/1.0 200 OK\r\n\r\n{expired}\n"));
            }
            let too_new = HttpProxy::refusal(504, "")
                .replace("the proxy refuses", "Too large resource version");
            Some(if oldest > reached { too_new } else { format!("HTTP/1.0 200 OK\r\n\r\n{stale}") })
        })
    });
}

#[tokio::test]
async fn a_lagging_server_takes_neither_a_running_agent_nor_a_restarted_one_back_in_time() {
    let (server, proxy, connection) = proxied();
    server.create(&service("web", 80)).unwrap();
    let mut running = synced(&connection).await;
    lag_from_now(&server, &proxy, "/api/v1/services");
    server.patch(&service("web", 80), &json!({"spec": {"ports": [{"port": 81}]}})).unwrap();
    running.until("the change", |it| it.port("web") == Some(81)).await;
    running.forget();
    proxy.cut("/services?");
    let is_list = |it: &Event| matches!(it, Event::Update(Update::Replace(..)));
    running.until("the list", |it| it.events.iter().any(is_list)).await;
    assert_eq!(running.port("web"), Some(81));

    // A first agent has no state to go back from, and shows that the server does lag.
    for (is_restart, port) in [(false, 80), (true, 81)] {
        let options = LiveOptions { is_restart, ..LiveOptions::default() };
        let receiver = Receiver::synced(Feed::live(connection.clone(), options).unwrap()).await;
        let listed = receiver.events.iter().filter_map(|event| match event {
            Event::Update(Update::Replace(Kind::Service, objects)) => Some(objects.clone()),
            _ => None,
        });
        let cluster = Cluster::from_iter(listed.flatten());
        assert_eq!(cluster.service(&Key::new("default", "web")).unwrap().ports[0].port, port);
    }
}

#[tokio::test]
async fn not_even_a_first_agent_takes_its_policies_from_a_lagging_server() {
    let (server, proxy, connection) = proxied();
    lag_from_now(&server, &proxy, "/apis/networking.k8s.io/v1/networkpolicies");
    let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
                        "metadata": {"name": "shut"}, "spec": {"podSelector": {}}});
    server.create(&policy).unwrap();
    let options = LiveOptions { node: Some("a".into()), policy: true, ..LiveOptions::default() };
    let receiver = Receiver::synced(Feed::live(connection, options).unwrap()).await;
    let is_whole = |it: &Event| matches!(it, Event::Update(Update::Replace(Kind::NetworkPolicy, listed)) if listed.len() == 1);
    assert!(receiver.events.iter().any(is_whole));
}

/// The server's limit for a request is a sixth of its usual minute.
#[tokio::test]
async fn twenty_two_megabytes_arrive_at_two_megabits_a_second() {
    let (mut server, _) = started();
    server.flags = "--request-timeout 10s --feature-gates WatchList=false".into();
    server.restart().unwrap();
    let large = |n| {
        let mut slice = slice(&format!("web-{n}"), 80);
        slice["metadata"]["annotations"] =
            json!({"note": format!("line {n} of the same. ").repeat(1000)});
        slice
    };
    server.create_all((0..1100).map(large)).unwrap();
    let link = TcpProxy::slow_link(250_000).unwrap();
    let url = format!("https://{}", link.address);
    let receiver = synced(&changed(&server, |it, _| it["server"] = url.clone().into())).await;
    assert!(receiver.cluster.slice(&Key::new("default", "web-1099")).is_some());
    assert_eq!(receiver.unreachable, None);
    let whole = server.get(&["/apis/discovery.k8s.io/v1/endpointslices"]).unwrap();
    assert!(whole[0].len() > 22_000_000);
}

/// How many lists of slices the server has answered, to any client.
fn lists_served(server: &ApiServer) -> u64 {
    let metrics = server.get(&["/metrics"]).unwrap().remove(0);
    let parts = ["apiserver_request_total{", r#"resource="endpointslices""#, r#"verb="LIST""#];
    let lines = metrics.lines().filter(|line| parts.iter().all(|part| line.contains(part)));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

/// The real one, in the calling thread's network namespace, until it is dropped.
struct KubeProxy(std::process::Child);

impl KubeProxy {
    fn start(connection: &Connection) -> Self {
        // The zeros keep it from touching settings of the whole machine.
        let flags = "--proxy-mode nftables --hostname-override a --oom-score-adj 0 \
                     --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 \
                     --conntrack-tcp-timeout-close-wait 0 --kubeconfig";
        let mut command = Command::new("kube-proxy");
        command.args(flags.split(' ')).args(&connection.kubeconfig).stderr(Stdio::null());
        Self(command.spawn().expect("kube-proxy is not on PATH; `./dev test` installs it"))
    }
}

impl Drop for KubeProxy {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[tokio::test]
async fn behind_an_idle_time_out_of_35_seconds_one_connection_lasts_and_lists_no_more_than_kube_proxy()
 {
    let (server, _) = started();
    let mut own = node("a");
    own["status"] = json!({"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]});
    server.create(&own).unwrap();
    let balancer = TcpProxy::balancer(Duration::from_secs(35)).unwrap();
    let connection =
        changed(&server, |it, _| it["server"] = format!("https://{}", balancer.address).into());
    let options = LiveOptions { node: Some("a".into()), policy: true, ..LiveOptions::default() };
    let mut receiver = Receiver::synced(Feed::live(connection.clone(), options).unwrap()).await;
    assert_eq!(balancer.connections(), 1);
    let (alone, mut control) = (lists_served(&server), KubeProxy::start(&connection));
    receiver.wait(Duration::from_secs(10)).await;
    for _ in 0..60 {
        if lists_served(&server) > alone {
            break;
        }
        receiver.wait(Duration::from_secs(1)).await;
    }
    let with_control = lists_served(&server);
    receiver.forget();
    let meter = receiver.feed.meter().unwrap();
    let before = meter.read();
    receiver.wait(Duration::from_secs(40)).await;

    assert_eq!((&receiver.events[..], lists_served(&server)), (&[][..], with_control));
    assert!(with_control > alone && control.0.try_wait().unwrap().is_none());
    drop(control);
    receiver.wait(Duration::from_secs(1)).await;
    assert_eq!(balancer.connections(), 1);
    // Only discovery was asked, for the five kinds whose CRD is absent, and nothing had changed.
    let mut new = meter.read().requests;
    new.retain(|key, count| before.requests.get(key) != Some(count));
    let unchanged = ("GET".to_owned(), Some(304));
    assert_eq!(Vec::from_iter(new.keys()), [&unchanged]);
    assert!(new[&unchanged] - before.requests.get(&unchanged).unwrap_or(&0) <= 4, "{new:?}");

    let heard = meter.read().last_heard;
    server.create(&service("web", 80)).unwrap();
    receiver.until("a change", |it| it.port("web").is_some()).await;
    assert!(meter.read().last_heard > heard);
}

#[tokio::test]
async fn a_restored_etcd_is_noticed() {
    let (mut server, connection) = started();
    server.create_all((0..200).map(|n| slice(&format!("web-{n}"), 80))).unwrap();
    server.create(&service("lost", 80)).unwrap();
    let mut receiver = synced(&connection).await;
    receiver.wait(Duration::from_secs(1)).await;
    server.stop();
    receiver.until("the loss of the server", |it| it.unreachable.is_some()).await;
    receiver.wait(Duration::from_secs(2)).await;
    server.restart_with_empty_etcd().unwrap();
    server.create(&service("new", 80)).unwrap();
    receiver
        .until("the older state", |it| it.port("new").is_some() && it.port("lost").is_none())
        .await;
}

#[test]
fn it_takes_the_kubeconfigs_that_kubectl_takes() {
    let (mut server, _) = started();
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str| folder.path().join(name);
    let new_key = |curve| {
        format!("-newkey ec -pkeyopt ec_paramgen_curve:{curve} -nodes -subj /O=system:masters/CN=a")
    };
    for line in [
        format!("req -x509 {} -keyout ca.key -out ca.crt", new_key("P-521")),
        format!("req {} -keyout v1.key -out v1.csr", new_key("P-256")),
        "x509 -req -in v1.csr -CA ca.crt -CAkey ca.key -out v1.crt".into(),
    ] {
        let run = Command::new("openssl").args(line.split(' ')).current_dir(&folder).output();
        assert!(run.unwrap().status.success(), "{line}");
    }
    server.flags = format!("--client-ca-file {}", file("ca.crt").display());
    server.restart().unwrap();
    let user = |name| json!({"client-certificate": file(&format!("{name}.crt")), "client-key": file(&format!("{name}.key"))});
    let socks = TcpProxy::socks().unwrap();

    listed(&changed(&server, |_, it| *it = user("v1"))).unwrap();
    listed(&changed(&server, |it, _| it["server"] = "127.0.0.1:6443".into())).unwrap();
    listed(&changed(&server, |it, _| {
        it["proxy-url"] = format!("socks5://{}", socks.address).into()
    }))
    .unwrap();
    let refusal = listed(&changed(&server, |_, it| *it = user("ca"))).unwrap_err().to_string();
    assert!(refusal.contains("P-521"), "{refusal}");
}

fn listed(connection: &Connection) -> Result<(), weir_input::Errors> {
    snapshot(connection, Default::default()).map(drop)
}
