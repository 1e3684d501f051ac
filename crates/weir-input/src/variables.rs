//! `${VAR}` and its other forms, as Flux substitutes them after a build.

use std::collections::BTreeMap;

use glob::Pattern;

use crate::syntax::Rewrite;

const MAX_NESTING: usize = 16;
/// No field that decides traffic is longer, and replacements inside each other multiply.
const MAX_LENGTH: usize = 4096;

/// The values of variables. `None` is for one that is set to what Weir cannot know, so no default holds.
pub type Variables = BTreeMap<String, Option<String>>;

/// Stands for all other names, if a source of values is not at hand.
pub const OTHERS: &str = "*";

enum Failure {
    Unset,
    /// Not of a form that Flux knows, as in a shell script.
    Syntax,
}

pub fn substitute(text: &str, variables: &Variables) -> Rewrite {
    if !text.contains("${") || text.len() > MAX_LENGTH {
        return Rewrite::Keep;
    }
    match (Reader { rest: text, variables }).until(&[], false, 0) {
        Ok(text) => Rewrite::Replace(text),
        Err(Failure::Unset) => Rewrite::Unresolved,
        Err(Failure::Syntax) => Rewrite::Keep,
    }
}

struct Reader<'a> {
    rest: &'a str,
    variables: &'a Variables,
}

impl Reader<'_> {
    fn take(&mut self, word: &str) -> bool {
        self.rest.strip_prefix(word).map(|rest| self.rest = rest).is_some()
    }

    /// Reads up to one of `ends`, or all that is left if there are none.
    fn until(&mut self, ends: &[char], escapes: bool, depth: usize) -> Result<String, Failure> {
        let (mut text, mut failure) = (String::new(), None);
        while let Some(next) = self.rest.chars().next().filter(|next| !ends.contains(next)) {
            if (depth == 0 || escapes) && self.take("$$") {
                text.push('$');
            } else if escapes && self.take("\\/") {
                text.push('/');
            } else if escapes && self.take("\\\\") {
                text.push('\\');
            } else if self.take("${") {
                match self.expression(depth + 1) {
                    Ok(value) if text.len() + value.len() <= MAX_LENGTH => text += &value,
                    Err(Failure::Unset) => failure = Some(Failure::Unset),
                    _ => return Err(Failure::Syntax),
                }
            } else {
                text.push(next);
                self.rest = &self.rest[next.len_utf8()..];
            }
        }
        failure.map_or(Ok(text), Err)
    }

    /// What follows `${`, with its `}`.
    fn expression(&mut self, depth: usize) -> Result<String, Failure> {
        let wants_length = self.take("#");
        let end = self.rest.find(|c: char| !c.is_alphanumeric() && c != '_');
        let (name, rest) = self.rest.split_at(end.ok_or(Failure::Syntax)?);
        if name.is_empty() || depth > MAX_NESTING {
            return Err(Failure::Syntax);
        }
        self.rest = rest;
        // Each comes before those that it begins with.
        let operators = ":= :- :? :+ = : ^^ ^ ,, , ## # %% % // /# /% /".split(' ');
        let operator = operators.into_iter().find(|it| self.take(it)).unwrap_or_default();
        let replaces = operator.starts_with('/');
        let (first, second) = match operator {
            "" | "^" | "^^" | "," | ",," => (Ok(String::new()), None),
            _ if replaces || operator == ":" => {
                let between = if replaces { "/" } else { ":" };
                let first = self.until(&[if replaces { '/' } else { ':' }, '}'], replaces, depth);
                (first, self.take(between).then(|| self.until(&['}'], replaces, depth)))
            }
            _ => (self.until(&['}'], false, depth), None),
        };
        if !self.take("}") || replaces && second.is_none() {
            return Err(Failure::Syntax);
        }
        // Unlike a shell, Flux gives all five the same meaning.
        let is_default = matches!(operator, ":=" | ":-" | ":?" | ":+" | "=");
        let value = match self.variables.get(name).or(self.variables.get(OTHERS)) {
            Some(Some(value)) if !is_default => value,
            Some(Some(value)) if !value.is_empty() => return Ok(value.clone()),
            Some(Some(_)) | None if is_default => return first,
            _ => return Err(Failure::Unset),
        };
        let value = apply(operator, value, &first?, second.transpose()?.as_deref());
        Ok(if wants_length { value.len().to_string() } else { value })
    }
}

fn apply(operator: &str, value: &str, first: &str, second: Option<&str>) -> String {
    let (head, tail) = value.split_at(value.ceil_char_boundary(1));
    let new = second.unwrap_or_default();
    let pattern = Pattern::new(first).ok();
    let matches =
        |part: &str| !part.is_empty() && pattern.as_ref().is_some_and(|it| it.matches(part));
    let cuts = (0..=value.len()).filter_map(|at| value.split_at_checked(at));
    let mut after = cuts.clone().filter(|cut| matches(cut.0)).map(|cut| cut.1);
    let mut before = cuts.filter(|cut| matches(cut.1)).map(|cut| cut.0);
    match operator {
        "^" => head.to_uppercase() + tail,
        "^^" => value.to_uppercase(),
        "," => head.to_lowercase() + tail,
        ",," => value.to_lowercase(),
        "#" => after.next().unwrap_or(value).into(),
        "##" => after.next_back().unwrap_or(value).into(),
        "%" => before.next_back().unwrap_or(value).into(),
        "%%" => before.next().unwrap_or(value).into(),
        "/" => value.replacen(first, new, 1),
        "//" => value.replace(first, new),
        "/#" => value.strip_prefix(first).map_or(value.into(), |rest| format!("{new}{rest}")),
        "/%" => value.strip_suffix(first).map_or(value.into(), |rest| format!("{rest}{new}")),
        ":" => substring(value, first, second).unwrap_or(value).into(),
        _ => value.into(),
    }
}

/// A negative number counts from the end.
fn substring<'a>(value: &'a str, start: &str, length: Option<&str>) -> Option<&'a str> {
    let place = |from: usize, by: isize| {
        (if by < 0 { value.len() } else { from }).saturating_add_signed(by).min(value.len())
    };
    let start = place(0, start.parse().ok()?);
    let end = length.map_or(Some(value.len()), |it| Some(place(start, it.parse().ok()?)))?;
    Some(value.get(start..end).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::{Rewrite, Variables, substitute};

    /// Where every variable has a value or a default, the answers are those of `flux envsubst` 2.8.
    #[test]
    fn each_form_means_what_it_means_to_flux() {
        let values = [("A", Some("hello")), ("EMPTY", Some("")), ("SEVERAL", None)];
        let variables = Variables::from(values.map(|(name, it)| (name.into(), it.map(Into::into))));
        for (text, want) in [
            ("${A}/${U:=32}", "hello/32"),
            ("${EMPTY:-x}${U=y}${U:?z}", "xyz"),
            ("${A:+x} ${U:+x}", "hello x"),
            ("${U:=${A}x} ${A:=${U}}", "hellox hello"),
            ("$${A} $A", "${A} $A"),
            ("${A:1:2} ${A:3} ${A: -2} ${A:9}", "el lo hello "),
            ("${A^} ${A^^} ${#A}", "Hello HELLO 5"),
            ("${A#*l} ${A##*l} ${A%l*} ${A%%l*}", "lo o hel he"),
            (r"${A/l/\/} ${A//l/} ${A/#h/X} ${A/%o/X}", "he/lo heo Xello hellX"),
            ("${U}", "unresolved"),
            ("${U:=${V}}", "unresolved"),
            ("${SEVERAL:=x}", "unresolved"),
            ("${U-a}", "kept"),
            ("${list[@]}", "kept"),
            ("${A", "kept"),
            (&"${U:=".repeat(500), "kept"),
        ] {
            let got = match substitute(text, &variables) {
                Rewrite::Replace(text) => text,
                Rewrite::Unresolved => "unresolved".into(),
                Rewrite::Keep => "kept".into(),
            };
            assert_eq!(got, want, "{text}");
        }
    }
}
