//! When one node posts Events about policies. Every node has the same to say, so only a few are
//! drawn to say it, at random times and under one name.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fastrand::Rng;
use weir_input::cluster::{Notice, Written};
use weir_model::Name;

use super::messages::{Effect, Timer};
use super::pacing::{Backoff, digest, event_delay};

/// How many nodes try to post one Event, on average. The chance that none does is 1 in 9 million.
const SPEAKERS: u32 = 16;

/// The scheduler of one node's Events about policies.
pub struct Notices {
    node: Name,
    rng: Rng,
    started: Instant,
    nodes: u32,
    unposted: Vec<Notice>,
    /// By digest.
    posted: BTreeSet<u64>,
    /// One for all policies, so that their number does not raise the rate of requests.
    due: Option<Duration>,
    backoff: Backoff,
    /// A request is on its way. There is only one at a time.
    is_posting: bool,
}

impl Notices {
    pub fn new(node: Name, rng: Rng, started: Instant) -> Self {
        let (unposted, posted, backoff) = Default::default();
        Self {
            node,
            rng,
            started,
            nodes: 1,
            unposted,
            posted,
            due: None,
            backoff,
            is_posting: false,
        }
    }

    /// Takes all that there is to say now.
    pub fn want(&mut self, notices: impl Iterator<Item = Notice>, nodes: usize) {
        self.nodes = u32::try_from(nodes).unwrap_or(u32::MAX).max(1);
        let is_drawn = |it: &Notice| {
            Rng::with_seed(digest(&self.node) ^ it.digest).u32(..self.nodes) < SPEAKERS
        };
        let (posted, unposted): (Vec<_>, _) =
            notices.filter(is_drawn).partition(|it| self.posted.contains(&it.digest));
        (self.posted, self.unposted) = (posted.iter().map(|it| it.digest).collect(), unposted);
        self.due = self.due.filter(|_| !self.unposted.is_empty());
    }

    /// The Event that is due now, or else a timer for the next one.
    pub fn next(&mut self, now: Instant) -> Option<Effect> {
        let notice = self.rng.choice(&self.unposted).filter(|_| !self.is_posting)?;
        let now = now - self.started;
        let start = now.max(self.backoff.until);
        let due = *self.due.get_or_insert_with(|| start + event_delay(&mut self.rng, self.nodes));
        if now < due {
            return Some(Effect::SetTimer(Timer::Notices, due - now));
        }
        (self.due, self.is_posting) = (None, true);
        Some(Effect::PostNotice(Box::new(notice.clone())))
    }

    pub fn record(&mut self, notice: &Notice, written: &Written, now: Instant) {
        self.is_posting = false;
        self.backoff.note(written, now - self.started);
        if let Written::Failed(why) = written {
            let about = format!("{} {}, and will try again: {why}", notice.kind.name(), notice.key);
            tracing::warn!("cannot post an Event for {}", about.escape_debug());
        } else {
            self.unposted.retain(|it| it.digest != notice.digest);
            self.posted.insert(notice.digest);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use weir_model::{Key, Kind, Origin};

    use super::*;

    fn notice(number: u64) -> Notice {
        Notice {
            kind: Kind::CiliumNetworkPolicy,
            key: Key::new("shop", "web"),
            origin: Origin { api_version: "cilium.io/v2", uid: "1".into() },
            reason: "Test",
            message: String::new(),
            digest: digest(&number.to_string()),
        }
    }

    /// The second and the digest of each request that node `number` makes in a day.
    fn day(number: usize, nodes: usize, policies: u64, outcome: &Written) -> Vec<(u64, u64)> {
        let began = Instant::now();
        let rng = Rng::with_seed(number as u64);
        let mut node = Notices::new(format!("node-{number}").into(), rng, began);
        let (mut time, mut posts) = (Duration::ZERO, Vec::new());
        node.want((0..policies).map(notice), nodes);
        while let Some(effect) = node.next(began + time).filter(|_| time.as_secs() < 86_400) {
            if let Effect::SetTimer(_, delay) = effect {
                time += delay;
            } else if let Effect::PostNotice(it) = effect {
                posts.push((time.as_secs(), it.digest));
                node.record(&it, outcome, began + time);
                node.want((0..policies).map(notice), nodes);
            }
        }
        posts
    }

    #[test]
    fn a_few_nodes_speak_for_each_policy_however_many_there_are() {
        for nodes in [1, 3, 5000] {
            let (mut by_policy, mut by_second) = (BTreeMap::new(), BTreeMap::new());
            for (second, digest) in (0..nodes).flat_map(|it| day(it, nodes, 50, &Written::Done)) {
                *by_policy.entry(digest).or_insert(0) += 1;
                *by_second.entry(second).or_insert(0) += 1;
            }
            assert_eq!(by_policy.len(), 50, "{nodes} nodes");
            assert!(by_policy.values().all(|&posts| posts <= nodes.min(40)), "{by_policy:?}");
            assert!(by_second.values().all(|&posts| posts <= 20), "{by_second:?}");
        }
    }

    #[test]
    fn a_node_that_is_refused_tries_again_every_ten_minutes() {
        let posts = day(0, 1, 50, &Written::Failed("forbidden".into()));
        assert!((140..150).contains(&posts.len()), "{}", posts.len());
    }
}
