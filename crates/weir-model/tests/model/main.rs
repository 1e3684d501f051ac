//! The model, as tables whose rows read as its specification.

mod build;
mod cluster;
mod complete;
mod endpoints;
mod frontends;
mod judge;
mod redirects;
mod resolve;
mod story;
mod syntax;
