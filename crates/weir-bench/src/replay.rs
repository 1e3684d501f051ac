//! Plays an API server with fixed lists, for a cluster that would take a real one too long to fill.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use weir_lab::{Agent, AgentCommand, wait_for};
use weir_testkit::write_kubeconfig;

use crate::args::Args;
use crate::machine;

/// A plural such as `pods`, a CRD's `GROUP/VERSION/PLURAL`, or [`OTHER_PODS`].
pub type Kind = &'static str;
/// The pods that an agent asks for by `spec.nodeName!=`.
pub const OTHER_PODS: Kind = "other pods";

const BUILT_IN: [Kind; 6] =
    ["nodes", "namespaces", "pods", "services", "endpointslices", "networkpolicies"];
/// The agent's own time for all its syncs but the first.
const SYNCS: &str = "kubeproxy_sync_partial_proxy_rules_duration_seconds_sum";

/// A scripted API server, which serves fixed lists and sends the watch events that it is given.
pub struct Replay {
    lists: BTreeMap<Kind, List>,
    watches: Mutex<BTreeMap<Kind, TcpStream>>,
}

/// The objects of one kind, each as JSON.
pub type List = Vec<String>;

pub fn list(items: impl IntoIterator<Item = Value>) -> List {
    items.into_iter().map(stored).collect()
}

fn stored(mut object: Value) -> String {
    object["metadata"]["resourceVersion"] = "1".into();
    object.to_string()
}

/// In the server's order of fields.
fn event(change: &str, object: &str) -> String {
    format!("{{\"type\":\"{change}\",\"object\":{object}}}\n")
}

impl Replay {
    /// Starts `agent` on `lists`, and waits until it watches them all. Other built-in kinds are
    /// empty, and the rest are not found.
    pub fn feeding(
        agent: &Agent,
        args: &Args,
        folder: &Path,
        lists: impl IntoIterator<Item = (Kind, List)>,
    ) -> Result<Arc<Self>> {
        let lists = BUILT_IN.map(|kind| (kind, list([]))).into_iter().chain(lists).collect();
        let listener = agent.host.enter(|| Ok(TcpListener::bind("127.0.0.1:0")?))?;
        let path = folder.join("kubeconfig");
        write_kubeconfig(&path, &listener)?;
        let replay = Self::serve(listener, lists);
        let arguments = vec!["--kubeconfig".into(), path.into()];
        agent.spawn(&AgentCommand { program: args.weir()?, arguments })?;
        agent.wait_until_ready()?;
        replay.wait_until_watched()?;
        Ok(replay)
    }

    /// Serves until the process ends.
    fn serve(listener: TcpListener, lists: BTreeMap<Kind, List>) -> Arc<Self> {
        let replay = Arc::new(Self { lists, watches: Mutex::default() });
        let shared = replay.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let replay = shared.clone();
                std::thread::spawn(move || replay.respond(stream));
            }
        });
        replay
    }

    fn respond(&self, mut stream: TcpStream) -> Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let url = head.first().and_then(|line| line.split(' ').nth(1)).context("no request")?;
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let asked = if query.contains("nodeName%21") {
            OTHER_PODS
        } else if let Some(crd) =
            path.strip_prefix("/apis/").filter(|it| self.lists.contains_key(it))
        {
            crd
        } else {
            path.rsplit('/').next().unwrap_or_default()
        };
        if path == "/apis" {
            return Ok(write!(stream, "HTTP/1.0 200 OK\r\n\r\n{}", self.discovery())?);
        }
        let Some((&kind, list)) = self.lists.get_key_value(asked) else {
            let status = json!({"kind": "Status", "status": "Failure", "code": 404, "reason": "NotFound", "message": ""});
            return Ok(write!(stream, "HTTP/1.0 404 Not Found\r\n\r\n{status}")?);
        };
        stream.set_nodelay(true)?;
        stream.write_all(b"HTTP/1.0 200 OK\r\n\r\n")?;
        if !query.contains("watch=true") {
            let items = list.join(",");
            let page = format!(r#"{{"metadata":{{"resourceVersion":"1"}},"items":[{items}]}}"#);
            return Ok(stream.write_all(page.as_bytes())?);
        }
        if query.contains("sendInitialEvents=true") {
            let end = json!({"apiVersion": "v1", "kind": "List", "metadata": {"annotations": {"k8s.io/initial-events-end": "true"}}});
            let added = list.iter().map(|object| event("ADDED", object));
            let events: String = added.chain([event("BOOKMARK", &stored(end))]).collect();
            stream.write_all(events.as_bytes())?;
        }
        self.watches().insert(kind, stream);
        Ok(())
    }

    /// It names the CRDs among the lists.
    fn discovery(&self) -> Value {
        let group = |kind: &Kind| {
            let (group, rest) = kind.split_once('/')?;
            let (version, plural) = rest.split_once('/')?;
            let version = json!({"version": version, "resources": [{"resource": plural}]});
            Some(json!({"metadata": {"name": group}, "versions": [version]}))
        };
        json!({"items": Vec::from_iter(self.lists.keys().filter_map(group))})
    }

    fn watches(&self) -> MutexGuard<'_, BTreeMap<Kind, TcpStream>> {
        self.watches.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_until_watched(&self) -> Result<()> {
        wait_for("the watches", || Ok((self.watches().len() == self.lists.len()).then_some(())))
    }

    /// Ends every watch as a server does that has lost its history, and waits until all is listed again.
    pub fn expire(&self) -> Result<()> {
        let event = r#"{"type":"ERROR","object":{"code":410}}"#;
        let watches = std::mem::take(&mut *self.watches());
        watches.values().try_for_each(|mut stream| writeln!(stream, "{event}"))?;
        self.wait_until_watched()
    }

    pub fn send(&self, kind: Kind, change: &str, object: &Value) -> Result<()> {
        let watches = self.watches();
        let mut stream = watches.get(kind).with_context(|| format!("nobody watches {kind}"))?;
        Ok(stream.write_all(event(change, &stored(object.clone())).as_bytes())?)
    }
}

/// The agent's own time, in milliseconds, for the sync that `change` brings about.
pub fn time_sync(agent: &Agent, change: impl FnOnce() -> Result<()>) -> Result<f64> {
    let spent = || machine::metric(agent, SYNCS).unwrap_or(0.0);
    let before = spent();
    change()?;
    let after = wait_for("the sync", || Ok(Some(spent()).filter(|&now| now > before)))?;
    Ok(1000.0 * (after - before))
}

#[cfg(test)]
mod tests {
    use weir_input::cluster::Connection;
    use weir_input::{Event, Feed, LiveOptions};
    use weir_model::{Cluster, Touched};

    use super::*;
    use crate::forms::Form;

    #[tokio::test]
    async fn the_agents_feed_can_list_it() {
        let service = json!({"metadata": {"namespace": "a", "name": "web"}, "spec": {"ports": [{"port": 80}]}});
        let lists =
            BUILT_IN.map(|kind| (kind, list((kind == "services").then(|| service.clone()))));
        let policies = [Form::Kubernetes, Form::Cilium, Form::Calico].map(|form| {
            let specs =
                [form.isolate(), form.serve("a"), form.open(&["11.0.0.0/32".into()], &[80])];
            let policy =
                |(spec, name)| json!({"metadata": {"namespace": "a", "name": name}, "spec": spec});
            (form.kind(), list(specs.into_iter().zip(["x", "y", "z"]).map(policy)))
        });
        weir_testkit::seal().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let kubeconfig = tempfile::NamedTempFile::new().unwrap();
        write_kubeconfig(kubeconfig.path(), &listener).unwrap();
        Replay::serve(listener, lists.into_iter().chain(policies).collect());

        let connection = Connection { kubeconfig: Some(kubeconfig.path().into()), context: None };
        let mut feed =
            Feed::live(connection, LiveOptions { policy: true, ..LiveOptions::default() }).unwrap();
        let mut cluster = Cluster::default();
        loop {
            match tokio::time::timeout(weir_lab::TIMEOUT, feed.next()).await.unwrap() {
                Event::Update(update) => cluster.apply(update, &mut Touched::default()),
                Event::Synced => break,
                _ => {}
            }
        }
        assert_eq!(cluster.services().count(), 1);
        assert_eq!((cluster.policies().count(), cluster.written_policies().count()), (9, 6));
        assert!(cluster.written_policies().all(|it| it.caveats.is_empty()));
    }
}
