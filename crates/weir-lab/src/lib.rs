//! A sealed cluster of network namespaces, and probes that send real packets through it.
//!
//! Internal to weir: nothing here is a stable interface.
//!
//! ```text
//!  outside address ──┐            ┌── node ── pods
//!  spare host ───────┼── router ──┼── node ── pods
//!  the world ────────┘            └── ...
//! ```
//!
//! The world holds every address that nobody else does. No link leads to the machine's own network.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod agent;
mod client;
mod firewall;
mod host;
mod hosts;
pub mod interrupt;
mod lab;
mod layout;
mod metadata;
mod netns;
mod network;
mod options;
mod preflight;
mod presets;
mod probe;
mod report;
mod sandbox;
mod sctp;
mod server;
mod switch;
mod tool;
mod tun;
mod wire;
mod wiring;

pub use agent::{Agent, AgentCommand};
pub use client::{Connection, Datagrams, HttpResponse};
pub use host::Host;
pub use lab::Lab;
pub use options::{Between, Dnat, HostPort, Options, PodWiring};
pub use preflight::preflight;
pub use presets::{Iptables, Preset, flannel_rules};
pub use probe::{Outcome, Stragglers};
pub use report::Report;
pub use server::Listener;
pub use switch::{BRIDGE, Switch};
pub use wire::Tap;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// How long to wait for something that must happen. Only a failure takes this long.
pub const TIMEOUT: Duration = Duration::from_secs(20);

/// Calls `check` until it gives a value, or fails after [`TIMEOUT`].
pub fn wait_for<T>(
    what: &str,
    mut check: impl FnMut() -> anyhow::Result<Option<T>>,
) -> anyhow::Result<T> {
    let start = Instant::now();
    loop {
        interrupt::check()?;
        if let Some(value) = check()? {
            return Ok(value);
        }
        anyhow::ensure!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A test that fails while it holds a lock must still be able to take its lab down.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on all items at once, each on a thread of its own.
fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> anyhow::Result<T> + Sync,
) -> anyhow::Result<Vec<T>> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
