//! Where cluster DNS is taken to be when the input does not hold it, or the user names it.

use weir_analysis::check::{Check, Options, check};
use weir_input::files::{Source, decode};
use weir_model::Settings;
use weir_model::complete::{Gaps, complete};

use super::out_of;
use crate::manifests::*;

fn severities(input: &str, dns: &str) -> String {
    let read = decode(&[Source::new("a.yaml", input.into())], "default").unwrap();
    let cluster = complete(read.objects, read.workloads, Gaps::MakeUp);
    let options = Options { dns: (!dns.is_empty()).then(|| dns.parse().unwrap()) };
    let findings = check(&cluster, &read.declarations, &Settings::default(), &options);
    findings
        .iter()
        .filter(|it| it.check == Check::DnsBlocked)
        .map(|it| it.severity.name())
        .collect()
}

#[test]
fn a_rule_for_dns_must_fit_the_server_that_is_named_or_recognised() {
    let pods = |namespace: &str, label: &str| {
        format!(
            "namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {namespace}}}}}, podSelector: {{matchLabels: {{{label}}}}}"
        )
    };
    let (kube_dns, openshift) =
        (pods("kube-system", "k8s-app: kube-dns"), pods("openshift-dns", ""));
    let (cache, own) =
        ("ipBlock: {cidr: 169.254.20.10/32}".to_owned(), pods("dns", "app: unbound"));
    let unbound = pod("dns/unbound")
        + &service(
            "dns/main",
            "clusterIP: 10.96.0.53, selector: {app: unbound}, ports: [{port: 53, targetPort: 8080, protocol: UDP}]",
        );
    for (case, peer, port, more, dns, want) in [
        ("the usual", &kube_dns, 53, "", "", ""),
        ("a typo", &pods("kube-system", "k8s-app: kubedns"), 53, "", "", "error"),
        ("CoreDNS's chart", &pods("kube-system", "k8s-app: coredns"), 53, "", "", ""),
        ("OpenShift", &openshift, 5353, "", "", ""),
        ("OpenShift's Service port", &openshift, 53, "", "", "error"),
        ("a cache on the node", &cache, 53, "", "", ""),
        ("a cache in a pod", &pods("kube-system", "k8s-app: node-local-dns"), 53, "", "", ""),
        (
            "the internet",
            &"ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8, 0.0.0.0/8]}".into(),
            53,
            "",
            "",
            "error",
        ),
        ("told that it is OpenShift", &kube_dns, 53, "", "openshift-dns/dns-default", "error"),
        ("told that it is not", &openshift, 5353, "", "kube-system/kube-dns", "error"),
        ("told of the cache", &cache, 53, "", "169.254.20.10", ""),
        ("told of a cache that is not allowed", &kube_dns, 53, "", "169.254.20.10", "error"),
        ("an unknown server", &own, 53, "", "", "error"),
        ("told of it", &own, 53, "", "dns/main", ""),
        ("told of it, and it is here", &own, 8080, &unbound, "dns/main", ""),
        ("told of its address", &own, 8080, &unbound, "10.96.0.53", ""),
        ("its Service port", &own, 53, &unbound, "dns/main", "error"),
    ] {
        let rule = format!(
            "{{to: [{{{peer}}}], ports: [{{port: {port}, protocol: UDP}}, {{port: {port}}}]}}"
        );
        assert_eq!(
            severities(&(pod("shop/web") + &out_of("web", &rule) + more), dns),
            want,
            "{case}"
        );
    }
    assert!(
        "kube-dns"
            .parse::<weir_analysis::check::DnsServer>()
            .unwrap_err()
            .contains("kube-system/kube-dns")
    );
}

#[test]
fn a_selector_for_the_assumed_dns_pods_is_not_called_unmatched() {
    let run = |name: &str| {
        let peer =
            format!("namespaceSelector: {{}}, podSelector: {{matchLabels: {{k8s-app: {name}}}}}");
        let input = pod("shop/web") + &super::out_of("web", &format!("{{to: [{{{peer}}}]}}"));
        crate::piped("check -f -", &input).stdout
    };
    assert!(!run("kube-dns").contains("unmatched-selector"));
    assert!(run("kubedns").contains("unmatched-selector"));
}
