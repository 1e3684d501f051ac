//! Real packets through real agents, in labs. These tests need root.

mod affinity;
mod bed;
mod cases;
mod cni;
mod command;
mod craft;
mod devices;
mod environments;
mod flow_table;
mod health;
mod icmp;
mod lab;
mod live;
mod manifests;
mod monitor;
mod node_ports;
mod odd_packets;
mod policy;
mod redirect;
mod refusals;
mod restart;
mod snat;
mod sockets;
mod source_ranges;
mod udp;
mod updates;
