//! `weir doctor`: whether this node can run the agent, and beside what. It changes nothing.

mod cni;
mod finding;
mod neighbours;
mod network;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use serde_json::json;
use weir_agent::api::client;
use weir_ebpf::Probe;

use self::finding::{Finding, Status, error, ok, warning};
use super::state::StateArgs;
use crate::args::{Format, OutputArgs};
use crate::output::{self, BAD, DOUBTFUL, GOOD, Pen, clean, count};

#[derive(clap::Args)]
pub struct Args {
    /// The cgroup v2 folder that the agent would serve [default: the root of cgroup v2]
    #[arg(long, value_name = "DIR")]
    cgroup_root: Option<PathBuf>,

    /// The runtime's folder of CNI configs
    #[arg(long, value_name = "DIR", default_value = "/etc/cni/net.d")]
    cni_conf_dir: PathBuf,

    /// The runtime's folder of CNI plugins
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    cni_bin_dir: PathBuf,

    /// The pod CIDRs, for checking the node's netfilter rules while no agent runs
    #[arg(long, value_name = "CIDR[,CIDR]", value_delimiter = ',')]
    cluster_cidr: Vec<IpNet>,

    #[command(flatten)]
    state: StateArgs,

    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    ensure!(
        args.state.ovs()?.is_none(),
        "the ovs datapath lacks `weir doctor`; its agent checks the bridge itself"
    );
    let probes = weir_ebpf::probe(&args.state.pin_dir, args.cgroup_root.as_deref());
    let mut checks = Vec::from_iter(probes.into_iter().map(|it| (it.name, finding_of(it, args))));
    let run_dir = &args.state.run.run_dir;
    let reply = client::is_listening(run_dir).then(|| client::status(run_dir, false));
    let kinds = reply.as_ref().and_then(|it| Some(&it.as_ref().ok()?.policy_kinds[..]));
    let [proxies, engines] = neighbours::check(kinds);
    let [short_cut, masquerade] = match &reply {
        // An agent that has not listed the cluster has examined no device.
        Some(Ok(status)) if !status.datapath.devices.is_empty() => network::by_agent(status),
        _ => network::by_survey(&args.cluster_cidr, &args.cni_conf_dir),
    };
    checks.extend([
        ("forwarding", forwarding()),
        ("cni", cni::check(&args.cni_conf_dir, &args.cni_bin_dir)),
        ("proxies", proxies),
        ("policy-engines", engines),
        ("short-cut", short_cut),
        ("masquerade", masquerade),
        ("agent", agent(run_dir, reply)),
    ]);
    let number = |wanted| checks.iter().filter(|(_, (status, _))| *status == wanted).count();
    match args.output.format {
        Format::Json => {
            let each = checks.iter().map(|(name, (status, message))| {
                json!({"check": name, "status": status, "message": message})
            });
            output::print_json(&json!({"checks": Vec::from_iter(each)}))?;
        }
        Format::Text => {
            let pen = Pen::of(&std::io::stdout());
            let lines = checks.iter().map(|(name, (status, message))| {
                let status = match status {
                    Status::Ok => pen.paint(GOOD, "ok     "),
                    Status::Warning => pen.paint(DOUBTFUL, "warning"),
                    Status::Error => pen.paint(BAD, "error  "),
                };
                format!("{status}  {name:14}  {}\n", clean(message))
            });
            let errors = count(number(Status::Error), "error");
            let warnings = count(number(Status::Warning), "warning");
            output::print(&format!("{}\n{errors}, {warnings}\n", String::from_iter(lines)))?;
        }
    }
    Ok(ExitCode::from(u8::from(number(Status::Error) > 0)))
}

fn finding_of(Probe { name, outcome }: Probe, args: &Args) -> Finding {
    match (name, outcome, weir_ebpf::vacant_bpffs(&args.state.pin_dir)) {
        ("bpffs", Err(_), Some(at)) => {
            ok(format!("there is none, so weir will mount one at {}", at.display()))
        }
        ("cgroup", Ok(_), _) => cgroup(args.cgroup_root.as_deref()),
        (_, outcome, _) => outcome.map_or_else(|cause| error(anyhow::Error::new(cause)), ok),
    }
}

fn cgroup(chosen: Option<&Path>) -> Finding {
    let root = chosen.map(PathBuf::from).or_else(weir_ebpf::mounted_cgroup).unwrap_or_default();
    let mut children = fs::read_dir(&root).into_iter().flatten().flatten();
    match children.any(|child| child.file_name().to_string_lossy().starts_with("kube")) {
        true => ok(format!("{} is cgroup v2, and holds the kubelet's pods", root.display())),
        false => warning(format!(
            "{} is cgroup v2, but no kubelet has its pods there; in a container, mount the node's \
             /sys/fs/cgroup, or give --cgroup-root",
            root.display()
        )),
    }
}

fn forwarding() -> Finding {
    let switches = [("IPv4", "ipv4/ip_forward"), ("IPv6", "ipv6/conf/all/forwarding")];
    let is_on = |file| {
        fs::read_to_string(Path::new("/proc/sys/net").join(file)).is_ok_and(|it| it.trim() != "0")
    };
    let on = Vec::from_iter(switches.iter().filter(|(_, file)| is_on(file)).map(|(it, _)| *it));
    match on[..] {
        [] => warning("it is off, so the node cannot reach Services; set net.ipv4.ip_forward=1"),
        _ => ok(format!("it is on for {}", on.join(" and "))),
    }
}

fn agent(run_dir: &Path, reply: Option<Result<weir_agent::api::status::Status>>) -> Finding {
    let status = match reply {
        None => return ok(format!("none answers in {}", run_dir.display())),
        Some(Ok(status)) => status,
        Some(Err(cause)) => return error(cause),
    };
    match (status.ready, status.problems.first()) {
        (true, None) => ok("it runs, and is ready"),
        (false, None) => warning("it runs, and is not ready yet"),
        (_, Some(first)) => warning(format!(
            "`weir status` lists {}: {}",
            count(status.problems.len(), "problem"),
            first.message.replace('\n', "; ")
        )),
    }
}
