//! Keeps new flows from looking, on the wire, like connections that are older than the programs.
//!
//! The programs know nothing of a connection that has been silent since they came, nor of what netfilter
//! does to its packets. Conntrack knows both. So the tuple of its answers gets an alias that leads to no
//! flow, for as long as conntrack has it. `is_reservation` in `bpf/ports.h` is the other half.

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
    looking: Option<JoinHandle<bool>>,
    next_look: Option<Instant>,
    has_looked: bool,
}

pub struct Book {
    flows: Table<Tuple, Flow>,
    aliases: Table<Tuple, Tuple>,
    ports: Range<u16>,
}

impl Reserved {
    /// Reserves the ports of the connections that there are now.
    pub fn new(maps: &Maps, ports: Range<u16>) -> Result<Self, Error> {
        let book = Book { flows: maps.table("flows")?, aliases: maps.table("aliases")?, ports };
        if let Err(error) = book.in_use().and_then(|in_use| book.reserve(&in_use)) {
            warn(&error);
        }
        let next_look = Some(Instant::now());
        Ok(Self { book: Arc::new(book), looking: None, next_look, has_looked: false })
    }

    /// To be called now and then once the programs are attached. The first look adds what has begun
    /// since [`Self::new`]. The programs see all later connections begin.
    pub fn maintain(&mut self) {
        if let Some(look) = self.looking.take_if(|look| look.is_finished()) {
            self.next_look = look.join().unwrap_or(false).then(|| Instant::now() + PAUSE);
        }
        if self.next_look.take_if(|time| *time <= Instant::now()).is_some() {
            let (book, first) = (self.book.clone(), !std::mem::replace(&mut self.has_looked, true));
            let look = move || book.look(first).inspect_err(warn).unwrap_or(true);
            self.looking = std::thread::Builder::new().spawn(look).ok();
        }
    }
}

fn warn(error: &Error) {
    tracing::warn!("{error}; a new connection may break one that is older than weir");
}

impl Book {
    /// Says whether any port is still reserved.
    pub fn look(&self, add: bool) -> Result<bool, Error> {
        let in_use = self.in_use()?;
        if add {
            self.reserve(&in_use)?;
        }
        let (mut ended, mut any) = (Vec::new(), false);
        self.aliases.read_each(|answer, inner| match inner.protocol == 0 {
            true if in_use.contains_key(&answer) => any = true,
            true => ended.push(answer),
            false => {}
        })?;
        self.aliases.delete(ended)?;
        Ok(any)
    }

    fn reserve(&self, in_use: &HashMap<Tuple, Tuple>) -> Result<(), Error> {
        let is_noted = |key| self.flows.get(&key).is_ok_and(|flow| flow.is_some());
        let unknown = in_use.iter().filter(|(it, _)| !is_noted(**it) && !is_noted(it.reversed()));
        // The flows keep most of the room.
        let mut taken = unknown.take(self.aliases.limit() as usize / 4);
        taken.try_for_each(|(answer, sent)| {
            self.aliases.add(answer, &Tuple { protocol: 0, ..*sent })
        })
    }

    /// The answers that conntrack expects and a new flow might too, each with what its client sends.
    fn in_use(&self) -> Result<HashMap<Tuple, Tuple>, Error> {
        let mut answers = HashMap::default();
        // The client's own kernel keeps its ports apart only where the tuple stays as it was sent.
        let at_risk = |(answer, sent): &(Tuple, Tuple)| {
            self.ports.contains(&u16::from_be_bytes(answer.dport))
                || (answer.protocol == libc::IPPROTO_TCP as u32 && answer.reversed() != *sent)
        };
        // Asking would load the kernel's modules on a node that does without them.
        let count = std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count");
        if count.is_ok_and(|count| count.trim() != "0") {
            each_connection(|entry| answers.extend(answered(entry).filter(at_risk)))
                .doing(|| "list conntrack's entries".into())?;
        }
        Ok(answers)
    }
}

fn each_connection(mut visit: impl FnMut(Attributes)) -> io::Result<()> {
    let netlink = Netlink::open(libc::NETLINK_NETFILTER)?;
    netlink.each(GET_CONNECTIONS, &[0; 4], |entry| visit(entry.attributes()))
}

/// What the server and the client send, if the entry has ports and has been answered.
fn answered(entry: Attributes) -> Option<(Tuple, Tuple)> {
    let status = u32::from_be(entry.number(CTA_STATUS)?);
    let [answer, sent] =
        [CTA_TUPLE_REPLY, CTA_TUPLE_ORIG].map(|it| tuple(Attributes(entry.bytes(it)?)));
    answer.zip(sent).filter(|_| status & IPS_SEEN_REPLY != 0)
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
