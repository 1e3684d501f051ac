//! Errors and warnings on standard error.

use std::io::{self, Write};

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};
use weir_input::{Errors, Problem};

use crate::output::{Pen, clean};

/// Draws the error that ends a command.
pub fn report(error: &anyhow::Error) {
    if let Some(Errors(problems)) = error.downcast_ref() {
        problems.iter().for_each(|problem| draw(Level::ERROR, problem));
    } else if let Some(problem) = error.downcast_ref() {
        draw(Level::ERROR, problem);
    } else {
        // Ours may run over several lines, as when they name a cure.
        let lines: Vec<String> = format!("{error:#}").lines().map(clean).collect();
        write(Group::with_title(Level::ERROR.primary_title(lines.join("\n"))));
    }
}

pub fn warn(warnings: &[Problem]) {
    warnings.iter().for_each(|warning| draw(Level::WARNING, warning));
}

fn draw(level: Level, problem: &Problem) {
    let mut group = Group::with_title(level.primary_title(clean(&problem.message)));
    if let (Some(file), Some(line)) = (problem.place.file(), problem.place.line()) {
        // The column is given apart, since the excerpt of a long line does not begin where it does.
        let mut origin = Origin::path(clean(file)).line(line as usize);
        if let Some(column) = problem.column {
            origin = origin.char_column(column as usize);
        }
        group = group.element(origin).elements(problem.excerpt.as_ref().map(|excerpt| {
            let mark = AnnotationKind::Primary.span(excerpt.span.clone());
            Snippet::source(&excerpt.line).line_start(line as usize).annotation(mark)
        }));
    }
    write(group.elements(problem.help.as_ref().map(|help| Level::HELP.message(clean(help)))));
}

fn write(group: Group) {
    let mut stderr = io::stderr().lock();
    let renderer = if Pen::of(&stderr).colour { Renderer::styled() } else { Renderer::plain() };
    // There is nowhere left to report a failure to.
    let _ = writeln!(stderr, "{}", renderer.render(&[group]));
}
