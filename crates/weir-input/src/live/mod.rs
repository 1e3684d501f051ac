//! Objects from a live API server.

mod api;
mod backoff;
mod blocking;
mod connection;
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
mod usage;
pub(crate) mod watch;

pub(crate) use self::api::Api;
pub use self::blocking::{BlockingClient, snapshot};
pub use self::connection::Connection;
pub(crate) use self::event::warning;
pub use self::report::{Writer, Written};
pub use self::usage::{Meter, Usage};
