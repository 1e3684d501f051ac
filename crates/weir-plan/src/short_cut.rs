//! Where skipping the node's stack is proved to change nothing but speed.

use std::fmt;

/// The operator's choice of `--short-cut`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ShortCut {
    /// Wherever nothing blocks it.
    #[default]
    On,
    Off,
    /// Past netfilter too, but never past a tunnel, IPsec or a routing rule.
    Always,
}

/// One reason why a device's packets must go through the node's stack.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Blocker {
    SwitchedOff,
    Ipsec,
    Qdisc,
    /// A tc program or filter that is not weir's. Only the datapath can tell.
    OtherProgram,
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SwitchedOff => "--short-cut is off",
            Self::Ipsec => "the node has IPsec policies",
            Self::Qdisc => "the device has a qdisc",
            Self::OtherProgram => "the device has another's tc program or filter",
        })
    }
}
