//! Reads one file, and decides whether it is a manifest at all.

use std::path::Path;

use weir_model::Location;

use super::collector::Collector;
use super::contents::{Contents, Settings};
use super::damaged::{self, Weight, may_be_manifest};
use super::source::Source;
use super::text::GIT_CRYPT;
use super::walk::is_template_name;
use crate::omission::{Cause, LOOSE_FILES, Omission, Scope};
use crate::problem::Diagnostic;
use crate::syntax::{Sink, Value, digest, json, yaml};

const RENDER: &str = "render it first, as in `helm template CHART | weir test -f -`";

pub(crate) fn read(source: &Source, settings: &Settings) -> Contents {
    let (found, text) = (&source.found, source.text.as_str());
    let left_out = |cause, message, help| {
        let omission = Omission::new(cause, &source.name, message, help);
        let omission = omission.at(Location::new(source.name.clone(), 1), digest(text));
        let inputs = Vec::from_iter((cause != Cause::Encrypted).then(|| LOOSE_FILES.into()));
        Contents { left_out: vec![Omission { inputs, ..omission }], ..Contents::default() }
    };
    let template = || match damaged::weight(text) {
        Weight::None | Weight::Harmless => Contents::default(),
        Weight::Unread | Weight::Deciding => {
            left_out(Cause::Template, "it is a template", "render it, and add the result with -f")
        }
    };
    if text.starts_with(GIT_CRYPT) {
        return left_out(Cause::Encrypted, "it is encrypted", "run `git-crypt unlock`");
    }
    if !found.named {
        let name = found.path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("helmfile.") {
            let help = "add the output of `helmfile template` with -f";
            return left_out(Cause::Release, "what it installs is not in the input", help);
        }
        if !may_be_manifest(text) {
            return Contents::default();
        }
        // ytt's directives are comments to YAML.
        if is_template_name(&found.path)
            || is_in_chart_templates(&found.path) && text.contains("{{")
            || text.contains("#@ ") && text.lines().any(|line| line.starts_with("#@ "))
        {
            return template();
        }
    }

    let (mut contents, is_broken) = match parse(source, text, settings) {
        Ok(contents) => (contents, false),
        Err(error) => {
            (Contents { errors: vec![source.problem(error)], ..Contents::default() }, true)
        }
    };
    let is_template = |line: &str| line.contains("{{") || line.contains("{%");
    if let Some(first) = contents.errors.first_mut()
        && source.places.is_none()
        && (first.excerpt.as_ref().is_some_and(|it| is_template(&it.line))
            || text.lines().any(|line| line.starts_with("{{")))
    {
        if !found.named {
            return template();
        }
        first.help = Some(format!("this looks like a template; {RENDER}"));
        return contents;
    }
    is_broken.then(|| without_damage(source, settings)).flatten().unwrap_or(contents)
}

fn is_in_chart_templates(path: &Path) -> bool {
    path.ancestors()
        .any(|folder| folder.ends_with("templates") && folder.with_file_name("Chart.yaml").exists())
}

fn parse(source: &Source, text: &str, settings: &Settings) -> Result<Contents, Diagnostic> {
    let attempt = |parse: fn(&str, &mut dyn Sink) -> Result<(), Diagnostic>| {
        let mut collector = Collector::new(source, settings);
        parse(text, &mut collector).map(|()| collector.contents)
    };
    // What begins like JSON may be YAML in flow style. If it is neither, it is whichever got further.
    if text.trim_start().starts_with(['{', '[']) {
        attempt(json::parse).or_else(|json| {
            attempt(yaml::parse)
                .map_err(|yaml| if yaml.mark.line > json.mark.line + 1 { yaml } else { json })
        })
    } else {
        attempt(yaml::parse)
    }
}

/// The rest of a text whose broken documents are all of kinds that have no say in a verdict.
fn without_damage(source: &Source, settings: &Settings) -> Option<Contents> {
    struct Unheard;
    impl Sink for Unheard {
        fn item(&mut self, _: Value<'_>, _: Option<Value<'_>>) -> bool {
            true
        }

        fn document(&mut self, _: Value<'_>) {}
    }
    let (mut rest, mut lines, mut broken) = (String::new(), 0, Vec::new());
    for range in damaged::documents(&source.text) {
        let document = &source.text[range.clone()];
        match yaml::parse(document, &mut Unheard) {
            Ok(()) => rest += document,
            Err(mut error) => {
                let scope = match damaged::weight(document) {
                    Weight::None | Weight::Deciding => return None,
                    Weight::Harmless => Scope::Nowhere,
                    Weight::Unread => Scope::Everywhere,
                };
                error.mark.line += lines;
                error.mark.offset += range.start as u32;
                broken.push((source.problem(error), scope, digest(document)));
                // Blanks keep every later line and offset.
                rest.extend(document.bytes().map(|it| if it == b'\n' { '\n' } else { ' ' }));
            }
        }
        lines += document.matches('\n').count() as u32;
    }
    let mut contents = parse(source, &rest, settings).ok()?;
    for (problem, scope, digest) in broken {
        let help = problem.help.as_deref().unwrap_or_default();
        let subject = problem.location.file().unwrap_or_default();
        let omission = Omission::new(Cause::Broken, subject, &problem.message, help);
        contents.left_out.push(omission.within(scope).at(problem.location.clone(), digest));
        contents.warnings.push(problem);
    }
    Some(contents)
}
