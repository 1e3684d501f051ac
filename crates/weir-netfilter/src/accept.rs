//! Weir's accept rules in other programs' prerouting, forward and input chains.
//!
//! An accept in one table does not undo a drop in another, so these cannot live in Weir's own.

use std::io;

pub use crate::layout::Wanted;
use crate::{legacy, nftables};

/// Adds the rules that are missing, and removes those that are no longer needed.
///
/// Every forward chain that could drop accepts what comes from the device or goes to it, and such a
/// prerouting chain what comes from it. Where
/// iptables' FORWARD and INPUT chains drop by default, they also accept what kube-proxy would have
/// them accept.
pub fn ensure(wanted: Wanted) -> io::Result<()> {
    let device = wanted.device;
    if !(1..libc::IFNAMSIZ).contains(&device.len()) || device.contains('\0') {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            format!("{device:?} is no device's name"),
        ));
    }
    reconcile(Some(wanted))
}

/// Removes all of them.
pub fn remove() -> io::Result<()> {
    reconcile(None)
}

fn reconcile(wanted: Option<Wanted>) -> io::Result<()> {
    // A failure in one backend is no reason to leave the other as it is.
    nftables::edit::reconcile(wanted).and(legacy::edit::reconcile(wanted))
}
