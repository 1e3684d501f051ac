//! Reads one field as the type that the API gives it. Null and absent are the same.

use std::ops::RangeInclusive;

use itertools::Itertools;
use weir_model::{Labels, Located, Location, Name, Protocol};

use super::context::{Context, Result};
use super::spelling;
use crate::problem::{Diagnostic, Slip, is_unprintable, quoted};
use crate::syntax::{Entry, Mark, Scalar, Value};

/// The names of all the fields that the API has in one object, read or not.
pub type Known = &'static [&'static str];

macro_rules! known {
    ($($name:ident)*) => { &[$(stringify!($name)),*] };
}
pub(crate) use known;

/// A field of a manifest, present or not, with the name and position that its errors need.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    context: &'a Context<'a>,
    name: &'a str,
    value: Option<Value<'a>>,
    /// Of the value, or of its nearest ancestor that is there.
    mark: Mark,
}

impl<'a> Field<'a> {
    pub fn root(context: &'a Context<'a>, name: &'a str, value: Value<'a>) -> Self {
        Self { context, name, value: Some(value), mark: value.mark() }
    }

    fn child(self, name: &'a str, value: Option<Value<'a>>) -> Self {
        let value = value.filter(|value| !value.is_null());
        Self { name, value, mark: value.map_or(self.mark, Value::mark), ..self }
    }

    pub fn get(self, name: &'a str) -> Self {
        self.child(name, self.value.and_then(|map| map.get(name)))
    }

    /// Whether the key is written, even with no value.
    pub fn has_key(self, name: &str) -> bool {
        self.value.is_some_and(|map| map.get(name).is_some())
    }

    pub fn is_present(self) -> bool {
        self.value.is_some()
    }

    pub fn is_live(self) -> bool {
        self.context.file.is_none()
    }

    pub fn default_namespace(self) -> &'a str {
        self.context.namespace
    }

    pub fn overrides_namespace(self) -> bool {
        self.context.overrides_namespace
    }

    /// Nowhere if the field is absent.
    pub fn location(self) -> Location {
        match self.value {
            Some(value) => self.context.locate(self.mark, value.written().is_none()),
            None => Location::default(),
        }
    }

    /// That of a list's entry, which has a line even if it is a lone dash.
    pub fn entry_location(self) -> Location {
        self.context.locate(self.mark, true)
    }

    pub fn located<T>(self, value: T) -> Located<T> {
        Located { value, location: self.location() }
    }

    pub fn diagnostic(self, message: impl Into<String>) -> Diagnostic {
        Diagnostic::new(self.mark, message)
    }

    pub fn warn(self, message: impl Into<String>, help: impl Into<String>) {
        self.context.warn(|| self.diagnostic(message).help(help));
    }

    /// As [`Self::warn`], for what is valid but beyond Weir.
    pub fn warn_unsupported(self, message: impl Into<String>, help: impl Into<String>) {
        self.warn_as(Slip::Unsupported, message, help);
    }

    pub fn warn_as(self, slip: Slip, message: impl Into<String>, help: impl Into<String>) {
        self.context.warn(|| Diagnostic { slip, ..self.diagnostic(message).help(help) });
    }

    /// Skips a bad entry of a live object with a warning, as kube-proxy does. The server checks
    /// little in some fields, and their writer is a controller that cannot be asked to mend them.
    pub fn skip_if_live<T>(self, read: Result<Option<T>>) -> Result<Option<T>> {
        match read {
            Err(diagnostic) if self.is_live() => {
                let message = format!("{}; it is skipped", diagnostic.message);
                self.context.warn(|| Diagnostic { message, ..diagnostic });
                Ok(None)
            }
            read => read,
        }
    }

    /// `None` for a bad part of a policy that is being [salvaged](Context::salvage).
    pub fn salvage<T>(self, read: Result<T>) -> Result<Option<T>> {
        if self.context.salvaging { Ok(read.ok()) } else { read.map(Some) }
    }

    /// The error for a value that is not `wanted`.
    pub fn must_be(self, wanted: &str) -> Diagnostic {
        let found = match self.value {
            Some(value) if value.is_map() => "a map".into(),
            Some(value) if value.is_list() => "a list".into(),
            Some(value) => quoted(value.written().unwrap_or_default()),
            None => {
                return self
                    .diagnostic(format!("`{}` is missing", self.name))
                    .help(format!("add `{}` with {wanted}", self.name));
            }
        };
        self.diagnostic(format!("`{}` must be {wanted}, not {found}", self.name))
    }

    pub fn map(self) -> Result<Self> {
        match self.value {
            Some(value) if !value.is_map() => Err(self
                .must_be("a map")
                .help("write `name: value` pairs, indented below it, with no leading `-`")),
            _ => Ok(self),
        }
    }

    /// A map with fixed fields. In a file, those that are unknown or repeated raise a warning.
    pub fn object(self, known: Known) -> Result<Self> {
        if !self.is_live() {
            self.check_keys(known, false, |diagnostic, _| self.context.warn(|| diagnostic));
        }
        self.map()
    }

    /// As [`Self::object`], but a field that is misspelt or repeated is an error.
    pub fn strict_object(self, known: Known) -> Result<Self> {
        let mut slip = None;
        self.check_keys(known, true, |diagnostic, is_slip| match is_slip {
            true => slip = slip.take().or(Some(diagnostic)),
            false => self.context.warn(|| diagnostic),
        });
        slip.map_or_else(|| self.map(), Err)
    }

    /// Reports each odd key, and whether it is a slip on a known one.
    fn check_keys(self, known: Known, strict: bool, mut report: impl FnMut(Diagnostic, bool)) {
        let Some(map) = self.value else { return };
        let mut written = 0u128;
        map.for_each_entry(|Entry { key, merged, .. }| {
            // Guessing at spellings is slow, so it stops once nobody would hear the guess.
            if !strict && !self.context.takes_warnings() {
                return;
            }
            let name = key.written().unwrap_or_default();
            let diagnostic = |message| Diagnostic::new(key.mark(), message);
            let Some(index) = known.iter().position(|known| *known == name) else {
                let message = format!("unknown field {} in `{}`", quoted(name), self.name);
                let diagnostic = Diagnostic { slip: Slip::UnknownField, ..diagnostic(message) };
                return match spelling::nearest(name, known.iter().copied()) {
                    Some(meant) => {
                        report(diagnostic.help(format!("did you mean `{meant}`?")), true)
                    }
                    None if known.contains(&"matchLabels") => {
                        let help = "it is ignored, so the selector matches more; a label goes under `matchLabels`";
                        report(diagnostic.help(help), false)
                    }
                    None => report(diagnostic.help("it is ignored; check its indentation"), false),
                };
            };
            if written & 1 << index != 0 {
                let help = match merged {
                    true => "as in kubectl, `<<` overrides the fields above it; put `<<` first",
                    false => "kubectl takes the last; remove one, or put `---` between two objects",
                };
                report(diagnostic(format!("`{name}` is given twice")).help(help), true);
            }
            written |= u128::from(!merged) << index;
        });
    }

    pub fn list(self) -> Result<impl Iterator<Item = Self>> {
        Ok(self.entries()?.filter(|item| item.is_present()))
    }

    /// As [`Self::list`], with the null entries too.
    pub fn entries(self) -> Result<impl Iterator<Item = Self>> {
        if self.value.is_some_and(|value| !value.is_list()) {
            return Err(self
                .must_be("a list")
                .help("begin each entry with `- `, or write `[a, b]`"));
        }
        let items = self.value.into_iter().flat_map(Value::children);
        Ok(items.map(move |item| Self { mark: item.mark(), ..self.child(self.name, Some(item)) }))
    }

    /// The entries of a list that `read` makes something of.
    pub fn each<T>(self, mut read: impl FnMut(Self) -> Result<Option<T>>) -> Result<Vec<T>> {
        // Exactly sized, since the model keeps these for as long as the object lives.
        let mut all = Vec::with_capacity(self.list()?.count());
        for item in self.list()? {
            all.extend(read(item)?);
        }
        Ok(all)
    }

    /// A scalar as it was written, whatever its type, or `None` if it is empty.
    pub fn written(self, wanted: &str) -> Result<Option<&'a str>> {
        let Some(value) = self.value else { return Ok(None) };
        let text = value.written().ok_or_else(|| self.must_be(wanted))?;
        if value.is_unresolved() {
            let mut unresolved = self.context.unresolved.borrow_mut();
            if unresolved.len() < Context::MAX_WARNINGS {
                unresolved.push((self.mark, text.into()));
            }
        }
        Ok((!text.is_empty()).then_some(text))
    }

    /// The text of a scalar that is not empty and has no variable left. It raises nothing.
    pub fn peek(self) -> Option<&'a str> {
        self.value.filter(|it| !it.is_unresolved())?.written().filter(|it| !it.is_empty())
    }

    pub fn for_each_pair(self, mut visit: impl FnMut(&'a str, Self)) {
        let Some(map) = self.value else { return };
        map.for_each_entry(|Entry { key, value, .. }| {
            let key = key.written().unwrap_or_default();
            visit(key, self.child(key, Some(value)));
        });
    }

    /// Reads a field again, without its warnings.
    pub fn quietly<T>(self, read: impl FnOnce(Self) -> T) -> T {
        let raised = self.context.raised.replace(usize::MAX);
        let value = read(self);
        self.context.raised.set(raised);
        value
    }

    fn scalar(self) -> Option<Scalar> {
        self.value?.scalar()
    }

    pub fn is_text(self) -> bool {
        self.scalar() == Some(Scalar::Text)
    }

    pub fn is_empty_map(self) -> bool {
        self.value.is_some_and(|value| value.is_map() && value.children().next().is_none())
    }

    pub fn text(self) -> Result<Option<&'a str>> {
        let Some(text) = self.written("a string")? else { return Ok(None) };
        if !self.is_text() && !self.value.is_some_and(Value::is_substituted) {
            self.warn(
                format!("{} is not a string in YAML, but is read as one", quoted(text)),
                "put it in quotes, or the API server will refuse it",
            );
        }
        Ok(Some(text))
    }

    /// A string that the model keeps, and so may be printed.
    pub fn name(self) -> Result<Option<Name>> {
        match self.text()? {
            Some(text) if text.contains(is_unprintable) => Err(self
                .must_be("free of control characters")
                .help("remove what is shown with a `\\`")),
            text => Ok(text.map(Name::from)),
        }
    }

    pub fn flag(self) -> Result<Option<bool>> {
        match (self.scalar(), self.written("true or false")?) {
            (Some(Scalar::Bool(flag)), _) => Ok(Some(flag)),
            (_, None) => Ok(None),
            (_, Some(text)) => match Scalar::of(text.trim()) {
                Scalar::Bool(flag) => {
                    self.warn_of_quotes();
                    Ok(Some(flag))
                }
                _ => Err(self.must_be("true or false")),
            },
        }
    }

    pub fn number<T>(self, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: TryFrom<i64> + PartialOrd + std::fmt::Display,
    {
        let wrong = || self.must_be(&format!("a number from {} to {}", range.start(), range.end()));
        let Some(text) = self.written("a number")? else { return Ok(None) };
        let number = match self.scalar() {
            Some(Scalar::Integer(number)) => {
                if text.starts_with('0') && text.parse().is_ok_and(|n: i64| n != number) {
                    let message = format!("{} is octal in YAML, and means {number}", quoted(text));
                    self.warn(message, "drop the leading zero if you meant it as decimal");
                }
                number
            }
            _ => {
                let number = text.trim().parse().map_err(|_| wrong())?;
                self.warn_of_quotes();
                number
            }
        };
        T::try_from(number).ok().filter(|number| range.contains(number)).map(Some).ok_or_else(wrong)
    }

    fn warn_of_quotes(self) {
        let message = format!("`{}` is in quotes, which the API server refuses", self.name);
        self.warn(message, "remove the quotes");
    }

    pub fn port(self) -> Result<u16> {
        self.number(1..=u16::MAX)?.ok_or_else(|| self.must_be("a number from 1 to 65535"))
    }

    /// The API writes 0 for no port.
    pub fn optional_port(self) -> Result<Option<u16>> {
        if self.scalar() == Some(Scalar::Integer(0)) { Ok(None) } else { self.number(1..=u16::MAX) }
    }

    /// One of a fixed set of words.
    pub fn word<T: Copy>(self, words: &[(&str, T)]) -> Result<Option<T>> {
        let Some(text) = self.written("a word")? else { return Ok(None) };
        let names = || words.iter().map(|(word, _)| *word);
        match words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim())) {
            Some(&(word, meaning)) => {
                if word != text {
                    let message = format!("{} is read as `{word}`", quoted(text));
                    self.warn(message, format!("write it exactly as `{word}`"));
                }
                Ok(Some(meaning))
            }
            None => {
                let diagnostic = self.must_be(&format!("one of {}", names().join(", ")));
                Err(match spelling::nearest(text, names()) {
                    Some(meant) => diagnostic.help(format!("did you mean `{meant}`?")),
                    None => diagnostic,
                })
            }
        }
    }

    pub fn protocol(self) -> Result<Protocol> {
        let words = [("TCP", Protocol::Tcp), ("UDP", Protocol::Udp), ("SCTP", Protocol::Sctp)];
        Ok(self.word(&words)?.unwrap_or_default())
    }

    pub fn labels(self) -> Result<Labels> {
        let Some(map) = self.map()?.value else { return Ok(Labels::default()) };
        let mut entries = Vec::new();
        map.for_each_entry(|entry| entries.push(entry));
        let label = |Entry { key, value, .. }| {
            // kubectl turns a key such as `on` or `0x10` into its value's usual spelling.
            let name: Name = match key.scalar() {
                Some(Scalar::Bool(flag)) => flag.to_string().into(),
                Some(Scalar::Integer(number)) => number.to_string().into(),
                _ => self.child("a label's key", Some(key)).name()?.unwrap_or_default(),
            };
            let value = self.child(key.written().unwrap_or_default(), Some(value)).name()?;
            Ok((name, value.unwrap_or_default()))
        };
        // Collected in place, each list would be cut to a size that leaves a hole in the heap.
        entries.iter().copied().map(label).collect()
    }

    /// An RFC 3339 time. One that is not is ignored with a warning, since no verdict hangs on it.
    pub fn time(self) -> Result<Option<jiff::Timestamp>> {
        let Some(text) = self.written("a time")? else { return Ok(None) };
        let time = text.parse().ok();
        if time.is_none() {
            let message = format!("{} is not a time, so `{}` is ignored", quoted(text), self.name);
            self.warn(message, "write it as 2024-01-31T12:00:00Z");
        }
        Ok(time)
    }
}
