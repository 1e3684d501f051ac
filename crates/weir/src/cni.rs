//! The chained CNI plugin, which this binary is when a runtime sets `CNI_COMMAND`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use weir_agent::cni::call::{Code, Outcome, read_config, sandbox, settings};
use weir_agent::cni::{self, Progress, VERSIONS};
use weir_agent::control;

use crate::output;

const NEWEST: &str = VERSIONS[VERSIONS.len() - 1];
/// Long enough for an agent's restart not to make its node unready.
const STATUS_PATIENCE: Duration = Duration::from_secs(5);

pub fn run(command: &str) -> ExitCode {
    let config = read_config(std::io::stdin());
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

/// Gives `prevResult` once the pod's policy is in the kernel.
fn guard(config: &Value, since: &str) -> Outcome<Value> {
    let (run_dir, patience) = settings(config, since)?;
    let Some(mut result) = config["prevResult"].as_object().cloned() else {
        let cure = "list weir in `plugins` after the one that makes the pod's network";
        return Err((Code::BadConfig, format!("there is no prevResult; {cure}")));
    };
    let sandbox =
        sandbox(&config["prevResult"], variable("CNI_CONTAINERID"), &variable("CNI_ARGS"))?;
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

fn variable(name: &str) -> String {
    std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned()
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
