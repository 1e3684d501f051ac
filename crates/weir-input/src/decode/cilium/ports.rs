//! The ports and ICMP types of one of Cilium's rules.

use weir_model::{Action, Concern, Family, L4, Located, Portless, Protocol, Quirk, Rule};

use crate::decode::caveats::{Draft, is_given, is_port_name};
use crate::decode::context::Result;
use crate::decode::field::{Field, Known, known};
use crate::problem::quoted;

const ENTRY: Known = known![ports rules serverNames terminatingTLS originatingTLS listener];

#[rustfmt::skip]
const ICMP_TYPES: [(&str, u8); 14] = [
    ("EchoReply", 0), ("DestinationUnreachable", 3), ("Redirect", 5), ("Echo", 8), ("EchoRequest", 8),
    ("RouterAdvertisement", 9), ("RouterSelection", 10), ("TimeExceeded", 11), ("ParameterProblem", 12),
    ("Timestamp", 13), ("TimestampReply", 14), ("Photuris", 40), ("ExtendedEchoRequest", 42), ("ExtendedEchoReply", 43),
];
#[rustfmt::skip]
const ICMPV6_TYPES: [(&str, u8); 27] = [
    ("DestinationUnreachable", 1), ("PacketTooBig", 2), ("TimeExceeded", 3), ("ParameterProblem", 4),
    ("EchoRequest", 128), ("EchoReply", 129), ("MulticastListenerQuery", 130), ("MulticastListenerReport", 131),
    ("MulticastListenerDone", 132), ("RouterSolicitation", 133), ("RouterAdvertisement", 134),
    ("NeighborSolicitation", 135), ("NeighborAdvertisement", 136), ("RedirectMessage", 137), ("RouterRenumbering", 138),
    ("ICMPNodeInformationQuery", 139), ("ICMPNodeInformationResponse", 140), ("InverseNeighborDiscoverySolicitation", 141),
    ("InverseNeighborDiscoveryAdvertisement", 142), ("HomeAgentAddressDiscoveryRequest", 144),
    ("HomeAgentAddressDiscoveryReply", 145), ("MobilePrefixSolicitation", 146), ("MobilePrefixAdvertisement", 147),
    ("DuplicateAddressRequestCodeSuffix", 157), ("DuplicateAddressConfirmationCodeSuffix", 158),
    ("ExtendedEchoRequest", 160), ("ExtendedEchoReply", 161),
];

/// Gives `draft` the ports of `entry`. Returns a rule, with only ports and a caveat, for each entry
/// of `toPorts` that allows nothing because it needs a proxy.
pub fn read(draft: &mut Draft, entry: Field<'_>) -> Result<Vec<Rule>> {
    let (to_ports, icmps) = (entry.get("toPorts"), entry.get("icmps"));
    if is_given(to_ports) && is_given(icmps) {
        draft.conflict(icmps, "icmps", "toPorts");
    }
    let (mut plain, mut proxied, mut is_known) = (Vec::new(), Vec::new(), true);
    for entry in to_ports.entries()? {
        let entry = entry.object(ENTRY)?;
        let ports = entry.get("ports").entries()?.map(|it| port(draft, it));
        let ports = ports.collect::<Result<Vec<_>>>()?.concat();
        is_known &= !(draft.doubts_unknown(entry, ENTRY) && ports.is_empty());
        if ports.is_empty() {
            draft.caveats.quirk(entry, Quirk::EmptyList);
        }
        if is_given(entry.get("rules").get("dns")) {
            draft.caveats.quirk(entry.get("rules").get("dns"), Quirk::LearnsNames);
        }
        match needs_proxy(draft, entry)?.filter(|_| draft.rule.action == Action::Allow) {
            None => plain.extend(ports),
            Some((name, field)) => {
                let message = format!(
                    "Weir does not enforce `{name}`, so that entry of `toPorts` allows nothing, \
                     whereas Cilium would let a flow connect to its proxy"
                );
                let help = "to open the port to every request, add an entry without it";
                let caveat = Some(draft.caveats.note(field, Concern::FailsClosed, &message, help));
                proxied.push(Rule {
                    ports: Some(ports),
                    caveat,
                    location: field.location(),
                    ..Rule::default()
                });
            }
        }
    }
    for entry in icmps.entries()? {
        is_known &= !draft.doubts_unknown(entry.object(known![fields])?, known![fields]);
        for field in entry.get("fields").list()? {
            let types = icmp(draft, field)?;
            is_known &= types.is_some();
            plain.extend(types.map(|it| field.located(it)));
        }
    }
    draft.rule.ports = ((is_given(to_ports) || is_given(icmps)) && is_known).then_some(plain);
    Ok(proxied)
}

/// The first field of an entry of `toPorts` that only a proxy can enforce.
fn needs_proxy<'f>(draft: &mut Draft, entry: Field<'f>) -> Result<Option<(String, Field<'f>)>> {
    let rules = draft.object(entry.get("rules"), known![http kafka dns l7proto l7])?;
    let patterns = rules
        .get("dns")
        .each(|it| it.object(known![matchName matchPattern])?.get("matchPattern").text())?;
    let inner = ["http", "kafka", "l7proto", "l7", "dns"].into_iter();
    let inner = inner.filter(|&name| name != "dns" || !patterns.contains(&"*"));
    let inner = inner.map(|name| (format!("rules.{name}"), rules.get(name)));
    let outer = ENTRY.iter().skip(2).map(|&name| (name.to_owned(), entry.get(name)));
    Ok(inner.chain(outer).find(|(_, field)| is_given(*field)))
}

fn port(draft: &mut Draft, entry: Field<'_>) -> Result<Vec<Located<L4>>> {
    let entry = draft.object(entry, known![port endPort protocol])?;
    let words = [
        ("ANY", 0),
        ("TCP", 6),
        ("UDP", 17),
        ("SCTP", 132),
        ("IGMP", 2),
        ("IPIP", 4),
        ("IPV6", 41),
        ("GRE", 47),
        ("ESP", 50),
        ("AH", 51),
        ("VRRP", 112),
    ];
    let number = entry.get("protocol").word(&words)?.unwrap_or(0);
    let protocol = Protocol::ALL.into_iter().find(|it| it.number() == number);
    let (field, last) =
        (entry.get("port"), entry.get("endPort").number(0..=u16::MAX)?.unwrap_or(0));
    let text = field.name()?;
    if number != 0 && protocol.is_none() {
        if text.is_some_and(|it| it != "0") {
            draft.invalid(field, "this protocol has no ports", "remove `port`");
        }
        let first = Portless::of_protocol(number);
        let last = Portless { icmp_type: u8::MAX, code: u8::MAX, ..first };
        return Ok(vec![entry.located(L4::Portless { first, last })]);
    }
    let first = match &text {
        None => {
            draft.invalid(entry, "`port` is missing", "for every port, write `port: \"0\"`");
            0
        }
        Some(name) if is_port_name(name) => {
            let name = name.to_lowercase().into();
            let named = if last == 0 {
                L4::Named { name, protocol }
            } else {
                L4::From { name, protocol, last }
            };
            return Ok(vec![entry.located(named)]);
        }
        Some(number) => number
            .parse()
            .map_err(|_| field.must_be("a number from 0 to 65535, or a port's name"))?,
    };
    let last = if (first, last) == (0, 0) { u16::MAX } else { last.max(first) };
    let protocols = Protocol::ALL.into_iter().filter(|&it| protocol.is_none_or(|only| only == it));
    Ok(protocols.map(|protocol| entry.located(L4::Ports { protocol, first, last })).collect())
}

/// `None` for a type that has no such name.
fn icmp(draft: &mut Draft, entry: Field<'_>) -> Result<Option<L4>> {
    let entry = draft.object(entry, known![type family])?;
    let family = entry
        .get("family")
        .word(&[("IPv4", Family::V4), ("IPv6", Family::V6)])?
        .unwrap_or_default();
    let names = if family == Family::V4 { &ICMP_TYPES[..] } else { &ICMPV6_TYPES[..] };
    let field = entry.get("type");
    let text = field.written("a type")?.ok_or_else(|| field.must_be("an ICMP type"))?;
    let named = names.iter().find(|(name, _)| *name == text).map(|it| it.1);
    let Some(icmp_type) = named.or(text.parse().ok()) else {
        let why = format!("{family} has no ICMP type {}", quoted(text));
        draft.invalid(field, &why, "write a number from 0 to 255, or a name such as EchoRequest");
        return Ok(None);
    };
    let first = Portless { icmp_type, ..Portless::echo_request(family) };
    Ok(Some(L4::Portless { first, last: Portless { code: u8::MAX, ..first } }))
}
