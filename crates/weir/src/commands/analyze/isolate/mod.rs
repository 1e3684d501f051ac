//! `weir isolate`: least-privilege policies from the flows that must work.

mod flows;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use itertools::Itertools;
use weir_analysis::isolate::{ASSUMPTION, Demand, Doubt, Need, Plan, Recording, plan, prove};
use weir_analysis::reach::Filter;
use weir_input::Problem;
use weir_input::files::{self, Source};
use weir_model::complete::add_twins;
use weir_model::{Name, Verdict};

use super::{manifest, reach};
use crate::args::{self, Format, InputArgs, OutputArgs, ReadingArgs, SettingsArgs};
use crate::input::{self, Summary};
use crate::output::{self, count, problems, progress};

#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 if it printed proven policies, 1 if they are refuted or cannot be proven, and 2 on bad input."
)]
pub struct Args {
    /// A workload, or a namespace with all that is in it
    #[arg(required = true, value_name = "NS[/NAME]")]
    chosen: Vec<String>,

    /// Flows that must work, from `weir monitor -o json`, or - for standard input; repeatable
    #[arg(long, value_name = "FILE")]
    flows: Vec<PathBuf>,

    /// Treat the pods of a namespace that have the same value of this label as one; repeatable
    #[arg(long, value_name = "LABEL")]
    group_by: Vec<Name>,

    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    reading: ReadingArgs,
    #[command(flatten)]
    settings: SettingsArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if args.flows.iter().chain(&args.input.files).filter(|path| path.as_os_str() == "-").count() > 1
    {
        bail!("standard input can be read only once");
    }
    progress::stage("Reading the input");
    let input::Input { mut cluster, tests, mut summary, .. } =
        input::load(&args.input, &args.reading)?;
    let mut chosen = Filter::default();
    for name in &args.chosen {
        match args::workload(name) {
            Ok(key) => chosen.workloads.push(reach::find_workload(&cluster, &key)?),
            Err(_) if cluster.pods_in(name).next().is_some() => chosen.namespaces.push(name.into()),
            Err(_) => bail!(
                "the input has no pod in a namespace `{name}`; write NAMESPACE or NAMESPACE/NAME"
            ),
        }
    }
    // What a test expects to work in part is neither needed nor forbidden.
    let expected =
        tests.into_iter().flat_map(|test| test.flows).filter(|it| it.verdict != Verdict::Partial);
    let mut demands = Vec::from_iter(expected.map(|it| Demand {
        query: it.query,
        need: if it.verdict == Verdict::Allow { Need::Allowed } else { Need::Stopped },
        location: it.location,
    }));
    let sightings = flows::read(&args.flows)?;
    if demands.is_empty() && sightings.is_empty() {
        bail!("there are no flows to allow; add a FlowTest to the input, or give --flows");
    }
    let settings = args.settings.settings();
    let mut recording = Recording::of(&cluster, &settings, (&chosen, &args.group_by), sightings);
    demands.append(&mut recording.demands);
    add_twins(&mut cluster, demands.iter().map(|demand| &demand.query));

    summary.narrow(input::touches(&cluster, &chosen, demands.iter().map(|it| &it.query)));

    progress::stage("Writing policies");
    let plan = plan(&cluster, &settings, &chosen, &args.group_by, &demands)
        .map_err(|error| Problem::new(error.message).at(error.location))?;
    let text = match args.output.format {
        Format::Text => manifest::yaml(&plan.policies),
        Format::Json => {
            output::inert(&serde_json::to_string_pretty(
                &summary.beside(manifest::list(&plan.policies)),
            )?) + "\n"
        }
    };

    progress::stage("Proving them");
    // The proof is of the text, so that a slip in writing it cannot pass.
    let source = Source::new("<output>", text);
    let written = files::decode([&source], &args.input.namespace)?;
    let objections = prove(&cluster, &settings, &plan, written.objects, &demands);
    let failed = objections.iter().any(|objection| objection.fatal);
    for objection in objections {
        let problem = Problem::new(objection.message).at(objection.location);
        if objection.fatal { problems::report(&problem.into()) } else { problems::warn(&[problem]) }
    }
    if failed {
        return Ok(ExitCode::FAILURE);
    }
    if plan.assumes_dns {
        problems::caution(ASSUMPTION, "if it is elsewhere, add its Service and pods to the input");
    }
    let doubts = Vec::from_iter(recording.doubts.iter().chain(plan.doubts.values()));
    for Doubt { message, location } in &doubts {
        problems::report(
            &Problem::new(format!("not proven: {message}")).at(location.clone()).into(),
        );
    }
    if args.output.format == Format::Text {
        output::print(&heading(&plan, &recording, &demands, &summary))?;
    }
    output::print(&source.text)?;
    summary.warn();
    Ok(summary.exit(doubts.is_empty()))
}

/// Comments that say how far the policies are proven.
fn heading(plan: &Plan, recording: &Recording, demands: &[Demand], summary: &Summary) -> String {
    let (doubts, probes) = (plan.doubts.len() + recording.doubts.len(), recording.probes);
    let needing = |need| demands.iter().filter(move |demand| demand.need == need);
    // One line of a recording may make several demands.
    let recorded = needing(Need::NotStopped).map(|demand| &demand.location).dedup().count();
    let needed = count(needing(Need::Allowed).count() + recorded, "flow");
    let forbidden = needing(Need::Stopped).count();
    let mut text = match doubts {
        0 if !summary.is_complete() => "# Not proven: not all of the input was read.\n".into(),
        0 => format!(
            "# Proven: {needed} that must work, {forbidden} that must not, and no other connection but DNS.\n"
        ),
        _ => format!("# Not proven: these may stop {} that must work.\n", count(doubts, "flow")),
    };
    if plan.assumes_snat || recording.assumes_snat {
        text += "# This takes each node to SNAT to its own address, or to a tunnel's that flannel or Calico has noted on it.\n";
    }
    if probes > 0 {
        let probes = count(probes, "flow");
        text += &format!(
            "# Left out: {probes} from a pod's own node, such as probes, which need no rule.\n"
        );
    }
    text + &summary.comment("# ")
}
