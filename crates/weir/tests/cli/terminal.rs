//! What reaches the terminal.

use std::process::{Command, Stdio};

use crate::{HERE, Run, WEIR, command};

const EXPLAIN: &str = "explain -f shop.yaml --from 192.168.78.1 --to 192.168.77.150:80";

#[test]
fn colour_is_for_a_terminal_that_has_not_refused_it() {
    let on_terminal = |no_color: &str| {
        let mut script = Command::new("script");
        script.args(["-qec", &format!("\"$WEIR\" {EXPLAIN}"), "/dev/null"]).current_dir(HERE);
        script.envs([
            ("WEIR", WEIR),
            ("SHELL", "/bin/sh"),
            ("TERM", "xterm"),
            ("NO_COLOR", no_color),
        ]);
        Run::of(script.stdin(Stdio::null()))
    };
    let in_pipe = Run::of(command(EXPLAIN, "").env("TERM", "xterm"));
    for (run, want) in [(on_terminal(""), true), (on_terminal("1"), false), (in_pipe, false)] {
        assert_eq!((run.code, run.stdout.contains('\x1b')), (0, want), "{run:?}");
    }
}

#[test]
fn control_characters_in_names_and_paths_are_shown_and_not_obeyed() {
    let folder = tempfile::tempdir().unwrap();
    let flows = "---\napiVersion: weir.dev/v1alpha1\nkind: FlowTest\nmetadata: {name: office}\n\
                 flows: [{from: 192.168.78.1, to: '192.168.77.150:80', expect: drop}]\n";
    let text = include_str!("shop.yaml").to_owned() + flows;
    std::fs::write(folder.path().join("a\x1b[2J\r\u{9b}\u{202e}.yaml"), text).unwrap();
    let odd_name = r#"{apiVersion: v1, kind: Node, metadata: {name: "a\e[2J\u009b"}}"#;

    let explain = "explain --from 192.168.78.1 --to";
    for (line, code) in [
        (format!("{explain} 192.168.77.150:80"), 0),
        (format!("{explain} 192.168.77.150:80 -o json"), 0),
        (format!("{explain} svc:default/\x1b[2J:80"), 2),
        ("test -f -".into(), 2),
        ("test".into(), 1),
        ("test -o json".into(), 1),
    ] {
        let run = Run::of(command(&line, odd_name).arg("-f").arg(folder.path()));
        let shown = run.stdout + &run.stderr;
        let raw = shown.chars().find(|&c| (c.is_control() && c != '\n') || c == '\u{202e}');
        assert_eq!((run.code, raw, shown.contains("[2J")), (code, None, true), "{line}: {shown}");
    }
}

#[test]
fn a_closed_pipe_changes_no_exit_code() {
    for (line, code) in [(EXPLAIN, 0), (&format!("{EXPLAIN} -o json"), 0), ("test -f absent", 2)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status = command(line, "").stdout(writer.try_clone().unwrap()).stderr(writer).status();
        assert_eq!(status.unwrap().code(), Some(code), "{line}");
    }
}
