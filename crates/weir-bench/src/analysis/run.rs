//! One timed run of a program.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::figure::median;

pub struct Run {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub megabytes: f64,
    pub output: String,
}

/// Where `./dev` installs network-config-analyzer.
pub fn analyzer() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("../nca/bin/nca"))
}

pub fn typical(mut runs: Vec<Run>) -> Run {
    let middle = |of: fn(&Run) -> f64| median(&Vec::from_iter(runs.iter().map(of)));
    let (seconds, cpu_seconds, megabytes) =
        (middle(|it| it.seconds), middle(|it| it.cpu_seconds), middle(|it| it.megabytes));
    Run {
        seconds,
        cpu_seconds,
        megabytes,
        output: runs.pop().map(|run| run.output).unwrap_or_default(),
    }
}

pub fn run(program: &Path, arguments: &str, folder: &Path) -> Result<Run> {
    let (stdout_file, usage) = (folder.join("answer"), folder.join("usage"));
    let mut command = Command::new("time");
    command
        .args(["-q", "-f", "%U %S %M", "-o"])
        .arg(&usage)
        .arg(program)
        .args(arguments.split(' '));
    command.current_dir(folder).stdout(File::create(&stdout_file)?);
    let start = Instant::now();
    let output = command.output().context("cannot run GNU time; use `./dev bench`")?;
    let seconds = start.elapsed().as_secs_f64();
    // Both exit with 1 when they find a difference.
    ensure!(
        matches!(output.status.code(), Some(0 | 1)),
        "{} failed: {}",
        program.display(),
        String::from_utf8_lossy(&output.stderr)
    );
    let usage = fs::read_to_string(usage)?;
    let numbers = usage.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let [user, system, kibibytes] =
        numbers.try_into().ok().context("GNU time reported something else")?;
    Ok(Run {
        seconds,
        cpu_seconds: user + system,
        megabytes: kibibytes * 1024.0 / 1e6,
        output: fs::read_to_string(stdout_file)?,
    })
}
