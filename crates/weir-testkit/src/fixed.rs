//! Plays an API server whose objects never change, where a real one would cost more than the test.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use serde_json::{Value, json};

/// The kinds that every cluster has. Others are not found.
const KINDS: [(&str, &str, &str); 7] = [
    ("nodes", "v1", "Node"),
    ("namespaces", "v1", "Namespace"),
    ("pods", "v1", "Pod"),
    ("services", "v1", "Service"),
    ("endpointslices", "discovery.k8s.io/v1", "EndpointSlice"),
    ("networkpolicies", "networking.k8s.io/v1", "NetworkPolicy"),
    ("servicecidrs", "networking.k8s.io/v1", "ServiceCIDR"),
];

/// An API server whose objects never change. It serves lists, with their field selectors, and silent
/// watches, in plain HTTP until it is dropped. It fills in no defaults, so the objects must be as a
/// real server would give them.
pub struct FixedApi {
    /// The listener again, as the type that can be shut down.
    listener: TcpStream,
    thread: Option<JoinHandle<()>>,
}

impl FixedApi {
    /// Writes a `kubeconfig` that leads to `listener`.
    pub fn serve(listener: TcpListener, objects: Vec<Value>, kubeconfig: &Path) -> Result<Self> {
        write_kubeconfig(kubeconfig, &listener)?;
        let copy = OwnedFd::from(listener.try_clone()?).into();
        let thread = std::thread::spawn(move || {
            std::thread::scope(|scope| {
                let mut open = Vec::new();
                for stream in listener.incoming().map_while(Result::ok) {
                    open.extend(stream.try_clone());
                    scope.spawn(|| respond(stream, &objects));
                }
                open.iter().for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
            });
        });
        Ok(Self { listener: copy, thread: Some(thread) })
    }
}

/// Writes a kubeconfig that leads to `listener`, in plain HTTP.
pub fn write_kubeconfig(path: &Path, listener: &TcpListener) -> Result<()> {
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", listener.local_addr()?)}}],
    });
    Ok(std::fs::write(path, config.to_string())?)
}

impl Drop for FixedApi {
    fn drop(&mut self) {
        let _ = self.listener.shutdown(Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}

fn respond(mut stream: TcpStream, objects: &[Value]) -> Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let url = head.first().and_then(|line| line.split(' ').nth(1)).context("no request")?;
    let (path, query) = url.split_once('?').unwrap_or((url, ""));
    let parameter = |name| query.split('&').find_map(|pair| pair.strip_prefix(name));
    let (status, body) =
        match KINDS.iter().find(|it| path.ends_with(&format!("/{}/{}", it.1, it.0))) {
            None => {
                let status = json!({
                    "apiVersion": "v1", "kind": "Status", "status": "Failure", "code": 404,
                    "reason": "NotFound", "message": "",
                });
                ("404 Not Found", Some(status))
            }
            Some(_) if parameter("sendInitialEvents=").is_some() => {
                ("422 Unprocessable Entity", Some(json!({"kind": "Status", "code": 422})))
            }
            Some(_) if parameter("watch=").is_some() => ("200 OK", None),
            Some((_, version, kind)) => {
                let selector = parameter("fieldSelector=").unwrap_or_default();
                let items =
                    objects.iter().filter(|it| it["kind"] == *kind && selects(selector, it));
                let list = json!({
                    "apiVersion": version, "kind": format!("{kind}List"),
                    "metadata": {"resourceVersion": "1"}, "items": Vec::from_iter(items),
                });
                ("200 OK", Some(list))
            }
        };
    write!(stream, "HTTP/1.0 {status}\r\nContent-Type: application/json\r\n\r\n")?;
    if let Some(body) = body {
        stream.write_all(body.to_string().as_bytes())?;
        stream.shutdown(Shutdown::Write)?;
    }
    Ok(())
}

/// `selector` is as the URL has it.
fn selects(selector: &str, object: &Value) -> bool {
    let selector = selector.replace("%21", "!").replace("%3D", "=").replace("%2C", ",");
    selector.split(',').filter_map(|term| term.split_once('=')).all(|(field, value)| {
        let found = field.trim_end_matches('!').split('.').fold(object, |it, name| &it[name]);
        (found.as_str().unwrap_or_default() == value) != field.ends_with('!')
    })
}
