//! Notices that the rules have changed.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use netlink_sys::Socket;

/// Tells when to [`read`](crate::read) again. Make it before the first read, so that nothing is missed.
///
/// Its descriptor is readable after a change to nftables. iptables-legacy announces nothing, so
/// [`Self::has_changed`] must also be called on a timer.
pub struct Watcher {
    socket: Socket,
}

impl Watcher {
    pub fn new() -> io::Result<Self> {
        let mut socket = Socket::new(libc::NETLINK_NETFILTER as isize)?;
        socket.bind_auto()?;
        socket.add_membership(libc::NFNLGRP_NFTABLES as u32)?;
        socket.set_non_blocking(true)?;
        Ok(Self { socket })
    }

    /// Whether any rule may have changed since the last call. It never blocks, and leaves the
    /// descriptor with nothing to read.
    pub fn has_changed(&mut self) -> bool {
        let mut changed = false;
        loop {
            match self.socket.recv(&mut Vec::new(), 0) {
                Ok(_) => changed = true,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => changed = true,
                Err(error) => return changed || error.kind() != io::ErrorKind::WouldBlock,
            }
        }
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for Watcher {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
