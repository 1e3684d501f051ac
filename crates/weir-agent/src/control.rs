//! The control socket: one line of JSON asks, and one answers. Only root can reach it.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::agent::Shared;
use crate::status::Status;

const PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_REQUEST: u64 = 64 * 1024;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Request {
    Status { services: bool },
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

/// Removes the socket that a killed agent left, and the folder if nothing else is in it.
pub fn clear(run_dir: &Path) {
    let _ = fs::remove_file(socket_in(run_dir));
    let _ = fs::remove_dir(run_dir);
}

fn ask<T: DeserializeOwned>(run_dir: &Path, request: &Request) -> Result<T> {
    let path = socket_in(run_dir);
    let mut stream =
        std::os::unix::net::UnixStream::connect(&path).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => {
                anyhow!("only root may ask the agent at {}; use sudo", path.display())
            }
            _ => anyhow!(
                "no agent answers at {} ({error}); start `weir agent`, or give its --run-dir",
                path.display()
            ),
        })?;
    stream.set_read_timeout(Some(PATIENCE))?;
    writeln!(stream, "{}", serde_json::to_string(request)?)?;
    serde_json::from_reader(BufReader::new(stream))
        .with_context(|| format!("cannot read the answer of the agent at {}", path.display()))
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
            let listener = UnixListener::bind(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            io::Result::Ok(listener)
        };
        let listener = bind().with_context(|| {
            format!("cannot listen on {}; give another --run-dir", path.display())
        })?;
        Ok(Self { listener, run_dir: run_dir.into() })
    }

    pub async fn serve(self, agent: Shared) {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => drop(tokio::task::spawn_local(tokio::time::timeout(
                    PATIENCE,
                    answer(stream, agent.clone()),
                ))),
                Err(_) => tokio::time::sleep(crate::http::ACCEPT_PAUSE).await,
            }
        }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        clear(&self.run_dir);
    }
}

async fn answer(mut stream: UnixStream, agent: Shared) -> Result<()> {
    let mut line = String::new();
    tokio::io::BufReader::new((&mut stream).take(LONGEST_REQUEST)).read_line(&mut line).await?;
    let answer = match serde_json::from_str(&line)? {
        Request::Status { services } => serde_json::to_vec(&agent.borrow().status(services))?,
    };
    Ok(stream.write_all(&answer).await?)
}
