//! `weir monitor`'s stream of flow events.

use weir_model::Verdict;
use weir_plan::policy::RuleRef;
use weir_plan::{OrigDst, Outcome, RawFlowEvent};

use super::harness::{Agent, Client, SECOND, VETH};
use super::manifests::*;
use crate::api::monitor::{Filter, Line, Skipped};
use crate::api::request::Request;
use crate::reconciler::messages::{Effect, Input, REPLY_QUEUE, Timer};

fn subscribe(agent: &mut Agent, verdicts: &[&str]) -> Client {
    let verdicts = verdicts.iter().map(|&it| it.into()).collect();
    agent.request(Request::Monitor(Filter { pods: Vec::new(), namespaces: Vec::new(), verdicts }))
}

/// An allowed connection to the Service `web`.
fn flow() -> RawFlowEvent {
    RawFlowEvent {
        protocol: 6,
        icmp: [0; 2],
        from_node: false,
        client: "10.244.2.2:40000".parse().unwrap(),
        orig_dst: OrigDst("10.96.0.1:80".parse().unwrap()),
        server: "10.244.1.2:8080".parse().unwrap(),
        client_veth: None,
        server_veth: None,
        enforced: Outcome::Allowed,
        audited: Outcome::Allowed,
        rule: None,
    }
}

#[test]
fn a_monitor_gets_the_new_events_that_match_its_filter() {
    let mut agent = Agent::running(&[NODE, SERVICE, &slice("10.244.1.2")]);
    agent.kernel().events.push_back(RawFlowEvent { protocol: 17, ..flow() });
    let [mut all, mut drops] = [&[][..], &["drop"]].map(|it| subscribe(&mut agent, it));
    agent.kernel().events.push_back(flow());
    agent.wait(SECOND);

    let lines = all.replies();
    let [Line::Watching(node), Line::FlowEvent(event)] = &lines[..] else { panic!("{lines:?}") };
    assert_eq!(
        (&**node, &*event.protocol, event.service.as_deref()),
        ("here", "tcp", Some("shop/web"))
    );
    assert!(matches!(drops.replies()[..], [Line::Watching(_)]));
}

#[test]
fn a_denial_names_the_rule_in_its_event_and_else_the_one_that_would_deny_it_now() {
    const POD: &str = "{apiVersion: v1, kind: Pod, metadata: {name: web}, spec: {nodeName: here}, status: {podIP: 10.244.1.2}}";
    const POLICY: &str = "
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: guard}
spec:
  tier: Admin
  priority: 1
  subject: {namespaces: {}}
  egress:
    - {action: Deny, to: [{networks: [192.0.2.1/32]}]}
    - {action: Deny, to: [{networks: [192.0.2.2/32]}]}";
    let mut agent = Agent::running(&[NODE, POD, POLICY]);
    agent.add_veth();
    agent.scan();
    agent.wait(SECOND);
    let mut monitor = subscribe(&mut agent, &[]);
    let in_force = RuleRef::tag(agent.kernel().veths[&VETH].egress.endpoint_policy);
    let second = |endpoint_policy| Some(RuleRef { endpoint_policy, number: 2.try_into().unwrap() });
    let denies = |rule| format!("egress rule {rule} of ClusterNetworkPolicy guard denies it");
    let passes = denies(2) + "; pods have changed since, and it would now pass";
    for (case, server, rule, want) in [
        ("the event's rule", "192.0.2.1:80", second(in_force), denies(2)),
        ("no rule", "192.0.2.1:80", None, denies(1)),
        ("an older policy's rule", "192.0.2.1:80", second(!in_force), denies(1)),
        ("allowed by now", "192.0.2.3:80", second(in_force), passes),
    ] {
        let (server, denied) =
            (server.parse().unwrap(), Outcome::Refused(Verdict::Drop, "egress-policy"));
        let event = RawFlowEvent {
            client_veth: Some(VETH),
            server,
            enforced: denied,
            audited: denied,
            rule,
            ..flow()
        };
        agent.kernel().events.push_back(event);
        agent.wait(SECOND);
        let Some(Line::FlowEvent(event)) = monitor.replies().pop() else { panic!("{case}") };
        assert_eq!(event.message, Some(want), "{case}");
        assert_eq!(event.policies, ["ClusterNetworkPolicy/guard"], "{case}");
    }
}

#[test]
fn events_are_collected_only_while_a_monitor_is_connected() {
    let mut agent = Agent::running(&[NODE]);
    assert!(!agent.kernel().collects_events);
    for monitor in [(); 2].map(|()| subscribe(&mut agent, &[])) {
        assert!(agent.kernel().collects_events);
        drop(monitor);
        agent.wait(SECOND);
    }
    assert!(!agent.kernel().collects_events);
    assert!(!agent.has_timer(Timer::FlowEvents));
}

#[test]
fn a_monitor_that_stops_reading_is_told_how_many_events_it_missed() {
    let mut agent = Agent::running(&[NODE]);
    let mut monitor = subscribe(&mut agent, &[]);
    agent.kernel().events.extend(vec![flow(); 2 * REPLY_QUEUE]);
    agent.kernel().events_lost = 5;
    while !agent.kernel().events.is_empty() {
        agent.wait(SECOND);
    }
    let mut lines: Vec<Line> = monitor.replies();
    agent.wait(2 * SECOND);
    lines.extend(monitor.replies());

    let (mut received, mut missed) = (0, Skipped::default());
    for line in &lines[1..] {
        match line {
            Line::FlowEvent(_) => received += 1,
            Line::Skipped(it) => {
                missed =
                    Skipped { kernel: missed.kernel + it.kernel, agent: missed.agent + it.agent };
            }
            other => panic!("{other:?}"),
        }
    }
    assert!(received < REPLY_QUEUE);
    assert_eq!(missed, Skipped { kernel: 5, agent: (2 * REPLY_QUEUE - received) as u64 });
}

#[test]
fn a_datapath_without_events_refuses_a_monitor() {
    let mut agent = Agent::running(&[NODE]);
    agent.kernel().lacks_events = true;
    let mut monitor = subscribe(&mut agent, &[]);
    assert!(matches!(&monitor.replies()[..], [Line::Refused(why)] if why == "no events here"));
    assert!(monitor.0.is_closed());
}

#[test]
fn shutdown_stops_the_events_and_leaves_the_rest_of_the_datapath() {
    let mut agent = Agent::running(&[NODE, SERVICE, &slice("10.244.1.2")]);
    let _monitor = subscribe(&mut agent, &[]);
    agent.handle(Input::Shutdown);
    assert!(matches!(agent.effects.last(), Some(Some(Effect::Exit(Ok(()))))));
    assert!(!agent.kernel().collects_events);
    assert_eq!(agent.backends(), ["10.244.1.2:8080"]);
}
