//! How a node spaces its writes to the API server, when every node has the same to say.

use std::time::Duration;

use fastrand::Rng;
use weir_input::cluster::Written;

const LONGEST_PAUSE: Duration = Duration::from_secs(10 * 60);

/// The pause after writes that failed. Its times count from any fixed moment.
#[derive(Default)]
pub struct Backoff {
    pub pause: Duration,
    pub until: Duration,
}

impl Backoff {
    pub fn note(&mut self, written: &Written, now: Duration) {
        self.pause = match written {
            Written::Failed(_) => (self.pause * 4).clamp(Duration::from_secs(5), LONGEST_PAUSE),
            Written::Done | Written::Overtaken => Duration::ZERO,
        };
        self.until = now + self.pause;
    }
}

/// No node can see that another has posted an Event, so those that try are spread out evenly.
pub fn event_delay(rng: &mut Rng, nodes: u32) -> Duration {
    Duration::from_millis(500) + (Duration::from_millis(100) * nodes).mul_f64(rng.f64())
}

/// FNV-1a, because nodes that run different releases must agree.
pub fn digest(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}
