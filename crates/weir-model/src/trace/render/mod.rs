//! Puts facts into words. Nothing here decides.

mod backends;
mod frontend;
pub(super) mod headless;
mod policies;
mod redirects;
mod renderer;

use self::renderer::{Cite, Renderer, capitalised, describe};
use super::facts::Fact;
use super::flow::{Flow, Origin};
use super::outcome::Step;
use crate::{Cluster, Node, Pod};

pub(super) fn steps(cluster: &Cluster, flow: &Flow, facts: &[Fact]) -> Vec<Step> {
    let mut renderer = Renderer { cluster, flow, steps: Vec::new() };
    for fact in facts {
        renderer.render(fact);
    }
    renderer.policies_on_nodes();
    renderer.steps
}

impl Renderer<'_> {
    fn render(&mut self, fact: &Fact) {
        match fact {
            Fact::Start => self.client(),
            Fact::Redirected { policy, status, redirect, has_hairpin } => {
                self.redirected(policy, status, redirect, *has_hairpin)
            }
            Fact::RedirectSkipped(policy, pod) => self.redirect_skipped(policy, pod),
            Fact::NotRedirected(policy, status) => self.not_redirected(policy, status),
            Fact::RedirectIsLocal(policy) => self.redirect_is_local(policy),
            Fact::Forwarded(node) => self.forwarded(node),
            Fact::Matched(frontend) => self.matched(frontend),
            Fact::Clash { winner, losers } => self.clash(winner, losers),
            Fact::NoSuchPort(service) => self.no_such_port(service),
            Fact::Unallocated(cidr, range) => self.unallocated(cidr, *range),
            Fact::Ranges(service, admission) => self.ranges(service, admission),
            Fact::LocalPolicy { frontend, node, client, short_circuit } => {
                self.local_policy(frontend, node, short_circuit.then_some(*client))
            }
            Fact::Backends(frontend, chosen) => self.backends(frontend, chosen),
            Fact::NoEndpoints(frontend) => self.no_endpoints(frontend),
            Fact::NoLocalEndpoints(frontend, node) => self.no_local_endpoints(frontend, node),
            Fact::Unused(unused) => self.unused(unused),
            Fact::PlacementMadeUp => self.guess(
                "The input does not say on which nodes these pods run, so weir chose. \
                 In a real cluster the answer may differ.",
            ),
            Fact::Affinity(service, seconds) => self.affinity(service, seconds),
            Fact::Snat { frontend, node, groups } => self.snat(frontend, node, groups),
            Fact::NearMisses(misses) => self.near_misses(misses),
            Fact::HostPort(pod, port) => self.host_port(pod, *port),
            Fact::Untranslated(pod) => self.untranslated(*pod),
            Fact::StaysInPod => self.say(
                "egress",
                "It never leaves the pod, so no policy applies.",
                Cite::default(),
            ),
            Fact::PolicyVerdicts(verdicts) => self.verdicts(verdicts),
        }
    }

    fn client(&mut self) {
        let Flow { origin, node, source, .. } = self.flow;
        let from = if self.cluster.is_made_up(*source) {
            String::new()
        } else {
            format!(" from {source}")
        };
        let (text, cite) = match origin {
            Origin::Outside => (
                format!("{source} calls from outside, and enters by {node}."),
                self.cite_node(node),
            ),
            Origin::Node => (format!("Node {node} calls{from}."), self.cite_node(node)),
            Origin::Pod(key) => {
                let pod = self.cluster.pod(key);
                let who = pod.map_or_else(|| format!("pod {key}"), describe);
                let node_is_made_up = self.cluster.made_up.placements.contains(key);
                let on = if node_is_made_up { String::new() } else { format!(" on {node}") };
                let text = capitalised(&format!("{who}{on} calls{from}."));
                (text, pod.map(Cite::pod).unwrap_or_default())
            }
        };
        self.say("client", text, cite);
        let ends = [*source, self.flow.target.ip()].map(|ip| self.cluster.pod_at(ip));
        let twins = &self.cluster.made_up.twins;
        if let Some(twin) = ends.into_iter().flatten().find(|pod| twins.contains(&pod.key)) {
            let workload = twin.shown();
            self.guess(format!("{workload} has one replica, so weir made up a second."));
        }
    }

    fn forwarded(&mut self, next: &Node) {
        let (first, next) = (&self.flow.node, &next.name);
        let text =
            format!("The target is an address of {next}, so {first} sends it there as it is.");
        self.say("route", text, self.cite_node(next));
    }

    fn untranslated(&mut self, pod: Option<&Pod>) {
        let ip = self.flow.target.ip();
        let (whose, cite) = if let Some(pod) = pod {
            let caller = self.cluster.pod_at(self.flow.source);
            let is_sibling =
                caller.is_some_and(|it| it.key != pod.key && it.own_name() == pod.own_name());
            let whom = if is_sibling {
                format!("another replica of {}", pod.shown())
            } else {
                describe(pod)
            };
            (format!("It goes straight to {whom}."), Cite::pod(pod))
        } else if let Some(node) = self.holder() {
            (format!("It goes to the own network of {}.", node.name), self.cite_node(&node.name))
        } else if ip.is_loopback() {
            ("It stays on the client's own loopback.".into(), Cite::default())
        } else {
            ("It follows the node's routes.".into(), Cite::default())
        };
        self.say("target", format!("No Service translates {}. {whose}", self.target()), cite);
    }

    fn host_port(&mut self, pod: &Pod, port: u16) {
        let (target, whom) = (capitalised(&self.target()), describe(pod));
        let text = format!("{target} is a hostPort, which the CNI sends to port {port} of {whom}.");
        self.say("target", text, Cite::pod(pod));
        let Flow { origin, node, .. } = self.flow;
        if matches!(origin, Origin::Pod(_)) && pod.node.as_ref() != Some(node) {
            let text =
                format!("If the CNI masquerades what pods send to nodes, it comes from {node}.");
            self.say("target", text, Cite::default());
        }
    }

    /// The node that holds the target, the client's own before any other.
    fn holder(&self) -> Option<&Node> {
        let ip = self.flow.target.ip();
        let own = self.cluster.node(&self.flow.node).filter(|node| node.holds(ip));
        own.or_else(|| self.cluster.node_at(ip))
    }
}
