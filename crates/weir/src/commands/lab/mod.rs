//! `weir lab`: the input as a sealed cluster, and a command that runs in it.

mod files;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::builder::{PossibleValue, PossibleValuesParser};
use itertools::Itertools;
use weir_lab::{AgentCommand, Between, Host, Lab, Options, PodWiring, Preset, interrupt};
use weir_model::trace::resolve;
use weir_model::{Cluster, Name, NodePortAddresses, Protocol, Query, Source, Target};

use crate::args::{InputArgs, ReadingArgs, SettingsArgs, one_of};
use crate::input::Input;
use crate::output::{clean, count};

pub use files::Files;

const WIRINGS: &[(&str, PodWiring)] =
    &[("routed", PodWiring::Routed), ("bridge", PodWiring::Bridge { hairpin: true })];
const NODE_LINKS: &[(&str, Between)] =
    &[("direct", Between::Direct), ("vxlan", Between::Vxlan), ("tun", Between::Tun)];

#[derive(clap::Args)]
#[command(after_help = "Needs root. Exits as the command does, or with 2 on bad input.")]
pub struct Args {
    /// Who runs the command: NS/NAME, node:NAME or an IP address [default: the first node]
    #[arg(long = "as", value_name = "SOURCE")]
    source: Option<Source>,
    /// The node where outside traffic enters [default: the first]
    #[arg(long, value_name = "NODE")]
    via: Option<Name>,
    /// What to run [default: $SHELL]
    #[arg(last = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    reading: ReadingArgs,
    #[command(flatten)]
    lab: LabArgs,
    #[command(flatten)]
    settings: SettingsArgs,
}

// How the lab is built, for `weir test --packets` too.
#[derive(clap::Args)]
#[command(next_help_heading = "Lab")]
#[group(id = "lab")]
pub struct LabArgs {
    /// The datapath that the agents program
    #[arg(long, value_parser = ["ebpf", "ovs"], default_value = "ebpf")]
    datapath: String,
    /// Build the nodes as a real CNI, cloud or host sets them up
    #[arg(long, value_name = "NAME", value_parser = presets())]
    #[arg(conflicts_with_all = ["wiring", "between_nodes"])]
    network: Option<String>,
    /// How pods are joined to their node, under the ebpf datapath [default: routed]
    #[arg(long, value_parser = one_of(WIRINGS))]
    wiring: Option<PodWiring>,
    /// How pods' packets get from node to node
    #[arg(long, value_parser = one_of(NODE_LINKS), default_value = "direct")]
    between_nodes: Between,
    /// Whose TCP connections the agents translate at the socket
    #[arg(long, value_parser = ["all", "node", "off"], default_value = "all")]
    #[arg(default_value_if("datapath", "ovs", "off"))]
    socket_translation: String,
    /// Whether packets may skip the node's stack
    #[arg(long, value_parser = ["on", "off", "always"], default_value = "on")]
    #[arg(default_value_if("datapath", "ovs", "off"))]
    short_cut: String,
    /// Have the agents attach by clsact, as on a kernel without tcx
    #[arg(long, hide = true)]
    no_tcx: bool,
}

fn presets() -> PossibleValuesParser {
    PossibleValuesParser::new(
        Preset::ALL.iter().map(|it| PossibleValue::new(it.name).help(it.summary)),
    )
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (Input { cluster, summary, .. }, files) = Files::load(&args.input, &args.reading)?;
    // Both streams are the command's, so there is a summary only if it has something to tell.
    if !summary.left_out.is_empty() {
        eprint!("{}", summary.text());
    }
    let first_node = || cluster.nodes().next().map(|node| Source::Node(node.name.clone()));
    let source =
        args.source.clone().or_else(first_node).context("the input has no node and no pod")?;
    let flow = resolve(&cluster, &to_itself(&source, args.via.clone()))?;
    in_lab(cluster, &files, &args.lab, &args.settings, |lab| {
        let host = lab.client(&flow)?;
        let command = match args.command.split_first() {
            Some((program, arguments)) => {
                let mut command = host.command(program)?;
                command.args(arguments);
                command
            }
            None => shell(lab, &host, &source, files.took_stdin())?,
        };
        let status = interrupt::foreground(command)?;
        Ok(status.code().map_or_else(
            || killed_by(status.signal().unwrap_or(0)),
            |code| ExitCode::from(code as u8),
        ))
    })
    .map(|ended| ended.unwrap_or_else(|code| code))
}

/// A flow that is good for nothing but finding out where `source` is.
fn to_itself(source: &Source, via: Option<Name>) -> Query {
    let host = match source.clone() {
        Source::Pod(key) => weir_model::Host::Pod(key),
        Source::Node(name) => weir_model::Host::Node(name),
        Source::Address(address) => weir_model::Host::Address(address),
    };
    Query {
        from: source.clone(),
        to: Target { host, port: Some(1), protocol: Protocol::Tcp, portless: None },
        via,
    }
}

fn shell(
    lab: &Lab,
    host: &Host,
    source: &Source,
    took_stdin: bool,
) -> Result<std::process::Command> {
    let mut shell = host.command(std::env::var_os("SHELL").unwrap_or("/bin/sh".into()))?;
    if took_stdin {
        shell.stdin(
            File::open("/dev/tty")
                .context("there is no terminal for a shell; name a command after --")?,
        );
    }
    if took_stdin || io::stdin().is_terminal() {
        let cluster = lab.cluster();
        eprintln!(
            "You are {} ({}) among {}, {} and {}. Leave the shell to remove the lab.",
            clean(source),
            host.addresses.iter().join(", "),
            count(cluster.nodes().count(), "node"),
            count(cluster.pods().count(), "pod"),
            count(cluster.services().count(), "Service"),
        );
    }
    Ok(shell)
}

/// Runs `work` in a lab with its agents ready. After a signal, the inner error is the code to exit with.
pub fn in_lab<T>(
    cluster: Cluster,
    files: &Files,
    args: &LabArgs,
    settings: &SettingsArgs,
    work: impl FnOnce(&Lab) -> Result<T>,
) -> Result<Result<T, ExitCode>> {
    let preset = args.network.as_deref().and_then(Preset::named);
    let pods = match (args.datapath.as_str(), args.wiring) {
        ("ovs", _) if preset.is_some() => {
            bail!("--network is for the ebpf datapath; under ovs, pods are its bridge's ports")
        }
        ("ovs", None) => PodWiring::Ovs,
        ("ovs", Some(_)) => {
            bail!("--wiring is for the ebpf datapath; under ovs, pods are its bridge's ports")
        }
        (_, wiring) => wiring.unwrap_or(PodWiring::Routed),
    };
    let options = Options { preset, pods, between: args.between_nodes, ..Options::default() };
    interrupt::catch()?;
    let result = Lab::new(cluster, &options).and_then(|lab| {
        let paths = files.for_agents(&lab.dir())?;
        let command = AgentCommand::for_files(std::env::current_exe()?, &paths, &files.namespace)
            .with(["--short-cut", &args.short_cut])
            .with(["--socket-translation", &args.socket_translation])
            .with(args.no_tcx.then_some("--no-tcx"))
            .with(&files.policy_flags)
            .with(agent_flags(settings));
        lab.start_agents(&command)?;
        work(&lab)
    });
    interrupt::received().map_or(result.map(Ok), |signal| Ok(Err(killed_by(signal))))
}

/// As shells report it.
fn killed_by(signal: i32) -> ExitCode {
    ExitCode::from(128 + signal as u8)
}

fn agent_flags(settings: &SettingsArgs) -> Vec<String> {
    let mut flags = Vec::new();
    for (flag, ranges) in [
        ("--cluster-cidr", &settings.cluster_cidr),
        ("--redirect-to-ip-range", &settings.redirect_to_ip_range),
        ("--redirect-address-range", &settings.redirect_address_range),
    ] {
        if !ranges.is_empty() {
            flags.extend([flag.into(), ranges.iter().join(",")]);
        }
    }
    match &settings.settings().node_port_addresses {
        NodePortAddresses::All => {}
        NodePortAddresses::Primary => flags.push("--nodeport-addresses=primary".into()),
        NodePortAddresses::Within(ranges) => {
            flags.push(format!("--nodeport-addresses={}", ranges.iter().join(",")))
        }
    }
    flags.extend(settings.masquerade_all.then(|| "--masquerade-all".into()));
    flags
}
