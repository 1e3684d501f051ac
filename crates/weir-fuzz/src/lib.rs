//! What must hold of any input. Each function panics if it does not, and says whether the input was
//! taken. `targets/` hands them to libFuzzer, and the test hands them the seeds.

use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::sync::LazyLock;

use weir_agent::api::cni::Sandbox;
use weir_agent::cni::call;
use weir_input::Problem;
use weir_input::files::{self, Manifests};
use weir_model::complete::{Gaps, complete};
use weir_model::trace;
use weir_model::{Cluster, Query, Settings, Touched};
use weir_plan::policy::PolicyOptions;
use weir_plan::{Device, IfIndex, NodeFacts, Planner, Role};

/// The bytes of a file. What is read goes on to the tracer, the checks and an agent's planner.
pub fn manifest(bytes: &[u8]) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let manifests = match files::read(&[file.path().into()], "default") {
        Ok(manifests) => manifests,
        Err(errors) => {
            assert!(!errors.0.is_empty());
            errors.0.iter().for_each(can_be_shown);
            return false;
        }
    };
    let Manifests { objects, workloads, tests, declarations, warnings, .. } = manifests;
    warnings.iter().for_each(can_be_shown);
    plan(complete(objects.clone(), workloads.clone(), Gaps::Leave));
    let cluster = complete(objects, workloads, Gaps::MakeUp);
    for test in tests {
        let settings = test.settings(&Settings::default());
        test.flows.iter().for_each(|flow| ask(&cluster, &settings, &flow.query));
    }
    weir_analysis::check::check(&cluster, &declarations, &Settings::default(), &Default::default());
    weir_analysis::reach::reach(&cluster, &Default::default());
    true
}

fn can_be_shown(problem: &Problem) {
    assert!(!problem.message.contains(char::is_control), "{problem:?}");
    let excerpt = problem.excerpt.as_ref();
    assert!(excerpt.is_none_or(|it| it.line.get(it.span.clone()).is_some()), "{problem:?}");
}

fn ask(cluster: &Cluster, settings: &Settings, query: &Query) {
    if let Ok(answer) = trace::ask(cluster, settings, query) {
        assert!(!answer.trace.steps.is_empty(), "{query:?}");
    }
}

/// As the first node would, with a veth for each of its pods.
fn plan(given: Cluster) {
    let Some(node) = given.nodes().next().map(|node| node.name.clone()) else { return };
    let here = given.pods().filter(|pod| pod.node.as_ref() == Some(&node) && !pod.host_network);
    let devices = (2..).zip(here).map(|(index, pod)| Device {
        index: IfIndex(index),
        name: format!("veth{index}"),
        role: Role::Pod { addresses: pod.ips.to_vec(), mac: [2; 6], netns: index, is_pod: true },
        mac: Some([2; 6]),
        ..Device::default()
    });
    let facts = NodeFacts { devices: devices.collect(), ..NodeFacts::default() };
    let (mut cluster, mut touched) = (Cluster::default(), Touched::default());
    given.into_updates().into_iter().for_each(|update| cluster.apply(update, &mut touched));
    let policy = Some(PolicyOptions::default());
    let mut planner = Planner::new(node, Settings::default(), policy, Default::default());
    planner.update(&cluster, touched, &facts, true);
}

/// A source, a target and perhaps a node to enter by, each on a line.
pub fn flow(bytes: &[u8]) -> bool {
    static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/policy.yaml");
        let manifests = files::read(&[file.into()], "default").unwrap();
        complete(manifests.objects, manifests.workloads, Gaps::MakeUp)
    });
    let text = String::from_utf8_lossy(bytes);
    let mut lines = text.lines();
    let (Some(from), Some(to)) = (read_back(lines.next()), read_back(lines.next())) else {
        return false;
    };
    ask(&CLUSTER, &Settings::default(), &Query { from, to, via: lines.next().map(Into::into) });
    true
}

/// What weir prints of an end must name that same end.
fn read_back<T: FromStr + Display + Debug + PartialEq>(text: Option<&str>) -> Option<T> {
    let end: T = text?.parse().ok()?;
    assert_eq!(end.to_string().parse::<T>().ok().as_ref(), Some(&end), "{text:?}");
    Some(end)
}

/// A Calico selector. Its negation must match just the labels that it does not.
pub fn selector(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let Ok(selector) = weir_input::parse_selector(&text) else { return false };
    // Either quote may hold a value, so these labels have the text's own keys and values.
    let words = Vec::from_iter(text.split(|c| " '\"()!=".contains(c)).filter(|it| !it.is_empty()));
    // It is refused if the text is empty, or already at the limit of depth.
    if let Ok(negation) = weir_input::parse_selector(&format!("!({text})")) {
        for gap in 0..4 {
            let labels = words.iter().copied().zip(words.iter().copied().skip(gap)).collect();
            assert_ne!(selector.matches(&labels), negation.matches(&labels), "{text} {labels:?}");
        }
    }
    assert!(selector.to_string().len() <= 16 * (text.len() + 1), "{text}");
    true
}

/// A line for `CNI_ARGS`, and then the plugin's standard input.
pub fn cni(bytes: &[u8]) -> bool {
    let mut parts = bytes.splitn(2, |&byte| byte == b'\n');
    let arguments = String::from_utf8_lossy(parts.next().unwrap_or_default());
    let Ok(config) = call::read_config(parts.next().unwrap_or_default()) else { return false };
    let settings = call::settings(&config, "0.3.0");
    if let Ok((run_dir, timeout)) = &settings {
        assert!(run_dir.is_absolute() && (1..=3600).contains(&timeout.as_secs()));
    }
    let Ok(sandbox) = call::sandbox(&config["prevResult"], "container".into(), &arguments) else {
        return false;
    };
    assert!(sandbox.pod.iter().all(|pod| !pod.namespace.is_empty() && !pod.name.is_empty()));
    // The agent is sent one line, and must read in it what the plugin meant.
    let line = serde_json::to_string(&sandbox).unwrap();
    let heard: Sandbox = serde_json::from_str(&line).unwrap();
    assert!(!line.contains('\n') && format!("{heard:?}") == format!("{sandbox:?}"), "{line}");
    settings.is_ok()
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    /// A seed whose name starts with `bad-` must be refused, and any other taken.
    #[test]
    fn every_target_holds_of_its_seeds_and_of_their_beginnings() {
        for (name, folder, target) in [
            ("manifest", "../../examples", super::manifest as fn(&[u8]) -> bool),
            ("flow", "seeds/flow", super::flow),
            ("selector", "seeds/selector", super::selector),
            ("cni", "seeds/cni", super::cni),
        ] {
            let here = Path::new(env!("CARGO_MANIFEST_DIR"));
            // An ordinary build leaves the binaries out.
            let binary = std::fs::read_to_string(here.join(format!("targets/{name}.rs"))).unwrap();
            assert!(binary.contains(&format!("weir_fuzz::{name}(bytes)")), "{binary}");
            let folder = here.join(folder);
            let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
            let seeds = Vec::from_iter(entries.filter(|path| path.is_file()));
            assert!(!seeds.is_empty(), "{folder:?}");
            for seed in seeds {
                let bytes = std::fs::read(&seed).unwrap();
                let is_bad = seed.file_name().unwrap().to_string_lossy().starts_with("bad-");
                assert_eq!(target(&bytes), !is_bad, "{seed:?}");
                (0..20).for_each(|part| _ = target(&bytes[..bytes.len() * part / 20]));
            }
        }
    }
}
