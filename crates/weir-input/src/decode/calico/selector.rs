//! Parses Calico's selector language, in one pass.

use weir_model::{Name, Operator, Requirement, Selector, TextTest};

use crate::problem::is_unprintable;

/// How deep parentheses may nest. It bounds the recursion of everything that reads a selector.
const MAX_DEPTH: usize = 32;

/// A selector as it was written.
#[derive(Clone, Debug)]
pub enum Expression {
    All,
    Test(Requirement),
    Not(Box<Expression>),
    And(Vec<Expression>),
    Or(Vec<Expression>),
}

/// An error in a Calico selector.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem} at character {position}")]
pub struct SelectorError {
    problem: String,
    /// Counted from 1.
    position: usize,
}

/// Reads a Calico selector as one over plain labels.
pub fn parse_selector(text: &str) -> Result<Selector, SelectorError> {
    Ok(Expression::parse(text)?.lower(false, &Selector::from, None))
}

/// Whether `text` is `global()` and nothing else.
pub fn is_global(text: &str) -> bool {
    let mut parser = Parser { text, rest: text };
    ["global", "(", ")"].iter().all(|token| parser.eat(token)) && parser.rest.trim().is_empty()
}

impl Expression {
    /// An empty text is `all()`.
    pub fn parse(text: &str) -> Result<Self, SelectorError> {
        if text.trim().is_empty() {
            return Ok(Self::All);
        }
        let mut parser = Parser { text, rest: text };
        let expression = parser.or(0)?;
        parser.skip_spaces();
        if parser.rest.is_empty() {
            Ok(expression)
        } else {
            Err(parser.expected("`&&`, `||` or the end"))
        }
    }

    /// `test` says what a requirement means. `all()` is everything, or what has `label_of_all`.
    pub fn lower(
        &self,
        negated: bool,
        test: &dyn Fn(Requirement) -> Selector,
        label_of_all: Option<&str>,
    ) -> Selector {
        let ask = |key: &str, operator: Operator| {
            test(Requirement {
                key: key.into(),
                operator: if negated { !operator } else { operator },
            })
        };
        match self {
            Self::All => {
                label_of_all.map_or(Selector::constant(!negated), |key| ask(key, Operator::Exists))
            }
            Self::Test(it) => ask(&it.key, it.operator.clone()),
            Self::Not(inner) => inner.lower(!negated, test, label_of_all),
            Self::And(all) | Self::Or(all) => {
                let parts = all.iter().map(|it| it.lower(negated, test, label_of_all));
                match matches!(self, Self::And(_)) != negated {
                    true => Selector::all_of(parts),
                    false => Selector::any_of(parts),
                }
            }
        }
    }
}

struct Parser<'t> {
    text: &'t str,
    rest: &'t str,
}

type Parsed<T> = Result<T, SelectorError>;

impl<'t> Parser<'t> {
    fn error(&self, problem: String) -> SelectorError {
        let read = self.text.strip_suffix(self.rest).unwrap_or_default();
        SelectorError { problem, position: read.chars().count() + 1 }
    }

    fn expected(&self, what: &str) -> SelectorError {
        self.error(format!("expected {what}"))
    }

    fn skip_spaces(&mut self) {
        self.rest = self.rest.trim_start_matches([' ', '\t', '\n', '\r']);
    }

    fn eat(&mut self, token: &str) -> bool {
        self.skip_spaces();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn demand(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    /// It may be empty.
    fn word(&mut self) -> &'t str {
        self.skip_spaces();
        let ends = |c: char| !c.is_ascii_alphanumeric() && !"_./-".contains(c);
        let word;
        (word, self.rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        word
    }

    fn key(&mut self) -> Parsed<Name> {
        Some(self.word())
            .filter(|it| !it.is_empty())
            .map(Name::from)
            .ok_or_else(|| self.expected("a label's key"))
    }

    fn string(&mut self) -> Parsed<Name> {
        let quote = ["'", "\""].into_iter().find(|quote| self.eat(quote));
        let quote = quote.ok_or_else(|| self.expected("a value in quotes"))?;
        let (value, rest) = self
            .rest
            .split_once(quote)
            .ok_or_else(|| self.error("no quote closes the value".into()))?;
        if value.contains(is_unprintable) {
            return Err(self.error("a control character is in the value".into()));
        }
        self.rest = rest;
        Ok(value.into())
    }

    fn set(&mut self) -> Parsed<Box<[Name]>> {
        self.demand("{")?;
        let mut values = Vec::new();
        while !self.eat("}") {
            values.push(self.string()?);
            if !self.eat(",") {
                self.demand("}")?;
                break;
            }
        }
        Ok(values.into())
    }

    fn or(&mut self, depth: usize) -> Parsed<Expression> {
        let mut alternatives = Vec::new();
        loop {
            let mut terms = vec![self.term(depth)?];
            while self.eat("&&") {
                terms.push(self.term(depth)?);
            }
            alternatives.push(Expression::And(terms));
            if !self.eat("||") {
                return Ok(Expression::Or(alternatives));
            }
        }
    }

    fn term(&mut self, depth: usize) -> Parsed<Expression> {
        let mut negated = false;
        while self.eat("!") {
            negated = !negated;
        }
        let term = if self.eat("(") {
            if depth == MAX_DEPTH {
                return Err(
                    self.error(format!("parentheses nest deeper than the limit of {MAX_DEPTH}"))
                );
            }
            let inner = self.or(depth + 1)?;
            self.demand(")")?;
            inner
        } else {
            self.test()?
        };
        Ok(if negated { Expression::Not(Box::new(term)) } else { term })
    }

    fn test(&mut self) -> Parsed<Expression> {
        // A word is a function's name only before `(`, so any word can be a key.
        let key = self.key()?;
        let test = match key.as_str() {
            "all" if self.eat("(") => Expression::All,
            "has" if self.eat("(") => {
                Expression::Test(Requirement { key: self.key()?, operator: Operator::Exists })
            }
            "global" if self.eat("(") => {
                return Err(self
                    .error("`global()` must be the whole of a rule's `namespaceSelector`".into()));
            }
            _ => return Ok(Expression::Test(Requirement { key, operator: self.operator()? })),
        };
        self.demand(")")?;
        Ok(test)
    }

    fn operator(&mut self) -> Parsed<Operator> {
        if self.eat("==") {
            return Ok(Operator::In([self.string()?].into()));
        }
        if self.eat("!=") {
            return Ok(Operator::NotIn([self.string()?].into()));
        }
        let (start, first) = (self.rest, self.word());
        let second = if matches!(first, "not" | "starts" | "ends") { self.word() } else { "" };
        let test = match (first, second) {
            ("in", _) => return Ok(Operator::In(self.set()?)),
            ("notin", _) | ("not", "in") => return Ok(Operator::NotIn(self.set()?)),
            ("contains", _) => TextTest::Contains,
            ("startswith", _) | ("starts", "with") => TextTest::StartsWith,
            ("endswith", _) | ("ends", "with") => TextTest::EndsWith,
            _ => {
                self.rest = start;
                return Err(self.expected(
                    "`==`, `!=`, `in`, `not in`, `contains`, `starts with` or `ends with`",
                ));
            }
        };
        Ok(Operator::Text { test, text: self.string()?, negated: false })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_match_as_the_language_says() {
        let labels = [("app", "web-1"), ("in", "in"), ("has", "x"), ("a.b/c_d", "it's")]
            .into_iter()
            .collect();
        for (text, want) in [
            ("", true),
            ("!all()", false),
            ("in in {'in'} && has == 'x' && has(has)", true),
            ("a.b/c_d==\"it's\"", true),
            ("app in {}", false),
            ("app notin {'db',} &&\tapp not  in {'x', \"y\"}", true),
            ("gone != 'x' && gone not in {'x'}", true),
            ("gone contains '' || gone starts with '' || gone ends with ''", false),
            ("app contains 'b-' && app starts with 'web' && app ends with '1'", true),
            ("!gone contains 'x' && !app == 'db'", true),
            ("!!!has(app)", false),
            ("has(app) || has(gone) && has(gone)", true),
            ("(has(app) || has(gone)) && has(gone)", false),
            ("!(has(app) && has(gone)) && !(has(gone) || !has(app))", true),
        ] {
            assert_eq!(parse_selector(text).unwrap().matches(&labels), want, "{text}");
        }
    }

    #[test]
    fn an_error_says_what_and_where() {
        let nested = |depth| format!("{}all(){}", "(".repeat(depth), ")".repeat(depth));
        assert!(parse_selector(&nested(MAX_DEPTH)).is_ok());
        assert!(parse_selector(&("!".repeat(1_000_000) + "all()")).is_ok());
        for (text, want) in [
            ("app == web", "expected a value in quotes at character 8"),
            ("app == 'web", "no quote closes the value at character 9"),
            ("has(a) has(b)", "expected `&&`, `||` or the end at character 8"),
            ("a in {,}", "expected a value in quotes at character 7"),
            ("has(a) &&", "expected a label's key at character 10"),
            ("app = 'web'", "expected `==`"),
            ("!global()", "`global()` must be the whole"),
            (&nested(1_000_000), "parentheses nest deeper than the limit of 32 at character 34"),
        ] {
            let error = parse_selector(text).unwrap_err().to_string();
            assert!(error.starts_with(want), "{error}");
        }
    }
}
