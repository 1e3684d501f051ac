//! Says why the kernel refused a flow.
//!
//! A policy's denial names the rule that the event carries. The model is asked what would happen now,
//! which audited policies take part, and for the rule if the event has none or is of an older policy.

use itertools::Itertools;
use weir_model::policy::{self, Audited, DecidedBy, Question};
use weir_model::{Direction, Kind, Policy, Reason};

use super::flow::{Endpoint, Flow};

/// The cause of a refusal: the policies that decided it, and a sentence for the user.
#[derive(Default)]
pub struct Cause {
    pub policies: Vec<String>,
    pub message: Option<String>,
}

impl Cause {
    fn new(policies: &[&Policy], message: String) -> Self {
        let name = |it: &&Policy| format!("{}/{}", Kind::from(it.kind).name(), it.key);
        Self { policies: policies.iter().map(name).collect(), message: Some(message) }
    }
}

pub fn of(flow: &Flow) -> Cause {
    let (_, Some(reason)) = flow.verdict() else { return Cause::default() };
    let service = || flow.service.map_or("the Service".into(), |key| format!("Service {key}"));
    let (client, orig_dst) = (&flow.client, flow.seen.orig_dst.0);
    let message = match (Reason::from_word(reason), reason) {
        (Some(Reason::EgressPolicy), _) => return of_policy(flow, Direction::Egress),
        (Some(Reason::IngressPolicy), _) => return of_policy(flow, Direction::Ingress),
        (Some(Reason::SourceRange), _) => {
            format!("{} is outside the source ranges of {}", client.address.ip(), service())
        }
        (Some(Reason::NoEndpoints), _) => format!("{} has no ready endpoint", service()),
        (Some(Reason::NoLocalEndpoints), _) => {
            format!("{} has a Local traffic policy and no endpoint on this node", service())
        }
        (Some(Reason::NoSuchPort), _) => format!("{} has no such port", service()),
        (Some(Reason::NoSuchService), _) => format!("no Service has {}", orig_dst.ip()),
        (_, "forged-source") => {
            format!("{} is not an address of {}", client.address.ip(), called(client))
        }
        (_, "table-full") => "the client has its share of the flow table; see `weir status`".into(),
        (_, "no-port-free") => "the client has its share of the backend's SNAT ports".into(),
        (_, "node-tunnel") => "a node's tunnel would unwrap it, and take any source".into(),
        (_, "no-connection") => "its connection has ended, or its backend is gone".into(),
        (_, "no-nat-rules") => "the nftables table `inet weir` is missing".into(),
        _ => return Cause::default(),
    };
    Cause::new(&[], message)
}

fn called(endpoint: &Endpoint) -> String {
    endpoint.name.as_ref().map_or("the pod".into(), ToString::to_string)
}

fn of_policy(flow: &Flow, direction: Direction) -> Cause {
    let (state, cluster) = (flow.state, &flow.state.cluster);
    let (subject, peer) = match direction {
        Direction::Egress => (&flow.client, &flow.server),
        Direction::Ingress => (&flow.server, &flow.client),
    };
    let name = called(subject);
    let Some(pod) = subject.pod else {
        return Cause::new(&[], format!("{name} is closed only because it is not yet known"));
    };
    let question = Question {
        subject: pod,
        direction,
        peer: peer.address.ip(),
        peer_pod: peer.pod,
        traffic: flow.traffic(),
    };
    let is_own_node = flow.seen.from_node && direction == Direction::Ingress;
    let decide = if is_own_node { policy::decide_for_own_node } else { policy::decide };
    let [enforced, audited] =
        [Audited::LeftOut, Audited::Included].map(|it| decide(cluster, &question, it));

    // Where the peer may be a pod that the agent does not have, no rule is to blame yet.
    let catching_up = state.is_catching_up(pod);
    let doubt = match (peer.pod, peer.veth) {
        _ if is_own_node => "",
        (None, Some(_)) => "; the other end is not yet known as a pod",
        (None, None) if catching_up => "; other nodes' pods are not yet known",
        _ => "",
    };
    let reported =
        |scope| state.planner.decided_by(cluster, pod, direction, flow.seen.rule?, scope);
    let denial = |scope, decided_by| describe(&reported(scope).unwrap_or(decided_by), &name);
    let difference = |text: String| {
        let passes = audited.passes.iter().map(|rule| rule.policy);
        let mut policies: Vec<_> = passes.chain(deciders(&audited.decided_by)).collect();
        policies.retain(|policy| cluster.is_audited(policy));
        Cause::new(&policies, format!("with audited {} enforced, {text}", list(&policies)))
    };
    match (flow.verdict().0, enforced.allows(), audited.allows()) {
        ("would-drop", true, false) => {
            difference(denial(Audited::Included, audited.decided_by.clone()).1)
        }
        ("would-allow", false, true) => difference(format!(
            "it would pass; now {}",
            denial(Audited::LeftOut, enforced.decided_by).1
        )),
        // That is a `would-drop` too, if the whole agent only audits.
        (_, false, _) => {
            let (policies, text) = denial(Audited::LeftOut, enforced.decided_by);
            Cause::new(&policies, text + doubt)
        }
        (verdict, true, _) => {
            let full = state.datapath.errors().into_iter().find(|error| error.out_of_room);
            let oversized = state.planner.oversized_policies().iter();
            let its_own = cluster.policies_of(pod);
            let mut oversized =
                oversized.filter(|it| its_own.iter().any(|own| own.id() == it.policy));
            if let Some(oversize) = oversized.next() {
                return Cause::new(&[], oversize.to_string());
            }
            let because = |why: &str| format!("{name} is closed only because {why}");
            let scope = if verdict == "would-drop" { Audited::Included } else { Audited::LeftOut };
            let (policies, message) = match (full, reported(scope)) {
                _ if catching_up => (Vec::new(), because("other nodes' pods are not yet known")),
                (Some(error), _) => (Vec::new(), because(&error.message)),
                (None, Some(decided_by)) => {
                    let (policies, text) = describe(&decided_by, &name);
                    (policies, text + "; pods have changed since, and it would now pass")
                }
                (None, None) => {
                    (Vec::new(), "policy or pods have changed since, and it would now pass".into())
                }
            };
            Cause::new(&policies, message)
        }
    }
}

fn deciders<'a>(decided_by: &DecidedBy<'a>) -> Vec<&'a Policy> {
    match decided_by {
        DecidedBy::Open => Vec::new(),
        DecidedBy::Rule(rule) => vec![rule.policy],
        DecidedBy::Isolated(policies) => policies.clone(),
    }
}

fn describe<'a>(denial: &DecidedBy<'a>, subject: &str) -> (Vec<&'a Policy>, String) {
    let policies = deciders(denial);
    let text = match denial {
        DecidedBy::Rule(rule) => format!("{rule} denies it"),
        DecidedBy::Open | DecidedBy::Isolated(_) => {
            format!("{subject} is isolated by {}, and no rule allows it", list(&policies))
        }
    };
    (policies, text)
}

fn list(policies: &[&Policy]) -> String {
    policies.iter().map(|policy| policy.id()).join(" and ")
}
