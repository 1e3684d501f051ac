//! `weir monitor`.

use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde_json::json;
use weir_agent::api::client;
use weir_agent::api::monitor::{End, Filter, FlowEvent, Line, Skipped, VERDICTS};

use crate::args::{Format, OutputArgs, RunDirArgs};
use crate::output::{self, BAD, DIM, DOUBTFUL, GOOD, Pen, clean};

#[derive(clap::Args)]
pub struct Args {
    /// Only flows from or to these pods or workloads
    #[arg(long, value_name = "[NS/]NAME", value_delimiter = ',')]
    pod: Vec<String>,

    /// Only flows from or to the pods and Services of these namespaces
    #[arg(short, long, value_name = "NS", value_delimiter = ',')]
    namespace: Vec<String>,

    /// Only these verdicts
    #[arg(long, value_delimiter = ',', value_parser = VERDICTS)]
    verdict: Vec<String>,

    #[command(flatten)]
    run: RunDirArgs,

    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let filter = Filter {
        pods: args.pod.clone(),
        namespaces: args.namespace.clone(),
        verdicts: args.verdict.clone(),
    };
    let mut agent = BufReader::new(client::monitor(&args.run.run_dir, filter)?);
    let pen = Pen::of(&io::stdout());
    loop {
        let mut line = String::new();
        agent.read_line(&mut line).context("cannot hear the agent")?;
        if !line.ends_with('\n') {
            bail!("the agent has stopped");
        }
        let line = serde_json::from_str(&line).context("the agent is of another release")?;
        output::print(&match (line, args.output.format) {
            (Line::Refused(why), _) => bail!(clean(why)),
            (Line::Watching(node), _) => {
                let note = format!("Watching new flows on {}. Ctrl-C ends it.\n", clean(node));
                let _ = io::Write::write_all(&mut io::stderr(), note.as_bytes());
                String::new()
            }
            (Line::FlowEvent(it), Format::Json) => {
                output::inert(&serde_json::to_string(&it)?) + "\n"
            }
            (Line::FlowEvent(it), Format::Text) => describe(&it, pen),
            (Line::Skipped(it), Format::Json) => format!("{}\n", json!({"skipped": it})),
            (Line::Skipped(Skipped { kernel, agent }), Format::Text) => {
                let text = format!("skipped: {kernel} in the kernel, {agent} in the agent");
                pen.paint(DOUBTFUL, text) + "\n"
            }
        })?;
        if !wait(&agent)? {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

/// Until the agent has more to say, or (`false`) nobody reads standard output any more.
fn wait(agent: &BufReader<UnixStream>) -> Result<bool> {
    let (out, socket) = (io::stdout(), agent.get_ref().as_fd());
    let timeout = if agent.buffer().is_empty() { PollTimeout::NONE } else { PollTimeout::ZERO };
    // A closed pipe shows without being asked for.
    let mut both =
        [PollFd::new(out.as_fd(), PollFlags::empty()), PollFd::new(socket, PollFlags::POLLIN)];
    loop {
        match poll(&mut both, timeout) {
            Err(Errno::EINTR) => {}
            polled => return Ok(polled.map(|_| both[0].any() == Some(false))?),
        }
    }
}

fn describe(seen: &FlowEvent, pen: Pen) -> String {
    let name = |end: &End| match (&end.pod, &end.node) {
        (Some(pod), _) => Some(pod.clone()),
        (_, node) => node.as_ref().map(|node| format!("node:{node}")),
    };
    let target = |name: Option<String>, end: &End| match (name, end.port) {
        (Some(name), Some(port)) => format!("{name}:{port}"),
        (None, Some(port)) => SocketAddr::new(end.ip, port).to_string(),
        (name, None) => name.unwrap_or(end.ip.to_string()),
    };
    let service = seen.service.as_ref().map(|service| format!("svc:{service}"));
    let mut path = vec![name(&seen.from).unwrap_or(seen.from.ip.to_string())];
    path.extend(match (seen.orig_dst, service) {
        (Some(orig_dst), service) => vec![
            service.map_or(orig_dst.to_string(), |it| format!("{it}:{}", orig_dst.port())),
            target(name(&seen.to), &seen.to),
        ],
        (None, service) => vec![target(service.or(name(&seen.to)), &seen.to)],
    });
    // As `weir explain` takes it.
    let message = seen.icmp.as_ref().map_or(String::new(), |icmp| match icmp.code {
        0 => format!(":{}", icmp.icmp_type),
        code => format!(":{}.{code}", icmp.icmp_type),
    });
    let style = match seen.verdict.as_str() {
        "allow" => GOOD,
        "drop" | "reject" => BAD,
        _ => DOUBTFUL,
    };
    let why = match (&seen.reason, &seen.message) {
        (Some(reason), Some(message)) => format!("  {reason}: {message}"),
        (Some(reason), None) => format!("  {reason}"),
        (None, _) => String::new(),
    };
    format!(
        "{} {} {}\n",
        pen.paint(DIM, seen.time.split('T').next_back().unwrap_or_default()),
        pen.paint(style, format!("{:11}", seen.verdict)),
        clean(format!("{}{message}/{}{why}", path.join(" → "), seen.protocol)),
    )
}
