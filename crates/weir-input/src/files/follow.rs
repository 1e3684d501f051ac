//! Reads the files again whenever they change, and delivers only states that someone meant.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};
use weir_model::Update;
use weir_model::complete::{Gaps, complete};

use super::inotify::{Activity, Watches};
use super::reading::{Reading, read_listing};
use super::walk::{Listing, walk};
use crate::event::{Event, Note, Outbox};
use crate::{Cause, Errors, Omission, Problem, Scope};

/// Some editors save by moving the file away and writing it anew. So a file that is missing or
/// broken has this long to come right before that counts. A good state is delivered at once.
const GRACE: Duration = Duration::from_millis(300);
const LONGEST_DOUBT: Duration = Duration::from_secs(2);
/// What a dangling link points to is not watched, so a path that cannot be followed is polled.
const RETRY: Duration = Duration::from_secs(2);
const SUBJECT: &str = "manifests";

/// A task that reads the files again whenever they change.
pub struct Follower {
    paths: Vec<PathBuf>,
    namespace: Arc<str>,
    gaps: Gaps,
    watches: Watches,
    /// The files that the delivered objects came from.
    sources: Arc<HashSet<PathBuf>>,
    problems: Vec<Problem>,
    poll: bool,
}

struct State {
    updates: Vec<Update>,
    warnings: Vec<Problem>,
    sources: HashSet<PathBuf>,
}

impl Follower {
    /// Returns the first state, and no follower if the input cannot be read twice.
    pub fn start(
        paths: &[PathBuf],
        namespace: &str,
        gaps: Gaps,
    ) -> Result<(Option<Self>, Vec<Event>), Errors> {
        let mut this = Self {
            paths: paths.into(),
            namespace: namespace.into(),
            gaps,
            watches: Watches::new().map_err(cannot_watch)?,
            sources: Arc::default(),
            problems: Vec::new(),
            poll: false,
        };
        let mut state = load(&this.list()?, namespace, gaps, &this.sources)?;
        let is_pipe = |path: &PathBuf| path == Path::new("-") || !(path.is_file() || path.is_dir());
        let piped = paths.iter().any(is_pipe);
        if piped && !paths.iter().all(is_pipe) {
            let warning = Problem::new("some input comes from a pipe, so no file is watched");
            state.warnings.push(warning.help("save it to a file, and name that"));
        }
        let events = this.deliver(Ok(state));
        Ok(((!piped).then_some(this), events))
    }

    pub async fn run(mut self, outbox: Outbox) {
        loop {
            if self.poll {
                let _ = timeout(RETRY, self.watches.changed()).await;
            } else {
                self.watches.changed().await;
            }
            loop {
                let (read, meanwhile) = self.read_at_rest().await;
                outbox.send(Note::Events(self.deliver(read))).await;
                if meanwhile == Activity::None {
                    break;
                }
            }
        }
    }

    /// Reads until the files hold still, and returns what has happened since that read began.
    async fn read_at_rest(&mut self) -> (Result<State, Errors>, Activity) {
        let (began, mut reads) = (Instant::now(), 0);
        loop {
            let read = self.read().await;
            let meanwhile = self.watches.drain();
            reads += 1;
            let doubtful = !read.as_ref().is_ok_and(|it| it.sources.is_superset(&self.sources));
            // Files that never rest must not hold back every change. A mix of old and new files is
            // then put up with, but never one that was written while it was read.
            let patient = reads < 3 || doubtful && began.elapsed() < LONGEST_DOUBT;
            let again = match meanwhile {
                Activity::None if doubtful && patient => {
                    timeout(GRACE, self.watches.changed()).await.is_ok()
                }
                Activity::None => false,
                Activity::Names => patient,
                Activity::Writes => true,
            };
            if !again {
                return (read, meanwhile);
            }
        }
    }

    /// Lists until nothing new had to be watched, so that no change falls between the two.
    fn list(&mut self) -> Result<Listing, Errors> {
        self.poll = true;
        let mut listing = walk(&self.paths);
        while self.watches.cover(&self.paths, &listing).map_err(cannot_watch)? {
            listing = walk(&self.paths);
        }
        self.poll = !listing.errors.is_empty();
        if self.poll { Err(Errors(listing.errors)) } else { Ok(listing) }
    }

    async fn read(&mut self) -> Result<State, Errors> {
        let mut listing = self.list()?;
        if let Some(path) = self.watches.being_written() {
            let problem = Problem::new(format!("{} is still being written", path.display()));
            return Err(problem.help("it is read when its writer closes it").into());
        }
        // What was a manifest is not passed over now that it looks like something else.
        for file in &mut listing.files {
            file.named |= self.sources.contains(&file.path);
        }
        let (namespace, gaps, sources) = (self.namespace.clone(), self.gaps, self.sources.clone());
        let loaded =
            tokio::task::spawn_blocking(move || load(&listing, &namespace, gaps, &sources));
        loaded.await.map_err(|error| Problem::new(format!("cannot read the files: {error}")))?
    }

    fn deliver(&mut self, read: Result<State, Errors>) -> Vec<Event> {
        let (mut events, problems) = match read {
            Ok(state) => {
                self.sources = Arc::new(state.sources);
                (Vec::from_iter(state.updates.into_iter().map(Event::Update)), state.warnings)
            }
            Err(Errors(mut errors)) => {
                errors.push(Problem::new("the last good state of the files stays in force"));
                (Vec::new(), errors)
            }
        };
        if problems != self.problems {
            self.problems = problems.clone();
            events.push(Event::Problems { subject: SUBJECT.into(), problems });
        }
        events
    }
}

fn load(
    listing: &Listing,
    namespace: &str,
    gaps: Gaps,
    before: &HashSet<PathBuf>,
) -> Result<State, Errors> {
    // As they are written, such files may be in other namespaces, or lack the patch that closes them.
    if let Some(found) = listing.files.iter().find(|it| it.is_kustomization() || it.is_chart()) {
        let message = format!("{} has to be rendered, which the agent does not do", found.name());
        let help =
            "save the output of `kubectl kustomize` or `helm template`, and name that with -f";
        return Err(Problem::new(message).help(help).into());
    }
    let Reading { mut manifests, sources, stubs } = read_listing(listing, namespace)?;
    for omission in manifests.left_out.iter().filter(|it| it.scope != Scope::Nowhere) {
        if is_ours_to_enforce(omission) {
            let help = "give the agent the object as it is to be applied";
            return Err(omission.problem().help(help).into());
        }
        manifests.warnings.push(omission.problem());
    }
    if let Some(path) = stubs.iter().find(|path| before.contains(*path)) {
        let problem = Problem::new(format!("{} is now empty or cut short", path.display()));
        let help = "to remove all its objects on purpose, leave only a comment in it";
        return Err(problem.help(help).into());
    }
    let mut cluster = complete(manifests.objects, manifests.workloads, gaps);
    if gaps == Gaps::MakeUp {
        // The agents of a lab must know every pod that `weir test --packets` sends from.
        weir_model::complete::add_twins(
            &mut cluster,
            weir_model::FlowTest::queries(&manifests.tests),
        );
    }
    let updates = cluster.into_updates();
    Ok(State { updates, warnings: manifests.warnings, sources })
}

/// Whether it may be an object that the agent would enforce, if it could read it.
fn is_ours_to_enforce(omission: &Omission) -> bool {
    matches!(omission.cause, Cause::Variable | Cause::Encrypted | Cause::Broken)
}

fn cannot_watch(error: io::Error) -> Problem {
    Problem::new(format!("cannot watch the files: {error}"))
        .help("raise the sysctls fs.inotify.max_user_instances and fs.inotify.max_user_watches")
}
