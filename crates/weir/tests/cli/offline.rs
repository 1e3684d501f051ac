//! Every row of `tests/offline/expected.yaml`.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::manifests::{ROOT, run_in};

/// The patterns look ahead, which takes Perl's syntax.
fn matches(pattern: &str, text: &str) -> bool {
    let mut grep =
        Command::new("grep").args(["-Pzq", "--", pattern]).stdin(Stdio::piped()).spawn().unwrap();
    grep.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    match grep.wait().unwrap().code() {
        Some(code @ 0..=1) => code == 0,
        _ => panic!("grep cannot use {pattern}"),
    }
}

#[test]
fn every_offline_case_gives_its_result() {
    let folder = format!("{ROOT}/tests/offline");
    let table = std::fs::read_to_string(format!("{folder}/expected.yaml")).unwrap();
    let mut documents = weir_testkit::documents(&table).unwrap();
    let rows = documents.remove(0).as_array().unwrap().clone();
    assert!(rows.len() >= 30);
    let failures = Vec::from_iter(rows.iter().filter_map(|row| {
        let run = run_in(&folder, row["run"].as_str().unwrap());
        let holds = row["exit"].as_array().unwrap().contains(&run.code.into())
            && row["says"].as_str().is_none_or(|it| matches(it, &run.stdout))
            && row["never"].as_str().is_none_or(|it| !matches(it, &run.stdout));
        (!holds).then(|| format!("{row}\nexit {}\n{}{}", run.code, run.stdout, run.stderr))
    }));
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
