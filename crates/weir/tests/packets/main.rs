//! Real packets through real agents, in labs. These tests need root.
#![allow(dead_code)]

mod bed;
mod lab;
mod manifests;
