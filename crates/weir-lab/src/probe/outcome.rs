//! What the tries of one flow came to.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use weir_model::Verdict;

use crate::Report;

/// The outcome of many tries of one flow.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outcome {
    /// One for each try that a server of the lab answered.
    pub reports: Vec<Report>,
    /// Tries that something else answered, such as the agent on its health port.
    pub foreign: usize,
    pub rejected: usize,
    pub silent: usize,
    /// Whether the target has session affinity, so that one client sees only one of its backends.
    pub sticky: bool,
}

impl Outcome {
    pub fn verdict(&self) -> Verdict {
        match (self.reports.len() + self.foreign, self.rejected, self.silent) {
            (_, 0, 0) => Verdict::Allow,
            (0, _, 0) => Verdict::Reject,
            (0, 0, _) => Verdict::Drop,
            _ => Verdict::Partial,
        }
    }

    /// The tries of two flows as those of one.
    pub fn and(mut self, other: Self) -> Self {
        self.reports.extend(other.reports);
        self.foreign += other.foreign;
        self.rejected += other.rejected;
        self.silent += other.silent;
        self.sticky |= other.sticky;
        self
    }

    /// The addresses on which servers were reached.
    pub fn addresses(&self) -> BTreeSet<SocketAddr> {
        self.reports.iter().map(|report| report.local).collect()
    }

    /// The names of the hosts that answered.
    pub fn hosts(&self) -> BTreeSet<&str> {
        self.reports.iter().map(|report| report.host.as_str()).collect()
    }

    pub(super) fn heard(&self) -> bool {
        self.reports.len() + self.foreign + self.rejected > 0
    }
}

/// The treatment of a try that gets no reply while others do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stragglers {
    /// It is sent again for a while, as a client would.
    Repeated,
    /// It counts as silent. A denied packet leaves no trace, so its repeat could pick another backend.
    GivenUp,
}
