//! Objects from a live API server.

mod api;
mod backoff;
mod blocking;
mod connection;
mod declared;
mod discovery;
mod event;
mod failure;
mod item;
mod raw;
mod report;
pub(crate) mod selection;
mod session;
mod store;
mod taint;
mod transport;
mod unread;
mod usage;
pub(crate) mod watch;

pub(crate) use api::Api;
pub use blocking::{BlockingClient, snapshot};
pub use connection::Connection;
pub(crate) use event::warning;
pub use report::{Notice, Writer, Written};
pub use unread::left_out;
pub use usage::{Meter, Usage};
