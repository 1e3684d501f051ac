//! What the decoders of Cilium's and Calico's kinds share: noting what Weir does not follow, and
//! failing closed for it.

use std::cell::RefCell;

use ipnet::IpNet;
use weir_model::{
    Action, Addresses, Caveat, Concern, Direction, Key, Located, Name, Part, Policy, PolicyKind,
    Quirk, Rule, WrittenPolicy,
};

use super::address;
use super::context::{Context, Decoded, Result};
use super::field::{Field, Known};
use super::meta::Meta;
use crate::problem::{Slip, printable, quoted};

/// The caveats of one object, as they are found. Each is a warning too.
pub struct Caveats {
    vendor: &'static str,
    found: RefCell<Vec<Caveat>>,
    quirks: RefCell<Vec<Located<Quirk>>>,
    is_silent: bool,
}

impl Caveats {
    pub fn of(vendor: &'static str) -> Self {
        Self { vendor, found: RefCell::default(), quirks: RefCell::default(), is_silent: false }
    }

    /// For a rule that decides nothing, whose doubts change nothing either.
    pub fn silent(self) -> Self {
        Self { is_silent: true, ..self }
    }

    /// Gives the message back, for [`Rule::caveat`].
    pub fn note(&self, field: Field<'_>, concern: Concern, message: &str, help: &str) -> Name {
        let message = printable(message);
        if !self.is_silent {
            field.warn_as(Slip::Caveat, &message, help);
        }
        let mut found = self.found.borrow_mut();
        if found.len() < Context::MAX_WARNINGS {
            let (location, help) = (field.location(), help.into());
            found.push(Caveat { concern, location, message: message.clone(), help });
        }
        message.into()
    }

    pub fn quirk(&self, field: Field<'_>, quirk: Quirk) {
        self.quirks.borrow_mut().push(field.located(quirk));
    }

    pub fn invalid(&self, field: Field<'_>, why: &str, help: &str) {
        let message = format!("{why}, for which {} refuses the whole object", self.vendor);
        self.note(field, Concern::Invalid, &message, help);
    }

    /// The CIDRs of a list. A bare address is read as one address.
    pub fn cidrs(&self, list: Field<'_>) -> Result<Vec<IpNet>> {
        list.entries()?.map(|entry| self.cidr(entry)).collect()
    }

    pub fn cidr(&self, field: Field<'_>) -> Result<IpNet> {
        let text = field.written("a CIDR")?.unwrap_or_default();
        let Some(host) = address::ip(text).map(IpNet::from) else {
            return field.cidr()?.ok_or_else(|| field.must_be("a CIDR"));
        };
        let help = format!("write {host}, which is how Weir reads it");
        self.invalid(
            field,
            &format!("{} is an address with no prefix length", quoted(text)),
            &help,
        );
        Ok(host)
    }

    pub fn into_object(
        self,
        (kind, key): (PolicyKind, Key),
        object: Field<'_>,
        meta: &Meta<'_>,
        mut parts: Vec<Part>,
    ) -> Result<Decoded> {
        // A part has also those that Calico's stored form keeps out of the plain annotations.
        let silenced =
            parts.first().map_or_else(|| meta.silenced(), |it| Ok(it.policy.silenced.clone()))?;
        let location = object.location();
        let (caveats, mut quirks) = (self.found.into_inner(), self.quirks.into_inner());
        parts.shrink_to_fit();
        quirks.shrink_to_fit();
        Ok(Decoded::Object(
            WrittenPolicy { kind, key, location, parts, caveats, quirks, silenced, origin: None }
                .into(),
        ))
    }
}

/// A rule while it is read. A condition that cannot be judged is left off it, and noted as a doubt.
pub struct Draft<'c> {
    pub rule: Rule,
    pub caveats: &'c Caveats,
    /// A caveat that is no doubt, so the rule stays in force.
    pub remark: Option<Name>,
}

impl<'c> Draft<'c> {
    /// `list` and `index` say where in the manifest `entry` is.
    pub fn new(
        caveats: &'c Caveats,
        entry: Field<'_>,
        list: &str,
        index: usize,
        action: Action,
    ) -> Self {
        let written_at = Some((list.into(), index));
        Self {
            rule: Rule { location: entry.location(), action, written_at, ..Rule::default() },
            caveats,
            remark: None,
        }
    }

    /// As [`Field::object`], and an unknown field is a doubt.
    pub fn object<'f>(&mut self, field: Field<'f>, known: Known) -> Result<Field<'f>> {
        self.doubts_unknown(field.object(known)?, known);
        Ok(field)
    }

    /// Says whether `field` has an unknown one. That may be a condition that is misspelt or newer
    /// than Weir, and to ignore it would widen the rule.
    pub fn doubts_unknown(&mut self, field: Field<'_>, known: Known) -> bool {
        let mut unknown = None;
        field.for_each_pair(|name, value| {
            let is_prose = matches!(name, "description" | "comment");
            if value.is_present() && !is_prose && !known.contains(&name) {
                unknown.get_or_insert((name, value));
            }
        });
        let Some((name, value)) = unknown else { return false };
        let help = "correct it: an API server may drop the field, and store the rule without it";
        self.doubt(value, &format!("Weir does not know the field {}", quoted(name)), help);
        true
    }

    pub fn doubt(&mut self, field: Field<'_>, why: &str, help: &str) {
        let effect = match self.rule.action {
            Action::Allow => "allows nothing",
            Action::Deny | Action::Pass => "denies whatever its other conditions match",
        };
        let message = format!("{why}, so the rule {effect}");
        let caveat = self.caveats.note(field, Concern::FailsClosed, &message, help);
        self.rule.caveat.get_or_insert(caveat);
    }

    /// A doubt about something that the vendor refuses as well.
    pub fn invalid(&mut self, field: Field<'_>, why: &str, help: &str) {
        self.caveats.invalid(field, why, help);
        self.doubt(field, why, help);
    }

    /// Two fields that exclude each other. A denial keeps both, which covers whatever was meant.
    pub fn conflict(&mut self, field: Field<'_>, first: &str, second: &str) {
        let why = format!("`{first}` and `{second}` are in one rule");
        let help = "give each a rule of its own";
        match self.rule.action {
            Action::Allow => self.invalid(field, &why, help),
            Action::Deny | Action::Pass => self.caveats.invalid(field, &why, help),
        }
    }

    /// `None` for a bad part of a live policy, which is then a doubt.
    pub fn salvage<T>(&mut self, field: Field<'_>, read: Result<T>) -> Result<Option<T>> {
        let why = read.as_ref().err().map(|error| error.message.clone());
        let read = field.salvage(read)?;
        if let Some(why) = why {
            self.invalid(field, &why, "correct it");
        }
        Ok(read)
    }

    /// With a doubt, a rule that allows is left out, and any other denies.
    pub fn add_to(self, policy: &mut Policy, direction: Direction) {
        let rule = self.rule;
        match (rule.action, rule.caveat.is_some()) {
            (_, false) => policy.rules[direction].push(Rule { caveat: self.remark, ..rule }),
            (Action::Allow, true) => policy.left_out[direction].push(rule),
            (Action::Deny | Action::Pass, true) => {
                policy.rules[direction].push(Rule { action: Action::Deny, ..rule })
            }
        }
    }
}

/// Whether a list has an entry, or a field of another shape is there and not blank.
pub fn is_given(field: Field<'_>) -> bool {
    let is_blank = field.is_empty_map() || matches!(field.written(""), Ok(None));
    field.entries().map_or(!is_blank, |mut entries| entries.next().is_some())
}

/// In a live policy, what stands in the place of a list is read as one rule, and fails as such.
pub fn rules_in(list: Field<'_>) -> Result<Vec<Field<'_>>> {
    Ok(list.salvage(list.entries().map(Vec::from_iter))?.unwrap_or_else(|| vec![list]))
}

/// Whether a port is given by name. What looks like `80/TCP` is a mistake, and no name.
pub fn is_port_name(text: &str) -> bool {
    text.contains(char::is_alphabetic) && !text.contains(['/', ',', ' '])
}

/// The addresses of a set, which may list bare ones. A live set keeps its readable entries.
pub fn address_set(list: Field<'_>) -> Result<Addresses> {
    let read = |entry: Field<'_>| match entry.written("a CIDR")?.and_then(address::ip) {
        Some(ip) => Ok(Some(ip.into())),
        None => entry.cidr(),
    };
    Ok(list.each(|entry| entry.skip_if_live(read(entry)))?.into_iter().collect())
}
