//! Cuts the items out of a JSON list as its bytes arrive, so that the list is never held whole.

#[derive(Default)]
pub struct Splitter {
    /// The list without its items.
    envelope: Vec<u8>,
    /// The start of an item that the last chunk ended in.
    partial: Vec<u8>,
    depth: usize,
    /// Whether the top-level field being read is an array.
    in_array: bool,
    in_string: bool,
    escaped: bool,
}

impl Splitter {
    pub fn push<E>(
        &mut self,
        chunk: &[u8],
        mut item: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut start = 0;
        for (at, &byte) in chunk.iter().enumerate() {
            let was_in_items = self.in_array && self.depth > 1;
            if self.in_string {
                self.in_string = self.escaped || byte != b'"';
                self.escaped = !self.escaped && byte == b'\\';
            } else if byte == b'"' {
                self.in_string = true;
            } else if matches!(byte, b'{' | b'[') {
                self.depth += 1;
                match self.depth {
                    2 => self.in_array = byte == b'[',
                    3 => start = at,
                    _ => {}
                }
            } else if matches!(byte, b'}' | b']') {
                self.depth = self.depth.saturating_sub(1);
                if self.in_array && self.depth == 2 {
                    self.partial.extend_from_slice(&chunk[start..=at]);
                    item(&self.partial)?;
                    self.partial.clear();
                }
            }
            if !was_in_items || self.depth < 2 {
                self.envelope.push(byte);
            }
        }
        if self.in_array && self.depth > 2 {
            self.partial.extend_from_slice(&chunk[start..]);
        }
        Ok(())
    }

    /// Valid JSON only if the whole list has come.
    pub fn envelope(&self) -> &[u8] {
        &self.envelope
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn items_come_out_whole_however_the_bytes_are_cut() {
        let items = [r#"{"a":"}]\"\\","b":[{"c":[]}]}"#, "{}", r#"{"d":"[{"}"#];
        let envelope = r#"{"kind":"[","items":[],"metadata":{"x":{"y":[1]}}}"#;
        let list = envelope.replace("[],", &format!("[{}],", items.join(",\n")));
        for size in 1..=list.len() {
            let (mut splitter, mut found) = (super::Splitter::default(), Vec::new());
            for chunk in list.as_bytes().chunks(size) {
                let keep = |item: &[u8]| String::from_utf8(item.into()).map(|it| found.push(it));
                splitter.push(chunk, keep).unwrap();
            }
            assert_eq!(found, items, "chunks of {size}");
            assert_eq!(splitter.envelope(), envelope.as_bytes(), "chunks of {size}");
        }
    }
}
