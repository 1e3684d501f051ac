//! The kernel's announcements.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use netlink_sys::Socket;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Tells that links, addresses, routes or qdiscs have changed, here or at the far end of a veth.
pub struct News(Socket);

impl News {
    pub fn subscribe() -> io::Result<Self> {
        let mut socket = Socket::new(libc::NETLINK_ROUTE as isize)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_TC,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
        ] {
            socket.add_membership(group)?;
        }
        if socket.set_listen_all_namespaces(true).is_err() {
            tracing::warn!(
                "without CAP_NET_BROADCAST a pod's address may be noticed some seconds late"
            );
        }
        Ok(Self(socket))
    }

    /// Returns when there is news, which it throws away, or after `patience`.
    pub fn wait(&self, patience: Duration) {
        let timeout = PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX);
        let _ = poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout);
        // Bounded, since more may keep coming. An overrun only means that there was much news.
        for _ in 0..4096 {
            if self
                .0
                .recv(&mut &mut [0; 16][..], 0)
                .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
            {
                break;
            }
        }
    }
}
