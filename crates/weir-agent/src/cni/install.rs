//! Puts the plugin in the runtime's chain, keeps it there, and takes it out.
//!
//! A runtime uses the first config in its folder. Weir never edits the CNI's file, but keeps a copy
//! with the plugin added under a name that comes first. So when the CNI rewrites its own, as many do
//! at every start, there is no moment at which a pod could start past the plugin.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::VERSIONS;

pub const CONFIG: &str = "00-weir.conflist";
pub const PLUGIN: &str = "weir";
/// No runtime reads it. The name is fixed, so that writes that were cut short do not pile up.
const DRAFT: &str = ".weir.draft";
const LONGEST_CONFIG: u64 = 4 << 20;
/// How long the copy outlives the CNI's file, which may only be on its way to being replaced.
const GRACE: Duration = Duration::from_secs(10);

/// The configs in a folder other than weir's, in the runtime's order.
pub fn configs(dir: &Path) -> Result<Vec<PathBuf>> {
    let listing = fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))?;
    let is_config = |path: &PathBuf| {
        let extension = path.extension().unwrap_or_default();
        ["conf", "conflist", "json"].iter().any(|it| extension == *it)
            && !path.ends_with(CONFIG)
            && !path.is_dir()
    };
    let mut all = Vec::from_iter(listing.flatten().map(|entry| entry.path()).filter(is_config));
    all.sort();
    Ok(all)
}

/// A config as a list of plugins, which the file of a lone plugin stands for.
pub fn read(file: &Path) -> Result<Value> {
    let read = || {
        ensure!(fs::metadata(file)?.is_file(), "it is no regular file");
        let mut bytes = Vec::new();
        File::open(file)?.take(LONGEST_CONFIG + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= LONGEST_CONFIG, "it is longer than 4 MiB");
        let config: Value = serde_json::from_slice(&bytes)?;
        match config["plugins"].as_array() {
            Some(plugins) if !plugins.is_empty() => Ok(config),
            None if config["type"].is_string() => Ok(
                json!({"cniVersion": config["cniVersion"], "name": config["name"], "plugins": [config]}),
            ),
            _ => bail!("it lists no plugin"),
        }
    };
    read().with_context(|| format!("cannot use the CNI config {}", file.display()))
}

pub fn plugins(config: &Value) -> &[Value] {
    config["plugins"].as_array().map_or(&[], Vec::as_slice)
}

/// Fails unless the plugin can follow those of `config`.
pub fn check_version(config: &Value, file: &Path) -> Result<()> {
    let version = &config["cniVersion"];
    ensure!(
        VERSIONS.iter().any(|it| version == it),
        "{} has cniVersion {version}, and weir's plugin needs one of {}",
        file.display(),
        VERSIONS.join(", ")
    );
    Ok(())
}

pub struct Keeper {
    dir: PathBuf,
    run_dir: PathBuf,
    orphaned: Option<Instant>,
}

impl Keeper {
    pub fn new(dir: &Path, run_dir: &Path) -> Self {
        let run_dir = std::path::absolute(run_dir).unwrap_or_else(|_| run_dir.into());
        Self { dir: dir.into(), run_dir, orphaned: None }
    }

    /// Brings the copy up to date. If that fails, the last good one stays.
    pub fn keep(&mut self, now: Instant) -> Result<()> {
        let own = self.dir.join(CONFIG);
        // One that comes earlier still, as Multus's does, takes weir's as the network to call. To
        // copy it would make the two call each other.
        let (earlier, later): (Vec<_>, Vec<_>) =
            configs(&self.dir)?.into_iter().partition(|file| *file < own);
        let Some(source) = later.first() else {
            if now >= *self.orphaned.get_or_insert(now) + GRACE {
                remove_config(&self.dir)?;
            }
            bail!(
                "{} has no CNI config that sorts after {CONFIG}, so there is none to add the plugin to; \
                 install the CNI, or give its folder as --cni-conf-dir (the chart's cni.confDir)",
                self.dir.display()
            );
        };
        self.orphaned = None;

        let mut config = read(source)?;
        let mut chain = plugins(&config).to_vec();
        if chain.iter().any(|plugin| plugin["type"] == PLUGIN) {
            return remove_config(&self.dir).map(drop);
        }
        check_version(&config, source)?;
        // A service mesh adds its own plugin to the first file, which is now weir's.
        let present = read(&own).unwrap_or_default();
        let added = plugins(&present).iter().skip_while(|it| it["type"] != PLUGIN).skip(1);
        let is_new = |it: &&Value| chain.iter().all(|known| known["type"] != it["type"]);
        let added = Vec::from_iter(added.filter(is_new).cloned());
        chain.push(json!({"type": PLUGIN, "runDir": self.run_dir.to_string_lossy()}));
        config["plugins"] = [chain, added].concat().into();
        if config != present {
            replace(&self.dir, CONFIG, format!("{config:#}\n").as_bytes(), 0o600)?;
            tracing::info!("wrote {}, from {}", own.display(), source.display());
        }
        match earlier.first() {
            Some(first) => bail!(
                "the runtime uses {}, so new pods wait for their policy only if that calls {CONFIG}",
                first.display()
            ),
            None => Ok(()),
        }
    }
}

/// Copies this program to the runtime's plugin folder.
pub fn install_plugin(dir: &Path) -> Result<()> {
    let program = fs::read("/proc/self/exe").context("cannot read weir's own binary")?;
    replace(dir, PLUGIN, &program, 0o755)
}

/// Says whether it was there.
pub fn remove_config(dir: &Path) -> Result<bool> {
    remove(dir, CONFIG)
}

/// Says whether it was there.
pub fn remove_plugin(dir: &Path) -> Result<bool> {
    remove(dir, PLUGIN)
}

/// A reader sees the old file or the new, also after a power cut, and a running plugin is not disturbed.
fn replace(dir: &Path, name: &str, bytes: &[u8], mode: u32) -> Result<()> {
    let (draft, path) = (dir.join(DRAFT), dir.join(name));
    let write = || {
        let _ = fs::remove_file(&draft);
        let mut file = File::options().write(true).create_new(true).mode(mode).open(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        // A program that is open for writing cannot be run.
        drop(file);
        fs::rename(&draft, &path)
    };
    let written = write().inspect_err(|_: &io::Error| drop(fs::remove_file(&draft)));
    written.with_context(|| format!("cannot write {}", path.display()))
}

fn remove(dir: &Path, name: &str) -> Result<bool> {
    let _ = fs::remove_file(dir.join(DRAFT));
    match fs::remove_file(dir.join(name)) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => {
            Err(error).with_context(|| format!("cannot remove {}", dir.join(name).display()))
        }
    }
}

#[cfg(test)]
mod tests;
