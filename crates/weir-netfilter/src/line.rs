//! One rule as the kernel holds it, which may be several in the model.

use weir_plan::netfilter::{Action, Match, Rule};

/// How the comments of Weir's accept rules begin.
pub const OWN: &str = "weir: accept ";

/// A rule of the kernel's. Its decoder adds matches and actions in the order in which they run.
#[derive(Clone, Debug, Default)]
pub struct Line {
    matches: Vec<Match>,
    pub rules: Vec<Rule>,
    pub comment: Vec<u8>,
}

impl Line {
    /// Stands for a rule that could not be decoded.
    pub fn unknown() -> Self {
        let mut line = Self::default();
        line.act(Action::Unknown);
        line
    }

    pub fn require(&mut self, condition: Match) {
        self.matches.push(condition);
    }

    pub fn act(&mut self, action: Action) {
        self.act_if([], action);
        // They were tested before the action, which may have changed the mark.
        for condition in self.matches.iter_mut().filter(|it| matches!(it, Match::Mark { .. })) {
            *condition = Match::Unknown;
        }
    }

    /// For one of several actions, of which `conditions` choose one.
    pub fn act_if(&mut self, conditions: impl IntoIterator<Item = Match>, action: Action) {
        let matches = self.matches.iter().cloned().chain(conditions).collect();
        self.rules.push(Rule { matches, action });
    }

    /// A rule that does anything but accept is never taken for Weir's, whatever it says.
    pub fn is_own(&self) -> bool {
        self.comment.starts_with(OWN.as_bytes())
            && matches!(self.rules.as_slice(), [Rule { action: Action::Accept, .. }])
    }
}
