//! The redirect stage, which comes before Services on the node where a flow starts.

use std::collections::HashSet;

use super::facts::Fact;
use super::{Case, Landing, Origin, landing};
use crate::redirect::{aims_at, resolve_offline};
use crate::{Pod, RedirectPolicy};

impl<'a> Case<'a> {
    /// The backends that a redirect may pick, or `None` if the flow is left alone.
    pub(super) fn redirect(&mut self) -> Option<Vec<Landing>> {
        let (cluster, flow) = (self.cluster, self.flow);
        let aiming =
            cluster.redirects().filter(|it| aims_at(cluster, it, flow.target, flow.protocol));
        let aiming = Vec::from_iter(aiming);
        if flow.origin == Origin::Outside {
            self.facts.extend(aiming.into_iter().map(Fact::RedirectIsLocal));
            return None;
        } else if aiming.is_empty() {
            return None;
        }

        let mut resolution = resolve_offline(cluster, self.settings, &flow.node);
        let redirect = resolution.redirects.remove(&(flow.target, flow.protocol));
        let mut winner = None;
        for &policy in &aiming {
            let Some(standing) = resolution.standings.remove(&policy.id()) else { continue };
            if redirect.as_ref().is_some_and(|redirect| redirect.policy == policy.id()) {
                winner = Some((policy, standing));
            } else {
                self.facts.push(Fact::NotRedirected(policy, standing));
            }
        }
        let landings = winner.zip(redirect).and_then(|((policy, standing), redirect)| {
            if let Some(pod) = self.caller().filter(|pod| redirect.skipped.contains(&pod.key)) {
                self.facts.push(Fact::RedirectSkipped(policy, pod));
                return None;
            }
            let landings = Vec::from_iter(redirect.backends.iter().map(|backend| {
                let is_hairpin = flow.origin != Origin::Node && backend.address.ip() == flow.source;
                let pod = cluster.pod(&backend.pod).map(Pod::shown);
                landing::allowed(pod, backend.address, is_hairpin)
            }));
            let has_hairpin = landings.iter().any(|landing| landing.snat);
            self.facts.push(Fact::Redirected { policy, standing, redirect, has_hairpin });
            Some(landings)
        });
        if aiming.into_iter().any(|policy| self.turns_on_placement(policy)) {
            self.note_placement();
        }
        landings
    }

    /// The calling pod, with a network of its own or not.
    fn caller(&self) -> Option<&'a Pod> {
        match &self.flow.origin {
            Origin::Pod(key) => self.cluster.pod(key),
            Origin::Node | Origin::Outside => self.cluster.pod(self.flow.host_pod.as_ref()?),
        }
    }

    /// Whether the client might have other backends beside it, had weir placed the pods otherwise.
    fn turns_on_placement(&self, policy: &RedirectPolicy) -> bool {
        let is_placed = |pod: &Pod| self.cluster.made_up.placements.contains(&pod.key);
        let pods = self.cluster.pods_in(&policy.key.namespace);
        let selected = Vec::from_iter(pods.filter(|pod| policy.selects(pod)));
        let hosts: HashSet<_> = selected.iter().filter_map(|pod| pod.node.as_ref()).collect();
        let is_patchy = self.cluster.nodes().any(|node| !hosts.contains(&node.name));
        selected.iter().copied().any(is_placed)
            || !hosts.is_empty() && is_patchy && self.caller().is_some_and(is_placed)
    }
}
