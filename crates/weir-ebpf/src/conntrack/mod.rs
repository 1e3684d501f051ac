//! Where the programs' connection tracking meets the kernel's.

pub mod handover;
mod netlink;
pub mod reserved;
