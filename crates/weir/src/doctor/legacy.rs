//! The chains of iptables-legacy, which netlink does not show.

use std::os::fd::AsRawFd;
use std::{fs, io};

use nix::libc;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};

const IPT_SO_GET_INFO: i32 = 64;
const IPT_SO_GET_ENTRIES: i32 = 65;
/// Both requests start with the table's name.
const NAME: usize = 32;
/// The sizes of `ipt_getinfo`, which ends in the rules' size, and of the head of `ipt_get_entries`.
const INFO: usize = 84;
const HEAD: usize = 40;

/// Of IPv4's `filter` and `nat`. To ask for a table that is not loaded would load it.
pub fn chains() -> io::Result<Vec<String>> {
    let loaded = fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap_or_default();
    let mut chains = Vec::new();
    for table in loaded.lines().filter(|table| ["filter", "nat"].contains(table)) {
        let info = ask(IPT_SO_GET_INFO, table, 0, INFO)?;
        let size = info.last_chunk().map_or(0, |&size| u32::from_ne_bytes(size));
        let rules = ask(IPT_SO_GET_ENTRIES, table, size, HEAD + size as usize)?;
        // A chain starts with a rule whose target is ERROR. Its name follows the target's, 30 bytes on.
        let heads = rules.windows(60).filter(|window| window.starts_with(b"ERROR\0"));
        let names = heads.filter_map(|head| head[30..].split(|&byte| byte == 0).next());
        chains.extend(names.map(|name| String::from_utf8_lossy(name).into_owned()));
    }
    Ok(chains)
}

fn ask(option: i32, table: &str, size: u32, length: usize) -> io::Result<Vec<u8>> {
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    let mut buffer = vec![0; length];
    buffer[..table.len()].copy_from_slice(table.as_bytes());
    buffer[NAME..NAME + 4].copy_from_slice(&size.to_ne_bytes());
    let (fd, mut length) = (socket.as_raw_fd(), length as libc::socklen_t);
    // SAFETY: the kernel reads and writes at most `length` bytes, which the buffer has.
    let status = unsafe {
        libc::getsockopt(fd, libc::SOL_IP, option, buffer.as_mut_ptr().cast(), &mut length)
    };
    if status == 0 { Ok(buffer) } else { Err(io::Error::last_os_error()) }
}
