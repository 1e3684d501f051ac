//! Reads the fields of the kernel's structures. Each gives nothing if the bytes end too soon.

pub fn array<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

pub fn u8_at(bytes: &[u8], offset: usize) -> Option<u8> {
    bytes.get(offset).copied()
}

pub fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    array(bytes, offset).map(u16::from_ne_bytes)
}

pub fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    array(bytes, offset).map(u32::from_ne_bytes)
}

/// At most 16 bytes, as a number that orders as they do.
pub fn big_endian(bytes: &[u8]) -> Option<u128> {
    (bytes.len() <= 16)
        .then(|| bytes.iter().fold(0, |number, &byte| number << 8 | u128::from(byte)))
}

/// The number whose lowest `length` bytes are all ones.
pub fn ones(length: usize) -> u128 {
    if length < 16 { (1 << (8 * length)) - 1 } else { u128::MAX }
}

/// What precedes the first NUL.
pub fn c_string(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// `bytes`, cut or filled with zeros to `length`.
pub fn padded(bytes: impl AsRef<[u8]>, length: usize) -> Vec<u8> {
    let mut bytes = bytes.as_ref().to_vec();
    bytes.resize(length, 0);
    bytes
}
