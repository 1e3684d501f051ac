//! One member of a set of possible pods or hosts, so that what is said of the set can be tried.

use std::net::IpAddr;

use weir_model::{Family, Labels, Name, Namespace};

use super::Budget;
use super::end::End;
use super::labels::ACCOUNT;
use super::pods::Role;
use super::universe::Universe;

/// One member of an [`End`].
#[derive(Clone, Debug)]
pub struct Sample {
    pub address: IpAddr,
    pub occupant: Occupant,
}

/// What is at the address of a [`Sample`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Occupant {
    /// No pod, and not the node of the pod at the other end.
    Other,
    /// `account` is its service account's name, if that matters, and labels. An account of the input
    /// keeps its own.
    Pod { namespace: Namespace, labels: Labels, account: (Option<Name>, Labels) },
    /// A node that the input lacks, which may be that of the pod at the other end.
    Node { is_own: bool, labels: Labels },
    /// An endpoint of a Service that has none in the input.
    Endpoint,
}

impl Universe {
    /// A member of `end` with an address of `family`.
    pub fn sample(&self, end: &End, family: Family) -> Option<Sample> {
        if let Some(addresses) = end.addresses() {
            return Some(Sample { address: addresses.last(family)?, occupant: Occupant::Other });
        }
        let pods = end.some_pods(family, &Budget::of(100_000)).ok()??;
        let (role, labels) = (pods.homes.role, pods.labels.sample());
        let occupant = match role {
            Role::Endpoint => Occupant::Endpoint,
            Role::OwnNode | Role::NewNode => {
                Occupant::Node { is_own: role == Role::OwnNode, labels }
            }
            Role::Pod => {
                let namespace = match pods.homes.known.ones().next() {
                    Some(at) => self.namespaces[at].clone(),
                    None => {
                        let labels = pods.homes.unknown.as_ref()?.sample();
                        Namespace::new(labels.get(Namespace::NAME_LABEL)?.clone(), &labels)
                    }
                };
                let all = || labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
                let of_account =
                    all().filter_map(|(key, value)| Some((key.strip_prefix(ACCOUNT)?, value)));
                let account = (
                    labels.get(ACCOUNT).cloned(),
                    of_account.filter(|it| !it.0.is_empty()).collect(),
                );
                let labels = all().filter(|label| !label.0.starts_with(ACCOUNT)).collect();
                Occupant::Pod { namespace, labels, account }
            }
        };
        Some(Sample { address: self.addresses_of(role, &pods.addresses).last(family)?, occupant })
    }
}
