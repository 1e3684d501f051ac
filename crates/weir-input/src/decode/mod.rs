//! Trees into the objects of the model, with the API server's defaults.
//!
//! To read another kind, write its decoder and give it a row in [`KINDS`].

mod address;
mod calico;
mod caveats;
mod cilium;
mod context;
mod declared;
mod field;
mod flow_test;
mod kinds;
pub mod kubernetes;
mod meta;
mod redirect;
mod refusals;
mod resource;
mod spelling;
pub mod unread;

pub use calico::{SelectorError, parse_selector};
pub use context::{Context, Decoded};
pub use declared::{DECLARING_KINDS, DeclaringKind};
pub use kinds::{KINDS, KindRow, is_cluster_scoped, is_identified, subject, text, type_of};
pub use resource::{Resource, Watch};
pub use spelling::nearest;
