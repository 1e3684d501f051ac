//! Guesses at what a misspelt word was meant to be.

/// The known word that `word` is a slip of the keyboard away from.
pub fn nearest<'k>(word: &str, known: impl IntoIterator<Item = &'k str>) -> Option<&'k str> {
    if word.len() > 64 {
        return None;
    }
    let word = word.trim().to_ascii_lowercase();
    let slips = |known: &'k str| {
        let allowed = 1 + known.len() / 8;
        (word.len().abs_diff(known.len()) <= allowed)
            .then(|| (strsim::osa_distance(&word, &known.to_ascii_lowercase()), known))
            .filter(|&(slips, _)| slips <= allowed)
    };
    known.into_iter().filter_map(slips).min().map(|(_, known)| known)
}
