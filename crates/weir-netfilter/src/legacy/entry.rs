//! One rule of iptables-legacy: an `ipt_entry` or `ip6t_entry`, its matches, and its target.

use weir_model::Family;
use weir_plan::netfilter::{Action, Field, MASQUERADE_MARK, Match, Name, Ranges};

use crate::bytes::{big_endian, c_string, ones, padded, u8_at, u16_at, u32_at};
use crate::layout::Accept;
use crate::line::Line;
use crate::xtables::Extension;

/// What precedes the data of a match or target: its size, name and revision.
const EXTENSION: usize = 32;
const COUNTERS: usize = 16;
const DEVICE: usize = libc::IFNAMSIZ;
const ACCEPT: i32 = -libc::NF_ACCEPT - 1;
const DROP: i32 = -libc::NF_DROP - 1;
const QUEUE: i32 = -libc::NF_QUEUE - 1;
const RETURN: i32 = -libc::NF_REPEAT - 1;
const INVERT_DEVICES: u8 = 0x03;
const INVERT_ADDRESS: [u8; 2] = [0x08, 0x10];
const INVERT_FRAGMENT: u8 = 0x20;
const INVERT_PROTOCOL: u8 = 0x40;

/// Where a family's entries keep what. They start with two addresses and their masks, then two
/// devices and their masks, and the protocol.
struct Form {
    address: usize,
    flags: usize,
    /// Of the target, and then of the next entry.
    offsets: usize,
    /// The counters come last.
    size: usize,
    goto_flag: u8,
    /// Says that the protocol counts.
    protocol_flag: u8,
}

const V4: Form =
    Form { address: 4, flags: 82, offsets: 88, size: 112, goto_flag: 0x02, protocol_flag: 0 };
const V6: Form =
    Form { address: 16, flags: 131, offsets: 140, size: 168, goto_flag: 0x04, protocol_flag: 0x01 };

fn form(family: Family) -> &'static Form {
    if family == Family::V4 { &V4 } else { &V6 }
}

/// A rule whose parts lie within its bytes.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    family: Family,
    /// Its place in the table.
    pub offset: usize,
    pub bytes: &'a [u8],
    target: usize,
}

impl<'a> Entry<'a> {
    pub fn at(family: Family, table: &'a [u8], offset: usize) -> Option<Self> {
        let (form, rest) = (form(family), table.get(offset..)?);
        let (target, size) =
            (u16_at(rest, form.offsets)?.into(), u16_at(rest, form.offsets + 2)?.into());
        let bytes = rest.get(..size)?;
        (form.size <= target && target + EXTENSION <= size).then_some(Self {
            family,
            offset,
            bytes,
            target,
        })
    }

    pub fn end(&self) -> usize {
        self.offset + self.bytes.len()
    }

    /// All that the kernel does not change by itself.
    pub fn without_counters(&self) -> [&'a [u8]; 2] {
        let size = form(self.family).size;
        [&self.bytes[..size - COUNTERS], &self.bytes[size..]]
    }

    /// The name of the user's chain that it heads. The table's last entry heads one called ERROR.
    pub fn heading(&self) -> Option<Name> {
        let (target, _) = extension(&self.bytes[self.target..])?;
        (target.name == b"ERROR").then(|| Name::new(c_string(target.info)))
    }

    fn verdict(&self) -> Option<i32> {
        let (target, _) = extension(&self.bytes[self.target..])?;
        u32_at(target.info, 0).filter(|_| target.name.is_empty()).map(u32::cast_signed)
    }

    pub fn accepts(&self) -> bool {
        self.verdict() == Some(ACCEPT)
    }

    /// The offset that it leads to. A rule with no target leads to the next.
    pub fn jump(&self) -> Option<usize> {
        self.verdict()?.try_into().ok()
    }

    /// Its bytes, if it led to `offset` instead.
    pub fn jumping_to(&self, offset: u32) -> Vec<u8> {
        let (before, rest) = self.bytes.split_at(self.target + EXTENSION);
        [before, &offset.to_ne_bytes(), rest.get(4..).unwrap_or_default()].concat()
    }

    /// `chain_at` names the chain whose first rule has an offset.
    pub fn decode(&self, chain_at: impl Fn(usize) -> Option<Name>) -> Line {
        self.try_decode(chain_at).unwrap_or_else(Line::unknown)
    }

    fn try_decode(&self, chain_at: impl Fn(usize) -> Option<Name>) -> Option<Line> {
        let (form, mut line) = (form(self.family), Line::default());
        self.header(&mut line)?;
        let mut matches = &self.bytes[form.size..self.target];
        while !matches.is_empty() {
            let found;
            (found, matches) = extension(matches)?;
            found.add_match(Some(self.family), &mut line);
        }
        let is_goto = u8_at(self.bytes, form.flags)? & form.goto_flag != 0;
        line.act(match (self.verdict(), self.jump()) {
            (_, Some(offset)) if offset == self.end() => return Some(line),
            (_, Some(offset)) if is_goto => Action::Goto(chain_at(offset)?),
            (_, Some(offset)) => Action::Jump(chain_at(offset)?),
            (Some(ACCEPT), _) => Action::Accept,
            (Some(DROP), _) => Action::Drop,
            (Some(QUEUE), _) => Action::Queue,
            (Some(RETURN), _) => Action::Return,
            _ => extension(&self.bytes[self.target..])?.0.action(),
        });
        Some(line)
    }

    fn header(&self, line: &mut Line) -> Option<()> {
        let (form, bytes) = (form(self.family), self.bytes);
        let (flags, inversions) = (u8_at(bytes, form.flags)?, u8_at(bytes, form.flags + 1)?);
        let address =
            |index: usize| big_endian(bytes.get(index * form.address..)?.get(..form.address)?);
        for (index, field) in [Field::Source, Field::Destination].into_iter().enumerate() {
            let (network, host) = (address(index)?, ones(form.address) & !address(index + 2)?);
            let inverted = inversions & INVERT_ADDRESS[index] != 0;
            if host & host.wrapping_add(1) != 0 || network & host != 0 {
                line.require(Match::Unknown);
            } else if inverted || host != ones(form.address) {
                let addresses = Ranges::between(network, network | host);
                line.require(Match::Within(field, addresses.inverted_if(inverted)));
            }
        }

        let masks = 4 * form.address + 2 * DEVICE;
        let names_a_device = bytes.get(masks..masks + 2 * DEVICE)?.iter().any(|&byte| byte != 0);
        // The lowest flag asks for a fragment in IPv4, and in IPv6 says that there is a protocol.
        let (wants_fragment, has_protocol) = match self.family {
            Family::V4 => (flags & 1 != 0, true),
            Family::V6 => (false, flags & 1 != 0),
        };
        if names_a_device || wants_fragment || inversions & (INVERT_DEVICES | INVERT_FRAGMENT) != 0
        {
            line.require(Match::Unknown);
        }
        let protocol = u16_at(bytes, masks + 2 * DEVICE)?;
        if has_protocol && protocol != 0 {
            let protocols = Ranges::of([protocol]).inverted_if(inversions & INVERT_PROTOCOL != 0);
            line.require(Match::Within(Field::Protocol, protocols));
        }
        Some(())
    }
}

/// The match or target at the start of `bytes`, and what follows it.
fn extension(bytes: &[u8]) -> Option<(Extension<&[u8]>, &[u8])> {
    let (whole, rest) = bytes.split_at_checked(u16_at(bytes, 0)?.into())?;
    let (name, revision) =
        (c_string(whole.get(2..EXTENSION - 1)?), u8_at(whole, EXTENSION - 1)?.into());
    Some((Extension { name, revision, info: whole.get(EXTENSION..)? }, rest))
}

/// One of Weir's rules, as iptables would write it.
pub fn encode(family: Family, accept: &Accept) -> Vec<u8> {
    let form = form(family);
    let (devices, condition) = match *accept {
        Accept::From(device) => ([device, ""], None),
        Accept::To(device) => (["", device], None),
        Accept::Masqueraded => (["", ""], Some(Extension::marked(MASQUERADE_MARK))),
        Accept::Established => (["", ""], Some(Extension::established())),
        Accept::HealthPort(port) => (["", ""], Some(Extension::tcp_port(port))),
    };
    let pack = |Extension { name, revision, info }: Extension<Vec<u8>>| {
        let size = ((EXTENSION + info.len()) as u16).to_ne_bytes();
        [size.into(), padded(name, EXTENSION - 3), vec![revision as u8], info].concat()
    };
    let matches = condition.into_iter().chain([Extension::comment(&accept.comment())]);
    let matches = Vec::from_iter(matches.flat_map(pack));
    let target =
        pack(Extension { name: Vec::new(), revision: 0, info: padded(ACCEPT.to_ne_bytes(), 8) });

    let mut header = vec![0; 4 * form.address];
    header.extend(devices.iter().flat_map(|name| padded(name, DEVICE)));
    // A mask that takes in the NUL makes the name exact.
    let mask = |name: &str| vec![0xff; if name.is_empty() { 0 } else { name.len() + 1 }];
    header.extend(devices.iter().flat_map(|name| padded(mask(name), DEVICE)));
    if matches!(accept, Accept::HealthPort(_)) {
        header.extend((libc::IPPROTO_TCP as u16).to_ne_bytes());
        header.resize(form.flags, 0);
        header.push(form.protocol_flag);
    }
    header.resize(form.offsets, 0);
    let ends = [matches.len(), matches.len() + target.len()];
    header.extend(ends.iter().flat_map(|end| ((form.size + end) as u16).to_ne_bytes()));
    [padded(header, form.size), matches, target].concat()
}
