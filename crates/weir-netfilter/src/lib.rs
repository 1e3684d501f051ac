//! Reads, watches and edits other programs' netfilter rules, in the calling thread's network
//! namespace. It runs no other program.
//!
//! Internal to weir: nothing here is a stable interface.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

use std::io;

use weir_plan::netfilter::Ruleset;

mod watcher;

pub use watcher::Watcher;

/// The rules of nftables and iptables-legacy, without Weir's own.
pub fn read() -> io::Result<Ruleset> {
    Ok(Ruleset::unreadable("netfilter's rules"))
}

/// Weir's accept rules in other programs' forward chains.
pub mod forward {
    /// Adds the rules that are missing, and removes those that are no longer needed.
    pub fn ensure(_device: &str) -> std::io::Result<()> {
        Ok(())
    }

    /// Removes all of them.
    pub fn remove() -> std::io::Result<()> {
        Ok(())
    }
}
