//! What people expect of any command: variables, a kubectl plugin, completions and man pages.

use std::process::Command;

use crate::{HERE, Run, WEIR, command, weir};

const EXPLAIN: &str = "explain -f shop.yaml --from 192.168.78.1 --to 192.168.77.150:80";

fn with(variables: &[(&str, &str)], line: &str) -> Run {
    Run::of(command(line, "").envs(variables.iter().copied()))
}

fn commands() -> Vec<String> {
    let help = weir("--help").stdout;
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = lines.map_while(|line| line.split_whitespace().next());
    let names: Vec<_> = names.filter(|name| *name != "help").map(String::from).collect();
    assert!(names.len() > 10, "{help}");
    names
}

#[test]
fn a_variable_stands_for_its_flag_and_the_command_line_wins() {
    let variables = [
        ("WEIR_FILENAME", "shop.yaml"),
        ("WEIR_FROM", "192.168.79.1"),
        ("WEIR_TO", "192.168.77.150:80"),
        ("WEIR_OUTPUT", "json"),
    ];
    assert_eq!(with(&variables, "explain").json()["verdict"], "drop");
    assert_eq!(with(&variables, "explain --from 192.168.78.1").json()["verdict"], "allow");
    with(&variables, "explain -f absent.yaml").refused(&["absent.yaml"]);
}

#[test]
fn every_flag_of_every_command_has_its_variable() {
    for name in commands() {
        let help = weir(&format!("{name} -h")).stdout;
        let lines = help.lines().take_while(|line| *line != "Examples:");
        let flags = lines.filter(|line| line.trim().starts_with('-'));
        for flag in flags.filter_map(|line| line.split_once("--")?.1.split([' ', '[']).next()) {
            let variable = match (name.as_str(), flag) {
                (_, "help") | ("status", "services") => continue,
                (_, "node-name") => "NODE_NAME".into(),
                _ => format!("WEIR_{}", flag.to_uppercase().replace('-', "_")),
            };
            assert!(help.contains(&format!("[env: {variable}")), "{name} --{flag}: {help}");
            // A Service named weir gives these to every pod of its namespace.
            assert!(!["_PORT", "_SERVICE_HOST"].iter().any(|it| variable.ends_with(it)), "{flag}");
        }
    }
}

#[test]
fn the_variables_of_an_agent_do_not_trouble_the_other_commands() {
    let variables = [
        ("WEIR_KUBECONFIG", "/absent"),
        ("WEIR_SERVICES", "pods"),
        ("WEIR_SHORT_CUT", "off"),
        ("WEIR_RUN_DIR", "/absent/weir"),
    ];
    assert_eq!(with(&variables, EXPLAIN).code, 0);
    with(&variables, "status").refused(&["no agent answers at /absent/weir"]);
    let test = with(&variables, "test -f ../../../../examples/source-ranges.yaml");
    assert_eq!(test.code, 0, "{test:?}");
    // What clashes on the command line is still refused.
    with(&variables, "test -f shop.yaml --context a").refused(&["cannot be used with"]);
    with(&variables, "test -f shop.yaml --short-cut off").refused(&["--packets"]);
}

#[test]
fn a_variable_with_a_bad_value_is_named() {
    for (name, value, line) in [
        ("WEIR_OUTPUT", "xml", EXPLAIN),
        ("WEIR_OUTPUT", "", EXPLAIN),
        ("WEIR_CLUSTER_CIDR", "10.0.0.0/8,ten", EXPLAIN),
        ("WEIR_PACKETS", "perhaps", "test -f shop.yaml"),
    ] {
        with(&[(name, value), ("WEIR_NAMESPACE", "default")], line).refused(&[name]);
    }
}

#[test]
fn a_link_named_kubectl_weir_is_a_plugin() {
    let folder = tempfile::tempdir().unwrap();
    let plugin = folder.path().join("kubectl-weir");
    std::os::unix::fs::symlink(WEIR, &plugin).unwrap();
    let run = |line: &str| Run::of(Command::new(&plugin).args(line.split(' ')).current_dir(HERE));
    let explained = run(EXPLAIN);
    assert_eq!((explained.code, explained.stdout), (0, weir(EXPLAIN).stdout));
    run("explain").refused(&["Usage: kubectl weir explain"]);
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let script = weir("completion bash").stdout;
    for (words, want) in [
        (["weir", "expl"].as_slice(), "explain"),
        (&["weir", "agent", "--max-fl"], "--max-flows"),
        (&["weir", "agent", "--policy", "a"], "audit"),
    ] {
        let ask = r#"COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                     _weir weir "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[*]}""#;
        let mut bash = Command::new("bash");
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{script}\n{ask}")).unwrap();
        assert_eq!(Run::of(bash.arg(file.path()).args(words)).stdout.trim(), want);
    }
    for shell in ["zsh", "fish", "powershell", "elvish"] {
        assert!(weir(&format!("completion {shell}")).stdout.contains("max-flows"), "{shell}");
    }
}

#[test]
fn each_command_has_a_man_page_with_examples() {
    let folder = tempfile::tempdir().unwrap();
    let man1 = folder.path().join("man/man1");
    assert_eq!(Run::of(command("man", "").arg(&man1)).code, 0);
    let page = |name: &str| std::fs::read_to_string(man1.join(format!("{name}.1"))).unwrap();
    for name in commands() {
        assert!(page("weir").contains(&format!("weir\\-{name}(1)")), "{name}");
        assert!(page(&format!("weir-{name}")).contains(".nf\nExamples:"), "{name}");
    }
    assert!(page("weir-agent").contains("WEIR_MAX_FLOWS"));
    weir("man shop.yaml").refused(&["cannot write the pages to shop.yaml"]);
}

/// `scripts/packaged` shows the rest, but takes minutes.
#[test]
fn every_crate_is_required_by_its_version_as_cargo_package_wants() {
    let ours = include_str!("../../../../Cargo.toml").lines().filter(|it| it.starts_with("weir-"));
    let version = concat!("version = \"", env!("CARGO_PKG_VERSION"), "\"");
    let (with, without): (Vec<_>, Vec<_>) = ours.partition(|line| line.contains(version));
    assert!(!with.is_empty() && without.is_empty(), "add {version} to {without:?}");
}
