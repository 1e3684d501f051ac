//! `weir explain` against a real API server, which runs no controllers.

use serde_json::json;
use weir_input::cluster::{BlockingClient, Connection};
use weir_testkit::{ApiServer, documents};

use crate::{Run, command};

const SLICE: &str = "
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web-x, namespace: default, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{name: '', port: 8080}]
endpoints: [{addresses: [10.244.1.10], nodeName: node-a}]
";

#[test]
fn a_live_cluster_is_explained_as_it_is_and_nothing_is_made_up() {
    let server = ApiServer::start_alone().unwrap();
    server.enter().unwrap();
    let apply = |yaml: &str| {
        for mut object in documents(yaml).unwrap() {
            if object["kind"] != "Node" {
                object["metadata"]["namespace"] = json!("default");
            }
            server.apply(&object).unwrap();
        }
    };
    let explain = |flow: &str| {
        let line = format!("explain -o json --from {flow} --kubeconfig");
        Run::of(command(&line, "").arg(server.kubeconfig())).json()
    };

    apply(include_str!("shop.yaml"));
    let json = explain("default/web-2 --to svc:default/web:80");
    assert_eq!(json["steps"][3]["text"], "There is no backend: it has no EndpointSlice.", "{json}");
    assert_eq!(explain("192.168.79.1 --to 192.168.77.150:80")["reason"], "source-range");
    assert_eq!(explain("node:node-a --to 10.96.9.9:80")["reason"], "no-such-service");

    let typo = json!({"podSelector": {"matchLabels": {"app": "wed"}}});
    let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
                        "metadata": {"name": "typo"}, "spec": typo});
    server.create(&policy).unwrap();
    let log = Run::of(command("check -o sarif --kubeconfig", "").arg(server.kubeconfig())).json();
    let location = json!({"artifactLocation": {"uri": "cluster/NetworkPolicy/default/typo"}, "region": {"startLine": 1}});
    let mut results = log["runs"][0]["results"].as_array().unwrap().iter();
    assert!(results.any(|it| it["locations"][0]["physicalLocation"] == location), "{log}");
    server.delete(&policy).unwrap();

    let backend = json!({"service": {"name": "web", "port": {"number": 81}}});
    let ingress = json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress",
                         "metadata": {"name": "web"}, "spec": {"defaultBackend": backend}});
    server.create(&ingress).unwrap();
    let run = Run::of(command("check --kubeconfig", "").arg(server.kubeconfig()));
    assert!(run.stdout.contains("Ingress default/web calls port 81"), "{run:?}");
    assert!(!run.stderr.contains("callers"), "{run:?}");
    let guest = Connection { kubeconfig: Some(server.guest_kubeconfig()), context: None };
    let (declarations, warnings) = BlockingClient::new(&guest).unwrap().declarations();
    assert!(declarations.is_empty() && warnings[0].message.contains("ingresses"), "{warnings:?}");

    apply(SLICE);
    let json = explain("192.168.78.1 --to 192.168.77.150:80");
    assert_eq!(json["backends"][0]["pod"], "default/web-1", "{json}");
    assert_eq!(json["steps"][1]["object"], "Service/default/web");
    assert_eq!(json["steps"][1]["file"], json!(null));
}
