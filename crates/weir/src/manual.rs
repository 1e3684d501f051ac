//! What the command line says of itself: examples, `weir completion` and `weir man`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

use crate::output;

/// Each ends the help of the command that it names, and the first of each ends weir's own.
const EXAMPLES: &[&str] = &[
    "weir explain -f deploy/ --from shop/web --to svc:shop/db:5432",
    "weir explain --from 203.0.113.7 --to 192.0.2.10:443 -o json",
    "weir test -f deploy/ -f flows.yaml",
    "sudo weir test -f deploy/ -f flows.yaml --packets",
    "weir reach -f deploy/ --workload shop/web --direction egress",
    "weir reach -o html > reach.html",
    "weir diff git:origin/main:deploy deploy",
    "weir diff live live,policies/",
    "weir check -f deploy/",
    "weir check -f ./chart --values prod.yaml -o sarif",
    "weir isolate shop -f deploy/ -f flows.yaml > policies.yaml",
    "weir convert -f deploy/ --node-cidr 192.168.0.0/24 > policies.yaml",
    "weir flows -f deploy/ --node node-a",
    "sudo weir lab -f deploy/ --as shop/web -- curl -s api",
    "sudo weir doctor",
    "sudo weir agent --kubeconfig /etc/weir/kubeconfig",
    "sudo weir agent -f manifests/ --node-name node-a --log-format json",
    "sudo weir status --services",
    "sudo weir monitor --pod shop/web --verdict drop",
    "sudo weir cleanup",
    "weir completion bash > /etc/bash_completion.d/weir",
    "weir completion fish > ~/.config/fish/completions/weir.fish",
    "weir man /usr/local/share/man/man1",
];

const VARIABLES: &str = "Flags may be set in the environment: --max-flows as WEIR_MAX_FLOWS.";

pub fn with_examples(command: Command) -> Command {
    let of = |command: &Command| {
        let call = format!("weir {} ", command.get_name());
        EXAMPLES.iter().filter(move |example| format!("{example} ").contains(&call))
    };
    let add = |command: Command, examples: Vec<&&str>| {
        if examples.is_empty() {
            return command;
        }
        let notes = command.get_after_help().map(|notes| format!("\n{notes}")).unwrap_or_default();
        let lines: String = examples.iter().map(|example| format!("  {example}\n")).collect();
        command.after_help(format!("Examples:\n{lines}{notes}"))
    };
    let firsts = command.get_subcommands().filter_map(|it| of(it).next()).collect();
    add(command.after_help(VARIABLES), firsts).mut_subcommands(|command| {
        let examples = of(&command).collect();
        add(command, examples)
    })
}

#[derive(clap::Args)]
pub struct CompletionArgs {
    /// The shell that will read the script
    shell: Shell,
}

pub fn completion(args: &CompletionArgs, mut command: Command) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "weir", &mut script);
    output::stream(|out| out.write_all(&script))?;
    Ok(ExitCode::SUCCESS)
}

#[derive(clap::Args)]
pub struct ManArgs {
    /// The folder for weir.1 and a page for each command
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn man(args: &ManArgs, command: Command) -> Result<ExitCode> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let write = |command: &Command| {
        let source = concat!("weir ", env!("CARGO_PKG_VERSION"));
        let (page, mut text) = (clap_mangen::Man::new(command.clone()).source(source), Vec::new());
        page.render(&mut text)?;
        // Examples and tables must keep their lines.
        let text = String::from_utf8_lossy(&text).replace(".SH EXTRA\n", ".SH NOTES\n.nf\n");
        std::fs::create_dir_all(&args.folder)?;
        std::fs::write(args.folder.join(page.get_filename()), text)
    };
    let shown = command.get_subcommands().filter(|command| !command.is_hide_set());
    let written = shown.chain([&command]).try_for_each(write);
    written.with_context(|| format!("cannot write the pages to {}", args.folder.display()))?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_every_example_is_valid() {
        let command = crate::command();
        for it in command.get_subcommands().filter(|it| !it.is_hide_set()) {
            let help = it.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(help.contains("Examples:"), "add `weir {}` to EXAMPLES", it.get_name());
        }
        for example in EXAMPLES {
            let words = example.split(' ').skip_while(|word| *word != "weir");
            let parsed = command.clone().try_get_matches_from(words.take_while(|it| *it != ">"));
            assert!(parsed.is_ok(), "{example}: {parsed:?}");
        }
    }
}
