//! Finds the id by which the node's veths name a sandbox's network namespace.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use weir_netlink::Netlink;

const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;

/// The kernel gives a namespace its id when it announces the first link that leads there.
pub fn id(path: &Path) -> io::Result<Option<u32>> {
    let namespace = File::open(path)?;
    let asked = [(NETNSA_FD, namespace.as_raw_fd().cast_unsigned())];
    let answer = Netlink::open(libc::NETLINK_ROUTE)?.get(libc::RTM_GETNSID, &[0; 4], &asked)?;
    Ok(answer.attributes().number(NETNSA_NSID).filter(|id| id.cast_signed() >= 0))
}
