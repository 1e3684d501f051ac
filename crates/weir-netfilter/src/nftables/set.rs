//! The contents of nftables' sets and verdict maps.

use weir_netlink::Attributes;
use weir_plan::netfilter::{Action, Name, Ranges};

use crate::bytes::{big_endian, c_string};

const NFTA_SET_FLAGS: u16 = 3;
const NFTA_SET_KEY_LEN: u16 = 5;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_FLAGS: u16 = 3;
const NFTA_SET_ELEM_USERDATA: u16 = 6;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_VERDICT_CHAIN: u16 = 2;
const NFT_SET_ELEM_INTERVAL_END: u32 = 1;

/// What a look-up in a set can find.
#[derive(Clone, Debug)]
pub struct Set {
    pub key_length: usize,
    /// The keys that lead to each verdict, or to none. Nothing if they are not known.
    pub keys: Option<Vec<(Option<Action>, Ranges)>>,
    /// All the verdicts of a verdict map.
    pub verdicts: Vec<Action>,
}

impl Set {
    /// `elements` is nothing if there were too many to read.
    pub fn decode(set: Attributes, elements: Option<&[Attributes]>) -> Self {
        let key_length = set.big_endian(NFTA_SET_KEY_LEN).unwrap_or(0) as usize;
        let Some(elements) = elements else {
            return Self { key_length, keys: None, verdicts: vec![Action::Unknown] };
        };
        let mut verdicts = Vec::new();
        for action in elements.iter().filter_map(|it| verdict(it.nested(NFTA_SET_ELEM_DATA))) {
            if !verdicts.contains(&action) {
                verdicts.push(action);
            }
        }
        let flags = set.big_endian(NFTA_SET_FLAGS).unwrap_or(0).cast_signed();
        // Packets and time change other sets without notice. No packet can add to a set of intervals.
        let is_stable = flags & (libc::NFT_SET_TIMEOUT | libc::NFT_SET_EVAL) == 0
            && flags & (libc::NFT_SET_CONSTANT | libc::NFT_SET_INTERVAL) != 0;
        let keys = is_stable.then(|| keys(elements, flags & libc::NFT_SET_INTERVAL != 0)).flatten();
        Self { key_length, keys, verdicts }
    }
}

fn keys(elements: &[Attributes], are_intervals: bool) -> Option<Vec<(Option<Action>, Ranges)>> {
    let mut bounds = Vec::new();
    for element in elements {
        // Anything else is a second key, a time-out, or an expression that may refuse the match.
        let plain =
            [NFTA_SET_ELEM_KEY, NFTA_SET_ELEM_DATA, NFTA_SET_ELEM_FLAGS, NFTA_SET_ELEM_USERDATA];
        let flags = element.big_endian(NFTA_SET_ELEM_FLAGS).unwrap_or(0);
        if flags > NFT_SET_ELEM_INTERVAL_END
            || element.iter().any(|(kind, _)| !plain.contains(&kind))
        {
            return None;
        }
        let key = big_endian(value(element.nested(NFTA_SET_ELEM_KEY))?)?;
        bounds.push((key, flags == 0, verdict(element.nested(NFTA_SET_ELEM_DATA))));
    }
    // An interval ends before its end's key, where the next may start.
    bounds.sort_by_key(|&(key, starts, _)| (key, starts));
    let mut groups: Vec<(Option<Action>, Vec<_>)> = Vec::new();
    for (index, (first, _, action)) in bounds.iter().enumerate().filter(|(_, bound)| bound.1) {
        let last = match bounds.get(index + 1) {
            _ if !are_intervals => *first,
            Some((next, ..)) => next.checked_sub(1)?,
            None => u128::MAX,
        };
        match groups.iter_mut().find(|(known, _)| known == action) {
            Some((_, ranges)) => ranges.push((*first, last)),
            None => groups.push((action.clone(), vec![(*first, last)])),
        }
    }
    Some(groups.into_iter().map(|(action, ranges)| (action, Ranges::new(ranges))).collect())
}

/// The bytes of a datum that is not a verdict.
pub fn value(data: Attributes<'_>) -> Option<&[u8]> {
    data.bytes(NFTA_DATA_VALUE)
}

/// The verdict in a datum, unless it has none or says to go on.
pub fn verdict(data: Attributes) -> Option<Action> {
    let verdict = Attributes(data.bytes(NFTA_DATA_VERDICT)?);
    let chain = verdict.bytes(NFTA_VERDICT_CHAIN).map(|name| Name::new(c_string(name)));
    Some(match (verdict.big_endian(NFTA_VERDICT_CODE).map(u32::cast_signed), chain) {
        (Some(libc::NFT_CONTINUE), _) => return None,
        (Some(libc::NF_ACCEPT), _) => Action::Accept,
        (Some(libc::NF_DROP), _) => Action::Drop,
        (Some(libc::NF_QUEUE), _) => Action::Queue,
        (Some(libc::NFT_RETURN), _) => Action::Return,
        (Some(libc::NFT_JUMP), Some(chain)) => Action::Jump(chain),
        (Some(libc::NFT_GOTO), Some(chain)) => Action::Goto(chain),
        _ => Action::Unknown,
    })
}
