//! One live object: what it decodes to, or why it does not.

use std::sync::Arc;

use kube::Resource;
use kube::api::ObjectMeta;
use serde_json::json;
use weir_model::{Key, Object, Origin};

use super::raw::RawObject;
use crate::Problem;
use crate::decode::{Context, Decoded, KindRow};
use crate::problem::{Diagnostic, printable};
use crate::syntax::{Sink, Value, json};

/// One object of a list or a watch, decoded, with its problems.
pub struct Item {
    pub key: Key,
    /// `None` if it decides nothing, or is bad and cannot be [salvaged](Context::salvage).
    pub object: Option<Object>,
    pub is_bad: bool,
    pub problems: Vec<Problem>,
}

impl Item {
    pub fn of(row: &KindRow, object: &RawObject) -> Self {
        with_json(object.json(), |value| Self::decode(row, value)).unwrap_or_else(|diagnostic| {
            // It is past the parser's limits.
            let key = key_of(object);
            let problem = format!("{} cannot be read: {}", subject(row, &key), diagnostic.message);
            let problems = vec![Problem::new(problem)];
            Self { object: stand_in(row, &key), key, is_bad: true, problems }
        })
    }

    /// For the agent, which reports a policy's caveats apart from its own problems.
    pub fn without_caveats(mut self) -> Self {
        if let (Some(Object::WrittenPolicy(policy)), false) = (&self.object, self.is_bad) {
            let is_caveat = |it: &Problem| {
                policy.caveats.iter().any(|caveat| it.message.ends_with(&caveat.message))
            };
            self.problems.retain(|it| !is_caveat(it));
        }
        self
    }

    fn decode(row: &KindRow, value: Value<'_>) -> Self {
        let metadata = |key| text(value, &["metadata", key]).unwrap_or_default();
        let key = Key::new(metadata("namespace"), metadata("name"));
        let context = Context::new(None, "");
        let (mut object, error) = match context.decode(row, value) {
            Ok(Decoded::Object(object)) => (Some(object), None),
            Ok(_) => (None, None),
            Err(diagnostic) => {
                // One for a cluster-wide policy would cut off every pod.
                let last_resort = || stand_in(row, &key).filter(|_| !key.namespace.is_empty());
                (Context::salvage(row, value).or_else(last_resort), Some(diagnostic))
            }
        };
        if let Some(Object::WrittenPolicy(policy)) = &mut object {
            let origin = Origin { api_version: row.api_version, uid: metadata("uid").into() };
            Arc::make_mut(policy).origin = Some(origin);
        }
        let is_bad = error.is_some();
        let error = error.map(|diagnostic| (diagnostic, " cannot be read"));
        let warnings = context.into_warnings().into_iter().map(|diagnostic| (diagnostic, ""));
        let problems = error.into_iter().chain(warnings).map(|(diagnostic, verdict)| Problem {
            help: diagnostic.help.as_deref().map(printable),
            ..Problem::new(format!("{}{verdict}: {}", subject(row, &key), diagnostic.message))
        });
        Self { problems: problems.collect(), key, object, is_bad }
    }
}

/// What stands for a policy of which only the name can be read.
fn stand_in(row: &KindRow, key: &Key) -> Option<Object> {
    let metadata = json!({"namespace": key.namespace, "name": key.name});
    let husk = json!({"metadata": metadata, "spec": {"ingress": 0, "egress": 0}});
    with_json(&husk.to_string(), |value| Context::salvage(row, value)).ok().flatten()
}

pub fn key_of(object: &RawObject) -> Key {
    let ObjectMeta { namespace, name, .. } = object.meta();
    Key::new(namespace.as_deref().unwrap_or_default(), name.as_deref().unwrap_or_default())
}

pub fn subject(row: &KindRow, key: &Key) -> String {
    printable(&format!("{} {key}", row.name))
}

fn text<'t>(value: Value<'t>, path: &[&str]) -> Option<&'t str> {
    path.iter().try_fold(value, |value, key| value.get(key))?.written()
}

/// What `read` makes of one JSON value.
pub(super) fn with_json<T>(text: &str, read: impl FnMut(Value<'_>) -> T) -> Result<T, Diagnostic> {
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
    json::parse_unplaced(text, &mut whole)?;
    whole.0.ok_or_else(|| Diagnostic::new(Default::default(), "it is empty"))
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
            let item = with_json(&json, |value| Item::decode(row, value)).ok().unwrap();
            let Some(Object::Policy(policy)) = item.object else { panic!("{spec}") };
            let allowing = |direction: Direction| {
                let rules = policy.isolates[direction].then(|| policy.rules[direction].iter())?;
                Some(rules.filter(|rule| rule.peers != Some(Vec::new())).count())
            };
            assert!(item.is_bad && policy.subject.pods.is_empty(), "{spec}");
            let got = (allowing(Direction::Ingress), allowing(Direction::Egress));
            assert_eq!(got, (ingress, egress), "{spec}");
        }
    }

    #[test]
    fn a_vendors_policy_that_cannot_be_read_keeps_its_denials() {
        let (calico, cilium) = ("crd.projectcalico.org/v1", "cilium.io/v2");
        let deny = r#""endpointSelector": {}, "ingressDeny": [{"fromEntities": ["all"]}]"#;
        let rules = r#""ingress": [{"action": "Allow"}, {"action": "Pass"}]"#;
        for (version, kind, body, tier) in [
            (
                calico,
                "NetworkPolicy",
                format!(r#""spec": {{"tier": "t", "selector": "(", {rules}}}"#),
                "t",
            ),
            (calico, "NetworkPolicy", r#""spec": {"tier": "t", "ingress": 7}"#.into(), "t"),
            (
                calico,
                "GlobalNetworkPolicy",
                r#""spec": {"ingress": [{"action": "Deny", "source": {"nets": ["x"]}}]}"#.into(),
                "default",
            ),
            (
                cilium,
                "CiliumClusterwideNetworkPolicy",
                format!(r#""specs": [{{"ingress": [{{}}]}}, {{{deny}}}]"#),
                "default",
            ),
            (
                cilium,
                "CiliumClusterwideNetworkPolicy",
                format!(r#""spec": {{{deny}, "enableDefaultDeny": {{"ingress": 7}}}}"#),
                "default",
            ),
        ] {
            let row = KINDS.iter().find(|it| (it.api_version, it.name) == (version, kind)).unwrap();
            let json = format!(r#"{{"metadata": {{"name": "p", "namespace": "n"}}, {body}}}"#);
            let item = with_json(&json, |value| Item::decode(row, value)).ok().unwrap();
            let Some(Object::WrittenPolicy(written)) = item.object else { panic!("{body}") };
            let policy = &written.parts[0].policy;
            let [rule] = Vec::from_iter(&policy.rules.ingress)[..] else { panic!("{body}") };
            assert!(item.is_bad && rule.is_for_everything(), "{body}");
            assert_eq!((rule.action, policy.tier.object_name()), (weir_model::Action::Deny, tier));
        }
    }

    #[test]
    fn a_tier_with_an_unknown_default_keeps_its_place_and_denies() {
        let row = KINDS.iter().find(|row| row.name == "Tier").unwrap();
        let json = r#"{"metadata": {"name": "t"}, "spec": {"order": 5, "defaultAction": "Log"}}"#;
        let item = with_json(json, |value| Item::decode(row, value)).ok().unwrap();
        let Some(Object::Tier(tier)) = item.object else { panic!("{:?}", item.problems) };
        assert_eq!(
            (tier.value.order, tier.value.default),
            (5.into(), weir_model::DefaultAction::Deny)
        );
    }

    #[test]
    fn a_network_policy_that_is_nested_too_deeply_to_parse_still_isolates() {
        let row = KINDS.iter().find(|row| row.name == "NetworkPolicy").unwrap();
        let deep = "[".repeat(500) + &"]".repeat(500);
        let json = format!(r#"{{"metadata": {{"name": "p", "namespace": "n"}}, "x": {deep}}}"#);
        let item = Item::of(row, &serde_json::from_str(&json).unwrap());
        let Some(Object::Policy(policy)) = item.object else { panic!("{:?}", item.problems) };
        assert!(item.is_bad && item.key == Key::new("n", "p"));
        assert!(Direction::ALL.into_iter().all(|it| policy.isolates[it]));
    }
}
