//! The requests that weir makes of an API server: list, watch, patch, and posting an Event.

use std::pin::Pin;
use std::time::Duration;

use futures::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use kube::{Client, Config};
use tokio::time::timeout;

use super::connection::{self, Connection, cause};
use super::item::{Item, text, with_json};
use super::split::Splitter;
use crate::Problem;
use crate::decode::{KindRow, Resource};
use crate::problem::Fault;

/// The server gives up on a list after a minute, and a watch has a bookmark about once a minute.
const PATIENCE: Duration = Duration::from_secs(75);
const WATCH_START: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Api {
    config: Config,
    client: Client,
}

/// The objects of one kind that a request asks for.
#[derive(Clone)]
pub struct Selection {
    pub row: &'static KindRow,
    pub resource: &'static Resource,
    pub labels: &'static str,
    pub fields: String,
    /// Whether to go on without them where the server lacks or forbids them.
    pub optional: bool,
}

#[derive(Debug)]
pub enum Failure {
    /// An HTTP status, and the server's words.
    Refused(u16, String),
    Broken(String),
}

pub enum Change {
    Put(Item),
    Delete(Item),
    Bookmark,
}

pub struct Changes {
    row: &'static KindRow,
    body: Pin<Box<dyn AsyncBufRead + Send>>,
}

impl Selection {
    pub fn all(row: &'static KindRow, resource: &'static Resource) -> Self {
        Self { row, resource, labels: "", fields: String::new(), optional: resource.optional }
    }

    fn url(&self, more: &[(&str, &str)]) -> String {
        let root = if self.row.api_version.contains('/') { "apis" } else { "api" };
        let selectors = [("labelSelector", self.labels), ("fieldSelector", &self.fields)];
        let pairs = selectors.iter().chain(more).filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        format!("/{root}/{}/{}?{query}", self.row.api_version, self.resource.plural)
    }
}

impl Failure {
    pub fn is(&self, status: u16) -> bool {
        matches!(self, Self::Refused(code, _) if *code == status)
    }

    fn of(error: &(dyn std::error::Error + 'static)) -> Self {
        Self::Broken(cause(error))
    }

    fn silence() -> Self {
        Self::Broken("it does not answer".into())
    }

    fn garbled(fault: Fault) -> Self {
        Self::Broken(format!("its answer cannot be read: {}", fault.message))
    }
}

impl Api {
    /// Needs a tokio runtime. Nothing is sent yet.
    pub fn new(connection: &Connection) -> Result<Self, Problem> {
        let config = connection.config()?;
        Ok(Self { client: connection::client(&config)?, config })
    }

    /// Loads the credentials again, in case a certificate has been rotated.
    pub fn renew(&mut self) {
        if let Ok(client) = connection::client(&self.config) {
            self.client = client;
        }
    }

    pub async fn post_event(
        &self,
        namespace: &str,
        event: &serde_json::Value,
    ) -> Result<(), Failure> {
        let request = http::Request::post(format!("/api/v1/namespaces/{namespace}/events"))
            .header("content-type", "application/json");
        self.send(request, event.to_string().into_bytes(), PATIENCE).await.map(drop)
    }

    /// Sends a JSON merge patch.
    pub async fn patch(&self, path: String, patch: &serde_json::Value) -> Result<(), Failure> {
        let request =
            http::Request::patch(path).header("content-type", "application/merge-patch+json");
        self.send(request, patch.to_string().into_bytes(), PATIENCE).await.map(drop)
    }

    pub async fn object(&self, path: &str) -> Result<serde_json::Value, Failure> {
        let (mut body, mut bytes) = (self.get(path.into(), WATCH_START).await?, Vec::new());
        let read = timeout(PATIENCE, body.read_to_end(&mut bytes)).await;
        read.map_err(|_| Failure::silence())?.map_err(|error| Failure::of(&error))?;
        serde_json::from_slice(&bytes).map_err(|error| Failure::of(&error))
    }

    async fn get(
        &self,
        url: String,
        patience: Duration,
    ) -> Result<Pin<Box<dyn AsyncBufRead + Send>>, Failure> {
        self.send(http::Request::get(url), Vec::new(), patience).await
    }

    async fn send(
        &self,
        request: http::request::Builder,
        body: Vec<u8>,
        patience: Duration,
    ) -> Result<Pin<Box<dyn AsyncBufRead + Send>>, Failure> {
        let request = request
            .header("accept", "application/json")
            .header("user-agent", concat!("weir/", env!("CARGO_PKG_VERSION")))
            .body(body)
            .map_err(|error| Failure::of(&error))?;
        match timeout(patience, self.client.request_stream(request)).await {
            Ok(Ok(body)) => Ok(Box::pin(body)),
            Ok(Err(kube::Error::Api(status))) => Err(Failure::Refused(status.code, status.message)),
            Ok(Err(error)) => Err(Failure::of(&error)),
            Err(_) => Err(Failure::silence()),
        }
    }

    /// Returns the list's version. With `not_before`, the server may answer from its cache.
    pub async fn list(
        &self,
        selection: &Selection,
        not_before: Option<&str>,
        mut each: impl FnMut(Item),
    ) -> Result<String, Failure> {
        let url = selection.url(&[("resourceVersion", not_before.unwrap_or_default())]);
        let mut body = self.get(url, PATIENCE).await?;
        let mut splitter = Splitter::default();
        loop {
            let chunk = timeout(PATIENCE, body.fill_buf()).await.map_err(|_| Failure::silence())?;
            let chunk = chunk.map_err(|error| Failure::of(&error))?;
            let length = chunk.len();
            if length == 0 {
                break;
            }
            let decode = |item: &[u8]| with_json(item, |it| each(Item::decode(selection.row, it)));
            splitter.push(chunk, decode).map_err(Failure::garbled)?;
            body.consume_unpin(length);
        }
        // Anything but a whole list must fail here, or it would read as "everything is deleted".
        let version = with_json(splitter.envelope(), |list| {
            list.get("items").and(text(list, &["metadata", "resourceVersion"])).map(str::to_owned)
        });
        let version = version.map_err(Failure::garbled)?;
        version.ok_or_else(|| Failure::Broken("its answer is not a list".into()))
    }

    pub async fn watch(&self, selection: &Selection, after: &str) -> Result<Changes, Failure> {
        // Spread out, so that the nodes of a cluster do not all come back at once.
        let seconds = fastrand::u32(300..600).to_string();
        let url = selection.url(&[
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", &seconds),
            ("resourceVersion", after),
        ]);
        Ok(Changes { row: selection.row, body: self.get(url, WATCH_START).await? })
    }

    pub fn explain(&self, selection: &Selection, failure: &Failure) -> Problem {
        let (server, plural) = (self.config.cluster_url.to_string(), selection.resource.plural);
        let (cause, help) = match failure {
            Failure::Refused(401, _) => {
                ("it refuses the credentials", "log in again, or renew the token".into())
            }
            Failure::Refused(403, words) => (words.as_str(), grant(plural)),
            Failure::Broken(words) if self.is_behind_its_service() => (
                words.as_str(),
                "that is a cluster IP, which nothing serves until a proxy does; give the API server's \
                 real address as the chart's apiServer.host, or in KUBERNETES_SERVICE_HOST and _PORT"
                    .into(),
            ),
            Failure::Refused(_, words) | Failure::Broken(words) => {
                (words.as_str(), "check the address, and that the API server is up".into())
            }
        };
        let (server, cause) =
            (server.trim_end_matches('/'), &cause[..cause.floor_char_boundary(400)]);
        Problem::new(format!("cannot get {plural} from {server}: {cause}")).help(help)
    }

    /// The kubelet names the `kubernetes` Service's address here, whatever the pod overrides.
    fn is_behind_its_service(&self) -> bool {
        let host = self.config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
        std::env::var("KUBERNETES_PORT_443_TCP_ADDR").is_ok_and(|address| address == host)
    }

    pub fn going_without(&self, selection: &Selection) -> Problem {
        let plural = selection.resource.plural;
        Problem::new(format!("weir may not list {plural}, and goes on without")).help(grant(plural))
    }
}

fn grant(plural: &str) -> String {
    format!("grant `list` and `watch` on {plural} in a ClusterRole")
}

impl Changes {
    /// The next change and the version after it, or `None` when it is time to watch anew.
    pub async fn next(&mut self) -> Result<Option<(Change, String)>, Failure> {
        let mut line = Vec::new();
        match timeout(PATIENCE, self.body.read_until(b'\n', &mut line)).await {
            // Whether a silent server is stuck shows when it is asked again.
            Err(_) | Ok(Ok(0)) => return Ok(None),
            Ok(Err(error)) => return Err(Failure::of(&error)),
            Ok(Ok(_)) => {}
        }
        let change = with_json(&line, |event| {
            let strange = || Failure::Broken("its answer is not a watch event".into());
            let object = event.get("object").ok_or_else(strange)?;
            let change = match text(event, &["type"]) {
                Some("ADDED" | "MODIFIED") => Change::Put(Item::decode(self.row, object)),
                Some("DELETED") => Change::Delete(Item::decode(self.row, object)),
                Some("BOOKMARK") => Change::Bookmark,
                _ => {
                    let code = text(object, &["code"]).and_then(|code| code.parse().ok());
                    let words = text(object, &["message"]).unwrap_or_default();
                    return Err(Failure::Refused(code.ok_or_else(strange)?, words.into()));
                }
            };
            let version = text(object, &["metadata", "resourceVersion"]).ok_or_else(strange)?;
            Ok(Some((change, version.to_owned())))
        });
        change.map_err(Failure::garbled)?
    }
}
