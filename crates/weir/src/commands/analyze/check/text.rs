//! Findings, drawn as a compiler draws them.

use std::cell::OnceCell;
use std::collections::HashMap;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use itertools::Itertools;
use weir_analysis::check::{Finding, Severity};
use weir_input::files::Source;
use weir_model::{Location, some_of};

use crate::input::Summary;
use crate::output::{Pen, clean, count};

/// A longer line is JSON on one line, which would show nothing useful.
const LONGEST_LINE: usize = 400;
/// Two locations of one file that are at most this many lines apart share a snippet.
const NEAR: usize = 3;

/// The lines of each file, split when they are first needed.
struct Lines<'a>(HashMap<&'a str, (&'a str, OnceCell<Vec<&'a str>>)>);

impl Lines<'_> {
    fn get(&self, file: &str, number: usize) -> Option<String> {
        let (text, lines) = self.0.get(file)?;
        let line = lines.get_or_init(|| text.lines().collect()).get(number.checked_sub(1)?)?;
        (line.len() <= LONGEST_LINE).then(|| clean(line.replace('\t', "    ")))
    }
}

type Mark<'a> = (&'a Location, AnnotationKind, String);

pub fn draw(pen: Pen, findings: &[Finding], sources: &[Source], summary: &Summary) -> String {
    let lines =
        Lines(sources.iter().map(|it| (&*it.name, (it.text.as_str(), OnceCell::new()))).collect());
    let renderer =
        if pen.colour { Renderer::styled() } else { Renderer::plain() }.term_width(LONGEST_LINE);
    let mut text =
        String::from_iter(findings.iter().map(|it| renderer.render(&[group(it, &lines)]) + "\n\n"));
    let counts = [Severity::Error, Severity::Warning, Severity::Note].map(|severity| {
        count(findings.iter().filter(|it| it.severity == severity).count(), severity.name())
    });
    text += &summary.text();
    text += &format!("{}\n", counts.join(", "));
    text
}

fn group(finding: &Finding, lines: &Lines) -> Group<'static> {
    let level = match finding.severity {
        Severity::Error => Level::ERROR,
        Severity::Warning => Level::WARNING,
        Severity::Note => Level::NOTE,
    };
    let mut group =
        Group::with_title(level.primary_title(clean(&finding.message)).id(finding.check.name()));
    let mut marks = vec![(
        &finding.location,
        AnnotationKind::Primary,
        format!("in {}", clean(&finding.object)),
    )];
    marks.extend(
        finding
            .related
            .iter()
            .map(|(location, what)| (location, AnnotationKind::Context, clean(what))),
    );
    let is_near = |a: &Mark, b: &Mark| {
        a.0.file() == b.0.file()
            && a.0.line().zip(b.0.line()).is_some_and(|(a, b)| a.abs_diff(b) as usize <= NEAR)
    };
    for marks in marks.chunk_by(is_near) {
        if let Some(snippet) = snippet(marks, lines) {
            group = group.element(snippet);
            continue;
        }
        if let (Some(file), Some(line)) = (marks[0].0.file(), marks[0].0.line()) {
            group = group.element(Origin::path(clean(file)).line(line as usize));
        }
        group = group.elements(marks.iter().map(|mark| Level::NOTE.message(mark.2.clone())));
    }
    if !finding.repeats.is_empty() {
        let place = |it: &Finding| match it.location.file() {
            Some(_) => format!("{} ({})", it.object, it.location),
            None => it.object.clone(),
        };
        let places = some_of(finding.repeats.iter().map(place), 3);
        let times = 1 + finding.repeats.len();
        group = group
            .element(Level::NOTE.message(clean(format!("found {times} times, also in {places}"))));
    }
    let help = finding.help.lines().map(clean).join("\n");
    group.element(Level::HELP.message(help))
}

fn snippet(
    marks: &[Mark],
    lines: &Lines,
) -> Option<Snippet<'static, annotate_snippets::Annotation<'static>>> {
    let file = marks.first()?.0.file()?;
    let numbers =
        marks.iter().map(|mark| Some(mark.0.line()? as usize)).collect::<Option<Vec<_>>>()?;
    let (first, last) = (*numbers.iter().min()?, *numbers.iter().max()?);
    let shown = (first..=last).map(|number| lines.get(file, number)).collect::<Option<Vec<_>>>()?;
    let annotations = marks.iter().zip(numbers).map(|((_, kind, label), number)| {
        let start: usize = shown[..number - first].iter().map(|line| line.len() + 1).sum();
        let line = &shown[number - first];
        let indent = line.len() - line.trim_start().len();
        kind.span(start + indent..start + line.trim_end().len().max(indent)).label(label.clone())
    });
    let annotations = Vec::from_iter(annotations);
    Some(
        Snippet::source(shown.join("\n"))
            .path(clean(file))
            .line_start(first)
            .annotations(annotations),
    )
}
