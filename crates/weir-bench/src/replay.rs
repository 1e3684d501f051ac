//! Plays an API server with fixed lists, for a cluster that would take a real one too long to fill.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use serde_json::{Value, json};

/// A plural such as `pods`, or [`OTHER_PODS`].
pub type Kind = &'static str;
/// The pods that an agent asks for by `spec.nodeName!=`.
pub const OTHER_PODS: Kind = "other pods";

pub struct Replay {
    lists: BTreeMap<Kind, String>,
    watches: Mutex<BTreeMap<Kind, TcpStream>>,
}

pub fn list(items: impl Iterator<Item = Value>) -> String {
    let items: Vec<String> = items.map(|item| item.to_string()).collect();
    format!(r#"{{"metadata":{{"resourceVersion":"1"}},"items":[{}]}}"#, items.join(","))
}

impl Replay {
    /// Serves until the process ends. Kinds that are not in `lists` are not found.
    pub fn serve(listener: TcpListener, lists: BTreeMap<Kind, String>) -> Arc<Self> {
        let replay = Arc::new(Self { lists, watches: Mutex::default() });
        let shared = replay.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let replay = shared.clone();
                std::thread::spawn(move || replay.answer(stream));
            }
        });
        replay
    }

    fn answer(&self, mut stream: TcpStream) -> Result<()> {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let url = head.first().and_then(|line| line.split(' ').nth(1)).context("no request")?;
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let asked = if query.contains("nodeName%21") {
            OTHER_PODS
        } else {
            path.rsplit('/').next().unwrap_or_default()
        };
        let Some((&kind, list)) = self.lists.get_key_value(asked) else {
            let status = json!({"kind": "Status", "status": "Failure", "code": 404, "reason": "NotFound", "message": ""});
            return Ok(write!(stream, "HTTP/1.0 404 Not Found\r\n\r\n{status}")?);
        };
        stream.set_nodelay(true)?;
        stream.write_all(b"HTTP/1.0 200 OK\r\n\r\n")?;
        if query.contains("watch=true") {
            self.watches.lock().unwrap_or_else(PoisonError::into_inner).insert(kind, stream);
            return Ok(());
        }
        Ok(stream.write_all(list.as_bytes())?)
    }

    pub fn is_watched(&self, kind: Kind) -> bool {
        self.watches.lock().unwrap_or_else(PoisonError::into_inner).contains_key(kind)
    }

    pub fn send(&self, kind: Kind, change: &str, object: &Value) -> Result<()> {
        let watches = self.watches.lock().unwrap_or_else(PoisonError::into_inner);
        let mut stream = watches.get(kind).with_context(|| format!("nobody watches {kind}"))?;
        Ok(stream
            .write_all(format!("{}\n", json!({"type": change, "object": object})).as_bytes())?)
    }
}
