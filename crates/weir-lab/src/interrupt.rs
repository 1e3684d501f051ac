//! Turns the signals that would end the process into errors, so that a lab is gone before it exits.
#![allow(unsafe_code)]

use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

static RECEIVED: AtomicI32 = AtomicI32::new(0);
static KEYS_ARE_THE_COMMANDS: AtomicBool = AtomicBool::new(false);

extern "C" fn note(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t` to a handler installed with SA_SIGINFO.
    let typed = unsafe { (*info).si_code } == libc::SI_KERNEL && signal != libc::SIGHUP;
    if !(typed && KEYS_ARE_THE_COMMANDS.load(Relaxed)) {
        RECEIVED.store(signal, Relaxed);
    }
}

/// From now on, a lab's waits fail once such a signal has come.
pub fn catch() -> Result<()> {
    let action = SigAction::new(SigHandler::SigAction(note), SaFlags::SA_RESTART, SigSet::empty());
    for signal in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM] {
        // SAFETY: the handler touches only atomics.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

/// The number of the signal that has come, if one has.
pub fn received() -> Option<i32> {
    Some(RECEIVED.load(Relaxed)).filter(|&signal| signal != 0)
}

pub(crate) fn check() -> Result<()> {
    ensure!(received().is_none(), "interrupted");
    Ok(())
}

/// Runs `command` to its end. A Ctrl-C at the terminal reaches it too, and is for it to answer.
pub fn foreground(mut command: Command) -> Result<ExitStatus> {
    check()?;
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    KEYS_ARE_THE_COMMANDS.store(true, Relaxed);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        check()?;
        std::thread::sleep(Duration::from_millis(20));
    }
}
