//! What the tests share.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use weir_input::files::{self, Manifests};
use weir_input::{Errors, Event, Feed, Problem};
use weir_model::{Cluster, Key, Object, Service, Touched};

pub fn read(bytes: impl AsRef<[u8]>) -> Result<Manifests, Errors> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    files::read(&[file.path().into()], "default")
}

pub fn error(text: impl AsRef<[u8]>) -> Problem {
    read(text).unwrap_err().0.remove(0)
}

/// A Service whose `spec` begins on line 5.
pub fn service(name: &str, spec: &str) -> String {
    let spec = spec.replace('\n', "\n  ");
    format!("apiVersion: v1\nkind: Service\nmetadata: {{name: {name}}}\nspec:\n  {spec}\n")
}

pub fn only_service(manifests: &Manifests) -> &Service {
    match &manifests.objects[..] {
        [Object::Service(service)] => service,
        other => panic!("not one Service: {other:?}"),
    }
}

pub fn names(manifests: &Manifests) -> Vec<String> {
    manifests.objects.iter().map(|object| object.key().name.to_string()).collect()
}

pub fn write(root: &Path, path: &str, text: impl AsRef<[u8]>) {
    fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
    fs::write(root.join(path), text).unwrap();
}

pub fn cases() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/cases/services");
    let mut cases = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    cases.sort();
    cases
}

/// A value's `Debug` text with every place cut out.
pub fn placeless(value: &impl std::fmt::Debug) -> String {
    let text = format!("{value:?}");
    let mut parts = text.split("Location {");
    let first = parts.next().unwrap().to_owned();
    parts.fold(first, |all, part| all + part.split_once('}').unwrap().1)
}

/// Plays the agent: applies a feed's events, and remembers them.
pub struct Receiver {
    pub feed: Feed,
    pub all_pods: bool,
    pub cluster: Cluster,
    pub touched: Touched,
    pub problems: BTreeMap<String, String>,
    pub unreachable: Option<String>,
    pub synced: u32,
    pub events: Vec<Event>,
}

impl Receiver {
    pub async fn synced(feed: Feed) -> Self {
        let mut this = Self::new(feed);
        this.until("the first sync", |it| it.synced > 0).await;
        this
    }

    pub fn new(feed: Feed) -> Self {
        let (cluster, touched, problems, unreachable, synced, events) = Default::default();
        Self { feed, all_pods: false, cluster, touched, problems, unreachable, synced, events }
    }

    pub async fn until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let deadline = tokio::time::Instant::now() + Duration::from_secs(60);
        while !holds(self) {
            let Ok(event) = tokio::time::timeout_at(deadline, self.feed.next()).await else {
                panic!("never saw {what}; {:?} {:?}", self.problems, self.unreachable);
            };
            self.take(event);
            while let Some(event) = self.feed.try_next() {
                self.take(event);
            }
        }
    }

    pub async fn wait(&mut self, time: Duration) {
        let _ = tokio::time::timeout(time, self.until("nothing", |_| false)).await;
    }

    fn take(&mut self, event: Event) {
        self.events.push(event.clone());
        match event {
            Event::Update(update) => self.cluster.apply(update, &mut self.touched),
            Event::AllPods(all) => assert_ne!(std::mem::replace(&mut self.all_pods, all), all),
            Event::Accounts(_) | Event::Withholding(_) => {}
            Event::Synced => self.synced += 1,
            Event::Problems { subject, problems } if problems.is_empty() => {
                assert!(self.problems.remove(&subject).is_some());
            }
            Event::Problems { subject, problems } => {
                self.problems.insert(subject, Errors(problems).to_string());
            }
            Event::Unreachable(problem) => self.unreachable = Some(problem.to_string()),
            Event::Reachable => assert!(self.unreachable.take().is_some()),
        }
    }

    pub fn forget(&mut self) {
        (self.touched, self.events) = Default::default();
    }

    /// The first port of a Service in `default`.
    pub fn port(&self, name: &str) -> Option<u16> {
        Some(self.cluster.service(&Key::new("default", name))?.ports.first()?.port)
    }

    pub fn reports(&self, words: &str) -> bool {
        self.problems.values().any(|problem| problem.contains(words))
    }
}
