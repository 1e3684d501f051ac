//! Other proxies and policy engines, known by the names of their links, tables and chains.

use std::collections::BTreeSet;

use super::finding::{Finding, ok, warning};

/// A program, and how the names that it makes begin.
type Known = (&'static str, &'static [&'static str]);

const PROXIES: &[Known] = &[
    ("kube-proxy", &["kube-proxy", "KUBE-SERVICES", "kube-ipvs0"]),
    ("kube-router", &["kube-dummy-if"]),
    ("Cilium", &["cilium_host"]),
    ("Calico in eBPF mode", &["bpfin.cali"]),
];

const ENGINES: &[Known] = &[
    ("Calico", &["cali-", "calico"]),
    ("kube-router, which k3s embeds", &["KUBE-ROUTER-FORWARD", "KUBE-NWPLCY-"]),
    ("kube-network-policies", &["kube-network-policies"]),
    ("kindnet", &["kindnet-network-policies"]),
    ("Azure NPM", &["AZURE-NPM"]),
    ("Cilium", &["cilium_host"]),
    ("Antrea", &["antrea-gw0"]),
];

/// The engines that have kinds of their own, each with its word in `--policy-kinds`.
const VENDORS: [(&str, &str); 2] = [("Calico", "calico"), ("Cilium", "cilium")];

/// The proxies, then the engines. `kinds` are those that a running agent enforces.
pub fn check(kinds: Option<&[String]>) -> [Finding; 2] {
    let marks = match weir_agent::marks() {
        Ok(marks) => marks,
        Err(cause) => {
            return [(); 2].map(|()| warning(format!("cannot list the node's rules: {cause}")));
        }
    };
    let proxy = "its rules stay until they are cleaned up, so run weir with --services pods, and see docs/guides/migrate.md";
    [find(&marks, PROXIES, proxy), engines(&marks, kinds)]
}

fn engines(marks: &BTreeSet<String>, kinds: Option<&[String]>) -> Finding {
    let mut advice = "turn its policy off, or run weir with --policy off".to_owned();
    for (program, word) in VENDORS {
        let is_there = ENGINES.iter().any(|it| it.0 == program && mark_of(marks, it).is_some());
        if is_there && kinds.is_none_or(|all| all.iter().any(|it| it == word)) {
            advice += &format!(
                "; both enforce {program}'s own kinds unless --policy-kinds leaves out {word}, and \
                 a flow must then pass both"
            );
        }
    }
    find(marks, ENGINES, &advice)
}

fn mark_of<'a>(marks: &'a BTreeSet<String>, (_, starts): &Known) -> Option<&'a String> {
    marks.iter().find(|mark| starts.iter().any(|start| mark.starts_with(start)))
}

fn find(marks: &BTreeSet<String>, known: &[Known], advice: &str) -> Finding {
    let found = known.iter().filter_map(|it| Some(format!("{} ({})", it.0, mark_of(marks, it)?)));
    match &Vec::from_iter(found)[..] {
        [] => ok("found no other"),
        found => warning(format!("found {}; {advice}", found.join(" and "))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vendor_that_enforces_the_same_kinds_is_named() {
        let (all, own) = (["kubernetes", "calico"].map(String::from), ["kubernetes".to_owned()]);
        for (case, mark, kinds, is_named) in [
            ("no agent, so the default", "cali-FORWARD", None, true),
            ("an agent with its kinds", "cali-FORWARD", Some(&all[..]), true),
            ("an agent without them", "cali-FORWARD", Some(&own[..]), false),
            ("another engine", "AZURE-NPM", None, false),
        ] {
            let (_, message) = engines(&BTreeSet::from([mark.into()]), kinds);
            assert!(message.contains(mark), "{case}: {message}");
            assert_eq!(message.contains("both enforce Calico's"), is_named, "{case}: {message}");
        }
    }
}
