//! The flags with which the offline commands read a repository.

use std::path::PathBuf;

use clap::Args;

// How the files are read. Each list adds to that of `.weir.yaml`.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Repositories")]
pub struct ReadingArgs {
    /// Of overlays that define the same objects, the one to read: its folder, or the end of that path
    #[arg(long, value_name = "FOLDER[,FOLDER]", value_delimiter = ',')]
    pub overlay: Vec<String>,

    /// A file of values for Helm charts; repeatable
    #[arg(long, value_name = "FILE")]
    pub values: Vec<PathBuf>,

    /// A value for Helm charts, as Helm takes it; repeatable
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,

    /// The cluster's custom APIs, for the .Capabilities of Helm charts, such as cilium.io/v2
    #[arg(long, value_name = "VERSION[,VERSION]")]
    pub api_versions: Vec<String>,

    /// The name of a chart's release [default: Helm's, which is release-name]
    #[arg(long, value_name = "NAME")]
    pub release_name: Option<String>,

    /// The value of a variable that the manifests write as ${NAME}; repeatable
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = assignment)]
    pub variables: Vec<(String, String)>,

    /// Let kustomize and Helm fetch remote bases, helmCharts and the dependencies of charts
    #[arg(long)]
    pub fetch: bool,

    /// Let kustomize and Helm run plugins
    #[arg(long)]
    pub enable_plugins: bool,

    /// Files and folders not to read, as a line of .gitignore names them; repeatable
    #[arg(long, value_name = "PATTERN")]
    pub exclude: Vec<String>,

    /// Trust the answer although this is left out: a cause, a kind, Kind/NS/NAME, a path, or all
    #[arg(long, value_name = "WHAT[,WHAT]", value_delimiter = ',')]
    pub accept: Vec<String>,

    /// The file of settings [default: the nearest .weir.yaml at or above the input, or else the current folder]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    let is_name =
        |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
    let (name, value) =
        text.split_once('=').filter(|it| is_name(it.0)).ok_or("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}
