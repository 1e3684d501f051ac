//! When one node writes. There is no I/O or clock here, so a test can run thousands of them.
//!
//! Every node learns of a policy at the same moment, and most would write the same. So each waits a
//! random time, and looks again when its watch shows that another has written.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use weir_input::cluster::Written;
use weir_model::redirect::{Cause, Rejection};
use weir_model::{
    Name, NodeRejection, RedirectId, RedirectKind, RedirectStatus, Stored, Timestamp,
};

use super::ledger::{self, MOST_NODES};
use crate::reconciler::pacing::{Backoff, digest, event_delay};

/// Just over the logarithm of the most nodes that a cluster has.
const CROWD: f64 = 9.5;
/// How long an API server keeps an Event, unless told otherwise.
const EVENT_LIFE: Duration = Duration::from_secs(60 * 60);

/// A reading of the monotonic clock and of the wall clock.
#[derive(Clone, Copy)]
pub struct Clock {
    /// Since any fixed moment.
    pub running: Duration,
    pub wall: Timestamp,
}

/// A request to the API server about one redirect policy.
pub struct Request {
    pub id: RedirectId,
    pub stored: Stored,
    pub write: Write,
}

/// The write that a [`Request`] makes: a new status, or an Event.
pub enum Write {
    Status(RedirectStatus),
    Event { cause: Cause, digest: u64, node_rejection: NodeRejection },
}

/// The scheduler of one node's writes about redirect policies.
pub struct Reporter {
    node: Name,
    rng: Rng,
    tracks: BTreeMap<RedirectId, Tracked>,
    /// One for all policies, so that their number does not multiply the requests.
    next_event: Option<Duration>,
    statuses: Backoff,
    events: Backoff,
}

/// One policy, for as long as its spec stays the same.
#[derive(Default)]
struct Tracked {
    spec: (Name, i64),
    version: Name,
    due: Option<Duration>,
    /// A write on this version has had its response, so the next step is the watch's.
    is_spent: bool,
    /// When each rejection was first seen, by its node and time.
    seen: BTreeMap<(Name, Timestamp), Duration>,
    announced: BTreeMap<Cause, Duration>,
}

impl Tracked {
    fn observe(&mut self, stored: &Stored, rejection: Option<&Rejection>, now: Duration) {
        if (&self.spec.0, self.spec.1) != (&stored.uid, stored.generation) {
            *self = Self { spec: (stored.uid.clone(), stored.generation), ..Self::default() };
        }
        if self.version != stored.version {
            (self.version, self.due, self.is_spent) = (stored.version.clone(), None, false);
            let keys = stored.rejections().iter().map(|it| (it.node.clone(), it.confirmed));
            let since = |key| self.seen.get(&key).map_or((key.clone(), now), |&at| (key, at));
            self.seen = keys.map(since).collect();
        }
        let is_now = |cause| rejection.is_some_and(|it| it.cause == cause);
        self.announced.retain(|&cause, at| is_now(cause) || now < *at + EVENT_LIFE);
    }

    fn age(&self, node_rejection: &NodeRejection, now: Duration) -> Duration {
        let since = self.seen.get(&(node_rejection.node.clone(), node_rejection.confirmed));
        now.saturating_sub(since.copied().unwrap_or(now))
    }
}

impl Reporter {
    pub fn new(node: Name, rng: Rng) -> Self {
        let (tracks, statuses, events) = Default::default();
        Self { node, rng, tracks, next_event: None, statuses, events }
    }

    /// A request to make now, or else the time at which to look again if nothing changes first.
    pub fn step<'a>(
        &mut self,
        policies: impl Iterator<Item = (&'a RedirectId, &'a Stored, Option<&'a Rejection>)>,
        nodes: usize,
        clock: Clock,
    ) -> Result<Request, Duration> {
        let now = clock.running;
        let nodes = u32::try_from(nodes).unwrap_or(u32::MAX);
        let mut before = std::mem::take(&mut self.tracks);
        let (mut ready, mut wake, mut unannounced) = (None, Duration::MAX, Vec::new());
        for (id, stored, rejection) in policies {
            let mut track = before.remove(id).unwrap_or_default();
            track.observe(stored, rejection, now);
            let is_listed = stored.rejections().iter().any(|it| it.node == self.node);

            let has_status = id.kind == RedirectKind::Weir;
            let status = (has_status && !track.is_spent).then(|| {
                ledger::next(stored, &self.node, rejection, |it| track.age(it, now), clock.wall)
            });
            if let Some(status) = status.flatten() {
                let start = now.max(self.statuses.until);
                let due = track.due.filter(|due| *due >= self.statuses.until);
                let due = due.unwrap_or_else(|| start + self.status_delay(is_listed, nodes));
                track.due = Some(due);
                wake = wake.min(due);
                if due <= now && ready.is_none() {
                    let write = Write::Status(status);
                    ready = Some(Request { id: id.clone(), stored: stored.clone(), write });
                }
            } else {
                track.due = None;
            }

            if let Some(rejection) = rejection.filter(|it| !track.announced.contains_key(&it.cause))
            {
                // Where there is a status, it has chosen the few nodes that speak.
                if is_listed && now >= self.events.until && ready.is_none() {
                    ready = Some(self.event(id, stored, rejection, nodes, clock));
                } else if is_listed || !has_status || !self.statuses.pause.is_zero() {
                    unannounced.push((id, stored, rejection));
                }
            }
            self.tracks.insert(id.clone(), track);
        }

        if let Some(request) = ready {
            return Ok(request);
        }
        let Some((id, stored, rejection)) = self.rng.choice(unannounced) else {
            self.next_event = None;
            return Err(wake);
        };
        let start = now.max(self.events.until);
        let due =
            self.next_event.take().unwrap_or_else(|| start + event_delay(&mut self.rng, nodes));
        if due <= now {
            return Ok(self.event(id, stored, rejection, nodes, clock));
        }
        self.next_event = Some(due);
        Err(wake.min(due))
    }

    pub fn record(&mut self, request: &Request, written: &Written, clock: Clock) {
        let has_failed = matches!(written, Written::Failed(_));
        let track = self.tracks.entry(request.id.clone()).or_default();
        match request.write {
            Write::Status(_) => {
                self.statuses.note(written, clock.running);
                (track.due, track.is_spent) = (None, !has_failed);
            }
            Write::Event { cause, .. } => {
                self.events.note(written, clock.running);
                self.next_event = None;
                track.announced.extend((!has_failed).then_some((cause, clock.running)));
            }
        }
    }

    /// Each moment of the window is likelier than the one before, by a fixed factor. So the first
    /// write comes well before the second, whether one node or thousands are waiting.
    fn status_delay(&mut self, is_listed: bool, nodes: u32) -> Duration {
        if is_listed {
            // Only the listed few have this delay.
            return Duration::from_millis(self.rng.u64(500..2000));
        }
        let window = Duration::from_secs(2) + Duration::from_millis(10) * nodes;
        window.mul_f64((self.rng.f64() * CROWD.exp_m1()).ln_1p() / CROWD)
    }

    /// Nodes that would say the same choose the same name, and the server keeps the first.
    fn event(
        &self,
        id: &RedirectId,
        stored: &Stored,
        rejection: &Rejection,
        nodes: u32,
        clock: Clock,
    ) -> Request {
        let cause = rejection.cause;
        let voice = match digest(&self.node) {
            _ if cause.is_everywhere() => 0,
            own if nodes as usize <= MOST_NODES => own,
            own => own % MOST_NODES as u64,
        };
        let digest =
            digest(&format!("{} {} {} {voice}", stored.uid, stored.generation, cause.word()));
        let node_rejection = ledger::node_rejection(&self.node, rejection, clock.wall);
        let write = Write::Event { cause, digest, node_rejection };
        Request { id: id.clone(), stored: stored.clone(), write }
    }
}
