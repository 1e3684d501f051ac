//! Edges in JSON, written as they come: there can be millions.

use std::io::{self, Write};

use serde_json::{Value, json};
use weir_analysis::Ports;
use weir_model::{Portless, Protocol, Ranges};

use super::inert;

pub fn text(value: impl Into<Value>) -> String {
    inert(&value.into().to_string())
}

/// The fields of an edge that tell its ports.
pub fn ports(ports: &Ports) -> String {
    let ranges =
        Protocol::ALL.map(|it| format!("\"{it}\":{}", json!(Vec::from_iter(ports.ranges(it)))));
    let fields =
        format!("\"ports\":{{{}}},\"otherProtocols\":{}", ranges.join(","), ports.has_other());
    if ports.has_other() && !ports.has_all_other() {
        format!("{fields},\"portless\":{}", portless(ports))
    } else {
        fields
    }
}

/// The ICMP types and the other protocols of an edge that has only some.
fn portless(ports: &Ports) -> Value {
    let icmp = |protocol| {
        let type_and_code = |(first, last): (u16, u16)| [first, last].map(u16::to_be_bytes);
        Vec::from_iter(ports.portless(protocol).map(type_and_code))
    };
    let others = (0..=u8::MAX).filter(|it| ![Portless::ICMP, Portless::ICMPV6].contains(it));
    let numbers = Ranges::of(others.filter(|&it| ports.portless(it).next().is_some()));
    let numbers =
        Vec::from_iter(numbers.ranges().iter().map(|&(first, last)| [first as u8, last as u8]));
    json!({"icmp": icmp(Portless::ICMP), "icmpv6": icmp(Portless::ICMPV6), "protocols": numbers})
}

/// A JSON array with one item on each line.
pub struct List<'a> {
    out: &'a mut dyn Write,
    is_empty: bool,
}

impl<'a> List<'a> {
    /// `before` is what stands before the key: a brace or a comma.
    pub fn open(out: &'a mut dyn Write, before: char, key: &str) -> io::Result<Self> {
        write!(out, "{before}\n  \"{key}\": [")?;
        Ok(Self { out, is_empty: true })
    }

    pub fn item(&mut self, parts: &[&str]) -> io::Result<()> {
        self.out.write_all(if std::mem::take(&mut self.is_empty) {
            b"\n    "
        } else {
            b",\n    "
        })?;
        parts.iter().try_for_each(|part| self.out.write_all(part.as_bytes()))
    }

    /// All three are JSON already.
    pub fn edge(&mut self, from: &str, to: &str, fields: &str) -> io::Result<()> {
        self.item(&["{\"from\":", from, ",\"to\":", to, ",", fields, "}"])
    }

    pub fn close(self) -> io::Result<()> {
        self.out.write_all(if self.is_empty { b"]" } else { b"\n  ]" })
    }
}
