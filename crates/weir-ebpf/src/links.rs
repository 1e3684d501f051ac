//! Attaches programs by pinned links, so that they stay while no agent runs.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use crate::error::Error;
use crate::pins::{entries, remove_link};
use crate::sys::{self, Hook};

pub struct Links {
    dir: PathBuf,
}

/// What a program is attached to.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    Device { index: u32 },
    Cgroup { fd: u32, inode: u64 },
}

impl Links {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir }
    }

    fn path(&self, target: Target, hook: Hook) -> PathBuf {
        let hook = format!("{hook:?}").to_lowercase();
        self.dir.join(match target {
            Target::Device { index } => format!("device-{index}-{hook}"),
            Target::Cgroup { inode, .. } => format!("cgroup-{inode}-{hook}"),
        })
    }

    /// Swaps `program` into the link that is there, or makes one. A link dies with its device, whose
    /// index may come back; swapping a program for itself is the cheap way to find that out.
    pub fn attach(&self, target: Target, hook: Hook, program: BorrowedFd) -> io::Result<()> {
        let path = self.path(target, hook);
        if let Ok(link) = sys::open_pin(&path) {
            match sys::update_link(link.as_fd(), program) {
                Ok(()) => return Ok(()),
                Err(error) if error.raw_os_error() == Some(libc::ENOLINK) => {
                    std::fs::remove_file(&path)?
                }
                Err(error) => return Err(error),
            }
        }
        let (Target::Device { index: number } | Target::Cgroup { fd: number, .. }) = target;
        let link = sys::create_link(program, number, hook)?;
        std::fs::create_dir_all(&self.dir)?;
        sys::pin(link.as_fd(), &path)
    }

    /// Removes every link but these, an earlier agent's too.
    pub fn keep_only(&self, wanted: impl Iterator<Item = (Target, Hook)>) -> Result<(), Error> {
        let wanted: BTreeSet<_> = wanted.map(|(target, hook)| self.path(target, hook)).collect();
        entries(&self.dir)?
            .iter()
            .filter(|path| !wanted.contains(*path))
            .try_for_each(|path| remove_link(path))
    }
}
