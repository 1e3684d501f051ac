//! What the keys in Calico's selectors stand for.

use weir_model::{Name, Namespace, Requirement, Selector, Term};

use super::selector::Expression;
use crate::decode::caveats::Caveats;
use crate::decode::context::Result;
use crate::decode::field::Field;
use crate::problem::quoted;

/// The label that has a namespace's or a service account's name.
pub const NAME: &str = "projectcalico.org/name";

/// `None` if the field is absent or empty.
pub fn expression(field: Field<'_>, caveats: &Caveats) -> Result<Option<Expression>> {
    let Some(text) = field.text()? else { return Ok(None) };
    if text.contains(['\n', '\r']) {
        let help = "Weir reads it as a space; in YAML, write the selector after `>-`";
        caveats.invalid(field, "a line break is in the selector", help);
    }
    let error = |error| {
        let message = format!("the selector {} cannot be read: {error}", quoted(text));
        field.diagnostic(message).help("write it as in `app == 'web' && has(tier)`")
    };
    Expression::parse(text).map(Some).map_err(error)
}

fn with_name(mut test: Requirement) -> Selector {
    if test.key == NAME {
        test.key = Name::new_static(Namespace::NAME_LABEL);
    }
    test.into()
}

/// A test of a network set's labels, or of those that it inherits.
pub fn of_set(test: Requirement) -> Selector {
    let on =
        |key: &str| with_name(Requirement { key: key.into(), operator: test.operator.clone() });
    match (&*test.key, test.key.split_once('.')) {
        ("projectcalico.org/namespace", _) => Term::Namespace(on(NAME)).into(),
        ("projectcalico.org/serviceaccount", _) => Term::Account(on(NAME)).into(),
        (_, Some(("pcns", key))) => Term::Namespace(on(key)).into(),
        (_, Some(("pcsa", key))) => Term::Account(on(key)).into(),
        _ => test.into(),
    }
}

pub fn of_pod(test: Requirement) -> Selector {
    match &*test.key {
        "projectcalico.org/orchestrator" => {
            Selector::constant(test.operator.admits(Some(&"k8s".into())))
        }
        _ => of_set(test),
    }
}

/// `all()` is what has a namespace, which a pod always has and a set may not.
pub fn namespaces(expression: &Expression, for_sets: bool) -> Selector {
    Term::Namespace(expression.lower(false, &with_name, for_sets.then_some(NAME))).into()
}

pub fn accounts(expression: &Expression) -> Selector {
    Term::Account(expression.lower(false, &with_name, None)).into()
}
