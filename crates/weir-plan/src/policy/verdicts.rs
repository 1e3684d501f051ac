//! Flattens a subject's tiers and rules, for one class of peers, into an answer for each port.

use std::collections::BTreeSet;

use weir_model::{Action, ContainerPort, PortMatch, Protocol, Tier};

use super::classes::Class;
use super::subject::{FlatRule, Subject};
use super::tables::{Allowed, PortRule};

type Range = (Protocol, u16, u16);

/// What `port` stands for on a target with these container ports.
pub fn ranges(port: &PortMatch, target: &[ContainerPort]) -> Vec<Range> {
    match port {
        &PortMatch::Range { protocol, first, last } => vec![(protocol, first, last)],
        PortMatch::Named { name, protocol } => {
            let named = target.iter().filter(|port| {
                port.name == *name && protocol.is_none_or(|wanted| wanted == port.protocol)
            });
            named.map(|port| (port.protocol, port.number, port.number)).collect()
        }
    }
}

/// The rules whose peers hold a class, each with its ports as numbers.
struct View<'a> {
    subject: &'a Subject,
    rules: Vec<(&'a FlatRule, Option<Vec<Range>>)>,
}

impl<'a> View<'a> {
    fn new(subject: &'a Subject, class: &Class) -> Self {
        let numbers = |ports: &Vec<PortMatch>| {
            ports.iter().flat_map(|port| ranges(port, class.ports())).collect()
        };
        let rules = subject.rules.iter().filter(|rule| class.is_among(&rule.peers));
        Self {
            subject,
            rules: rules.map(|rule| (rule, rule.ports.as_ref().map(numbers))).collect(),
        }
    }

    /// `None` is a protocol without ports.
    fn at(&self, port: Option<(Protocol, u16)>) -> Allowed {
        Allowed { enforced: self.allows(port, false), audited: self.allows(port, true) }
    }

    fn allows(&self, port: Option<(Protocol, u16)>, with_audited: bool) -> bool {
        let holds = |&(protocol, first, last): &Range| {
            port.is_some_and(|port| port.0 == protocol && (first..=last).contains(&port.1))
        };
        for tier in [Tier::Admin, Tier::Network, Tier::Baseline] {
            let mut rules = self
                .rules
                .iter()
                .filter(|(rule, _)| rule.tier == tier && (with_audited || !rule.audited));
            let first = rules
                .find(|(_, ranges)| ranges.as_ref().is_none_or(|ranges| ranges.iter().any(holds)));
            match first.map(|(rule, _)| rule.action) {
                Some(Action::Allow) => return true,
                Some(Action::Deny) => return false,
                None if tier == Tier::Network
                    && self.subject.isolated[usize::from(with_audited)] =>
                {
                    return false;
                }
                Some(Action::Pass) | None => {}
            }
        }
        true
    }

    /// The ports at which the answer may change.
    fn edges(&self, protocol: Protocol) -> impl Iterator<Item = u16> {
        let ranges = self.rules.iter().flat_map(|(_, ranges)| ranges.iter().flatten());
        ranges
            .filter(move |range| range.0 == protocol)
            .flat_map(|&(_, first, last)| [first, last.wrapping_add(1)])
    }
}

/// The rules that `class` needs on top of its parent's.
pub fn rules(subject: &Subject, class: &Class, parent: Option<&Class>) -> Vec<PortRule> {
    let alike = |parent: &Class| {
        subject.rules.iter().all(|rule| class.is_among(&rule.peers) == parent.is_among(&rule.peers))
            && (class.ports().is_empty() || subject.port_names().next().is_none())
    };
    if parent.is_some_and(alike) {
        return Vec::new();
    }

    let own = View::new(subject, class);
    let rest = own.at(None);
    // A rule for all the rest hides the parent altogether.
    let inherited = parent
        .map(|parent| View::new(subject, parent))
        .filter(|inherited| inherited.at(None) == rest);
    let mut rules =
        Vec::from_iter(inherited.is_none().then_some(PortRule { ports: None, allowed: rest }));

    for protocol in Protocol::ALL {
        let views = [Some(&own), inherited.as_ref()].into_iter().flatten();
        let firsts: BTreeSet<u16> =
            views.flat_map(|view| view.edges(protocol)).chain([0]).collect();
        let lasts = firsts.iter().skip(1).map(|next| next - 1).chain([u16::MAX]);
        for (&first, last) in firsts.iter().zip(lasts) {
            let port = Some((protocol, first));
            let allowed = own.at(port);
            if allowed == inherited.as_ref().map_or(rest, |inherited| inherited.at(port)) {
                continue;
            }
            match rules.last_mut() {
                Some(PortRule { ports: Some((same, _, end)), allowed: before })
                    if *same == protocol && *before == allowed && *end + 1 == first =>
                {
                    *end = last
                }
                _ => rules.push(PortRule { ports: Some((protocol, first, last)), allowed }),
            }
        }
    }
    rules
}
