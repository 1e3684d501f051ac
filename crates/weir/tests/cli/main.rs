//! The offline commands, run as a user runs them.

mod chart;
mod check;
mod cni;
mod control_plane;
mod convert;
mod diff;
mod explain;
mod flows;
mod gitops;
mod habits;
mod isolate;
mod live;
mod manifests;
mod offline;
mod omissions;
mod policy;
mod policy_kinds;
mod possible;
mod reach;
mod redirects;
mod repositories;
mod settings;
mod slips;
mod terminal;
mod test;
mod workloads;

use std::io::{Seek, Write};
use std::process::Command;

const WEIR: &str = env!("CARGO_BIN_EXE_weir");
/// Commands run here, beside the manifests that they name.
const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli");

#[derive(Debug)]
struct Run {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Run {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let code = output.status.code().unwrap();
        Self { code, stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// Holds that the input was refused, with each of `words` in the message.
    #[track_caller]
    fn refused(&self, words: &[&str]) {
        assert_eq!((self.code, self.stdout.as_str()), (2, ""), "{self:?}");
        assert!(words.iter().all(|word| self.stderr.contains(word)), "{words:?}: {}", self.stderr);
    }
}

/// `weir` with the words of `line`, and `input` on its standard input.
fn command(line: &str, input: &str) -> Command {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.as_bytes()).unwrap();
    stdin.rewind().unwrap();
    let mut command = Command::new(WEIR);
    command.args(line.split_whitespace()).current_dir(HERE).stdin(stdin);
    // No test may find the cluster of whoever runs it.
    command.env_clear().env("HOME", HERE);
    command
}

fn weir(line: &str) -> Run {
    piped(line, "")
}

fn piped(line: &str, input: &str) -> Run {
    Run::of(&mut command(line, input))
}
