//! Runs a renderer, and holds what it made.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use itertools::Itertools;
use weir_model::Location;

use crate::files::Source;
use crate::places::Places;
use crate::syntax::digest;
use crate::{Cause, Omission, Problem};

/// The output of a renderer.
pub(super) struct Rendered {
    pub text: String,
    pub places: Places,
    /// The files that the places point into.
    pub originals: Vec<Source>,
    pub left_out: Vec<Omission>,
}

/// Returns its output. In a message, `scratch` is replaced by `original`, which it is a copy of.
pub(super) fn run(
    command: &mut Command,
    cure: &str,
    (scratch, original): (&Path, &str),
) -> Result<String, Problem> {
    let tool = command.get_program().to_string_lossy().into_owned();
    // Rendering needs no cluster, and a kubeconfig may name a program to run.
    command
        .env("KUBECONFIG", "/dev/null")
        .env_remove("KUBERNETES_SERVICE_HOST")
        .stdin(Stdio::null());
    let output = command.output().map_err(|error| match error.kind() {
        ErrorKind::NotFound => Problem::new(format!("`{tool}` is not on the PATH")).help(cure),
        _ => Problem::new(format!("cannot run `{tool}`: {error}")).help(cure),
    })?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).replace("\r\n", "\n"));
    }
    let said =
        String::from_utf8_lossy(&output.stderr).replace(&*scratch.to_string_lossy(), original);
    let is_error = |line: &&str| line.to_lowercase().starts_with("error");
    let from = said.lines().position(|line| is_error(&line)).unwrap_or(0);
    let lines = said.lines().skip(from).map(str::trim);
    let said = lines.filter(|it| !it.is_empty() && !it.starts_with("Use --debug")).join(" ");
    // Some builds of kubectl wrap it in a line of their log.
    let said = said.split_once("\"command failed\" err=").map_or(&*said, |it| it.1);
    let said = said.trim_start_matches("error: ").trim_start_matches("Error: ");
    let said = &said[..said.floor_char_boundary(1000)];
    Err(Problem::new(match said {
        "" => format!("`{tool}` ends with {}", output.status),
        said => format!("`{tool}` says: {said}"),
    }))
}

pub(super) fn cannot_stage(error: io::Error) -> Problem {
    Problem::new(format!("cannot copy it to a temporary folder: {error}"))
}

/// Does the work for each on all cores, and returns the results in order.
pub(super) fn in_parallel<T: Sync, R: Send>(all: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let share = all.len().div_ceil(std::thread::available_parallelism().map_or(1, usize::from));
    let work = &work;
    std::thread::scope(|scope| {
        let start = |part| scope.spawn(move || Vec::from_iter(<[T]>::iter(part).map(work)));
        let threads = Vec::from_iter(all.chunks(share.max(1)).map(start));
        threads
            .into_iter()
            .flat_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// `own` is its place if the problem has none, and `content` is a digest of its files.
pub(super) fn unrendered(name: &str, problem: &Problem, own: &Location, content: u64) -> Omission {
    let help = problem.help.as_deref().unwrap_or("mend it, or leave it out with --exclude");
    let message = format!("it cannot be rendered: {}", problem.message);
    Omission::new(Cause::Unrendered, name, &message, help)
        .at(problem.location.or(own).clone(), content)
}

/// A digest of the files in a folder, and of some others.
pub(super) fn contents(folder: &Path, others: impl IntoIterator<Item = PathBuf>) -> u64 {
    let own = walkdir::WalkDir::new(folder).sort_by_file_name().into_iter();
    let own = own.filter_entry(|it| it.file_name() != ".git").flatten();
    let files = own.map(walkdir::DirEntry::into_path).chain(others).filter(|it| it.is_file());
    digest(Vec::from_iter(files.map(|it| digest(std::fs::read(it).ok()))))
}
