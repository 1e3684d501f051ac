//! Cilium's and Calico's kinds, from their manifests to the tracer's verdicts.

use std::path::{Path, PathBuf};

use weir_input::files::{self, Manifests};
use weir_model::complete::{Gaps, complete};
use weir_model::trace::{Trace, resolve, trace};
use weir_model::{
    Cluster, Concern, Endpoint, EndpointSlice, Key, Object, Query, Settings, Touched, Update,
    Verdict,
};
use weir_testkit::random::{Random, seeds};

use crate::support::{error, read};

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cases/vendor")
}

fn cluster_of(manifests: Manifests) -> Cluster {
    complete(manifests.objects, manifests.workloads, Gaps::MakeUp)
}

fn case(name: &str) -> Cluster {
    cluster_of(files::read(&[folder().join(format!("{name}.yaml"))], "default").unwrap())
}

fn explain(cluster: &Cluster, from: &str, to: &str) -> Trace {
    let query = Query { from: from.parse().unwrap(), to: to.parse().unwrap(), via: None };
    trace(cluster, &Settings::default(), &resolve(cluster, &query).unwrap())
}

#[test]
fn every_flow_of_the_cases_holds() {
    let (mut count, mut wrong) = (0, Vec::new());
    let paths = folder().read_dir().unwrap().map(|it| it.unwrap().path());
    for path in paths.filter(|it| it.extension().is_some_and(|it| it == "yaml")) {
        let manifests = files::read(&[path], "default").unwrap();
        let odd = manifests.warnings.iter().find(|it| it.message.contains("unknown field"));
        assert_eq!(odd, None);
        let cluster = cluster_of(manifests.clone());
        for want in manifests.tests.iter().flat_map(|test| &test.flows) {
            let got =
                trace(&cluster, &Settings::default(), &resolve(&cluster, &want.query).unwrap());
            if got.verdict != want.verdict || want.reason.is_some_and(|it| got.reason != Some(it)) {
                wrong.push(format!("{}: {} {:?}", want.location, got.verdict, got.reason));
            }
            count += 1;
        }
    }
    assert!(wrong.is_empty() && count > 400, "{count} flows: {wrong:#?}");
}

#[test]
fn steps_name_the_rule_its_line_and_what_is_not_enforced() {
    for (name, from, to, words, line) in [
        (
            "cilium-deny-wins",
            "shop/caller",
            "203.0.113.10:443",
            "Specs[1].egressDeny rule 1 of CiliumNetworkPolicy shop/caller denies",
            "toCIDR",
        ),
        ("cilium-ports", "shop/client", "shop/api:80", "Cilium would let a flow connect", "http"),
        (
            "cilium-unenforced",
            "shop/client",
            "shop/mutual:80",
            "does not authenticate peers",
            "authentication",
        ),
        (
            "cilium-unenforced",
            "shop/client",
            "node:node-a:22",
            "no policy on nodes",
            "nodeSelector",
        ),
        ("cilium-own-node", "node:node-a", "shop/host:80", "IngressDeny rule 1 of", "host"),
        (
            "calico-unenforced",
            "shop/client",
            "shop/logged:80",
            "Ingress rule 2 of NetworkPolicy.projectcalico.org shop/logged allows",
            "Allow",
        ),
        ("calico-unenforced", "shop/client", "shop/logged:80", "writes no log", "Log"),
        (
            "calico-unenforced",
            "shop/client",
            "shop/early:80",
            "`preDNAT` applies only to nodes",
            "Deny",
        ),
        ("calico-storage", "shop/client", "shop/lost:81", "There is no tier gone", "apiVersion"),
        (
            "calico-storage",
            "shop/client",
            "shop/stored:80",
            "projectcalico.org shop/stored",
            "apiVersion",
        ),
    ] {
        let steps = explain(&case(name), from, to).steps;
        let found = steps.iter().find(|it| it.text.to_lowercase().contains(&words.to_lowercase()));
        let step = found.unwrap_or_else(|| panic!("{words}: {steps:#?}"));
        let text = std::fs::read_to_string(step.location.file().unwrap()).unwrap();
        let cited = text.lines().nth(step.location.line().unwrap() as usize - 1).unwrap();
        assert!(cited.contains(line) && step.object.is_some(), "{words}: {cited}");
    }
}

const CILIUM: &str =
    "apiVersion: cilium.io/v2\nkind: CiliumNetworkPolicy\nmetadata: {name: p}\nspec: ";
const CALICO: &str =
    "apiVersion: projectcalico.org/v3\nkind: GlobalNetworkPolicy\nmetadata: {name: p}\nspec: ";

#[test]
fn what_is_not_read_as_written_is_a_caveat_with_its_line_and_a_warning() {
    use Concern::*;
    for (head, spec, concern, words) in [
        (CILIUM, "endpointSelector: {}", Invalid, "there is no rule"),
        (
            CILIUM,
            "endpointSelector: {}, egress: [{toCIDR: [192.0.2.1]}]",
            Invalid,
            "no prefix length",
        ),
        (
            CILIUM,
            "endpointSelector: {}, egress: [{toCIDR: [192.0.2.0/24], toEntities: [host]}]",
            Invalid,
            "in one rule",
        ),
        (
            CILIUM,
            "endpointSelector: {}, egress: [{toFQDNs: [{matchName: a.example}]}]",
            FailsClosed,
            "toFQDNs",
        ),
        (
            CILIUM,
            "endpointSelector: {}, ingress: [{fromEntities: [ingress]}]",
            NotEnforced,
            "Envoy",
        ),
        (
            CILIUM,
            "endpointSelector: {matchLabels: {pod-template-hash: a}}, ingress: [{}]",
            Ineffective,
            "pod-template-hash",
        ),
        (CALICO, "selector: \"has(a)\\n&& has(b)\"", Invalid, "line break"),
        (
            CALICO,
            "doNotTrack: true, ingress: [{action: Allow}, {action: Deny}]",
            OnNodes,
            "deny nothing: ingress rule 2",
        ),
        (CALICO, "types: [Ingress], egress: [{action: Deny}]", Ineffective, "`types` omits"),
    ] {
        let manifests = read(format!("{head}{{{spec}}}")).unwrap();
        let [Object::WrittenPolicy(policy)] = &manifests.objects[..] else { panic!("{spec}") };
        let caveat = &policy.caveats[0];
        assert_eq!((caveat.concern, caveat.location.line()), (concern, Some(4)), "{spec}");
        assert!(caveat.message.contains(words), "{caveat:?}");
        assert_eq!(manifests.warnings[0].message, caveat.message);
    }
}

#[test]
fn misspelt_fields_are_noticed_and_unreadable_ones_refused() {
    for (head, spec, meant) in [
        (CILIUM, "{endpointSelector: {}, ingress: [{fromEndpoint: [{}]}]}", "fromEndpoints"),
        (CALICO, "{ingress: [{action: Deny, source: {notnets: []}}]}", "notNets"),
    ] {
        let help = read(format!("{head}{spec}")).unwrap().warnings.remove(0).help;
        assert_eq!(help, Some(format!("did you mean `{meant}`?")));
    }
    let deep = format!("{CALICO}{{selector: '{}'}}", "(".repeat(100));
    assert!(error(deep).message.contains("deeper than the limit of 32"));
    assert!(error(format!("{CALICO}{{order: soon}}")).message.contains("must be a number"));
    assert!(
        error(format!("{CILIUM}{{ingress: [{{}}]}}"))
            .message
            .contains("`endpointSelector` is missing")
    );
}

/// Whether `spec` lets `a` call `b` on port 80.
fn lets_through(head: &str, spec: &str) -> bool {
    let pod = |name| format!("{{apiVersion: v1, kind: Pod, metadata: {{name: {name}}}}}\n---\n");
    let manifests = read(format!("{}{}{head}{{{spec}}}", pod("a"), pod("b"))).unwrap();
    explain(&cluster_of(manifests), "default/a", "default/b:80").verdict == Verdict::Allow
}

#[test]
fn a_slip_in_a_rule_neither_widens_an_allowance_nor_narrows_a_denial() {
    let port = "toPorts: [{ports: [{port: '80'}]}]";
    let test = |rest| format!("toEndpoints: [{{matchExpressions: [{{key: k, {rest}}}]}}]");
    for rule in [
        &format!("toEndpoint: [{{matchLabels: {{k: v}}}}], {port}"),
        "toEndpoint: [{}]",
        "toEndpoints: [{k: v}]",
        &test("operator: NotIn"),
        &test("operator: In, value: [v]"),
        "toEndpoints: [{}], toPort: [{ports: [{port: '81'}]}]",
        "toPorts: [{port: '80'}]",
        "toPorts: [{ports: [{port: '80', protocl: UDP}]}]",
        "toPorts: [{ports: [{port: '80'}], rules: {htp: [{}]}}]",
        "toPorts: [{ports: [null]}]",
        "icmps: [{type: 8}]",
        "toEntities: [null]",
        "toServices: [{k8sService: {name: b}}]",
        &format!("authentication: {{mod: required}}, {port}"),
    ] {
        let allowing = format!("endpointSelector: {{}}, egress: [{{{rule}}}]");
        let denying =
            format!("endpointSelector: {{}}, egress: [{{{port}}}], egressDeny: [{{{rule}}}]");
        assert!(!lets_through(CILIUM, &allowing) && !lets_through(CILIUM, &denying), "{rule}");
    }
    for rule in [
        "destinaton: {nets: [192.0.2.0/24]}",
        "destination: {net: [192.0.2.0/24]}",
        "destination: {serviceAccounts: {name: x}}",
        "ports: [81]",
    ] {
        for action in ["Allow", "Deny", "Pass"] {
            let rest = if action == "Allow" { "" } else { "{action: Allow}" };
            let spec = format!("egress: [{{action: {action}, {rule}}}, {rest}]");
            assert!(!lets_through(CALICO, &spec), "{spec}");
        }
    }
    let names = "destination: {serviceAccounts: {names: [null]}}";
    assert!(!lets_through(CALICO, &format!("egress: [{{action: Allow, {names}}}]")));
    assert!(lets_through(CALICO, "egress: [{action: Allow, description: all}]"));
    assert!(lets_through(CILIUM, &format!("endpointSelector: {{}}, egress: [{{{port}}}]")));
}

#[test]
fn a_value_that_would_silently_mean_all_or_nothing_is_refused() {
    for (head, rule, field) in [
        (CALICO, "action: Allow, destination: {nets: [null]}", "`nets`"),
        (CALICO, "action: Deny, protocol: TCP, destination: {ports: [80/TCP]}", "`ports`"),
        (CALICO, "action: Deny, protocol: 0", "`protocol`"),
        (CILIUM, "toPorts: [{ports: [{port: 80/TCP}]}]", "`port`"),
        (CILIUM, "toEndpoints: {}", "`toEndpoints`"),
    ] {
        let subject = if head == CILIUM { "endpointSelector: {}, " } else { "" };
        let message = error(format!("{head}{{{subject}egress: [{{{rule}}}]}}")).message;
        assert!(message.contains(field), "{rule}: {message}");
    }
}

#[test]
fn rules_are_split_only_while_a_policy_narrows_them() {
    let mut cluster = case("cilium-unenforced");
    let parts = |it: &Cluster| it.policies().filter(|it| it.key.name == "a-plain").count();
    assert_eq!(parts(&cluster), 2);
    let delete =
        |name| Update::Delete(weir_model::Kind::CiliumNetworkPolicy, Key::new("shop", name));
    let mut without = cluster.clone();
    without.apply(delete("a-plain"), &mut Touched::default());
    cluster.apply(delete("requires"), &mut Touched::default());
    assert_eq!((parts(&without), parts(&cluster)), (0, 1));
    assert_eq!(explain(&cluster, "shop/client", "shop/requires:80").verdict, Verdict::Allow);
}

#[test]
fn selectors_see_the_clusters_name() {
    let mut cluster = case("cilium-labels");
    cluster.set_name("east".into(), &mut Touched::default());
    let verdict = |to| explain(&cluster, "shop/client", to).verdict;
    assert_eq!(
        ["shop/mesh:80", "shop/mesh:81", "shop/east:80"].map(verdict),
        [Verdict::Drop, Verdict::Allow, Verdict::Drop]
    );
}

#[test]
fn a_slice_touches_only_the_policies_whose_peers_it_changes() {
    let mut cluster = case("cilium-to-services");
    let mut touched_by = |service: &str, ip: &str, ready| {
        let endpoints = vec![Endpoint { ready, ..Endpoint::at(ip.parse().unwrap()) }];
        let key = Key::new("store", format!("{service}-more"));
        let slice =
            EndpointSlice { key, service: service.into(), endpoints, ..EndpointSlice::default() };
        let mut touched = Touched::default();
        cluster.apply(Update::Put(slice.into()), &mut touched);
        touched.policies.len()
    };
    assert_eq!(touched_by("api", "10.244.2.99", true), 0);
    assert_eq!(touched_by("legacy", "192.168.60.11", true), 1);
    assert_eq!(touched_by("legacy", "192.168.60.11", false), 0);
}

#[test]
fn resolved_policies_depend_on_the_objects_alone_and_each_change_is_touched() {
    for seed in seeds(30) {
        let mut random = Random::new(seed);
        let cluster = random.cluster(true);
        let mut cluster = random.with_vendors(cluster);
        for step in 0..30 {
            let (before, mut touched) = (cluster.clone(), Touched::default());
            let edit = if step % 2 == 0 { random.edit(true) } else { random.vendor_edit(&cluster) };
            cluster.apply(edit, &mut touched);
            let mut fresh = Cluster::default();
            for update in cluster.clone().into_updates().into_iter().rev() {
                fresh.apply(update, &mut Touched::default());
            }
            assert!(fresh == cluster, "seed {seed}, step {step}");
            for id in before.policies().chain(cluster.policies()).map(|it| it.id()) {
                let [old, new] = [&before, &cluster]
                    .map(|it| it.policy(&id).map(|policy| (policy, it.tier_of(policy))));
                assert!(
                    old == new || touched.policies.contains(&id),
                    "seed {seed}, step {step}: {id}"
                );
            }
        }
    }
}
