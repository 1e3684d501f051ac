//! Reads the two sides.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use weir_input::cluster::{self, Connection};
use weir_input::files::{self, Source};
use weir_model::complete::{Gaps, complete};
use weir_model::{Cluster, Object};

use super::args::Args;
use super::git;
use crate::output::{problems, progress};

pub fn load(args: &Args) -> Result<[Cluster; 2]> {
    let sides = [parts(&args.old), parts(&args.new)];
    let paths =
        sides.iter().flatten().map(Path::new).chain(args.files.iter().map(PathBuf::as_path));
    if paths.filter(|&path| path == "-").count() > 1 {
        bail!("standard input can be read only once");
    }
    let shared = files::sources(&args.files)?;
    let mut warned = Vec::new();
    let mut load = |parts: &[&str], stage| -> Result<Cluster> {
        progress::stage(stage);
        // Decoding looks beside a file to tell a chart's template, so checkouts must outlive it.
        let (mut sources, mut checkouts) = (Vec::<Source>::new(), Vec::new());
        let (mut objects, mut warnings) = (None::<Vec<Object>>, Vec::new());
        for &part in parts {
            let (scheme, rest) = part.split_once(':').unwrap_or((part, ""));
            if scheme == "live" && (part == "live" || !Path::new(part).exists()) {
                let context =
                    Some(rest.to_owned()).filter(|it| !it.is_empty()).or(args.context.clone());
                let (found, problems) = cluster::snapshot(&Connection {
                    kubeconfig: args.kubeconfig.clone(),
                    context,
                })?;
                objects.get_or_insert_default().extend(found);
                warnings.extend(problems);
            } else if let Some(revision) =
                part.strip_prefix("git:").filter(|_| !Path::new(part).exists())
            {
                let (checkout, found) = git::sources(revision)?;
                checkouts.push(checkout);
                sources.extend(found);
            } else {
                sources.extend(files::sources(&[part.into()])?);
            }
        }
        let manifests = files::decode(shared.iter().chain(&sources), &args.namespace)?;
        warnings.extend(manifests.warnings);
        warnings.retain(|warning| !warned.contains(warning));
        problems::warn(&warnings);
        warned = warnings;
        let cluster = match objects {
            Some(objects) if shared.is_empty() && sources.is_empty() => {
                objects.into_iter().collect()
            }
            objects => {
                let objects = objects.into_iter().flatten().chain(manifests.objects);
                complete(objects.collect(), manifests.workloads, Gaps::MakeUp)
            }
        };
        Ok(crate::input::named(cluster, &args.cilium_cluster_name))
    };
    Ok([load(&sides[0], "Reading the old side")?, load(&sides[1], "Reading the new side")?])
}

fn parts(side: &str) -> Vec<&str> {
    if Path::new(side).exists() { vec![side] } else { side.split(',').collect() }
}
