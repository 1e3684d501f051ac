//! Tries of ICMP and other protocols without ports. Few of those get a reply, so each is watched
//! for at the host that it is addressed to.

use std::collections::BTreeSet;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use etherparse::checksum::Sum16BitWords;
use nix::poll::{PollFd, PollFlags};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::Type;
use weir_model::{Family, Portless};

use super::tries::{Prober, Reply, Tries};
use crate::host::domain;
use crate::wire::raw_payload;
use crate::{Host, Report};

/// The length of an ICMP header. Other protocols get the same, with zeros for type and code.
const HEADER: usize = 8;

/// A wave of tries, each one packet with a number of its own.
pub struct Messages {
    portless: Portless,
    target: SocketAddr,
    /// What follows the header. Raw sockets see each other's packets, and this tells them apart.
    mark: String,
    receiver: String,
    /// Raw sockets, in the only standard type that has `recv_from`.
    out: UdpSocket,
    arrivals: UdpSocket,
    pending: BTreeSet<u16>,
}

impl Messages {
    pub fn start(
        prober: &Prober,
        portless: Portless,
        receiver: &Host,
        count: usize,
    ) -> Result<Self> {
        let (target, protocol) = (prober.target, portless.protocol.into());
        let arrivals =
            receiver.socket(domain(Family::of(target.ip())), Type::RAW.nonblocking(), protocol);
        let arrivals = arrivals.with_context(|| format!("the lab cannot send {portless}"))?;
        setsockopt(&arrivals, sockopt::RcvBufForce, &(8 << 20))?;
        let tries = Self {
            portless,
            target,
            mark: format!("a try of {} to {target}", prober.host.netns_path()),
            receiver: receiver.name.clone(),
            out: prober.sockets(Type::RAW, protocol, 1)?.remove(0).into(),
            arrivals: arrivals.into(),
            pending: (0..count).map(|_| prober.host.netns.fresh_port()).collect(),
        };
        tries.repeat();
        Ok(tries)
    }

    /// `number` stands where an echo has its identifier.
    fn message(&self, number: u16) -> Vec<u8> {
        let (Portless { icmp_type, code, .. }, [high, low]) = (self.portless, number.to_be_bytes());
        let mut bytes = [&[icmp_type, code, 0, 0, high, low, 0, 0], self.mark.as_bytes()].concat();
        // The kernel puts in ICMPv6's own.
        let checksum = Sum16BitWords::new().add_slice(&bytes).ones_complement();
        bytes[2..4].copy_from_slice(&checksum.to_ne_bytes());
        bytes
    }

    fn number_of(&self, packet: &[u8]) -> Option<u16> {
        let payload = raw_payload(packet, Family::of(self.target.ip()))?;
        let (&[icmp_type, code, _, _, high, low, ..], mark) =
            payload.split_first_chunk::<HEADER>()?;
        let is_ours = (icmp_type, code) == (self.portless.icmp_type, self.portless.code)
            && mark == self.mark.as_bytes();
        is_ours.then_some(u16::from_be_bytes([high, low]))
    }
}

impl Tries for Messages {
    fn pending(&self) -> usize {
        self.pending.len()
    }

    fn waits(&self) -> Vec<PollFd<'_>> {
        vec![PollFd::new(self.arrivals.as_fd(), PollFlags::POLLIN)]
    }

    fn collect(&mut self) -> Vec<Reply> {
        let (mut packet, mut replies) = ([0; 2048], Vec::new());
        while let Ok((length, peer)) = self.arrivals.recv_from(&mut packet) {
            if self.number_of(&packet[..length]).is_some_and(|it| self.pending.remove(&it)) {
                let host = self.receiver.clone();
                replies.push(Reply::Report(Report { host, local: self.target, peer }));
            }
        }
        replies
    }

    fn repeat(&self) {
        for &number in &self.pending {
            // A packet that the client's own node refuses to send is dropped.
            let _ = self.out.send_to(&self.message(number), SocketAddr::new(self.target.ip(), 0));
        }
    }
}
