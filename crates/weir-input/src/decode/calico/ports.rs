//! The protocols, ports and ICMP types of one of Calico's rules.

use weir_model::{L4, Name, Portless, Protocol, Ranges};

use crate::decode::caveats::{Draft, is_given, is_port_name};
use crate::decode::context::Result;
use crate::decode::field::{Field, known};

/// Gives `draft` the ports of `rule`. Sets of traffic are sets of its [bits](weir_model::Traffic::bits).
pub fn read(draft: &mut Draft, rule: Field<'_>) -> Result<()> {
    let everything = Ranges::between(0u8, 0xff_ffffu32);
    let stated = protocol(rule.get("protocol"))?;
    let mut set = stated.map_or(everything.clone(), whole);
    if let Some(other) = protocol(rule.get("notProtocol"))? {
        set = set.minus(&whole(other));
    }
    for (name, negated) in [("icmp", false), ("notICMP", true)] {
        let field = draft.object(rule.get(name), known![type code])?;
        let (icmp_type, code) =
            (field.get("type").number(0..=255u32)?, field.get("code").number(0..=255u32)?);
        match (stated.filter(|&it| Portless::of_protocol(it).family().is_some()), icmp_type) {
            (_, None) if code.is_none() => {}
            (Some(protocol), Some(icmp_type)) => {
                let base = u32::from(protocol) << 16 | icmp_type << 8;
                let types = Ranges::between(base | code.unwrap_or(0), base | code.unwrap_or(255));
                set = set.and(&types.inverted_if(negated));
            }
            _ => draft.invalid(
                field,
                &format!("`{name}` lacks a `type` or an ICMP `protocol`"),
                "add it",
            ),
        }
    }
    for field in ["ports", "notPorts"].map(|name| rule.get("source").get(name)) {
        if is_given(field) {
            ports(field)?;
            draft.doubt(
                field,
                "Weir does not match source ports",
                "remove them, or move them to `destination`",
            );
        }
    }

    let (wanted, unwanted) =
        (rule.get("destination").get("ports"), rule.get("destination").get("notPorts"));
    let ((numbers, names), (not_numbers, not_names)) = (ports(wanted)?, ports(unwanted)?);
    let has_ports = Protocol::ALL.iter().any(|it| Some(it.number()) == stated);
    let (has_numbers, has_names) =
        (!numbers.or(&not_numbers).is_empty(), names.len() + not_names.len() > 0);
    if !has_ports && (has_numbers || (has_names && stated.is_some())) {
        let field = if is_given(wanted) { wanted } else { unwanted };
        draft.invalid(field, "ports have no `protocol` of TCP, UDP or SCTP", "add one to the rule");
    }
    if !names.is_empty() && !not_numbers.is_empty() {
        draft.doubt(
            unwanted,
            "Weir cannot take numbers out of named ports",
            "name the ports by number",
        );
    }
    let protocols =
        Vec::from_iter(Protocol::ALL.into_iter().filter(|it| set.meets(&whole(it.number()))));
    set = set.minus(&not_numbers);
    if is_given(wanted) {
        set = set.and(&numbers);
    }
    if set == everything && not_names.is_empty() {
        return Ok(());
    }
    let protocols = if protocols == Protocol::ALL {
        vec![None]
    } else {
        protocols.into_iter().map(Some).collect()
    };
    let named = names.iter().flat_map(|name| {
        protocols.iter().map(|&protocol| L4::Named { name: name.clone(), protocol })
    });
    let (portless, mut all): (Vec<_>, Vec<_>) = L4::of_bits(&set)
        .into_iter()
        .chain(named)
        .partition(|it| matches!(it, L4::Portless { .. }));
    if !not_names.is_empty() {
        all = vec![L4::Except { ports: all.into(), names: not_names.into() }];
    }
    let place = if is_given(wanted) { wanted } else { rule };
    draft.rule.ports = Some(all.into_iter().chain(portless).map(|it| place.located(it)).collect());
    Ok(())
}

fn whole(protocol: u8) -> Ranges {
    let first = u32::from(protocol) << 16;
    Ranges::between(first, first | 0xffff)
}

fn protocol(field: Field<'_>) -> Result<Option<u8>> {
    match field.written("a protocol")? {
        Some(text) if text.starts_with(|c: char| c.is_ascii_digit()) => text
            .parse()
            .map(|number: std::num::NonZeroU8| Some(number.get()))
            .map_err(|_| field.must_be("a protocol's name, or a number from 1 to 255")),
        _ => field.word(&[
            ("TCP", 6),
            ("UDP", 17),
            ("SCTP", 132),
            ("ICMP", 1),
            ("ICMPv6", 58),
            ("UDPLite", 136),
        ]),
    }
}

/// The numbers of a list, in each protocol that has ports, and its names.
fn ports(list: Field<'_>) -> Result<(Ranges, Vec<Name>)> {
    let (mut spans, mut names) = (Vec::new(), Vec::new());
    for entry in list.entries()? {
        let wrong = || entry.must_be("a port's number, \"low:high\" or a port's name");
        let text = entry.written("a port")?.ok_or_else(wrong)?;
        if is_port_name(text) && !text.contains(':') {
            names.extend(entry.name()?);
            continue;
        }
        let (first, last) = text.split_once(':').unwrap_or((text, text));
        let range = first.parse::<u16>().ok().zip(last.parse().ok());
        let (first, last) = range.filter(|(first, last)| first <= last).ok_or_else(wrong)?;
        spans.extend(Protocol::ALL.map(|protocol| L4::span((protocol, first, last))));
    }
    Ok((Ranges::new(spans), names))
}
