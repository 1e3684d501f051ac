//! The Helm chart, as Helm renders it. `./dev e2e` runs it on a cluster.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Run, command};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const API: &str = "--set apiServer.host=api.example";

fn helm(line: &str) -> Run {
    let mut helm = Command::new("helm");
    helm.args(line.split_whitespace()).current_dir(ROOT).env("KUBECONFIG", "/dev/null");
    Run::of(&mut helm)
}

struct Rendered(Vec<Value>);

impl Rendered {
    fn with(flags: &str) -> Self {
        let run = helm(&format!("template weir deploy/chart {flags}"));
        assert_eq!(run.code, 0, "{run:?}");
        Self(weir_testkit::documents(&run.stdout).unwrap())
    }

    fn get(&self, kind: &str, name: &str) -> &Value {
        let found = self.0.iter().find(|it| it["kind"] == kind && it["metadata"]["name"] == name);
        found.unwrap_or(&Value::Null)
    }

    fn pod(&self) -> &Value {
        &self.get("DaemonSet", "weir")["spec"]["template"]["spec"]
    }

    /// The agent's.
    fn flags(&self) -> String {
        words(&self.pod()["containers"][0]["args"]).join(" ")
    }

    /// As `RESOURCE:VERB,VERB`.
    fn rights(&self) -> String {
        let rules = self.get("ClusterRole", "weir")["rules"].as_array().unwrap().iter();
        let rights = rules.flat_map(|rule| {
            let verbs = words(&rule["verbs"]).join(",").replace("list,watch", "read");
            words(&rule["resources"]).into_iter().map(move |it| format!("{it}:{verbs}"))
        });
        Vec::from_iter(rights).join(" ")
    }

    fn containers(&self) -> impl Iterator<Item = &Value> {
        let pods = self.0.iter().map(|it| &it["spec"]["template"]["spec"]);
        let lists = pods.flat_map(|pod| [&pod["initContainers"], &pod["containers"]]);
        lists.filter_map(Value::as_array).flatten()
    }

    /// Weir reads the arguments in order, so it comes to `--help` only if it takes all before.
    fn check_commands(&self) {
        for container in self.containers() {
            let line = words(&container["args"]).join(" ").replace("$(NODE_IP)", "fd00::1");
            let run = Run::of(&mut command(&format!("{line} --help"), ""));
            assert_eq!(run.code, 0, "{line}: {}", run.stderr);
        }
    }
}

fn words(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect()
}

#[test]
fn the_chart_and_each_recipe_pass_the_lint_and_give_commands_that_weir_takes() {
    let recipes = Path::new(ROOT).join("deploy/recipes").read_dir().unwrap();
    let recipes =
        recipes.map(|it| format!("-f deploy/recipes/{}", it.unwrap().file_name().display()));
    for values in recipes.chain([String::new()]) {
        let lint = helm(&format!("lint --strict deploy/chart {API} {values}"));
        assert_eq!(lint.code, 0, "{lint:?}");
        Rendered::with(&format!("{API} {values}")).check_commands();
    }
}

#[test]
fn the_plain_manifests_are_current() {
    let dir = tempfile::tempdir().unwrap();
    let run = Run::of(Command::new(Path::new(ROOT).join("scripts/manifests")).arg(dir.path()));
    assert_eq!(run.code, 0, "{run:?}");
    for name in ["weir.yaml", "cleanup.yaml"] {
        let [made, kept] = [dir.path(), &Path::new(ROOT).join("deploy")]
            .map(|dir| std::fs::read_to_string(dir.join(name)).unwrap());
        assert!(made == kept, "deploy/{name} is out of date; run `./dev manifests`");
    }
}

#[test]
fn the_memory_request_covers_a_full_flow_table_on_a_node_of_16_gib() {
    let chart = Rendered::with(API);
    let request = chart.pod()["containers"][0]["resources"]["requests"]["memory"].as_str().unwrap();
    let request = request.strip_suffix("Mi").unwrap().parse::<u64>().unwrap() << 20;
    let needed = weir_ebpf::Limits::for_memory(16 << 30).memory_for_connections();
    assert!((needed..needed + needed / 4).contains(&request), "{needed} bytes");
}

#[test]
fn by_default_it_runs_everywhere_with_few_rights() {
    let chart = Rendered::with(API);
    let (pod, agent) = (chart.pod(), &chart.pod()["containers"][0]);
    assert_eq!(agent["image"], concat!("localhost/weir:", env!("CARGO_PKG_VERSION")));
    assert_eq!(pod["tolerations"], json!([{"operator": "Exists"}]));
    assert_eq!(pod["priorityClassName"], "system-node-critical");
    assert_eq!(agent["env"][0], json!({"name": "KUBERNETES_SERVICE_HOST", "value": "api.example"}));
    assert_eq!(
        agent["securityContext"]["capabilities"],
        json!({"drop": ["ALL"], "add": ["BPF", "PERFMON", "NET_ADMIN", "NET_BROADCAST", "DAC_OVERRIDE"]})
    );
    assert_eq!(
        chart.rights(),
        "services:read nodes:read pods:read endpointslices:read servicecidrs:read events:create \
         nodes:patch namespaces:read networkpolicies:read clusternetworkpolicies:read adminnetworkpolicies:read \
         baselineadminnetworkpolicies:read ciliumnetworkpolicies:read \
         ciliumclusterwidenetworkpolicies:read ciliumcidrgroups:read networkpolicies:read \
         globalnetworkpolicies:read stagednetworkpolicies:read stagedglobalnetworkpolicies:read \
         stagedkubernetesnetworkpolicies:read tiers:read networksets:read globalnetworksets:read \
         hostendpoints:read tier.networkpolicies:read tier.globalnetworkpolicies:read \
         tier.stagednetworkpolicies:read tier.stagedglobalnetworkpolicies:read tiers:get \
         serviceaccounts:read localredirectpolicies:read \
         localredirectpolicies/status:patch ciliumlocalredirectpolicies:read"
    );
    let crd = chart.get("CustomResourceDefinition", "localredirectpolicies.weir.dev");
    assert_eq!(crd["metadata"]["annotations"]["helm.sh/resource-policy"], "keep");
    assert!(chart.get("ServiceMonitor", "weir").is_null());
}

#[test]
fn what_is_turned_off_takes_its_rights_with_it() {
    let chart = Rendered::with(
        "--set services=pods,policy=off,localRedirectPolicies.enabled=false \
         --set mountBpffs=false,cni.enabled=false,nodeTaint.enabled=false",
    );
    chart.check_commands();
    assert!(
        chart.flags().contains("--policy=off")
            && chart.flags().contains("--redirects=off --services=pods")
    );
    assert_eq!(
        chart.rights(),
        "services:read nodes:read pods:read endpointslices:read servicecidrs:read events:create"
    );
    assert!(chart.0.iter().all(|it| it["kind"] != "CustomResourceDefinition"));
    assert!(chart.containers().all(|it| it["securityContext"]["privileged"].is_null()));
    assert!(!chart.pod()["containers"].to_string().contains("cni"));
    assert_eq!(chart.pod()["initContainers"][0]["args"][2], "--unchain-in=/etc/cni/net.d");
}

#[test]
fn the_rights_follow_the_kinds_of_policy() {
    for values in ["policyKinds={cilium}", "extraArgs={--policy-kinds=cilium}"] {
        let chart = Rendered::with(&format!("{API} --set {values},ciliumClusterName=east"));
        chart.check_commands();
        let (flags, rights) = (chart.flags() + " ", chart.rights());
        assert!(flags.contains("--policy-kinds=cilium ") && flags.contains("-cluster-name=east "));
        let want = " namespaces:read ciliumnetworkpolicies:read ciliumclusterwidenetworkpolicies:read \
                    ciliumcidrgroups:read localredirectpolicies:read";
        assert!(rights.contains(want), "{values}: {rights}");
    }
}

#[test]
fn values_become_flags() {
    let chart = Rendered::with(&format!(
        "{API} --set localRedirectPolicies.toIPRange=169.254.77.0/24\\,fd00::/64 \
         --set localRedirectPolicies.addressRange={{169.254.0.0/16}} --set masqueradeAll=true \
         --set clusterCIDR={{10.244.0.0/16,fd00:10::/48}},nodePortAddresses=primary,shortCut=false \
         --set allowForgedSources={{vpn}},healthz.bindAddress=[::]:1,logFormat=json \
         --set extraArgs={{--policy=audit,--max-flows=1000}},metrics.serviceMonitor.enabled=true"
    ));
    chart.check_commands();
    assert_eq!(
        chart.flags(),
        "agent --allow-forged-sources=vpn --cluster-cidr=10.244.0.0/16,fd00:10::/48 \
         --healthz-bind-address=[::]:1 --log-format=json --masquerade-all=true \
         --metrics-bind-address=$(NODE_IP) --nodeport-addresses=primary \
         --policy-kinds=kubernetes,cilium,calico \
         --redirect-address-range=169.254.0.0/16 --redirect-to-ip-range=169.254.77.0/24,fd00::/64 \
         --redirects=on --services=all --short-cut=off --socket-translation=all --policy=audit \
         --max-flows=1000"
    );
}

#[test]
fn the_short_cut_has_three_settings() {
    for (value, flag) in [("true", "on"), ("false", "off"), ("always", "always")] {
        let chart = Rendered::with(&format!("{API} --set shortCut={value}"));
        chart.check_commands();
        assert!(chart.flags().contains(&format!("--short-cut={flag} ")), "{value}");
    }
}

#[test]
fn the_agent_and_cleanup_can_change_the_nodes_rules() {
    let chart = Rendered::with(&format!("{API} --set mountBpffs=false"));
    for (name, list) in [("weir", "containers"), ("weir-cleanup", "initContainers")] {
        let pod = &chart.get("DaemonSet", name)["spec"]["template"]["spec"];
        let container = &pod[list][0];
        assert_eq!(pod["hostNetwork"], true, "{name}");
        assert!(words(&container["securityContext"]["capabilities"]["add"]).contains(&"NET_ADMIN"));
        let lock = json!({"name": "xtables-lock", "mountPath": "/run/xtables.lock"});
        assert!(container["volumeMounts"].as_array().unwrap().contains(&lock), "{name}");
    }
}

#[test]
fn the_service_monitor_finds_the_port() {
    for (address, port) in [("", 10249), ("::", 10249), ("0.0.0.0:9100", 9100), ("[::]:81", 81)] {
        let values = format!("metrics.serviceMonitor.enabled=true,metrics.bindAddress={address}");
        let chart = Rendered::with(&format!("{API} --set {values}"));
        let served = &chart.get("Service", "weir-metrics")["spec"]["ports"][0];
        assert_eq!(served["port"], port, "{address}");
        assert_eq!(
            chart.get("ServiceMonitor", "weir")["spec"]["endpoints"][0]["port"],
            served["name"]
        );
    }
}

#[test]
fn one_value_gives_the_job_that_kube_prometheus_selects() {
    for (more, job) in [("", "weir"), (",metrics.serviceMonitor.job=kube-proxy", "kube-proxy")] {
        let chart =
            Rendered::with(&format!("{API} --set metrics.serviceMonitor.enabled=true{more}"));
        let rule = &chart.get("ServiceMonitor", "weir")["spec"]["endpoints"][0]["relabelings"][1];
        assert_eq!((&rule["targetLabel"], &rule["replacement"]), (&json!("job"), &json!(job)));
    }
}

#[test]
fn only_new_nodes_that_will_get_an_agent_are_tainted() {
    let mut server = weir_testkit::ApiServer::start_alone().unwrap();
    let group = "admissionregistration.k8s.io/v1beta1";
    server.flags =
        format!("--feature-gates MutatingAdmissionPolicy=true --runtime-config {group}=true");
    server.restart().unwrap();
    let terms = json!([
        {"matchExpressions": [{"key": "kind", "operator": "NotIn", "values": ["fargate"]}]},
        {"matchExpressions": [{"key": "size", "operator": "Gt", "values": ["4"]}],
         "matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["odd"]}]},
    ]);
    let chart = Rendered::with(&format!(
        "{API} --api-versions {group}/MutatingAdmissionPolicy --set-json \
         nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms={terms}"
    ));
    for kind in ["MutatingAdmissionPolicy", "MutatingAdmissionPolicyBinding"] {
        server.create(chart.get(kind, "weir-taint")).unwrap();
    }
    let taints = |name: &str, labels: &Value, taints: Value| {
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "spec": {"taints": taints}});
        server.create(&node).unwrap()["spec"]["taints"]
            .to_string()
            .matches("node.weir.dev/not-ready")
            .count()
    };
    let (os, none) = ("kubernetes.io/os", Value::Null);
    let linux = json!({os: "linux"});
    let is_in_force = |n| {
        std::thread::sleep(std::time::Duration::from_millis(200));
        taints(&format!("early-{n}"), &linux, Value::Null) == 1
    };
    assert!((0..300).any(is_in_force));
    for (name, labels, before, want) in [
        ("other", &linux, json!([{"key": "a", "effect": "NoExecute"}]), 1),
        ("own", &linux, json!([{"key": "node.weir.dev/not-ready", "effect": "NoSchedule"}]), 1),
        ("bare", &none, Value::Null, 0),
        ("windows", &json!({os: "windows"}), Value::Null, 0),
        ("fargate", &json!({os: "linux", "kind": "fargate", "size": "4"}), Value::Null, 0),
        ("large", &json!({os: "linux", "kind": "fargate", "size": "5"}), Value::Null, 1),
        ("odd", &json!({os: "linux", "kind": "fargate", "size": "5"}), Value::Null, 0),
    ] {
        assert_eq!(taints(name, labels, before), want, "{name}");
    }
}

#[test]
fn wrong_values_are_refused_by_name() {
    for (values, words) in [
        ("apiServer.host=", "apiServer.host is not set"),
        ("apiServer.host=https://api.example", "host"),
        ("apiServer.host=10.0.0.1:6443", "host"),
        ("policy=on", "policy"),
        ("policyKinds={antrea}", "policyKinds"),
        ("shortCut=never", "shortCut"),
        ("localRedirectPolicies.toIpRange=10.0.0.0/8", "toIpRange"),
        ("localRedirectPolicies.toIPRange=169.254.77.252", "toIPRange"),
        ("localRedirectPolicies.enabled=yes", "enabled"),
        ("clusterCIDR={10.244.0.0/33}", "clusterCIDR"),
        ("clusterCIDR=10.244.0.256/16", "clusterCIDR"),
        ("clusterCIDR={fd00::/129}", "clusterCIDR"),
        ("cni.confDir=net.d", "confDir"),
        ("metrics.serviceMonitor.enabled=true,metrics.bindAddress=127.0.0.1", "on loopback"),
    ] {
        let run = helm(&format!("template weir deploy/chart {API} --set {values}"));
        assert!(run.code != 0 && run.stderr.contains(words), "{values}: {run:?}");
    }
}
