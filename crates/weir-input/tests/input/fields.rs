//! What single fields mean, and what is said when they are wrong.

use weir_model::{Family, Object, OwnerRef, Protocol, TargetPort, TrafficPolicy, WorkloadKind};

use crate::support::{cases, error, only_service, placeless, read, service};

#[test]
fn every_case_is_read_without_a_warning() {
    for case in cases() {
        let manifests = weir_input::files::read(std::slice::from_ref(&case), "default").unwrap();
        assert_eq!(manifests.warnings, [], "{case:?}");
        assert!(!manifests.tests[0].flows.is_empty(), "{case:?}");
    }
}

#[test]
fn a_service_gets_the_servers_defaults_and_its_fields_keep_their_lines() {
    let spec = "type: LoadBalancer\nclusterIP: 10.96.0.5\nsessionAffinity: ClientIP\n\
                externalTrafficPolicy: Local\nports:\n- port: 80\n- {port: 81, targetPort: web}\n\
                loadBalancerSourceRanges:\n- ' 10.1.2.3/8 '";
    let manifests = read(service("web", spec)).unwrap();
    let web = only_service(&manifests);
    assert_eq!((web.key.to_string().as_str(), web.location.line()), ("default/web", Some(1)));
    assert_eq!(placeless(&web.cluster_ips), "[10.96.0.5]");
    let affinity = web.affinity.as_ref().unwrap();
    assert_eq!((affinity.value, affinity.location.line()), (10_800, Some(7)));
    let (internal, external) = (&web.internal_policy, &web.external_policy);
    assert_eq!((internal.value, internal.location.line()), (TrafficPolicy::Cluster, None));
    assert_eq!((external.value, external.location.line()), (TrafficPolicy::Local, Some(8)));
    assert_eq!((web.ports[0].protocol, web.ports[0].location.line()), (Protocol::Tcp, Some(10)));
    assert_eq!(web.ports[1].target, Some(TargetPort::Named("web".into())));
    let range = &web.source_ranges[0];
    assert_eq!((range.value.to_string().as_str(), range.location.line()), ("10.0.0.0/8", Some(13)));
}

#[test]
fn a_family_is_wanted_until_the_cluster_has_answered() {
    use Family::*;
    for (spec, want) in [
        ("ipFamilies: [IPv6]", &[V6][..]),
        ("ipFamilies: [IPv6]\nipFamilyPolicy: RequireDualStack", &[V6, V4]),
        ("ipFamilyPolicy: PreferDualStack", &[V4, V6]),
        ("ipFamilyPolicy: PreferDualStack\nipFamilies: [IPv4]\nclusterIP: 10.96.0.1", &[V4]),
    ] {
        assert_eq!(only_service(&read(service("a", spec)).unwrap()).families, want, "{spec}");
    }
}

#[test]
fn what_has_one_sensible_reading_is_read_with_a_warning() {
    let balancer = |rest| format!("type: LoadBalancer\nloadBalancerSourceRanges: {rest}");
    for (odd, clean, words) in [
        ("ports: [{port: '80'}]", "ports: [{port: 80}]", "remove the quotes"),
        ("ports: [{port: 0120}]", "ports: [{port: 80}]", "octal"),
        ("ports: [{port: 1, targetPort: '2'}]", "ports: [{port: 1, targetPort: 2}]", "quotes"),
        ("ports: [{port: 1, protocol: udp}]", "ports: [{port: 1, protocol: UDP}]", "`UDP`"),
        ("selector: {v: 1.10}", "selector: {v: '1.10'}", "not a string"),
        ("selector: {v: no}", "selector: {v: 'no'}", "not a string"),
        ("publishNotReadyAddresses: 'true'", "publishNotReadyAddresses: yes", "quotes"),
        ("clusterIP: 010.96.0.1", "clusterIP: 10.96.0.1", "read as 10.96.0.1"),
        ("clusterIP: none", "clusterIP: None", "`None`"),
        ("type: NodePort\ntype: ClusterIP", "type: ClusterIP", "given twice"),
        ("type: NodePort\n<<: {type: ClusterIP}", "type: ClusterIP", "put `<<` first"),
        ("loadbalancerSourceRange: []", "", "did you mean `loadBalancerSourceRanges`?"),
        ("colour: red", "", "unknown field `colour` in `spec`"),
        (&balancer("[10.0.0.1, 10.1.0.0/16]"), &balancer("[10.1.0.0/16]"), "write 10.0.0.1/32"),
        (&balancer("[office]"), &balancer("[]"), "every source is allowed"),
        (&balancer("['::ffff:10.0.0.0/104']"), &balancer("[10.0.0.0/8]"), "read as 10.0.0.0/8"),
    ] {
        // The API server wants ports.
        let [got, want] = [odd, clean].map(|spec| {
            let ports = if spec.contains("ports:") { "" } else { "\nports: [{port: 1}]" };
            read(service("a", &format!("{spec}{ports}"))).unwrap()
        });
        assert_eq!(placeless(&got.objects), placeless(&want.objects), "{odd}");
        assert_eq!((got.warnings.len(), want.warnings.len()), (1, 0), "{odd}");
        assert!(got.warnings[0].to_string().contains(words), "{odd}: {}", got.warnings[0]);
    }
}

#[test]
fn what_cannot_be_read_names_its_line_its_cause_and_its_text() {
    for (spec, line, underlined, words) in [
        ("ports:\n- port: 70000", 6, "70000", "from 1 to 65535"),
        ("ports:\n- name: web", 6, "name", "`port` is missing"),
        ("ports:\n- {port: 1, protocol: ICMP}", 6, "ICMP", "TCP, UDP, SCTP"),
        ("ports: 80", 5, "80", "must be a list"),
        ("type: LoadBalancr", 5, "LoadBalancr", "did you mean `LoadBalancer`?"),
        ("clusterIP: 10.96.0.300", 5, "10.96.0.300", "an IP address"),
        ("clusterIP: 10.0.0.1\nclusterIPs: [10.0.0.2]", 5, "10.0.0.1", "not the first"),
        ("loadBalancerSourceRanges: 10.0.0.0/8", 5, "10.0.0.0/8", "must be a list"),
        ("loadBalancerSourceRanges:\n- cidr: 10.0.0.0/8", 6, "cidr", "not a map"),
        ("selector: {é: é, b: [c]}", 5, "[c", "must be a string"),
        ("type: {{ .Values.type }}", 5, "{{", "helm template"),
        ("type: *nowhere", 5, "*nowhere", "not valid YAML"),
    ] {
        let problem = error(service("a", spec));
        let excerpt = problem.excerpt.as_ref().unwrap();
        assert_eq!(problem.location.line(), Some(line), "{problem}");
        assert_eq!(&excerpt.line[excerpt.span.clone()], underlined, "{problem}");
        let column = excerpt.line[..excerpt.span.start].chars().count() + 1;
        assert_eq!(problem.column, Some(column as u32), "{problem}");
        assert!(problem.to_string().contains(words), "{problem}");
    }
}

#[test]
fn terminal_escapes_reach_neither_the_model_nor_a_message() {
    for text in [service(r#""a\e[2J""#, "{}"), service("a", "type: \"\u{1b}[2J\"")] {
        let problem = error(text);
        assert!(!(problem.message + &problem.excerpt.unwrap().line).contains('\u{1b}'));
    }
}

#[test]
fn a_pod_is_ready_unless_its_status_says_otherwise() {
    for (status, ready, finished) in [
        ("", true, false),
        ("{podIP: 10.0.0.1}", true, false),
        ("{phase: Running}", true, false),
        ("{phase: Pending}", false, false),
        ("{phase: Running, conditions: [{type: Ready, status: 'False'}]}", false, false),
        ("{phase: Running, conditions: [{type: PodScheduled, status: 'True'}]}", false, false),
        ("{phase: Succeeded, conditions: [{type: Ready, status: 'True'}]}", false, true),
    ] {
        let text = format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: a}}\nstatus: {status}");
        let Object::Pod(pod) = read(text).unwrap().objects.remove(0) else { panic!() };
        assert_eq!((pod.ready, pod.finished), (ready, finished), "{status}");
    }
}

#[test]
fn every_workload_stands_for_its_template() {
    use WorkloadKind::*;
    let template = "selector: {matchLabels: {app: a}},
        template: {metadata: {labels: {app: a}}, spec: {hostNetwork: true,
        containers: [{ports: [{containerPort: 1}]}],
        initContainers: [{ports: [{containerPort: 2}]},
                         {restartPolicy: Always, ports: [{containerPort: 3}]}]}}";
    for (version, kind, spec, ready) in [
        ("apps/v1", Deployment, format!("replicas: 0, {template}"), false),
        ("apps/v1", StatefulSet, format!("replicas: 2, {template}"), true),
        ("apps/v1", DaemonSet, template.into(), true),
        ("apps/v1", ReplicaSet, template.into(), true),
        ("v1", ReplicationController, template.into(), true),
        ("batch/v1", Job, template.into(), true),
        ("batch/v1", CronJob, format!("jobTemplate: {{spec: {{{template}}}}}"), true),
    ] {
        let metadata = "{name: w, ownerReferences: [{name: boss}]}";
        let name = kind.name();
        let text =
            format!("apiVersion: {version}\nkind: {name}\nmetadata: {metadata}\nspec: {{{spec}}}");
        let manifests = read(text).unwrap();
        assert_eq!(manifests.warnings, []);
        let (got, pod) = (manifests.workloads[0].kind.clone(), &manifests.workloads[0].template);
        assert_eq!((got, pod.ready, pod.host_network), (kind, ready, true));
        assert_eq!(pod.labels.get("app").unwrap(), "a");
        assert_eq!(pod.owner_ref, Some(OwnerRef { kind: None, name: "boss".into() }));
        assert_eq!(Vec::from_iter(pod.ports.iter().map(|port| port.number)), [1, 3]);
    }
}

#[test]
fn no_slip_weakens_a_flow_test_in_silence() {
    let head = "apiVersion: weir.dev/v1alpha1\nkind: FlowTest\nmetadata: {name: t}\n";
    let test = |rest| format!("{head}flows:\n- {{from: a/b, to: 'a/c:80', {rest}}}\n");
    for (text, words) in [
        (test("expect: alow"), "did you mean `allow`?"),
        (test("expects: allow"), "did you mean `expect`?"),
        (test("reason: source-range"), "`expect` is missing"),
        (test("expect: drop, expect: allow"), "given twice"),
        (test("expect: drop, reason: ranges"), "source-range"),
        (test("expect: drop, raeson: source-range"), "did you mean `reason`?"),
        (test("expect: allow, pod: [a/c]"), "did you mean `pods`?"),
        (test("expect: allow, address: []"), "did you mean `addresses`?"),
        (test("expect: allow, pods: "), "has no value"),
        (test("expect: allow, pods: [c]"), "NAMESPACE/NAME"),
        (test("expect: allow, addresses: [10.0.0.1]"), "IP:PORT"),
        (test("expect: allow").replace(":80", ""), "is not a target"),
        (test("expect: allow").replace("FlowTest", "FlowTests"), "did you mean `FlowTest`?"),
        (format!("{head}spec: {{flows: []}}"), "`flows` is missing"),
    ] {
        assert!(error(&text).to_string().contains(words), "{text}: {}", error(&text));
    }
    assert_eq!(read(test("expect: allow, backends: []")).unwrap().warnings.len(), 1);
    let fine = read(test("expect: allow, pods: []") + "redirectToIPRange: [10.0.0.0/8]").unwrap();
    assert_eq!((&fine.tests[0].flows[0].pods, fine.warnings.len()), (&Some(vec![]), 0));
    assert_eq!(fine.tests[0].flows[0].location.line(), Some(5));
}

#[test]
fn fields_of_kubernetes_1_37_are_known() {
    let pod = "{schedulingGroup: {}, evictionResponders: [], containers: [{name: a, image: a}]}";
    let text = format!(
        "{{apiVersion: v1, kind: Node, metadata: {{name: a}}, spec: {{podPreemptionPolicy: {{}}}}}}\n---\n\
         {{apiVersion: v1, kind: Pod, metadata: {{name: a}}, spec: {pod},\n\
         status: {{volumeHealth: [], nodeAllocatableResourceClaimStatuses: []}}}}\n---\n\
         {{apiVersion: batch/v1, kind: Job, metadata: {{name: b}}, spec: {{scheduling: {{}}, template: {{spec: {pod}}}}}}}"
    );
    assert_eq!(read(text).unwrap().warnings, []);
}
