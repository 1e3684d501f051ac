//! The readers, through their public interface.

mod fields;
mod layouts;
mod limits;
mod live;
mod odd_servers;
mod support;
mod watched;
