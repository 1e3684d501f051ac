//! Findings that say the same thing, as those of one template in many namespaces do.

use indexmap::IndexMap;
use indexmap::map::Entry;

use super::report::Finding;

/// Sorts `findings`, the gravest first and then in the order of the files, and keeps one of each
/// that is repeated, with the others as its [`repeats`](Finding::repeats).
pub fn fold(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.sort_by(|a, b| {
        let [a, b] = [a, b].map(|it| {
            (it.severity, it.location.file(), it.location.line(), &it.object, it.check, &it.message)
        });
        a.cmp(&b)
    });
    findings.dedup();
    let mut folded = IndexMap::<_, Finding>::new();
    for finding in findings {
        let home = finding.object.split('/').nth(1).filter(|_| is_namespaced(&finding));
        let gist = [&finding.message, &finding.help].map(|text| without(home, text));
        match folded.entry((finding.check, finding.severity, gist)) {
            Entry::Occupied(first) => first.into_mut().repeats.push(finding),
            Entry::Vacant(slot) => drop(slot.insert(finding)),
        }
    }
    folded.into_values().collect()
}

fn is_namespaced(finding: &Finding) -> bool {
    finding.object.split('/').count() == 3
}

/// `text` with a blank wherever it names `namespace` as a namespace: in `shop/web` or `in shop`.
fn without(namespace: Option<&str>, text: &str) -> String {
    let (mut gist, mut previous) = (String::new(), "");
    for word in text.split(' ') {
        let rest = namespace.and_then(|namespace| word.strip_prefix(namespace));
        let is_it = |rest: &&str| {
            rest.starts_with('/') || previous == "in" && matches!(*rest, "" | "," | ";" | ".")
        };
        gist.extend([rest.filter(is_it).unwrap_or(word), " "]);
        previous = word;
    }
    gist
}
