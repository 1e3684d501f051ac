//! Turns a flow and its verdict into the JSON that `weir monitor` prints.

use weir_model::{Key, Portless};

use super::cause::{self, Cause};
use super::flow::{Endpoint, Flow};
use crate::api::monitor::{End, FlowEvent, Icmp};

pub fn describe(flow: &Flow) -> FlowEvent {
    let (verdict, reason) = flow.verdict();
    let Cause { policies, message } = cause::of(flow);
    let protocol = match (flow.protocol, flow.seen.protocol) {
        (Some(protocol), _) => protocol.to_string(),
        (None, 1) => "icmp".into(),
        (None, 58) => "icmpv6".into(),
        (None, number) => number.to_string(),
    };
    let [icmp_type, code] = flow.seen.icmp;
    FlowEvent {
        time: format!("{:.3}", jiff::Timestamp::now()),
        node: flow.state.config.node_name.to_string(),
        verdict: verdict.into(),
        reason: reason.map(String::from),
        protocol,
        icmp: Portless::of_protocol(flow.seen.protocol).family().map(|_| Icmp { icmp_type, code }),
        from: end(flow, &flow.client),
        to: end(flow, &flow.server),
        service: flow.service.map(Key::to_string),
        orig_dst: Some(flow.seen.orig_dst.0).filter(|&it| it != flow.seen.server),
        policies,
        message,
    }
}

fn end(flow: &Flow, endpoint: &Endpoint) -> End {
    let (state, ip) = (flow.state, endpoint.address.ip());
    let node = match endpoint.veth.is_some() || endpoint.pod.is_some() {
        true => None,
        false if state.facts.addresses.contains(&ip) => Some(&state.config.node_name),
        false => state.cluster.node_at(ip).map(|node| &node.name),
    };
    End {
        ip,
        port: flow.protocol.map(|_| endpoint.address.port()),
        pod: endpoint.name.as_ref().map(Key::to_string),
        node: node.map(ToString::to_string),
    }
}
