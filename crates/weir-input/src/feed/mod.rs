//! The agent's one source of news, from a live cluster or from watched files.

mod files;
mod inotify;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::PathBuf;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use weir_model::complete::Gaps;
use weir_model::{Key, Name, Update};

use crate::live::watch::{self, Watcher};
use crate::live::{Api, Connection, warning};
use crate::{Errors, Problem};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Update(Update),
    /// Once, when every kind has been delivered whole. Until then the updates are only a part.
    Synced,
    /// All that is now wrong with `subject`, such as `Service shop/web`. What cannot be read keeps
    /// its last good version.
    Problems {
        subject: String,
        problems: Vec<Problem>,
    },
    /// Nothing is wrong with `subject` any more.
    Cleared {
        subject: String,
    },
    /// The API server cannot be followed, so news may be late. The feed keeps trying, and says
    /// so again only if the cause changes.
    Unreachable(Problem),
    /// After `Unreachable`, when every kind is followed again.
    Reachable,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LiveOptions {
    /// Watch this Node alone, rather than all.
    pub only_node: Option<Name>,
}

/// It must be made inside a tokio runtime, where its tasks run until it is dropped.
pub struct Feed {
    notes: mpsc::Receiver<(usize, Note)>,
    ready: VecDeque<Event>,
    /// The tasks that have not yet delivered a whole list.
    unlisted: BTreeSet<usize>,
    failing: BTreeMap<usize, Problem>,
    /// The failure that the receiver knows of.
    unreachable: Option<Problem>,
    tasks: JoinSet<()>,
    api: Option<Api>,
}

/// What a task tells the feed.
pub(crate) enum Note {
    /// These become ready together, so one who drains the feed never acts on a part of them.
    Events(Vec<Event>),
    Listed,
    Failing(Problem),
    Working,
}

pub(crate) struct Outbox {
    task: usize,
    notes: mpsc::Sender<(usize, Note)>,
}

impl Outbox {
    pub async fn send(&self, note: Note) {
        // It fails only once the feed is dropped, which also ends this task.
        let _ = self.notes.send((self.task, note)).await;
    }
}

impl Feed {
    /// Fails only if no cluster is configured. One that does not answer is [`Event::Unreachable`].
    pub fn live(connection: Connection, options: LiveOptions) -> Result<Self, Errors> {
        let api = Api::new(&connection)?;
        let selections = watch::selections(options.only_node.as_ref());
        let (mut feed, outboxes) = Self::new(selections.len());
        for (selection, outbox) in selections.into_iter().zip(outboxes) {
            feed.tasks.spawn(Watcher::new(api.clone(), selection, outbox).run());
        }
        feed.api = Some(api);
        Ok(feed)
    }

    /// Reads the files before it returns, and fails if it cannot.
    pub fn files(paths: &[PathBuf], namespace: &str, gaps: Gaps) -> Result<Self, Errors> {
        let (follower, first) = files::Follower::start(paths, namespace, gaps)?;
        let (mut feed, outboxes) = Self::new(1);
        feed.take(0, Note::Events(first));
        feed.take(0, Note::Listed);
        if let Some((follower, outbox)) = follower.zip(outboxes.into_iter().next()) {
            feed.tasks.spawn(follower.run(outbox));
        }
        Ok(feed)
    }

    fn new(tasks: usize) -> (Self, Vec<Outbox>) {
        // Bounded, so that a busy receiver slows the server's stream instead of growing.
        let (sender, notes) = mpsc::channel(1024);
        let (ready, failing, unreachable) = Default::default();
        let unlisted = (0..tasks).collect();
        let outboxes = (0..tasks).map(|task| Outbox { task, notes: sender.clone() }).collect();
        (
            Self { notes, ready, unlisted, failing, unreachable, tasks: JoinSet::new(), api: None },
            outboxes,
        )
    }

    /// Posts a Warning Event in the background. Files have no place for one.
    pub fn warn_about_service(&self, service: &Key, reason: &str, node: &str, message: &str) {
        if let Some(api) = self.api.clone() {
            let event = warning(service, reason, node, message);
            let namespace = service.namespace.clone();
            tokio::spawn(async move {
                if let Err(failure) = api.post_event(&namespace, &event).await {
                    tracing::warn!("cannot post an Event in {namespace}: {failure:?}");
                }
            });
        }
    }

    /// Cancel-safe: an event is never lost to `select!`.
    pub async fn next(&mut self) -> Event {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return event;
            }
            match self.notes.recv().await {
                Some((task, note)) => self.take(task, note),
                None => std::future::pending().await,
            }
        }
    }

    /// An event that has already arrived.
    pub fn try_next(&mut self) -> Option<Event> {
        while self.ready.is_empty() {
            let (task, note) = self.notes.try_recv().ok()?;
            self.take(task, note);
        }
        self.ready.pop_front()
    }

    fn take(&mut self, task: usize, note: Note) {
        match note {
            Note::Events(events) => self.ready.extend(events),
            Note::Listed => {
                if self.unlisted.remove(&task) && self.unlisted.is_empty() {
                    self.ready.push_back(Event::Synced);
                }
            }
            Note::Failing(problem) => drop(self.failing.insert(task, problem)),
            Note::Working => drop(self.failing.remove(&task)),
        }
        if !self.failing.values().any(|problem| Some(problem) == self.unreachable.as_ref()) {
            let was =
                std::mem::replace(&mut self.unreachable, self.failing.values().next().cloned());
            let news = self.unreachable.clone().map(Event::Unreachable);
            self.ready.extend(news.or(was.map(|_| Event::Reachable)));
        }
    }
}
