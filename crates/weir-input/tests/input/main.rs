//! The readers, through their public interface.

mod api_client;
mod fields;
mod layouts;
mod limits;
mod live;
mod live_policies;
mod live_vendors;
mod odd_servers;
mod policies;
mod redirects;
mod support;
mod vendors;
mod watched;
