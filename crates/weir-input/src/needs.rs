//! Which other kinds a policy's meaning depends on, apart from those that are always followed.

use std::collections::BTreeSet;

use weir_model::{Kind, Namespace, Object, Peer, Policy, Referent, Rule, Selector, Term, Tier};

pub fn of(object: &Object) -> BTreeSet<Kind> {
    let mut kinds = BTreeSet::new();
    let Object::WrittenPolicy(written) = object else { return kinds };
    for reference in written.references() {
        if let Referent::Sets { kinds: sets, .. } = &reference.to {
            kinds.extend(sets.iter().map(|&it| Kind::from(it)));
        }
    }
    if written.parts.iter().any(|it| Tier::built_in().iter().all(|tier| tier.id != it.policy.tier))
    {
        kinds.insert(Kind::Tier);
    }
    if written.parts.iter().any(|part| reads_accounts(&part.policy)) {
        kinds.insert(Kind::ServiceAccount);
    }
    kinds
}

/// Whether it depends on the labels of ServiceAccounts.
pub fn reads_accounts(policy: &Policy) -> bool {
    selects_by_account(&policy.subject.pods)
        || policy.rules.values().flatten().any(rule_reads_accounts)
}

fn rule_reads_accounts(rule: &Rule) -> bool {
    let stated = rule.peers.iter().chain(&rule.subject).flatten().map(|it| &it.value);
    let peers = stated.chain(rule.references.iter().flat_map(|it| &it.within));
    peers.flat_map(Peer::leaves).filter_map(Peer::as_pods).any(|it| selects_by_account(&it.pods))
}

/// A pod names its account itself, so only the other labels need the object.
fn selects_by_account(selector: &Selector) -> bool {
    selector.terms().iter().any(|term| match term {
        Term::Any(all) => all.iter().any(selects_by_account),
        Term::Account(labels) => reads_more_than_name(labels),
        Term::Namespace(_) => false,
    })
}

fn reads_more_than_name(selector: &Selector) -> bool {
    selector.requirements().iter().any(|it| it.key != Namespace::NAME_LABEL)
        || selector.terms().iter().any(|term| match term {
            Term::Any(all) => all.iter().any(reads_more_than_name),
            Term::Account(labels) | Term::Namespace(labels) => reads_more_than_name(labels),
        })
}
