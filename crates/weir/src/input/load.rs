//! From flags to a cluster.

use anyhow::Result;
use weir_input::cluster::{self, Connection};
use weir_input::files::Manifests;
use weir_input::repository::{Decoder, Reading, Repository};
use weir_input::{Errors, Problem};
use weir_model::complete::{Gaps, complete};
use weir_model::{Cluster, Declaration, FlowTest};

use super::setup::Setup;
use super::summary::Summary;
use crate::args::{InputArgs, ReadingArgs};
use crate::output::problems;

/// The input of a command: a cluster, and its FlowTests.
pub struct Input {
    /// From files, it is completed with made-up nodes and addresses.
    pub cluster: Cluster,
    pub tests: Vec<FlowTest>,
    pub declarations: Vec<Declaration>,
    pub warnings: Vec<Problem>,
    pub summary: Summary,
    /// What an agent must be given in place of the files, if it cannot read those.
    pub json: Option<Vec<String>>,
}

impl Input {
    pub fn of_files(reading: Reading, setup: &Setup) -> Self {
        Self::of(reading, false, setup)
    }

    pub fn of_cluster(reading: Reading, setup: &Setup) -> Self {
        Self::of(reading, true, setup)
    }

    fn of(reading: Reading, is_live: bool, setup: &Setup) -> Self {
        let summary = Summary::of(&reading, is_live, setup);
        let Manifests { mut objects, workloads, tests, declarations, warnings, .. } =
            reading.manifests;
        objects.retain(|object| setup.kinds.admits(object.kind()));
        let mut cluster = match is_live {
            // Its own controllers have been at work: what it lacks, the nodes lack too.
            true => objects.into_iter().collect(),
            false => complete(objects, workloads, Gaps::MakeUp),
        };
        cluster.set_name(setup.cluster_name.as_str().into(), &mut Default::default());
        Self { cluster, tests, declarations, warnings, summary, json: reading.json }
    }
}

/// Warnings go to standard error.
pub fn load(args: &InputArgs, reading: &ReadingArgs) -> Result<Input> {
    load_with(args, &Setup::of(args, reading)?)
}

pub fn load_with(args: &InputArgs, setup: &Setup) -> Result<Input> {
    let input = if args.files.is_empty() {
        Input::of_cluster(live(&connection(args), setup)?, setup)
    } else {
        let repository = Repository::read(&args.files, &setup.options, None)?;
        let decoder = open(&repository, setup)?;
        let reading = decoder.decode(&decoder.overlays.choose(&setup.overlays)?)?;
        refuse_empty(&reading, "the input")?;
        Input::of_files(reading, setup)
    };
    problems::warn(&input.warnings);
    Ok(input)
}

pub fn open<'a>(repository: &'a Repository, setup: &'a Setup) -> Result<Decoder<'a>, Problem> {
    let decoder = Decoder::new([repository], &setup.options);
    match setup.overlays.iter().find(|name| !decoder.overlays.has(name)) {
        Some(name) => {
            let problem = Problem::new(format!("the input has no overlay `{name}`"));
            Err(problem.help("`weir check --list-overlays` lists them"))
        }
        None => Ok(decoder),
    }
}

/// An answer about nothing would pass for a good one, as when a renderer before a pipe has failed.
pub fn refuse_empty(reading: &Reading, what: &str) -> Result<(), Errors> {
    if reading.manifests.count > 0 {
        return Ok(());
    }
    let causes = reading.manifests.left_out.iter().take(20).map(|it| it.problem());
    let help = "check the path, and that what renders the manifests has not failed";
    Err(Errors(
        causes.chain([Problem::new(format!("{what} holds no object")).help(help)]).collect(),
    ))
}

pub fn live(connection: &Connection, setup: &Setup) -> Result<Reading> {
    let mut reading = Reading::default();
    let read = &mut reading.manifests;
    (read.objects, read.warnings) = cluster::snapshot(connection, setup.kinds)?;
    (read.count, read.left_out) = (read.objects.len(), cluster::left_out(connection, setup.kinds)?);
    Ok(reading)
}

pub fn connection(args: &InputArgs) -> Connection {
    Connection { kubeconfig: args.kubeconfig.clone(), context: args.context.clone() }
}
