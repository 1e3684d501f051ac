//! Reads the two sides.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use weir_input::cluster::Connection;
use weir_input::repository::{Decoder, Reading, Repository};
use weir_input::{Cause, Omission};
use weir_model::Cluster;

use super::args::Args;
use super::git;
use crate::input::{self, Input, Setup, Summary};
use crate::output::{problems, progress};

/// What one side is made of.
#[derive(Default)]
struct Side {
    repositories: Vec<Repository>,
    live: Vec<Reading>,
    /// Decoding looks at the folders, so checkouts must outlive it.
    checkouts: Vec<tempfile::TempDir>,
}

pub fn load(args: &Args) -> Result<([Cluster; 2], Summary)> {
    let parts = [parts(&args.old), parts(&args.new)];
    let paths = parts.iter().rev().flatten().map(PathBuf::from).chain(args.files.iter().cloned());
    let paths = Vec::from_iter(paths);
    if paths.iter().filter(|path| path.as_os_str() == "-").count() > 1 {
        bail!("standard input can be read only once");
    }
    let setup = &Setup::new(
        &args.reading,
        &args.namespace,
        (&args.cilium_cluster_name, args.policy_kinds),
        &paths,
    )?;
    let shared = Repository::read(&args.files, &setup.options, None)?;
    let mut unknown = setup.overlays.clone();
    progress::stage("Reading the old side");
    let mut old = read(&parts[0], args, setup)?;
    progress::stage("Reading the new side");
    let mut new = read(&parts[1], args, setup)?;
    for (old, new) in old.repositories.iter_mut().zip(&mut new.repositories) {
        old.set_aside_unused(new);
        new.set_aside_unused(old);
    }
    let mut load = |side: Side, parts: &[&str], name: &str| -> Result<Input> {
        let decoder = Decoder::new([&shared].into_iter().chain(&side.repositories), &setup.options);
        unknown.retain(|name| !decoder.overlays.has(name));
        let mut reading = decoder.decode(&decoder.overlays.choose(&setup.overlays)?)?;
        // A change may add or empty a folder. An empty file or pipe is what a failed renderer leaves.
        let may_be_empty = |part: &&str| *part == "/dev/null" || Path::new(part).is_dir();
        if side.live.is_empty() && side.checkouts.is_empty() && !parts.iter().all(may_be_empty) {
            let own = Decoder::new(&side.repositories, &setup.options);
            let alone =
                (!args.files.is_empty()).then(|| own.decode(&Default::default())).transpose()?;
            input::refuse_empty(alone.as_ref().unwrap_or(&reading), &format!("the {name} side"))?;
        }
        let (is_live, has_files) = (!side.live.is_empty(), reading.manifests.count > 0);
        for Reading { manifests: live, .. } in side.live {
            let all = &mut reading.manifests;
            all.objects.splice(..0, live.objects);
            all.warnings.extend(live.warnings);
            all.left_out.extend(live.left_out);
            all.count += live.count;
        }
        let mut input = match is_live && !has_files {
            true => Input::of_cluster(reading, setup),
            false => Input::of_files(reading, setup),
        };
        input.summary.is_live = is_live;
        Ok(input)
    };
    let (mut old, mut new) = (load(old, &parts[0], "old")?, load(new, &parts[1], "new")?);
    if old.summary.objects + new.summary.objects == 0 {
        new.summary.warn();
        bail!("the input holds no object, on either side");
    }
    if let Some(name) = unknown.first() {
        bail!("neither side has an overlay `{name}`");
    }
    new.warnings.retain(|warning| !old.warnings.contains(warning));
    [&old, &new].iter().for_each(|side| problems::warn(&side.warnings));

    let id = |it: &Omission| (it.cause, (!is_file(it)).then(|| it.subject.clone()), it.digest);
    let [before, after] = [&old, &new]
        .map(|it| HashSet::<_>::from_iter(it.summary.left_out.iter().map(|it| id(&it.omission))));
    let relabelled = relabelled(&old.cluster, &new.cluster);
    // One that is the same on both sides acts the same, unless what it could select has changed.
    let matters = |it: &Omission| {
        !(before.contains(&id(it)) && after.contains(&id(it)))
            || relabelled
                .iter()
                .any(|namespace| it.cause == Cause::Policy || it.scope.holds(namespace, None))
    };
    old.summary.narrow(matters);
    new.summary.narrow(matters);
    old.summary.left_out.retain(|it| !after.contains(&id(&it.omission)));
    // The same folder has another name on the other side.
    (old.summary.kustomizations, old.summary.charts) = Default::default();
    new.summary.join(old.summary);
    Ok(([old.cluster, new.cluster], new.summary))
}

/// Whether it is known by a path, which differs between the sides.
fn is_file(omission: &Omission) -> bool {
    matches!(
        omission.cause,
        Cause::Unrendered | Cause::Capability | Cause::Template | Cause::Broken | Cause::Unlisted
    ) || omission.location.file() == Some(&omission.subject)
}

/// The namespaces whose own labels, or those of whose pods, differ between the sides.
fn relabelled(old: &Cluster, new: &Cluster) -> BTreeSet<String> {
    let labels = |cluster: &Cluster| -> BTreeSet<_> {
        let pods = cluster.pods().map(|it| {
            (it.key.namespace.to_string(), it.shown().name.to_string(), format!("{:?}", it.labels))
        });
        pods.chain(
            cluster
                .namespaces()
                .map(|it| (it.name.to_string(), String::new(), format!("{:?}", it.labels))),
        )
        .collect()
    };
    labels(old).symmetric_difference(&labels(new)).map(|it| it.0.clone()).collect()
}

fn read(parts: &[&str], args: &Args, setup: &Setup) -> Result<Side> {
    let mut side = Side::default();
    for &part in parts {
        let (scheme, rest) = part.split_once(':').unwrap_or((part, ""));
        if scheme == "live" && (part == "live" || !Path::new(part).exists()) {
            let context =
                Some(rest.to_owned()).filter(|it| !it.is_empty()).or(args.context.clone());
            side.live.push(input::live(
                &Connection { kubeconfig: args.kubeconfig.clone(), context },
                setup,
            )?);
        } else if let Some(revision) =
            part.strip_prefix("git:").filter(|_| !Path::new(part).exists())
        {
            let (checkout, repository) = git::read(revision, &setup.options)?;
            side.checkouts.push(checkout);
            side.repositories.push(repository);
        } else {
            side.repositories.push(Repository::read(&[part.into()], &setup.options, None)?);
        }
    }
    Ok(side)
}

fn parts(side: &str) -> Vec<&str> {
    if Path::new(side).exists() { vec![side] } else { side.split(',').collect() }
}
