//! Pointers to the line that decided something.

use itertools::Itertools;
use weir_model::{Action, Direction, Location, Policy};

use crate::words;

/// A reference to the rule, or the isolation, of a policy that decided something.
#[derive(Clone, Copy, Debug)]
pub struct Citation<'a> {
    pub policy: &'a Policy,
    pub direction: Direction,
    /// The index of the rule and of its peer. `None` is the policy's isolating its pods.
    pub rule: Option<(usize, usize)>,
}

impl<'a> Citation<'a> {
    fn written(&self) -> Option<&'a weir_model::Rule> {
        self.policy.rules[self.direction].get(self.rule?.0)
    }

    pub fn action(&self) -> Action {
        self.written().map_or(Action::Deny, |rule| rule.action)
    }

    pub fn location(&self) -> &'a Location {
        let Some((rule, (_, peer))) = self.written().zip(self.rule) else {
            return &self.policy.location;
        };
        rule.peers
            .as_ref()
            .and_then(|all| all.get(peer))
            .map_or(&rule.location, |peer| &peer.location)
    }

    pub(crate) fn rule_location(&self) -> &'a Location {
        self.written().map_or(&self.policy.location, |rule| &rule.location)
    }

    /// `NetworkPolicy shop/db, ingress rule 2`.
    pub fn words(&self) -> String {
        let (policy, direction) = (self.policy.id(), self.direction);
        let Some((rule, (index, _))) = self.written().zip(self.rule) else {
            return format!("{policy}, which isolates for {direction}");
        };
        let name = if rule.name.is_empty() { String::new() } else { format!(" `{}`", rule.name) };
        let action = match rule.action {
            Action::Allow => "",
            Action::Deny => " (Deny)",
            Action::Pass => " (Pass)",
        };
        format!("{policy}, {}{name}{action}", rule.title(direction, index))
    }

    /// Whom the policy selects, the peer, and the ports, as they are written.
    pub fn terms(&self) -> (String, String, String) {
        let rule = self.written();
        let peer = rule.zip(self.rule).and_then(|(rule, (_, at))| rule.peers.as_ref()?.get(at));
        let ports = rule.and_then(|rule| rule.ports.as_ref());
        let ports = ports.map(|entries| entries.iter().map(|entry| &entry.value).join(", "));
        (
            words::selector(&self.policy.subject),
            peer.map_or("anyone".into(), |peer| words::peer(&peer.value)),
            ports.unwrap_or("all ports".into()),
        )
    }

    /// Tells it from all others, of either side of a diff too, since no two policies share an
    /// address.
    fn identity(&self) -> (*const Policy, Direction, Option<(usize, usize)>) {
        (self.policy, self.direction, self.rule)
    }
}

impl PartialEq for Citation<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Citation<'_> {}

impl std::hash::Hash for Citation<'_> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}
