//! The agent's one source of events, from a live cluster or from watched files.

mod pods;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::PathBuf;

use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use weir_model::complete::Gaps;
use weir_model::{Key, Kind, Name, Object, Update};

use self::pods::Pods;
use crate::cluster::selection::{self, LiveOptions};
use crate::cluster::watch::{Source, Watcher};
use crate::cluster::{Api, Connection, Meter, Writer, warning};
use crate::event::{Event, Note, Outbox};
use crate::files::follow;
use crate::{Errors, Problem};

/// A stream of events from a live cluster or from watched files. It must be made inside a tokio
/// runtime, where its tasks run until it is dropped.
pub struct Feed {
    notes: mpsc::Receiver<(usize, Note)>,
    ready: VecDeque<Event>,
    /// The tasks that have not yet delivered a whole list.
    unlisted: BTreeSet<usize>,
    failing: BTreeMap<usize, Problem>,
    /// The failure that the receiver knows of.
    unreachable: Option<Problem>,
    tasks: JoinSet<()>,
    source: Option<Source>,
    all_nodes: bool,
    sender: mpsc::Sender<(usize, Note)>,
    /// The number of the next task. None is used twice, so a stopped task's last notes can be told.
    next_task: usize,
    pod_watches: Option<PodWatches>,
}

struct PodWatches {
    node: Name,
    /// Whether to go on without pods where they are forbidden.
    optional: bool,
    pods: Pods,
    local: usize,
    others: Option<(usize, AbortHandle)>,
    /// Every task from this one on is, or was, a watch of other nodes' pods.
    first_other: usize,
}

impl Feed {
    /// Fails only if no cluster is configured. One that does not answer is [`Event::Unreachable`].
    pub fn live(connection: Connection, options: LiveOptions) -> Result<Self, Errors> {
        let source = Source::new(Api::new(&connection)?, options.is_restart);
        let selections = selection::selections(&options);
        let local = selections.iter().position(|it| it.resource.kind == Kind::Pod);
        let mut feed = Self::new(selections.len());
        for (task, selection) in selections.into_iter().enumerate() {
            let outbox = Outbox { task, notes: feed.sender.clone() };
            feed.tasks.spawn(Watcher::new(source.clone(), selection, outbox).run());
        }
        feed.source = Some(source);
        feed.all_nodes = options.policy || options.only_node.is_none();
        feed.pod_watches = options.node.zip(local).map(|(node, local)| PodWatches {
            node,
            optional: !options.policy,
            pods: Pods::default(),
            local,
            others: None,
            first_other: feed.next_task,
        });
        Ok(feed)
    }

    /// Reads the files before it returns, and fails if it cannot.
    pub fn files(paths: &[PathBuf], namespace: &str, gaps: Gaps) -> Result<Self, Errors> {
        let (follower, first) = follow::Follower::start(paths, namespace, gaps)?;
        let mut feed = Self::new(0);
        feed.ready.extend(first.into_iter().chain([Event::AllPods(true), Event::Synced]));
        if let Some(follower) = follower {
            feed.tasks.spawn(follower.run(Outbox { task: 0, notes: feed.sender.clone() }));
        }
        Ok(feed)
    }

    /// `watches` is the number of lists that [`Event::Synced`] waits for.
    fn new(watches: usize) -> Self {
        // Bounded, so that a busy receiver slows the server's stream instead of growing.
        let (sender, notes) = mpsc::channel(1024);
        Self {
            notes,
            ready: VecDeque::new(),
            unlisted: (0..watches).collect(),
            failing: BTreeMap::new(),
            unreachable: None,
            tasks: JoinSet::new(),
            source: None,
            all_nodes: true,
            sender,
            next_task: watches,
            pod_watches: None,
        }
    }

    /// Starts or stops following the pods of other nodes; [`Event::AllPods`] says when that is done.
    /// It costs nothing to ask for what already is, and files always give every pod.
    ///
    /// Before [`Event::Synced`] it cannot stop. The feed starts by itself then if a policy or
    /// a redirect [needs them](weir_model::Policy::needs_all_pods), and `Synced` waits for their list.
    pub fn want_all_pods(&mut self, wanted: bool) {
        let (Some(watches), Some(source)) = (&mut self.pod_watches, &self.source) else { return };
        let is_synced = self.unlisted.is_empty();
        if wanted
            && watches.others.is_none()
            && let Some(selection) = selection::other_pods(&watches.node, watches.optional)
        {
            let task = self.next_task;
            self.next_task += 1;
            let outbox = Outbox { task, notes: self.sender.clone() };
            let mut source = source.clone();
            source.needs_newest |= is_synced;
            let watcher = Watcher::new(source, selection, outbox);
            watches.others = Some((task, self.tasks.spawn(watcher.run())));
            self.unlisted.extend((!is_synced).then_some(task));
        } else if let Some((task, handle)) = watches.others.take_if(|_| !wanted && is_synced) {
            handle.abort();
            self.ready.extend(watches.pods.forget_other_nodes());
            self.failing.remove(&task);
            self.report_failures();
            // Frees the watches that were stopped before.
            while self.tasks.try_join_next().is_some() {}
        }
    }

    /// `None` for files, which have no place for a status or an Event.
    pub fn writer(&self) -> Option<Writer> {
        self.source.as_ref().map(|source| Writer { api: source.api.clone() })
    }

    /// `None` for files.
    pub fn meter(&self) -> Option<Meter> {
        self.source.as_ref().map(|source| source.api.meter().clone())
    }

    pub fn follows_all_nodes(&self) -> bool {
        self.all_nodes
    }

    /// Posts a Warning Event in the background. Files have no place for one.
    pub fn warn_about(&self, kind: Kind, key: &Key, reason: &str, node: &str, message: &str) {
        if let Some(Writer { api }) = self.writer() {
            let event = warning(kind, key, reason, node, message);
            // That is where the Events of cluster-wide objects go.
            let namespace =
                if key.namespace.is_empty() { "default".into() } else { key.namespace.clone() };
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
        let is_stopped = |watches: &PodWatches| {
            task >= watches.first_other && watches.others.as_ref().is_none_or(|it| it.0 != task)
        };
        if self.pod_watches.as_ref().is_some_and(is_stopped) {
            return;
        }
        match note {
            Note::Events(events) => events.into_iter().for_each(|event| self.pass_on(task, event)),
            Note::Listed => {
                if self.unlisted.remove(&task) && self.unlisted.is_empty() {
                    self.ready.push_back(Event::Synced);
                }
            }
            Note::Failing(problem) => drop(self.failing.insert(task, problem)),
            Note::Working => drop(self.failing.remove(&task)),
        }
        self.report_failures();
    }

    fn pass_on(&mut self, task: usize, event: Event) {
        if !self.unlisted.is_empty() && needs_all_pods(&event) {
            self.want_all_pods(true);
        }
        match (&mut self.pod_watches, event) {
            (Some(watches), Event::Update(update)) if task == watches.local => {
                self.ready.extend(watches.pods.of_this_node(update));
            }
            (Some(watches), Event::Update(update)) if task >= watches.first_other => {
                self.ready.extend(watches.pods.of_other_nodes(update));
            }
            // What is wrong with a pod is for its own node to report.
            (Some(watches), _) if task >= watches.first_other => {}
            (_, event) => self.ready.push_back(event),
        }
    }

    fn report_failures(&mut self) {
        if !self.failing.values().any(|problem| Some(problem) == self.unreachable.as_ref()) {
            let was =
                std::mem::replace(&mut self.unreachable, self.failing.values().next().cloned());
            let event = self.unreachable.clone().map(Event::Unreachable);
            self.ready.extend(event.or(was.map(|_| Event::Reachable)));
        }
    }
}

fn needs_all_pods(event: &Event) -> bool {
    let objects = match event {
        Event::Update(Update::Put(object)) => std::slice::from_ref(object),
        Event::Update(Update::Replace(_, objects)) => objects,
        _ => &[],
    };
    objects.iter().any(|object| match object {
        Object::Policy(policy) => policy.needs_all_pods(),
        Object::WrittenPolicy(policy) => policy.needs_all_pods(),
        Object::RedirectPolicy(policy) => policy.needs_all_pods(),
        Object::Pod(pod) => pod.needs_all_pods(),
        _ => false,
    })
}
