//! What the agent writes: a redirect policy's status, Events, and its own Node's taint.

use jiff::Timestamp;
use serde_json::{Value, json};
use weir_model::{Key, Kind, NodeRejection, Origin, RedirectId, RedirectStatus, Stored};

use super::api::Api;
use super::event::warning;
use super::failure::Failure;
use super::taint;

/// A client for the agent's few writes: redirects' status, Events and the node's taint.
#[derive(Clone)]
pub struct Writer {
    pub(crate) api: Api,
}

/// An Event about a policy, which any node would word alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub kind: Kind,
    pub key: Key,
    pub origin: Origin,
    pub reason: &'static str,
    pub message: String,
    /// It names the Event, so the server keeps only the first node's.
    pub digest: u64,
}

/// The outcome of one write to the API server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Written {
    Done,
    /// Another came first, or the policy is gone.
    Overtaken,
    Failed(String),
}

impl Writer {
    /// Replaces the status, unless the policy has changed since it was `stored`.
    pub async fn status(&self, id: &RedirectId, stored: &Stored, new: &RedirectStatus) -> Written {
        let RedirectId { key, .. } = id;
        let path = format!(
            "/apis/weir.dev/v1alpha1/namespaces/{}/localredirectpolicies/{}/status",
            key.namespace, key.name
        );
        let patch = json!({"metadata": {"resourceVersion": stored.version}, "status": status(new)});
        let outcome = self.api.patch(&path, &patch).await;
        Self::classify(outcome, "grant `patch` on localredirectpolicies/status")
    }

    /// Posts a Warning, unless one with this `digest` is there.
    pub async fn event(
        &self,
        id: &RedirectId,
        stored: &Stored,
        digest: u64,
        node_rejection: &NodeRejection,
    ) -> Written {
        let (key, message) = (&id.key, sentence(node_rejection));
        let mut event =
            warning(id.kind.into(), key, &node_rejection.reason, &node_rejection.node, &message);
        event["involvedObject"]["uid"] = json!(stored.uid);
        self.post_once(event, key, digest).await
    }

    /// Posts a Warning about a policy, unless one with its digest is there.
    pub async fn notice(&self, notice: &Notice, node: &str) -> Written {
        let Notice { kind, key, origin, reason, message, digest } = notice;
        let mut event = warning(*kind, key, reason, node, message);
        event["involvedObject"]["uid"] = json!(origin.uid);
        event["involvedObject"]["apiVersion"] = json!(origin.api_version);
        self.post_once(event, key, *digest).await
    }

    async fn post_once(&self, mut event: Value, key: &Key, digest: u64) -> Written {
        let stem = key.name[..key.name.floor_char_boundary(200)].trim_end_matches(['-', '.']);
        event["metadata"] = json!({"name": format!("{stem}.{digest:016x}")});
        let outcome = self.api.post_event(&key.namespace, &event).await;
        Self::classify(outcome, "grant `create` on events")
    }

    /// Takes [`weir_model::Node::TAINT`] off a Node.
    pub async fn remove_taint(&self, node: &str) -> Written {
        let outcome = async {
            let path = format!("/api/v1/nodes?fieldSelector=metadata.name%3D{node}");
            taint::set(&self.api, &self.api.object(&path).await?["items"][0], false).await
        };
        Self::classify(
            outcome.await,
            "grant `patch` on nodes, as the chart's nodeTaint.enabled does",
        )
    }

    fn classify(outcome: Result<(), Failure>, grant: &str) -> Written {
        match outcome {
            Ok(()) => Written::Done,
            Err(Failure::Refused(404 | 409, _)) => Written::Overtaken,
            Err(Failure::Refused(403, words)) => Written::Failed(format!("{words}; {grant}")),
            Err(Failure::Refused(_, words) | Failure::Broken(words)) => Written::Failed(words),
        }
    }
}

fn sentence(NodeRejection { node, everywhere, message, .. }: &NodeRejection) -> String {
    if *everywhere { message.clone() } else { format!("on {node}, {message}") }
}

fn time(seconds: i64) -> String {
    Timestamp::from_second(seconds).unwrap_or_default().to_string()
}

fn status(status: &RedirectStatus) -> Value {
    let all = &status.rejections;
    let (accepted, reason, message) = match all.iter().min_by_key(|it| !it.everywhere) {
        None => ("True", "Accepted", "no node has rejected it".into()),
        Some(first) if all.len() == 1 => ("False", first.reason.as_str(), sentence(first)),
        Some(first) => {
            ("False", first.reason.as_str(), sentence(first) + "; see status.rejections for more")
        }
    };
    let rejections = all.iter().map(|it| {
        json!({
            "node": it.node,
            "everywhere": it.everywhere,
            "reason": it.reason,
            "message": it.message,
            "lastConfirmedTime": time(it.confirmed),
        })
    });
    json!({
        "observedGeneration": status.generation,
        "conditions": [{
            "type": "Accepted",
            "status": accepted,
            "reason": reason,
            "message": message,
            "observedGeneration": status.generation,
            "lastTransitionTime": time(status.since),
        }],
        // In a merge patch, null removes the field.
        "rejections": (!all.is_empty()).then(|| Vec::from_iter(rejections)),
    })
}
