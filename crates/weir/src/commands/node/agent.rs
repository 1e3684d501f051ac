//! `weir agent` and `weir cleanup`.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{ValueEnum, value_parser};
use itertools::Itertools;
use weir_agent::{Capacity, Config, PolicyOptions, ShortCut};
use weir_ebpf::{Clients, Ebpf, Limits, Options, PolicyMode};
use weir_input::{Feed, LiveOptions};
use weir_model::complete::Gaps;
use weir_model::{Name, NodePortAddresses};
use weir_ovs::Ovs;

use super::state::StateArgs;
use crate::args::{InputArgs, SettingsArgs, one_of};
use crate::output::logging::LogArgs;

const LARGEST_MAP: i64 = 1 << 26;
const POLICY_MODES: &[(&str, PolicyMode)] =
    &[("enforce", PolicyMode::Enforce), ("audit", PolicyMode::Audit), ("off", PolicyMode::Off)];
const SHORT_CUTS: &[(&str, ShortCut)] =
    &[("on", ShortCut::On), ("off", ShortCut::Off), ("always", ShortCut::Always)];

#[derive(clap::Args)]
pub struct Args {
    /// The name of this node [default: $NODE_NAME, else the host name]
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,

    /// Whose Service traffic weir translates; `pods` is for running beside kube-proxy
    #[arg(long, value_enum, default_value = "all")]
    services: Services,

    /// Network policy: `audit` lets every denial pass and reports it, and `off` is for running beside another engine
    #[arg(long, value_parser = one_of(POLICY_MODES), default_value = "enforce")]
    policy: PolicyMode,

    /// Whether to watch a live cluster's redirect policies
    #[arg(long, value_enum, default_value = "on", conflicts_with = "files")]
    redirects: Switch,

    /// The namespaces whose pods may spoof source addresses and send to the nodes' tunnels, as routers and VPNs do
    #[arg(long, value_name = "NS[,NS]", value_delimiter = ',')]
    allow_forged_sources: Vec<String>,

    /// Whose TCP connections are translated once, at the socket, rather than packet by packet
    #[arg(long, value_enum, default_value = "all")]
    #[arg(default_value_if("datapath", "ovs", "off"))]
    socket_translation: Sockets,

    /// Let flows skip the node's stack: `on` where that changes nothing but speed, and `always` past netfilter's rules too
    #[arg(long, value_parser = one_of(SHORT_CUTS), default_value = "on")]
    #[arg(default_value_if("datapath", "ovs", "off"))]
    short_cut: ShortCut,

    /// The cgroup v2 folder whose sockets this agent serves [default: the root of cgroup v2]
    #[arg(long, value_name = "DIR")]
    cgroup_root: Option<PathBuf>,

    /// Keep the CNI plugin chained in this folder of CNI configs; the runtime must have its binary
    #[arg(long, value_name = "DIR")]
    cni_conf_dir: Option<PathBuf>,

    #[command(flatten)]
    state: StateArgs,

    /// Where /healthz and /livez listen; empty for nowhere, which is the default with `--services pods` or `off`
    #[arg(long, value_name = "IP[:PORT]", default_value = "0.0.0.0:10256", value_parser = bind_address::<10256>)]
    #[arg(default_value_if("services", "pods", ""), default_value_if("services", "off", ""))]
    healthz_bind_address: BindAddress,

    /// Where /metrics listens; empty for nowhere, which is the default with `--services pods` or `off`
    #[arg(long, value_name = "IP[:PORT]", default_value = "127.0.0.1:10249", value_parser = bind_address::<10249>)]
    #[arg(default_value_if("services", "pods", ""), default_value_if("services", "off", ""))]
    metrics_bind_address: BindAddress,

    #[command(flatten)]
    log: LogArgs,

    /// Make up the addresses that the files lack, as the lab does
    #[arg(long, hide = true)]
    make_up: bool,

    /// Attach by clsact, as on a kernel without tcx
    #[arg(long, hide = true)]
    no_tcx: bool,

    #[command(flatten)]
    input: InputArgs,

    #[command(flatten)]
    settings: SettingsArgs,

    #[command(flatten)]
    limits: LimitArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Map sizes, which by default follow the node's memory")]
struct LimitArgs {
    /// The most connections to track [default: by the node's memory and the agent's memory limit]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(4..=LARGEST_MAP))]
    max_flows: Option<u32>,

    /// The most addresses and ports on which Services answer [default: by the node's memory]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=LARGEST_MAP))]
    max_frontends: Option<u32>,

    /// The most endpoints, counted once for each Service port [default: by the node's memory]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=LARGEST_MAP))]
    max_backends: Option<u32>,

    /// The most source ranges, counted once for each Service port
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=LARGEST_MAP))]
    max_ranges: Option<u32>,

    /// The most map entries that the policies of this node's pods may compile to
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=LARGEST_MAP))]
    max_policy_rules: Option<u32>,

    /// The most pod addresses and policy CIDRs [default: by the node's memory]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=LARGEST_MAP))]
    max_policy_peers: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Services {
    All,
    Pods,
    Off,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Sockets {
    All,
    Node,
    Off,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(Clone, Copy)]
struct BindAddress(Option<SocketAddr>);

fn bind_address<const PORT: u16>(text: &str) -> Result<BindAddress, String> {
    if text.is_empty() {
        return Ok(BindAddress(None));
    }
    let address =
        text.parse().or_else(|_| text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, PORT)));
    address
        .map(|address| BindAddress(Some(address)))
        .map_err(|_| format!("write an address, such as 0.0.0.0:{PORT} or [::]:{PORT}"))
}

impl Args {
    fn refuse_what_ovs_lacks(&self) -> Result<()> {
        let on_loopback = matches!(
            self.settings.settings().node_port_addresses,
            NodePortAddresses::Within(ranges) if ranges.iter().any(|it| it.addr().is_loopback())
        );
        let features = [
            (self.services == Services::Pods, "--services pods"),
            (self.services == Services::Off, "--services off"),
            (self.policy == PolicyMode::Audit, "--policy audit"),
            (self.socket_translation != Sockets::Off, "--socket-translation"),
            (self.short_cut != ShortCut::Off, "--short-cut"),
            (on_loopback, "loopback addresses in --nodeport-addresses"),
            (self.limits.max_flows.is_some(), "--max-flows"),
            (self.limits.max_frontends.is_some(), "--max-frontends"),
            (self.limits.max_backends.is_some(), "--max-backends"),
            (self.limits.max_ranges.is_some(), "--max-ranges"),
            (self.limits.max_policy_rules.is_some(), "--max-policy-rules"),
            (self.limits.max_policy_peers.is_some(), "--max-policy-peers"),
        ];
        let asked = features.iter().filter(|it| it.0).map(|it| it.1).join(", ");
        ensure!(
            asked.is_empty(),
            "the ovs datapath lacks {asked}; do without, or use --datapath ebpf"
        );
        Ok(())
    }

    fn node_name(&self) -> Result<Name> {
        let name = match self.node_name.clone().filter(|name| !name.is_empty()) {
            Some(name) => name,
            // The kubelet registers the host name in lower case.
            None => nix::unistd::gethostname()
                .context("cannot read the host name; give --node-name")?
                .to_string_lossy()
                .to_lowercase(),
        };
        Ok(name.trim().into())
    }

    fn feed(&self, node_name: &Name, is_restart: bool) -> Result<Feed> {
        if self.input.files.is_empty() {
            // Other Nodes matter only for their podCIDRs.
            let only_node = (!self.settings.cluster_cidr.is_empty()).then(|| node_name.clone());
            let (node, policy) = (Some(node_name.clone()), self.policy != PolicyMode::Off);
            return Ok(Feed::live(
                crate::input::connection(&self.input),
                LiveOptions {
                    only_node,
                    node,
                    policy,
                    kinds: self.input.policy_kinds,
                    without_redirects: self.redirects == Switch::Off,
                    is_restart,
                },
            )?);
        }
        let gaps = if self.make_up { Gaps::MakeUp } else { Gaps::Leave };
        Ok(Feed::files(&self.input.files, &self.input.namespace, gaps, self.input.policy_kinds)?)
    }

    fn ebpf(&self, memory_limit: Option<u64>) -> Options {
        let services = Clients {
            pods: self.services != Services::Off,
            others: self.services == Services::All,
        };
        // A lab's nodes share one machine.
        let usual =
            if self.make_up { Limits::for_memory(0) } else { Limits::for_this_node(memory_limit) };
        Options {
            pin_dir: self.state.pin_dir.clone(),
            cgroup_root: self.cgroup_root.clone(),
            services,
            sockets: Clients {
                pods: services.pods && self.socket_translation == Sockets::All,
                others: services.others && self.socket_translation != Sockets::Off,
            },
            policy_mode: self.policy,
            tcx: !self.no_tcx,
            limits: Limits {
                flows: self.limits.max_flows.unwrap_or(usual.flows),
                frontends: self.limits.max_frontends.unwrap_or(usual.frontends),
                backends: self.limits.max_backends.unwrap_or(usual.backends),
                ranges: self.limits.max_ranges.unwrap_or(usual.ranges),
                policy_rules: self.limits.max_policy_rules.unwrap_or(usual.policy_rules),
                policy_peers: self.limits.max_policy_peers.unwrap_or(usual.policy_peers),
            },
        }
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    args.log.around(|| serve(args))
}

fn serve(args: &Args) -> Result<ExitCode> {
    let (ovs, memory_limit) = (args.state.ovs()?, weir_agent::memory_limit());
    let ebpf = args.ebpf(memory_limit);
    let config = Config {
        node_name: args.node_name()?,
        settings: args.settings.settings(),
        policy: (args.policy != PolicyMode::Off).then(|| PolicyOptions {
            forging_namespaces: args
                .allow_forged_sources
                .iter()
                .map(|name| name.trim().into())
                .collect(),
            capacity: Capacity {
                rules: ebpf.limits.policy_rules as usize,
                cidrs: ebpf.limits.policy_peers as usize,
            },
            ..PolicyOptions::default()
        }),
        policy_kinds: args.input.policy_kinds,
        cluster_name: args.input.cilium_cluster_name.as_str().into(),
        short_cut: args.short_cut,
        run_dir: args.state.run.run_dir.clone(),
        cgroup_root: args.cgroup_root.clone().or_else(weir_ebpf::mounted_cgroup),
        cni_conf_dir: args.cni_conf_dir.clone(),
        healthz: args.healthz_bind_address.0,
        metrics: args.metrics_bind_address.0,
        health_ports: args.services == Services::All,
        memory_limit,
    };
    // Under Open vSwitch it assumes a restart, since asking the bridge would be slow.
    let is_restart =
        ovs.is_some() || ebpf.pin_dir.read_dir().is_ok_and(|mut it| it.next().is_some());
    let feed = || args.feed(&config.node_name, is_restart);
    match ovs {
        Some(options) => {
            args.refuse_what_ovs_lacks()?;
            let options = weir_ovs::Options { cgroup_root: config.cgroup_root.clone(), ..options };
            weir_agent::run(&config, feed, || Ovs::open(options))?;
        }
        None => {
            if let Some(at) = weir_ebpf::mount_bpffs(&ebpf.pin_dir)? {
                tracing::info!(
                    "mounted a bpffs at {}; in a container, the datapath will end with it",
                    at.display()
                );
            }
            weir_agent::run(&config, feed, || Ok(Ebpf::load(ebpf)?))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
