//! The chained CNI plugin, which this binary is when a runtime sets `CNI_COMMAND`.

use std::io::{self, Read};
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::{Value, json};
use weir_agent::cni::{self, PodName, Progress, Sandbox};
use weir_agent::control;

use crate::args::RUN_DIR;
use crate::output;

/// In order. Results have had one shape since the first.
const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
const NEWEST: &str = VERSIONS[VERSIONS.len() - 1];
const LONGEST_CONFIG: u64 = 4 << 20;
const TIMEOUT_SECONDS: f64 = 30.0;
/// Long enough for an agent's restart not to make its node unready.
const STATUS_PATIENCE: Duration = Duration::from_secs(5);

/// The specification's, up to 99.
#[derive(Clone, Copy)]
enum Code {
    IncompatibleVersion = 1,
    BadEnvironment = 4,
    Io = 5,
    Undecodable = 6,
    BadConfig = 7,
    TryAgainLater = 11,
    NotAvailable = 50,
    CannotGuard = 100,
}

type Outcome<T> = Result<T, (Code, String)>;

#[derive(Deserialize)]
struct PrevResult {
    interfaces: Option<Vec<Interface>>,
    ips: Option<Vec<Ip>>,
}

#[derive(Deserialize)]
struct Interface {
    name: String,
    sandbox: Option<String>,
}

#[derive(Deserialize)]
struct Ip {
    address: String,
    /// Some plugins write -1 for none.
    interface: Option<i64>,
}

pub fn run(command: &str) -> ExitCode {
    let config = read_config();
    let stated = config.as_ref().ok().and_then(|config| config["cniVersion"].as_str());
    let version = stated.unwrap_or(NEWEST).to_owned();
    let outcome = match command {
        "VERSION" => Ok(Some(json!({"cniVersion": version, "supportedVersions": VERSIONS}))),
        // All that weir knows of a container goes with its veth. To forget it sooner would leave the
        // veth to be told by its address, which may be listed by another pod.
        "DEL" | "GC" => Ok(None),
        "ADD" => config.and_then(|config| guard(&config, "0.3.0")).map(Some),
        "CHECK" => config.and_then(|config| guard(&config, "0.4.0")).map(|_| None),
        "STATUS" => config.and_then(|config| status(&config)).map(|()| None),
        _ => Err((Code::BadEnvironment, format!("CNI_COMMAND {command:?} is not known"))),
    };
    let (answer, exit) = match outcome {
        Ok(answer) => (answer, ExitCode::SUCCESS),
        Err((code, message)) => {
            let error = json!({"cniVersion": version, "code": code as u8, "msg": message});
            (Some(error), ExitCode::FAILURE)
        }
    };
    answer.map_or(Ok(()), |it| output::print_json(&it)).map_or(ExitCode::FAILURE, |()| exit)
}

fn read_config() -> Outcome<Value> {
    let mut bytes = Vec::new();
    let read = io::stdin().take(LONGEST_CONFIG + 1).read_to_end(&mut bytes);
    let length = read.map_err(|error| (Code::Io, format!("cannot read the config: {error}")))?;
    if length as u64 > LONGEST_CONFIG {
        return Err((Code::Undecodable, "the config is longer than 4 MiB".into()));
    }
    let config = serde_json::from_slice(&bytes).map(Value::Object);
    config.map_err(|error| (Code::Undecodable, format!("the config is no JSON object: {error}")))
}

/// The agent's folder, and how long to wait for it. The command exists from version `since` on.
fn settings(config: &Value, since: &str) -> Outcome<(PathBuf, Duration)> {
    let (version, usable) = (&config["cniVersion"], VERSIONS.iter().filter(|it| **it >= since));
    if !usable.clone().any(|it| version == it) {
        let usable = Vec::from_iter(usable.copied()).join(", ");
        let message = format!("cniVersion is {version}, and this command needs one of {usable}");
        return Err((Code::IncompatibleVersion, message));
    }
    let bad = |message: &str| (Code::BadConfig, message.to_owned());
    let run_dir = config.get("runDir").map_or(Some(RUN_DIR), Value::as_str);
    let run_dir = run_dir.filter(|dir| dir.starts_with('/'));
    let seconds = config.get("timeoutSeconds").map_or(Some(TIMEOUT_SECONDS), Value::as_f64);
    let seconds = seconds.filter(|seconds| (1.0..=3600.0).contains(seconds));
    Ok((
        run_dir.ok_or_else(|| bad("runDir must be an absolute path"))?.into(),
        Duration::from_secs_f64(
            seconds.ok_or_else(|| bad("timeoutSeconds must be a number from 1 to 3600"))?,
        ),
    ))
}

/// Gives `prevResult` once the pod's policy is in the kernel.
fn guard(config: &Value, since: &str) -> Outcome<Value> {
    let (run_dir, patience) = settings(config, since)?;
    let Some(mut result) = config["prevResult"].as_object().cloned() else {
        let cure = "list weir in `plugins` after the one that makes the pod's network";
        return Err((Code::BadConfig, format!("there is no prevResult; {cure}")));
    };
    let sandbox = sandbox(&config["prevResult"])?;
    let pod = sandbox.pod.as_ref().map(|pod| format!("{}/{}", pod.namespace, pod.name));
    let pod = pod.unwrap_or_default();
    match cni::guard(&run_dir, &sandbox, patience) {
        Progress::Ready => {
            result.entry("cniVersion").or_insert(config["cniVersion"].clone());
            Ok(result.into())
        }
        Progress::Waiting(cause) => Err((
            Code::TryAgainLater,
            format!("the policy of pod {pod} is not in the kernel after {patience:?}: {cause}"),
        )),
        Progress::Refused(cause) => {
            Err((Code::CannotGuard, format!("cannot enforce policy on pod {pod}: {cause}")))
        }
    }
}

fn sandbox(result: &Value) -> Outcome<Sandbox> {
    let undecodable = |error: String| (Code::Undecodable, format!("bad prevResult: {error}"));
    let result = PrevResult::deserialize(result).map_err(|it| undecodable(it.to_string()))?;
    let interfaces = result.interfaces.unwrap_or_default();
    let on_node = |it: &&Interface| it.sandbox.as_ref().is_none_or(String::is_empty);
    let is_the_pods = |ip: &&Ip| {
        let interface = ip.interface.and_then(|at| interfaces.get(usize::try_from(at).ok()?));
        interface.filter(on_node).is_none()
    };
    let address = |ip: &Ip| -> Outcome<IpAddr> {
        let range = ip.address.parse::<IpNet>();
        let range = range.map_err(|_| undecodable(format!("{:?} is no CIDR", ip.address)))?;
        Ok(range.addr().to_canonical())
    };
    let ips = result.ips.iter().flatten().filter(is_the_pods);
    let container = variable("CNI_CONTAINERID");
    if container.is_empty() {
        return Err((Code::BadEnvironment, "CNI_CONTAINERID is not set".into()));
    }
    Ok(Sandbox {
        container,
        pod: pod(&variable("CNI_ARGS"))?,
        addresses: ips.map(address).collect::<Outcome<_>>()?,
        interfaces: interfaces.iter().filter(on_node).map(|it| it.name.clone()).collect(),
    })
}

fn variable(name: &str) -> String {
    std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned()
}

fn pod(arguments: &str) -> Outcome<Option<PodName>> {
    let get = |key: &str| {
        let pairs = arguments.split(';').filter_map(|pair| pair.split_once('='));
        pairs.rev().find(|(it, value)| *it == key && !value.is_empty()).map(|(_, it)| it.into())
    };
    match (get("K8S_POD_NAMESPACE"), get("K8S_POD_NAME")) {
        (Some(namespace), Some(name)) => {
            Ok(Some(PodName { namespace, name, uid: get("K8S_POD_UID") }))
        }
        (None, None) => Ok(None),
        _ => Err((
            Code::BadEnvironment,
            "CNI_ARGS must have both K8S_POD_NAMESPACE and K8S_POD_NAME, or neither".into(),
        )),
    }
}

fn status(config: &Value) -> Outcome<()> {
    let (run_dir, patience) = settings(config, "1.1.0")?;
    let deadline = Instant::now() + patience.min(STATUS_PATIENCE);
    while !control::is_answering(&run_dir) {
        if Instant::now() > deadline {
            let message = format!("no weir agent answers in {}", run_dir.display());
            return Err((Code::NotAvailable, message));
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}
