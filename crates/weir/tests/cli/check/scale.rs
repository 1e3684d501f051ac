//! Checks that look things up in an index still find them in a crowd.

use super::{base, into};
use crate::manifests::*;
use crate::piped;

#[test]
fn a_rule_that_another_covers_is_found_among_thousands() {
    let block = |cidr: &str| format!("{{from: [{{ipBlock: {{cidr: {cidr}}}}}]}},\n  ");
    let blocks =
        String::from_iter((0..2000).map(|at| block(&format!("11.{}.{}.0/25", at / 250, at % 250))));
    let others = String::from_iter((0..300).map(|at| {
        policy(
            &format!("far/p{at}"),
            &format!("{}, ingress: [{{ports: [{{port: 1}}]}}]", app(&format!("w{at}"))),
        )
    }));
    let twin = policy("far/twin", &format!("{}, ingress: [{{ports: [{{port: 1}}]}}]", app("w299")));
    let input = base() + &into("web", &(blocks + &block("11.7.249.8/29"))) + &others + &twin;
    let json = piped("check -f - -o json", &input).json();
    let messages =
        json["findings"].as_array().unwrap().iter().map(|it| it["message"].as_str().unwrap());
    let covering = Vec::from_iter(
        messages.map(|it| it.split([' ', ';']).skip(6).take(4).collect::<Vec<_>>().join(" ")),
    );
    assert_eq!(covering, ["shop/to-web, ingress rule 2000", "far/p299, ingress rule 1"], "{json}");
}

#[test]
fn a_service_with_many_workloads_is_still_held_to_their_ports() {
    let crowd =
        String::from_iter((0..120).map(|at| pod_with(&format!("far/p{at}"), "tier: t", "")));
    let front = service("far/s", "selector: {tier: t}, ports: [{port: 80, targetPort: htpp}]");
    let run = piped("check -f -", &(crowd + &front));
    assert!(run.stdout.starts_with("warning[service-target-port]"), "{run:?}");
}
