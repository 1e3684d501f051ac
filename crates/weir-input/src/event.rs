//! What a feed delivers, and how its tasks hand that over.

use tokio::sync::mpsc;
use tokio::time::Instant;
use weir_model::{Kind, Update};

use crate::Problem;

/// An event of a feed: a change to the cluster, or to what is wrong with the input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Update(Update),
    /// Once, when every kind has been delivered whole. Until then the updates are only a part.
    Synced,
    /// Whether the pods are now those of every node, or this node's alone, as they are at first.
    /// `true` comes just after the `Replace` that makes it so, and `false` just before.
    AllPods(bool),
    /// Whether a live cluster's ServiceAccounts are followed, as they are while a policy needs them.
    Accounts(bool),
    /// Whether changes of policy are held back, until objects that they refer to are listed.
    Withholding(bool),
    /// All that is now wrong with `subject`, such as `Service shop/web`, which may be nothing any
    /// more. What cannot be read keeps its last good version.
    Problems {
        subject: String,
        problems: Vec<Problem>,
    },
    /// The API server cannot be followed, so events may be late. The feed keeps trying, and says
    /// so again only if the cause changes.
    Unreachable(Problem),
    /// After `Unreachable`, when every kind is followed again.
    Reachable,
}

/// What a task tells the feed.
pub(crate) enum Note {
    /// These become ready together, so one who drains the feed never acts on a part of them.
    Events(Vec<Event>),
    Listed(Kind),
    /// The server did not have the kind at this time.
    Absent(Kind, Instant),
    Failing(Problem),
    Working,
}

#[derive(Clone)]
pub(crate) struct Outbox {
    pub(super) task: usize,
    pub(super) notes: mpsc::Sender<(usize, Note)>,
}

impl Outbox {
    pub async fn send(&self, note: Note) {
        // It fails only once the feed is dropped, which also ends this task.
        let _ = self.notes.send((self.task, note)).await;
    }
}
