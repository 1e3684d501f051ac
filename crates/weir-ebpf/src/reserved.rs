//! Keeps new flows from looking, on the wire, like connections that are older than the programs.
//!
//! The programs know nothing of a connection that has been silent since they came, nor of what netfilter
//! does to its packets. Conntrack knows both. So the tuple of its answers gets an alias that leads to no
//! flow, for as long as conntrack has it. `is_reservation` in `bpf/ports.h` is the other half.

use std::cmp::Reverse;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use weir_netlink::{Attributes, Netlink};

use crate::error::{Doing, Error};
use crate::layout::{Flow, Tuple, addr};
use crate::maps::Maps;
use crate::table::Table;

/// Between two looks at which of them have ended.
const PAUSE: Duration = Duration::from_secs(300);

const GET_CONNECTIONS: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8 | 1) as u16;
const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_TIMEOUT: u16 = 7;
const IPS_SEEN_REPLY: u32 = 1 << 1;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
/// In IPv4 and in IPv6.
const CTA_IP_SRC: [u16; 2] = [1, 3];
const CTA_IP_DST: [u16; 2] = [2, 4];
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;

pub struct Reserved {
    pub(crate) book: Arc<Book>,
    /// Reading a large table takes seconds, which changes must not wait for.
    looking: Option<JoinHandle<Result<bool, Error>>>,
    /// `None` once nothing is reserved any more.
    next_look: Option<Instant>,
    has_looked: bool,
}

pub struct Book {
    flows: Table<Tuple, Flow>,
    aliases: Table<Tuple, Tuple>,
    ports: Range<u16>,
}

struct Connection {
    /// By the client.
    sent: Tuple,
    seconds_left: u32,
}

impl Reserved {
    /// Reserves for the connections that there are now, unless a former map's alias might lose its
    /// place that way.
    pub fn new(maps: &Maps, ports: Range<u16>) -> Result<Self, Error> {
        let book = Book { flows: maps.table("flows")?, aliases: maps.table("aliases")?, ports };
        if !maps.has_formers() && conntrack_has_entries() {
            book.look(true).inspect_err(warn).ok();
        }
        let next_look = Some(Instant::now());
        Ok(Self { book: Arc::new(book), looking: None, next_look, has_looked: false })
    }

    /// To be called now and then once the programs are attached. The first look adds what has begun
    /// since [`Self::new`]. The programs see all later connections begin.
    pub fn maintain(&mut self, maps: &Maps) {
        if let Some(Ok(look)) = self.looking.take_if(|it| it.is_finished()).map(JoinHandle::join) {
            self.has_looked |= look.is_ok();
            let any = look.inspect_err(warn).unwrap_or(true);
            self.next_look = self.next_look.filter(|_| any);
        }
        let is_due = self.next_look.is_some_and(|time| time <= Instant::now());
        if is_due && self.looking.is_none() && !maps.has_formers() {
            let (book, add) = (self.book.clone(), !self.has_looked);
            self.next_look = Some(Instant::now() + PAUSE);
            self.looking = std::thread::Builder::new().spawn(move || book.look(add)).ok();
        }
    }
}

fn warn(error: &Error) {
    tracing::warn!("{error}; a new connection may break one that is older than weir");
}

impl Book {
    /// Ends the reservations of connections that have ended. Says whether any is left.
    pub fn look(&self, add: bool) -> Result<bool, Error> {
        let mut at_risk = self.at_risk()?;
        let (mut ended, mut kept) = (Vec::new(), 0);
        self.aliases.read_each(|answer, alias| {
            match (at_risk.remove(&answer), alias.protocol) {
                (Some(_), 0) => kept += 1,
                (None, 0) => ended.push(answer),
                _ => {}
            }
        })?;
        // A flow may have taken its place since.
        ended.retain(|answer| {
            self.aliases.get(answer).is_ok_and(|it| it.is_some_and(|it| it.protocol == 0))
        });
        self.aliases.delete(ended)?;

        let is_noted = |key| self.flows.get(&key).is_ok_and(|flow| flow.is_some());
        let mut new = Vec::from_iter(at_risk.into_iter().filter(|_| add));
        new.retain(|(answer, _)| !is_noted(*answer) && !is_noted(answer.reversed()));
        // The flows keep most of the room, and closed connections come last.
        new.sort_unstable_by_key(|(_, connection)| Reverse(connection.seconds_left));
        new.truncate((self.aliases.limit() as usize / 4).saturating_sub(kept));
        for (answer, Connection { sent, .. }) in &new {
            self.aliases.add(answer, &Tuple { protocol: 0, ..*sent })?;
        }
        Ok(kept + new.len() > 0)
    }

    /// By their answers, the connections that a new flow might look like.
    fn at_risk(&self) -> Result<HashMap<Tuple, Connection>, Error> {
        let mut all = HashMap::default();
        // The client's own kernel keeps its ports apart only where the tuple stays as it was sent.
        let at_risk = |(answer, connection): &(Tuple, Connection)| {
            self.ports.contains(&u16::from_be_bytes(answer.dport))
                || (answer.protocol == libc::IPPROTO_TCP as u32
                    && answer.reversed() != connection.sent)
        };
        if conntrack_has_entries() {
            each_connection(|entry| all.extend(answered(entry).filter(at_risk)))
                .doing(|| "list conntrack's entries".into())?;
        }
        Ok(all)
    }
}

/// Asking by netlink would load the kernel's modules on a node that does without them.
fn conntrack_has_entries() -> bool {
    let count = std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count");
    count.is_ok_and(|count| count.trim() != "0")
}

fn each_connection(mut visit: impl FnMut(Attributes)) -> io::Result<()> {
    let netlink = Netlink::open(libc::NETLINK_NETFILTER)?;
    netlink.each(GET_CONNECTIONS, &[0; 4], |entry| visit(entry.attributes()))
}

/// With the tuple of its answers, if it has ports and has been answered.
fn answered(entry: Attributes) -> Option<(Tuple, Connection)> {
    let number = |kind| entry.number(kind).map(u32::from_be);
    let side = |kind| tuple(Attributes(entry.bytes(kind)?));
    let connection =
        Connection { sent: side(CTA_TUPLE_ORIG)?, seconds_left: number(CTA_TIMEOUT).unwrap_or(0) };
    (number(CTA_STATUS)? & IPS_SEEN_REPLY != 0).then_some((side(CTA_TUPLE_REPLY)?, connection))
}

fn tuple(tuple: Attributes) -> Option<Tuple> {
    let ips = Attributes(tuple.bytes(CTA_TUPLE_IP)?);
    let ports = Attributes(tuple.bytes(CTA_TUPLE_PROTO)?);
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
