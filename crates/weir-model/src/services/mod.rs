//! How a Service is reached, and which of its endpoints a node may use.

mod endpoints;
mod frontends;
pub mod headless;

pub use endpoints::{Candidate, Endpoints, LeftOut, Viewpoint};
pub use frontends::{Frontend, FrontendKind, Rank, SourceRanges, frontends};
