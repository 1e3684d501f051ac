//! A node's flows and groups as they would be, with no bridge at hand.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use serde::Serialize;
use weir_model::{Cluster, Family, Node, Pod, Settings, Touched};
use weir_plan::policy::PolicyOptions;
use weir_plan::{Device, IfIndex, Listener, NodeFacts, Ownership, Planner, PodCgroup, Role};

use crate::flow::{Mac, Style};
use crate::pipeline::{Pipeline, Port, Wiring};

/// The flows and groups of one node, which are the JSON of `weir flows`.
#[derive(Debug, Serialize)]
pub struct Listing {
    pub node: String,
    /// By table, and then as the bridge tries them.
    pub flows: Vec<ListedFlow>,
    pub groups: Vec<ListedGroup>,
    /// What the input asks for and this datapath lacks.
    pub refused: Vec<String>,
}

/// A flow in a [`Listing`], with the objects that it serves.
#[derive(Debug, Serialize)]
pub struct ListedFlow {
    pub table: String,
    pub flow: String,
    pub serves: Vec<String>,
}

/// A group in a [`Listing`], with the objects that it serves.
#[derive(Debug, Serialize)]
pub struct ListedGroup {
    pub group: String,
    pub serves: Vec<String>,
}

/// Ports are numbered in the order of their pods' names, and their MACs are made up.
pub fn list(cluster: &Cluster, settings: Settings, node: &Node) -> Listing {
    let here = |pod: &&Pod| pod.node.as_ref() == Some(&node.name) && !pod.finished;
    let (on_host, pods): (Vec<&Pod>, Vec<&Pod>) =
        cluster.pods().filter(here).partition(|pod| pod.host_network);
    let ports = (1..=u16::MAX).zip(pods).map(|(number, pod)| {
        let ([high, low], name) = (number.to_be_bytes(), format!("of pod {}", pod.key));
        let mac = Mac([2, 0, 0, 1, high, low]);
        (IfIndex(number.into()), Port { number, name, mac, addresses: pod.ips.clone() })
    });
    let gateway = |family: Family| {
        let cidrs = node.pod_cidrs.iter().filter(|cidr| family.holds(cidr.addr()));
        let mut hosts = cidrs.flat_map(|cidr| cidr.hosts().filter(move |&ip| ip != cidr.network()));
        hosts.find(|&ip| cluster.pod_at(ip).is_none()).or(node.primary_ip(family))
    };
    let wiring = Wiring {
        gateway: Mac([2, 0, 0, 0, 0, 1]),
        own: Family::ALL.into_iter().filter_map(gateway).collect(),
        ports: ports.collect(),
    };
    let facts = NodeFacts {
        addresses: node.addresses().chain(wiring.own.iter().copied()).collect(),
        devices: wiring.ports.iter().map(|(&index, port)| veth(index, port)).collect(),
        ownership: trusting(cluster, &on_host),
        ..NodeFacts::default()
    };

    let (mut copy, mut touched) = (Cluster::default(), Touched::default());
    copy.set_name(cluster.name(), &mut touched);
    cluster.clone().into_updates().into_iter().for_each(|update| copy.apply(update, &mut touched));
    let policy = Some(PolicyOptions { by_rule: true, ..PolicyOptions::default() });
    let mut planner = Planner::new(node.name.clone(), settings, policy, BTreeMap::new());
    let mut pipeline = Pipeline::new();
    pipeline.apply(planner.update(&copy, touched, &facts, true));
    pipeline.rewire(wiring);
    describe(node, &mut pipeline)
}

fn describe(node: &Node, pipeline: &mut Pipeline) -> Listing {
    let (mut flows, mut groups) = (BTreeMap::<_, BTreeSet<Arc<str>>>::new(), Vec::new());
    for sheet in pipeline.take_dirty().iter().map(|part| pipeline.sheet(part)) {
        for (flow, object) in sheet.flows {
            let text = format!("{} actions={}", flow.key(Style::Names), flow.actions(Style::Names));
            flows.entry((flow.table, Reverse(flow.priority), text)).or_default().insert(object);
        }
        for (group, object) in sheet.groups {
            let listed = |group| ListedGroup { group, serves: vec![object.to_string()] };
            groups.extend(group.texts(Style::Names).into_iter().map(listed));
        }
    }
    let flows = flows.into_iter().map(|((table, _, flow), objects)| ListedFlow {
        table: format!("{table:?}"),
        flow,
        serves: objects.iter().map(ToString::to_string).collect(),
    });
    Listing {
        node: node.name.to_string(),
        flows: flows.collect(),
        groups,
        refused: pipeline.refusals(),
    }
}

fn veth(index: IfIndex, port: &Port) -> Device {
    Device {
        index,
        name: port.name.clone(),
        role: Role::Pod {
            addresses: port.addresses.clone(),
            mac: port.mac.0,
            netns: index.0,
            is_pod: true,
        },
        mac: None,
        ..Device::default()
    }
}

/// As the other offline commands do, this takes it that a redirect's backend is what listens.
fn trusting(cluster: &Cluster, on_host: &[&Pod]) -> Ownership {
    let ports = cluster.redirects().flat_map(|policy| &policy.backend_ports);
    let listeners = ports.map(|port| Listener {
        address: (IpAddr::from(Ipv6Addr::UNSPECIFIED), port.port).into(),
        protocol: port.protocol,
        dual_stack: true,
        cgroup: 1,
    });
    let cgroups =
        on_host.iter().map(|pod| (pod.kubelet_uid(), PodCgroup { id: 1, members: [1].into() }));
    Ownership { listeners: listeners.collect(), cgroups: cgroups.collect() }
}
