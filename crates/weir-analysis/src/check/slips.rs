//! Tells a selector that just misses a pod from one that is meant for other pods.

use itertools::Itertools;
use weir_model::{Pod, Selector};

/// The labels that all say which program a pod runs.
const NAME_KEYS: [&str; 4] = ["app", "k8s-app", "name", "app.kubernetes.io/name"];
/// Common names that are one letter apart.
const REAL_WORDS: [&str; 7] = ["api", "apm", "app", "dev", "dex", "mssql", "mysql"];

/// The label that `pod` has, as `key=value`, if `selector` misses it only by a slip in that one.
pub(super) fn near_miss(selector: &Selector, pod: &Pod) -> Option<String> {
    let unmet = selector.unmet(&pod.labels).exactly_one().ok()?;
    let (key, value) = selector.exact_labels().find(|label| label.0 == unmet.key)?;
    if let Some(theirs) = pod.labels.get(key) {
        return is_typo(value, theirs).then(|| format!("{key}={theirs}"));
    }
    let is_mixed_up =
        |other: &str| is_typo(key, other) || [key, other].iter().all(|it| NAME_KEYS.contains(it));
    let (key, _) = pod.labels.iter().find(|label| label.1 == value && is_mixed_up(&label.0))?;
    Some(format!("{key}={value}"))
}

/// Whether `pod` has every label that `selector` asks about, whatever their values.
pub(super) fn has_keys(selector: &Selector, pod: &Pod) -> bool {
    selector.unmet(&pod.labels).all(|it| pod.labels.get(&it.key).is_some())
}

/// Whether two words are one slip of the keyboard apart. Siblings such as `db-1` and `db-2`, or
/// `zone-a` and `zone-b`, are not, and nor are two of [`REAL_WORDS`].
pub(super) fn is_typo(one: &str, other: &str) -> bool {
    let stem = |word: &str| {
        let word = word.rsplit_once('-').filter(|it| it.1.len() == 1).map_or(word, |it| it.0);
        word.replace(|it: char| it.is_ascii_digit(), "")
    };
    let is_close = || {
        one.eq_ignore_ascii_case(other)
            || (3..=253).contains(&one.len().max(other.len()))
                && strsim::osa_distance(one, other) == 1
                && ![one, other].iter().all(|it| REAL_WORDS.contains(it))
    };
    one.len().abs_diff(other.len()) <= 1 && is_close() && stem(one) != stem(other)
}
