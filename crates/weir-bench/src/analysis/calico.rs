//! Small clusters with Calico's policies, of the sort that
//! network-config-analyzer can judge.
//!
//! It knows no tiers, service accounts, network sets or nodes. It departs from Calico in two ways,
//! which are kept out: it lets no net match a pod, and lets a lone `notSelector` leave its namespace.

use serde_json::{Map, Value, json};
use weir_testkit::random::Random;

const NAMESPACES: [&str; 2] = ["a", "b"];
const VALUES: [&str; 3] = ["web", "webdb", "db"];
/// None holds an address that weir makes up for a pod.
const NETS: [&str; 4] = ["192.0.2.0/24", "192.0.2.128/25", "192.0.2.64/26", "198.51.100.0/24"];

fn labels(random: &mut Random) -> Map<String, Value> {
    let label =
        |key: &str| (!random.one_in(4)).then(|| (key.to_owned(), random.pick(&VALUES).into()));
    ["app", "tier"].into_iter().filter_map(label).collect()
}

fn selector(random: &mut Random, depth: u8) -> String {
    let (key, value, other) =
        (random.pick(&["app", "tier"]), random.pick(&VALUES), random.pick(&VALUES));
    match random.0.u8(..if depth == 0 { 10 } else { 13 }) {
        0..2 => format!("{key} == '{value}'"),
        2 => format!("{key} != '{value}'"),
        3 => format!("has({key})"),
        4 => format!("!has({key})"),
        5 => format!("{key} in {{'{value}', '{other}'}}"),
        6 => format!("{key} not in {{'{value}'}}"),
        7 => format!("{key} {} '{value}'", random.pick(&["starts with", "ends with"])),
        8 => format!("{key} contains '{value}'"),
        9 => "all()".into(),
        10 => format!("({} && {})", selector(random, depth - 1), selector(random, depth - 1)),
        _ => format!("({} || {})", selector(random, depth - 1), selector(random, depth - 1)),
    }
}

fn peer(random: &mut Random) -> Value {
    let (pods, others, home) = (selector(random, 2), selector(random, 1), selector(random, 1));
    match random.0.u8(..9) {
        0..2 => json!({}),
        2 => json!({"nets": [random.pick(&NETS)]}),
        3 => json!({"nets": [NETS[0], NETS[3]], "notNets": [random.pick(&NETS[1..])]}),
        4 => json!({"namespaceSelector": home}),
        5 => json!({"namespaceSelector": home, "selector": pods}),
        6 => json!({"selector": pods, "notSelector": others}),
        _ => json!({"selector": pods}),
    }
}

fn rule(random: &mut Random, [theirs, ours]: [&str; 2]) -> Value {
    let mut rule =
        json!({"action": random.pick(&["Allow", "Allow", "Allow", "Deny", "Deny", "Log"])});
    rule[theirs] = peer(random);
    rule[ours] =
        if random.one_in(6) { json!({"selector": selector(random, 1)}) } else { json!({}) };
    let protocol = random.pick(&["TCP", "UDP", "SCTP"]);
    let ports = json!([random.pick(&[json!(80), json!(81), json!("80:82"), json!("82:65535")])]);
    match random.0.u8(..9) {
        0..2 => {}
        2 => rule["protocol"] = random.pick(&[json!(protocol), json!("ICMP"), json!(47)]),
        3 => rule["notProtocol"] = protocol.into(),
        4 => {
            rule["protocol"] = "ICMP".into();
            let field = random.pick(&["icmp", "notICMP"]);
            rule[field] = random.pick(&[json!({"type": 8}), json!({"type": 3, "code": 4})]);
        }
        choice => {
            rule["protocol"] = protocol.into();
            rule["destination"][if choice == 5 { "notPorts" } else { "ports" }] = ports;
        }
    }
    rule
}

fn calico(random: &mut Random, name: String, order: usize) -> Value {
    let mut spec = json!({"order": order, "selector": selector(random, 1)});
    let types = random.pick(&[&["Ingress"][..], &["Egress"], &["Ingress", "Egress"]]);
    for &direction in types {
        let ends = if direction == "Ingress" {
            ["source", "destination"]
        } else {
            ["destination", "source"]
        };
        spec[direction.to_lowercase()] = random.some(4, |random| rule(random, ends)).into();
    }
    spec["types"] = json!(types);
    let (mut kind, mut metadata) = ("GlobalNetworkPolicy", json!({"name": name}));
    if !random.one_in(3) {
        (kind, metadata["namespace"]) = ("NetworkPolicy", random.pick(&NAMESPACES).into());
    } else if random.one_in(3) {
        spec["namespaceSelector"] = selector(random, 0).into();
    }
    json!({"apiVersion": "projectcalico.org/v3", "kind": kind, "metadata": metadata, "spec": spec})
}

/// The names of its pods, and the manifests.
pub fn cluster(seed: u64) -> (Vec<String>, String) {
    let (random, mut objects, mut pods) = (&mut Random::new(seed), Vec::new(), Vec::new());
    for namespace in NAMESPACES {
        let metadata = json!({"name": namespace, "labels": labels(random)});
        objects.push(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
        for name in ["one", "two", "three"] {
            let metadata = json!({"name": name, "namespace": namespace, "labels": labels(random)});
            let spec = json!({"containers": [{"name": "main", "image": "app"}]});
            objects.push(
                json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
            );
            pods.push(format!("{namespace}/{name}"));
        }
    }
    // The analyzer refuses policies of one order that disagree.
    let mut orders = Vec::from_iter((1..=random.0.usize(2..=5)).map(|at| 100 * at));
    random.0.shuffle(&mut orders);
    for (at, order) in orders.into_iter().enumerate() {
        objects.push(calico(random, format!("policy-{at}"), order));
    }
    (pods, objects.iter().map(|object| format!("---\n{object}\n")).collect())
}
