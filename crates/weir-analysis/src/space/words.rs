//! Reads a set of possible pods out.

use itertools::Itertools;
use weir_model::{Family, Namespace, Protocol};

use super::end::{End, Kind};
use super::flows::PortNames;
use super::labels::LabelSet;
use super::pods::{Homes, Pods};
use super::universe::Universe;
use crate::{Addresses, Ports};

impl Universe {
    /// `any pod in shop, except app=db pods`. It holds a space, unless it is addresses.
    pub fn words(&self, end: &End) -> String {
        let (all, except) = match &end.0 {
            Kind::Addresses(set) => return set.to_string(),
            Kind::One(_) => return "one pod".into(),
            Kind::Pods { all, except } => (all, except),
        };
        let words = format!("any {}", self.pods(all, &self.everywhere(), "pod"));
        let mut holes = Vec::from_iter(except.iter().map(|hole| self.pods(hole, all, "pods")));
        holes.sort();
        if holes.is_empty() { words } else { format!("{words}, except {}", holes.join(" and ")) }
    }

    /// Says only what sets `pods` apart within `around`.
    fn pods(&self, pods: &Pods, around: &Pods, noun: &str) -> String {
        let mut words = vec![pods.labels.words(&around.labels), noun.to_owned()];
        if pods.homes != around.homes {
            words.push(format!("in {}", self.homes_words(&pods.homes)));
        }
        let is_family =
            |&it: &Family| pods.addresses == around.addresses.and(&Addresses::family(it));
        let missing = around.addresses.minus(&pods.addresses);
        if !missing.is_empty() {
            words.push(match Family::ALL.into_iter().find(is_family) {
                Some(family) => format!("over {family}"),
                None if self.pool.size(&missing) < self.pool.size(&pods.addresses) => {
                    format!("not at {}", self.pool.narrow(&missing))
                }
                None => format!("at {}", self.pool.narrow(&pods.addresses)),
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

impl PortNames {
    /// `named http`, or nothing if there is no condition. `ports` are those that it is about.
    pub fn words(&self, ports: &Ports) -> String {
        let with = self.with.iter().map(|name| format!("named {name}"));
        let without = self.without.iter().map(|(name, among)| {
            let has = |set: &Ports, protocol| set.ranges(protocol).next().is_some();
            let is_partial = Protocol::ALL.into_iter().any(|it| has(ports, it) && !has(among, it));
            let protocols = Protocol::ALL.into_iter().filter(|&it| is_partial && has(among, it));
            format!("not named {name}{}", String::from_iter(protocols.map(|it| format!("/{it}"))))
        });
        with.chain(without).join(" and ")
    }
}
