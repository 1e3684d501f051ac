//! Reads a set of possible pods out.

use itertools::Itertools;
use weir_model::{Family, Namespace};

use super::end::{End, Kind};
use super::labels::LabelSet;
use super::pods::{Homes, Pods, Role};
use super::universe::{SERVICE, Universe};
use super::values::Values;
use crate::Addresses;

impl Universe {
    /// `any pod in shop, except app=db pods`. It holds a space, unless it is addresses.
    pub fn words(&self, end: &End) -> String {
        let (all, except) = match &end.0 {
            Kind::Addresses(set) => return set.to_string(),
            Kind::One(_) => return "one pod".into(),
            Kind::Pods { all, except } => (all, except),
        };
        let (role, around) = (all.homes.role, self.all(all.homes.role));
        let (words, plural) = match role {
            Role::Pod => (format!("any {}", self.pods(all, around, "pod")), "pods"),
            Role::OwnNode => (format!("the pod's own {}", self.pods(all, around, "node")), "nodes"),
            Role::NewNode => (format!("any new {}", self.pods(all, around, "node")), "nodes"),
            Role::Endpoint => (format!("any {}", self.pods(all, around, "endpoint")), "endpoints"),
        };
        let mut holes = Vec::from_iter(except.iter().map(|hole| self.pods(hole, all, plural)));
        holes.sort();
        if holes.is_empty() { words } else { format!("{words}, except {}", holes.join(" and ")) }
    }

    /// The addresses that a set's own stand for.
    pub(super) fn addresses_of(&self, role: Role, set: &Addresses) -> Addresses {
        if role == Role::Pod { self.pool.narrow(set) } else { set.clone() }
    }

    /// Says only what sets `pods` apart within `around`.
    fn pods(&self, pods: &Pods, around: &Pods, noun: &str) -> String {
        let role = pods.homes.role;
        let mut words = match pods.labels.0.get(&SERVICE).filter(|_| role == Role::Endpoint) {
            Some(names) => {
                vec![format!("{noun} of Service {}", names.listed.iter().flatten().join(" or "))]
            }
            None => vec![pods.labels.words(&around.labels), noun.to_owned()],
        };
        let size = |set: &Addresses| match role {
            Role::Pod => self.pool.size(set),
            Role::OwnNode | Role::NewNode | Role::Endpoint => {
                Family::ALL.map(|it| set.ranges(it).len()).iter().sum()
            }
        };
        if pods.homes != around.homes {
            words.push(format!("in {}", self.homes_words(&pods.homes)));
        }
        let is_family =
            |&it: &Family| pods.addresses == around.addresses.and(&Addresses::family(it));
        let missing = around.addresses.minus(&pods.addresses);
        if !missing.is_empty() {
            words.push(match Family::ALL.into_iter().find(is_family) {
                Some(family) => format!("over {family}"),
                None if size(&missing) < size(&pods.addresses) => {
                    format!("not at {}", self.addresses_of(role, &missing))
                }
                None => format!("at {}", self.addresses_of(role, &pods.addresses)),
            });
        }
        words.retain(|word| !word.is_empty());
        words.join(" ")
    }

    fn homes_words(&self, homes: &Homes) -> String {
        let (mut extra, mut missing) = (Vec::new(), Vec::new());
        let mut labels = homes.unknown.clone();
        let names = labels.as_mut().and_then(|labels| labels.0.remove(Namespace::NAME_LABEL));
        let open_ended = names.as_ref().is_some_and(|names| names.inverted);
        if let Some((labels, names)) =
            labels.as_mut().zip(names.as_ref()).filter(|it| !it.1.texts.is_empty())
        {
            let texts = Values { listed: Default::default(), ..names.clone() };
            labels.0.insert(Namespace::NAME_LABEL.into(), texts);
        }
        for (at, namespace) in self.namespaces.iter().enumerate() {
            let implied =
                open_ended && labels.as_ref().is_some_and(|it| it.contains(&namespace.labels));
            match (homes.known.contains(at), implied) {
                (true, false) => extra.push(namespace.name.to_string()),
                (false, true) => missing.push(namespace.name.to_string()),
                _ => {}
            }
        }
        if let Some((labels, names)) = labels.zip(names) {
            let listed = names.listed.iter().flatten().map(ToString::to_string);
            let labels = labels.words(&LabelSet::default());
            if open_ended {
                missing.extend(listed);
                let with = if labels.is_empty() { labels } else { format!(" with {labels}") };
                let but = if missing.is_empty() {
                    String::new()
                } else {
                    format!(" but {}", missing.join(", "))
                };
                extra.push(format!("any namespace{with}{but}"));
            } else {
                let with =
                    if labels.is_empty() { labels } else { format!(" (if it has {labels})") };
                extra.extend(listed.map(|name| format!("{name}{with}")));
            }
        }
        extra.join(" or ")
    }
}
