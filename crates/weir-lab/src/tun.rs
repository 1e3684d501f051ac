//! A link with no Ethernet header: two tun devices, and a task that carries packets between them.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::netns::Netns;

/// The device lasts as long as the file is open.
pub fn create(netns: &Netns, name: &str) -> Result<File> {
    netns.enter(|| {
        let file = (File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK))
            .open("/dev/net/tun")
            .context("cannot open /dev/net/tun; run `modprobe tun`")?;
        // SAFETY: all zeroes is an empty request.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
            *slot = byte as libc::c_char;
        }
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
        // SAFETY: TUNSETIFF reads and writes one `ifreq`.
        nix::errno::Errno::result(unsafe {
            libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request)
        })?;
        Ok(file)
    })
}

pub async fn pump(a: File, b: File) -> io::Result<()> {
    // SAFETY: a `File` keeps its one descriptor open until it is dropped.
    let (a, b) = unsafe { (AsyncFd::register(a)?, AsyncFd::register(b)?) };
    tokio::try_join!(carry(&a, &b), carry(&b, &a)).map(drop)
}

async fn carry(from: &AsyncFd<File>, to: &AsyncFd<File>) -> io::Result<()> {
    let mut packet = vec![0; 1 << 16];
    loop {
        let length = from.async_io(Interest::READABLE, |mut file| file.read(&mut packet)).await?;
        // A device that is down loses the packet, as a wire would.
        let _ = to.get_ref().write(&packet[..length]);
        tokio::task::coop::consume_budget().await;
    }
}
