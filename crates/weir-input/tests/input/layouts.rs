//! The same objects, however they are saved and wherever they lie.

use std::os::unix::fs::symlink;

use weir_input::files;

use crate::support::{error, names, only_service, placeless, read, service, write};

#[test]
fn every_encoding_gives_the_same_objects_on_the_same_lines() {
    let text = format!("# café\n{}", service("a", "ports:\n- port: 80"));
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf_16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let clean = read(&text).unwrap();
    for (case, bytes) in [
        ("a byte-order mark and CRLF", marked.clone().into_bytes()),
        ("CR", text.replace('\n', "\r").into_bytes()),
        ("UTF-16LE", utf_16(&marked, u16::to_le_bytes)),
        ("UTF-16BE", utf_16(&marked, u16::to_be_bytes)),
    ] {
        let manifests = read(bytes).unwrap();
        assert_eq!(placeless(&manifests), placeless(&clean), "{case}");
        assert_eq!(only_service(&manifests).ports[0].location.line(), Some(7), "{case}");
    }
}

#[test]
fn any_other_encoding_is_refused_with_its_line_even_in_a_folder() {
    let text = service("a", "ports: [{port: 80}] # café");
    let utf_32 = |text: &str| text.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect();
    for (case, bytes, line) in [
        ("UTF-16 with no mark", Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)), 1),
        ("UTF-32", utf_32(&format!("\u{feff}{text}")), 1),
        ("Latin-1", text.chars().map(|c| c as u8).collect(), 5),
    ] {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), "a.yaml", bytes);
        let error = files::read(&[folder.path().into()], "default").unwrap_err().0.remove(0);
        assert_eq!(error.help.as_deref(), Some("save it as UTF-8"), "{case}");
        assert_eq!(error.location.line(), Some(line), "{case}");
    }
}

#[test]
fn an_unrelated_file_in_a_legacy_code_page_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), "a.yaml", service("a", "ports: [{port: 80}] # \u{fffd}"));
    write(folder.path(), "words.json", b"[\"caf\xe9\"]");
    assert_eq!(names(&files::read(&[folder.path().into()], "default").unwrap()), ["a"]);
}

#[test]
fn every_layout_gives_the_same_objects() {
    let yaml = |name| service(name, "ports: [{port: 80}]");
    let bare =
        |name| format!(r#""metadata":{{"name":"{name}"}},"spec":{{"ports":[{{"port":80}}]}}"#);
    let json = |name| format!(r#"{{"apiVersion":"v1","kind":"Service",{}}}"#, bare(name));
    let (a, b) = (json("a"), json("b"));
    let items = format!("[{{{}}},{{{}}}]", bare("a"), bare("b"));
    let clean = read(format!("{}---\n{}", yaml("a"), yaml("b"))).unwrap();
    assert_eq!(names(&clean), ["a", "b"]);
    for text in [
        format!("---\n# none\n---\n{}...\n---\nnull\n---\n\u{feff}{}---\n", yaml("a"), yaml("b")),
        format!("[{a},\n\t{b}]"),
        format!("{a}{b}"),
        format!("{a}\n---\n{b}"),
        format!(r#"{{"apiVersion":"v1","items":[{a},{b}],"kind":"List"}}"#),
        format!(r#"{{"kind":"ServiceList","apiVersion":"v1","items":{items}}}"#),
        format!("items: {items}\nkind: ServiceList\napiVersion: v1"),
        format!("kind: List\nitems:\n- kind: List\n  items: [{a}]\n- {b}"),
        "kind: List\nitems:\n- &a\n  apiVersion: v1\n  kind: Service\n  metadata: {name: a}\n  \
         spec: {ports: [{port: 80}]}\n- <<: [{metadata: {name: b}}, *a]"
            .into(),
        "kind: List\nitems:\n- &a\n  apiVersion: v1\n  kind: Service\n  metadata: {name: a}\n  \
         spec: {ports: [{port: 80}]}\n- <<: *a\n  metadata: {name: b}"
            .into(),
    ] {
        assert_eq!(placeless(&read(&text).unwrap()), placeless(&clean), "{text}");
    }
}

#[test]
fn a_fault_late_in_a_long_stream_of_json_has_its_own_line() {
    let text = "{}\n".repeat(300_000) + "{} {\"a\":\n[,]}";
    assert_eq!(error(text).location.line(), Some(300_002));
}

#[test]
fn json_has_lines_too() {
    let text = "{\n\"apiVersion\": \"v1\", \"kind\": \"Service\", \"metadata\": {\"name\": \"a\"},\n\
                \"spec\": {\"ports\": [\n{\"port\": 80}]}}";
    assert_eq!(only_service(&read(text).unwrap()).ports[0].location.line(), Some(4));
    for broken in [text.replace("80", "-1"), text.replace("]}}", "]}\n")] {
        assert_eq!(error(broken).location.line(), Some(4));
    }
}

#[test]
fn the_marks_of_pasting_are_named() {
    let text = service("a", "type: NodePort\nports: []");
    for (pasted, words) in [
        (format!("```yaml\n{text}```\n"), "Markdown"),
        (text.replacen(": ", ":\u{a0}", 1), "no-break spaces"),
        (text.replace("  ", "\t"), "tabs"),
        ("// exported\n{\"kind\": \"List\"}".into(), "no comments"),
    ] {
        assert!(error(&pasted).to_string().contains(words), "{}", error(&pasted));
    }
}

#[test]
fn a_kind_is_known_by_its_group() {
    for (version, kind, objects, warnings) in [
        ("serving.knative.dev/v1", "Service", 0, 0),
        ("longhorn.io/v1beta2", "Node", 0, 0),
        ("v1", "PodTemplate", 0, 0),
        ("v1", "Servcie", 0, 1),
        ("v1", "Ｓｅｒｖｉｃｅ", 0, 1),
        ("v1", "", 0, 1),
        ("v1", "service", 1, 1),
        ("apps/v1", "Service", 1, 1),
        ("", "Service", 1, 1),
    ] {
        let rest = "metadata: {name: a}\nspec: {ports: [{port: 1}]}";
        let got = read(format!("apiVersion: {version}\nkind: {kind}\n{rest}")).unwrap();
        assert_eq!(
            (got.objects.len(), got.warnings.len()),
            (objects, warnings),
            "{version} {kind}"
        );
    }
}

#[test]
fn a_repository_gives_its_manifests_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    for (path, text) in [
        ("a.yaml", service("a", "{}").as_str()),
        ("deep/er/B.YML", &service("b", "{}")),
        (".deploy/.dot.yaml", &service("dot", "{}")),
        ("._a.yaml", "\0"),
        (".git/x.yaml", &service("hidden", "{}")),
        ("a.yaml.bak", &service("backup", "{}")),
        ("chart/Chart.yaml", "apiVersion: v2\nname: chart"),
        ("chart/values.yaml", "kind: DaemonSet\nitems: [a, {kind: Pod}]"),
        ("chart/templates/svc.yaml", &service("'{{ .Release.Name }}'", "{}")),
        ("jinja.yaml", &service("c", "{% if x %}\ntype: NodePort")),
        ("package.json", r#"{"name": "app"}"#),
        ("tsconfig.json", "// a comment\n{\"a\": [,}"),
        ("volume/..2024/c.yaml", &service("c", "{}")),
    ] {
        write(root, path, text);
    }
    for (target, link) in [
        ("..2024", "volume/..data"),
        ("..data/c.yaml", "volume/c.yaml"),
        ("..", "deep/loop"),
        ("a.yaml", "same.yaml"),
        ("nowhere", "dangling"),
    ] {
        symlink(target, root.join(link)).unwrap();
    }
    let manifests = files::read(&[root.into(), root.join("a.yaml")], "shop").unwrap();
    assert_eq!(names(&manifests), ["dot", "a", "b", "c"]);
    assert_eq!(manifests.objects[0].key().namespace, "shop");
    let warned = manifests.left_out.iter().map(|it| it.location.file().unwrap().rsplit('/').next());
    assert_eq!(Vec::from_iter(warned.flatten()), ["svc.yaml", "jinja.yaml"]);

    write(root, "broken.yaml", service("d", "ports: [{port: 80}"));
    let errors =
        files::read(&[root.into(), root.join("gone.yaml")], "shop").unwrap_err().to_string();
    assert!(
        errors.contains("broken.yaml:") && errors.contains("gone.yaml: No such file"),
        "{errors}"
    );
}

#[test]
fn the_later_of_two_copies_wins_with_a_warning() {
    let copies = [service("a", "ports: [{port: 1}]"), service("a", "ports: [{port: 2}]")];
    let manifests = read(copies.join("---\n")).unwrap();
    assert_eq!(only_service(&manifests).ports[0].port, 2);
    let [warning] = &manifests.warnings[..] else { panic!("{:?}", manifests.warnings) };
    assert!(warning.message.ends_with(":1") && warning.location.line() == Some(7), "{warning}");
}
