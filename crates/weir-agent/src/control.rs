//! The control socket: one line of JSON asks, and lines of JSON answer. Only root can reach it.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use crate::agent::Shared;
use crate::cni::{Gate, Sandbox};
use crate::monitor::{Filter, Hub};
use crate::status::Status;

pub const RUN_DIR: &str = "/run/weir";
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_REQUEST: u64 = 64 * 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Request {
    Status {
        services: bool,
    },
    Monitor(Filter),
    /// A plugin of an older release may send it.
    Guard(Sandbox),
}

fn socket_in(run_dir: &Path) -> PathBuf {
    run_dir.join("weir.sock")
}

pub fn status(run_dir: &Path, services: bool) -> Result<Status> {
    ask(run_dir, &Request::Status { services })
}

pub fn is_answering(run_dir: &Path) -> bool {
    std::os::unix::net::UnixStream::connect(socket_in(run_dir)).is_ok()
}

/// Removes what an agent has left, and the folder if nothing else is in it.
pub fn clear(run_dir: &Path) {
    crate::veth_store::VethStore::remove(run_dir);
    remove_socket(run_dir);
}

fn remove_socket(run_dir: &Path) {
    let _ = fs::remove_file(socket_in(run_dir));
    let _ = fs::remove_dir(run_dir);
}

/// Connects and asks. No step, then or later, waits longer than `patience`.
pub(crate) fn send(
    run_dir: &Path,
    request: &Request,
    patience: Duration,
) -> Result<std::os::unix::net::UnixStream> {
    let path = socket_in(run_dir);
    let send = || {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        // This also bounds `connect`, which waits while the agent's backlog is full.
        socket.set_write_timeout(Some(patience))?;
        socket.set_read_timeout(Some(patience))?;
        socket.connect(&SockAddr::unix(&path)?)?;
        (&socket).write_all(&line(request))?;
        io::Result::Ok(socket.into())
    };
    send().map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => {
            anyhow!("only root may ask the agent at {}; use sudo", path.display())
        }
        _ => anyhow!(
            "no agent answers at {} ({error}); start `weir agent`, or give its --run-dir",
            path.display()
        ),
    })
}

fn ask<T: DeserializeOwned>(run_dir: &Path, request: &Request) -> Result<T> {
    serde_json::from_reader(BufReader::new(send(run_dir, request, PATIENCE)?)).with_context(|| {
        format!("cannot read the answer of the agent at {}", socket_in(run_dir).display())
    })
}

pub(crate) fn line(message: &impl Serialize) -> Vec<u8> {
    // Only a map whose keys are not strings could fail.
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

/// The socket goes when this is dropped, and so does its folder if that is then empty.
pub(crate) struct Control {
    listener: UnixListener,
    run_dir: PathBuf,
}

impl Control {
    pub fn bind(run_dir: &Path) -> Result<Self> {
        let path = socket_in(run_dir);
        if is_answering(run_dir) {
            bail!(
                "another weir agent answers at {}; stop it first, or give another --run-dir",
                path.display()
            );
        }
        let bind = || {
            DirBuilder::new().recursive(true).mode(0o700).create(run_dir)?;
            let _ = fs::remove_file(&path);
            let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
            socket.bind(&SockAddr::unix(&path)?)?;
            // Before it listens, since the folder and the umask may both be open to all.
            fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            socket.listen(libc::SOMAXCONN)?;
            UnixListener::from_std(socket.into())
        };
        let listener = bind().with_context(|| {
            format!("cannot listen on {}; give another --run-dir", path.display())
        })?;
        Ok(Self { listener, run_dir: run_dir.into() })
    }

    pub async fn serve(self, agent: Shared) {
        let (hub, gate) = (Rc::new(Hub::new(agent.clone())), Rc::new(Gate::new(agent.clone())));
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    tokio::task::spawn_local(answer(
                        stream,
                        agent.clone(),
                        hub.clone(),
                        gate.clone(),
                    ));
                }
                Err(_) => tokio::time::sleep(crate::http::ACCEPT_PAUSE).await,
            }
        }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        remove_socket(&self.run_dir);
    }
}

async fn answer(mut stream: UnixStream, agent: Shared, hub: Rc<Hub>, gate: Rc<Gate>) -> Result<()> {
    let (reader, mut writer) = stream.split();
    let (mut reader, mut request) =
        (tokio::io::BufReader::new(reader.take(LONGEST_REQUEST)), String::new());
    timeout(PATIENCE, reader.read_line(&mut request)).await??;
    let answering = async {
        match serde_json::from_str(&request)? {
            Request::Status { services } => {
                let status = line(&agent.borrow().status(services));
                Ok(timeout(PATIENCE, writer.write_all(&status)).await??)
            }
            Request::Monitor(filter) => hub.stream(filter, &mut writer).await,
            Request::Guard(sandbox) => gate.hold(&sandbox, &mut writer).await,
        }
    };
    tokio::select! {
        biased;
        outcome = answering => outcome,
        // Nothing follows the request, so this ends when the client goes.
        _ = reader.read_u8() => Ok(()),
    }
}
