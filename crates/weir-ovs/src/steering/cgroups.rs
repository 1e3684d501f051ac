//! Finds the folders of cgroups, since nftables takes no bare id.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// No pod's cgroup lies deeper, even under kind.
pub const LEVELS: usize = 12;

/// A cgroup's id is the inode of its folder. One that has gone has no sockets to spare either.
pub fn find(root: &Path, mut wanted: BTreeSet<u64>) -> BTreeMap<u64, String> {
    let is_plain = |path: &&str| !path.contains(|it: char| it == '"' || it.is_control());
    let (mut found, mut level) = (BTreeMap::new(), Vec::from_iter(root.canonicalize()));
    for _ in 0..LEVELS {
        if wanted.is_empty() {
            break;
        }
        let entries =
            level.iter().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        level = folders.map(|entry| entry.path()).collect();
        for folder in &level {
            if let Some(id) = folder.metadata().ok().and_then(|it| wanted.take(&it.ino())) {
                found.extend(folder.to_str().filter(is_plain).map(|path| (id, path.into())));
            }
        }
    }
    found
}
