//! Follows one flow through the objects as the API defines them, and names the line behind each
//! step.
//!
//! The stages decide, and note what they found as facts. Only `render` puts facts into words.

mod ask;
mod backends;
mod facts;
mod flow;
mod host_ports;
mod nearest;
mod outcome;
mod policies;
mod redirects;
mod render;
mod resolve;
mod services;
mod suggest;
mod tracer;

use std::net::Ipv4Addr;

pub use self::ask::{Answer, ask};
use self::facts::{Client, Fact};
pub use self::flow::{Flow, Origin, QueryError};
pub use self::outcome::{Backend, Step, Trace};
pub use self::resolve::{resolve, resolve_all};
use self::tracer::{Hop, Refusal, Tracer};
use crate::{Cluster, Settings, Verdict};

pub fn trace(cluster: &Cluster, settings: &Settings, flow: &Flow) -> Trace {
    let mut tracer = Tracer { cluster, settings, flow, facts: vec![Fact::Start] };
    let outcome = tracer.follow();
    let steps = render::steps(cluster, flow, &tracer.facts);
    let is_late = |fact: &Fact| matches!(fact, Fact::Forwarded(_) | Fact::HostPort(..));
    let translated_late = tracer.facts.iter().any(is_late);
    match outcome {
        Ok(backends) => Trace { translated_late, ..Trace::of(backends, steps) },
        Err(Refusal(verdict, reason)) => Trace::refused(verdict, reason, steps),
    }
}

impl<'a> Tracer<'a> {
    /// The backends that the flow may reach, and its verdict at each. Its first node translates it,
    /// or else the node that it is sent to.
    fn follow(&mut self) -> Result<Vec<Backend>, Refusal> {
        let flow = self.flow;
        let client = match flow.origin {
            Origin::Pod(_) => Client::Pod,
            Origin::Node => Client::ThisNode,
            Origin::Outside => self.stranger(),
        };
        let translated = match self.redirect() {
            None => self.serve(Hop { node: &flow.node, client })?,
            redirected => redirected,
        };
        if let Some(mut backends) = translated {
            self.enforce_egress(&mut backends);
            self.enforce_ingress(&flow.node, &mut backends);
            return Ok(backends);
        }
        let target = flow.target.ip();
        let is_local = self.cluster.node(&flow.node).is_some_and(|node| node.holds(target));
        if let Some(next) = self.cluster.node_at(target).filter(|_| !is_local) {
            self.facts.push(Fact::Forwarded(next));
            if let Some(stopped) = self.stopped_as_sent() {
                return Ok(stopped);
            }
            let hop = Hop { node: &next.name, client: self.stranger() };
            if let Some(mut backends) = self.serve(hop)? {
                self.enforce_ingress(&next.name, &mut backends);
                return Ok(backends);
            }
            if let Some(mapping) = self.host_port(&next.name) {
                return Ok(self.map_port(&next.name, mapping));
            }
            self.note_near_misses();
            return Ok(vec![self.untranslated()]);
        }
        // portmap takes the node's own calls to 127.0.0.1 too.
        let is_localhost = flow.origin == Origin::Node && target == Ipv4Addr::LOCALHOST;
        if (is_local || is_localhost)
            && let Some(mapping) = self.host_port(&flow.node)
        {
            return Ok(self
                .stopped_as_sent()
                .unwrap_or_else(|| self.map_port(&flow.node, mapping)));
        }
        self.note_near_misses();
        let mut backends = vec![self.untranslated()];
        if !self.stays_in_pod() {
            self.enforce_egress(&mut backends);
            self.enforce_ingress(&flow.node, &mut backends);
        } else if self.has_policies() {
            self.facts.push(Fact::StaysInPod);
        }
        Ok(backends)
    }

    /// Egress is enforced where the client is, and there the flow is still untranslated.
    fn stopped_as_sent(&mut self) -> Option<Vec<Backend>> {
        let mut sent = vec![backends::allowed(None, self.flow.target, false)];
        self.enforce_egress(&mut sent);
        sent.iter().any(|backend| backend.verdict != Verdict::Allow).then_some(sent)
    }

    /// What the client is to a node that the flow reaches from the network.
    fn stranger(&self) -> Client {
        let source = self.flow.source;
        let pod = matches!(self.flow.origin, Origin::Pod(_))
            || self.cluster.pod_at(source).is_some()
            || self.settings.pod_ranges(self.cluster).iter().any(|range| range.contains(&source));
        if pod { Client::RoutedPod } else { Client::Outside }
    }
}
