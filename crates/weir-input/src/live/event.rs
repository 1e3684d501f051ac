//! Kubernetes Events.

use jiff::Timestamp;
use serde_json::{Value, json};
use weir_model::Key;

pub fn warning(service: &Key, reason: &str, node: &str, message: &str) -> Value {
    let now = format!("{:.0}", Timestamp::now());
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": format!("{}-", service.name)},
        "involvedObject": {"apiVersion": "v1", "kind": "Service", "namespace": service.namespace, "name": service.name},
        "type": "Warning",
        "reason": reason,
        "message": message,
        "source": {"component": "weir", "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    })
}
