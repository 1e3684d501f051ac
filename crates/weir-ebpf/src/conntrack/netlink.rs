//! Reads and makes entries of the kernel's conntrack.

use std::io;
use std::net::Ipv6Addr;

use weir_netlink::{Attributes, Netlink, attribute, big_endian, nested, netfilter_header};

use crate::layout::{Addr, Port, Tuple, addr, flag};

const NEW: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8) as u16;
const GET: u16 = NEW | 1;
const DELETE: u16 = NEW | 2;

const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_PROTOINFO: u16 = 4;
const CTA_NAT_SRC: u16 = 6;
const CTA_TIMEOUT: u16 = 7;
const CTA_NAT_DST: u16 = 13;
const IPS_SEEN_REPLY: u32 = 1 << 1;
const IPS_ASSURED: u32 = 1 << 2;
const IPS_CONFIRMED: u32 = 1 << 3;

const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
/// In IPv4 and in IPv6.
const CTA_IP_SRC: [u16; 2] = [1, 3];
const CTA_IP_DST: [u16; 2] = [2, 4];
const CTA_NAT_MINIP: [u16; 2] = [1, 4];
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;
const CTA_NAT_PROTO: u16 = 3;
const CTA_PROTONAT_PORT_MIN: u16 = 1;

const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_STATE: u16 = 1;
/// Of the original direction, and of the reply.
const CTA_PROTOINFO_TCP_FLAGS: [u16; 2] = [4, 5];
const TCP_CONNTRACK_ESTABLISHED: u8 = 3;
/// `SACK_PERM` and `BE_LIBERAL`, as for any connection whose handshake conntrack did not see.
const PICKED_UP: u8 = 0x02 | 0x08;

/// A connection as conntrack has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// As the client sends it.
    pub original: Tuple,
    /// As the server sends it.
    pub reply: Tuple,
    pub seen_reply: bool,
    /// It is a connection or a stream, and not one query.
    pub is_assured: bool,
    pub seconds_left: u32,
}

/// The conntrack of the network namespace where this was opened.
pub struct Conntrack(Netlink);

impl Conntrack {
    pub fn open() -> io::Result<Self> {
        Netlink::open(libc::NETLINK_NETFILTER).map(Self)
    }

    /// Visits those that have ports.
    pub fn each(&self, mut visit: impl FnMut(Entry)) -> io::Result<()> {
        self.0.each(GET, &[0; 4], |it| decode(it.attributes()).into_iter().for_each(&mut visit))
    }

    /// Makes the entry, in place of any that has one of its tuples.
    pub fn put(&self, entry: &Entry) -> io::Result<()> {
        let header = header(entry);
        for (kind, tuple) in [(CTA_TUPLE_ORIG, &entry.original), (CTA_TUPLE_REPLY, &entry.reply)] {
            // There is seldom one. If there is and it stays, making the new one fails.
            let _ = self.0.change(DELETE, 0, &header, &encode_tuple(kind, tuple));
        }
        let flags = (libc::NLM_F_CREATE | libc::NLM_F_EXCL) as u16;
        self.0.change(NEW, flags, &header, &encode(entry))
    }

    /// Deletes it if it is still there. Weir's zones are for the other direction alone.
    pub fn delete(&self, entry: &Entry) {
        let reply = encode_tuple(CTA_TUPLE_REPLY, &entry.reply);
        let _ = self.0.change(DELETE, 0, &header(entry), &reply);
    }
}

fn header(entry: &Entry) -> [u8; 4] {
    let is_v4 = Ipv6Addr::from(entry.original.src).to_ipv4_mapped().is_some();
    netfilter_header(if is_v4 { libc::AF_INET } else { libc::AF_INET6 } as u8)
}

fn decode(entry: Attributes) -> Option<Entry> {
    Some(Entry {
        original: decode_tuple(entry.nested(CTA_TUPLE_ORIG))?,
        reply: decode_tuple(entry.nested(CTA_TUPLE_REPLY))?,
        seen_reply: entry.big_endian(CTA_STATUS)? & IPS_SEEN_REPLY != 0,
        is_assured: entry.big_endian(CTA_STATUS)? & IPS_ASSURED != 0,
        seconds_left: entry.big_endian(CTA_TIMEOUT).unwrap_or(0),
    })
}

fn decode_tuple(tuple: Attributes) -> Option<Tuple> {
    let (ips, ports) = (tuple.nested(CTA_TUPLE_IP), tuple.nested(CTA_TUPLE_PROTO));
    let ip = |kinds: [u16; 2]| kinds.into_iter().find_map(|kind| ips.address(kind)).map(addr);
    let port = |kind| ports.bytes(kind)?.first_chunk().copied();
    Some(Tuple {
        src: ip(CTA_IP_SRC)?,
        dst: ip(CTA_IP_DST)?,
        sport: port(CTA_PROTO_SRC_PORT)?,
        dport: port(CTA_PROTO_DST_PORT)?,
        protocol: (*ports.bytes(CTA_PROTO_NUM)?.first()?).into(),
    })
}

/// The kernel does NAT for an entry only if it is told of that apart from the tuples.
fn encode(&Entry { original, reply, seen_reply, is_assured, seconds_left }: &Entry) -> Vec<u8> {
    let status = IPS_CONFIRMED | flag(seen_reply, IPS_SEEN_REPLY) | flag(is_assured, IPS_ASSURED);
    let mut attributes = vec![
        encode_tuple(CTA_TUPLE_ORIG, &original),
        encode_tuple(CTA_TUPLE_REPLY, &original.reversed()),
        big_endian(CTA_STATUS, status),
        big_endian(CTA_TIMEOUT, seconds_left),
    ];
    let nat = |kind, from: (Addr, Port), to: (Addr, Port)| {
        let port = nested(CTA_NAT_PROTO, &[attribute(CTA_PROTONAT_PORT_MIN, &to.1)]);
        (from != to).then(|| nested(kind, &[encode_address(CTA_NAT_MINIP, to.0), port]))
    };
    attributes.extend(nat(CTA_NAT_DST, (original.dst, original.dport), (reply.src, reply.sport)));
    attributes.extend(nat(CTA_NAT_SRC, (original.src, original.sport), (reply.dst, reply.dport)));
    if original.protocol == libc::IPPROTO_TCP as u32 {
        let flags = CTA_PROTOINFO_TCP_FLAGS.map(|kind| attribute(kind, &[PICKED_UP; 2]));
        let state = attribute(CTA_PROTOINFO_TCP_STATE, &[TCP_CONNTRACK_ESTABLISHED]);
        let tcp = nested(CTA_PROTOINFO_TCP, &[state, flags.concat()]);
        attributes.push(nested(CTA_PROTOINFO, &[tcp]));
    }
    attributes.concat()
}

fn encode_tuple(kind: u16, tuple: &Tuple) -> Vec<u8> {
    let ips = [encode_address(CTA_IP_SRC, tuple.src), encode_address(CTA_IP_DST, tuple.dst)];
    let ports = [
        attribute(CTA_PROTO_NUM, &[tuple.protocol as u8]),
        attribute(CTA_PROTO_SRC_PORT, &tuple.sport),
        attribute(CTA_PROTO_DST_PORT, &tuple.dport),
    ];
    nested(kind, &[nested(CTA_TUPLE_IP, &ips), nested(CTA_TUPLE_PROTO, &ports)])
}

fn encode_address([v4, v6]: [u16; 2], address: Addr) -> Vec<u8> {
    match Ipv6Addr::from(address).to_ipv4_mapped() {
        Some(address) => attribute(v4, &address.octets()),
        None => attribute(v6, &address),
    }
}
