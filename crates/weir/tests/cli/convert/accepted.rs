//! A real API server takes all that `convert` writes, and serves as its input.

use serde_json::{Value, json};
use weir_testkit::vendors::{CILIUM, crds};
use weir_testkit::{ApiServer, documents};

use super::{WEB, cases, shop};
use crate::manifests::{app, cilium, policy};
use crate::{Run, command, piped};

/// The CRD of ClusterNetworkPolicy, with the fields and limits of the API's experimental channel.
fn crd() -> Value {
    let object = |fields: Value, required: &[&str]| json!({"type": "object", "properties": fields, "required": required});
    let one_of = |fields: Value| json!({"type": "object", "properties": fields, "minProperties": 1, "maxProperties": 1});
    let list = |items: Value, least: u8| json!({"type": "array", "items": items, "minItems": least, "maxItems": 25});
    let number =
        |least: u16, most: u16| json!({"type": "integer", "minimum": least, "maximum": most});
    let word = |words: &[&str]| json!({"type": "string", "enum": words});
    let selector = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let pods =
        object(json!({"namespaceSelector": selector, "podSelector": selector}), &["podSelector"]);
    let mut range =
        object(json!({"start": number(1, 65535), "end": number(1, 65535)}), &["start", "end"]);
    range["x-kubernetes-validations"] = json!([{"rule": "self.start < self.end"}]);
    let ports = one_of(
        json!({"destinationPort": one_of(json!({"number": number(1, 65535), "range": range}))}),
    );
    let protocol = one_of(
        json!({"tcp": ports, "udp": ports, "sctp": ports, "destinationNamedPort": {"type": "string"}}),
    );
    let rules = |side: &str, peer: Value| {
        let action = word(&["Accept", "Deny", "Pass"]);
        let fields =
            json!({"action": action, side: list(peer, 1), "protocols": list(protocol.clone(), 1)});
        list(object(fields, &["action", side]), 0)
    };
    let subject = one_of(json!({"namespaces": selector, "pods": pods}));
    let networks = list(json!({"type": "string", "format": "cidr"}), 1);
    let mut egress = rules(
        "to",
        one_of(
            json!({"namespaces": selector, "pods": pods, "nodes": selector, "networks": networks}),
        ),
    );
    let names_need_pods = "self.to.all(it, !has(it.networks) && !has(it.nodes)) || !has(self.protocols) \
                           || self.protocols.all(it, !has(it.destinationNamedPort))";
    egress["items"]["x-kubernetes-validations"] = json!([{"rule": names_need_pods}]);
    let spec = json!({
        "tier": word(&["Admin", "Baseline"]), "priority": number(0, 1000),
        "subject": subject, "ingress": rules("from", subject.clone()), "egress": egress,
    });
    let schema = object(json!({"spec": object(spec, &["tier", "priority", "subject"])}), &["spec"]);
    let (group, plural) = ("policy.networking.k8s.io", "clusternetworkpolicies");
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"}},
        "spec": {
            "group": group, "scope": "Cluster", "names": {"kind": "ClusterNetworkPolicy", "plural": plural},
            "versions": [{"name": "v1alpha2", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
        },
    })
}

#[test]
fn the_api_server_stores_each_policy_whole() {
    let server = ApiServer::start_alone().unwrap();
    server.create_all(crds(CILIUM).chain([crd()])).unwrap();
    for name in ["shop", "kube-system", "default"] {
        server
            .apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
            .unwrap();
    }
    let mut kinds = Vec::new();
    for (case, flags, input, ..) in cases().into_iter().filter(|it| !it.3.is_empty()) {
        let run = piped(&format!("convert -f - {flags}"), &(shop() + &input));
        for policy in documents(&run.stdout).unwrap().into_iter().filter(Value::is_object) {
            // A new CRD is served after a moment.
            let again = |_: &_| std::thread::sleep(std::time::Duration::from_millis(100));
            let patient = (0..100).find_map(|_| server.create(&policy).inspect_err(again).ok());
            let stored = patient.unwrap_or_else(|| panic!("{case}: {:?}", server.create(&policy)));
            assert_eq!(stored["spec"], policy["spec"], "{case}");
            server.delete(&policy).unwrap();
            kinds.push(policy["kind"].clone());
        }
    }
    assert!(["NetworkPolicy", "ClusterNetworkPolicy"].iter().all(|it| kinds.contains(&json!(it))));
    a_live_cluster_is_converted(&server);
}

fn a_live_cluster_is_converted(server: &ApiServer) {
    server.enter().unwrap();
    let rules = format!("ingress: [{{fromEntities: [all]}}], ingressDeny: [{{{WEB}}}]");
    let input = cilium("shop/p", "db", &rules) + &policy("shop/p", &app("web"));
    let objects = Vec::from_iter(documents(&input).unwrap().into_iter().filter(Value::is_object));
    server.create_all(objects.clone()).unwrap();
    let live = |line: &str| {
        let run =
            Run::of(command(&format!("{line} -o json --kubeconfig"), "").arg(server.kubeconfig()));
        assert_eq!(run.code, 0, "{run:?}");
        run.json()
    };
    let converted = live("convert");
    let items = converted["items"].as_array().unwrap();
    let names = Vec::from_iter(items.iter().map(|it| &it["metadata"]["name"]));
    assert_eq!(names, ["p-2", "shop-p"]);
    server.create_all(items.clone()).unwrap();
    server.delete(&objects[0]).unwrap();
    assert_eq!(live("convert")["items"], json!([]));
}
