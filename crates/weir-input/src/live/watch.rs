//! Follows one kind for ever: list, watch, and list again whenever the thread may have been lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use weir_model::{Interner, Key, Kind, Object, Update};

use super::api::{Api, Change, Failure, Selection};
use super::delivered::Delivered;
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
    let is_redirect = |it: &Selection| {
        matches!(it.resource.kind, Kind::LocalRedirectPolicy | Kind::CiliumLocalRedirectPolicy)
    };
    let all = KINDS.iter().filter_map(selection);
    all.filter(|it| !(options.without_redirects && is_redirect(it))).collect()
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
    interner: Interner,
    delivered: Delivered,
    /// Those of them that only stand in for a policy that has never been readable.
    salvaged: BTreeSet<Key>,
    /// What has been reported. The empty key is the kind as a whole.
    problems: BTreeMap<Key, Vec<Problem>>,
}

impl Watcher {
    pub fn new(api: Api, selection: Selection, outbox: Outbox) -> Self {
        let next = Next::ListCached("0".into());
        let (interner, delivered, salvaged, problems) = Default::default();
        Self { api, selection, outbox, next, interner, delivered, salvaged, problems }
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
        let (mut objects, mut salvaged, mut troubled) =
            (Vec::new(), BTreeSet::new(), BTreeMap::new());
        let (api, selection) = (self.api.clone(), self.selection.clone());
        let listed = api.list(&selection, not_before.as_deref(), |mut item| {
            // The pod that last had its name may have gone meanwhile, and another have its address.
            let is_doubtful = item.is_bad && selection.resource.kind == Kind::Pod;
            if !is_doubtful && let Some((object, stands_in)) = self.version_to_hold(&mut item) {
                salvaged.extend(stands_in.then(|| item.key.clone()));
                objects.push(object);
            }
            if !item.problems.is_empty() {
                troubled.insert(item.key, item.problems);
            }
        });
        let version = listed.await?;
        self.salvaged = salvaged;
        self.replace(objects, troubled).await;
        Ok(version)
    }

    /// What the receiver should hold of `item`, and whether that is only a stand-in.
    fn version_to_hold(&mut self, item: &mut Item) -> Option<(Object, bool)> {
        let stands_in = self.salvaged.contains(&item.key);
        match (self.delivered.get(&item.key), item.object.take()) {
            // A bad object keeps its last good version. A stand-in is none, and gives way to the next.
            (Some(last), new) if item.is_bad && (new.is_none() || !stands_in) => {
                Some((last.clone(), stands_in))
            }
            // The copy is dropped at once, or listing a large cluster again would double the memory.
            (Some(last), Some(new)) if *last == new => Some((last.clone(), item.is_bad)),
            (_, Some(Object::Pod(mut pod))) => {
                self.interner.share(&mut pod);
                Some((Object::Pod(pod), item.is_bad))
            }
            (_, new) => Some((new?, item.is_bad)),
        }
    }

    async fn replace(&mut self, objects: Vec<Object>, mut troubled: BTreeMap<Key, Vec<Problem>>) {
        self.delivered.replace(&objects);
        let mut events =
            vec![Event::Update(Update::Replace(self.selection.resource.kind, objects))];
        for key in self.problems.keys() {
            troubled.entry(key.clone()).or_default();
        }
        for (key, problems) in troubled {
            self.report(&key, problems, &mut events);
        }
        self.outbox.send(Note::Events(events)).await;
        self.outbox.send(Note::Listed).await;
    }

    fn put(&mut self, mut item: Item, events: &mut Vec<Event>) {
        let held = self.version_to_hold(&mut item);
        self.report(&item.key, item.problems, events);
        let Some((object, stands_in)) = held else { return self.delete(item.key, events) };
        let is_news = !item.is_bad || self.delivered.get(&item.key) != Some(&object);
        match stands_in {
            true => self.salvaged.insert(item.key),
            false => self.salvaged.remove(&item.key),
        };
        if is_news {
            self.delivered.insert(object.clone());
            events.push(Event::Update(Update::Put(object)));
        }
    }

    fn delete(&mut self, key: Key, events: &mut Vec<Event>) {
        self.salvaged.remove(&key);
        if self.delivered.remove(&key) {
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
                self.replace(Vec::new(), BTreeMap::new()).await;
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
