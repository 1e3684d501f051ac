//! The steps of the chart's containers, whose image has no shell. They change with the chart.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use weir_agent::cni::install;
use weir_agent::control;
use weir_input::live;

use crate::args::RunDirArgs;
use crate::output::{self, clean};

#[derive(clap::Subcommand)]
pub enum Step {
    /// Do what the agent lacks the rights for
    Prepare {
        /// Mount a bpffs for this pin folder, if there is none
        #[arg(long, value_name = "DIR")]
        mount_for: Option<PathBuf>,
        /// Copy the CNI plugin here
        #[arg(long, value_name = "DIR")]
        install_in: Option<PathBuf>,
        /// Take the CNI plugin out of the chain that is configured here
        #[arg(long, value_name = "DIR")]
        unchain_in: Option<PathBuf>,
    },
    /// Succeed if the agent is ready
    Ready(RunDirArgs),
    /// Wait for SIGTERM
    Idle,
    /// Wait until a DaemonSet is ready on every node
    Await { namespace: String, name: String },
}

pub fn run(step: &Step) -> Result<ExitCode> {
    match step {
        Step::Prepare { mount_for, install_in, unchain_in } => {
            if let Some(pin_dir) = mount_for
                && let Some(at) = weir_ebpf::mount_bpffs(pin_dir)?
            {
                output::print(&format!("Mounted a bpffs at {}.\n", clean(at.display())))?;
            }
            install_in.as_deref().map(install::install_plugin).transpose()?;
            unchain_in.as_deref().map(install::remove_config).transpose()?;
        }
        Step::Ready(run) => {
            let status = control::status(&run.run_dir, false)?;
            if !status.ready {
                // The kubelet puts this in the pod's events.
                let cause = status.problems.first().map_or("it is starting", |it| &it.message);
                output::print(&format!("not ready: {}\n", clean(cause.replace('\n', "; "))))?;
                return Ok(ExitCode::FAILURE);
            }
        }
        Step::Idle => {
            // A container's first process ignores a signal that it does not wait for.
            let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
            signals.thread_block()?;
            signals.wait()?;
        }
        Step::Await { namespace, name } => loop {
            let path = format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}");
            let progress = match live::object(&live::Connection::default(), &path) {
                Ok(set) => {
                    let [ready, all] = ["numberReady", "desiredNumberScheduled"]
                        .map(|field| &set["status"][field]);
                    let seen = set["status"]["observedGeneration"] == set["metadata"]["generation"];
                    if seen && ready.is_number() && ready == all {
                        break;
                    }
                    format!("{ready} of {all} nodes are done")
                }
                Err(problem) => problem.message,
            };
            output::print(&(clean(progress) + "\n"))?;
            std::thread::sleep(Duration::from_secs(1));
        },
    }
    Ok(ExitCode::SUCCESS)
}
