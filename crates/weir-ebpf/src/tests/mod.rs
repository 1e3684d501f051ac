//! The loaded programs, on this kernel, with packets put through them by `BPF_PROG_TEST_RUN`.

mod agreement;
mod build;
mod history;
mod icmp;
mod large;
mod malformed;
mod netfilter;
pub mod node;
mod odd;
mod packet;
mod policy_tables;
mod reserved;
mod service;
mod tricks;
pub mod upgrade;

use weir_testkit::random::{self, policy as random_policy, seeds};
