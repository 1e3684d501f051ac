//! Random manifests of Cilium's and Calico's kinds, over the labels, addresses and Services of
//! [`Random::cluster`]. They go through the real decoders.

use std::sync::Arc;

use serde_json::{Value, json};
use weir_model::{Cluster, Family, Name, Object, Pod, Portless, Service, Update};

use super::policy::{EDGES, KEYS, NAMESPACES, PORT_NAMES, VALUES};
use super::rng::Random;

/// How many objects [`Random::vendor_manifest`] tells apart.
pub const VENDOR_OBJECTS: u8 = 18;
const ACCOUNTS: [&str; 2] = ["default", "robot"];
const CALICO: &str = "projectcalico.org/v3";

/// The objects that `manifests` decode to.
pub fn decode(manifests: &[Value]) -> Vec<Object> {
    let (file, text) = (tempfile::NamedTempFile::new().unwrap(), json!(manifests).to_string());
    std::fs::write(&file, &text).unwrap();
    let read = weir_input::files::read(&[file.path().into()], "default");
    read.unwrap_or_else(|errors| panic!("{errors}\n{text}")).objects
}

impl Random {
    /// `cluster` with both vendors' policies, tiers, sets and service accounts. Its pods get
    /// accounts and its Services labels and selectors.
    pub fn with_vendors(&mut self, mut cluster: Cluster) -> Cluster {
        let mut objects =
            decode(&Vec::from_iter((0..VENDOR_OBJECTS).map(|it| self.vendor_manifest(it))));
        objects.extend(cluster.pods().map(|pod| self.with_account(pod)));
        objects.extend(cluster.services().map(|service| self.with_labels(service)));
        cluster.extend(objects);
        cluster
    }

    /// An edit of what [`Self::with_vendors`] adds to `cluster`. Mix it with [`Self::edit`].
    pub fn vendor_edit(&mut self, cluster: &Cluster) -> Update {
        let pod = self.0.choice(Vec::from_iter(cluster.pods()));
        let service = self.0.choice(Vec::from_iter(cluster.services()));
        let object = match (self.0.u8(..8), pod, service) {
            (0, Some(pod), _) => return Update::Put(self.with_account(pod)),
            (1, _, Some(service)) => self.with_labels(service),
            _ => {
                let index = self.0.u8(..VENDOR_OBJECTS);
                decode(&[self.vendor_manifest(index)]).remove(0)
            }
        };
        if self.one_in(4) {
            Update::Delete(object.kind(), object.key())
        } else {
            Update::Put(object)
        }
    }

    /// An edit of a cluster that has Kubernetes' policies and the vendors'.
    pub fn mixed_edit(&mut self, cluster: &Cluster) -> Update {
        if self.0.bool() { self.vendor_edit(cluster) } else { self.edit(true) }
    }

    /// Traffic without ports that the vendors' random rules tell apart. None of it is a reply.
    pub fn portless(&mut self, family: Family) -> Portless {
        let echo = Portless::echo_request(family);
        match self.0.u8(..6) {
            0 => Portless::of_protocol(self.pick(&[47, 112])),
            1 | 2 => Portless { icmp_type: self.pick(&[3, 13]), code: self.0.u8(..2), ..echo },
            _ => Portless { code: self.pick(&[0, 0, 1]), ..echo },
        }
    }

    fn with_account(&mut self, pod: &Pod) -> Object {
        Pod { account: Some(Arc::new(Name::from(self.pick(&ACCOUNTS)))), ..pod.clone() }.into()
    }

    fn with_labels(&mut self, service: &Service) -> Object {
        Service { labels: self.labels(), selector: self.labels(), ..service.clone() }.into()
    }

    /// `index` decides its kind and name.
    pub fn vendor_manifest(&mut self, index: u8) -> Value {
        let home = Some(NAMESPACES[usize::from(index % 2)]);
        let nets = json!(self.some(3, |it| it.source_range().to_string()));
        let (version, kind, home, spec) = match index {
            0..3 => ("cilium.io/v2", "CiliumNetworkPolicy", home, self.cilium_spec()),
            3 => ("cilium.io/v2", "CiliumClusterwideNetworkPolicy", None, self.cilium_spec()),
            4..7 => (
                self.pick(&[CALICO, "crd.projectcalico.org/v1"]),
                "NetworkPolicy",
                home,
                self.calico_spec(),
            ),
            7..9 => (CALICO, "GlobalNetworkPolicy", None, self.calico_spec()),
            9 => (CALICO, "StagedNetworkPolicy", home, self.calico_spec()),
            10..12 => {
                let (order, default) =
                    (self.pick(&[0.5, 1e3, 5e3, 5e6, 5e7]), self.pick(&["Deny", "Pass"]));
                (CALICO, "Tier", None, json!({"order": order, "defaultAction": default}))
            }
            12..14 => (CALICO, "NetworkSet", home, json!({"nets": nets})),
            14 => (CALICO, "GlobalNetworkSet", None, json!({"nets": nets})),
            15 => ("cilium.io/v2", "CiliumCIDRGroup", None, json!({"externalCIDRs": nets})),
            _ => ("v1", "ServiceAccount", home, Value::Null),
        };
        let name = if spec.is_null() { ACCOUNTS[1].into() } else { format!("vendor-{index}") };
        let metadata = json!({"name": name, "namespace": home, "labels": self.label_map()});
        let mut manifest = json!({"apiVersion": version, "kind": kind, "metadata": metadata});
        if !spec.is_null() {
            manifest["spec"] = spec;
        }
        if index < 4 && self.one_in(4) {
            manifest["specs"] = json!([self.cilium_spec()]);
        }
        manifest
    }

    fn label_map(&mut self) -> Value {
        self.labels().iter().map(|(key, value)| (key.as_str(), value.as_str())).collect()
    }

    /// Null, which is as good as absent, but for one time in `chances`.
    fn rarely(&mut self, chances: u8, make: impl FnOnce(&mut Self) -> Value) -> Value {
        if self.one_in(chances) { make(self) } else { Value::Null }
    }

    fn service_name(&mut self) -> String {
        format!("service-{}", self.0.u8(..7))
    }

    fn cilium_selector(&mut self) -> Value {
        let expression = |it: &mut Self| {
            let (key, value) = it.pick(&[
                ("app", "x"),
                ("k8s:tier", "y"),
                ("any:app", "y"),
                ("io.kubernetes.pod.namespace", "a"),
                ("io.cilium.k8s.namespace.labels.app", "x"),
                ("io.cilium.k8s.policy.serviceaccount", "robot"),
                ("reserved:host", ""),
            ]);
            let operator = it.pick(&["In", "In", "NotIn", "Exists", "DoesNotExist"]);
            json!({"key": key, "operator": operator, "values": operator.ends_with("In").then_some([value])})
        };
        json!({"matchExpressions": self.some(2, expression)})
    }

    fn cilium_spec(&mut self) -> Value {
        let defaults = self.rarely(3, |it| json!({"ingress": it.0.bool(), "egress": it.0.bool()}));
        let mut spec =
            json!({"endpointSelector": self.cilium_selector(), "enableDefaultDeny": defaults});
        for (list, side, most) in [
            ("ingress", "from", 3),
            ("ingressDeny", "from", 1),
            ("egress", "to", 3),
            ("egressDeny", "to", 1),
        ] {
            spec[list] = json!(self.some(most, |it| it.cilium_rule(side)));
        }
        spec
    }

    fn cilium_rule(&mut self, side: &str) -> Value {
        let entities =
            ["all", "host", "remote-node", "cluster", "world", "world-ipv4", "kube-apiserver"];
        let (kind, peer) = match self.0.u8(..10) {
            0..3 => ("Endpoints", self.cilium_selector()),
            3..5 => ("Entities", json!(self.pick(&entities))),
            5 => ("CIDR", json!(self.source_range().to_string())),
            6 => (
                "CIDRSet",
                json!({"cidrGroupRef": "vendor-15", "except": self.some(1, |it| it.source_range().to_string())}),
            ),
            7 => ("Nodes", json!({"matchLabels": self.label_map()})),
            8 if side == "to" && self.0.bool() => {
                ("Services", json!({"k8sService": {"serviceName": self.service_name()}}))
            }
            8 if side == "to" => (
                "Services",
                json!({"k8sServiceSelector": {"selector": {"matchLabels": self.label_map()}}}),
            ),
            _ => ("Endpoints", Value::Null),
        };
        let mut rule = json!({format!("{side}{kind}"): (!peer.is_null()).then_some([peer])});
        let port = |it: &mut Self| {
            let port = if it.one_in(4) {
                it.pick(&PORT_NAMES).into()
            } else {
                it.pick(&EDGES).to_string()
            };
            let last = it.rarely(3, |it| json!(it.pick(&EDGES)));
            json!({"port": port, "endPort": last, "protocol": it.pick(&["TCP", "UDP", "SCTP", "ANY"])})
        };
        match self.0.u8(..6) {
            0..3 => {
                let rules = self.rarely(10, |_| json!({"http": [{}]}));
                rule["toPorts"] = json!([{"ports": self.some(3, port), "rules": rules}]);
            }
            3 => {
                rule["icmps"] = json!([{"fields": [{"type": "EchoRequest", "family": self.pick(&["IPv4", "IPv6"])}]}])
            }
            _ => {}
        }
        rule
    }

    fn calico_selector(&mut self, keys: &[&str], depth: u8) -> String {
        let (key, value) = (self.pick(keys), self.pick(&[VALUES[0], VALUES[1], "a", "robot"]));
        match self.0.u8(..if depth == 0 { 7 } else { 10 }) {
            0 => "all()".into(),
            1 => format!("has({key})"),
            2 => format!("{key} {} {{'x', '{value}'}}", self.pick(&["in", "not in"])),
            3 => format!(
                "{key} {} '{}'",
                self.pick(&["contains", "starts with", "ends with"]),
                &value[..1]
            ),
            4..7 => format!("{key} {} '{value}'", self.pick(&["==", "!="])),
            7 => format!("!{}", self.calico_selector(keys, depth - 1)),
            _ => {
                let [left, right] = [(); 2].map(|()| self.calico_selector(keys, depth - 1));
                format!("({left} {} {right})", self.pick(&["&&", "||"]))
            }
        }
    }

    fn calico_pods(&mut self) -> Value {
        let inherited = [
            "pcns.app",
            "pcsa.tier",
            "projectcalico.org/namespace",
            "projectcalico.org/serviceaccount",
        ];
        json!(self.calico_selector(&[&KEYS[..], &KEYS, &inherited].concat(), 2))
    }

    fn calico_owners(&mut self) -> Value {
        json!(self.calico_selector(&[KEYS[0], KEYS[1], "projectcalico.org/name"], 1))
    }

    fn calico_spec(&mut self) -> Value {
        json!({
            "tier": self.rarely(2, |it| json!(it.pick(&["vendor-10", "vendor-11", "kube-admin", "unknown"]))),
            "order": self.rarely(2, |it| json!(it.pick(&[-1.0, 0.5, 1e3, 2e3]))),
            "selector": self.calico_pods(),
            "serviceAccountSelector": self.rarely(6, Self::calico_owners),
            "types": self.rarely(3, |it| json!([it.pick(&["Ingress", "Egress"])])),
            "ingress": self.some(3, |it| it.calico_rule("source", "destination")),
            "egress": self.some(3, |it| it.calico_rule("destination", "source")),
        })
    }

    fn calico_rule(&mut self, peer: &str, subject: &str) -> Value {
        let action = self.pick(&["Allow", "Allow", "Allow", "Deny", "Pass", "Log"]);
        let mut rule = json!({"action": action, subject: self.rarely(5, Self::calico_end), peer: self.calico_end()});
        rule["ipVersion"] = self.rarely(10, |it| json!(it.pick(&[4, 6])));
        let port = |it: &mut Self| {
            let ends = [it.pick(&EDGES), it.pick(&EDGES)];
            let range = format!("{}:{}", ends[0].min(ends[1]), ends[0].max(ends[1]));
            let name = it.pick(&PORT_NAMES);
            it.pick(&[json!(ends[0]), json!(range), json!(name)])
        };
        match self.0.u8(..10) {
            0..4 => {
                rule["protocol"] = json!(self.pick(&["TCP", "UDP", "SCTP"]));
                rule["destination"][self.pick(&["ports", "ports", "notPorts"])] =
                    json!(self.some(3, port));
            }
            4 => {
                let (protocol, icmp_type) = self.pick(&[("ICMP", 8), ("ICMP", 3), ("ICMPv6", 128)]);
                rule["protocol"] = json!(protocol);
                let field = self.pick(&["icmp", "notICMP"]);
                rule[field] =
                    json!({"type": icmp_type, "code": self.rarely(2, |it| json!(it.0.u8(..2)))});
            }
            5 => {
                let field = self.pick(&["protocol", "notProtocol"]);
                rule[field] = self.pick(&[json!("TCP"), json!("ICMP"), json!(47)]);
            }
            6 => rule[peer] = json!({"services": {"name": self.service_name(), "namespace": "a"}}),
            _ => {}
        }
        rule
    }

    fn calico_end(&mut self) -> Value {
        let net = |it: &mut Self| json!([it.source_range().to_string()]);
        let scope =
            |it: &mut Self| if it.one_in(4) { json!("global()") } else { it.calico_owners() };
        let accounts = |it: &mut Self| json!({"names": it.some(1, |it| it.pick(&ACCOUNTS)), "selector": it.rarely(2, Self::calico_owners)});
        json!({
            "nets": self.rarely(4, net),
            "notNets": self.rarely(8, net),
            "selector": self.rarely(2, Self::calico_pods),
            "notSelector": self.rarely(5, Self::calico_pods),
            "namespaceSelector": self.rarely(4, scope),
            "serviceAccounts": self.rarely(8, accounts),
        })
    }
}
