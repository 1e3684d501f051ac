//! Reads the cluster that a command is about.

use anyhow::Result;
use weir_input::cluster::{self, Connection};
use weir_input::files;
use weir_model::complete::{Gaps, complete};
use weir_model::{Cluster, Declaration, FlowTest};

use crate::args::InputArgs;
use crate::output::problems;

/// The input of a command: a cluster, and its FlowTests.
pub struct Input {
    /// From files, it is completed with made-up nodes and addresses.
    pub cluster: Cluster,
    pub tests: Vec<FlowTest>,
}

/// Warnings go to standard error.
pub fn load(args: &InputArgs) -> Result<Input> {
    if args.files.is_empty() {
        let (objects, warnings) = cluster::snapshot(&connection(args))?;
        problems::warn(&warnings);
        // Its own controllers have been at work: what it lacks, the nodes lack too.
        return Ok(Input {
            cluster: named(objects.into_iter().collect(), &args.cilium_cluster_name),
            tests: Vec::new(),
        });
    }
    let manifests = files::read(&args.files, &args.namespace)?;
    problems::warn(&manifests.warnings);
    let cluster = named(
        complete(manifests.objects, manifests.workloads, Gaps::MakeUp),
        &args.cilium_cluster_name,
    );
    Ok(Input { cluster, tests: manifests.tests })
}

/// The cluster, what its objects declare, and the texts that its places point into.
pub fn load_with_sources(
    args: &InputArgs,
) -> Result<(Cluster, Vec<Declaration>, Vec<files::Source>)> {
    if args.files.is_empty() {
        let cluster = load(args)?.cluster;
        let client =
            cluster::BlockingClient::new(&connection(args)).map_err(weir_input::Errors::from)?;
        let (declarations, warnings) = client.declarations();
        problems::warn(&warnings);
        return Ok((cluster, declarations, Vec::new()));
    }
    let sources = files::sources(&args.files)?;
    let manifests = files::decode(&sources, &args.namespace)?;
    problems::warn(&manifests.warnings);
    Ok((
        named(
            complete(manifests.objects, manifests.workloads, Gaps::MakeUp),
            &args.cilium_cluster_name,
        ),
        manifests.declarations,
        sources,
    ))
}

pub fn named(mut cluster: Cluster, name: &str) -> Cluster {
    cluster.set_name(name.into(), &mut Default::default());
    cluster
}

pub fn connection(args: &InputArgs) -> Connection {
    Connection { kubeconfig: args.kubeconfig.clone(), context: args.context.clone() }
}
