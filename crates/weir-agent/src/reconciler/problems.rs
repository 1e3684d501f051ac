//! What is wrong right now. Each problem is logged when it comes and when it goes, not in between.

use std::collections::BTreeMap;
use std::fmt::Display;

use weir_model::{Cluster, PolicyId};
use weir_plan::{Memory, Pressure, Resource};

use crate::api::status::Problem;

/// The agent's current problems, by subject.
#[derive(Default)]
pub struct Problems(BTreeMap<String, Vec<String>>);

impl Problems {
    /// Replaces all that is wrong with `subject`.
    pub fn set(&mut self, subject: &str, messages: impl IntoIterator<Item = String>) {
        let messages: Vec<String> = messages.into_iter().collect();
        let before = self.0.remove(subject).unwrap_or_default();
        for message in messages.iter().filter(|message| !before.contains(message)) {
            tracing::warn!("{}", message.replace('\n', "; "));
        }
        if !messages.is_empty() {
            self.0.insert(subject.into(), messages);
        } else if !before.is_empty() {
            tracing::info!("no more problems with {subject}");
        }
    }

    /// Makes the error of `result`, if any, all that is wrong with `subject`.
    pub fn set_error(&mut self, subject: &str, result: anyhow::Result<()>) {
        self.set(subject, result.err().map(|error| format!("{error:#}")));
    }

    pub fn count(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }

    /// The first thing that is wrong with `subject`.
    pub fn about(&self, subject: &str) -> Option<&String> {
        self.0.get(subject)?.first()
    }

    pub fn list(&self) -> Vec<Problem> {
        let all = self.0.iter().flat_map(|(subject, messages)| {
            messages.iter().map(|it| Problem { subject: subject.clone(), message: it.clone() })
        });
        all.collect()
    }
}

/// The problem that `cause` masquerades traffic between pods, and how to fix it.
pub fn masquerade(cause: impl Display) -> String {
    format!(
        "this node masquerades what its pods send to other nodes' pods ({cause}), so pod and \
         namespace selectors cannot match them there; set `ipMasq: false` in the CNI's config, and \
         masquerade only what leaves the cluster, as ip-masq-agent does"
    )
}

/// The message has no count of flows, so that it stays the same and is logged once.
pub fn pressure(pressure: &Pressure) -> String {
    let who = match &pressure.pod {
        Some(pod) => format!("pod {}", pod.escape_debug()),
        None => format!("the client {}", pressure.client),
    };
    let (what, help) = match pressure.resource {
        Resource::Connections => ("the flow table", "raise --max-flows"),
        Resource::SnatPorts => ("the SNAT ports to one backend", "give the Service more backends"),
    };
    format!(
        "{who} holds all of its share of {what}, so its new flows are refused or push out its old \
         ones; look for a leak there, or {help}"
    )
}

pub fn waits_for_pods(policy: &PolicyId) -> String {
    format!(
        "{} needs other nodes' pods, which have yet to be listed; until then pods with such a policy \
         keep their old rules, and new ones wait",
        policy.to_string().escape_debug()
    )
}

/// A problem if traffic alone could get the agent OOM-killed.
pub fn memory(memory: Memory, limit: u64) -> Option<String> {
    (memory.with_full_flow_table_bytes > limit).then(|| {
        format!(
            "a full flow table would take the agent past its memory limit of {} MiB; raise that to \
             what `weir status` gives, or lower --max-flows",
            limit >> 20
        )
    })
}

/// One message for each set of cluster-wide policies that another engine may take in another order.
pub fn equal_priorities(cluster: &Cluster) -> Vec<String> {
    let mut ranks = BTreeMap::<_, Vec<String>>::new();
    for policy in cluster.policies_in("").filter(|it| it.kind.has_priority()) {
        let name = policy.id().to_string().escape_debug().to_string();
        ranks.entry((cluster.tier_of(policy), policy.order)).or_default().push(name);
    }
    let ties = ranks.into_iter().filter(|(_, names)| names.len() > 1);
    ties.map(|((_, priority), names)| {
        format!(
            "{} share priority {priority}; weir takes them by name, but the API leaves their \
             order open, so give each its own",
            names.join(" and ")
        )
    })
    .collect()
}
