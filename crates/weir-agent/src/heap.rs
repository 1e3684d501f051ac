//! Gives the kernel back the memory that a whole list took while it was read and planned. glibc would
//! keep it for ever, and the agent would stay as large as at its peak.
#![allow(unsafe_code)]

/// Large blocks get pages of their own, which go back when they are freed. Left to itself, glibc
/// raises this threshold with each such block.
pub fn prepare() {
    // SAFETY: it takes no address, and locks the heap that it configures.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

pub fn trim() {
    // SAFETY: it takes no address, and touches only memory that is free, under the heap's locks.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
