//! The folder on a bpffs where state outlives the process: `links/`, and `maps-vN/` for layout N.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use aya::maps::MapData;

use crate::conntrack::uninstall::leave_to_conntrack;
use crate::error::{Doing, Error};
use crate::layout::{LAYOUT_VERSION, Settings};
use crate::sys::RawMap;
use crate::table::Table;
use crate::{clsact, preflight, stack, sys};

const MAPS: &str = "maps-v";

/// Held by one process at a time. If nothing was pinned in it, it goes when dropped.
pub struct PinDir {
    path: PathBuf,
    lock: File,
}

fn lock(path: &Path) -> Result<File, Error> {
    preflight::bpffs(path)?;
    let opening = || format!("open {}", path.display());
    DirBuilder::new().recursive(true).mode(0o700).create(path).doing(opening)?;
    let lock = File::open(path).doing(opening)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => Err(Error::InUse(path.into())),
        Err(TryLockError::Error(error)) => Err(error).doing(opening),
    }
}

impl PinDir {
    pub fn open(path: &Path) -> Result<Self, Error> {
        Ok(Self { path: path.into(), lock: lock(path)? })
    }

    /// Makes the folder again, and locks it, if somebody has removed it.
    pub fn restore(&mut self) -> Result<(), Error> {
        let inode = |found: io::Result<fs::Metadata>| found.map(|it| (it.dev(), it.ino())).ok();
        if inode(self.lock.metadata()) != inode(fs::metadata(&self.path)) {
            self.lock = lock(&self.path)?;
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn links(&self) -> PathBuf {
        self.path.join("links")
    }

    /// Detaches the programs, then removes the maps. Others' pins in the same folder stay.
    /// Says whether there was anything to remove.
    pub fn clear(&self) -> Result<bool, Error> {
        for link in entries(&self.links())? {
            remove_link(&link)?;
        }
        let folders: Vec<_> = layouts(&self.path)?
            .into_iter()
            .map(|(_, folder)| folder)
            .chain([self.links()])
            .filter(|path| path.exists())
            .collect();
        for folder in &folders {
            fs::remove_dir_all(folder).doing(|| format!("remove {}", folder.display()))?;
        }
        Ok(!folders.is_empty())
    }
}

impl Drop for PinDir {
    fn drop(&mut self) {
        // Fails, as it should, unless the folder is empty.
        let _ = fs::remove_dir(&self.path);
        // Closing is not enough while a child that is being started has a copy of the descriptor.
        let _ = self.lock.unlock();
    }
}

/// The folder of this version's maps.
pub fn maps(pin_dir: &Path) -> PathBuf {
    pin_dir.join(format!("{MAPS}{LAYOUT_VERSION}"))
}

/// The folders of maps with their layouts, the newest first.
fn layouts(pin_dir: &Path) -> Result<Vec<(u32, PathBuf)>, Error> {
    let numbered =
        |path: PathBuf| Some((path.file_name()?.to_str()?.strip_prefix(MAPS)?.parse().ok()?, path));
    let mut layouts = Vec::from_iter(entries(pin_dir)?.into_iter().filter_map(numbered));
    layouts.sort_by(|a, b| b.cmp(a));
    Ok(layouts)
}

/// The same, unless a later release has been here.
pub fn known_layouts(pin_dir: &Path) -> Result<Vec<(u32, PathBuf)>, Error> {
    let layouts = layouts(pin_dir)?;
    match layouts.first() {
        Some((layout, folder)) if *layout > LAYOUT_VERSION => {
            Err(Error::OtherLayout(folder.clone()))
        }
        _ => Ok(layouts),
    }
}

/// What a folder holds, or nothing if there is no such folder.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listing => listing
            .and_then(|listing| listing.map(|entry| Ok(entry?.path())).collect())
            .doing(|| format!("list {}", folder.display())),
    }
}

pub fn remove_link(path: &Path) -> Result<(), Error> {
    clsact::detach(path).doing(|| format!("remove the filters of {}", path.display()))?;
    // Unpinning alone would detach it too, but only some time later.
    if let Ok(link) = sys::open_pin(path) {
        let _ = sys::detach_link(link.as_fd());
    }
    fs::remove_file(path).doing(|| format!("remove {}", path.display()))
}

/// Removes all that an agent installed.
pub fn cleanup(pin_dir: &Path) -> Result<Removed, Error> {
    preflight::privileges()?;
    let pins = pin_dir.exists().then(|| PinDir::open(pin_dir)).transpose()?;
    let here = sys::netns_cookie().doing(|| "identify the network namespace".into())?;
    let is_here = namespace_of(pin_dir).is_none_or(|namespace| namespace == here);
    let flows =
        MapData::from_pin(maps(pin_dir).join("flows")).ok().and_then(|it| RawMap::new(it).ok());
    if let Some(flows) = flows.filter(|_| is_here)
        && let Err(error) = Table::new("flows", flows).and_then(|it| leave_to_conntrack(&it))
    {
        tracing::warn!("some open connections will break: {error}");
    }
    let was_pinned = pins.map_or(Ok(false), |pins| pins.clear())?;
    if is_here {
        stack::remove()?;
    }
    Ok(Removed { was_pinned, is_here })
}

/// What [`cleanup`] found.
pub struct Removed {
    pub was_pinned: bool,
    /// If not, the pins were for another network namespace, which keeps Weir's device and rules.
    pub is_here: bool,
}

/// The cookie of the network namespace that the pinned maps serve.
fn namespace_of(pin_dir: &Path) -> Option<u64> {
    let mut pins = layouts(pin_dir).ok()?.into_iter().map(|(_, folder)| folder.join("settings"));
    let map = RawMap::new(pins.find_map(|pin| MapData::from_pin(pin).ok())?).ok()?;
    let settings = Table::<u32, Settings>::new("settings", map).ok()?.get(&0).ok()??;
    Some(settings.node_cookie)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::node::sealed;

    #[test]
    fn the_lock_ends_with_its_holder_though_a_child_has_the_descriptor() {
        sealed(|options| {
            let held = PinDir::open(&options.pin_dir).unwrap();
            fs::create_dir(held.links()).unwrap();
            let _inherited = held.lock.try_clone().unwrap();
            assert!(matches!(PinDir::open(&options.pin_dir), Err(Error::InUse(_))));
            drop(held);
            PinDir::open(&options.pin_dir).unwrap();
        });
    }
}
