//! Builds packets, and reads them back with every checksum checked.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpNumber, LaxNetSlice, LaxSlicedPacket, PacketBuilder, TransportSlice};
use weir_model::{Portless, Protocol};

pub const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const CLIENT_ISN: u32 = 1000;
const SERVER_ISN: u32 = 5000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ends {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub protocol: Protocol,
}

/// A packet's position in a connection, which only TCP shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    Opening,
    Reply,
    Later,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Read {
    Data(Ends),
    /// A reset or an ICMP error, with the ends of the packet that it refuses.
    Refusal(Ends),
}

impl Ends {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }

    pub fn frame(self, turn: Turn) -> Vec<u8> {
        let ethernet = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 2], MAC);
        let ip = match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
            (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
            _ => panic!("{self:?} mixes families"),
        };
        let (from, to) = (self.from.port(), self.to.port());
        // Lengths of all sorts, since SCTP's checksum update depends on the length.
        let payload = vec![0x5a; 8 + usize::from(from ^ to) % 200];
        let mut frame = Vec::new();
        match (self.protocol, turn) {
            (Protocol::Tcp, Turn::Opening) => {
                ip.tcp(from, to, CLIENT_ISN, 1024).syn().write(&mut frame, &[])
            }
            (Protocol::Tcp, Turn::Reply) => {
                ip.tcp(from, to, SERVER_ISN, 1024).syn().ack(CLIENT_ISN + 1).write(&mut frame, &[])
            }
            (Protocol::Tcp, Turn::Later) => ip
                .tcp(from, to, CLIENT_ISN + 1, 1024)
                .ack(SERVER_ISN + 1)
                .write(&mut frame, &payload),
            (Protocol::Udp, _) => ip.udp(from, to).write(&mut frame, &payload),
            (Protocol::Sctp, _) => {
                let mut sctp =
                    [&from.to_be_bytes()[..], &to.to_be_bytes(), &[0; 8], &payload].concat();
                let check = crc32c::crc32c(&sctp);
                sctp[8..12].copy_from_slice(&check.to_le_bytes());
                ip.write(&mut frame, IpNumber::SCTP, &sctp)
            }
        }
        .unwrap();
        frame
    }
}

/// A packet without ports. `body` follows what is an ICMP header, with an echo's identifier of 7.
pub fn message(from: IpAddr, to: IpAddr, portless: Portless, body: &[u8]) -> Vec<u8> {
    let ethernet = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 2], MAC);
    let ip = match (from, to) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
        _ => panic!("{from} and {to} are of two families"),
    };
    let payload = [&[portless.icmp_type, portless.code, 0, 0, 0, 7, 0, 0], body].concat();
    let mut frame = Vec::new();
    ip.write(&mut frame, IpNumber(portless.protocol), &payload).unwrap();
    frame
}

/// The ones' complement sum of the parts, which is all ones where a checksum among them is right.
fn sums_up(parts: &[&[u8]]) -> bool {
    let bytes = parts.concat();
    let sum: u64 = bytes
        .chunks(2)
        .map(|word| u64::from(word[0]) << 8 | u64::from(*word.get(1).unwrap_or(&0)))
        .sum();
    sum.is_multiple_of(0xffff)
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    }
}

/// The addresses, the protocol's number and what follows the IP headers.
fn open<'a>(packet: &LaxSlicedPacket<'a>) -> (IpAddr, IpAddr, u8, &'a [u8]) {
    let (from, to, payload) = match packet.net.as_ref().unwrap() {
        LaxNetSlice::Ipv4(ip) => {
            assert!(sums_up(&[ip.header().slice()]), "a wrong IP checksum");
            (ip.header().source_addr().into(), ip.header().destination_addr().into(), ip.payload())
        }
        LaxNetSlice::Ipv6(ip) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into(), ip.payload())
        }
        other => panic!("{other:?}"),
    };
    (from, to, payload.ip_number.0, payload.payload)
}

fn ends((from, to, number, l4): (IpAddr, IpAddr, u8, &[u8])) -> Ends {
    let port = |at: usize| u16::from_be_bytes([l4[at], l4[at + 1]]);
    let protocol = Protocol::ALL.into_iter().find(|protocol| protocol.number() == number).unwrap();
    Ends { from: (from, port(0)).into(), to: (to, port(2)).into(), protocol }
}

pub fn read(frame: &[u8]) -> Read {
    let packet = LaxSlicedPacket::from_ethernet(frame).unwrap();
    let opened @ (from, to, number, l4) = open(&packet);
    let pseudo =
        [octets(from), octets(to), vec![0, number], (l4.len() as u16).to_be_bytes().to_vec()]
            .concat();
    let right = match IpNumber(number) {
        IpNumber::SCTP => {
            crc32c::crc32c(&[&l4[..8], &[0; 4], &l4[12..]].concat()).to_le_bytes() == l4[8..12]
        }
        IpNumber::ICMP => sums_up(&[l4]),
        _ => sums_up(&[&pseudo, l4]),
    };
    assert!(right, "a wrong checksum in {frame:02x?}");
    match &packet.transport {
        Some(TransportSlice::Tcp(tcp)) if tcp.rst() => {
            match tcp.ack() {
                true => assert_eq!(tcp.acknowledgment_number(), CLIENT_ISN + 1),
                // It replies to an ACK, and goes on from the number in that.
                false => assert_eq!(tcp.sequence_number(), 1),
            }
            Read::Refusal(ends(opened).reversed())
        }
        Some(TransportSlice::Icmpv4(_) | TransportSlice::Icmpv6(_)) => {
            let quoted = ends(open(&LaxSlicedPacket::from_ip(&l4[8..]).unwrap()));
            assert_eq!(quoted.from.ip(), to);
            Read::Refusal(quoted)
        }
        _ => Read::Data(ends(opened)),
    }
}
