//! From objects to the datapath, and the agent's health meanwhile.

use std::time::Duration;

use weir_input::{Event, Feed};
use weir_model::complete::Gaps;
use weir_model::{Key, Kind, Update};

use super::datapath::{map_full, write_error};
use super::harness::{Agent, SECOND, config};
use super::manifests::*;
use crate::reconciler::messages::{Effect, HttpQuery, Input, Timer};
use crate::reconciler::metrics::Format;

#[test]
fn the_datapath_is_left_alone_until_the_whole_cluster_is_listed() {
    let mut agent = Agent::new(config());
    agent.put(&[NODE, SERVICE]);
    agent.wait(5 * SECOND);
    assert_eq!(agent.kernel().applies, 0);
    assert!(!agent.status().ready);

    agent.list(&[&slice("10.244.1.2")]);
    assert_eq!(agent.kernel().applies, 1);
    assert_eq!(agent.backends(), ["10.244.1.2:8080"]);
    assert!(agent.status().ready);
}

#[test]
fn a_first_installation_that_fails_ends_the_agent_and_has_no_other_effect() {
    let mut agent = Agent::new(config());
    agent.kernel().fails_to_install = true;
    agent.list(&[NODE]);
    let [Some(Effect::Exit(Err(error)))] = &agent.effects[..] else { panic!("it went on") };
    assert_eq!(error.to_string(), "cannot attach");
}

#[test]
fn events_that_come_together_are_one_change() {
    let mut agent = Agent::running(&[NODE]);
    agent.put(&[SERVICE, &slice("10.244.1.2"), &slice("10.244.1.3")]);
    assert_eq!(agent.backends(), ["10.244.1.3:8080"]);
    assert_eq!(agent.kernel().applies, 2);
    assert_eq!(agent.status().generation, 2);
}

#[test]
fn a_deleted_service_is_removed_from_the_datapath() {
    let mut agent = Agent::running(&[NODE, SERVICE, &slice("10.244.1.2")]);
    assert_eq!(agent.kernel().ports.len(), 1);
    let delete = Update::Delete(Kind::Service, Key::new("shop", "web"));
    agent.handle(Input::Cluster(vec![Event::Update(delete)]));
    assert_eq!(agent.kernel().ports.len(), 0);
}

#[test]
fn an_idle_agent_writes_nothing() {
    let mut agent = Agent::running(&[NODE, SERVICE, &slice("10.244.1.2")]);
    agent.wait(60 * SECOND);
    assert_eq!(agent.kernel().applies, 1);
    assert!(!agent.has_timer(Timer::Sync));
}

#[tokio::test]
async fn a_bad_manifest_keeps_the_last_good_state() {
    let folder = tempfile::tempdir().unwrap();
    let (file, draft) = (folder.path().join("all.yaml"), folder.path().join("draft"));
    let save = |address| {
        std::fs::write(&draft, [NODE, SERVICE, &slice(address)].join("---")).unwrap();
        std::fs::rename(&draft, &file).unwrap();
    };
    save("10.244.1.2");
    let mut feed =
        Feed::files(std::slice::from_ref(&file), "shop", Gaps::Leave, Default::default()).unwrap();
    let mut agent = Agent::new(config());
    for (case, edit, backend, problems) in [
        ("the first state", None, "10.244.1.2:8080", &[][..]),
        ("a broken edit", Some("{"), "10.244.1.2:8080", &["manifests"]),
        ("its repair", Some("10.244.1.3"), "10.244.1.3:8080", &[]),
    ] {
        edit.map(save);
        // The watcher may read an unchanged file again first.
        while agent.backends() != [backend] || agent.problems().is_empty() != problems.is_empty() {
            let first = tokio::time::timeout(60 * SECOND, feed.next()).await.expect(case);
            let rest = std::iter::from_fn(|| feed.try_next());
            agent.handle(Input::Cluster([first].into_iter().chain(rest).collect()));
            assert_eq!(agent.backends().len(), 1, "{case}");
        }
        assert!(agent.problems().iter().all(|it| problems.contains(&&**it)), "{case}");
    }
}

#[test]
fn a_failed_apply_is_a_problem_until_a_retry_succeeds() {
    let mut agent = Agent::running(&[NODE, SERVICE, &slice("10.244.1.2")]);
    agent.kernel().error = Some(write_error());
    agent.put(&[&slice("10.244.1.3")]);
    agent.wait(3 * SECOND);
    assert_eq!(agent.backends(), ["10.244.1.2:8080"]);
    assert_eq!(agent.problems(), ["the datapath"]);

    agent.kernel().error = None;
    agent.wait(SECOND);
    assert_eq!(agent.backends(), ["10.244.1.3:8080"]);
    assert_eq!(agent.problems(), [""; 0]);
}

#[test]
fn the_agent_is_unhealthy_once_writes_have_failed_for_a_minute() {
    for (case, error, seconds, is_healthy) in [
        ("no failure", None, 600, true),
        ("a short failure", Some(write_error()), 59, true),
        ("a long failure", Some(write_error()), 60, false),
        ("a full map, which is full on every node", Some(map_full()), 600, true),
    ] {
        let mut agent = Agent::running(&[NODE]);
        agent.kernel().error = error;
        agent.put(&[SERVICE]);
        agent.wait(seconds * SECOND);
        let probes = [HttpQuery::Livez, HttpQuery::Healthz].map(|it| agent.get(it).is_ok);
        assert_eq!(probes, [is_healthy; 2], "{case}");
    }
}

#[test]
fn the_agent_is_not_ready_until_its_first_state_is_written() {
    let mut agent = Agent::new(config());
    agent.kernel().error = Some(write_error());
    agent.list(&[NODE, SERVICE]);
    assert!(!agent.get(HttpQuery::Healthz).is_ok);
    agent.kernel().error = None;
    agent.wait(SECOND);
    assert!(agent.get(HttpQuery::Healthz).is_ok);
}

#[test]
fn a_missing_node_is_a_problem_and_fails_only_healthz() {
    let mut agent = Agent::running(&[SERVICE]);
    assert_eq!(agent.problems(), ["this Node"]);
    assert!(!agent.get(HttpQuery::Healthz).is_ok);
    assert!(agent.get(HttpQuery::Livez).is_ok);
}

/// A large policy for a running pod has been planned, and takes ten more syncs to write.
fn writing_a_large_policy() -> Agent {
    let pod = format!("{POD}status: {{phase: Running, podIP: 10.244.1.2}}");
    let mut agent = Agent::running(&[NODE, NAMESPACE, &pod, SERVICE]);
    agent.add_veth();
    agent.scan();
    agent.kernel().policy_delay = 10;
    agent.put(&[DENY_INGRESS]);
    agent
}

#[test]
fn a_service_change_does_not_wait_for_a_large_policy() {
    let mut agent = writing_a_large_policy();
    agent.put(&[&slice("10.244.1.2")]);
    assert_eq!(agent.backends(), ["10.244.1.2:8080"]);
    assert_eq!(agent.isolation(), Some([false, false]));
}

#[test]
fn a_large_policy_is_written_in_paced_syncs_and_counts_once_it_is_whole() {
    let mut agent = writing_a_large_policy();
    agent.wait(Duration::from_millis(10));
    assert_eq!((agent.isolation(), agent.status().generation), (Some([false, false]), 1));
    agent.wait(Duration::from_millis(20));
    assert_eq!((agent.isolation(), agent.status().generation), (Some([false, true]), 2));
    assert!(!agent.has_timer(Timer::Sync));
}

#[test]
fn a_query_causes_no_sync() {
    let mut agent = writing_a_large_policy();
    let before = agent.kernel().applies;
    agent.status();
    agent.get(HttpQuery::Healthz);
    agent.get(HttpQuery::Metrics(Format::Prometheus));
    assert_eq!(agent.kernel().applies, before);
}

#[test]
fn other_nodes_pods_are_watched_only_for_a_policy_that_selects_peers() {
    for (case, policy, is_wanted) in
        [("no peers", DENY_INGRESS, false), ("pods as peers", ALLOW_FROM_PODS, true)]
    {
        let agent = Agent::running(&[NODE, policy]);
        let count = agent.count(|it| matches!(it, Effect::WatchAllPods(on) if *on == is_wanted));
        assert_eq!(count, 1, "{case}");
    }
}

#[test]
fn a_wait_for_other_nodes_pods_becomes_a_problem_after_five_seconds() {
    let mut agent = Agent::running(&[NODE, ALLOW_FROM_PODS]);
    agent.wait(5 * SECOND);
    assert_eq!(agent.problems(), [""; 0]);
    agent.wait(2 * SECOND);
    assert_eq!(agent.problems(), ["other nodes' pods"]);
    agent.handle(Input::Cluster(vec![Event::AllPods(true)]));
    agent.wait(SECOND);
    assert_eq!(agent.problems(), [""; 0]);
}

#[test]
fn the_metrics_count_services_and_problems() {
    let page = Agent::running(&[SERVICE]).get(HttpQuery::Metrics(Format::Prometheus)).body;
    for (name, want) in
        [("weir_services", 1.0), ("weir_problems", 1.0), ("weir_oversized_policies", 0.0)]
    {
        let value = page.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
        assert_eq!(value, Some(want), "{name}");
    }
}
