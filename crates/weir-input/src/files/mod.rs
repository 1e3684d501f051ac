//! Manifests from files, folders and standard input, as they are written.
//! [`repository`](crate::repository) adds what has to be rendered.

mod collector;
pub(crate) mod contents;
mod damaged;
pub(crate) mod file;
pub(crate) mod follow;
mod inotify;
pub(crate) mod manifests;
mod reading;
mod source;
pub(crate) mod text;
pub(crate) mod walk;

pub use manifests::Manifests;
pub use reading::{decode, read, sources};
pub use source::Source;
