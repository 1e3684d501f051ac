//! Reads what kubectl and GitOps tools would apply: plain files, and the output of kustomize and
//! Helm, with places that point into the files that people wrote.

mod alternatives;
mod discover;
mod gitops;
mod helm;
mod input;
mod kustomization;
mod kustomize;
mod options;
mod origins;
mod paths;
mod template_lines;
mod tool;
mod unit;

pub use input::{Choice, Decoder, Reading, Repository};
pub use options::{Options, PathPattern};
pub use paths::Checkout;
