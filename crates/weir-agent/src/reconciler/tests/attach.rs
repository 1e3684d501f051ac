//! A CNI ADD is told `Ready` only when the datapath has its pod's policy.

use std::io;
use std::time::Duration;

use weir_input::{Event, Problem};

use super::datapath::{map_full, write_error};
use super::harness::{Agent, Client, POD_IP, SECOND, VETH, config};
use super::manifests::*;
use crate::api::cni::Progress::{self, Ready, Refused, Waiting};
use crate::api::cni::{PodName, Sandbox};
use crate::api::request::Request;
use crate::config::Config;
use crate::reconciler::messages::{Effect, Input, Timer};
use crate::sources::node::NodeState;

const CLUSTER: &[&str] = &[NODE, NAMESPACE, POD, DENY_INGRESS];
const CLOSED: Option<[bool; 2]> = Some([true, true]);
const INGRESS_ONLY: Option<[bool; 2]> = Some([false, true]);

fn sandbox() -> Sandbox {
    let pod = PodName { namespace: "shop".into(), name: "web".into(), uid: Some(POD_UID.into()) };
    let addresses = vec![POD_IP.parse().unwrap()];
    Sandbox { container: "first".into(), pod: Some(pod), addresses, netns: Some(1) }
}

/// Makes the veth, calls the agent, and finishes the scan.
fn add(agent: &mut Agent, sandbox: Sandbox) -> Client {
    agent.add_veth();
    let plugin = agent.request(Request::Attach(sandbox));
    agent.scan();
    plugin
}

fn progress(plugin: &mut Client) -> Vec<Progress> {
    plugin.replies()
}

fn scans(agent: &Agent) -> usize {
    agent.count(|effect| matches!(effect, Effect::ScanLinks))
}

#[test]
fn a_known_pod_is_ready_as_soon_as_its_veth_is_scanned() {
    let mut agent = Agent::running(CLUSTER);
    agent.add_veth();
    let mut plugin = agent.request(Request::Attach(sandbox()));
    assert_eq!((progress(&mut plugin), scans(&agent)), (vec![], 1));
    agent.scan();
    assert_eq!((progress(&mut plugin), agent.isolation()), (vec![Ready], INGRESS_ONLY));
    assert!(plugin.0.is_closed());
}

#[test]
fn the_reply_waits_until_a_slow_datapath_has_the_policy() {
    for delay in 1..=5 {
        let mut agent = Agent::running(CLUSTER);
        agent.kernel().policy_delay = delay;
        let mut plugin = add(&mut agent, sandbox());
        assert_eq!(agent.isolation(), None);
        let is_ready = (0..100).any(|_| {
            let is_ready = progress(&mut plugin).contains(&Ready);
            assert!(!is_ready || agent.isolation() == INGRESS_ONLY, "too early, at delay {delay}");
            agent.wait(Duration::from_millis(1));
            is_ready
        });
        assert!(is_ready, "delay {delay}");
    }
}

#[test]
fn a_policy_that_never_stops_changing_does_not_keep_a_pod_waiting() {
    let mut agent = Agent::running(CLUSTER);
    agent.kernel().policy_delay = 3;
    let mut plugin = add(&mut agent, sandbox());
    let is_ready = (1..100).any(|port| {
        let rule = format!("ingress: [{{ports: [{{port: {port}}}]}}]");
        agent.put(&[&DENY_INGRESS.replace("policyTypes: [Ingress]", &rule)]);
        progress(&mut plugin).contains(&Ready)
    });
    assert_eq!((is_ready, agent.isolation()), (true, INGRESS_ONLY));
}

#[test]
fn the_veths_record_is_stored_before_the_reply() {
    let mut agent = Agent::running(CLUSTER);
    agent.effects.clear();
    let _plugin = add(&mut agent, sandbox());
    let mut before_reply = agent.effects.iter().map_while(Option::as_ref);
    assert!(
        before_reply
            .any(|it| matches!(it, Effect::StoreVethRecords(all) if all.contains_key(&VETH)))
    );
}

#[test]
fn a_pod_waits_for_whatever_its_policy_depends_on() {
    let older = &POD.replace("000000000001", "000000000002");
    let elsewhere = &POD.replace("nodeName: here", "nodeName: there");
    for (known, late, cause) in [
        (&[NAMESPACE][..], POD, "the agent has not heard of the pod on node here"),
        (&[NAMESPACE, older], POD, "the agent knows only a pod of that name with another uid"),
        (&[NAMESPACE, elsewhere], POD, "the cluster does not have it running on node here"),
        (&[POD], NAMESPACE, "the agent has not heard of its Namespace"),
    ] {
        let mut agent = Agent::running(&[&[NODE, DENY_INGRESS], known].concat());
        let mut plugin = add(&mut agent, sandbox());
        agent.wait(10 * SECOND);
        assert_eq!(progress(&mut plugin), [Waiting(cause.into())]);
        agent.put(&[late]);
        assert_eq!(
            (progress(&mut plugin), agent.isolation()),
            (vec![Ready], INGRESS_ONLY),
            "{cause}"
        );
    }
}

#[test]
fn a_pod_waits_for_what_a_policy_refers_to_and_for_its_own_account() {
    let policy = "{apiVersion: projectcalico.org/v3, kind: NetworkPolicy, metadata: {name: p}, \
                  spec: {serviceAccountSelector: has(risky)}}";
    let account =
        "{apiVersion: v1, kind: ServiceAccount, metadata: {name: default, labels: {risky: a}}}";
    let mut agent = Agent::running(&[NODE, NAMESPACE, POD]);
    agent.handle(Input::Cluster(vec![Event::Withholding(true)]));
    let mut plugin = add(&mut agent, sandbox());
    let cause = "the agent is still listing objects that a policy refers to";
    assert_eq!(progress(&mut plugin), [Waiting(cause.into())]);
    agent.put(&[policy]);
    agent.handle(Input::Cluster(vec![Event::Accounts(true), Event::Withholding(false)]));
    let cause = "the agent has not heard of its ServiceAccount";
    assert_eq!(progress(&mut plugin), [Waiting(cause.into())]);
    agent.put(&[account]);
    assert_eq!((progress(&mut plugin), agent.isolation()), (vec![Ready], INGRESS_ONLY));
}

#[test]
fn a_pod_waits_for_other_nodes_pods_if_its_policy_selects_them() {
    let mut agent = Agent::running(&[NODE, NAMESPACE, POD, ALLOW_FROM_PODS]);
    let mut plugin = add(&mut agent, sandbox());
    let cause = "the agent is still listing other nodes' pods, which its policy needs";
    assert_eq!(progress(&mut plugin), [Waiting(cause.into())]);
    agent.handle(Input::Cluster(vec![Event::AllPods(true)]));
    assert_eq!(progress(&mut plugin), [Ready]);
}

#[test]
fn a_pod_waits_for_the_first_list_and_is_told_why_that_is_late() {
    let mut agent = Agent::new(config());
    let mut plugin = add(&mut agent, sandbox());
    let problem = Problem { message: "connection refused".into(), ..Problem::default() };
    agent.handle(Input::Cluster(vec![Event::Unreachable(problem)]));
    agent.list(CLUSTER);
    let replies = progress(&mut plugin);
    let [Waiting(first), Waiting(second), Ready] = &replies[..] else { panic!("{replies:?}") };
    assert_eq!(first, "the agent has not yet listed the cluster");
    assert!(second.starts_with(first) && second.contains("connection refused"), "{second}");
}

#[test]
fn only_a_fault_that_could_leave_the_pod_open_holds_it_back() {
    for (error, want) in [(write_error(), Waiting(write_error().message)), (map_full(), Ready)] {
        let mut agent = Agent::running(CLUSTER);
        agent.kernel().error = Some(error);
        assert_eq!(progress(&mut add(&mut agent, sandbox())), [want]);
    }
}

#[test]
fn a_pod_is_ready_once_a_failed_write_has_been_retried() {
    let mut agent = Agent::running(CLUSTER);
    agent.kernel().error = Some(write_error());
    let mut plugin = add(&mut agent, sandbox());
    agent.kernel().error = None;
    agent.wait(SECOND);
    assert_eq!(progress(&mut plugin), [Waiting(write_error().message), Ready]);
    assert_eq!(agent.isolation(), INGRESS_ONLY);
}

#[test]
fn what_has_no_policy_does_not_wait_for_the_api_server() {
    for (case, config, sandbox) in [
        ("policy is off", Config { policy: None, ..config() }, sandbox()),
        ("the container is no pod", config(), Sandbox { pod: None, ..sandbox() }),
    ] {
        assert_eq!(progress(&mut add(&mut Agent::new(config), sandbox)), [Ready], "{case}");
    }
}

#[test]
fn a_call_that_no_wait_would_help_is_refused() {
    type Setup = fn(&mut Agent);
    let cases: [(Setup, _, _); 3] = [
        (|_| {}, Sandbox { netns: Some(2), ..sandbox() }, "the node has no veth for it"),
        (|it| drop(it.kernel().unserved.insert(VETH, "no room".into())), sandbox(), "no room"),
        (
            |it| drop(add(it, sandbox())),
            Sandbox { container: "second".into(), ..sandbox() },
            "its veth is that of container first",
        ),
    ];
    for (setup, sandbox, cause) in cases {
        let mut agent = Agent::running(CLUSTER);
        setup(&mut agent);
        let replies = progress(&mut add(&mut agent, sandbox));
        assert!(matches!(&replies[..], [Refused(why)] if why.starts_with(cause)), "{replies:?}");
    }
}

#[test]
fn after_the_plugin_times_out_its_veth_stays_closed_until_the_pod_is_known() {
    let mut agent = Agent::running(&[NODE, NAMESPACE, DENY_INGRESS]);
    drop(add(&mut agent, sandbox()));
    agent.effects.clear();
    agent.wait(60 * SECOND);
    assert_eq!(agent.isolation(), CLOSED);
    agent.put(&[POD]);
    assert_eq!(agent.isolation(), INGRESS_ONLY);
    assert!(agent.effects.iter().all(Option::is_some), "a reply went to nobody");
    assert!(!agent.has_timer(Timer::Sync));
}

#[test]
fn a_scan_that_began_before_a_call_does_not_count_for_it() {
    let mut agent = Agent::running(CLUSTER);
    let _first = agent.request(Request::Attach(Sandbox { pod: None, ..sandbox() }));
    let without_veth = agent.snapshot();
    agent.add_veth();
    let mut plugins = [(); 2].map(|()| agent.request(Request::Attach(sandbox())));
    assert_eq!(scans(&agent), 1);

    agent.handle(Input::Links(Ok(without_veth)));
    assert_eq!((plugins.each_mut().map(progress), scans(&agent)), ([vec![], vec![]], 2));
    agent.scan();
    assert_eq!((plugins.each_mut().map(progress), scans(&agent)), ([vec![Ready], vec![Ready]], 2));
}

#[test]
fn an_older_scan_that_ends_later_does_not_remove_a_new_veth() {
    let mut agent = Agent::running(CLUSTER);
    let snapshot = agent.snapshot();
    let _plugin = add(&mut agent, sandbox());
    agent.handle(Input::Node(NodeState { snapshot, ..NodeState::default() }));
    assert_eq!(agent.isolation(), INGRESS_ONLY);
}

#[test]
fn a_failed_scan_is_reported_and_tried_again() {
    let mut agent = Agent::running(CLUSTER);
    agent.add_veth();
    let mut plugin = agent.request(Request::Attach(sandbox()));
    agent.handle(Input::Links(Err(io::Error::other("no buffer space"))));
    assert_eq!(scans(&agent), 1);
    agent.wait(SECOND);
    assert_eq!(scans(&agent), 2);
    agent.scan();
    let cause = "the agent cannot list the node's devices: no buffer space";
    assert_eq!(progress(&mut plugin), [Waiting(cause.into()), Ready]);
}
