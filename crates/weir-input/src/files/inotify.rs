//! Tells when the files behind some paths may have changed, and which are being written.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::path::{Component, Path, PathBuf};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use tokio::net::unix::pipe::Receiver;

use super::walk::{Listing, has_manifest_name, is_private};

const NAMES: WatchMask = WatchMask::CREATE
    .union(WatchMask::DELETE)
    .union(WatchMask::MOVE)
    .union(WatchMask::ATTRIB)
    .union(WatchMask::MASK_ADD);
const CONTENTS: WatchMask = NAMES.union(WatchMask::MODIFY).union(WatchMask::CLOSE_WRITE);
/// As many as the kernel follows.
const MAX_LINKS: usize = 40;

/// The inotify watches on a set of paths.
pub struct Watches {
    inotify: Inotify,
    /// The same descriptor, only to wait on. Posing as a pipe is tokio's one safe way to do that.
    bell: Receiver,
    watched: HashMap<WatchDescriptor, Watched>,
    /// Written to, and not yet closed.
    open: HashMap<(WatchDescriptor, OsString), PathBuf>,
}

#[derive(Default, PartialEq)]
struct Watched {
    path: PathBuf,
    /// Every manifest and folder in it matters.
    whole: bool,
    /// These matter too, whatever they are.
    names: HashSet<OsString>,
}

/// The strongest kind of change that the watches have seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    None,
    /// Files came, went or were replaced whole.
    Names,
    /// A file was written in place.
    Writes,
}

impl Watches {
    pub fn new() -> io::Result<Self> {
        let inotify = Inotify::init()?;
        let bell = Receiver::from_owned_fd_unchecked(inotify.as_fd().try_clone_to_owned()?)?;
        Ok(Self { inotify, bell, watched: HashMap::new(), open: HashMap::new() })
    }

    /// Watches all that `listing` hangs on, and no more. Returns whether that differs from before.
    pub fn cover(&mut self, roots: &[PathBuf], listing: &Listing) -> io::Result<bool> {
        let mut kernel = self.inotify.watches();
        let mut watched = HashMap::<_, Watched>::new();
        let mut add = |path: &Path, mask, name: Option<OsString>| match kernel.add(path, mask) {
            Ok(descriptor) => {
                let entry = watched.entry(descriptor).or_default();
                entry.path = path.into();
                entry.whole |= name.is_none();
                entry.names.extend(name);
                Ok(())
            }
            Err(error) if error.kind() == io::ErrorKind::StorageFull => Err(error),
            // It is gone or closed to us. If that matters, reading it will say so.
            Err(_) => Ok(()),
        };
        let found = listing.files.iter().map(|file| &file.path).chain(&listing.folders);
        for path in found.filter(|path| path.is_symlink()).chain(roots) {
            let steps = steps(path);
            for (index, (folder, name)) in steps.iter().enumerate() {
                let mask = if index + 1 == steps.len() { CONTENTS } else { NAMES };
                add(folder, mask, Some(name.clone()))?;
            }
        }
        // A file that is mounted into a container changes with no word to its folder there.
        for path in listing.folders.iter().chain(roots) {
            add(path, CONTENTS, None)?;
        }
        for stale in self.watched.keys().filter(|old| !watched.contains_key(old)) {
            // It has gone by itself if its file has.
            let _ = kernel.remove(stale.clone());
        }
        self.open.retain(|(descriptor, _), _| watched.contains_key(descriptor));
        Ok(std::mem::replace(&mut self.watched, watched) != self.watched)
    }

    pub fn being_written(&self) -> Option<&Path> {
        self.open.values().min().map(PathBuf::as_path)
    }

    /// Cancel-safe.
    pub async fn changed(&mut self) {
        while self.drain() == Activity::None {
            match self.bell.readable().await {
                // Clears the readiness before the drain, so that no event slips between the two.
                Ok(()) => drop(self.bell.try_io(|| Err::<(), _>(io::ErrorKind::WouldBlock.into()))),
                // The runtime is shutting down.
                Err(_) => std::future::pending().await,
            }
        }
    }

    /// What has happened since the last call.
    pub fn drain(&mut self) -> Activity {
        let mut activity = Activity::None;
        let mut buffer = [0; 4096];
        while let Ok(events) = self.inotify.read_events(&mut buffer) {
            for event in events {
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    self.open.clear();
                    activity = Activity::Writes;
                }
                let Some(watched) = self.watched.get(&event.wd) else { continue };
                let Some(path) = watched.concerned(event.name, event.mask) else { continue };
                let file = (event.wd, event.name.unwrap_or_default().to_owned());
                activity = activity.max(Activity::Names);
                if event.mask.contains(EventMask::MODIFY) && !event.mask.contains(EventMask::ISDIR)
                {
                    self.open.insert(file, path);
                    activity = Activity::Writes;
                } else if !event.mask.contains(EventMask::ATTRIB) {
                    self.open.remove(&file);
                }
            }
        }
        activity
    }
}

impl Watched {
    /// The path that an event is about, if it matters.
    fn concerned(&self, name: Option<&OsStr>, mask: EventMask) -> Option<PathBuf> {
        let Some(name) = name else { return self.whole.then(|| self.path.clone()) };
        let path = self.path.join(name);
        let is_read = || {
            !is_private(&path)
                && (has_manifest_name(&path) || mask.contains(EventMask::ISDIR) || path.is_dir())
        };
        (self.names.contains(name) || self.whole && is_read()).then_some(path)
    }
}

/// Each name that is looked up on the way to `path`, with its folder. Replacing any of them changes
/// what the path means, which is how a ConfigMap volume is updated.
fn steps(path: &Path) -> Vec<(PathBuf, OsString)> {
    let (mut steps, mut links) = (Vec::new(), 0);
    let mut folder = PathBuf::new();
    let mut rest = std::path::absolute(path).unwrap_or_default();
    while let Some(first) = rest.components().next() {
        let mut after: PathBuf = rest.components().skip(1).collect();
        match first {
            Component::Normal(name) => {
                steps.push((folder.clone(), name.to_owned()));
                match folder.join(name).read_link() {
                    Ok(target) if links < MAX_LINKS => {
                        (after, links) = (target.join(after), links + 1)
                    }
                    _ => folder.push(name),
                }
            }
            Component::ParentDir => drop(folder.pop()),
            Component::RootDir => folder = "/".into(),
            Component::CurDir | Component::Prefix(_) => {}
        }
        rest = after;
    }
    steps
}
