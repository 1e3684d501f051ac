//! Packets that no socket would send.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpHeaders, LaxIpSlice, PacketBuilder, PacketBuilderStep};

fn ip(from: SocketAddr, to: SocketAddr) -> PacketBuilderStep<IpHeaders> {
    match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 64),
        _ => panic!("{from} and {to} are of different families"),
    }
}

pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Vec<u8> {
    let mut packet = Vec::new();
    ip(from, to).udp(from.port(), to.port()).write(&mut packet, payload).unwrap();
    packet
}

pub fn syn(from: SocketAddr, to: SocketAddr, sequence: u32) -> Vec<u8> {
    let mut packet = Vec::new();
    ip(from, to)
        .tcp(from.port(), to.port(), sequence, 65535)
        .syn()
        .write(&mut packet, &[])
        .unwrap();
    packet
}

/// `packet` with IPv4 options, or with two IPv6 extension headers, that say nothing.
pub fn padded(mut packet: Vec<u8>) -> Vec<u8> {
    const NO_OPERATION: u8 = 1;
    const HOP_BY_HOP: u8 = 0;
    const DESTINATION_OPTIONS: u8 = 60;
    let (header, length_at, padding) = if packet[0] >> 4 == 4 {
        packet[0] += 4;
        (20, 2, vec![NO_OPERATION; 16])
    } else {
        let transport = std::mem::replace(&mut packet[6], HOP_BY_HOP);
        (40, 4, [DESTINATION_OPTIONS, transport].map(|next| [next, 0, 1, 4, 0, 0, 0, 0]).concat())
    };
    let length = u16::from_be_bytes([packet[length_at], packet[length_at + 1]]) + 16;
    packet[length_at..][..2].copy_from_slice(&length.to_be_bytes());
    packet.splice(header..header, padding);
    packet
}

/// For a tap: whether `bytes` occur in the packet.
pub fn holds(packet: &[u8], bytes: &[u8]) -> Option<()> {
    packet.windows(bytes.len()).any(|window| window == bytes).then_some(())
}

/// What follows a packet's IP headers.
pub fn transport(packet: &[u8]) -> &[u8] {
    LaxIpSlice::from_slice(packet).unwrap().0.payload().payload
}
