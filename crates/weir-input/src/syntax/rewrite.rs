//! A copy of a value in which variables are replaced.

use super::doc::MAX_DEPTH;
use super::tree::{Node, Shape};
use super::value::Value;

/// What becomes of a scalar.
pub enum Rewrite {
    Keep,
    Replace(String),
    /// It names a variable that has no value.
    Unresolved,
}

/// The copy, which has the marks of the original.
pub struct Rewritten<'t>(Vec<Node<'t>>);

impl<'t> Rewritten<'t> {
    pub fn of(value: Value<'t>, rewrite: &impl Fn(&str) -> Rewrite) -> Self {
        let mut copy = Self(Vec::new());
        copy.add(value, rewrite, MAX_DEPTH);
        copy
    }

    pub fn root(&self) -> Value<'_> {
        Value::new(&self.0, 0)
    }

    fn add(&mut self, value: Value<'t>, rewrite: &impl Fn(&str) -> Rewrite, depth: usize) {
        let index = self.0.len();
        self.0.push(Node { mark: value.mark(), shape: Shape::Plain("".into()) });
        self.0[index].shape = match (value.shape(), value.written()) {
            (shape, Some(text)) => match rewrite(text) {
                Rewrite::Keep => shape.clone(),
                Rewrite::Unresolved => Shape::Unresolved(text.into()),
                // Flux substitutes in YAML and parses that again, so quotes in a value are syntax.
                Rewrite::Replace(text) => match text.as_bytes() {
                    [b'"', .., b'"'] | [b'\'', .., b'\''] => {
                        Shape::Quoted(text[1..text.len() - 1].to_owned().into())
                    }
                    _ => Shape::Substituted(text.into()),
                },
            },
            _ if depth == 0 => return,
            (shape, None) => {
                value.children().for_each(|child| self.add(child, rewrite, depth - 1));
                match *shape {
                    Shape::Map { merges, .. } => Shape::Map { end: self.0.len(), merges },
                    _ => Shape::List { end: self.0.len() },
                }
            }
        };
    }
}
