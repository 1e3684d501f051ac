//! What nftables' registers hold while a rule runs, and what a test of one says about the packet.

use weir_plan::netfilter::{Field, Match, Ranges};

use crate::bytes::{big_endian, ones, u32_at};

/// Hop-by-hop options, routing, fragment, AH and destination options.
const EXTENSION_HEADERS: [u128; 5] = [0, 43, 44, 51, 60];

/// The contents of a register.
#[derive(Clone, Debug)]
pub enum Value {
    /// The first `length` bytes of a field in network byte order, which has `width`. Only the bits
    /// of `mask` are kept, and they come first.
    Prefix {
        field: Field,
        width: usize,
        length: usize,
        mask: u128,
    },
    /// One of a few byte strings, each of which stands for a value of the field.
    Choice(Field, Vec<(u8, Vec<u8>)>),
    /// IPv6's next header, which is the transport protocol unless it is an extension header.
    NextHeader,
    /// `mark & keep ^ flip`. With nothing kept, it is a constant.
    Mark {
        keep: u32,
        flip: u32,
    },
    Unknown,
}

/// The registers that are known, each by its first 32-bit word.
#[derive(Default)]
pub struct Registers(Vec<(usize, Value)>);

impl Value {
    /// The `length` bytes at the start of a field that has `width`.
    pub fn load(field: Field, width: usize, length: usize) -> Self {
        match length {
            1.. if length <= width => Self::Prefix { field, width, length, mask: ones(length) },
            _ => Self::Unknown,
        }
    }

    fn length(&self) -> usize {
        match self {
            Self::Prefix { length, .. } => *length,
            Self::Choice(_, choices) => choices.first().map_or(0, |(_, bytes)| bytes.len()),
            Self::NextHeader => 1,
            Self::Mark { .. } | Self::Unknown => 4,
        }
    }

    /// `value & and ^ xor`
    pub fn masked(&self, and: &[u8], xor: &[u8]) -> Self {
        let fits = [and.len(), xor.len()] == [self.length(); 2];
        let words = u32_at(and, 0).zip(u32_at(xor, 0));
        match (self, big_endian(and), words) {
            (&Self::Prefix { field, width, length, mask }, Some(and), _)
                if fits && xor.iter().all(|&byte| byte == 0) =>
            {
                let host = ones(length) & !(mask & and);
                if host & host.wrapping_add(1) == 0 {
                    Self::Prefix { field, width, length, mask: mask & and }
                } else {
                    Self::Unknown
                }
            }
            (Self::Mark { keep, flip }, _, Some((and, xor))) if fits => {
                Self::Mark { keep: keep & and, flip: flip & and ^ xor }
            }
            _ => Self::Unknown,
        }
    }

    /// The matches that hold when its first `length` bytes, as a big-endian number, are in `set`.
    pub fn within(&self, length: usize, set: &Ranges) -> Vec<Match> {
        match *self {
            _ if length != self.length() => vec![Match::Unknown],
            Self::Prefix { field, width, length, mask } => {
                let (host, shift) = (ones(length) & !mask, 8 * (width - length));
                let ranges = set.ranges().iter().filter_map(|&(first, last)| {
                    let first = first.checked_add(host).filter(|&it| it <= ones(length))? & mask;
                    let last = last.min(ones(length)) | host;
                    Some((first << shift, last << shift | ones(width - length)))
                });
                vec![Match::Within(field, Ranges::new(ranges))]
            }
            Self::Choice(field, ref choices) => {
                let is_in = |bytes: &[u8]| big_endian(bytes).is_some_and(|it| set.contains(it));
                let values = choices.iter().filter(|(_, bytes)| is_in(bytes)).map(|it| it.0);
                vec![Match::Within(field, Ranges::of(values))]
            }
            Self::NextHeader if !EXTENSION_HEADERS.iter().any(|&header| set.contains(header)) => {
                vec![Match::Within(Field::Protocol, set.clone()), Match::Unknown]
            }
            Self::Mark { keep, flip } => {
                let equal = set.single().map(|value| (value, false));
                let test = equal.or_else(|| set.complement().single().map(|value| (value, true)));
                let mark = test.and_then(|(value, inverted)| {
                    let value = u32::from_ne_bytes(u32::try_from(value).ok()?.to_be_bytes()) ^ flip;
                    Some(Match::Mark { mask: keep, value, inverted })
                });
                vec![mark.unwrap_or(Match::Unknown)]
            }
            Self::NextHeader | Self::Unknown => vec![Match::Unknown],
        }
    }
}

impl Registers {
    /// Registers 1 to 4 are of 16 bytes, and those from 8 on are the same memory in words.
    fn word(register: u32) -> usize {
        let register = register as usize;
        register.checked_sub(8).unwrap_or_else(|| 4 * register.saturating_sub(1))
    }

    /// Forgets all that follows as well, since the length of an unknown value is unknown too.
    pub fn set(&mut self, register: u32, value: Value) {
        let word = Self::word(register);
        self.0.retain(|(start, held)| start + held.length().div_ceil(4) <= word);
        self.0.push((word, value));
    }

    pub fn get(&self, register: u32) -> Value {
        let found = self.0.iter().find(|(start, _)| *start == Self::word(register));
        found.map_or(Value::Unknown, |(_, value)| value.clone())
    }
}
