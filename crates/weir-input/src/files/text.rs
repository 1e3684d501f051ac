//! The bytes of a file as text with plain line ends.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use weir_model::Location;

use super::damaged::may_be_manifest;
use super::walk::{Found, unreadable};
use crate::Problem;

/// Even tripled by decoding, its offsets fit in 32 bits.
const MAX_BYTES: u64 = 1 << 30;

/// How a file that git-crypt has not unlocked begins.
pub const GIT_CRYPT: &str = "\0GITCRYPT\0";

/// UTF-8, or UTF-16 that begins with a byte-order mark.
pub fn read(found: &Found) -> Result<String, Problem> {
    let bytes = read_bytes(&found.path).map_err(|error| unreadable(&found.path, &error))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if text.starts_with(GIT_CRYPT) {
        return Ok(text.into_owned());
    }
    // NULs would hide that it is a manifest, so with them it is never passed over.
    let is_refused = is_malformed && (found.named || may_be_manifest(&text));
    match text.find('\0').or_else(|| text.find('\u{fffd}').filter(|_| is_refused)) {
        None => Ok(tidy(text.into_owned())),
        Some(at) => {
            let line = 1 + text[..at].matches('\n').count() as u32;
            let problem =
                Problem::new("this file is not UTF-8").at(Location::new(found.name(), line));
            Err(problem.help("save it as UTF-8"))
        }
    }
}

fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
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
    Ok(bytes)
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
