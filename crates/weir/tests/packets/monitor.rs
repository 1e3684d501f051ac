//! `weir monitor`, on node A.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStderr, Stdio};
use std::sync::mpsc::{Receiver, channel};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use weir_lab::{Host, Options, TIMEOUT};
use weir_model::Family::{V4, V6};

use crate::conntrack::open_until_refused;
use crate::craft;
use crate::manifests::*;
use crate::test_cluster::{MOMENT, NO_SOCKETS, TestCluster, eventually};

struct Monitor {
    child: Child,
    stderr: BufReader<ChildStderr>,
    lines: Option<Receiver<String>>,
}

impl Monitor {
    /// Returns once it watches. Nothing reads its output before the first [`Self::line`].
    fn start(cluster: &TestCluster, flags: &str) -> Self {
        let mut command = cluster.agent(A).weir("monitor").unwrap();
        command.args(flags.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (mut stderr, mut first) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        stderr.read_line(&mut first).unwrap();
        assert!(first.starts_with("Watching new flows on node-a"), "{first}");
        Self { child, stderr, lines: None }
    }

    #[track_caller]
    fn line(&mut self) -> String {
        let lines = self.lines.get_or_insert_with(|| {
            let ((sender, lines), stdout) = (channel(), self.child.stdout.take().unwrap());
            let mut read = BufReader::new(stdout).lines().map_while(Result::ok);
            std::thread::spawn(move || read.try_for_each(|line| sender.send(line)));
            lines
        });
        lines.recv_timeout(TIMEOUT).unwrap()
    }

    #[track_caller]
    fn json(&mut self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }

    /// The next line of text, without its time and padding.
    #[track_caller]
    fn text(&mut self) -> String {
        Vec::from_iter(self.line().split_whitespace().skip(1)).join(" ")
    }

    /// Its exit code or signal, and what else it wrote to standard error.
    fn end(mut self) -> (Option<i32>, Option<i32>, String) {
        eventually("the monitor to end", || self.child.try_wait().unwrap().is_some());
        let (status, mut said) = (self.child.wait().unwrap(), String::new());
        self.stderr.read_to_string(&mut said).unwrap();
        (status.code(), status.signal(), said)
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The shared cluster, each pod with its name as the label `app`.
fn objects(services: &[&Service], policies: &[Value]) -> Value {
    let mut objects = list(&PODS, services);
    let items = objects["items"].as_array_mut().unwrap();
    for pod in items.iter_mut().filter(|item| item["kind"] == "Pod") {
        pod["metadata"]["labels"] = json!({"app": pod["metadata"]["name"]});
    }
    items.extend_from_slice(policies);
    objects
}

fn cluster(flags: &[&str], services: &[&Service], policies: &[Value]) -> TestCluster {
    let cluster = TestCluster::without_agents(&Options::default(), &objects(services, policies));
    cluster.agent(A).spawn(&cluster.agent_command(flags)).unwrap();
    eventually("the agent", || {
        cluster.agent(A).generation().is_ok_and(|generation| generation > 0)
    });
    cluster
}

/// Isolates `pod` for ingress, but for these UDP ports.
fn isolate(name: &str, pod: Pod, audit: bool, ports: &[u16]) -> Value {
    let rules = ports.iter().map(|port| json!({"ports": [{"protocol": "UDP", "port": port}]}));
    json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"name": name, "annotations": {"weir.dev/audit": audit.to_string()}},
        "spec": {"podSelector": {"matchLabels": {"app": pod.name}}, "ingress": Vec::from_iter(rules)},
    })
}

fn no_ssh(name: &str) -> Value {
    json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha1", "kind": "AdminNetworkPolicy",
        "metadata": {"name": name},
        "spec": {
            "priority": 5, "subject": {"namespaces": {}},
            "egress": [{
                "name": "ssh", "action": "Deny", "to": [{"networks": ["0.0.0.0/0"]}],
                "ports": [{"portNumber": {"protocol": "UDP", "port": 22}}],
            }],
        },
    })
}

/// One datagram, which is one verdict.
fn send(from: &Host, to: SocketAddr) {
    from.udp(to).unwrap().socket.send(b"?").unwrap();
}

const ISOLATED: &str = "default/web-a is isolated by NetworkPolicy default/also and NetworkPolicy \
                        default/web, and no rule allows it";

/// A node that has a cause for every verdict, with a Service that has a backend and one that has none.
fn with_every_verdict() -> (TestCluster, Service, Service) {
    let (web, empty) = (Service::new(2, &[WEB_A]).ranges(&OFFICE), Service::new(3, &[]));
    let policies = [
        isolate("web", WEB_A, false, &[BACKEND_PORT]),
        isolate("also", WEB_A, false, &[]),
        isolate("opening", WEB_A, true, &[81]),
        isolate("trial", WEB_A2, true, &[]),
        no_ssh("guard"),
    ];
    (cluster(&[], &[&web, &empty], &policies), web, empty)
}

#[test]
fn each_verdict_is_shown_with_its_names_and_its_cause() {
    let (cluster, web, empty) = with_every_verdict();
    let [mut text, mut json] = ["", "-o json"].map(|flags| Monitor::start(&cluster, flags));
    let (client, cafe) = (cluster.pod(CLIENT_A), cluster.outside(cafe(1).ip(V4), A));
    let rows = [
        (
            (&client, web.cluster_ip(V4)),
            "allow default/client-a → svc:default/service-2:80 → default/web-a:8080/udp".into(),
            json!([]),
        ),
        (
            (&cluster.node(B), WEB_A.ips().at(V6, 82)),
            format!("drop node:node-b → default/web-a:82/udp ingress-policy: {ISOLATED}"),
            json!(["NetworkPolicy/default/also", "NetworkPolicy/default/web"]),
        ),
        (
            (&client, WEB_B.ips().at(V4, 22)),
            "drop default/client-a → default/web-b:22/udp egress-policy: egress rule 1 (ssh) of \
             AdminNetworkPolicy guard denies it"
                .into(),
            json!(["AdminNetworkPolicy/guard"]),
        ),
        (
            (&cafe, web.balancer(V4)),
            "drop 192.168.79.1 → svc:default/service-2:80/udp source-range: 192.168.79.1 is \
             outside the source ranges of Service default/service-2"
                .into(),
            json!([]),
        ),
        (
            (&client, empty.cluster_ip(V6)),
            "reject default/client-a → svc:default/service-3:80/udp no-endpoints: Service \
             default/service-3 has no ready endpoint"
                .into(),
            json!([]),
        ),
        (
            (&client, WEB_A.ips().at(V4, 81)),
            format!(
                "would-allow default/client-a → default/web-a:81/udp ingress-policy: with audited \
                 NetworkPolicy default/opening enforced, it would pass; now {ISOLATED}"
            ),
            json!(["NetworkPolicy/default/opening"]),
        ),
        (
            (&client, WEB_A2.ips().at(V4, BACKEND_PORT)),
            "would-drop default/client-a → default/web-a2:8080/udp ingress-policy: with audited \
             NetworkPolicy default/trial enforced, default/web-a2 is isolated by NetworkPolicy \
             default/trial, and no rule allows it"
                .into(),
            json!(["NetworkPolicy/default/trial"]),
        ),
    ];
    for ((from, to), line, policies) in &rows {
        send(from, *to);
        assert_eq!(text.text(), *line);
        assert_eq!(json.json()["policies"], *policies, "{line}");
    }
}

#[test]
fn filters_show_only_their_flows_until_the_agent_stops() {
    let (cluster, web, empty) = with_every_verdict();
    let [mut every, mut by_pod, mut by_verdict, mut elsewhere] =
        ["", "--pod default/web-a2", "-n default --verdict reject,would-allow", "-n x"]
            .map(|flags| Monitor::start(&cluster, flags));
    let [_allowed, rejected, would_allow, to_the_pod] = [
        web.cluster_ip(V4),
        empty.cluster_ip(V6),
        WEB_A.ips().at(V4, 81),
        WEB_A2.ips().at(V4, BACKEND_PORT),
    ]
    .map(|to| {
        send(&cluster.pod(CLIENT_A), to);
        every.text()
    });
    assert_eq!(by_pod.text(), to_the_pod);
    assert_eq!([by_verdict.text(), by_verdict.text()], [rejected, would_allow]);

    cluster.agent(A).stop().unwrap();
    let mut stdout = elsewhere.child.stdout.take().unwrap();
    let (code, _, said) = elsewhere.end();
    assert!(code == Some(2) && said.contains("the agent has stopped"), "{said}");
    assert_eq!(stdout.read(&mut [0]).unwrap(), 0);
}

#[test]
fn json_has_every_field_of_a_connection_that_is_translated_at_its_socket() {
    let (cluster, web, _) = with_every_verdict();
    let (mut json, client) = (Monitor::start(&cluster, "-o json"), cluster.pod(CLIENT_A));
    let socket = client.socket(socket2::Domain::IPV4, socket2::Type::STREAM, 0).unwrap();
    socket.connect_timeout(&web.cluster_ip(V4).into(), MOMENT).unwrap_err();
    let (mut seen, port) = (json.json(), socket.local_addr().unwrap().as_socket().unwrap().port());
    seen["time"].take().as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    let want = json!({
        "time": null, "node": A, "verdict": "drop", "reason": "ingress-policy", "protocol": "tcp",
        "from": {"ip": "10.244.1.11", "port": port, "pod": "default/client-a", "node": null},
        "to": {"ip": "10.244.1.10", "port": 8080, "pod": "default/web-a", "node": null},
        "service": "default/service-2", "dialled": "10.96.0.2:80",
        "policies": ["NetworkPolicy/default/also", "NetworkPolicy/default/web"], "message": ISOLATED,
    });
    assert_eq!(seen, want);
}

#[test]
fn a_drop_that_no_rule_asked_for_says_so() {
    let ports = Vec::from_iter((1..50).map(|n| 1000 + 2 * n));
    let policies = [isolate("web", WEB_A, false, &ports)];
    let cluster = cluster(&["--max-policy-rules", "8"], &[], &policies);
    let mut monitor = Monitor::start(&cluster, "-o json");
    let mut cause = |pod: Pod| {
        send(&cluster.pod(CLIENT_A), pod.ips().at(V4, ports[0]));
        monitor.json()["message"].as_str().unwrap().to_owned()
    };
    let full = cause(WEB_A);
    let oversized = "NetworkPolicy default/web is too large, so pods that it selects are closed";
    assert!(full.starts_with(&format!("{oversized}: the map `rules` is full")), "{full}");

    // The pod loses its address, as if the kubelet had not reported it yet.
    let mut starting = objects(&[], &[isolate("web", WEB_A, false, &ports[..1])]);
    starting["items"][2]["status"] = json!({});
    cluster.agent(A).stop().unwrap();
    std::fs::write(cluster.file(), starting.to_string()).unwrap();
    let mut command = cluster.agent_command(&[]);
    command.arguments.retain(|argument| argument != "--make-up");
    cluster.agent(A).spawn(&command).unwrap();
    cluster.agent(A).wait_until_ready().unwrap();
    let mut monitor = Monitor::start(&cluster, "-o json");
    send(&cluster.pod(CLIENT_A), WEB_A.ips().at(V4, ports[0]));
    assert_eq!(monitor.json()["message"], "the pod is closed only because it is not yet known");
}

#[test]
fn an_agent_that_only_audits_names_the_policy_and_equal_priorities_are_a_problem() {
    let cluster = cluster(&["--policy", "audit"], &[], &[no_ssh("one"), no_ssh("two")]);
    let mut monitor = Monitor::start(&cluster, "-o json");
    send(&cluster.pod(CLIENT_A), WEB_A.ips().at(V4, 22));
    let seen = monitor.json();
    assert_eq!(seen["verdict"], "would-drop");
    assert_eq!(seen["policies"], json!(["AdminNetworkPolicy/one"]));

    let tie = "AdminNetworkPolicy one and AdminNetworkPolicy two share priority 5";
    let problems = || cluster.agent(A).status().unwrap()["problems"].to_string();
    assert!(problems().contains(tie) && cluster.agent(A).log().contains(tie), "{}", problems());
    cluster.rewrite(&objects(&[], &[no_ssh("one")]));
    assert_eq!(problems(), "[]");
}

#[test]
fn a_flood_is_counted_to_the_last_verdict_and_a_stopped_reader_harms_nobody() {
    /// More than the kernel holds.
    const BURST: u64 = 4000;
    let (service, policies) = (Service::new(2, &[WEB_A2]), [isolate("web", WEB_A, false, &[])]);
    let cluster = cluster(&[], &[], &policies);
    let (agent, denied) =
        (cluster.agent(A), cluster.pod(CLIENT_A).udp(WEB_A.ips().at(V4, 9)).unwrap());
    let burst = || (0..BURST).for_each(|_| assert_eq!(denied.socket.send(b"?").unwrap(), 1));
    let [mut keen, mut stopped] =
        [(); 2].map(|()| Monitor::start(&cluster, "-o json --verdict drop"));
    // Verdicts shown, skipped in the kernel, and skipped in the agent.
    let account = |monitor: &mut Monitor, sent: u64| {
        let mut counts = [0; 3];
        while counts.iter().sum::<u64>() < sent {
            let skipped = &monitor.json()["skipped"];
            counts[0] += u64::from(skipped.is_null());
            counts[1] += skipped["kernel"].as_u64().unwrap_or(0);
            counts[2] += skipped["agent"].as_u64().unwrap_or(0);
        }
        assert_eq!(counts.iter().sum::<u64>(), sent, "{counts:?}");
        counts
    };

    // A stopped agent cannot keep up, however fast the machine is.
    let pid = Pid::from_raw(agent.pid().unwrap() as i32);
    kill(pid, Signal::SIGSTOP).unwrap();
    burst();
    kill(pid, Signal::SIGCONT).unwrap();
    burst();
    cluster.rewrite(&objects(&[&service], &policies));
    cluster.pod(CLIENT_A).udp(service.cluster_ip(V4)).unwrap().ask().unwrap();
    let [shown, at_first, _] = account(&mut keen, 2 * BURST);
    burst();
    let in_kernel = at_first + account(&mut keen, BURST)[1];
    let [_, also_in_kernel, in_agent] = account(&mut stopped, 3 * BURST);
    assert!(shown > 0 && in_kernel > 0 && in_agent > 0, "{shown} {in_kernel} {in_agent}");
    let skipped = || agent.status().unwrap()["counters"]["verdictsSkipped"].as_u64().unwrap();
    assert_eq!([also_in_kernel, skipped()], [in_kernel; 2]);

    let mut piped = Monitor::start(&cluster, "");
    drop(piped.child.stdout.take());
    assert_eq!(piped.end(), (Some(0), None, String::new()));
    for monitor in [keen, stopped] {
        kill(Pid::from_raw(monitor.child.id() as i32), Signal::SIGINT).unwrap();
        assert_eq!(monitor.end(), (None, Some(libc::SIGINT), String::new()));
    }

    // With nobody watching, the kernel collects nothing, and so has nothing to skip.
    assert_eq!(skipped(), in_kernel);
    burst();
    assert_eq!(skipped(), in_kernel);
}

#[test]
fn every_drop_is_shown_and_counted_under_its_own_reason() {
    let web = Service::new(1, &[WEB_A]);
    let cluster = TestCluster::new(&[&web]);
    let mut monitor = Monitor::start(&cluster, "-o json --verdict drop");
    let mut counts = BTreeMap::<&str, u64>::new();
    for (family, reserved) in [(V4, "169.254.76.3:80"), (V6, "[fd77:6569:72ff::3]:80")] {
        let (pod, target) = (cluster.pod(CLIENT_A), web.cluster_ip(family));
        let flow = pod.udp(target).unwrap();
        let (report, own) = (flow.ask().unwrap(), flow.socket.local_addr().unwrap());

        let mut redirect =
            craft::unreachable(report.local, own, &craft::udp(own, report.local, b"?"));
        // IPv6's names no connection, and only a router may send it.
        let redirected =
            if family == V4 { (20, 5, "icmp-redirect") } else { (40, 137, "forged-source") };
        redirect[redirected.0] = redirected.1;
        let mut sctp = craft::fragments(own, target, 7, &[1; 1500]).swap_remove(0);
        sctp[if family == V4 { 9 } else { 40 }] = libc::IPPROTO_SCTP as u8;
        for (reason, host, packet) in [
            (redirected.2, WEB_A, redirect),
            ("malformed", CLIENT_A, craft::bare(own, target, 6, b"short")),
            ("reserved-address", CLIENT_A, craft::udp(own, reserved.parse().unwrap(), b"?")),
            ("forged-source", WEB_A, craft::udp(own, target, b"?")),
            ("sctp-fragment", CLIENT_A, sctp),
        ] {
            cluster.pod(host).send_packets(&[packet]).unwrap();
            assert_eq!(monitor.json()["reason"], reason, "{family}");
            *counts.entry(reason).or_default() += 1;
            assert_eq!(crate::policy::counted(&cluster, A, "dropped", reason), counts[reason]);
        }
    }
}

#[test]
fn so_is_what_the_state_of_the_node_refuses() {
    let (web, deaf) = (Service::new(1, &[WEB_A]), Service::new(2, &[HOST_A]));
    let cluster = TestCluster::with(
        &Options::default(),
        &[NO_SOCKETS, &["--max-flows=256"]].concat(),
        &[&web, &deaf],
    );
    cluster.feed_agents(&list(&PODS, &[&web, &deaf.backend_port(9)]));
    let (pod, node) = (cluster.pod(CLIENT_A), cluster.node(A));
    let shows = |reason: &str, cause: &dyn Fn()| {
        let mut monitor = Monitor::start(&cluster, "-o json --verdict drop,reject");
        cause();
        assert_eq!(monitor.json()["reason"], reason);
    };
    for family in [V4, V6] {
        let (own, target) = (CLIENT_A.ips().at(family, 4000), web.cluster_ip(family));
        shows("no-connection", &|| pod.send_packets(&[craft::ack(own, target, b"?")]).unwrap());
        shows("no-listener", &|| drop(node.connect(deaf.cluster_ip(family)).unwrap_err()));
    }
    for family in [V4, V6] {
        shows("table-full", &|| drop(open_until_refused(&pod, web.cluster_ip(family), 256)));
    }
}

#[test]
fn a_vendors_rule_is_named_as_it_is_written() {
    let cilium = json!({
        "apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy", "metadata": {"name": "guard"},
        "spec": {
            "endpointSelector": {"matchLabels": {"app": WEB_A.name}},
            "ingress": [{"fromEntities": ["all"]}],
            "ingressDeny": [{"icmps": [{"fields": [{"type": 8}]}]}, {"fromEntities": ["host"]}],
        },
    });
    let staged = json!({
        "apiVersion": "projectcalico.org/v3", "kind": "StagedNetworkPolicy", "metadata": {"name": "trial"},
        "spec": {
            "selector": format!("app == '{}'", WEB_A2.name),
            "ingress": [{"action": "Log"}, {"action": "Deny", "protocol": "UDP"}],
        },
    });
    let cluster = cluster(&[], &[], &[cilium, staged]);
    let [mut text, mut json] = ["--verdict drop --verdict would-drop", "-o json"]
        .map(|flags| Monitor::start(&cluster, flags));
    let (client, web) = (cluster.pod(CLIENT_A), WEB_A.ips().at(V4, BACKEND_PORT));
    let guard = "of CiliumNetworkPolicy default/guard denies it";

    client.send_packets(&[craft::ping(CLIENT_A.ips().at(V4, 4000), web, b"?")]).unwrap();
    let want = "drop default/client-a → default/web-a:8/icmp ingress-policy: ingressDeny rule 1";
    assert_eq!(text.text(), format!("{want} {guard}"));
    assert_eq!(json.json()["icmp"], json!({"type": 8, "code": 0}));

    send(&cluster.node(A), web);
    let want = "drop node:node-a → default/web-a:8080/udp ingress-policy: ingressDeny rule 2";
    assert_eq!(text.text(), format!("{want} {guard}"));

    send(&client, WEB_A2.ips().at(V4, BACKEND_PORT));
    let line = text.text();
    let want = "ingress rule 2 of StagedNetworkPolicy default/trial denies it";
    assert!(line.starts_with("would-drop") && line.ends_with(want), "{line}");
}
