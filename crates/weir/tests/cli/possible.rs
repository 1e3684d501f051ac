//! What `reach` and `diff` say beyond the input's own pairs of workloads: of pods and hosts that it
//! lacks, of what rules refer to, and of protocols without ports.

use serde_json::json;

use crate::manifests::*;
use crate::{Run, piped};

fn diff(old: &str, new: &str, flags: &str) -> Run {
    run_in(
        folder(&[("old.yaml", old), ("new.yaml", new)]),
        &format!("diff old.yaml new.yaml {flags}"),
    )
}

fn into_db(rules: &str) -> String {
    policy("shop/db", &format!("{}, ingress: [{rules}]", app("db")))
}

fn calico(kind: &str, key: &str, metadata: &str, spec: &str) -> String {
    object("projectcalico.org/v3", kind, key, metadata, &format!("spec: {{{spec}}}"))
}

fn calico_egress(rule: &str) -> String {
    calico(
        "NetworkPolicy",
        "shop/out",
        "",
        &format!("selector: app == 'web', egress: [{{action: Allow, {rule}}}]"),
    )
}

fn cilium(rules: &str) -> String {
    let spec = format!("spec: {{endpointSelector: {{matchLabels: {{app: web}}}}, {rules}}}");
    object("cilium.io/v2", "CiliumNetworkPolicy", "shop/web", "", &spec)
}

fn replicas(key: &str, count: u8) -> String {
    let labels = "{app: db}";
    let template =
        format!("{{metadata: {{labels: {labels}}}, spec: {{containers: [{{name: main}}]}}}}");
    let spec = format!(
        "spec: {{replicas: {count}, selector: {{matchLabels: {labels}}}, template: {template}}}"
    );
    object("apps/v1", "StatefulSet", key, "", &spec)
}

#[test]
fn reach_lists_what_is_open_to_pods_that_the_input_lacks() {
    let mute = policy("shop/mute", "podSelector: {}, policyTypes: [Ingress, Egress]");
    let team = "namespaceSelector: {matchLabels: {team: a}}";
    let web_out = policy(
        "shop/web",
        &format!("{}, policyTypes: [Egress], egress: [{{to: [{{{}}}]}}]", app("web"), app("db")),
    );
    for (policies, wanted) in [
        (
            into_db(&format!("{{from: [{{{team}}}], ports: [{{port: http}}]}}")),
            &["any pod in any namespace with team=a > shop/db: tcp 8080-8080"][..],
        ),
        (into_db("{}"), &["any pod, if its egress allows > shop/db: all"]),
        // The workload's own edge says it.
        (into_db(&format!("{{from: [{{{}}}]}}", app("web"))) + &web_out, &[]),
        // Nothing in shop may call out.
        (into_db(&format!("{{from: [{{{}}}]}}", app("cron"))), &[]),
        (
            cilium("egress: [{toEntities: [kube-apiserver]}]"),
            &["shop/web > any endpoint of Service default/kubernetes: all"],
        ),
        (cilium("ingress: [{fromEntities: [remote-node]}]"), &["any new node > shop/web: all"]),
        (cilium("egress: [{toCIDR: [10.0.0.0/8]}]"), &[]),
    ] {
        let input = pod("shop/web") + &pod("shop/db") + &mute + &policies;
        let answer = piped("reach -f - -o json", &input).json();
        assert_eq!(edges(&answer["possible"]), wanted, "{policies}");
        assert!(answer["complete"] == true && !answer["edges"].to_string().contains("any "));
    }
    let input = pod("shop/db") + &into_db(&format!("{{from: [{{{}}}]}}", app("cron")));
    for format in ["text", "json", "dot", "mermaid", "html"] {
        let run = piped(&format!("reach -f - -o {format}"), &input);
        assert!(run.stdout.contains("cron pod in shop"), "{format}: {run:?}");
    }
}

#[test]
fn what_audited_policies_would_change_is_marked() {
    let shut = pod("shop/web") + &pod("shop/db") + &into_db("");
    let audited = policy("shop/open", &format!("{}, ingress: [{{}}]", app("db")))
        .replace("namespace: shop,", "namespace: shop, annotations: {weir.dev/audit: 'true'}");
    let run = diff(&shut, &(shut.clone() + &audited), "");
    assert!(
        run.code == 1 && run.stdout.starts_with("Opened, if audited policies are enforced, by"),
        "{run:?}"
    );
    let opened = &diff(&shut, &(shut.clone() + &audited), "-o json").json()["opened"];
    assert!(
        opened.as_array().unwrap().iter().all(|edge| edge["audited"] == true)
            && opened[0].is_object()
    );

    // A change that holds either way is said once.
    let both = shut + &audited;
    let run = diff(&both, &(both.clone() + &policy("shop/web", &app("web"))), "");
    assert!(run.code == 1 && !run.stdout.contains("audited"), "{run:?}");
    assert_eq!(diff(&both, &both, "").code, 0);
}

#[test]
fn a_workload_calls_itself_by_way_of_another_replica() {
    let first = "podSelector: {matchLabels: {statefulset.kubernetes.io/pod-name: db-0}}";
    let to_itself = |list: &serde_json::Value| {
        edges(list).iter().any(|it| it.starts_with("shop/db > shop/db:"))
    };
    for (count, rules, is_listed) in [
        (3, format!("{}, ingress: [{{from: [{{{first}}}]}}]", app("db")), true),
        (3, format!("{first}, ingress: [{{from: [{{{first}}}]}}]"), false),
        (1, format!("{}, ingress: [{{}}]", app("db")), false),
    ] {
        let shut = replicas("shop/db", count) + &into_db("");
        let open = shut.clone() + &policy("shop/peers", &rules);
        assert_eq!(
            to_itself(&piped("reach -f - -o json", &open).json()["edges"]),
            is_listed,
            "{rules}"
        );
        assert_eq!(
            to_itself(&diff(&shut, &open, "-o json").json()["opened"]),
            is_listed,
            "{rules}"
        );
    }
    assert_eq!(diff(&replicas("shop/db", 1), &replicas("shop/db", 3), "").code, 0);
}

#[test]
fn a_headless_service_is_rerouted_with_its_pods() {
    let side = |name: &str, ports: &str| {
        let spec = format!("clusterIP: None, selector: {{app: {name}}}, {ports}");
        pod("shop/web") + &pod("shop/db") + &service("shop/peers", &spec)
    };
    let ports = "ports: [{port: 8080}]";
    let run = diff(&side("db", ports), &side("web", ports), "");
    assert!(run.stdout.contains("backends: shop/db:8080 => shop/web:8080"), "{run:?}");
    let run = diff(&side("db", ""), &side("web", ""), "");
    assert!(run.code == 1 && run.stdout.contains("selector: app=db => app=web"), "{run:?}");
}

#[test]
fn a_change_to_what_a_rule_refers_to_is_a_difference_without_any_pod() {
    let set = |net| {
        calico("NetworkSet", "shop/partner", "labels: {role: partner}", &format!("nets: [{net}]"))
    };
    let group = |net| {
        object(
            "cilium.io/v2",
            "CiliumCIDRGroup",
            "partner",
            "",
            &format!("spec: {{externalCIDRs: [{net}]}}"),
        )
    };
    let account =
        |labels| object("v1", "ServiceAccount", "shop/robot", &format!("labels: {{{labels}}}"), "");
    let tier = |action| calico("Tier", "guard", "", &format!("order: 10, defaultAction: {action}"));
    let db = |name, port| {
        service(
            "shop/db",
            &format!("selector: {{app: {name}}}, ports: [{{port: 80, targetPort: {port}}}]"),
        )
    };
    let to_db = calico_egress("destination: {services: {name: db, namespace: shop}}");
    let ends_with =
        |text| calico_egress(&format!("destination: {{selector: app ends with '{text}'}}"));
    for (both, old, new, wanted) in [
        (
            calico_egress("destination: {selector: role == 'partner'}"),
            set("192.0.2.0/25"),
            set("192.0.2.0/24"),
            "+ any app=web pod in shop -> 192.0.2.128/25: all ports",
        ),
        (
            cilium("egress: [{toCIDRSet: [{cidrGroupRef: partner}]}]"),
            group("192.0.2.0/24"),
            group("192.0.2.0/25"),
            "- any app=web pod in shop -> 192.0.2.128/25: all ports",
        ),
        (
            calico_egress("destination: {serviceAccounts: {selector: has(trusted)}}"),
            account(""),
            account("trusted: a"),
            "+ any app=web pod in shop -> any serviceaccount=robot pod in shop: all ports",
        ),
        (
            calico("GlobalNetworkPolicy", "shut", "", "tier: guard, types: [Ingress]"),
            tier("Deny"),
            tier("Pass"),
            "+ any pod -> any pod: all ports",
        ),
        (
            to_db.clone(),
            db("db", 5432),
            db("db", 5433),
            "+ any app=web pod in shop -> any app=db pod in shop: 5433/tcp",
        ),
        (
            pod("shop/db") + &db("db", 5432),
            calico_egress("protocol: ICMP"),
            to_db,
            "+ any app=web pod in shop -> any app=db pod in shop: 5432/tcp",
        ),
        (
            cilium("egress: [{toServices: [{k8sService: {serviceName: db}}]}]"),
            db("db", 80),
            db("pool", 80),
            "+ any app=web pod in shop -> any app=pool pod in shop: all ports",
        ),
        (
            String::new(),
            cilium("egress: [{}]"),
            cilium("egress: [{toEntities: [kube-apiserver]}]"),
            "-> any endpoint of Service default/kubernetes: all ports",
        ),
        (
            String::new(),
            cilium("egress: [{}]"),
            cilium("egress: [{toNodes: [{matchLabels: {role: infra}}]}]"),
            "-> any new role=infra node: all ports",
        ),
        (
            String::new(),
            cilium("ingress: [{}]"),
            cilium("ingress: [{}], ingressDeny: [{fromEntities: [host]}]"),
            "- the pod's own node -> any app=web pod in shop: all ports",
        ),
        (
            String::new(),
            ends_with("-db"),
            ends_with("db"),
            "-> any (app ends with 'db') pod in shop, except",
        ),
    ] {
        let (old, new) = (both.clone() + &old, both + &new);
        let run = diff(&old, &new, "");
        assert!(
            run.code == 1 && run.stdout.contains(wanted),
            "{wanted}\n{}{}",
            run.stdout,
            run.stderr
        );
        assert_eq!(diff(&new, &new, "").code, 0, "{wanted}");
    }
}

#[test]
fn selectors_are_compared_by_meaning_until_they_have_too_many_alternatives() {
    let to = |selector: &str| calico_egress(&format!("destination: {{selector: \"{selector}\"}}"));
    let pairs = |count| {
        Vec::from_iter((0..count).map(|at| format!("(has(a{at}) || has(b{at}))"))).join(" && ")
    };
    for (old, new, code) in [
        ("a starts with 'x'", "a starts with 'x' || a starts with 'xy' || a == 'x1'", 0),
        ("a contains 'x' && a ends with 'xy'", "a ends with 'xy'", 0),
        ("a starts with 'x' && a starts with 'y'", "a == '1' && a == '2'", 0),
        ("a starts with 'x' && a ends with 'y'", "a == 'xy'", 1),
        ("!(has(a) && b == 'x')", "!has(a) || b != 'x'", 0),
        (&pairs(12), &pairs(12), 0),
        (&pairs(12), &pairs(13), 2),
    ] {
        let run = diff(&to(old), &to(new), "");
        assert_eq!(run.code, code, "{old} to {new}: {run:?}");
    }
}

#[test]
fn icmp_types_and_other_protocols_count() {
    let side = |rule| pod("shop/web") + &calico_egress(rule);
    let (ping, icmp) = (side("protocol: ICMP, icmp: {type: 8}"), side("protocol: ICMP"));
    assert!(
        diff(&ping, &icmp, "").stdout.contains("+ shop/web -> 0.0.0.0/0: 0-7/icmp, 9-255/icmp")
    );
    assert!(diff(&side("protocol: 47"), &side("protocol: 50"), "").stdout.contains(": 50/ip"));
    assert!(piped("reach -f -", &ping).stdout.contains(" 8/icmp"));
    let edge = &piped("reach -f - -o json --direction egress", &ping).json()["edges"][0];
    assert_eq!(edge["ports"], json!({"tcp": [], "udp": [], "sctp": []}));
    assert_eq!(
        edge["portless"],
        json!({"icmp": [[[8, 0], [8, 255]]], "icmpv6": [], "protocols": []})
    );
}

/// The search counts its steps, so one whose cost followed the square of the blocks would not finish.
#[test]
fn thousands_of_blocks_are_compared_to_the_end() {
    const COUNT: usize = 2000;
    let open = pod("shop/db");
    let rule = |at: usize, port| {
        format!(
            "{{from: [{{ipBlock: {{cidr: 10.{}.{}.0/28}}}}], ports: [{{port: {port}}}]}}",
            at / 256,
            at % 256
        )
    };
    let alike =
        open.clone() + &into_db(&Vec::from_iter((0..COUNT).map(|at| rule(at, 443))).join(","));
    let opened = diff(&(open.clone() + &into_db("")), &alike, "");
    assert!(opened.stdout.contains("ingress rule 1, and 1999 more blocks like it"));

    let varied = open.clone()
        + &into_db(&Vec::from_iter((0..COUNT).map(|at| rule(at, 1 + 2 * at))).join(","));
    let answer = diff(&open, &varied, "-o json").json();
    assert_eq!(answer["complete"], true);
    let closed = edges(&answer["closed"]);
    assert!(
        closed.contains(
            &"10.0.7.0/28 > shop/db: tcp 1-14 tcp 16-65535 udp 1-65535 sctp 1-65535".into()
        )
    );
    assert_eq!(
        closed
            .iter()
            .filter(|it| it.starts_with("any pod at") && it.contains("any app=db"))
            .count(),
        COUNT
    );
}

#[test]
fn a_rule_for_the_pods_own_node_is_no_difference_unless_it_denies() {
    let node = |name: &str, last: u8| {
        let status =
            format!("status: {{addresses: [{{type: InternalIP, address: 192.168.7.{last}}}]}}");
        object("v1", "Node", name, "", &status)
    };
    let both = node("a", 1) + &node("b", 2) + &pod_with("shop/db", "", "nodeName: a");
    let with = |rules: &str| both.clone() + &crate::manifests::cilium("shop/p", "db", rules);
    let (shut, host) = (with("ingress: [{}]"), with("ingress: [{fromEntities: [host]}]"));
    for (old, new) in [(&shut, &host), (&host, &shut)] {
        let run = diff(old, new, "");
        assert_eq!(run.code, 0, "{run:?}");
    }
    let run = diff(&with("ingress: [{fromEntities: [host, remote-node]}]"), &shut, "");
    assert!(run.stdout.contains("- 192.168.7.2/32 -> shop/db"), "{run:?}");
    let run = diff(&host, &with("ingressDeny: [{fromEntities: [host]}]"), "");
    assert!(run.stdout.contains("- 192.168.7.1/32 -> shop/db"), "{run:?}");
}
