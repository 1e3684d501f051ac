//! The bytes of a file as text with plain line ends, whatever saved it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};

/// Even tripled by decoding, its offsets fit in 32 bits.
const MAX_BYTES: u64 = 1 << 30;

pub fn read(path: &Path) -> io::Result<String> {
    let too_big = || io::Error::new(io::ErrorKind::FileTooLarge, "it is larger than 1 GiB");
    let mut bytes = Vec::new();
    if path == Path::new("-") {
        io::stdin().lock().take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    } else {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        if size > MAX_BYTES {
            return Err(too_big());
        }
        bytes.reserve_exact(size as usize);
        file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    }
    if bytes.len() as u64 > MAX_BYTES {
        return Err(too_big());
    }
    Ok(tidy(decode(bytes)))
}

fn decode(bytes: Vec<u8>) -> String {
    let utf_32 = |unit: fn([u8; 4]) -> u32| {
        let units = bytes.as_chunks().0.iter();
        units.map(|&four| char::from_u32(unit(four)).unwrap_or('\u{fffd}')).collect()
    };
    let utf_16 = |encoding: &'static Encoding| encoding.decode(&bytes).0.into_owned();
    // Without a byte-order mark, the zeros beside the first ASCII character tell.
    match bytes[..] {
        [0xff, 0xfe, 0, 0, ..] | [1..=0x7f, 0, 0, 0, ..] => utf_32(u32::from_le_bytes),
        [0, 0, 0xfe, 0xff, ..] | [0, 0, 0, 1..=0x7f, ..] => utf_32(u32::from_be_bytes),
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf_16(UTF_16LE),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf_16(UTF_16BE),
        // All that decides a flow is ASCII, so a wrong guess at a legacy code page spoils only comments.
        _ => String::from_utf8(bytes)
            .unwrap_or_else(|error| WINDOWS_1252.decode(error.as_bytes()).0.into_owned()),
    }
}

fn tidy(mut text: String) -> String {
    // `cat` leaves byte-order marks in the middle.
    if !text.is_ascii() && text.contains('\u{feff}') {
        text = text.replace('\u{feff}', "");
    }
    if text.contains('\r') {
        text = text.replace("\r\n", "\n").replace('\r', "\n");
    }
    // The end-of-file mark that `copy a+b` appends on Windows.
    if text.ends_with('\u{1a}') {
        text.pop();
    }
    text
}
