//! The analysis against the trace, on seeded random clusters.

mod diff;
mod isolate;
mod random;
mod reach;
mod vendors;
