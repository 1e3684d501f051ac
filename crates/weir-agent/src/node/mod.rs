//! Finds the node's addresses, its uplinks and its pods' veths, as they come and go.

mod marks;
mod netlink;
mod ownership;
mod roles;
mod scan;

use std::io;
use std::time::{Duration, Instant};

use tokio::sync::watch;

pub use marks::marks;
pub use ownership::ownership;
pub use roles::facts;
pub use scan::{Snapshot, scan};

/// The kernel announces all that matters here but another program's arrival on a veth.
const LOOK_AGAIN: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(100);

/// Scans now, and then on a thread of its own whenever something has changed.
pub fn watch() -> io::Result<watch::Receiver<Snapshot>> {
    // Listening first means that no change falls between the scan and the wait.
    let news = netlink::News::subscribe()?;
    let (sender, receiver) = watch::channel(scan::scan()?);
    std::thread::Builder::new().name("devices".into()).spawn(move || {
        let mut patience = LOOK_AGAIN;
        loop {
            news.wait(patience);
            let started = Instant::now();
            match scan::scan() {
                Ok(snapshot) => {
                    if sender.send(snapshot).is_err() {
                        return;
                    }
                    patience = LOOK_AGAIN;
                }
                Err(error) => {
                    tracing::warn!("cannot list the node's devices: {error}");
                    patience = RETRY;
                }
            }
            // A pod can cause events as fast as it likes, but not keep a core busy by that.
            std::thread::sleep(started.elapsed());
        }
    })?;
    Ok(receiver)
}
