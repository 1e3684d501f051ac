//! What the CNI plugin asks of the agent: to say when a new pod's policy is in the kernel.

pub mod call;
mod gate;
pub mod install;
pub mod netns;

use std::io::{BufRead, BufReader, ErrorKind};
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub(crate) use self::gate::Gate;
use crate::control::{self, Request};

/// Those of the specification that the plugin speaks, in order. Results have had one shape since the first.
pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
const RETRY: Duration = Duration::from_millis(50);

/// A container's network, as the plugins before weir have made it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sandbox {
    pub container: String,
    /// `None` if it is not Kubernetes that runs it.
    pub pod: Option<PodName>,
    pub addresses: Vec<IpAddr>,
    /// The id that its network namespace has on the node. One with no veth there may have none.
    pub netns: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodName {
    pub namespace: String,
    pub name: String,
    pub uid: Option<String>,
}

/// The agent sends one whenever it changes. Only `Waiting` is followed by another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Progress {
    Ready,
    Waiting(String),
    /// No wait would help.
    Refused(String),
}

/// Asks until the agent is done or `patience` is spent, through the agent's start or restart.
pub fn guard(run_dir: &Path, sandbox: &Sandbox, patience: Duration) -> Progress {
    let deadline = Instant::now() + patience;
    loop {
        match ask(run_dir, sandbox, deadline) {
            // Policy has nothing to say of a container that is no pod.
            Progress::Waiting(_) if sandbox.pod.is_none() => return Progress::Ready,
            Progress::Waiting(_) if Instant::now() + 4 * RETRY < deadline => {
                std::thread::sleep(RETRY)
            }
            progress => return progress,
        }
    }
}

fn ask(run_dir: &Path, sandbox: &Sandbox, deadline: Instant) -> Progress {
    // A socket takes a timeout of zero for none.
    let left = || deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
    let mut stream = match control::send(run_dir, &Request::Guard(sandbox.clone()), left()) {
        Ok(stream) => BufReader::new(stream),
        Err(error) => return Progress::Waiting(error.to_string()),
    };
    let mut last = Progress::Waiting("the agent took the call but has not answered".into());
    while matches!(last, Progress::Waiting(_)) {
        let mut line = String::new();
        let read = stream.get_ref().set_read_timeout(Some(left()));
        match (read.and_then(|()| stream.read_line(&mut line)), serde_json::from_str(&line)) {
            (Ok(_), Ok(progress)) => last = progress,
            (Err(error), _) if error.kind() == ErrorKind::WouldBlock => break,
            _ => return Progress::Waiting("the agent hung up; see its log".into()),
        }
    }
    last
}
