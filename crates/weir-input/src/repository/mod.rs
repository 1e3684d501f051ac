//! Reads what kubectl and GitOps tools would apply: plain files, and the output of kustomize and
//! Helm, with places that point into the files that people wrote.

mod alternatives;
mod deployer;
mod discover;
mod gitops;
mod helm;
mod input;
mod install;
mod kustomization;
mod kustomize;
mod options;
mod origins;
mod overlays;
mod paths;
mod template_lines;
mod tool;
mod unit;

pub use input::{Decoder, Reading, Repository};
pub use options::{Options, PathPattern};
pub use overlays::{Choice, Overlays};
pub use paths::Checkout;
