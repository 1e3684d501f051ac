//! `--policy-kinds` in the offline commands.

use crate::{piped, weir};

const PODS: &str = "
{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: {containers: [{name: c, image: i}]}}
---
{apiVersion: v1, kind: Pod, metadata: {name: b}, spec: {containers: [{name: c, image: i}]}}
---
";

#[test]
fn only_the_chosen_kinds_decide() {
    let authors = [
        ("kubernetes", "networking.k8s.io/v1", "NetworkPolicy", "podSelector: {}"),
        ("cilium", "cilium.io/v2", "CiliumNetworkPolicy", "endpointSelector: {}, ingress: [{}]"),
        ("calico", "projectcalico.org/v3", "NetworkPolicy", "selector: all()"),
    ];
    let mut old = tempfile::NamedTempFile::new().unwrap();
    std::io::Write::write_all(&mut old, PODS.as_bytes()).unwrap();
    for (author, version, kind, spec) in authors {
        let input = format!(
            "{PODS}{{apiVersion: {version}, kind: {kind}, metadata: {{name: p}}, spec: {{{spec}}}}}"
        );
        for kinds in ["kubernetes", "cilium", "calico", "calico,kubernetes"] {
            let flags = format!("--policy-kinds {kinds} -o json");
            let run =
                piped(&format!("explain -f - --from default/a --to default/b:80 {flags}"), &input);
            let want = if kinds.contains(author) { "drop" } else { "allow" };
            assert_eq!(run.json()["verdict"], want, "{author} under {kinds}");
            let run = piped(&format!("diff {} - {flags}", old.path().display()), &input);
            assert_eq!(
                run.code,
                i32::from(kinds.contains(author)),
                "{author} under {kinds}: {run:?}"
            );
        }
    }
}

#[test]
fn an_unknown_or_empty_choice_is_refused() {
    for value in ["antrea", "", "cilium,"] {
        weir(&format!("reach -f shop.yaml --policy-kinds={value}"))
            .refused(&["--policy-kinds", "kubernetes, cilium and calico"]);
    }
}
