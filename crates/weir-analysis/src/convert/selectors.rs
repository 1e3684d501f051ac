//! Spells any selector out as label selectors that Kubernetes takes, of which one must match.

use itertools::Itertools;
use weir_model::{Name, Namespace, Namespaces, Operator, PodSelector, Requirement, Selector, Term};

use super::remark::{Remark, Result, few_enough};

/// The same pods, with the namespaces as a term.
pub(super) fn flat(selector: &PodSelector) -> Selector {
    let namespaces = Term::Namespace(labels_of(&selector.namespaces));
    Selector::all_of([namespaces.into(), selector.pods.clone()])
}

fn labels_of(namespaces: &Namespaces) -> Selector {
    match namespaces {
        Namespaces::Named(name) => Requirement::equals(Namespace::NAME_LABEL, name.clone()).into(),
        Namespaces::Matching(labels) => labels.clone(),
    }
}

pub(super) fn negated(selector: &Selector) -> Selector {
    let requirements = (selector.requirements().iter())
        .map(|it| Requirement { key: it.key.clone(), operator: !it.operator.clone() }.into());
    let terms = selector.terms().iter().map(|term| match term {
        Term::Any(all) => Selector::all_of(all.iter().map(negated)),
        Term::Namespace(labels) => Term::Namespace(negated(labels)).into(),
        Term::Account(labels) => Term::Account(negated(labels)).into(),
    });
    Selector::any_of(requirements.chain(terms))
}

/// The namespaces of an alternative, if it lists them by name and asks nothing else of them.
pub(super) fn listed(selector: &PodSelector) -> Option<Vec<Name>> {
    match labels_of(&selector.namespaces).requirements() {
        [Requirement { key, operator: Operator::In(names) }] if key == Namespace::NAME_LABEL => {
            Some(names.to_vec())
        }
        _ => None,
    }
}

/// None of them has terms or tests of text. There are none if `selector` matches nothing.
pub(super) fn alternatives(selector: &Selector) -> Result<Vec<PodSelector>> {
    let mut all = Vec::new();
    for demands in spread(selector, false)? {
        let [namespaces, pods] = [true, false].map(|of_namespace| {
            tidy(demands.iter().filter(|it| it.0 == of_namespace).map(|it| it.1))
        });
        if let (Some(namespaces), Some(pods)) = (namespaces, pods) {
            namespaces.requirements().iter().chain(pods.requirements()).try_for_each(validate)?;
            all.push(PodSelector { namespaces: Namespaces::Matching(namespaces), pods });
        }
    }
    Ok(all.into_iter().unique().collect())
}

/// The requirements of each alternative, with whether they are on the namespace.
fn spread(selector: &Selector, of_namespace: bool) -> Result<Vec<Vec<(bool, &Requirement)>>> {
    let mut all = vec![selector.requirements().iter().map(|it| (of_namespace, it)).collect_vec()];
    for term in selector.terms() {
        let choices = match term {
            Term::Any(any) => {
                any.iter().map(|it| spread(it, of_namespace)).flatten_ok().try_collect()?
            }
            Term::Namespace(labels) => spread(labels, true)?,
            Term::Account(_) => {
                return Err(Remark::new(
                    "Kubernetes' policies cannot select pods by their service account",
                    "give those pods a label, and select that",
                ));
            }
        };
        few_enough(all.len() * choices.len())?;
        all = all.iter().cartesian_product(&choices).map(|(a, b)| [&a[..], b].concat()).collect();
    }
    Ok(all)
}

/// `None` if they contradict each other. A list of values absorbs all else about its key.
fn tidy<'a>(requirements: impl Iterator<Item = &'a Requirement>) -> Option<Selector> {
    let mut kept = Vec::new();
    for (key, tests) in requirements.map(|it| (&it.key, &it.operator)).into_group_map() {
        let admit = |value: Option<&Name>| tests.iter().all(|it| it.admits(value));
        let on = |operator| Requirement { key: key.clone(), operator };
        let list =
            tests.iter().find_map(|it| if let Operator::In(all) = it { Some(all) } else { None });
        if let Some(values) = list {
            let values: Box<[_]> = values.iter().filter(|it| admit(Some(it))).cloned().collect();
            kept.push((!values.is_empty()).then(|| on(Operator::In(values)))?);
        } else if tests.contains(&&Operator::DoesNotExist) {
            kept.push(admit(None).then(|| on(Operator::DoesNotExist))?);
        } else {
            let says_something = |it: &&&Operator| ***it != Operator::NotIn(Box::default());
            kept.extend(tests.iter().filter(says_something).map(|&it| on(it.clone())));
        }
    }
    Some(kept.into_iter().collect())
}

fn validate(requirement: &Requirement) -> Result<()> {
    let values: &[Name] = match &requirement.operator {
        Operator::In(values) | Operator::NotIn(values) => values,
        Operator::Exists | Operator::DoesNotExist => &[],
        Operator::Text { test, .. } => {
            let message = format!("Kubernetes' selectors have no `{test}`");
            return Err(Remark::new(message, "list the values with `in`"));
        }
    };
    let is_word = |text: &str| {
        let is_plain = |c: char| c.is_ascii_alphanumeric();
        text.len() <= 63
            && text.starts_with(is_plain)
            && text.ends_with(is_plain)
            && text.chars().all(|c| is_plain(c) || "-_.".contains(c))
    };
    let (prefix, name) = requirement.key.split_once('/').unwrap_or(("a", &requirement.key));
    if is_subdomain(prefix) && is_word(name) && values.iter().all(|it| it.is_empty() || is_word(it))
    {
        return Ok(());
    }
    let message = format!("`{requirement}` is about a label that Kubernetes does not allow");
    Err(Remark::new(message, "no pod can have it, so correct or remove it"))
}

/// Whether `text` is a DNS subdomain, as the name of an object must be.
pub(super) fn is_subdomain(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    text.len() <= 253
        && text.split('.').all(|word| {
            word.starts_with(is_plain)
                && word.ends_with(is_plain)
                && word.chars().all(|c| is_plain(c) || c == '-')
        })
}
