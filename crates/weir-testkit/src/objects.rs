//! Reads and writes objects. Each is named by its own `apiVersion`, `kind` and `metadata`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, Request};
use serde_json::{Value, json};

use crate::{ApiServer, vendors};

const AT_ONCE: usize = 32;
/// About as many as the EndpointSlice controller has workers.
const STEADY: usize = 5;
const JSON: &str = "application/json";
const MERGE: &str = "application/merge-patch+json";
const CLUSTER_SCOPED: &[&str] = &[
    "APIService",
    "AdminNetworkPolicy",
    "BaselineAdminNetworkPolicy",
    "ClusterNetworkPolicy",
    "ClusterRole",
    "ClusterRoleBinding",
    "CustomResourceDefinition",
    "Namespace",
    "Node",
    "ServiceCIDR",
];

/// The Kubernetes objects in a YAML stream: all its documents but the FlowTests.
pub fn documents(yaml: &str) -> Result<Vec<Value>> {
    let mut all: Vec<Value> = serde_saphyr::from_multiple(yaml)?;
    all.retain(|object| object["kind"] != "FlowTest");
    Ok(all)
}

impl ApiServer {
    /// Returns the object as stored. The server drops the status of most kinds; see [`Self::apply`].
    pub fn create(&self, object: &Value) -> Result<Value> {
        self.send(request(Method::POST, collection(object)?, JSON, object)?)
    }

    /// Creates many objects, several at a time and in no order.
    pub fn create_all(&self, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        let post = |object: Value| request(Method::POST, collection(&object)?, JSON, &object);
        let requests = objects.into_iter().map(post).collect::<Result<Vec<_>>>()?;
        let client = self.client.clone().context("the API server has not started")?;
        self.resident.run(move |runtime| {
            let answers = stream::iter(requests).map(|request| client.request_text(request));
            let all = answers.buffer_unordered(AT_ONCE).try_for_each(async |_| Ok(()));
            Ok(runtime.block_on(all)?)
        })
    }

    /// Creates or updates by server-side apply, then sets the status if `object` has one.
    pub fn apply(&self, object: &Value) -> Result<Value> {
        let url = format!("{}?fieldManager=weir-testkit&force=true", path(object)?);
        // Server-side apply refuses a dual-stack Node's two `InternalIP`s, even though it drops them.
        let mut body = object.clone();
        let status = body.as_object_mut().and_then(|body| body.remove("status"));
        let stored =
            self.send(request(Method::PATCH, url, "application/apply-patch+yaml", &body)?)?;
        status.map_or(Ok(stored), |status| self.patch_status(object, &status))
    }

    /// Sends a JSON merge patch, in one request.
    pub fn patch(&self, object: &Value, patch: &Value) -> Result<Value> {
        self.send(request(Method::PATCH, path(object)?, MERGE, patch)?)
    }

    /// Sends each object's merge patch, `per_second` of them or as many as the server takes, for at
    /// most `time`. Other calls go on meanwhile. Gives the rate that was reached.
    pub fn patch_steadily(
        &self,
        patches: impl IntoIterator<Item = (Value, Value)>,
        per_second: u32,
        time: Duration,
    ) -> Result<f64> {
        let patch = |(object, patch)| request(Method::PATCH, path(&object)?, MERGE, &patch);
        let requests = patches.into_iter().map(patch).collect::<Result<Vec<_>>>()?;
        let (resident, client) = self.another_client()?;
        resident.run(move |runtime| {
            let (began, client) = (Instant::now(), &client);
            let in_time = (0..).zip(requests).take_while(|_| began.elapsed() < time);
            let answers = stream::iter(in_time).map(|(number, request)| async move {
                let due = began + Duration::from_secs(number) / per_second;
                tokio::time::sleep_until(due.into()).await;
                client.request_text(request).await
            });
            let count =
                answers.buffer_unordered(STEADY).try_fold(0.0, async |sum, _| Ok(sum + 1.0));
            Ok(runtime.block_on(count)? / began.elapsed().as_secs_f64())
        })
    }

    /// Merges `status` into the object's status.
    pub fn patch_status(&self, object: &Value, status: &Value) -> Result<Value> {
        let url = format!("{}/status", path(object)?);
        self.send(request(Method::PATCH, url, MERGE, &json!({"status": status}))?)
    }

    /// With no grace period, since there is no kubelet to end a pod.
    pub fn delete(&self, object: &Value) -> Result<()> {
        let options = json!({"gracePeriodSeconds": 0});
        self.send(request(Method::DELETE, path(object)?, JSON, &options)?).map(drop)
    }

    /// Reads all `paths` at once, and gives their bodies unparsed.
    pub fn get(&self, paths: &[&str]) -> Result<Vec<String>> {
        let requests = paths.iter().map(|&path| Request::get(path).body(Vec::new()));
        let requests = requests.collect::<Result<Vec<_>, _>>()?;
        let client = self.client.clone().context("the API server has not started")?;
        self.resident.run(move |runtime| {
            let answers = requests.into_iter().map(|request| client.request_text(request));
            Ok(runtime.block_on(try_join_all(answers))?)
        })
    }

    /// The cells that `kubectl get -o wide` would show for the object at `path`.
    pub fn row(&self, path: &str) -> Result<Value> {
        let table = "application/json;as=Table;v=v1;g=meta.k8s.io";
        let mut table = self.send(Request::get(path).header("accept", table).body(Vec::new())?)?;
        Ok(table["rows"][0]["cells"].take())
    }

    fn send(&self, request: Request<Vec<u8>>) -> Result<Value> {
        let client = self.client.clone().context("the API server has not started")?;
        let what = format!("{} {}", request.method(), request.uri());
        self.resident.run(move |runtime| runtime.block_on(client.request(request)).context(what))
    }
}

fn request(method: Method, url: String, media: &str, body: &Value) -> Result<Request<Vec<u8>>> {
    let request = Request::builder().method(method).uri(url).header("content-type", media);
    Ok(request.body(serde_json::to_vec(body)?)?)
}

pub(crate) fn collection(object: &Value) -> Result<String> {
    let version = object["apiVersion"].as_str().context("the object has no apiVersion")?;
    let kind = object["kind"].as_str().context("the object has no kind")?;
    let root = if version.contains('/') { "apis" } else { "api" };
    let plural = match kind.to_lowercase() {
        kind if kind.ends_with('y') => format!("{}ies", &kind[..kind.len() - 1]),
        kind if kind.ends_with("ss") => format!("{kind}es"),
        kind => format!("{kind}s"),
    };
    if CLUSTER_SCOPED.contains(&kind)
        || vendors::is_cluster_scoped(kind)
        || version.starts_with("admissionregistration.")
    {
        return Ok(format!("/{root}/{version}/{plural}"));
    }
    let namespace = object["metadata"]["namespace"].as_str().unwrap_or("default");
    Ok(format!("/{root}/{version}/namespaces/{namespace}/{plural}"))
}

fn path(object: &Value) -> Result<String> {
    let name = object["metadata"]["name"].as_str().context("the object has no name")?;
    Ok(format!("{}/{name}", collection(object)?))
}
