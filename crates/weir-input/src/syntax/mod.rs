//! YAML and JSON as one flat tree that borrows its text and knows where each value was written.
//!
//! A tree holds one object at a time: the items of a list are handed over and forgotten as they
//! end, so memory does not follow the size of the file.

mod builder;
mod doc;
pub mod json;
mod rewrite;
mod scalar;
mod tree;
mod value;
pub mod yaml;

pub use builder::Sink;
pub use doc::{Body, Doc, digest};
pub use rewrite::{Rewrite, Rewritten};
pub use scalar::Scalar;
pub use tree::Mark;
pub use value::{Entry, Value};
