//! One live object: what it decodes to, or why it does not.

use weir_model::{Key, Object};

use crate::Problem;
use crate::decode::{Context, Decoded, KindRow};
use crate::problem::{Fault, printable};
use crate::syntax::{Sink, Value, json};

pub struct Item {
    pub key: Key,
    /// `None` if it decides nothing, or is bad and cannot be [salvaged](Context::salvage).
    pub object: Option<Object>,
    pub is_bad: bool,
    pub problems: Vec<Problem>,
}

impl Item {
    pub fn decode(row: &KindRow, value: Value<'_>) -> Self {
        let metadata = |key| text(value, &["metadata", key]).unwrap_or_default();
        let key = Key::new(metadata("namespace"), metadata("name"));
        let context = Context::new(None, "");
        let (object, error) = match context.decode(row, value) {
            Ok(Decoded::Object(object)) => (Some(object), None),
            Ok(_) => (None, None),
            Err(fault) => (Context::salvage(row, value), Some(fault)),
        };
        let is_bad = error.is_some();
        let error = error.map(|fault| (fault, " cannot be read"));
        let warnings = context.into_warnings().into_iter().map(|fault| (fault, ""));
        let problems = error.into_iter().chain(warnings).map(|(fault, verdict)| Problem {
            help: fault.help.as_deref().map(printable),
            ..Problem::new(format!("{}{verdict}: {}", subject(row, &key), fault.message))
        });
        Self { problems: problems.collect(), key, object, is_bad }
    }
}

pub fn subject(row: &KindRow, key: &Key) -> String {
    printable(&format!("{} {key}", row.name))
}

pub fn text<'t>(value: Value<'t>, path: &[&str]) -> Option<&'t str> {
    path.iter().try_fold(value, |value, key| value.get(key))?.written()
}

/// What `read` makes of one JSON value.
pub fn with_json<T>(bytes: &[u8], read: impl FnMut(Value<'_>) -> T) -> Result<T, Fault> {
    struct Whole<T, F>(Option<T>, F);

    impl<T, F: FnMut(Value<'_>) -> T> Sink for Whole<T, F> {
        fn item(&mut self, _: Value<'_>, _: Option<Value<'_>>) -> bool {
            false
        }

        fn document(&mut self, root: Value<'_>) {
            self.0 = Some(self.1(root));
        }
    }

    let mut whole = Whole(None, read);
    match str::from_utf8(bytes) {
        Ok(text) => json::parse_unplaced(text, &mut whole)?,
        Err(_) => json::parse_unplaced(&String::from_utf8_lossy(bytes), &mut whole)?,
    }
    whole.0.ok_or_else(|| Fault::new(Default::default(), "it is empty"))
}

#[cfg(test)]
mod tests {
    use weir_model::Direction;

    use super::*;
    use crate::decode::KINDS;

    /// Today's API server would store none of these, but a later one may allow more.
    #[test]
    fn a_network_policy_that_cannot_be_read_still_isolates() {
        let row = KINDS.iter().find(|row| row.name == "NetworkPolicy").unwrap();
        let selector = r#"{"matchExpressions": [{"key": "a", "operator": "Gt"}]}"#;
        for (spec, ingress, egress) in [
            (r#""ingress": [{"ports": [{"protocol": "ICMP"}]}, {}]"#.into(), Some(1), None),
            (format!(r#""podSelector": {selector}, "ingress": [{{}}]"#), Some(0), None),
            (r#""policyTypes": ["Sideways"]"#.into(), Some(0), Some(0)),
            (r#""egress": 7"#.into(), Some(0), Some(0)),
        ] {
            let json = format!(r#"{{"metadata": {{"name": "p"}}, "spec": {{{spec}}}}}"#);
            let item = with_json(json.as_bytes(), |value| Item::decode(row, value)).ok().unwrap();
            let Some(Object::Policy(policy)) = item.object else { panic!("{spec}") };
            let allowing = |direction| {
                let rules = policy.rules(direction)?.iter();
                Some(rules.filter(|rule| rule.peers != Some(Vec::new())).count())
            };
            assert!(item.is_bad && policy.subject.pods.is_empty(), "{spec}");
            let got = (allowing(Direction::Ingress), allowing(Direction::Egress));
            assert_eq!(got, (ingress, egress), "{spec}");
        }
    }
}
