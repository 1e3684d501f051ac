//! The rules of a policy in one direction.

use std::iter::Map;
use std::ops::Index;
use std::slice;
use std::sync::Arc;

use crate::Rule;

/// A list of rules, each of which other policies may hold too. A rule is copied when it is changed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuleList(pub(crate) Vec<Arc<Rule>>);

type Iter<'a> = Map<slice::Iter<'a, Arc<Rule>>, fn(&Arc<Rule>) -> &Rule>;

impl RuleList {
    pub fn iter(&self) -> Iter<'_> {
        self.0.iter().map(Arc::as_ref)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Rule> {
        self.0.iter_mut().map(Arc::make_mut)
    }

    pub fn get(&self, index: usize) -> Option<&Rule> {
        self.0.get(index).map(Arc::as_ref)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, rule: Rule) {
        self.0.push(Arc::new(rule));
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Rule) -> bool) {
        self.0.retain(|rule| keep(rule));
    }
}

impl Index<usize> for RuleList {
    type Output = Rule;

    fn index(&self, index: usize) -> &Rule {
        &self.0[index]
    }
}

impl<'a> IntoIterator for &'a RuleList {
    type Item = &'a Rule;
    type IntoIter = Iter<'a>;

    fn into_iter(self) -> Iter<'a> {
        self.iter()
    }
}

impl Extend<Rule> for RuleList {
    fn extend<I: IntoIterator<Item = Rule>>(&mut self, rules: I) {
        self.0.extend(rules.into_iter().map(Arc::new));
    }
}

impl FromIterator<Rule> for RuleList {
    fn from_iter<I: IntoIterator<Item = Rule>>(rules: I) -> Self {
        let mut list = Self::default();
        list.extend(rules);
        list
    }
}

impl From<Vec<Rule>> for RuleList {
    fn from(rules: Vec<Rule>) -> Self {
        rules.into_iter().collect()
    }
}
