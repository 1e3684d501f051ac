//! The requests that weir makes of an API server.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::header::{CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER, USER_AGENT};
use http::{Request, Response, StatusCode, request};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use kube::api::ListParams;
use kube::client::Body;
use kube::{Client, Config};
use serde_json::Value;
use tokio::time::{sleep_until, timeout};
use tower::{BoxError, ServiceExt, service_fn};
use tower_http::decompression::Decompression;
use tower_http::timeout::TimeoutBody;

use super::connection::Connection;
use super::failure::Failure;
use super::raw::RawObject;
use super::selection::Selection;
use super::transport;
use super::usage::Meter;
use crate::Problem;
use crate::policy_kinds::word_for;

/// The server gives up on a list after a minute, and a watch has a bookmark about once a minute.
const SILENCE: Duration = Duration::from_secs(75);
/// All watches meet a refusal of the credentials together, and one new connection serves them all.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
pub const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(120);
pub const PAGE_SIZE: u32 = 500;

/// A response of the API server, whose body is still to be read.
pub type HttpResponse = Response<UnsyncBoxBody<Bytes, BoxError>>;

/// A cheap handle on the connection to one API server.
#[derive(Clone)]
pub struct Api {
    config: Arc<Config>,
    /// With the time when it was made.
    transport: Arc<Mutex<(Client, Instant)>>,
    /// The server has asked not to be called before this.
    quiet_until: Arc<Mutex<Instant>>,
    meter: Meter,
}

impl Api {
    /// Needs a tokio runtime. Nothing is sent yet.
    pub fn new(connection: &Connection) -> Result<Self, Problem> {
        let config = Arc::new(connection.config()?);
        let transport = Arc::new(Mutex::new((transport::client(&config)?, Instant::now())));
        let quiet_until = Arc::new(Mutex::new(Instant::now()));
        Ok(Self { config, transport, quiet_until, meter: Meter::default() })
    }

    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    /// Every request goes this way, and waits out any `Retry-After` that an earlier one was given. The answer
    /// is uncompressed, and ends if the server falls silent.
    pub fn send(
        &self,
        mut request: Request<Body>,
    ) -> BoxFuture<'static, Result<HttpResponse, BoxError>> {
        let name = HeaderValue::from_static(concat!("weir/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().insert(USER_AGENT, name);
        let api = self.clone();
        let exchange = service_fn(move |request| api.clone().exchange(request).boxed());
        let response = Decompression::new(exchange).gzip(!self.config.disable_compression);
        response.oneshot(request).map(|it| Ok(it?.map(BodyExt::boxed_unsync))).boxed()
    }

    async fn exchange(self, request: Request<Body>) -> Result<HttpResponse, BoxError> {
        let method = request.method().to_string();
        self.wait_as_asked().await;
        let client = self.transport.lock().unwrap_or_else(PoisonError::into_inner).0.clone();
        let response = timeout(SILENCE, client.send(request)).await;
        let status = response.as_ref().ok().and_then(|it| Some(it.as_ref().ok()?.status()));
        self.meter.count_request(method, status.map(|it| it.as_u16()));
        if status == Some(StatusCode::UNAUTHORIZED) {
            self.renew();
        }
        if let Some(pause) =
            response.as_ref().ok().and_then(|it| retry_after(it.as_ref().ok()?.headers()))
        {
            let mut until = self.quiet_until.lock().unwrap_or_else(PoisonError::into_inner);
            *until = (*until).max(Instant::now() + pause);
        }
        // A load balancer's error says nothing of the server behind it.
        let meter = status.is_some_and(|it| it.is_success()).then_some(self.meter);
        let response = response.map_err(|_| "it does not answer")??;
        Ok(response.map(|body| {
            let counted = body.map_frame(move |frame| {
                meter.iter().for_each(|it| it.count_bytes(frame.data_ref().map_or(0, Bytes::len)));
                frame
            });
            TimeoutBody::new(SILENCE, counted).boxed_unsync()
        }))
    }

    /// Waits until the last `Retry-After` is over.
    pub async fn wait_as_asked(&self) {
        let until = *self.quiet_until.lock().unwrap_or_else(PoisonError::into_inner);
        if until > Instant::now() {
            sleep_until(until.into()).await;
        }
    }

    /// Loads the credentials again, in case a certificate has been rotated.
    fn renew(&self) {
        let mut transport = self.transport.lock().unwrap_or_else(PoisonError::into_inner);
        if transport.1.elapsed() > RENEWAL_INTERVAL
            && let Ok(client) = transport::client(&self.config)
        {
            *transport = (client, Instant::now());
        }
    }

    fn client(&self) -> Client {
        let api = self.clone();
        Client::new(service_fn(move |request| api.send(request)), "default")
    }

    async fn call(
        &self,
        request: request::Builder,
        body: Option<&Value>,
    ) -> Result<Value, Failure> {
        let request = request.body(body.map(Value::to_string).unwrap_or_default().into_bytes());
        Ok(self.client().request(request.map_err(kube::Error::HttpError)?).await?)
    }

    pub async fn object(&self, path: &str) -> Result<Value, Failure> {
        self.call(Request::get(path), None).await
    }

    pub async fn delete(&self, path: &str) -> Result<(), Failure> {
        self.call(Request::delete(path), None).await.map(drop)
    }

    /// Sends a JSON merge patch.
    pub async fn patch(&self, path: &str, patch: &Value) -> Result<(), Failure> {
        let request = Request::patch(path).header(CONTENT_TYPE, "application/merge-patch+json");
        self.call(request, Some(patch)).await.map(drop)
    }

    pub async fn post_event(&self, namespace: &str, event: &Value) -> Result<(), Failure> {
        // That is where the Events of cluster-wide objects go.
        let namespace = if namespace.is_empty() { "default" } else { namespace };
        let request = Request::post(format!("/api/v1/namespaces/{namespace}/events"));
        self.call(request.header(CONTENT_TYPE, "application/json"), Some(event)).await.map(drop)
    }

    /// Lists a collection as it is now, page by page.
    pub async fn list(
        &self,
        path: &str,
        labels: &str,
        mut each: impl FnMut(RawObject),
    ) -> Result<(), Failure> {
        let (client, mut page) =
            (self.client(), ListParams::default().labels(labels).limit(PAGE_SIZE));
        loop {
            let request = kube::api::Request::new(path).list(&page);
            let request = request.map_err(kube::Error::BuildRequest)?;
            let list: kube::api::ObjectList<RawObject> = client.request(request).await?;
            list.items.into_iter().for_each(&mut each);
            match list.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => page = page.continue_token(&token),
                None => return Ok(()),
            }
        }
    }

    pub fn explain(&self, selection: &Selection, failure: &Failure) -> Problem {
        let (server, plural) = (self.config.cluster_url.to_string(), &selection.resource_name());
        let help = match failure {
            Failure::Refused(401, _) => "log in again, or renew the token".into(),
            Failure::Refused(403, _) => match word_for(selection.resource.kind) {
                Some(word) => format!("{}, or leave {word} out of --policy-kinds", grant(plural)),
                None => grant(plural),
            },
            Failure::Broken(_) if self.is_behind_its_service() => {
                "that is a cluster IP, which nothing serves until a proxy does; give the API server's \
                 real address as the chart's apiServer.host, or in KUBERNETES_SERVICE_HOST and _PORT"
                    .into()
            }
            _ => "check the address, and that the API server is up".into(),
        };
        let cause = if failure.is(401) { "it refuses the credentials" } else { failure.words() };
        let server = server.trim_end_matches('/');
        Problem::new(format!("cannot get {plural} from {server}: {cause}")).help(help)
    }

    /// The kubelet names the `kubernetes` Service's address here, whatever the pod overrides.
    fn is_behind_its_service(&self) -> bool {
        let host = self.config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
        std::env::var("KUBERNETES_PORT_443_TCP_ADDR").is_ok_and(|address| address == host)
    }
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let seconds = headers.get(RETRY_AFTER)?.to_str().ok()?.parse().ok()?;
    Some(Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER))
}

pub fn going_without(selection: &Selection) -> Problem {
    let plural = &selection.resource_name();
    Problem::new(format!("weir may not list {plural}, and goes on without")).help(grant(plural))
}

fn grant(plural: &str) -> String {
    format!("grant `list` and `watch` on {plural} in a ClusterRole")
}
