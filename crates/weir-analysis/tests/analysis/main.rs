//! The analysis against the judge, on seeded random clusters.

mod diff;
mod random;
mod reach;
