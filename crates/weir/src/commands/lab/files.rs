//! The input's files, in a form that every agent of a lab can read.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::args::{InputArgs, ReadingArgs};
use crate::input::{self, Input, Setup};

/// The input in a form that every agent can read again.
pub struct Files {
    pub(super) namespace: String,
    /// The flags with which an agent reads the policies as this process did.
    pub(super) policy_flags: [String; 2],
    /// With the bytes of those that can be read only once: standard input and pipes.
    paths: Vec<(PathBuf, Option<Vec<u8>>)>,
    /// What stands for them all if they are rendered, since an agent renders nothing.
    json: Option<Vec<String>>,
}

impl Files {
    pub fn load(args: &InputArgs, reading: &ReadingArgs) -> Result<(Input, Self)> {
        ensure!(
            !args.files.is_empty(),
            "a lab is built from files, not from a live cluster; save it with \
             `kubectl get nodes,namespaces,pods,services,endpointslices,networkpolicies -A -o yaml`, \
             and name that with -f"
        );
        let mut setup = Setup::of(args, reading)?;
        setup.options.keeps_json = true;
        let (mut args, mut paths, mut copies) = (args.clone(), Vec::new(), Vec::new());
        for path in &mut args.files {
            let bytes =
                read_once(path).with_context(|| format!("cannot read {}", path.display()))?;
            let original = path.clone();
            if let Some(bytes) = &bytes {
                let mut copy = tempfile::tempfile()?;
                copy.write_all(bytes)?;
                copy.rewind()?;
                if is_stdin(path) {
                    nix::unistd::dup2_stdin(&copy)?;
                } else {
                    *path = format!("/dev/fd/{}", copy.as_raw_fd()).into();
                    copies.push(copy);
                }
            }
            paths.push((original, bytes));
        }
        let mut input = input::load_with(&args, &setup)?;
        let json = input.json.take();
        let policy_flags = [
            format!("--policy-kinds={}", args.policy_kinds),
            format!("--cilium-cluster-name={}", args.cilium_cluster_name),
        ];
        Ok((input, Self { namespace: args.namespace, policy_flags, paths, json }))
    }

    pub(super) fn took_stdin(&self) -> bool {
        self.paths.iter().any(|(path, _)| is_stdin(path))
    }

    pub(super) fn for_agents(&self, lab_dir: &Path) -> Result<Vec<PathBuf>> {
        let folder = lab_dir.join("input");
        fs::create_dir(&folder)?;
        if let Some(objects) = &self.json {
            let path = folder.join("rendered.json");
            fs::write(&path, objects.join("\n"))?;
            return Ok(vec![path]);
        }
        let path = |(index, (path, bytes)): (usize, &(PathBuf, Option<Vec<u8>>))| {
            let Some(bytes) = bytes else { return Ok(std::path::absolute(path)?) };
            let copy = folder.join(format!("{index}.yaml"));
            fs::write(&copy, bytes)?;
            Ok(copy)
        };
        self.paths.iter().enumerate().map(path).collect()
    }
}

fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

fn read_once(path: &Path) -> io::Result<Option<Vec<u8>>> {
    // One more than the reader takes, so that it refuses what is too long.
    const MOST: u64 = (1 << 30) + 1;
    let mut bytes = Vec::new();
    if is_stdin(path) {
        io::stdin().take(MOST).read_to_end(&mut bytes)?;
    } else if path.starts_with("/dev/fd")
        || path.starts_with("/proc/self")
        || path == Path::new("/dev/stdin")
        || path.metadata().is_ok_and(|it| std::os::unix::fs::FileTypeExt::is_fifo(&it.file_type()))
    {
        File::open(path)?.take(MOST).read_to_end(&mut bytes)?;
    } else {
        return Ok(None);
    }
    Ok(Some(bytes))
}
