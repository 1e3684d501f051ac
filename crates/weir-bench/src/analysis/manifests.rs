//! A cluster of any size, the same in every run: namespaces of 20 Deployments and 10 policies.

const APPS: usize = 20;
const TIERS: [&str; 4] = ["web", "api", "worker", "db"];
/// How many namespaces share a `team` label.
const TEAM: usize = 5;

/// With `changed`, every tenth namespace has another port, another peer and a wider block.
pub fn cluster(workloads: usize, changed: bool) -> String {
    let count = workloads / APPS;
    let mut text = String::new();
    for at in 0..count {
        text += &format!(
            "---
apiVersion: v1
kind: Namespace
metadata: {{name: ns-{at}, labels: {{kubernetes.io/metadata.name: ns-{at}, team: team-{}}}}}
",
            at / TEAM
        );
        text.extend((0..APPS).map(|app| deployment(at, app)));
        text.extend((0..10).map(|number| policy(at, count, number, changed && at % 10 == 3)));
    }
    text
}

pub fn deployment(namespace: usize, app: usize) -> String {
    let tier = TIERS[app % TIERS.len()];
    format!(
        "---
apiVersion: apps/v1
kind: Deployment
metadata: {{name: app-{app}, namespace: ns-{namespace}}}
spec:
  selector:
    matchLabels: {{app: app-{app}}}
  template:
    metadata:
      labels: {{app: app-{app}, tier: {tier}}}
    spec:
      containers:
        - name: main
          image: app
          ports: [{{containerPort: 8080}}]
"
    )
}

fn policy(namespace: usize, namespaces: usize, number: usize, changed: bool) -> String {
    let app = |number: usize| format!("{{matchLabels: {{app: app-{}}}}}", number % APPS);
    let tier = |name: &str| format!("{{matchLabels: {{tier: {name}}}}}");
    let team = format!("{{matchLabels: {{team: team-{}}}}}", namespace / TEAM);
    let (shift, prefix) = if changed { (1, 24) } else { (0, 25) };
    let (subject, direction, rules) = match number {
        0 => ("{}".into(), "Ingress", "ingress: []".into()),
        1 => (
            tier("web"),
            "Ingress",
            format!(
                "ingress: [{{from: [{{ipBlock: {{cidr: 203.0.113.0/{prefix}}}}}], ports: [{{port: 443}}]}}]"
            ),
        ),
        2 => (
            tier("api"),
            "Ingress",
            format!(
                "ingress: [{{from: [{{namespaceSelector: {team}, podSelector: {}}}], ports: [{{port: {}}}]}}]",
                tier("web"),
                8080 + shift
            ),
        ),
        3 => (
            tier("worker"),
            "Egress",
            format!(
                "egress: [{{to: [{{podSelector: {}}}]}}, {{ports: [{{port: 53, protocol: UDP}}, {{port: 53}}]}}]",
                tier("db")
            ),
        ),
        _ => {
            let other = format!(
                "{{matchLabels: {{kubernetes.io/metadata.name: ns-{}}}}}",
                (namespace * 7 + number) % namespaces
            );
            let peers = format!(
                "{{podSelector: {}}}, {{namespaceSelector: {other}, podSelector: {}}}",
                app(number + 2 + if number == 5 { shift } else { 0 }),
                app(namespace + number),
            );
            let ports = format!("{{port: {}, endPort: {}}}", 5000 + number, 5010 + number);
            (
                app(number * 3),
                "Ingress",
                format!("ingress: [{{from: [{peers}], ports: [{ports}]}}]"),
            )
        }
    };
    format!(
        "---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{name: policy-{number}, namespace: ns-{namespace}}}
spec:
  podSelector: {subject}
  policyTypes: [{direction}]
  {rules}
"
    )
}
