//! One OpenFlow rule: its matches, its actions and its text.

use std::fmt::{self, Write};
use std::net::{IpAddr, SocketAddr};

use derive_more::From;
use ipnet::IpNet;
use weir_model::{Family, Protocol};

use super::field::{Bits, ENDPOINT_PORT, Field, OUTPUT_PORT, SERVICE_PORT, endpoint_field};
use super::table::Table;

/// The top byte of the cookie of weir's flows, and of those that they learn.
pub const OWN_COOKIE: u64 = 0x77 << 56;

pub const LEARNED_COOKIE: u64 = 0x78 << 56;

pub const COOKIE_MASK: u64 = 0xff << 56;

/// A connection takes one translation in each zone.
pub const MAIN_ZONE: u16 = 65520;

pub const SNAT_ZONE: u16 = 65521;

/// Below the node ports and the ephemeral range, which the node's own sockets use.
const SNAT_PORTS: &str = "1024-29999";

/// The clients that one Service port remembers.
const MOST_LEARNED: u32 = 65_536;

/// The bridge's own port, which is the gateway to the node.
pub const GATEWAY: u16 = 0xfffe;

/// An Ethernet address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mac(pub [u8; 6]);

/// An OpenFlow rule, which Open vSwitch calls a flow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Flow {
    pub table: Table,
    pub priority: u16,
    pub matches: Vec<Match>,
    /// With none, it drops.
    pub actions: Vec<Action>,
}

/// One condition of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, From)]
pub enum Match {
    Arp,
    /// With its ICMPv6 type.
    Discovery(u8),
    Ip(Family),
    Icmp(Family),
    Transport(Family, Protocol),
    InPort(u16),
    SourceMac(Mac),
    TargetMac(Mac),
    Source(IpNet),
    Target(IpNet),
    TargetPort(u16),
    Fragment,
    /// No lookup sees a fragment's port. The connection tracker gives it for a new flow's first.
    TrackedUdpPort(u16),
    /// Flags of `ct_state`, besides `+trk`.
    State(&'static str),
    #[from]
    Bits(Bits),
    Conjunction(u32),
}

/// One action of a flow.
#[derive(Clone, Debug, PartialEq, Eq, From)]
pub enum Action {
    #[from]
    Set(Bits),
    /// From a header, or from a field as it is printed.
    Move(&'static str, Field),
    Copy(Field, Field),
    SetMacs {
        source: Mac,
        target: Mac,
    },
    Call(Table),
    Goto(Table),
    Group(u32),
    /// An id, which dimension, and of how many.
    Conjunction(u32, usize, usize),
    /// Looks the packet up, and translates it if its connection is known.
    Track {
        zone: u16,
        then: Table,
    },
    Commit {
        zone: u16,
        nat: Nat,
        marks: Vec<Action>,
        then: Table,
    },
    /// Remembers the endpoint for this client of this Service port.
    Learn {
        family: Family,
        service_port: u32,
        seconds: u16,
    },
    /// Forgets the connection that the packet came with.
    Untrack,
    /// As a learning switch would.
    Switch,
    /// To [`OUTPUT_PORT`], though it be the one that the packet came by.
    Output,
}

/// The translation that a `ct` action commits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nat {
    None,
    Target(SocketAddr),
    Source(IpAddr),
}

/// A list of matches or actions, in which [`Bits`] may stand for either.
macro_rules! all {
    ($($item:expr),* $(,)?) => { vec![$($item.into()),*] };
}
pub(crate) use all;

/// The way that tables are written: by number on a bridge, and by name for a reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    Numbers,
    Names,
}

impl Style {
    fn table(self, table: Table) -> impl fmt::Display {
        fmt::from_fn(move |f| match self {
            Self::Numbers => write!(f, "{}", table as u8),
            Self::Names => write!(f, "{table:?}"),
        })
    }
}

/// Open vSwitch takes each register once, so the bits of one are joined where the first stood.
fn join_bits<T: Clone>(items: &[T], bits_of: fn(&mut T) -> Option<&mut Bits>) -> Vec<T> {
    let mut joined: Vec<T> = Vec::with_capacity(items.len());
    for mut item in items.iter().cloned() {
        let new = bits_of(&mut item).copied();
        let same = |old: &&mut Bits| new.is_some_and(|new| new.register == old.register);
        match (new, joined.iter_mut().filter_map(bits_of).find(same)) {
            (Some(Bits { mask: 0, .. }), _) => {}
            (Some(new), Some(old)) => {
                (old.value, old.mask) = (old.value | new.value, old.mask | new.mask)
            }
            _ => joined.push(item),
        }
    }
    joined
}

impl Flow {
    /// All that tells it from another flow: its table, priority and matches.
    pub fn key(&self, style: Style) -> String {
        let mut text = format!("table={}, priority={}", style.table(self.table), self.priority);
        let matches = join_bits(&self.matches, |it| match it {
            Match::Bits(bits) => Some(bits),
            _ => None,
        });
        for each in matches {
            let _ = write!(text, ",{each}");
        }
        text
    }

    pub fn actions(&self, style: Style) -> String {
        if self.actions.is_empty() { "drop".into() } else { action_list(&self.actions, style) }
    }
}

/// It follows from the flow's text, so a restarted agent can tell its flows without reading them.
pub fn cookie(key: &str, actions: &str) -> u64 {
    let id = weir_plan::id_of_bytes([key.as_bytes(), actions.as_bytes()]);
    OWN_COOKIE | (u128::from_le_bytes(id) as u64 & !COOKIE_MASK)
}

pub(super) fn action_list(actions: &[Action], style: Style) -> String {
    let actions = join_bits(actions, |it| match it {
        Action::Set(bits) => Some(bits),
        _ => None,
    });
    let mut text = String::new();
    for action in actions {
        let _ = write!(text, "{},", fmt::from_fn(|f| action.write(f, style)));
    }
    text.pop();
    text
}

impl Action {
    fn write(&self, f: &mut fmt::Formatter<'_>, style: Style) -> fmt::Result {
        match self {
            Self::Set(bits) => write!(f, "set_field:{bits}->{}", bits.register),
            Self::Move(header, to) => write!(f, "move:{header}[]->{to}"),
            Self::Copy(from, to) => write!(f, "move:{from}->{to}"),
            Self::SetMacs { source, target } => {
                write!(f, "set_field:{source}->eth_src,set_field:{target}->eth_dst")
            }
            Self::Call(table) => write!(f, "resubmit(,{})", style.table(*table)),
            Self::Goto(table) => write!(f, "goto_table:{}", style.table(*table)),
            Self::Group(id) => write!(f, "group:{id}"),
            Self::Conjunction(id, which, of) => write!(f, "conjunction({id},{which}/{of})"),
            Self::Track { zone, then } => {
                write!(f, "ct(table={},zone={zone},nat)", style.table(*then))
            }
            Self::Commit { zone, nat, marks, then } => {
                write!(f, "ct(commit,table={},zone={zone},", style.table(*then))?;
                match nat {
                    Nat::None => Ok(()),
                    Nat::Target(backend) => write!(f, "nat(dst={backend}),"),
                    Nat::Source(IpAddr::V4(own)) => {
                        write!(f, "nat(src={own}:{SNAT_PORTS},random),")
                    }
                    Nat::Source(own) => write!(f, "nat(src=[{own}]:{SNAT_PORTS},random),"),
                }?;
                write!(f, "exec({}))", action_list(marks, style))
            }
            Self::Learn { family, service_port, seconds } => {
                let (table, address) =
                    (style.table(Table::SessionAffinity), endpoint_field(*family));
                let cookie = LEARNED_COOKIE | u64::from(*service_port);
                let client = match family {
                    Family::V4 => "eth_type=0x800,ip_src[]",
                    Family::V6 => "eth_type=0x86dd,ipv6_src[]",
                };
                write!(
                    f,
                    "learn(table={table},idle_timeout={seconds},priority=200,delete_learned,\
                     limit={MOST_LEARNED},cookie={cookie:#x},{client},{SERVICE_PORT},\
                     load:{address}->{address},load:{ENDPOINT_PORT}->{ENDPOINT_PORT})"
                )
            }
            Self::Untrack => f.write_str("ct_clear"),
            Self::Switch => f.write_str("NORMAL"),
            // A bridge discards what is sent to the port that it came by.
            Self::Output => write!(f, "load:0->in_port[],output:{OUTPUT_PORT}"),
        }
    }
}

impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut address = |end: &str, range: &IpNet| {
            let header = if range.addr().is_ipv4() { "nw" } else { "ipv6" };
            match range.prefix_len() == range.max_prefix_len() {
                true => write!(f, "{header}_{end}={}", range.addr()),
                false => write!(f, "{header}_{end}={}", range.trunc()),
            }
        };
        match self {
            Self::Source(range) => address("src", range),
            Self::Target(range) => address("dst", range),
            Self::Arp => f.write_str("arp"),
            Self::Discovery(kind) => write!(f, "icmp6,icmp_type={kind},nw_ttl=255"),
            Self::Ip(Family::V4) => f.write_str("ip"),
            Self::Ip(Family::V6) => f.write_str("ipv6"),
            Self::Icmp(Family::V4) => f.write_str("icmp"),
            Self::Icmp(Family::V6) => f.write_str("icmp6"),
            Self::Transport(Family::V4, protocol) => write!(f, "{protocol}"),
            Self::Transport(Family::V6, protocol) => write!(f, "{protocol}6"),
            Self::InPort(GATEWAY) => f.write_str("in_port=LOCAL"),
            Self::InPort(port) => write!(f, "in_port={port}"),
            Self::SourceMac(mac) => write!(f, "dl_src={mac}"),
            Self::TargetMac(mac) => write!(f, "dl_dst={mac}"),
            Self::TargetPort(port) => write!(f, "tp_dst={port}"),
            Self::Fragment => f.write_str("ip_frag=yes"),
            Self::TrackedUdpPort(port) => {
                write!(f, "ct_state=+new+trk,ct_nw_proto=17,ct_tp_dst={port}")
            }
            Self::State(flags) => write!(f, "ct_state={flags}+trk"),
            Self::Bits(bits) => write!(f, "{}={bits}", bits.register),
            Self::Conjunction(id) => write!(f, "conj_id={id}"),
        }
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, g] = self.0;
        write!(f, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{g:02x}")
    }
}
