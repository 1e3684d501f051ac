//! What lies between kube's watcher and the server, for one kind.
//!
//! The watcher asks either for the newest state or for any, and tells neither its resource version
//! nor that a watch has begun. So its requests are read and amended here.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use http::Request;
use http::header::RETRY_AFTER;
use kube::Client;
use kube::client::Body;
use kube::core::Status;
use tokio::time::{Instant, sleep_until};
use tower::{BoxError, service_fn};

use super::api::{Answer, Api};
use super::failure::Failure;
use crate::feed::{Note, Outbox};

/// The watcher starts a watch again as soon as one ends, however quickly that was.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const VERSION: &str = "resourceVersion";

/// The requests of one watcher.
#[derive(Clone)]
pub struct Session {
    api: Api,
    outbox: Outbox,
    state: Arc<Mutex<State>>,
}

/// What the watcher's loop and its requests tell each other.
#[derive(Default)]
pub struct State {
    /// The server may answer a list from its cache, if that is no older than this resource version.
    /// With none, only the newest state will do.
    pub oldest: Option<String>,
    /// The server has been away, so its etcd may have been restored from a backup.
    pub may_be_restored: bool,
    pub retry_after: Option<Duration>,
    /// When the server last accepted a watch.
    pub watching_since: Option<Instant>,
}

impl Session {
    pub fn new(api: Api, outbox: Outbox, oldest: Option<String>) -> Self {
        Self { api, outbox, state: Arc::new(Mutex::new(State { oldest, ..State::default() })) }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn client(&self) -> Client {
        let session = self.clone();
        Client::new(service_fn(move |request| session.clone().send(request).boxed()), "default")
    }

    async fn send(self, mut request: Request<Body>) -> Result<Answer, BoxError> {
        let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
        let mut query = BTreeMap::from_iter(form_urlencoded::parse(query.as_bytes()).into_owned());
        let is_watch = query.contains_key("watch");
        if query.contains_key("sendInitialEvents") {
            // A streaming list always comes from the cache, which then first catches up.
            query.remove(VERSION);
        } else if let Some(version) = query.get(VERSION) {
            self.before_resuming(path, version).await?;
        } else if let Some(oldest) = self.state().oldest.clone()
            && !query.contains_key("continue")
        {
            query.insert(VERSION.into(), oldest);
            query.insert("resourceVersionMatch".into(), "NotOlderThan".into());
        }
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        *request.uri_mut() = format!("{path}?{query}").parse()?;

        let since = self.state().watching_since.filter(|_| is_watch);
        if let Some(since) = since {
            sleep_until(since + WATCH_INTERVAL).await;
        }
        let answer = self.api.send(request).await?;
        let seconds =
            answer.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.parse().ok());
        self.state().retry_after = seconds.map(Duration::from_secs);
        if is_watch && answer.status().is_success() {
            self.state().watching_since = Some(Instant::now());
            self.outbox.send(Note::Working).await;
        }
        Ok(answer)
    }

    /// A server accepts a watch from a version that it has yet to reach, and then says nothing.
    async fn before_resuming(&self, path: &str, version: &str) -> Result<(), kube::Error> {
        self.state().oldest = Some(version.into());
        if !self.state().may_be_restored {
            return Ok(());
        }
        let refusal =
            |code, message| kube::Error::Api(Status { code, message, ..Status::default() }.boxed());
        let newest = self.api.object(&format!("{path}?limit=1")).await.map_err(|it| match it {
            Failure::Refused(code, words) => refusal(code, words),
            Failure::Broken(words) => kube::Error::Service(words.into()),
        })?;
        self.state().may_be_restored = false;
        let number = |version: &str| version.parse::<u128>().ok();
        let newest = newest["metadata"][VERSION].as_str().and_then(number);
        if newest.zip(number(version)).is_some_and(|(newest, ours)| newest < ours) {
            self.state().oldest = None;
            return Err(refusal(410, "its resource versions have gone back".into()));
        }
        Ok(())
    }
}
