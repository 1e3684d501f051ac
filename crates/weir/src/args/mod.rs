//! Flags that several commands share.

pub mod environment;
mod reading;

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use ipnet::IpNet;
use weir_agent::api::RUN_DIR;
use weir_input::PolicyKinds;
use weir_model::{Key, NodePortAddresses, Settings};

pub use self::reading::ReadingArgs;

// Where the objects come from.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Input")]
pub struct InputArgs {
    /// A YAML or JSON file, a folder, or - for standard input; repeatable [default: the live cluster]
    #[arg(short = 'f', long = "filename", value_name = "PATH")]
    pub files: Vec<PathBuf>,

    /// The namespace of objects that name none
    #[arg(short, long, value_name = "NS", default_value = "default")]
    pub namespace: String,

    /// The kubeconfig of the live cluster [default: as kubectl finds it]
    #[arg(long, value_name = "FILE", conflicts_with = "files")]
    pub kubeconfig: Option<PathBuf>,

    /// The kubeconfig context to use
    #[arg(long, value_name = "NAME", conflicts_with = "files")]
    pub context: Option<String>,

    /// Whose kinds of policy count: any of kubernetes, cilium and calico
    #[arg(long, value_name = "NAME[,NAME]", default_value_t)]
    pub policy_kinds: PolicyKinds,

    /// The cluster's name in the selectors of Cilium's policies
    #[arg(long, value_name = "NAME", default_value = "default")]
    pub cilium_cluster_name: String,
}

// The choices that change where a flow lands. The offline commands take them to answer as an agent
// with the same flags would.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Proxy settings")]
pub struct SettingsArgs {
    /// The source addresses that count as pods, besides the pods' own [default: the Nodes' podCIDRs]
    #[arg(long, value_name = "CIDR[,CIDR]", value_delimiter = ',', value_parser = cidr)]
    pub cluster_cidr: Vec<IpNet>,

    /// The node addresses that serve node ports; a family that the list omits keeps the default [default: all but loopback and link-local ones]
    #[arg(long, value_name = "primary|CIDR[,CIDR]")]
    nodeport_addresses: Vec<NodePortAddresses>,

    /// SNAT all traffic to cluster IPs, including pods' traffic
    // kube-proxy's users write `--masquerade-all=true`.
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_value_t = false, default_missing_value = "true", action = clap::ArgAction::Set)]
    #[arg(hide_default_value = true, hide_possible_values = true)]
    pub masquerade_all: bool,

    /// Where a redirect's toIP may point [default: nowhere, so toIP is refused]
    #[arg(long, value_name = "CIDR[,CIDR]", value_delimiter = ',', value_parser = cidr)]
    pub redirect_to_ip_range: Vec<IpNet>,

    /// Where a redirect's addressMatcher may point [default: anywhere]
    #[arg(long, value_name = "CIDR[,CIDR]", value_delimiter = ',', value_parser = cidr)]
    pub redirect_address_range: Vec<IpNet>,
}

impl SettingsArgs {
    pub fn settings(&self) -> Settings {
        Settings {
            cluster_cidrs: self.cluster_cidr.clone(),
            node_port_addresses: self
                .nodeport_addresses
                .iter()
                .cloned()
                .fold(NodePortAddresses::All, NodePortAddresses::and),
            masquerade_all: self.masquerade_all,
            redirect_to_ip_ranges: self.redirect_to_ip_range.clone(),
            redirect_address_ranges: self.redirect_address_range.clone(),
        }
    }
}

/// The parser of a flag that takes one of these words, for a type that is not the command line's own.
pub fn one_of<T: Copy + Send + Sync>(
    words: &'static [(&str, T)],
) -> impl TypedValueParser<Value = T> {
    let meaning = |text: String| words.iter().find(|it| it.0 == text).map(|it| it.1).ok_or(text);
    PossibleValuesParser::new(words.iter().map(|it| it.0)).try_map(meaning)
}

pub fn workload(text: &str) -> Result<Key, &'static str> {
    match text.parse() {
        Ok(weir_model::Source::Pod(key)) => Ok(key),
        _ => Err("write NAMESPACE/NAME"),
    }
}

pub fn cidr(text: &str) -> Result<IpNet, &'static str> {
    let range = text.trim().parse::<IpNet>();
    range.map(|range| range.trunc()).map_err(|_| "write a CIDR, such as 10.244.0.0/16")
}

#[derive(Args, Clone, Debug)]
pub struct RunDirArgs {
    /// The folder of the agent's control socket
    #[arg(long, value_name = "DIR", default_value = RUN_DIR)]
    pub run_dir: PathBuf,
}

#[derive(Args, Clone, Copy, Debug)]
pub struct OutputArgs {
    /// The output format
    #[arg(short = 'o', long = "output", value_enum, default_value_t = Format::Text)]
    pub format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
}
