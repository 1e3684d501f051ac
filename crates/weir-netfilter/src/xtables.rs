//! The matches and targets of iptables, which both of its backends hand to the kernel as they are.
//!
//! The layouts are those of the kernel's `linux/netfilter/xt_*.h`.

use weir_model::Family;
use weir_plan::netfilter::{Action, Field, Match, Ranges};

use crate::bytes::{big_endian, c_string, padded, u8_at, u16_at, u32_at};
use crate::line::Line;

/// Matches that only look. Any other may leave something behind for another rule, as `recent` does.
const PASSIVE: &[&str] = &[
    "addrtype",
    "ah",
    "bpf",
    "cgroup",
    "connbytes",
    "connlimit",
    "connmark",
    "conntrack",
    "cpu",
    "dccp",
    "devgroup",
    "dscp",
    "dst",
    "ecn",
    "esp",
    "eui64",
    "frag",
    "hashlimit",
    "hbh",
    "helper",
    "hl",
    "icmp",
    "icmp6",
    "ipcomp",
    "iprange",
    "ipv6header",
    "ipvs",
    "length",
    "limit",
    "mac",
    "mark",
    "mh",
    "multiport",
    "nfacct",
    "owner",
    "physdev",
    "pkttype",
    "policy",
    "quota",
    "realm",
    "rpfilter",
    "rt",
    "sctp",
    "set",
    "state",
    "statistic",
    "string",
    "tcp",
    "tcpmss",
    "time",
    "tos",
    "ttl",
    "u32",
    "udp",
    "udplite",
];

/// Targets that change something and let the packet go on.
const ALTERING: &[&str] = &[
    "CHECKSUM",
    "CLASSIFY",
    "CONNMARK",
    "CONNSECMARK",
    "CT",
    "DSCP",
    "ECN",
    "HL",
    "HMARK",
    "IDLETIMER",
    "MARK",
    "RATEEST",
    "SECMARK",
    "SET",
    "TCPMSS",
    "TCPOPTSTRIP",
    "TEE",
    "TOS",
    "TTL",
];

const CONNTRACK_FLAGS: usize = 146;
const XT_CONNTRACK_STATE: u16 = 1;
const STATE_ESTABLISHED: u8 = 1 << 1;
const STATE_RELATED: u8 = 1 << 2;
const XT_CT_NOTRACK: u16 = 1;
/// Where the helper's name starts.
const XT_CT_HELPER: usize = 12;
const COMMENT: usize = 256;

/// A match or a target.
#[derive(Clone, Debug)]
pub struct Extension<I> {
    pub name: I,
    pub revision: u32,
    pub info: I,
}

impl Extension<Vec<u8>> {
    pub fn comment(text: &str) -> Self {
        Self { name: "comment".into(), revision: 0, info: padded(text, COMMENT) }
    }

    /// `--mark BITS/BITS`
    pub fn marked(bits: u32) -> Self {
        let info = padded([bits.to_ne_bytes(); 2].concat(), 16);
        Self { name: "mark".into(), revision: 1, info }
    }

    /// `--dport PORT`
    pub fn tcp_port(port: u16) -> Self {
        let info = padded([0, u16::MAX, port, port].map(u16::to_ne_bytes).concat(), 16);
        Self { name: "tcp".into(), revision: 0, info }
    }

    /// `--ctstate RELATED,ESTABLISHED`
    pub fn established() -> Self {
        let states = u16::from(STATE_ESTABLISHED | STATE_RELATED);
        let flags = [XT_CONNTRACK_STATE, 0, states].map(u16::to_ne_bytes).concat();
        let info = padded([vec![0; CONNTRACK_FLAGS], flags].concat(), 168);
        Self { name: "conntrack".into(), revision: 3, info }
    }
}

impl Extension<&[u8]> {
    pub fn add_match(&self, family: Option<Family>, line: &mut Line) {
        let (name, info) = (str::from_utf8(self.name).unwrap_or_default(), self.info);
        let matches = match (name, self.revision) {
            ("comment", _) => return line.comment = c_string(info).into(),
            ("addrtype", revision @ (0 | 1)) => {
                family.and_then(|it| address_types(it, revision, info))
            }
            ("iprange", 1) => family.and_then(|family| address_ranges(family, info)),
            ("mark", 1) => mark(info),
            ("multiport", 1) => port_list(info),
            ("tcp", 0) => tcp(info),
            ("udp" | "udplite", 0) => u8_at(info, 8).and_then(|inverted| ports(info, inverted)),
            _ => None,
        };
        if !PASSIVE.contains(&name) {
            line.act(Action::Alter);
        }
        matches.unwrap_or(vec![Match::Unknown]).into_iter().for_each(|it| line.require(it));
    }

    pub fn action(&self) -> Action {
        let (name, info) = (str::from_utf8(self.name).unwrap_or_default(), self.info);
        match (name, u32_at(info, 0).zip(u32_at(info, 4))) {
            ("MARK", Some((flip, mask))) if self.revision == 2 => {
                Action::Mark { keep: !mask, flip }
            }
            ("CT", _) if u16_at(info, 0).is_some_and(|it| it & XT_CT_NOTRACK != 0) => {
                Action::NoTrack
            }
            ("CT", _) if info.get(XT_CT_HELPER).is_some_and(|&it| it != 0) => Action::Helper,
            ("NOTRACK", _) => Action::NoTrack,
            ("REJECT", _) => Action::Reject,
            ("NFQUEUE", _) => Action::Queue,
            ("LOG" | "NFLOG" | "TRACE" | "AUDIT", _) => Action::Log,
            ("MASQUERADE", _) => Action::Masquerade,
            ("SNAT", _) => Action::Snat,
            ("DNAT" | "REDIRECT", _) => Action::Dnat,
            _ if ALTERING.contains(&name) => Action::Alter,
            _ => Action::Unknown,
        }
    }
}

fn address_types(family: Family, revision: u32, info: &[u8]) -> Option<Vec<Match>> {
    let flags = match revision {
        0 => u32::from(u32_at(info, 4)? != 0) | u32::from(u32_at(info, 8)? != 0) << 1,
        _ => u32_at(info, 4)?,
    };
    // The higher flags ask about one device's addresses.
    if flags > 0b11 {
        return None;
    }
    let mut matches = Vec::new();
    for (index, field) in [Field::SourceType, Field::DestinationType].into_iter().enumerate() {
        let bits = u16_at(info, 2 * index)?;
        // IPv6 reads other types off the address, and wants all of several to hold.
        if family == Family::V6
            && ![0, 1 << libc::RTN_LOCAL, 1 << libc::RTN_MULTICAST].contains(&bits)
        {
            return None;
        }
        if bits != 0 {
            let types = Ranges::of((0..16u8).filter(|kind| bits >> kind & 1 != 0));
            matches.push(Match::Within(field, types.inverted_if(flags >> index & 1 != 0)));
        }
    }
    Some(matches)
}

fn address_ranges(family: Family, info: &[u8]) -> Option<Vec<Match>> {
    let length = if family == Family::V4 { 4 } else { 16 };
    let address = |index: usize| big_endian(info.get(16 * index..)?.get(..length)?);
    let flags = u8_at(info, 64)?;
    let mut matches = Vec::new();
    for (index, field) in [Field::Source, Field::Destination].into_iter().enumerate() {
        if flags >> index & 1 != 0 {
            let range = Ranges::between(address(2 * index)?, address(2 * index + 1)?);
            matches.push(Match::Within(field, range.inverted_if(flags >> (4 + index) & 1 != 0)));
        }
    }
    Some(matches)
}

fn mark(info: &[u8]) -> Option<Vec<Match>> {
    let (value, mask, inverted) = (u32_at(info, 0)?, u32_at(info, 4)?, u8_at(info, 8)? != 0);
    Some(vec![Match::Mark { mask, value, inverted }])
}

fn ports(info: &[u8], inversions: u8) -> Option<Vec<Match>> {
    let mut matches = Vec::new();
    for (index, field) in [Field::SourcePort, Field::DestinationPort].into_iter().enumerate() {
        let (first, last) = (u16_at(info, 4 * index)?, u16_at(info, 4 * index + 2)?);
        let inverted = inversions >> index & 1 != 0;
        if inverted || (first, last) != (0, u16::MAX) {
            matches.push(Match::Within(field, Ranges::between(first, last).inverted_if(inverted)));
        }
    }
    Some(matches)
}

fn tcp(info: &[u8]) -> Option<Vec<Match>> {
    let inversions = u8_at(info, 11)?;
    let mut matches = ports(info, inversions)?;
    // An option, or flags.
    if info.get(8..11)? != [0; 3] || inversions > 0b11 {
        matches.push(Match::Unknown);
    }
    Some(matches)
}

fn port_list(info: &[u8]) -> Option<Vec<Match>> {
    let field = match u8_at(info, 0)? {
        0 => Field::SourcePort,
        1 => Field::DestinationPort,
        _ => return None,
    };
    let port = |index: usize| u16_at(info.get(2..32)?, 2 * index).map(u128::from);
    let (mut ranges, mut index) = (Vec::new(), 0);
    while index < u8_at(info, 1)?.into() {
        let last = index + usize::from(u8_at(info, 32 + index)? != 0);
        ranges.push((port(index)?, port(last)?));
        index = last + 1;
    }
    Some(vec![Match::Within(field, Ranges::new(ranges).inverted_if(u8_at(info, 47)? != 0))])
}
