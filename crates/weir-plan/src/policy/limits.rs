//! The limits on policy, and what is said of one that exceeds them.

use std::fmt;

use weir_model::PolicyId;

/// The most rules, and the most blocks, of one pod in one direction.
pub const MAX_ENTRIES: usize = 32_768;

/// The most blocks of one pod in one direction if its rules name network sets or CIDR groups, which
/// may hold a whole feed of addresses.
pub(super) const MAX_SET_BLOCKS: usize = 4 * MAX_ENTRIES;

/// The most peers and ports of one pod in one direction, as they are written.
pub const MAX_WRITTEN: usize = 2 * MAX_ENTRIES;

/// The most sets of peers that one namespace's policies may tell apart. Each is an identity, which
/// every endpoint policy must be asked about.
pub(super) const MAX_SETS: usize = 6144;

/// The most of those that are selectors with which every pod of the cluster must be compared.
pub(super) const MAX_WIDE_SELECTORS: usize = 256;

/// The most steps that flattening one endpoint policy may take at a time. One is some tens of
/// nanoseconds.
pub const MAX_WORK: usize = 1 << 20;

/// The identity of each CIDR lists the peers that hold it. This bounds those lists together.
pub(super) const MAX_OVERLAPS: usize = 1 << 20;

/// The number of entries that the datapath has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub rules: usize,
    pub cidrs: usize,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { rules: usize::MAX, cidrs: usize::MAX }
    }
}

/// The limit that an endpoint policy exceeds, for which it is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excess {
    Rules(usize),
    Blocks {
        count: usize,
        limit: usize,
    },
    Written(usize),
    /// Its namespace has too many sets of peers, or too many wide selectors.
    Sets,
    WideSelectors,
    /// Its rules or blocks overlap so much that telling them apart takes too long.
    Work,
    /// It is the largest in a table that is full.
    RulesFull {
        entries: usize,
        limit: usize,
    },
    CidrsFull {
        entries: usize,
        limit: usize,
    },
}

impl Excess {
    /// The rules and the CIDRs that have no room because of it.
    pub(super) fn left_out(self) -> [usize; 2] {
        match self {
            Self::RulesFull { entries, .. } => [entries, 0],
            Self::CidrsFull { entries, .. } => [0, entries],
            Self::Rules(_)
            | Self::Blocks { .. }
            | Self::Written(_)
            | Self::Sets
            | Self::WideSelectors
            | Self::Work => [0, 0],
        }
    }
}

/// The largest policy of some pods whose policies are together too large.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Oversize {
    pub policy: PolicyId,
    pub excess: Excess,
    /// The pods then do without their audited policies. Else they are closed.
    pub is_audited: bool,
}

impl fmt::Display for Oversize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let policy = self.policy.to_string();
        let outcome =
            if self.is_audited { "it is not audited" } else { "pods that it selects are closed" };
        write!(f, "{} is too large, so {outcome}: ", policy.escape_debug())?;
        let cure = "use wider blocks and port ranges, or select fewer pods with it";
        match self.excess {
            Excess::Rules(count) => {
                write!(
                    f,
                    "their policies have {count} rules, and a pod may have {MAX_ENTRIES}; {cure}"
                )
            }
            Excess::Blocks { count, limit } => {
                write!(f, "their policies have {count} blocks, and a pod may have {limit}; {cure}")
            }
            Excess::Written(count) => {
                write!(
                    f,
                    "their policies list {count} peers and ports, and a pod may have {MAX_WRITTEN}; {cure}"
                )
            }
            Excess::Sets => write!(
                f,
                "its namespace tells more than {MAX_SETS} sets of peers apart; put those with the same ports in one rule"
            ),
            Excess::WideSelectors => write!(
                f,
                "its namespace has more than {MAX_WIDE_SELECTORS} selectors that require no label of a namespace; merge them"
            ),
            Excess::Work => write!(f, "too many of their policies' peers overlap; merge its rules"),
            Excess::RulesFull { limit, .. } => {
                write!(f, "the map `rules` is full at {limit} entries; raise --max-policy-rules")
            }
            Excess::CidrsFull { limit, .. } => {
                write!(f, "the map `regions` is full at {limit} entries; raise --max-policy-peers")
            }
        }
    }
}
