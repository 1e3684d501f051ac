//! Runs a renderer, and holds what it made.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::process::{Command, Stdio};

use itertools::Itertools;

use crate::files::Source;
use crate::places::Places;
use crate::{Omission, Problem};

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
