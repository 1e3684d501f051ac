//! Follows one kind for ever: list, watch, and list again whenever the thread may have been lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use weir_model::{Key, Kind, Update};

use super::api::{Api, Change, Failure, Selection};
use super::item::{Item, subject};
use crate::Problem;
use crate::decode::{KINDS, KindRow, Watch};
use crate::feed::{Event, LiveOptions, Note, Outbox};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// Between looks for an optional kind that is not served.
const LONGEST_ABSENCE: Duration = Duration::from_secs(15);

/// What the agent follows all the time.
pub fn selections(options: &LiveOptions) -> Vec<Selection> {
    // Any node may be a policy's peer.
    let only_node = options.only_node.as_ref().filter(|_| !options.policy);
    let selection = |row: &'static KindRow| {
        let all = Selection::all(row, row.resource.as_ref()?);
        Some(match (&all.resource.watch, only_node) {
            (Watch::All, _) | (Watch::Nodes, None) => all,
            (Watch::ForPolicy, _) => options.policy.then_some(all)?,
            (Watch::Pods, _) => {
                let fields = format!("spec.nodeName={}", options.node.as_ref()?);
                // Services do not wait for what only redirects need.
                Selection { fields, optional: !options.policy, ..all }
            }
            (Watch::Nodes, Some(name)) => {
                Selection { fields: format!("metadata.name={name}"), ..all }
            }
            (&Watch::Matching { labels, fields }, _) => {
                Selection { labels, fields: fields.into(), ..all }
            }
        })
    };
    KINDS.iter().filter_map(selection).collect()
}

/// The pods that can be peers on nodes other than `node`: those that are placed and not finished.
pub fn other_pods(node: &str, optional: bool) -> Option<Selection> {
    let mut rows = KINDS.iter().filter_map(|row| Some(Selection::all(row, row.resource.as_ref()?)));
    let fields = format!(
        "spec.nodeName!={node},spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
    );
    Some(Selection { fields, optional, ..rows.find(|all| all.resource.kind == Kind::Pod)? })
}

enum Next {
    /// No older than this version, so that a lagging server cannot turn time back.
    ListCached(String),
    ListFresh,
    Watch(String),
}

pub struct Watcher {
    api: Api,
    selection: Selection,
    outbox: Outbox,
    next: Next,
    /// The objects that the receiver holds. Pods are too many to note.
    delivered: BTreeSet<Key>,
    /// Those of them that only stand in for a policy that has never been readable.
    salvaged: BTreeSet<Key>,
    /// What has been reported. The empty key is the kind as a whole.
    problems: BTreeMap<Key, Vec<Problem>>,
}

impl Watcher {
    pub fn new(api: Api, selection: Selection, outbox: Outbox) -> Self {
        let next = Next::ListCached("0".into());
        let (delivered, salvaged, problems) = Default::default();
        Self { api, selection, outbox, next, delivered, salvaged, problems }
    }

    pub async fn run(mut self) {
        let mut pause = Duration::ZERO;
        loop {
            let began = Instant::now();
            let longest = match self.follow().await {
                Ok(()) => LONGEST_PAUSE,
                Err(failure) => self.recover(failure).await,
            };
            // Only a quick end is waited out, so that nothing spins.
            pause = match began.elapsed() > LONGEST_PAUSE {
                true => Duration::ZERO,
                false => (pause * 2).clamp(FIRST_PAUSE, longest),
            };
            sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    /// Lists if it must, then watches until the watch ends.
    async fn follow(&mut self) -> Result<(), Failure> {
        let version = match &self.next {
            Next::ListCached(version) => self.list(Some(version.clone())).await?,
            Next::ListFresh => self.list(None).await?,
            Next::Watch(version) => version.clone(),
        };
        self.next = Next::Watch(version.clone());
        let mut changes = self.api.watch(&self.selection, &version).await?;
        self.outbox.send(Note::Working).await;
        while let Some((change, version)) = changes.next().await? {
            self.next = Next::Watch(version);
            let mut events = Vec::new();
            match change {
                Change::Put(item) => self.put(item, &mut events),
                Change::Delete(Item { key, .. }) => {
                    self.report(&key, Vec::new(), &mut events);
                    self.delete(key, &mut events);
                }
                Change::Bookmark => continue,
            }
            self.outbox.send(Note::Events(events)).await;
        }
        Ok(())
    }

    async fn list(&mut self, not_before: Option<String>) -> Result<String, Failure> {
        let (mut objects, mut troubled) = (Vec::new(), BTreeMap::new());
        // Bad now, but delivered when they were good.
        let (mut kept, mut salvaged) = (BTreeSet::new(), BTreeSet::new());
        let listed = self.api.list(&self.selection, not_before.as_deref(), |item| {
            if self.keeps_last_good(&item) {
                salvaged.extend(self.salvaged.get(&item.key).cloned());
                kept.insert(item.key.clone());
            } else if let Some(object) = item.object {
                salvaged.extend(item.is_bad.then(|| item.key.clone()));
                objects.push(object);
            }
            if !item.problems.is_empty() {
                troubled.insert(item.key, item.problems);
            }
        });
        let version = listed.await?;
        self.salvaged = salvaged;
        self.replace(objects, kept, troubled).await;
        Ok(version)
    }

    /// A stand-in is no good version: it gives way to the next, if there is one.
    fn keeps_last_good(&self, item: &Item) -> bool {
        let gives_way = self.salvaged.contains(&item.key) && item.object.is_some();
        item.is_bad && self.delivered.contains(&item.key) && !gives_way
    }

    fn notes_deliveries(&self) -> bool {
        self.selection.resource.kind != Kind::Pod
    }

    async fn replace(
        &mut self,
        objects: Vec<weir_model::Object>,
        kept: BTreeSet<Key>,
        mut troubled: BTreeMap<Key, Vec<Problem>>,
    ) {
        let kind = self.selection.resource.kind;
        let noted = objects.iter().filter(|_| self.notes_deliveries());
        let now = noted.map(|object| object.key()).chain(kept.iter().cloned()).collect();
        let before = std::mem::replace(&mut self.delivered, now);
        // A `Replace` would delete the last good version of a bad object, of which only the
        // receiver has a copy. The same change is then spelt out, still in one batch.
        let mut events: Vec<Event> = if kept.is_empty() {
            vec![Event::Update(Update::Replace(kind, objects))]
        } else {
            let gone =
                before.difference(&self.delivered).map(|key| Update::Delete(kind, key.clone()));
            objects.into_iter().map(Update::Put).chain(gone).map(Event::Update).collect()
        };
        for key in self.problems.keys() {
            troubled.entry(key.clone()).or_default();
        }
        for (key, problems) in troubled {
            self.report(&key, problems, &mut events);
        }
        self.outbox.send(Note::Events(events)).await;
        self.outbox.send(Note::Listed).await;
    }

    fn put(&mut self, item: Item, events: &mut Vec<Event>) {
        let keeps_last_good = self.keeps_last_good(&item);
        self.report(&item.key, item.problems, events);
        match item.object {
            Some(_) if keeps_last_good => {}
            Some(object) => {
                match item.is_bad {
                    true => self.salvaged.insert(item.key.clone()),
                    false => self.salvaged.remove(&item.key),
                };
                if self.notes_deliveries() {
                    self.delivered.insert(item.key);
                }
                events.push(Event::Update(Update::Put(object)));
            }
            None if item.is_bad => {}
            None => self.delete(item.key, events),
        }
    }

    fn delete(&mut self, key: Key, events: &mut Vec<Event>) {
        self.salvaged.remove(&key);
        if self.delivered.remove(&key) || !self.notes_deliveries() {
            events.push(Event::Update(Update::Delete(self.selection.resource.kind, key)));
        }
    }

    /// Makes `problems` all that is wrong with `key`, and tells of it if that is news.
    fn report(&mut self, key: &Key, problems: Vec<Problem>, events: &mut Vec<Event>) {
        if self.problems.get(key).map_or(&[][..], Vec::as_slice) == problems {
            return;
        }
        let subject = subject(self.selection.row, key).trim_end().to_owned();
        if problems.is_empty() {
            self.problems.remove(key);
            events.push(Event::Cleared { subject });
        } else {
            self.problems.insert(key.clone(), problems.clone());
            events.push(Event::Problems { subject, problems });
        }
    }

    /// Chooses the next step, and returns the longest pause before it.
    async fn recover(&mut self, failure: Failure) -> Duration {
        let optional = self.selection.optional;
        let is_policy = self.selection.resource.kind.as_policy().is_some();
        let by_cluster_ip = self.selection.fields.starts_with("spec.clusterIP");
        match (&failure, &self.next) {
            // Servers before 1.31 lack this selector. It only saves work: the model ignores them too.
            (Failure::Refused(400, _), _) if by_cluster_ip => {
                self.selection.fields.clear();
                return FIRST_PAUSE;
            }
            // The server has forgotten the changes since our version. That is routine.
            (Failure::Refused(410, _), Next::Watch(version)) => {
                self.next = Next::ListCached(version.clone());
                return LONGEST_PAUSE;
            }
            (Failure::Refused(404, _), Next::ListCached(_) | Next::ListFresh) if optional => {
                self.replace(Vec::new(), BTreeSet::new(), BTreeMap::new()).await;
                self.outbox.send(Note::Working).await;
                return LONGEST_ABSENCE;
            }
            // Its CRD has been removed, which the list will confirm.
            (Failure::Refused(404, _), Next::Watch(_)) if optional => {
                self.relist();
                return FIRST_PAUSE;
            }
            // What was delivered stays: a server that has just started forbids everything for a moment.
            (Failure::Refused(403, _), _) if optional && !is_policy => {
                let mut events = Vec::new();
                let problem = self.api.going_without(&self.selection);
                self.report(&Key::default(), vec![problem], &mut events);
                for note in [Note::Events(events), Note::Listed, Note::Working] {
                    self.outbox.send(note).await;
                }
                self.relist();
                return LONGEST_ABSENCE;
            }
            (Failure::Refused(401, _), _) => self.api.renew(),
            // The server is there, and another list would not help it.
            (Failure::Refused(403 | 429 | 503, _), Next::ListCached(_)) => {}
            (Failure::Refused(403 | 429, _), _) => {}
            // Our version may be one that it never had, as after etcd is restored from a backup.
            (Failure::Refused(..), Next::ListCached(_)) => self.next = Next::ListFresh,
            _ => self.relist(),
        }
        self.outbox.send(Note::Failing(self.api.explain(&self.selection, &failure))).await;
        LONGEST_PAUSE
    }

    fn relist(&mut self) {
        if let Next::Watch(version) = &self.next {
            self.next = Next::ListCached(version.clone());
        }
    }
}
