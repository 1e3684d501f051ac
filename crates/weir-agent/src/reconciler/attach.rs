//! The agent's side of a CNI ADD: binds a new veth to its pod, and replies `Ready` only once the
//! kernel enforces that pod's policy. The plugin decides how long to wait, and then hangs up.

use std::borrow::Cow;
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use weir_model::{Key, Uid};
use weir_plan::{Attachment, Device, IfIndex, Role};

use super::messages::{Effect, Now, Reply, Timer};
use super::state::{API_SERVER, Barrier, State};
use crate::api::cni::Progress::{self, Ready, Refused, Waiting};
use crate::api::cni::Sandbox;
use crate::api::request::line;

const RESCAN_AFTER: Duration = Duration::from_millis(10);

/// The plugin's calls that have no final reply yet.
#[derive(Default)]
pub struct CniHandler {
    calls: Vec<Call>,
    /// A scan is running, or a failed one waits for its retry. Pods that start together share one.
    is_scanning: bool,
}

struct Call {
    sandbox: Sandbox,
    reply: Reply,
    /// The veth was made before this, so a scan that began later shows it.
    received: Instant,
    stage: Stage,
    last_sent: Option<Progress>,
}

#[derive(Clone, Copy)]
enum Stage {
    /// It waits for the scan, or for whatever its last reply named.
    Blocked,
    /// It waits until the plan has all that is known, since only then can the pod be checked.
    Planning(Barrier),
    /// The pod has passed the check. It waits until the datapath has the pod's policy.
    Writing(Barrier),
}

impl CniHandler {
    pub fn add(&mut self, sandbox: Sandbox, reply: Reply, now: Now) {
        let (received, stage) = (now.instant, Stage::Blocked);
        self.calls.push(Call { sandbox, reply, received, stage, last_sent: None });
    }

    /// Starts a scan of the links, if a call needs one and none is running.
    pub fn scan(&mut self, state: &State) -> Option<Effect> {
        let is_needed = self.calls.iter().any(|call| !state.has_scanned_since(call.received));
        let starts = is_needed && !self.is_scanning;
        self.is_scanning |= starts;
        starts.then_some(Effect::ScanLinks)
    }

    pub fn scan_finished(&mut self) {
        self.is_scanning = false;
    }

    pub fn scan_failed(&mut self, state: &State, error: &io::Error) -> Vec<Effect> {
        let progress = Waiting(format!("the agent cannot list the node's devices: {error}"));
        let unscanned = self.calls.iter_mut().filter(|it| !state.has_scanned_since(it.received));
        let mut effects = Vec::from_iter(unscanned.filter_map(|it| it.send(progress.clone())));
        self.calls.retain(Call::is_open);
        effects.push(Effect::SetTimer(Timer::Rescan, RESCAN_AFTER));
        effects
    }

    /// Takes each call as far as it can go after a sync, and returns the replies.
    pub fn advance(&mut self, state: &mut State, now: Now) -> Result<Vec<Effect>> {
        let mut replies = Vec::new();
        for call in self.calls.iter_mut().filter(|call| call.is_open()) {
            replies.extend(call.advance(state, now)?.and_then(|progress| call.send(progress)));
        }
        self.calls.retain(Call::is_open);
        Ok(replies)
    }

    /// Whether a call needs another sync, even if no input comes.
    pub fn awaits_sync(&self) -> bool {
        self.calls.iter().any(|call| !matches!(call.stage, Stage::Blocked))
    }
}

impl Call {
    fn is_open(&self) -> bool {
        matches!(self.last_sent, None | Some(Waiting(_))) && !self.reply.is_closed()
    }

    /// `None` while it waits for a scan or a sync.
    fn advance(&mut self, state: &mut State, now: Now) -> Result<Option<Progress>> {
        if !state.has_scanned_since(self.received) {
            return Ok(None);
        }
        loop {
            self.stage = match self.stage {
                Stage::Blocked => Stage::Planning(state.barrier(false)),
                Stage::Planning(it) | Stage::Writing(it) if !state.has_passed(it) => {
                    return Ok(None);
                }
                Stage::Planning(_) => {
                    match (check(state, &self.sandbox, now)?, &self.sandbox.pod) {
                        (Ready, Some(pod)) => {
                            let is_queued =
                                state.planner.hurry(&Key::new(&pod.namespace, &pod.name));
                            Stage::Writing(state.barrier(is_queued))
                        }
                        (progress, _) => {
                            self.stage = Stage::Blocked;
                            return Ok(Some(progress));
                        }
                    }
                }
                // The writes may have failed, so the pod is checked again.
                Stage::Writing(_) => {
                    self.stage = Stage::Blocked;
                    return check(state, &self.sandbox, now).map(Some);
                }
            };
        }
    }

    /// The reply, unless it would repeat the last one.
    fn send(&mut self, progress: Progress) -> Option<Effect> {
        // Policy does not apply to a container that is no pod, so nothing holds it back.
        let progress = if self.sandbox.pod.is_none() { Ready } else { progress };
        let is_new = self.last_sent.as_ref() != Some(&progress);
        let progress = self.last_sent.insert(progress);
        is_new.then(|| Effect::Reply(self.reply.clone(), line(progress)))
    }
}

/// Binds the sandbox's veths to its pod, syncs if that is new, and says what the pod still lacks.
fn check(state: &mut State, sandbox: &Sandbox, now: Now) -> Result<Progress> {
    if !state.is_running() {
        // Only policy is worth making a pod wait for the API server.
        let cause = "the agent has not yet listed the cluster";
        return Ok(if state.enforces_policy() { waiting(state, cause) } else { Ready });
    }
    let Some(pod) = sandbox.pod.as_ref().filter(|_| state.enforces_policy()) else {
        return Ok(Ready);
    };
    let veths = veths_of(&state.facts.devices, sandbox);
    if veths.is_empty() {
        let help = "weir must follow a plugin that makes one, such as ptp or bridge";
        return Ok(Refused(format!("the node has no veth for it; {help}")));
    }
    let attachment = Attachment {
        container: sandbox.container.clone(),
        pod: Key::new(&pod.namespace, &pod.name),
        uid: pod.uid.as_deref().map(Uid::of),
        addresses: Vec::new(),
    };
    let mut is_new = false;
    for (veth, addresses) in &veths {
        if let Some(why) = state.datapath.why_unserved(*veth) {
            return Ok(Refused(why));
        }
        match state.planner.attachments().get(veth) {
            Some(known) if known.container != attachment.container => {
                return Ok(Refused(format!("its veth is that of container {}", known.container)));
            }
            // At a later call the pod has run, and may have given itself any address.
            Some(known) if (&known.pod, known.uid) == (&attachment.pod, attachment.uid) => {}
            // This closes the veth until the pod's object comes.
            _ => {
                state.planner.attach(
                    *veth,
                    Attachment { addresses: addresses.clone(), ..attachment.clone() },
                );
                is_new = true;
            }
        }
    }
    if is_new {
        state.sync(now)?;
    }
    let obstacle = veths.iter().find_map(|(veth, _)| obstacle(state, *veth, &attachment));
    Ok(obstacle.map_or(Ready, |cause| waiting(state, &cause)))
}

/// Every veth that leads into the sandbox, with its addresses. A CNI result may not name them all.
fn veths_of(devices: &[Device], sandbox: &Sandbox) -> Vec<(IfIndex, Vec<IpAddr>)> {
    let all = devices.iter().filter_map(|device| match &device.role {
        Role::Pod { addresses, netns, .. } => Some((device.index, *netns, addresses)),
        _ => None,
    });
    // Of two veths with one address the newer has it, and it comes later.
    let by_address = all.clone().rfind(|it| it.2.iter().any(|ip| sandbox.addresses.contains(ip)));
    let netns = sandbox.netns.or(by_address.map(|it| it.1));
    let ours = all.filter(|it| Some(it.1) == netns);
    let mut veths = Vec::from_iter(ours.map(|(veth, _, addresses)| (veth, addresses.clone())));
    // An address may also be on another device of the pod's, behind its first veth.
    let is_elsewhere = |ip: &&IpAddr| !veths.iter().any(|it| it.1.contains(ip));
    let elsewhere = Vec::from_iter(sandbox.addresses.iter().filter(is_elsewhere));
    veths.first_mut().into_iter().for_each(|first| first.1.extend(elsewhere.iter().copied()));
    veths
}

/// Why the kernel does not yet enforce the pod's whole policy on the veth.
fn obstacle(state: &State, veth: IfIndex, attachment: &Attachment) -> Option<String> {
    let Some(pod) = attachment.find(&state.cluster) else {
        return Some(match state.cluster.pod(&attachment.pod) {
            Some(_) => "the agent knows only a pod of that name with another uid".into(),
            None => {
                format!("the agent has not heard of the pod on node {}", state.config.node_name)
            }
        });
    };
    if state.planner.pod_behind(veth) != Some(&pod.key) {
        return Some(format!(
            "the cluster does not have it running on node {}",
            state.config.node_name
        ));
    }
    // It comes by another watch, and its labels decide which policies select the pod.
    if matches!(state.cluster.namespace(&pod.key.namespace), Cow::Owned(_)) {
        return Some("the agent has not heard of its Namespace".into());
    }
    // So do those of its account.
    let account = Key::new(pod.key.namespace.clone(), pod.account().clone());
    if state.all_accounts
        && state.cluster.account(&account).is_none()
        && state.may_select_by_account(pod)
    {
        return Some("the agent has not heard of its ServiceAccount".into());
    }
    if state.awaits_referents {
        return Some("the agent is still listing objects that a policy refers to".into());
    }
    if state.is_catching_up(pod) {
        return Some("the agent is still listing other nodes' pods, which its policy needs".into());
    }
    state.datapath.errors().into_iter().find(|error| error.may_leave_open).map(|it| it.message)
}

fn waiting(state: &State, cause: &str) -> Progress {
    Waiting(match state.problems.about(API_SERVER) {
        Some(problem) => format!("{cause}: {}", problem.replace('\n', "; ")),
        None => cause.into(),
    })
}
