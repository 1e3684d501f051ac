//! Runs the programs that the datapath works through.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

/// Looks in the `sbin` folders too, which a service's `PATH` may lack.
pub fn command(name: &str) -> Command {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from));
    let found = folders.map(|folder| folder.join(name)).find(|file| file.is_file());
    Command::new(found.unwrap_or_else(|| name.into()))
}

/// Gives what it printed.
pub fn run(command: &mut Command, input: &str) -> Result<String> {
    let name =
        Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("the ovs datapath needs `{name}`"))?;
    let stdin = child.stdin.take();
    let output = std::thread::scope(|scope| {
        // It may complain at length before it has read all. If it stops reading, its status says why.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
        child.wait_with_output()
    })?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        let said: String = said.trim().chars().take(400).collect();
        bail!(
            "`{name}` failed: {}",
            if said.is_empty() { output.status.to_string() } else { said }
        );
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
