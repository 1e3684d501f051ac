//! Writes Weir's accept rules into nftables' chains.

use std::io;

use weir_netlink::{attribute, big_endian, nested, string};
use weir_plan::netfilter::{MASQUERADE_MARK, TableFamily};

use super::listing::{Listing, NFTA_RULE_CHAIN, NFTA_RULE_HANDLE, NFTA_TABLE, Nftables, message};
use super::rule::{
    NFTA_EXPR_DATA, NFTA_EXPR_NAME, NFTA_RULE_EXPRESSIONS, NFTA_RULE_USERDATA, UDATA_COMMENT,
};
use crate::layout::{self, Accept, Slot, Wanted};
use crate::xtables::Extension;

const NFTA_LIST_ELEM: u16 = 1;
const NFTA_RULE_COMPAT: u16 = 5;
const NFTA_RULE_POSITION: u16 = 6;
const ATTEMPTS: usize = 10;

type Change = (u16, u16, [u8; 4], Vec<u8>);

pub fn reconcile(wanted: Option<Wanted>) -> io::Result<()> {
    let Some(mut nftables) = Nftables::open()? else { return Ok(()) };
    for _ in 0..ATTEMPTS {
        let generation = nftables.generation()?;
        let mut changes = Vec::new();
        for listing in nftables.tables()? {
            let is_routed = ![TableFamily::Bridge, TableFamily::Netdev].contains(&listing.family);
            if is_routed && !listing.is_owned {
                let wanted = wanted.filter(|_| !listing.is_dormant);
                changes.extend(table_changes(&mut nftables, &listing, wanted)?);
            }
        }
        if changes.is_empty() && nftables.generation()? != generation {
            continue;
        }
        match nftables.0.batch_at(Some(generation), &changes) {
            Err(error) if error.raw_os_error() == Some(libc::ERESTART) => {}
            outcome => return outcome,
        }
    }
    Err(io::Error::new(io::ErrorKind::ResourceBusy, "nftables' rules keep changing"))
}

fn table_changes(
    nftables: &mut Nftables,
    listing: &Listing,
    wanted: Option<Wanted>,
) -> io::Result<Vec<Change>> {
    // NAT chains are no firewall, and may be very large.
    let contents = nftables.read(listing, |it| !it.is_nat && layout::HOOKS.contains(&it.hook))?;
    let mut changes = Vec::new();
    for (base, handles) in &contents.bases {
        let Some(slots) = layout::arrange(&contents.table, base, wanted) else { continue };
        let Some(chain) = listing.chains.get(&base.0) else { continue };
        let place = [string(NFTA_TABLE, &listing.name), string(NFTA_RULE_CHAIN, chain)].concat();
        let mut change = |kind, flags: i32, attributes: &[Vec<u8>]| {
            let attributes = [place.clone(), attributes.concat()].concat();
            changes.push((message(kind), flags as u16, listing.header, attributes));
        };
        for (index, handle) in handles.iter().enumerate() {
            if !slots.contains(&Slot::Keep(index)) {
                change(libc::NFT_MSG_DELRULE, 0, &[attribute(NFTA_RULE_HANDLE, handle)]);
            }
        }
        for (index, slot) in slots.iter().enumerate() {
            let Slot::Add(accept) = slot else { continue };
            let next = slots.iter().skip(index).find_map(|slot| match slot {
                Slot::Keep(index) => handles.get(*index),
                Slot::Add(_) => None,
            });
            // Without the flag to append, a rule goes before the one at its position.
            let (flags, position) = match next {
                Some(handle) => (0, attribute(NFTA_RULE_POSITION, handle)),
                None => (libc::NLM_F_APPEND, Vec::new()),
            };
            change(libc::NFT_MSG_NEWRULE, libc::NLM_F_CREATE | flags, &[position, encode(accept)]);
        }
    }
    Ok(changes)
}

/// In the form that iptables-nft gives such a rule, since it lists no table that holds another.
fn encode(accept: &Accept) -> Vec<u8> {
    let mut expressions = match *accept {
        Accept::From(device) => device_is(libc::NFT_META_IIFNAME, device),
        Accept::To(device) => device_is(libc::NFT_META_OIFNAME, device),
        Accept::Masqueraded => extension(Extension::marked(MASQUERADE_MARK)),
        Accept::Established => extension(Extension::established()),
        Accept::HealthPort(port) => {
            let tcp = meta_is(libc::NFT_META_L4PROTO, &[libc::IPPROTO_TCP as u8]);
            [tcp, extension(Extension::tcp_port(port))].concat()
        }
    };
    let verdict = nested(2, &[nested(2, &[big_endian(1, libc::NF_ACCEPT as u32)])]);
    expressions.push(expression("counter", &[]));
    expressions
        .push(expression("immediate", &[big_endian(1, libc::NFT_REG_VERDICT as u32), verdict]));
    let comment = accept.comment();
    let comment = [&[UDATA_COMMENT, comment.len() as u8 + 1], comment.as_bytes(), &[0]].concat();
    // The `tcp` match loads only into a rule that declares its protocol.
    let protocol = matches!(accept, Accept::HealthPort(_)).then(|| {
        nested(NFTA_RULE_COMPAT, &[big_endian(1, libc::IPPROTO_TCP as u32), big_endian(2, 0)])
    });
    let rule = [nested(NFTA_RULE_EXPRESSIONS, &expressions), protocol.unwrap_or_default()];
    [rule.concat(), attribute(NFTA_RULE_USERDATA, &comment)].concat()
}

fn device_is(key: i32, device: &str) -> Vec<Vec<u8>> {
    meta_is(key, &[device.as_bytes(), &[0]].concat())
}

fn meta_is(key: i32, value: &[u8]) -> Vec<Vec<u8>> {
    let register = big_endian(1, libc::NFT_REG_1 as u32);
    let equals = big_endian(2, libc::NFT_CMP_EQ as u32);
    vec![
        expression("meta", &[register.clone(), big_endian(2, key as u32)]),
        expression("cmp", &[register, equals, nested(3, &[attribute(1, value)])]),
    ]
}

fn extension(Extension { name, revision, info }: Extension<Vec<u8>>) -> Vec<Vec<u8>> {
    vec![expression("match", &[string(1, name), big_endian(2, revision), attribute(3, &info)])]
}

fn expression(name: &str, data: &[Vec<u8>]) -> Vec<u8> {
    nested(NFTA_LIST_ELEM, &[string(NFTA_EXPR_NAME, name), nested(NFTA_EXPR_DATA, data)])
}
