//! Reads the cluster that a command is about.

mod load;
mod setup;
mod summary;
mod told;

pub use load::{Input, connection, live, load, load_with, open, refuse_empty};
pub use setup::Setup;
pub use summary::{Summary, could_change, touches};
