//! How policies are ordered and evaluated, whichever kind they were written as.

mod addresses;
mod decision;
mod selector;

pub(crate) use decision::Matcher;
pub use decision::{
    Audited, DecidedBy, Decision, Question, RuleOf, decide, decide_for_own_node, subject_matches,
};
pub(crate) use selector::Conditions;
pub use selector::{Labelled, Operator, Requirement, Selector, Term, TextTest};
