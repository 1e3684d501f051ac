//! Kubernetes Events.

use jiff::Timestamp;
use serde_json::{Value, json};
use weir_model::{Key, Kind};

use crate::decode::KINDS;

pub fn warning(kind: Kind, key: &Key, reason: &str, node: &str, message: &str) -> Value {
    let now = format!("{:.0}", Timestamp::now());
    let row = KINDS.iter().find(|row| row.resource.as_ref().is_some_and(|it| it.kind == kind));
    let (version, name) = (row.map(|row| row.api_version), row.map_or(kind.name(), |row| row.name));
    json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": format!("{}-", key.name)},
        "involvedObject": {"apiVersion": version, "kind": name, "namespace": key.namespace, "name": key.name},
        "type": "Warning",
        "reason": reason,
        "message": message,
        "source": {"component": "weir", "host": node},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    })
}
