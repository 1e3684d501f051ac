//! The agent's one source of events, from a live cluster or from watched files.

mod gate;
mod pods;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::PathBuf;

use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::Instant;
use weir_model::complete::Gaps;
use weir_model::{Key, Kind, Name, Object, Update};

use self::gate::Gate;
use self::pods::Pods;
use crate::cluster::selection::{self, LiveOptions, Selection};
use crate::cluster::watch::{Source, Watcher};
use crate::cluster::{Api, Connection, Meter, Writer, warning};
use crate::event::{Event, Note, Outbox};
use crate::files::follow;
use crate::{Errors, PolicyKinds, Problem};

/// A stream of events from a live cluster or from watched files. It must be made inside a tokio
/// runtime, where its tasks run until it is dropped.
pub struct Feed {
    notes: mpsc::Receiver<(usize, Note)>,
    ready: VecDeque<Event>,
    /// The tasks that have not yet delivered a whole list.
    unlisted: BTreeSet<usize>,
    is_synced: bool,
    failing: BTreeMap<usize, Problem>,
    /// The failure that the receiver knows of.
    unreachable: Option<Problem>,
    tasks: JoinSet<()>,
    source: Option<Source>,
    all_nodes: bool,
    sender: mpsc::Sender<(usize, Note)>,
    /// The tasks with lower numbers never stop.
    lasting: usize,
    /// The number of the next task. None is used twice, so a stopped task's last notes can be told.
    next_task: usize,
    pod_watches: Option<PodWatches>,
    account_watch: Option<(usize, AbortHandle)>,
    gate: Gate,
    /// Whether the receiver knows that the gate is closed.
    is_withholding: bool,
    kinds: PolicyKinds,
}

struct PodWatches {
    node: Name,
    /// Whether to go on without pods where they are forbidden.
    optional: bool,
    pods: Pods,
    local: usize,
    others: Option<(usize, AbortHandle)>,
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
        });
        Ok(feed)
    }

    /// Reads the files before it returns, and fails if it cannot.
    pub fn files(
        paths: &[PathBuf],
        namespace: &str,
        gaps: Gaps,
        kinds: PolicyKinds,
    ) -> Result<Self, Errors> {
        let (follower, first) = follow::Follower::start(paths, namespace, gaps)?;
        let mut feed = Self { lasting: 1, is_synced: true, kinds, ..Self::new(0) };
        first.into_iter().for_each(|event| feed.pass_on(0, event));
        feed.ready.extend([Event::AllPods(true), Event::Synced]);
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
            is_synced: false,
            lasting: watches,
            next_task: watches,
            pod_watches: None,
            account_watch: None,
            gate: Gate::default(),
            is_withholding: false,
            kinds: PolicyKinds::default(),
        }
    }

    /// Starts or stops following the pods of other nodes; [`Event::AllPods`] says when that is done.
    /// It costs nothing to ask for what already is, and files always give every pod.
    ///
    /// Before [`Event::Synced`] it cannot stop. The feed starts by itself then if a policy or
    /// a redirect [needs them](weir_model::Policy::needs_all_pods), and `Synced` waits for their list.
    pub fn want_all_pods(&mut self, wanted: bool) {
        let Some(mut watches) = self.pod_watches.take() else { return };
        if wanted && watches.others.is_none() {
            let selection = selection::other_pods(&watches.node, watches.optional);
            watches.others = selection.and_then(|it| self.start(it));
            self.unlisted.extend(watches.others.iter().map(|it| it.0).filter(|_| !self.is_synced));
        } else if let Some(watch) = watches.others.take_if(|_| !wanted && self.is_synced) {
            self.ready.extend(watches.pods.forget_other_nodes());
            self.stop(watch);
        }
        self.pod_watches = Some(watches);
    }

    /// Starts a watch that may be stopped again.
    fn start(&mut self, selection: Selection) -> Option<(usize, AbortHandle)> {
        let (mut source, task) = (self.source.clone()?, self.next_task);
        self.next_task += 1;
        source.needs_newest |= self.is_synced;
        let watcher = Watcher::new(source, selection, Outbox { task, notes: self.sender.clone() });
        Some((task, self.tasks.spawn(watcher.run())))
    }

    fn stop(&mut self, (task, handle): (usize, AbortHandle)) {
        handle.abort();
        self.failing.remove(&task);
        self.report_failures();
        // Frees the watches that were stopped before.
        while self.tasks.try_join_next().is_some() {}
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
            let key = key.clone();
            tokio::spawn(async move {
                if let Err(failure) = api.post_event(&key.namespace, &event).await {
                    tracing::warn!("cannot post an Event about {key}: {failure:?}");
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
        let is_of_accounts = self.account_watch.as_ref().is_some_and(|it| it.0 == task);
        if task >= self.lasting && !is_of_accounts && !self.is_of_other_pods(task) {
            return;
        }
        match note {
            Note::Events(events) => events.into_iter().for_each(|event| self.pass_on(task, event)),
            Note::Listed(kind) => {
                self.unlisted.remove(&task);
                self.gate.note_listed(kind);
                self.ready.extend(is_of_accounts.then_some(Event::Accounts(true)));
            }
            Note::Absent(kind, time) => {
                self.unlisted.remove(&task);
                self.gate.note_absent(kind, time);
            }
            Note::Failing(problem) => drop(self.failing.insert(task, problem)),
            Note::Working => drop(self.failing.remove(&task)),
        }
        self.follow_gate();
        if !self.is_synced && self.unlisted.is_empty() && !self.gate.is_closed() {
            self.is_synced = true;
            self.ready.push_back(Event::Synced);
        }
        self.report_failures();
    }

    fn is_of_other_pods(&self, task: usize) -> bool {
        self.pod_watches.as_ref().and_then(|it| it.others.as_ref()).is_some_and(|it| it.0 == task)
    }

    fn pass_on(&mut self, task: usize, event: Event) {
        if !self.is_synced && needs_all_pods(&event) {
            self.want_all_pods(true);
        }
        let is_of_other_pods = self.is_of_other_pods(task);
        match (&mut self.pod_watches, &self.source, event) {
            (Some(watches), _, Event::Update(update)) if task == watches.local => {
                self.ready.extend(watches.pods.of_this_node(update));
            }
            (Some(watches), _, Event::Update(update)) if is_of_other_pods => {
                self.ready.extend(watches.pods.of_other_nodes(update));
            }
            // What is wrong with a pod is for its own node to report.
            _ if is_of_other_pods => {}
            (_, _, Event::Update(update)) if !self.kinds.admits(update.kind()) => {}
            (_, Some(source), Event::Update(update)) if update.kind().as_policy().is_some() => {
                let now = Instant::now();
                // The CRD of what it refers to may have come since the last look.
                if self.gate.hold(update, now) {
                    source.discovery.hurry(now);
                }
            }
            (_, _, event) => self.ready.push_back(event),
        }
    }

    /// Passes on what the gate releases, and watches ServiceAccounts for as long as it needs them.
    fn follow_gate(&mut self) {
        self.ready.extend(self.gate.release().map(Event::Update));
        let (is_closed, needs_accounts) = (self.gate.is_closed(), self.gate.needs_accounts());
        if std::mem::replace(&mut self.is_withholding, is_closed) != is_closed {
            self.ready.push_back(Event::Withholding(is_closed));
        }
        if needs_accounts && self.account_watch.is_none() {
            self.account_watch = Selection::of(Kind::ServiceAccount).and_then(|it| self.start(it));
        } else if let Some(watch) = self.account_watch.take_if(|_| !needs_accounts && !is_closed) {
            self.gate.forget(Kind::ServiceAccount);
            let none = Update::Replace(Kind::ServiceAccount, Vec::new());
            self.ready.extend([Event::Accounts(false), Event::Update(none)]);
            self.stop(watch);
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
