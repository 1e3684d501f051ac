//! Follows one kind for ever, with kube's watcher, and decides what to do when that fails.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::ResourceExt;
use kube::runtime::watcher::{self, Error, Event, watcher};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use weir_model::{Key, Kind};

use super::api::{Api, LONGEST_RETRY_AFTER, PAGE_SIZE, going_without};
use super::backoff::Backoff;
use super::discovery::{Discovery, Look, Served};
use super::failure::Failure;
use super::item::{Item, key_of};
use super::raw::RawObject;
use super::selection::Selection;
use super::session::Session;
use super::store::{Listing, Store};
use crate::Problem;
use crate::decode::KindRow;
use crate::event::{Note, Outbox};

/// A watch that has lasted this long ends the back-off.
const STEADY: Duration = Duration::from_secs(10);
/// A proxy that knows no streaming lists takes one for a plain watch, and never marks its end.
const STREAM_SILENCE: Duration = Duration::from_secs(30);
/// While a CRD changes its version, discovery may for a moment show neither.
const CRD_SETTLING: Duration = Duration::from_secs(2);
/// In bytes of JSON, which take a millisecond or two to decode.
const LARGE_OBJECT: usize = 64 << 10;

/// The client and the discovery cache that the watchers of one feed share.
#[derive(Clone)]
pub struct Source {
    pub api: Api,
    pub discovery: Arc<Discovery>,
    began: Instant,
    /// Some state has been acted on, and no first list may be older.
    pub needs_newest: bool,
}

impl Source {
    pub fn new(api: Api, needs_newest: bool) -> Self {
        let discovery = Arc::new(Discovery::new(api.clone()));
        Self { discovery, began: Instant::now(), api, needs_newest }
    }
}

/// The task that follows one selection.
pub struct Watcher {
    source: Source,
    selection: Selection,
    outbox: Outbox,
    session: Session,
    store: Store,
    /// The list that is coming in.
    listing: Option<Listing>,
    /// It asks for a streaming list, until the server refuses one.
    streams: bool,
    backoff: Backoff,
    /// What discovery said before this time no longer counts.
    doubted: Instant,
}

/// How to go on after a failure.
#[derive(PartialEq, Eq)]
enum Next {
    Resume,
    List,
}

impl Watcher {
    pub fn new(source: Source, selection: Selection, outbox: Outbox) -> Self {
        // Any state will do at first, but for policy. Under version 0 the server would not page.
        let oldest = (!source.needs_newest && !selection.is_policy()).then(|| "1".into());
        Self {
            session: Session::new(source.api.clone(), outbox.clone(), oldest),
            store: Store::new(&selection),
            listing: None,
            // No Service answers until these two are there, and the server takes longer to stream
            // them than to send compressed pages.
            streams: !matches!(selection.resource.kind, Kind::Service | Kind::EndpointSlice),
            backoff: Backoff::for_requests(),
            doubted: source.began,
            source,
            selection,
            outbox,
        }
    }

    pub async fn run(mut self) {
        loop {
            while let Err(failure) = self.discover().await {
                self.fail(&failure).await;
                self.pause(Duration::ZERO).await;
            }
            self.listing = None;
            let (mut events, mut is_listed) = (self.start(), false);
            loop {
                let is_streaming = self.streams && self.listing.is_some();
                let limit = if is_streaming { STREAM_SILENCE } else { Duration::MAX };
                match timeout(limit, events.next()).await {
                    // The stream ended before the list did, and the next might too. Pages get there.
                    Ok(Some(Ok(Event::Init))) if is_streaming => {
                        self.streams = false;
                        break;
                    }
                    Ok(Some(Ok(event))) => {
                        is_listed = !matches!(event, Event::Init | Event::InitApply(_));
                        self.take(event).await;
                    }
                    Ok(Some(Err(error))) => {
                        if self.recover(error, is_listed).await == Next::List {
                            break;
                        }
                    }
                    Ok(None) | Err(_) => {
                        self.streams = false;
                        break;
                    }
                }
            }
        }
    }

    /// For a kind that is found by discovery, returns once a list is worth trying.
    async fn discover(&mut self) -> Result<(), Failure> {
        if !self.selection.is_discovered() {
            return Ok(());
        }
        let look = self.source.discovery.since(self.doubted, &self.selection).await?;
        match look.served {
            Served::Readable(form) => self.selection = self.selection.in_form(form),
            Served::Absent | Served::Unreadable(_) if self.store.is_empty() => {
                self.wait_until_served(look).await?;
            }
            // Objects are never dropped on the word of discovery alone.
            Served::Absent | Served::Unreadable(_) | Served::Unknown => {}
        }
        Ok(())
    }

    fn start(&self) -> BoxStream<'static, watcher::Result<Event<RawObject>>> {
        let Selection { labels, fields, .. } = &self.selection;
        let config = watcher::Config::default().labels(labels).fields(fields).page_size(PAGE_SIZE);
        // Spread out, so that the nodes of a cluster do not all come back at once.
        let config = config.timeout(fastrand::u32(200..290));
        let api = kube::Api::all_with(self.session.client(), &self.selection.api_resource());
        watcher(api, if self.streams { config.streaming_lists() } else { config }).boxed()
    }

    async fn take(&mut self, event: Event<RawObject>) {
        let row = self.selection.row;
        if let Event::Apply(object) | Event::Delete(object) = &event {
            self.session.state().oldest = object.resource_version();
        }
        let events = match event {
            Event::Init => return self.listing = Some(Listing::default()),
            Event::InitApply(object) => {
                let item = decode(row, object).await;
                return self.store.add_to(self.listing.get_or_insert_default(), item);
            }
            Event::InitDone => {
                // The list's own version shows only in the request for a watch.
                self.session.state().oldest = None;
                self.session.state().may_be_restored = false;
                let listing = self.listing.take().unwrap_or_default();
                self.outbox.send(Note::Events(self.store.replace(listing))).await;
                return self.outbox.send(Note::Listed(self.selection.resource.kind)).await;
            }
            Event::Apply(object) => self.store.put(decode(row, object).await),
            Event::Delete(object) => self.store.delete(key_of(&object)),
        };
        self.outbox.send(Note::Events(events)).await;
    }

    /// Reports the failure if it is worth that, and waits for as long as it should.
    async fn recover(&mut self, error: Error, is_listed: bool) -> Next {
        let has_started =
            !matches!(error, Error::WatchStartFailed(_) | Error::InitialListFailed(_));
        let mut asked = Duration::ZERO;
        let failure = match error {
            // The connection was cut. The next request shows whether anything is wrong.
            Error::WatchFailed(kube::Error::ReadEvents(_)) if is_listed => return Next::Resume,
            Error::WatchFailed(kube::Error::ReadEvents(_)) => {
                self.streams = false;
                return Next::List;
            }
            Error::InitialListFailed(it) | Error::WatchStartFailed(it) | Error::WatchFailed(it) => {
                Failure::from(it)
            }
            Error::WatchError(status) => {
                let seconds = status.details.as_ref().map_or(0, |it| it.retry_after_seconds);
                asked = Duration::from_secs(seconds.into());
                Failure::Refused(status.code, status.message)
            }
            error @ Error::NoResourceVersion => Failure::Broken(error.to_string()),
        };
        let was_steady =
            self.session.state().watching_since.take().is_some_and(|it| it.elapsed() > STEADY);
        if was_steady {
            self.backoff.reset();
        }

        let optional = self.selection.optional;
        let mut next = Next::List;
        match failure {
            // The feature is off, or the server's etcd is too old for it.
            Failure::Refused(400 | 422 | 500, _) if self.streams && !is_listed => {
                self.streams = false;
                return Next::List;
            }
            // The server has forgotten the changes since our version. That is routine.
            Failure::Refused(410, _) => {}
            // This server lags, or its etcd was restored. The newest state is right in both cases.
            _ if failure.is_version_too_new() && self.session.state().oldest.take().is_some() => {}
            Failure::Refused(404, _) if optional => match self.after_not_found(failure).await {
                Ok(()) => return Next::List,
                Err(failure) => self.fail(&failure).await,
            },
            // What was delivered stays: a server that has just started forbids everything for a moment.
            Failure::Refused(403, _) if optional && !self.selection.is_policy() => {
                self.go_on_despite(going_without(&self.selection)).await;
            }
            _ => {
                self.fail(&failure).await;
                let is_passing = !matches!(failure, Failure::Refused(400 | 404 | 422, _));
                // A better form may have come, or this one may be an aggregated API that is gone.
                let is_best = self
                    .selection
                    .forms()
                    .next()
                    .is_some_and(|it| it.row.api_version == self.selection.row.api_version);
                if is_listed && (failure.is(429) || !has_started && is_passing && is_best) {
                    self.session.state().may_be_restored |= !failure.is(429);
                    next = Next::Resume;
                }
            }
        }
        self.pause(asked).await;
        next
    }

    async fn pause(&mut self, asked: Duration) {
        self.source.api.wait_as_asked().await;
        sleep(asked.min(LONGEST_RETRY_AFTER) + self.backoff.next()).await;
    }

    async fn fail(&mut self, failure: &Failure) {
        self.doubted = Instant::now();
        self.outbox.send(Note::Failing(self.source.api.explain(&self.selection, failure))).await;
    }

    /// Reports `problem` of the kind as a whole, until its next list, and holds up no other kind.
    async fn go_on_despite(&mut self, problem: Problem) {
        let events = Vec::from_iter(self.store.report(&Key::default(), vec![problem]));
        for note in
            [Note::Events(events), Note::Listed(self.selection.resource.kind), Note::Working]
        {
            self.outbox.send(note).await;
        }
    }

    /// Returns when another list is worth trying.
    async fn after_not_found(&mut self, not_found: Failure) -> Result<(), Failure> {
        let (discovery, form) = (self.source.discovery.clone(), self.selection.row.api_version);
        if !self.store.is_empty() {
            sleep(CRD_SETTLING).await;
            self.doubted = Instant::now();
        }
        let mut look = discovery.since(self.doubted, &self.selection).await?;
        if look.served == Served::Readable(form) {
            look = discovery.since(Instant::now(), &self.selection).await?;
        }
        if look.served == Served::Unknown {
            let next = self.selection.forms().skip_while(|it| it.row.api_version != form).nth(1);
            if let Some(next) = next {
                self.selection = next;
                return Ok(());
            }
            self.selection = self.selection.forms().next().unwrap_or(self.selection.clone());
        }
        // When a CRD is removed, its objects are deleted first.
        if look.served == Served::Readable(form)
            || look.served == Served::Unknown && !self.store.is_empty()
        {
            return Err(not_found);
        }
        self.wait_until_served(look).await
    }

    async fn wait_until_served(&mut self, mut look: Look) -> Result<(), Failure> {
        let mut told = None;
        loop {
            let is_new = told.as_ref() != Some(&look.served);
            match &look.served {
                Served::Readable(form) => {
                    self.selection = self.selection.in_form(form);
                    return Ok(());
                }
                Served::Unknown if told.is_some() => return Ok(()),
                Served::Unreadable(_) if !is_new => {}
                // With no list of them, an agent that is starting leaves the datapath as it is.
                Served::Unreadable(problem) if self.selection.is_policy() => {
                    self.outbox.send(Note::Failing(problem.clone())).await;
                }
                Served::Unreadable(problem) => self.go_on_despite(problem.clone()).await,
                Served::Absent | Served::Unknown => {
                    if is_new {
                        self.outbox
                            .send(Note::Events(self.store.replace(Listing::default())))
                            .await;
                        self.outbox.send(Note::Working).await;
                    }
                    self.outbox.send(Note::Absent(self.selection.resource.kind, look.began)).await;
                }
            }
            told = Some(look.served);
            look = self.source.discovery.next(look.began, &self.selection).await?;
        }
    }
}

/// A large object is decoded on another thread, so that the other kinds' changes need not wait for it.
async fn decode(row: &'static KindRow, object: RawObject) -> Item {
    if object.json().len() < LARGE_OBJECT {
        return Item::of(row, &object).without_caveats();
    }
    match spawn_blocking(move || Item::of(row, &object).without_caveats()).await {
        Ok(item) => item,
        // The runtime is shutting down.
        Err(_) => std::future::pending().await,
    }
}
