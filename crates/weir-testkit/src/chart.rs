//! Gives the guest the rights that the Helm chart gives the agent.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::{ApiServer, documents};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/chart");

impl ApiServer {
    /// Exactly those rights, in the place of any that it had. `values` are as for `helm --set`.
    pub fn grant_as_chart(&self, values: &str) -> Result<()> {
        let mut helm = Command::new("helm");
        helm.args(["template", "weir", CHART, "--show-only", "templates/rbac.yaml", "--set"]);
        helm.arg(format!("apiServer.host=api.example,{values}").trim_end_matches(','))
            .env("KUBECONFIG", "/dev/null");
        let output = helm.output().context("cannot run helm; `./dev test` installs it")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        for mut object in documents(&String::from_utf8(output.stdout)?)? {
            if object["kind"] == "ClusterRoleBinding" {
                object["subjects"] = json!([{"kind": "User", "name": "guest"}]);
            }
            if object["kind"] != "ServiceAccount" {
                self.apply(&object)?;
            }
        }
        Ok(())
    }
}
