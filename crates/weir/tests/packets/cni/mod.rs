//! The CNI plugin, behind the real `ptp` and `bridge`. Every datagram here is sent once.

mod runtime;

use std::net::{Ipv4Addr, UdpSocket};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use weir_lab::{AgentCommand, Options, PATIENCE};
use weir_model::Family;
use weir_testkit::ApiServer;

use self::runtime::{Sandbox, answer, ips, uid};
use crate::bed::{Bed, MOMENT, WEIR, cross, eventually};
use crate::manifests::*;

const INBOX: u16 = 7000;

/// The lab's own pods, each with its name as the label `app`, and the policy of the role `guarded`.
fn base(services: &[&Service]) -> Vec<Value> {
    let mut items = list(&PODS, services)["items"].as_array().unwrap().clone();
    for pod in items.iter_mut().filter(|item| item["kind"] == "Pod") {
        pod["metadata"]["labels"] = json!({"app": pod["metadata"]["name"]});
    }
    let apps =
        |pods: [Pod; 2]| pods.map(|pod| json!({"podSelector": {"matchLabels": {"app": pod.name}}}));
    items.push(policy(
        "guarded",
        json!({
            "podSelector": {"matchLabels": {"role": "guarded"}},
            "ingress": [{"from": apps([CLIENT_A, CLIENT_B])}],
            "egress": [{"to": apps([WEB_A, WEB_B])}],
        }),
    ));
    items
}

fn policy(name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"name": name}, "spec": spec,
    })
}

/// As it is before the kubelet has reported its address.
fn pod(name: &str, role: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "uid": uid(name), "labels": {"role": role}},
        "spec": {"nodeName": A, "containers": [{"name": "app", "image": "app"}]},
    })
}

fn bed(services: &[&Service]) -> Bed {
    Bed::without_agents(&Options::default(), &list(&PODS, services))
}

/// Changes what the agent reads. The lab is not told, or it would wire the new pods itself.
fn publish(bed: &Bed, items: &[Value]) {
    let draft = bed.file().with_file_name(".draft");
    std::fs::write(&draft, json!(items).to_string()).unwrap();
    bed.lab.apply(|| Ok(std::fs::rename(&draft, bed.file())?)).unwrap();
}

fn spawn_agent(bed: &Bed, flags: &[&str]) {
    let command = AgentCommand { program: WEIR.into(), arguments: vec![] };
    bed.agent(A).spawn(&command.with(["-f".into(), bed.file()]).with(flags)).unwrap();
}

fn is_served(bed: &Bed, sandbox: &Sandbox) -> bool {
    let address = sandbox.ips.ip(Family::V4);
    bed.agent(A).status().unwrap()["devices"].to_string().contains(&format!("\"{address}\""))
}

/// For each family, sockets of a pod that may not call a guarded one, and of two that may.
fn callers(bed: &Bed, sandbox: &Sandbox) -> Vec<(Pod, UdpSocket)> {
    let caller =
        |(pod, family)| (pod, bed.pod(pod).udp(sandbox.ips.at(family, INBOX)).unwrap().socket);
    cross([WEB_A2, WEB_B, CLIENT_A, CLIENT_B], Family::ALL).into_iter().map(caller).collect()
}

/// Holds that exactly what the policy `guarded` allows passes, in both directions and families.
#[track_caller]
fn assert_guarded(sandbox: &Sandbox, callers: &[(Pod, UdpSocket)]) {
    let inboxes = Family::ALL.map(|family| sandbox.bind(family, INBOX));
    let call = |(pod, family): (Pod, _)| sandbox.udp(0, pod.ips().at(family, BACKEND_PORT));
    let denied = Vec::from_iter(cross([WEB_A2, CLIENT_B], Family::ALL).into_iter().map(call));
    for call in &denied {
        call.socket.send(b"?").unwrap();
    }
    for (pod, socket) in callers {
        // An earlier datagram may have found no listener.
        socket.take_error().unwrap();
        socket.send(pod.name.as_bytes()).unwrap();
    }
    for (pod, family) in cross([WEB_A, WEB_B], Family::ALL) {
        assert_eq!(call((pod, family)).ask().unwrap().host, pod.reported());
    }
    for inbox in inboxes {
        let mut heard = Vec::new();
        let mut buffer = [0; 64];
        inbox.set_read_timeout(Some(PATIENCE)).unwrap();
        loop {
            match inbox.recv(&mut buffer) {
                Ok(length) => heard.push(String::from_utf8_lossy(&buffer[..length]).into_owned()),
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                Err(_) => break,
            }
            inbox.set_read_timeout(Some(if heard.len() < 2 { PATIENCE } else { MOMENT })).unwrap();
        }
        heard.sort();
        assert_eq!(heard, [CLIENT_A.name, CLIENT_B.name], "at {:?}", inbox.local_addr());
    }
    for call in denied {
        assert!(call.receive(MOMENT / 10).is_err(), "{call:?}");
    }
}

fn first_packets_are_judged(plugin: &str) {
    let bed = bed(&[]);
    let mut items = [base(&[]), vec![pod("early", "guarded"), pod("prompt", "guarded")]].concat();
    publish(&bed, &items);

    let early = Sandbox::wired(&bed, plugin, "early", 130);
    let adding = early.start_weir("ADD");
    spawn_agent(&bed, &[]);
    assert_eq!(answer(adding).as_ref(), Ok(&early.result));
    assert_guarded(&early, &callers(&bed, &early));

    let prompt = Sandbox::wired(&bed, plugin, "prompt", 131);
    prompt.add();
    assert_guarded(&prompt, &callers(&bed, &prompt));

    // Nothing tells the agent yet that this veth will be isolated, so these calls open flows.
    let late = Sandbox::wired(&bed, plugin, "late", 132);
    eventually("the agent to see the veth", || is_served(&bed, &late));
    let callers = callers(&bed, &late);
    for (_, socket) in &callers {
        socket.send(b"too early").unwrap();
    }
    let mut adding = late.start_weir("ADD");
    std::thread::sleep(2 * MOMENT);
    assert!(adding.try_wait().unwrap().is_none());
    items.push(pod("late", "guarded"));
    publish(&bed, &items);
    assert_eq!(answer(adding).as_ref(), Ok(&late.result));
    assert_guarded(&late, &callers);
}

#[test]
fn first_packets_are_judged_behind_ptp() {
    first_packets_are_judged("ptp");
}

#[test]
fn first_packets_are_judged_behind_bridge() {
    first_packets_are_judged("bridge");
}

#[test]
fn pods_start_guarded_while_a_large_policy_changes_without_end() {
    let (bed, names) = (bed(&[]), ["first", "second", "third"]);
    let items = |version: u32| {
        let block =
            |at: u32| format!("{}/32", Ipv4Addr::from_bits((11 + version) << 24 | (2 * at)));
        let from = Vec::from_iter((0..5000).map(|at| json!({"ipBlock": {"cidr": block(at)}})));
        let selector = json!({"matchLabels": {"role": "guarded"}});
        let large = policy("large", json!({"podSelector": selector, "ingress": [{"from": from}]}));
        [base(&[]), names.map(|it| pod(it, "guarded")).into(), vec![large]].concat()
    };
    let versions = [0, 1].map(items);
    publish(&bed, &versions[0]);
    spawn_agent(&bed, &[]);
    bed.agent(A).wait_until_ready().unwrap();
    std::thread::scope(|scope| {
        let starts = scope.spawn(|| {
            for (name, host) in names.into_iter().zip(130..) {
                let sandbox = Sandbox::wired(&bed, "ptp", name, host);
                sandbox.add();
                assert_guarded(&sandbox, &callers(&bed, &sandbox));
            }
        });
        for items in versions.iter().cycle().skip(1).take_while(|_| !starts.is_finished()) {
            publish(&bed, items);
        }
    });
}

fn a_reused_address_inherits_nothing(plugin: &str) {
    let sticky = Vec::from_iter((2..26).map(|id| Service::new(id, &[WEB_A, WEB_B]).affinity(3600)));
    let sticky = Vec::from_iter(&sticky);
    let (bed, mut items) = (bed(&sticky), base(&sticky));
    let mut old = pod("old", "trusted");
    old["status"] = json!({"podIPs": Family::ALL.map(|family| json!({"ip": ips(130).ip(family)}))});
    let only_trusted = json!({
        "podSelector": {"matchLabels": {"app": WEB_A2.name}},
        "ingress": [{"from": [{"podSelector": {"matchLabels": {"role": "trusted"}}}]}],
    });
    items.extend([old, pod("new", "plain"), policy("vault", only_trusted)]);
    publish(&bed, &items);
    spawn_agent(&bed, &[]);

    let picks = |sandbox: &Sandbox, port| {
        let pick = |it: &&Service| sandbox.udp(port, it.cluster_ip(Family::V4)).ask().unwrap().host;
        Vec::from_iter(sticky.iter().map(pick))
    };
    let old = Sandbox::wired(&bed, plugin, "old", 130);
    old.add();
    for family in Family::ALL {
        old.udp(4000, WEB_A2.ips().at(family, BACKEND_PORT)).ask().unwrap();
    }
    let old_picks = picks(&old, 4001);
    assert_eq!(picks(&old, 4002), old_picks);
    old.first_plugin("DEL");

    let new = Sandbox::wired(&bed, plugin, "new", 130);
    new.add();
    let new_picks = picks(&new, 4001);
    assert_ne!(new_picks, old_picks);
    let is_shut_out = |port| {
        let vaults = Family::ALL.map(|family| WEB_A2.ips().at(family, BACKEND_PORT));
        vaults.into_iter().all(|vault| new.udp(port, vault).echo(8, MOMENT).is_err())
    };
    assert_eq!([4000, 4003].map(is_shut_out), [true; 2]);

    assert_eq!(["DEL", "GC"].map(|verb| old.weir(verb)), [Ok(Value::Null), Ok(Value::Null)]);
    assert_eq!(old.weir("CHECK").unwrap_err()["code"], 100);
    assert!(is_shut_out(4004));
    // The API still lists the address under the old pod, and only the runtime has said otherwise.
    bed.agent(A).kill().unwrap();
    bed.agent(A).start().unwrap();
    assert!(is_shut_out(4006));
    bed.agent(A).stop().unwrap();
    bed.agent(A).start().unwrap();
    assert!(is_shut_out(4007));
    assert_eq!(picks(&new, 4005), new_picks);
    assert_eq!(new.weir("CHECK"), Ok(Value::Null));
}

#[test]
fn a_reused_address_inherits_nothing_behind_ptp() {
    a_reused_address_inherits_nothing("ptp");
}

#[test]
fn a_reused_address_inherits_nothing_behind_bridge() {
    a_reused_address_inherits_nothing("bridge");
}

#[test]
fn a_timeout_names_its_cause_and_leaves_the_pod_closed() {
    let bed = bed(&[]);
    publish(&bed, &base(&[]));
    spawn_agent(&bed, &[]);
    bed.agent(A).wait_until_ready().unwrap();
    let mut sandbox = Sandbox::wired(&bed, "ptp", "web", 130);
    sandbox.timeout = 1;
    let fails = |sandbox: &Sandbox, code: u8, words: &str| {
        let error = sandbox.weir("ADD").unwrap_err();
        let message = error["msg"].as_str().unwrap();
        assert!(message.contains("default/web") && message.contains(words), "{error}");
        assert_eq!(error["code"], code);
    };
    fails(&sandbox, 11, "has not heard of the pod");
    let web = WEB_A.ips().at(Family::V4, BACKEND_PORT);
    assert!(sandbox.udp(0, web).echo(8, MOMENT).is_err());

    let mut namesake = pod("web", "plain");
    namesake["metadata"]["uid"] = "earlier".into();
    publish(&bed, &[base(&[]), vec![namesake]].concat());
    fails(&sandbox, 11, "another uid");

    publish(&bed, &[base(&[]), vec![pod("web", "plain")]].concat());
    let agent = Pid::from_raw(bed.agent(A).pid().unwrap() as i32);
    kill(agent, Signal::SIGSTOP).unwrap();
    fails(&sandbox, 11, "has not answered");
    kill(agent, Signal::SIGCONT).unwrap();

    sandbox.timeout = 20;
    sandbox.add();
    sandbox.udp(0, web).ask().unwrap();
    assert_eq!(sandbox.weir("STATUS"), Ok(Value::Null));
    // As behind macvlan.
    let veth = sandbox.result["interfaces"][0]["name"].as_str().unwrap();
    bed.node(A).run(&format!("ip link del {veth}")).unwrap();
    fails(&sandbox, 100, "no veth");
}

#[test]
fn a_result_that_names_no_veth_is_enough_as_on_azure() {
    let bed = bed(&[]);
    publish(&bed, &[base(&[]), vec![pod("web", "guarded")]].concat());
    spawn_agent(&bed, &[]);
    let mut sandbox = Sandbox::wired(&bed, "ptp", "web", 130);
    sandbox.result["interfaces"] = json!([{"name": "eth0"}]);
    for ip in sandbox.result["ips"].as_array_mut().unwrap() {
        ip.as_object_mut().unwrap().remove("interface");
    }
    sandbox.add();
    assert_guarded(&sandbox, &callers(&bed, &sandbox));
}

/// There the pod's own address is IPv6, and a second veth carries IPv4. The result has both veths,
/// and the addresses of the first alone.
#[test]
fn a_second_veth_is_the_pods_too_as_on_eks() {
    let bed = bed(&[]);
    publish(&bed, &[base(&[]), vec![pod("web", "guarded")]].concat());
    spawn_agent(&bed, &[]);
    let mut sandbox = Sandbox::wired_in(&bed, "ptp", "web", 130, &[Family::V6]);
    let second = sandbox.wire_again("v4if0", Family::V4)["interfaces"].take();
    sandbox.result["interfaces"]
        .as_array_mut()
        .unwrap()
        .extend_from_slice(second.as_array().unwrap());
    sandbox.add();
    assert_guarded(&sandbox, &callers(&bed, &sandbox));
    assert_eq!(crate::policy::counted(&bed, A, "dropped", "forged-source"), 0);
}

#[test]
fn what_has_no_policy_passes_with_its_services_working() {
    let service = Service::new(2, &[WEB_A]);
    let bed = bed(&[&service]);
    for (host, flags, is_pod) in [(130, &[][..], false), (131, &["--policy", "off"], true)] {
        spawn_agent(&bed, flags);
        bed.agent(A).wait_until_ready().unwrap();
        let mut sandbox = Sandbox::wired(&bed, "ptp", &format!("unlisted-{host}"), host);
        if !is_pod {
            sandbox.arguments.clear();
        }
        sandbox.add();
        let report = sandbox.udp(0, service.cluster_ip(Family::V4)).ask().unwrap();
        assert_eq!(report.host, WEB_A.reported());
        bed.agent(A).stop().unwrap();
    }
}

#[test]
fn a_pod_waits_for_the_other_nodes_pods_that_its_policy_needs() {
    let bed = bed(&[]);
    let spare = bed.lab.spare().unwrap();
    let server = ApiServer::start(&spare, spare.address(Family::V4).unwrap()).unwrap();
    let mut items = base(&[]);
    let guarded = items.pop().unwrap();
    for item in items.iter().filter(|item| item["spec"]["hostNetwork"] != true) {
        server.apply(item).unwrap();
    }
    let (agent, arguments) =
        (bed.agent(A), vec!["--kubeconfig".into(), server.kubeconfig().into()]);
    agent.spawn(&AgentCommand { program: WEIR.into(), arguments }).unwrap();
    agent.wait_until_ready().unwrap();
    assert_eq!(agent.status().unwrap()["allPods"], false);

    let mut sandbox = Sandbox::wired(&bed, "ptp", "web", 130);
    let callers = callers(&bed, &sandbox);
    let mut web = pod("web", "guarded");
    web["metadata"]["uid"] = Value::Null;
    let created = server.create(&web).unwrap();
    sandbox.arguments += &format!(";K8S_POD_UID={}", created["metadata"]["uid"].as_str().unwrap());
    sandbox.add();
    // The policy alone is enough to make the next generation.
    bed.lab.apply(|| server.create(&guarded).map(drop)).unwrap();
    sandbox.add();
    assert_guarded(&sandbox, &callers);
}

#[test]
fn without_tcx_only_the_pod_with_an_ingress_qdisc_is_refused() {
    let bed = bed(&[]);
    publish(&bed, &[base(&[]), vec![pod("shaped", "guarded"), pod("next", "guarded")]].concat());
    let shaped = Sandbox::wired(&bed, "ptp", "shaped", 130);
    let veth = shaped.result["interfaces"][0]["name"].as_str().unwrap();
    bed.node(A).run(&format!("tc qdisc add dev {veth} ingress")).unwrap();
    spawn_agent(&bed, &["--no-tcx"]);
    let refusal = shaped.weir("ADD").unwrap_err().to_string();
    assert!(refusal.contains("`ingress` qdisc"), "{refusal}");

    let next = Sandbox::wired(&bed, "ptp", "next", 131);
    next.add();
    assert_guarded(&next, &callers(&bed, &next));
}
