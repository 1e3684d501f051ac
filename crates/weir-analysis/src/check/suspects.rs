//! The pods of the input that look like the caller of a webhook, a route or a monitor.

use itertools::Itertools;
use weir_model::{Caller, Pod};

use super::scene::{MANY, Scene};
use crate::workload_of;

/// Replicas that policy cannot tell apart count once.
pub(super) struct Suspects<'a> {
    /// Those with one of the caller's words in a name or a label.
    pub marked: Vec<&'a Pod>,
    /// Those that the usual label names as such a program. None if there is a crowd of them.
    pub known: Vec<&'a Pod>,
}

impl<'a> Suspects<'a> {
    pub fn of(scene: &Scene<'a>, caller: &Caller) -> Self {
        let programs: &[&str] = match caller {
            Caller::ApiServer => &[],
            Caller::Proxy { .. } => &["ingress-nginx", "traefik", "haproxy-ingress", "kong"],
            Caller::Scraper => &["prometheus", "vmagent"],
        };
        let pods = scene.cluster.pods().filter(|pod| !pod.finished && has_mark(caller, pod));
        let alike = |pod: &&Pod| (workload_of(pod), scene.matrix.identities_of(pod));
        let marked = Vec::from_iter(pods.unique_by(alike));
        let is_known = |pod: &&Pod| {
            pod.labels.get("app.kubernetes.io/name").is_some_and(|it| programs.contains(&&**it))
        };
        let known = Vec::from_iter(marked.iter().copied().filter(is_known));
        Self { marked, known: if known.len() > MANY { Vec::new() } else { known } }
    }
}

pub(super) fn has_mark(caller: &Caller, pod: &Pod) -> bool {
    let labels = pod.labels.iter().flat_map(|(key, value)| [key, value]);
    labels.chain([&pod.key.name]).any(|text| is_marked(caller, text))
}

pub(super) fn is_marked(caller: &Caller, text: &str) -> bool {
    marks(caller).iter().any(|mark| text.contains(mark))
}

/// The words that give away a caller's pods, in their names, labels or namespace.
fn marks(caller: &Caller) -> &'static [&'static str] {
    match caller {
        Caller::ApiServer => &["apiserver", "konnectivity", "tunnelfront", "vpn-shoot"],
        Caller::Proxy { .. } => &[
            "ingress",
            "gateway",
            "traefik",
            "envoy",
            "contour",
            "haproxy",
            "kong",
            "nginx",
            "router",
            "caddy",
            "cloudflared",
            "tailscale",
            "apisix",
            "emissary",
        ],
        Caller::Scraper => {
            &["prometheus", "vmagent", "alloy", "collector", "grafana-agent", "monitoring"]
        }
    }
}
