//! Shortens names by cutting the parts in which they do not differ.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

/// Each of `names` in at most `most` characters, unless that would make two of them the same.
pub fn shorten<'a>(
    names: impl IntoIterator<Item = &'a str>,
    most: usize,
) -> HashMap<&'a str, String> {
    let names = HashSet::<_>::from_iter(names);
    let holders = names.iter().flat_map(|name| name.split('-').unique()).counts();
    let mut short = HashMap::from_iter(names.iter().map(|&name| (name, cut(name, &holders, most))));
    let namesakes = short.values().cloned().counts();
    for (name, short) in short.iter_mut().filter(|(_, short)| namesakes[*short] > 1) {
        *short = (*name).to_owned();
    }
    short
}

/// Drops the words that most names hold, and only then the middle of what is left.
fn cut(name: &str, holders: &HashMap<&str, usize>, most: usize) -> String {
    // No Kubernetes name has more, and each word that is dropped costs a pass over the rest.
    const MOST_WORDS: usize = 128;
    let mut words = Vec::from_iter(name.splitn(MOST_WORDS, '-').map(Some));
    let held_by =
        |word: Option<&str>| word.and_then(|word| holders.get(word)).copied().unwrap_or(0);
    let mut text = name.to_owned();
    while text.chars().count() > most {
        let commonest = (0..words.len()).rev().max_by_key(|&at| held_by(words[at]));
        let is_not_last = words.iter().flatten().nth(1).is_some();
        let Some(at) = commonest.filter(|&at| held_by(words[at]) > 1 && is_not_last) else {
            let (letters, half) = (Vec::from_iter(text.chars()), most.saturating_sub(1) / 2);
            let (head, tail) = (&letters[..half], &letters[letters.len() - half..]);
            return head.iter().chain(&['…']).chain(tail).collect();
        };
        words[at] = None;
        let kept = words.iter().dedup_by(|a, b| a.is_none() && b.is_none());
        text = kept.map(|word| word.unwrap_or("…")).join("-").replace("-…", "…").replace("…-", "…");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_loses_what_it_shares_and_keeps_what_tells_it_apart() {
        for (names, want) in [
            ("web db", "web db"),
            ("release-chart-server release-chart-agent", "…chart-server …chart-agent"),
            ("a-kube-state-metrics b-kube-state-metrics", "a…metrics b…metrics"),
            (
                "eu-payments-shard-1 eu-payments-shard-2 us-payments-shard-1",
                "eu…shard-1 eu…shard-2 us…shard-1",
            ),
            ("ääääääbbbbbbbbcccccc", "ääääää…cccccc"),
            ("aaaaaaaa1aaaaaaaa aaaaaaaa2aaaaaaaa", "aaaaaaaa1aaaaaaaa aaaaaaaa2aaaaaaaa"),
        ] {
            let short = shorten(names.split(' '), 14);
            assert_eq!(names.split(' ').map(|name| &short[name]).join(" "), want);
        }
    }
}
