//! The feed of watched files.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use weir_input::Feed;
use weir_model::complete::Gaps;

use crate::support::{Receiver, service, write};

fn web(port: u16) -> String {
    service("web", &format!("clusterIP: 10.96.0.1\nports: [{{port: {port}}}]"))
}

async fn watch(path: PathBuf) -> Receiver {
    Receiver::synced(Feed::files(&[path], "default", Gaps::Leave, Default::default()).unwrap())
        .await
}

/// Waits for `port`, and insists that the Service is never missing on the way.
async fn wait_for_port(receiver: &mut Receiver, port: u16) {
    let holds = |it: &Receiver| it.port("web").unwrap() == port && it.problems.is_empty();
    receiver.until(&format!("port {port}"), holds).await;
}

#[tokio::test]
async fn every_way_of_saving_is_followed_with_no_gap() {
    for watched in ["conf", "conf/a.yaml"] {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let file = root.join("conf/a.yaml");
        write(root, "conf/a.yaml", web(1));
        let mut receiver = watch(root.join(watched)).await;

        fs::write(&file, web(2)).unwrap();
        wait_for_port(&mut receiver, 2).await;

        write(root, "conf/.tmp", web(3));
        fs::rename(root.join("conf/.tmp"), &file).unwrap();
        wait_for_port(&mut receiver, 3).await;

        // As vim does it, with time for the feed to see the file gone.
        fs::rename(&file, root.join("conf/a.yaml~")).unwrap();
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        fs::write(&file, web(4)).unwrap();
        wait_for_port(&mut receiver, 4).await;

        write(root, "next/a.yaml", web(5));
        fs::rename(root.join("conf"), root.join("old")).unwrap();
        fs::rename(root.join("next"), root.join("conf")).unwrap();
        wait_for_port(&mut receiver, 5).await;

        fs::write(&file, web(6)).unwrap();
        wait_for_port(&mut receiver, 6).await;
        assert_eq!(receiver.synced, 1);
    }
}

#[tokio::test]
async fn a_config_map_volume_is_followed() {
    for watched in ["", "a.yaml"] {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        let publish = |port| {
            write(root, &format!("..{port}/a.yaml"), web(port));
            symlink(format!("..{port}"), root.join("..data_tmp")).unwrap();
            fs::rename(root.join("..data_tmp"), root.join("..data")).unwrap();
        };
        publish(1);
        symlink("..data/a.yaml", root.join("a.yaml")).unwrap();
        let mut receiver = watch(root.join(watched)).await;
        for port in 2..5 {
            publish(port);
            fs::remove_dir_all(root.join(format!("..{}", port - 1))).unwrap();
            wait_for_port(&mut receiver, port).await;
        }
    }
}

#[tokio::test]
async fn a_damaged_file_is_reported_and_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (root, file) = (folder.path(), folder.path().join("a.yaml"));
    write(root, "a.yaml", web(1));
    let mut receiver = watch(root.into()).await;
    receiver.forget();
    for (text, words) in [
        ("", "empty or cut short"),
        ("a: [", "not valid YAML"),
        ("apiVersion: v1\nkind: Serv", "empty or cut short"),
        (&service("web", "type: {{ .Values.type }}"), "template"),
    ] {
        fs::write(&file, text).unwrap();
        receiver.until(words, |it| it.reports(words)).await;
    }
    fs::remove_file(&file).unwrap();
    symlink("nowhere", &file).unwrap();
    receiver.until("a dangling link", |it| it.reports("cannot read")).await;
    fs::remove_file(&file).unwrap();

    // The first half is a valid Service, which lacks its source ranges.
    let mut writer = File::create(&file).unwrap();
    writer.write_all(web(2).as_bytes()).unwrap();
    receiver.until("the open file", |it| it.reports("still being written")).await;
    assert!(receiver.touched.is_empty(), "{:?}", receiver.events);
    writer.write_all(b"  type: LoadBalancer\n  loadBalancerSourceRanges: [10.0.0.0/8]\n").unwrap();
    drop(writer);
    wait_for_port(&mut receiver, 2).await;
    assert_eq!(receiver.cluster.services().next().unwrap().source_ranges.len(), 1);
}

#[tokio::test]
async fn files_come_and_go() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path();
    assert!(
        Feed::files(&[root.join("missing.yaml")], "default", Gaps::Leave, Default::default())
            .is_err()
    );
    let mut receiver = watch(root.into()).await;
    write(root, "new/er/a.yaml", web(1));
    receiver.until("a new folder", |it| it.port("web") == Some(1)).await;
    write(root, "new/er/a.yaml", "# nothing for now\n");
    receiver.until("a file commented out", |it| it.port("web").is_none()).await;
    write(root, "b.yaml", web(2));
    receiver.until("a new file", |it| it.port("web") == Some(2)).await;
    fs::remove_file(root.join("b.yaml")).unwrap();
    receiver.until("a removed file", |it| it.port("web").is_none()).await;
}

#[tokio::test]
async fn what_cannot_be_enforced_as_it_was_asked_is_refused_or_reported() {
    let policy = |version: &str, spec: &str| {
        format!("apiVersion: {version}\nkind: NetworkPolicy\nmetadata: {{name: a}}\nspec: {spec}")
    };
    let unresolved = policy("networking.k8s.io/v1", "{podSelector: {matchLabels: {a: '${A}'}}}");
    for (path, text, words, is_refused) in [
        ("kustomization.yaml", "namespace: shop".into(), "has to be rendered", true),
        ("chart/Chart.yaml", "name: chart".into(), "has to be rendered", true),
        (".b.yaml", unresolved, "`${A}` has no value", true),
        ("b.yaml", policy("crd.antrea.io/v1beta1", "{}"), "is left out", false),
    ] {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), "a.yaml", web(1));
        let mut receiver = watch(folder.path().into()).await;
        write(folder.path(), path, text);
        receiver.until(words, |it| it.reports(words)).await;
        assert_eq!(receiver.reports("stays in force"), is_refused, "{path}");
        assert_eq!(
            Feed::files(&[folder.path().into()], "default", Gaps::Leave, Default::default())
                .is_err(),
            is_refused
        );
    }
}
