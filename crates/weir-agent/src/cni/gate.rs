//! The agent's side: takes the runtime's word on a veth, and watches until its pod is guarded.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use weir_model::{Key, Uid};
use weir_plan::{Attachment, Device, Role};

use super::Progress::{self, Ready, Refused, Waiting};
use super::Sandbox;
use crate::agent::{Agent, Shared};
use crate::{control, node};

const LOOK_AGAIN: Duration = Duration::from_millis(10);

pub(crate) struct Gate {
    agent: Shared,
    /// Pods that start together share one scan.
    scanning: Mutex<()>,
}

impl Gate {
    pub fn new(agent: Shared) -> Self {
        Self { agent, scanning: Mutex::new(()) }
    }

    /// The plugin decides how long to wait, and ends this by hanging up.
    pub async fn hold(
        &self,
        sandbox: &Sandbox,
        plugin: &mut (impl AsyncWrite + Unpin),
    ) -> Result<()> {
        let (asked, mut told) = (Instant::now(), None);
        loop {
            let progress = match self.scan_since(asked).await {
                Ok(()) => advance(&mut self.agent.borrow_mut(), sandbox)?,
                Err(error) => Waiting(format!("the agent cannot list the node's devices: {error}")),
            };
            let progress = if sandbox.pod.is_none() { Ready } else { progress };
            if told.as_ref() != Some(&progress) {
                plugin.write_all(&control::line(&progress)).await?;
            }
            if !matches!(progress, Waiting(_)) {
                return Ok(());
            }
            told = Some(progress);
            tokio::time::sleep(LOOK_AGAIN).await;
        }
    }

    async fn scan_since(&self, time: Instant) -> Result<()> {
        let _turn = self.scanning.lock().await;
        if self.agent.borrow().node.snapshot.begun < Some(time) {
            let snapshot = spawn_blocking(node::scan).await??;
            let mut agent = self.agent.borrow_mut();
            agent.see_links(snapshot);
            // The first sync can fail, and so is left to the loop.
            if agent.is_running() {
                agent.sync()?;
            }
        }
        Ok(())
    }
}

fn advance(agent: &mut Agent, sandbox: &Sandbox) -> Result<Progress> {
    if !agent.is_running() {
        // Only policy is worth making a pod wait for the API server.
        let cause = "the agent has not yet listed the cluster";
        return Ok(if agent.policed { waiting(agent, cause) } else { Ready });
    }
    let Some(pod) = sandbox.pod.as_ref().filter(|_| agent.policed) else { return Ok(Ready) };
    let Some((veth, seen)) = find_veth(&agent.facts.devices, sandbox) else {
        return Ok(Refused(format!(
            "the node has no veth for it (prevResult names {:?}); weir must follow a plugin that \
             makes one, such as ptp or bridge",
            sandbox.interfaces
        )));
    };
    if let Some(why) = agent.datapath.why_unserved(veth) {
        return Ok(Refused(why));
    }
    let attachment = Attachment {
        container: sandbox.container.clone(),
        pod: Key::new(&pod.namespace, &pod.name),
        uid: pod.uid.as_deref().map(Uid::of),
        addresses: if sandbox.addresses.is_empty() { seen } else { &sandbox.addresses }.to_vec(),
    };
    match agent.planner.attachments().get(&veth) {
        Some(known) if known.container != attachment.container => {
            return Ok(Refused(format!("its veth is that of container {}", known.container)));
        }
        Some(known) if *known == attachment => {}
        // This closes the veth until the pod's object comes.
        _ => {
            agent.planner.attach(veth, attachment.clone());
            agent.sync()?;
        }
    }
    Ok(obstacle(agent, veth, &attachment).map_or(Ready, |cause| waiting(agent, &cause)))
}

/// Its index, and the addresses at its far end.
fn find_veth<'a>(
    devices: &'a [Device],
    sandbox: &Sandbox,
) -> Option<(u32, &'a [std::net::IpAddr])> {
    // Of two veths with one address the newer has it, and it comes later.
    devices.iter().rev().find_map(|device| {
        let Role::Pod { addresses, .. } = &device.role else { return None };
        let is_it = match sandbox.interfaces.is_empty() {
            true => addresses.iter().any(|address| sandbox.addresses.contains(address)),
            false => sandbox.interfaces.contains(&device.name),
        };
        is_it.then_some((device.index, addresses.as_slice()))
    })
}

/// Why the kernel does not yet judge the veth by its pod's whole policy.
fn obstacle(agent: &Agent, veth: u32, attachment: &Attachment) -> Option<String> {
    let Some(pod) = attachment.find(&agent.cluster) else {
        return Some(match agent.cluster.pod(&attachment.pod) {
            Some(_) => "the agent knows only a pod of that name with another uid".into(),
            None => format!("the agent has not heard of the pod on node {}", agent.node_name),
        });
    };
    if agent.planner.pod_behind(veth) != Some(&pod.key) {
        return Some(format!("the cluster does not have it running on node {}", agent.node_name));
    }
    // It comes by another watch, and its labels decide which policies select the pod.
    if matches!(agent.cluster.namespace(&pod.key.namespace), Cow::Owned(_)) {
        return Some("the agent has not heard of its Namespace".into());
    }
    if agent.is_catching_up(pod) {
        return Some("the agent is still listing other nodes' pods, which its policy needs".into());
    }
    if agent.planner.is_behind() {
        return Some("the agent is still compiling a large change of policy".into());
    }
    agent.datapath.faults().into_iter().find(|fault| fault.may_leave_open).map(|it| it.message)
}

fn waiting(agent: &Agent, cause: &str) -> Progress {
    Waiting(match agent.problems.about("the API server") {
        Some(problem) => format!("{cause}: {}", problem.replace('\n', "; ")),
        None => cause.into(),
    })
}
