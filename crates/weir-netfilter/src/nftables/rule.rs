//! Decodes an nftables rule, by running its expressions on what is known of the registers.
//!
//! Each expression's attributes are numbered as in the kernel's `linux/netfilter/nf_tables.h`.

use weir_model::Family;
use weir_netlink::Attributes;
use weir_plan::netfilter::{Action, Field, Match, Ranges, TableFamily};

use super::set::{self, Set};
use super::value::{Registers, Value};
use crate::bytes::{big_endian, c_string, u32_at};
use crate::line::Line;
use crate::xtables::Extension;

pub const NFTA_RULE_EXPRESSIONS: u16 = 4;
pub const NFTA_RULE_USERDATA: u16 = 7;
pub const NFTA_EXPR_NAME: u16 = 1;
pub const NFTA_EXPR_DATA: u16 = 2;
/// The kind of the entry in a rule's user data that holds its comment.
pub const UDATA_COMMENT: u8 = 0;

const NFT_OBJECT_CT_HELPER: u32 = 3;
const VERDICT_REGISTER: u32 = 0;
const NFT_FIB_RESULT_ADDRTYPE: u32 = 3;
const NFT_OBJECT_COUNTER: u32 = 1;

struct Decoder<S> {
    table: TableFamily,
    /// Known from the table, or from a match earlier in the rule.
    family: Option<Family>,
    registers: Registers,
    line: Line,
    sets: S,
}

/// `sets` finds a set of the rule's table by its name.
pub fn decode(
    rule: Attributes,
    table: TableFamily,
    sets: impl FnMut(&[u8]) -> Option<Set>,
) -> Line {
    let (registers, line) = Default::default();
    let mut decoder = Decoder { table, family: table.only(), registers, line, sets };
    decoder.line.comment = comment(rule.bytes(NFTA_RULE_USERDATA).unwrap_or_default()).into();
    for (_, expression) in rule.nested(NFTA_RULE_EXPRESSIONS).iter() {
        let expression = Attributes(expression);
        let name = c_string(expression.bytes(NFTA_EXPR_NAME).unwrap_or_default());
        if decoder.run(name, expression.nested(NFTA_EXPR_DATA)).is_none() {
            decoder.line.act(Action::Unknown);
            decoder.line.require(Match::Unknown);
            decoder.registers = Registers::default();
        }
    }
    decoder.line
}

fn comment(mut data: &[u8]) -> &[u8] {
    while let [kind, length, rest @ ..] = data {
        let Some((value, rest)) = rest.split_at_checked((*length).into()) else { break };
        if *kind == UDATA_COMMENT {
            return c_string(value);
        }
        data = rest;
    }
    &[]
}

impl<S: FnMut(&[u8]) -> Option<Set>> Decoder<S> {
    /// Gives nothing for an expression that it does not know.
    fn run(&mut self, name: &[u8], data: Attributes) -> Option<()> {
        let has = |kind| data.bytes(kind).is_some();
        match name {
            b"counter" | b"last" => {}
            b"objref" if data.big_endian(1) == Some(NFT_OBJECT_COUNTER) => {}
            b"limit" | b"quota" | b"connlimit" => self.line.require(Match::Unknown),
            b"match" => extension(data)?.add_match(self.table.only(), &mut self.line),
            b"target" => self.line.act(extension(data)?.action()),
            b"immediate" => self.immediate(data)?,
            b"cmp" => self.compare(data)?,
            b"range" => self.range(data)?,
            b"lookup" => self.look_up(data)?,
            b"bitwise" => self.bitwise(data)?,
            b"payload" if has(1) => self.payload(data)?,
            b"meta" if has(1) => self.meta(data)?,
            b"meta" => self.set_meta(data)?,
            b"ct" if has(1) => self.load_unknown(data, 1)?,
            b"fib" => self.fib(data)?,
            b"exthdr" | b"rt" | b"osf" | b"numgen" | b"xfrm" if has(1) => {
                self.load_unknown(data, 1)?
            }
            b"byteorder" | b"hash" | b"socket" | b"tunnel" => self.load_unknown(data, 2)?,
            b"payload" | b"ct" | b"exthdr" | b"flow_offload" | b"dup" => {
                self.line.act(Action::Alter)
            }
            b"objref" if data.big_endian(1) == Some(NFT_OBJECT_CT_HELPER) => {
                self.line.act(Action::Helper)
            }
            b"dynset" | b"objref" => {
                self.line.act(Action::Alter);
                self.line.require(Match::Unknown);
            }
            b"log" => self.line.act(Action::Log),
            b"reject" => self.line.act(Action::Reject),
            b"queue" => self.line.act(Action::Queue),
            b"notrack" => self.line.act(Action::NoTrack),
            b"masq" => self.line.act(Action::Masquerade),
            b"redir" => self.line.act(Action::Dnat),
            b"nat" => self.nat(data)?,
            _ => return None,
        }
        Some(())
    }

    fn require(&mut self, matches: Vec<Match>) {
        for condition in matches {
            if let Match::Within(Field::IpVersion, versions) = &condition {
                let family = |version| if version == 4 { Family::V4 } else { Family::V6 };
                self.family = self.family.or(versions.single().map(family));
            }
            self.line.require(condition);
        }
    }

    /// A load ends the rule if the packet has no such thing.
    fn load_unknown(&mut self, data: Attributes, destination: u16) -> Option<()> {
        self.registers.set(data.big_endian(destination)?, Value::Unknown);
        self.line.require(Match::Unknown);
        Some(())
    }

    fn immediate(&mut self, data: Attributes) -> Option<()> {
        match (data.big_endian(1)?, data.nested(2)) {
            (VERDICT_REGISTER, datum) => {
                set::verdict(datum).into_iter().for_each(|it| self.line.act(it))
            }
            (register, datum) => {
                let word = u32_at(set::value(datum)?, 0)
                    .filter(|_| set::value(datum).is_some_and(|it| it.len() == 4));
                let value = word.map_or(Value::Unknown, |flip| Value::Mark { keep: 0, flip });
                self.registers.set(register, value);
            }
        }
        Some(())
    }

    fn compare(&mut self, data: Attributes) -> Option<()> {
        let (register, bytes) = (data.big_endian(1)?, set::value(data.nested(3))?);
        let number = big_endian(bytes)?;
        let set = match data.big_endian(2)?.cast_signed() {
            libc::NFT_CMP_EQ => Ranges::of([number]),
            libc::NFT_CMP_NEQ => Ranges::of([number]).complement(),
            libc::NFT_CMP_LT => Ranges::between(number, u128::MAX).complement(),
            libc::NFT_CMP_LTE => Ranges::between(0u8, number),
            libc::NFT_CMP_GT => Ranges::between(0u8, number).complement(),
            libc::NFT_CMP_GTE => Ranges::between(number, u128::MAX),
            _ => return None,
        };
        self.require(self.registers.get(register).within(bytes.len(), &set));
        Some(())
    }

    fn range(&mut self, data: Attributes) -> Option<()> {
        let (first, last) = (set::value(data.nested(3))?, set::value(data.nested(4))?);
        let set = Ranges::between(big_endian(first)?, big_endian(last)?);
        let set = set.inverted_if(data.big_endian(2)? != 0);
        self.require(self.registers.get(data.big_endian(1)?).within(first.len(), &set));
        Some(())
    }

    fn look_up(&mut self, data: Attributes) -> Option<()> {
        let (set, register) = ((self.sets)(c_string(data.bytes(1)?))?, data.big_endian(2)?);
        let key = self.registers.get(register);
        // A jump may change the mark before the map's next verdict is tried.
        let is_verdict_map = data.big_endian(3) == Some(VERDICT_REGISTER);
        let keys = set.keys.filter(|_| !(is_verdict_map && matches!(key, Value::Mark { .. })));
        let test = |ranges: &Ranges| key.within(set.key_length, ranges);
        match keys {
            Some(groups) if is_verdict_map => {
                for (action, ranges) in groups {
                    action.into_iter().for_each(|action| self.line.act_if(test(&ranges), action));
                }
                self.line.require(Match::Unknown);
            }
            None if is_verdict_map => {
                self.line.require(Match::Unknown);
                set.verdicts.into_iter().for_each(|action| self.line.act(action));
            }
            Some(groups) => {
                let all = Ranges::new(groups.iter().flat_map(|(_, keys)| keys.ranges()).copied());
                let inverted = data.big_endian(5).unwrap_or(0) & 1 != 0;
                self.require(test(&all.inverted_if(inverted)));
            }
            None => self.line.require(Match::Unknown),
        }
        if let Some(destination) = data.big_endian(3).filter(|_| !is_verdict_map) {
            self.registers.set(destination, Value::Unknown);
        }
        Some(())
    }

    fn bitwise(&mut self, data: Attributes) -> Option<()> {
        let source = self.registers.get(data.big_endian(1)?);
        // Shifts, and operations on two registers, have neither.
        let [and, xor] = [4, 5].map(|kind| set::value(data.nested(kind)).unwrap_or_default());
        self.registers.set(data.big_endian(2)?, source.masked(and, xor));
        Some(())
    }

    fn payload(&mut self, data: Attributes) -> Option<()> {
        const NETWORK: i32 = libc::NFT_PAYLOAD_NETWORK_HEADER;
        const TRANSPORT: i32 = libc::NFT_PAYLOAD_TRANSPORT_HEADER;
        let (base, offset) = (data.big_endian(2)?.cast_signed(), data.big_endian(3)?);
        let length = data.big_endian(4)? as usize;
        let value = match (base, self.family, offset) {
            (NETWORK, Some(Family::V4), 9) => Value::load(Field::Protocol, 1, length),
            (NETWORK, Some(Family::V4), 12) => Value::load(Field::Source, 4, length),
            (NETWORK, Some(Family::V4), 16) => Value::load(Field::Destination, 4, length),
            (NETWORK, Some(Family::V6), 6) if length == 1 => Value::NextHeader,
            (NETWORK, Some(Family::V6), 8) => Value::load(Field::Source, 16, length),
            (NETWORK, Some(Family::V6), 24) => Value::load(Field::Destination, 16, length),
            (TRANSPORT, _, 0) => Value::load(Field::SourcePort, 2, length),
            (TRANSPORT, _, 2) => Value::load(Field::DestinationPort, 2, length),
            _ => return self.load_unknown(data, 1),
        };
        self.registers.set(data.big_endian(1)?, value);
        Some(())
    }

    fn meta(&mut self, data: Attributes) -> Option<()> {
        let version = |v4: &[u8], v6: &[u8]| {
            Value::Choice(Field::IpVersion, vec![(4, v4.into()), (6, v6.into())])
        };
        let value = match data.big_endian(2)?.cast_signed() {
            libc::NFT_META_MARK => Value::Mark { keep: u32::MAX, flip: 0 },
            libc::NFT_META_L4PROTO => Value::load(Field::Protocol, 1, 1),
            libc::NFT_META_PROTOCOL => version(&[0x08, 0x00], &[0x86, 0xdd]),
            libc::NFT_META_NFPROTO
                if ![TableFamily::Bridge, TableFamily::Netdev].contains(&self.table) =>
            {
                version(&[libc::NFPROTO_IPV4 as u8], &[libc::NFPROTO_IPV6 as u8])
            }
            _ => return self.load_unknown(data, 1),
        };
        self.registers.set(data.big_endian(1)?, value);
        Some(())
    }

    fn set_meta(&mut self, data: Attributes) -> Option<()> {
        let action =
            match (data.big_endian(2)?.cast_signed(), self.registers.get(data.big_endian(3)?)) {
                (libc::NFT_META_MARK, Value::Mark { keep, flip }) => Action::Mark { keep, flip },
                _ => Action::Alter,
            };
        self.line.act(action);
        // Some may hold the mark as it was.
        self.registers = Registers::default();
        Some(())
    }

    fn fib(&mut self, data: Attributes) -> Option<()> {
        // With other flags it asks about a device, or a mark.
        let field = match (data.big_endian(2)?, data.big_endian(3)?) {
            (NFT_FIB_RESULT_ADDRTYPE, 1) => Field::SourceType,
            (NFT_FIB_RESULT_ADDRTYPE, 2) => Field::DestinationType,
            _ => return self.load_unknown(data, 1),
        };
        let types =
            (0..=libc::RTN_XRESOLVE).map(|kind| (kind, u32::from(kind).to_ne_bytes().into()));
        self.registers.set(data.big_endian(1)?, Value::Choice(field, types.collect()));
        Some(())
    }

    fn nat(&mut self, data: Attributes) -> Option<()> {
        let is_source = data.big_endian(1)?.cast_signed() == libc::NFT_NAT_SNAT;
        // In an inet table it passes over the packets of the other family.
        let version: Option<u8> = match data.big_endian(2)?.cast_signed() {
            libc::NFPROTO_IPV4 => Some(4),
            libc::NFPROTO_IPV6 => Some(6),
            _ => None,
        };
        let only = version.map(|version| Match::Within(Field::IpVersion, Ranges::of([version])));
        self.line.act_if(only, if is_source { Action::Snat } else { Action::Dnat });
        Some(())
    }
}

fn extension(data: Attributes<'_>) -> Option<Extension<&[u8]>> {
    Some(Extension {
        name: c_string(data.bytes(1)?),
        revision: data.big_endian(2)?,
        info: data.bytes(3)?,
    })
}
