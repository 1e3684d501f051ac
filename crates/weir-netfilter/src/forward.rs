//! Weir's accept rules in other programs' forward chains.
//!
//! An accept in one table does not undo a drop in another, so these cannot live in Weir's own.

use std::io;

use crate::{legacy, nftables};

/// Adds the rules that are missing, and removes those that are no longer needed.
///
/// `device` is the one through which the node's own packets reach Services. Every forward chain that
/// could drop accepts what comes from it or goes to it. Where iptables' FORWARD chain drops by
/// default, it also accepts what kube-proxy would have it accept.
pub fn ensure(device: &str) -> io::Result<()> {
    if !(1..libc::IFNAMSIZ).contains(&device.len()) || device.contains('\0') {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            format!("{device:?} is no device's name"),
        ));
    }
    reconcile(Some(device))
}

/// Removes all of them.
pub fn remove() -> io::Result<()> {
    reconcile(None)
}

fn reconcile(device: Option<&str>) -> io::Result<()> {
    // A failure in one backend is no reason to leave the other as it is.
    nftables::edit::reconcile(device).and(legacy::edit::reconcile(device))
}
