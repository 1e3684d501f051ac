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
        let (mut start, mut at) = (0, 0);
        loop {
            if self.in_array && self.depth > 2 {
                at += self.skip(&chunk[at..]);
            }
            let Some(&byte) = chunk.get(at) else { break };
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
            at += 1;
        }
        if self.in_array && self.depth > 2 {
            self.partial.extend_from_slice(&chunk[start..]);
        }
        Ok(())
    }

    /// Passes over the inside of an item, up to a backslash or its last bracket, and gives the length
    /// passed. Quotes and brackets take no branch, since no processor can predict them.
    fn skip(&mut self, bytes: &[u8]) -> usize {
        let (mut in_string, mut depth) = (self.in_string, self.depth);
        let is_plain = |&&byte: &&u8| {
            // The square brackets differ from the curly ones in this bit alone.
            let brace = if in_string { 0 } else { byte | 0x20 };
            let deeper = depth + usize::from(brace == b'{') - usize::from(brace == b'}');
            let goes_on = deeper > 2 && byte != b'\\';
            if goes_on {
                (in_string, depth) = (in_string ^ (byte == b'"'), deeper);
            }
            goes_on
        };
        let length = if self.escaped { 0 } else { bytes.iter().take_while(is_plain).count() };
        (self.in_string, self.depth) = (in_string, depth);
        length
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
