//! Reads one file, and decides whether it is a manifest at all.

use std::path::Path;
use std::sync::Arc;

use weir_model::{Declaration, Location};

use super::walk::Found;
use crate::Problem;
use crate::decode::{self, Context, Decoded};
use crate::problem::{Diagnostic, printable};
use crate::syntax::{Sink, Value, json, yaml};

pub(super) const MAX_ERRORS: usize = 20;
const RENDER: &str = "render it first, as in `helm template CHART | weir test -f -`";

#[derive(Default)]
pub(super) struct Contents {
    pub decoded: Vec<Decoded>,
    pub declarations: Vec<Declaration>,
    pub warnings: Vec<Problem>,
    pub errors: Vec<Problem>,
}

/// What locations call the file.
pub(super) fn name(found: &Found) -> Arc<str> {
    match found.path.to_string_lossy().as_ref() {
        "-" => "<stdin>".into(),
        path => printable(path).into(),
    }
}

pub(super) fn read(found: &Found, name: Arc<str>, text: &str, namespace: &str) -> Contents {
    let passed_over = |location| {
        let warning = Problem::new("this file is a template, so it is passed over");
        Contents { warnings: vec![warning.at(location).help(RENDER)], ..Contents::default() }
    };
    if !found.named && !may_be_manifest(text) {
        return Contents::default();
    }
    if !found.named && is_in_chart_templates(&found.path) && text.contains("{{") {
        return passed_over(Location::new(name, 1));
    }

    let mut contents = parse(&name, text, namespace);
    let templated =
        |error: &Problem| error.excerpt.as_ref().is_some_and(|excerpt| is_template(&excerpt.line));
    if let Some(first) = contents.errors.first_mut()
        && (templated(first) || text.lines().any(|line| line.starts_with("{{")))
    {
        if !found.named {
            return passed_over(first.location.clone());
        }
        first.help = Some(format!("this looks like a template; {RENDER}"));
    }
    contents
}

pub(super) fn may_be_manifest(text: &str) -> bool {
    text.contains("apiVersion") || text.contains("kind") && text.contains("metadata")
}

/// Whether a text is blank, or has content that stops before any object is named.
pub(super) fn is_stub(text: &str) -> bool {
    let is_filler = |line: &str| matches!(line, "" | "---" | "[]" | "{}") || line.starts_with('#');
    let content = || text.lines().map(str::trim).filter(|line| !is_filler(line));
    let names_something = |line: &str| line.contains("name") || line.contains("items");
    text.trim().is_empty() || content().next().is_some() && !content().any(names_something)
}

fn is_template(line: &str) -> bool {
    line.contains("{{") || line.contains("{%")
}

fn is_in_chart_templates(path: &Path) -> bool {
    path.ancestors()
        .any(|folder| folder.ends_with("templates") && folder.with_file_name("Chart.yaml").exists())
}

fn parse(name: &Arc<str>, text: &str, namespace: &str) -> Contents {
    let attempt = |parse: fn(&str, &mut dyn Sink) -> Result<(), Diagnostic>| {
        let context = Context::new(Some(name.clone()), namespace);
        let mut collector = Collector {
            context,
            decoded: Vec::new(),
            declarations: Vec::new(),
            errors: Vec::new(),
        };
        parse(text, &mut collector).map(|()| collector)
    };
    // What begins like JSON may be YAML in flow style. If it is neither, it is whichever got further.
    let parsed = if text.trim_start().starts_with(['{', '[']) {
        attempt(json::parse).or_else(|json| {
            attempt(yaml::parse)
                .map_err(|yaml| if yaml.mark.line > json.mark.line + 1 { yaml } else { json })
        })
    } else {
        attempt(yaml::parse)
    };
    let located = |diagnostics: Vec<Diagnostic>| {
        diagnostics.into_iter().map(|it| it.in_file(name, text)).collect()
    };
    match parsed {
        Ok(Collector { context, decoded, declarations, errors }) => Contents {
            decoded,
            declarations,
            warnings: located(context.into_warnings()),
            errors: located(errors),
        },
        Err(diagnostic) => Contents { errors: located(vec![diagnostic]), ..Contents::default() },
    }
}

struct Collector<'a> {
    context: Context<'a>,
    decoded: Vec<Decoded>,
    declarations: Vec<Declaration>,
    errors: Vec<Diagnostic>,
}

impl Collector<'_> {
    /// Takes an object, or each of a list's. As in kubectl, whatever has `items` is a list.
    fn take(&mut self, value: Value<'_>, list: Option<Value<'_>>) {
        let mut stack = vec![(value, list)];
        while let Some((value, list)) = stack.pop().filter(|_| self.errors.len() < MAX_ERRORS) {
            let (items, list) = match value.get("items") {
                Some(items) if items.is_list() => (items, Some(value)),
                _ if value.is_list() => (value, list),
                _ => {
                    self.declarations.extend(self.context.declaration(value, list));
                    match self.context.manifest(value, list) {
                        Ok(Decoded::Nothing) => {}
                        Ok(decoded) => self.decoded.push(decoded),
                        Err(diagnostic) => self.errors.push(diagnostic),
                    }
                    continue;
                }
            };
            let first = stack.len();
            stack.extend(items.children().map(|item| (item, list)));
            stack[first..].reverse();
        }
    }
}

impl Sink for Collector<'_> {
    fn item(&mut self, item: Value<'_>, list: Option<Value<'_>>) -> bool {
        let identified = decode::is_identified(item, list);
        if identified {
            self.take(item, list);
        }
        identified
    }

    fn document(&mut self, root: Value<'_>) {
        self.take(root, None);
    }
}
