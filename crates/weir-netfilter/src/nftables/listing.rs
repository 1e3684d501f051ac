//! Asks the kernel for nftables' tables, chains, rules and sets.

use std::collections::HashMap;
use std::io;

use weir_netlink::{Attributes, Message, Netlink, netfilter_header, string};
use weir_plan::netfilter::{Backend, BaseChain, Hook, Name, Table, TableFamily};

use super::rule;
use super::set::Set;
use crate::bytes::c_string;
use crate::line::Line;
use crate::reach::{self, Base};

/// Every message names its table in the first attribute.
pub const NFTA_TABLE: u16 = 1;
pub const NFTA_RULE_CHAIN: u16 = 2;
pub const NFTA_RULE_HANDLE: u16 = 3;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NFTA_HOOK_DEV: u16 = 3;
const NFTA_HOOK_DEVS: u16 = 4;
const NFTA_DEVICE_NAME: u16 = 1;
const NFTA_SET_NAME: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_GEN_ID: u16 = 1;
const NFT_TABLE_F_DORMANT: u32 = 1;
const NFT_TABLE_F_OWNER: u32 = 2;
/// The most elements of one set that are read, and the most messages that they may fill.
const ELEMENTS: usize = 2048;
const ELEMENT_MESSAGES: usize = 8;

/// A socket to nftables.
pub struct Nftables(pub Netlink);

/// A table and the names of its chains, before any rule is read.
pub struct Listing {
    pub family: TableFamily,
    pub header: [u8; 4],
    pub name: Vec<u8>,
    pub is_dormant: bool,
    /// Only the process that made it may change it.
    pub is_owned: bool,
    /// The kernel's spelling of each.
    pub chains: HashMap<Name, Vec<u8>>,
    /// Nothing stands for a hook that is not known.
    pub bases: Vec<(Name, Option<BaseChain>)>,
}

/// What was read of a table.
pub struct Contents {
    pub table: Table,
    /// Each base chain, with the kernel's handles of its rules.
    pub bases: Vec<(Base, Vec<Vec<u8>>)>,
}

pub fn message(kind: i32) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16
}

impl Nftables {
    /// Nothing on a kernel without nftables.
    pub fn open() -> io::Result<Option<Self>> {
        let opened = Netlink::open(libc::NETLINK_NETFILTER).map(Self);
        match opened.and_then(|nftables| nftables.generation().map(|_| nftables)) {
            Err(error)
                if [Some(libc::EPROTONOSUPPORT), Some(libc::EINVAL)]
                    .contains(&error.raw_os_error()) =>
            {
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    /// It changes with each change to any table.
    pub fn generation(&self) -> io::Result<u32> {
        let answer = self.0.get(message(libc::NFT_MSG_GETGEN), &netfilter_header(0), &[])?;
        answer.attributes().big_endian(NFTA_GEN_ID).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// All but Weir's own, and those for ARP.
    pub fn tables(&self) -> io::Result<Vec<Listing>> {
        let list = |kind| self.0.list(message(kind), &netfilter_header(0), &[]);
        let mut tables =
            Vec::from_iter(list(libc::NFT_MSG_GETTABLE)?.iter().filter_map(Listing::new));
        for chain in list(libc::NFT_MSG_GETCHAIN)? {
            let (family, chain) = (chain.byte_at(0), chain.attributes());
            let is_its = |table: &&mut Listing| {
                table.header[0] == family && table.name == text(chain, NFTA_TABLE)
            };
            if let Some(table) = tables.iter_mut().find(is_its) {
                table.add(chain);
            }
        }
        Ok(tables)
    }

    /// The base chains at the `wanted` hooks, and what they lead to.
    pub fn read(
        &mut self,
        listing: &Listing,
        wanted: impl Fn(&BaseChain) -> bool,
    ) -> io::Result<Contents> {
        let (family, name) = (listing.family, Name::new(&listing.name));
        let mut table =
            Table { backend: Backend::Nftables, family, name, chains: Default::default() };
        let (mut bases, mut handles, mut sets) = (Vec::new(), Vec::new(), HashMap::new());
        for (name, base) in &listing.bases {
            if let Some(base) = base.as_ref().filter(|base| wanted(base)) {
                let rules = self.rules(listing, name, usize::MAX)?.unwrap_or_default();
                let handle = |it: &Message| {
                    it.attributes().bytes(NFTA_RULE_HANDLE).unwrap_or_default().to_vec()
                };
                handles.push(rules.iter().map(handle).collect());
                bases.push((name.clone(), base.clone(), self.decode(listing, &rules, &mut sets)));
            }
        }
        reach::fill(&mut table, &bases, |name, limit| {
            Ok(self
                .rules(listing, name, limit)?
                .map(|rules| self.decode(listing, &rules, &mut sets)))
        })?;
        Ok(Contents { table, bases: bases.into_iter().zip(handles).collect() })
    }

    fn rules(
        &mut self,
        table: &Listing,
        chain: &Name,
        limit: usize,
    ) -> io::Result<Option<Vec<Message>>> {
        let Some(chain) = table.chains.get(chain) else { return Ok(None) };
        let filter = [string(NFTA_TABLE, &table.name), string(NFTA_RULE_CHAIN, chain)].concat();
        self.0.list_up_to(message(libc::NFT_MSG_GETRULE), &table.header, &filter, limit)
    }

    fn decode(
        &mut self,
        table: &Listing,
        rules: &[Message],
        sets: &mut HashMap<Vec<u8>, Option<Set>>,
    ) -> Vec<Line> {
        // A rule whose set cannot be read is unknown.
        let mut set = |name: &[u8]| {
            sets.entry(name.into()).or_insert_with(|| self.set(table, name).ok()).clone()
        };
        rules.iter().map(|rule| rule::decode(rule.attributes(), table.family, &mut set)).collect()
    }

    fn set(&mut self, table: &Listing, name: &[u8]) -> io::Result<Set> {
        let filter = [string(NFTA_TABLE, &table.name), string(NFTA_SET_NAME, name)].concat();
        let set = self.0.get_by(message(libc::NFT_MSG_GETSET), &table.header, &filter)?;
        let kind = message(libc::NFT_MSG_GETSETELEM);
        let lists = self.0.list_up_to(kind, &table.header, &filter, ELEMENT_MESSAGES)?;
        let elements = lists.as_ref().map(|lists| {
            let lists = lists.iter().map(|it| it.attributes().nested(NFTA_SET_ELEM_LIST_ELEMENTS));
            Vec::from_iter(lists.flat_map(Attributes::iter).map(|(_, element)| Attributes(element)))
        });
        Ok(Set::decode(set.attributes(), elements.as_deref().filter(|it| it.len() <= ELEMENTS)))
    }
}

impl Listing {
    fn new(table: &Message) -> Option<Self> {
        let name = text(table.attributes(), NFTA_TABLE);
        let family = match table.byte_at(0).into() {
            libc::NFPROTO_IPV4 => TableFamily::Ip,
            libc::NFPROTO_IPV6 => TableFamily::Ip6,
            libc::NFPROTO_INET if name != b"weir" => TableFamily::Inet,
            libc::NFPROTO_BRIDGE => TableFamily::Bridge,
            libc::NFPROTO_NETDEV => TableFamily::Netdev,
            _ => return None,
        };
        let flags = table.attributes().big_endian(NFTA_TABLE_FLAGS).unwrap_or(0);
        Some(Self {
            family,
            header: netfilter_header(table.byte_at(0)),
            name: name.into(),
            is_dormant: flags & NFT_TABLE_F_DORMANT != 0,
            is_owned: flags & NFT_TABLE_F_OWNER != 0,
            chains: HashMap::new(),
            bases: Vec::new(),
        })
    }

    fn add(&mut self, chain: Attributes) {
        let name = text(chain, NFTA_CHAIN_NAME);
        self.chains.insert(Name::new(name), name.into());
        if chain.bytes(NFTA_CHAIN_HOOK).is_some() {
            self.bases.push((Name::new(name), base_chain(self.family, chain)));
        }
    }
}

fn base_chain(family: TableFamily, chain: Attributes) -> Option<BaseChain> {
    use Hook::*;
    let place = chain.nested(NFTA_CHAIN_HOOK);
    let hooks: &[Hook] = match family {
        TableFamily::Netdev => &[Ingress, Egress],
        _ => &[Prerouting, Input, Forward, Output, Postrouting, Ingress],
    };
    let name = |bytes| String::from_utf8(c_string(bytes).into()).ok();
    // A pattern stands for any device.
    let listed = place.nested(NFTA_HOOK_DEVS).iter();
    let devices = match place.bytes(NFTA_HOOK_DEVS) {
        Some(_) => listed.map(|(kind, it)| name(it).filter(|_| kind == NFTA_DEVICE_NAME)).collect(),
        None => place.bytes(NFTA_HOOK_DEV).and_then(name).map(|name| vec![name]),
    };
    Some(BaseChain {
        hook: *hooks.get(place.big_endian(NFTA_HOOK_HOOKNUM)? as usize)?,
        priority: place.big_endian(NFTA_HOOK_PRIORITY)?.cast_signed(),
        is_nat: text(chain, NFTA_CHAIN_TYPE) == b"nat",
        policy_drops: chain.big_endian(NFTA_CHAIN_POLICY)?.cast_signed() != libc::NF_ACCEPT,
        devices: devices.unwrap_or_default(),
    })
}

fn text(attributes: Attributes<'_>, kind: u16) -> &[u8] {
    c_string(attributes.bytes(kind).unwrap_or_default())
}
