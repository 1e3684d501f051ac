//! Which checks run, and which findings fail the command.

use anyhow::Result;
use weir_analysis::check::{Check, DnsServer, Options, Severity};
use weir_input::{Config, Problem};
use weir_model::Located;

use crate::args::one_of;

const LEVELS: &[(&str, Option<Severity>)] = &[
    ("error", Some(Severity::Error)),
    ("warning", Some(Severity::Warning)),
    ("note", Some(Severity::Note)),
    ("never", None),
];

#[derive(clap::Args)]
pub struct SelectionArgs {
    /// Checks to switch off, by the name in a finding's brackets
    #[arg(long, value_name = "CHECK[,CHECK]", value_delimiter = ',', value_parser = check)]
    disable: Vec<Check>,

    /// The least severity that makes the exit code 1 [default: warning]
    #[arg(long, value_name = "SEVERITY", value_parser = one_of(LEVELS))]
    fail_on: Option<std::option::Option<Severity>>,

    /// The cluster's DNS, as a Service or an address [default: the usual ones]
    #[arg(long, value_name = "NS/NAME|IP")]
    cluster_dns: Option<DnsServer>,
}

/// The flags, with what `.weir.yaml` adds to them.
pub struct Selection {
    pub disabled: Vec<Check>,
    pub fail_on: Option<Severity>,
    pub options: Options,
}

impl SelectionArgs {
    pub fn with(&self, config: &Config) -> Result<Selection> {
        let disabled = config.disable.iter().map(|it| setting(it, check));
        let disabled =
            disabled.chain(self.disable.iter().copied().map(Ok)).collect::<Result<_, _>>()?;
        let level = |text: &str| {
            let found = LEVELS.iter().find(|it| it.0.eq_ignore_ascii_case(text));
            found.map(|it| it.1).ok_or("write error, warning, note or never")
        };
        let fail_on = config.fail_on.as_ref().map(|it| setting(it, level)).transpose()?;
        let dns = config.cluster_dns.as_ref().map(|it| setting(it, str::parse)).transpose()?;
        Ok(Selection {
            disabled,
            fail_on: self.fail_on.or(fail_on).unwrap_or(Some(Severity::Warning)),
            options: Options { dns: self.cluster_dns.clone().or(dns) },
        })
    }
}

fn setting<T, E: ToString>(
    text: &Located<String>,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<T, Problem> {
    parse(text.value.trim()).map_err(|help| {
        let problem = Problem::new(format!("`{}` cannot be used here", text.value));
        problem.at(text.location.clone()).help(help.to_string())
    })
}

fn check(name: &str) -> Result<Check, &'static str> {
    let found = Check::ALL.iter().find(|it| it.name() == name);
    found.copied().ok_or("use the name that stands in a finding's brackets")
}
