//! The memory of the agent's process, and the limit of its cgroup.

use std::fs;
use std::path::Path;

/// One line of `/proc/self/status`, in bytes.
fn own(field: &str) -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"))?;
    Some(1024 * kilobytes.trim().parse::<u64>().ok()?)
}

pub fn resident() -> Option<u64> {
    own("VmRSS:")
}

pub fn peak() -> Option<u64> {
    own("VmHWM:")
}

/// The lowest `memory.max` of the cgroups that the agent is in, as far as it can see them.
pub fn limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let limits = Path::new(own).ancestors().filter_map(|group| {
        let file = Path::new("/sys/fs/cgroup").join(group).join("memory.max");
        fs::read_to_string(file).ok()?.trim().parse().ok()
    });
    limits.min()
}
