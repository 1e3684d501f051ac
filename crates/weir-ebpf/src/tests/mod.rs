//! The loaded programs, on this kernel, with packets put through them by `BPF_PROG_TEST_RUN`.

mod agreement;
mod build;
mod history;
mod node;
mod odd;
mod packet;
mod policy_tables;
mod random;
mod random_policy;
mod tricks;

/// The seeds of a property test. `WEIR_TEST_SCALE=100` runs a hundred times as many.
fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..usual * std::env::var("WEIR_TEST_SCALE").map_or(1, |scale| scale.parse().unwrap())
}
