//! Finds the node's cgroup v2, and gives it a bpffs if it has none.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use nix::mount::{MsFlags, mount, umount};
use nix::sys::statfs::{SYSFS_MAGIC, statfs};

use crate::error::{Doing, Error};
use crate::pins::entries;

/// The source of a bpffs that weir mounted, by which `weir cleanup` knows it from the system's.
const SOURCE: &str = "weir";

struct Mount<'a> {
    /// Where in its file system it starts. For cgroups, that is seen from our cgroup namespace.
    root: &'a str,
    kind: &'a str,
    source: &'a str,
}

fn table() -> String {
    String::from_utf8_lossy(&fs::read("/proc/thread-self/mountinfo").unwrap_or_default()).into()
}

/// By mount point. Of several on one point, the last hides the others.
fn mounts(table: &str) -> BTreeMap<PathBuf, Mount<'_>> {
    let each = table.lines().filter_map(|line| {
        let (place, what) = line.split_once(" - ")?;
        let (mut place, mut what) = (place.split(' ').skip(3), what.split(' '));
        let mount = Mount { root: place.next()?, kind: what.next()?, source: what.next()? };
        Some((place.next()?.replace("\\040", " ").into(), mount))
    });
    each.collect()
}

/// The mount of cgroup v2 that starts highest. A container has one of its own cgroup too.
pub fn mounted_cgroup() -> Option<PathBuf> {
    highest_cgroup(&table())
}

fn highest_cgroup(table: &str) -> Option<PathBuf> {
    let depth = |root: &str| -> i32 {
        let steps = root.split('/').filter(|step| !step.is_empty());
        steps.map(|step| if step == ".." { -1 } else { 1 }).sum()
    };
    let cgroups = mounts(table).into_iter().filter(|(_, mount)| mount.kind == "cgroup2");
    let highest = cgroups.min_by_key(|(at, mount)| (depth(mount.root), at.components().count()));
    highest.map(|(at, _)| at)
}

/// The kernel's own mount point for a bpffs, if `pin_dir` lies under it and nothing is mounted there.
pub fn vacant_bpffs(pin_dir: &Path) -> Option<&Path> {
    let on_sysfs = |path: &Path| statfs(path).is_ok_and(|it| it.filesystem_type() == SYSFS_MAGIC);
    pin_dir.ancestors().find(|path| path.exists()).filter(|path| {
        // A container may have it under another name, as /host/sys/fs/bpf.
        path.ends_with("fs/bpf") && on_sysfs(path)
    })
}

/// Mounts a bpffs at [`vacant_bpffs`], and says where. It never covers a folder that is in use.
pub fn mount_bpffs(pin_dir: &Path) -> Result<Option<&Path>, Error> {
    let Some(at) = vacant_bpffs(pin_dir) else { return Ok(None) };
    crate::preflight::privileges()?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some(SOURCE), at, Some("bpf"), flags, Some("mode=700"))
        .map_err(|_| Error::NoBpffs(pin_dir.into()))?;
    Ok(Some(at))
}

/// Undoes [`mount_bpffs`], unless something else has come to use the mount.
pub fn unmount_bpffs(pin_dir: &Path) -> Result<Option<&Path>, Error> {
    let table = table();
    let mounts = mounts(&table);
    let is_ours =
        |at: &&Path| mounts.get(*at).is_some_and(|it| (it.kind, it.source) == ("bpf", SOURCE));
    let Some(at) = pin_dir.ancestors().find(is_ours) else { return Ok(None) };
    // Some kernels put these in every bpffs.
    let is_preloaded = |pin: &PathBuf| pin.ends_with("maps.debug") || pin.ends_with("progs.debug");
    if !entries(at)?.iter().all(is_preloaded) {
        return Ok(None);
    }
    umount(at).doing(|| format!("unmount {}", at.display()))?;
    Ok(Some(at))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_nodes_cgroup_is_preferred_to_the_containers() {
        let (own, host) = ("/sys/fs/cgroup", "/host/sys/fs/cgroup");
        for (case, mounts, want) in [
            ("a node", &[("/", own, "cgroup2")][..], Some(own)),
            ("v1 alone", &[("/", own, "tmpfs"), ("/", "/sys/fs/cgroup/cpu", "cgroup")], None),
            (
                "a cgroup namespace",
                &[("/", own, "cgroup2"), ("/../..", host, "cgroup2")],
                Some(host),
            ),
            (
                "a bind mount",
                &[("/kubepods/a", own, "cgroup2"), ("/", host, "cgroup2")],
                Some(host),
            ),
            ("the same twice", &[("/", host, "cgroup2"), ("/", own, "cgroup2")], Some(own)),
            ("a hidden one", &[("/..", host, "cgroup2"), ("/", host, "tmpfs")], None),
            ("a space", &[("/", "/a\\040b", "cgroup2")], Some("/a b")),
        ] {
            let line = |(root, at, kind): &(&str, &str, &str)| {
                format!("30 20 0:26 {root} {at} rw shared:4 - {kind} none rw\n")
            };
            let table = String::from_iter(mounts.iter().map(line));
            assert_eq!(super::highest_cgroup(&table), want.map(Into::into), "{case}");
        }
    }
}
