//! The tries of one flow: who sends them, and what comes back.

use std::net::{IpAddr, SocketAddr};

use nix::poll::PollFd;
use weir_model::{Portless, Protocol};

use super::outcome::{Outcome, Stragglers};
use crate::{Datagrams, Host, Report};

pub(super) enum Reply {
    Report(Report),
    Foreign,
    Rejected,
}

impl Reply {
    pub(super) fn of(bytes: &[u8]) -> Self {
        Report::parse(bytes).map_or(Self::Foreign, |(report, _)| Self::Report(report))
    }
}

/// The tries of one wave that have no answer yet.
pub(super) trait Tries {
    fn pending(&self) -> usize;
    fn waits(&self) -> Vec<PollFd<'_>>;
    /// Takes the answers that have come.
    fn collect(&mut self) -> Vec<Reply>;
    /// Sends again, where the kernel does not.
    fn repeat(&self);
    /// Whether a try is known to have got through, so that its answer must come.
    fn under_way(&self) -> bool {
        false
    }
}

pub(super) struct Prober<'a> {
    pub(super) host: &'a Host,
    pub(super) source: Option<IpAddr>,
    pub(super) witness: &'a Host,
    pub(super) switched: &'a [&'a Host],
    pub(super) control: Option<Datagrams>,
    pub(super) stragglers: Stragglers,
    pub(super) target: SocketAddr,
    pub(super) protocol: Protocol,
    /// What is sent in place of that, and the host that it is addressed to.
    pub(super) portless: Option<(Portless, &'a Host)>,
    pub(super) outcome: Outcome,
}
