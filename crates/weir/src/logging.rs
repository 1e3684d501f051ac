//! The log of a command that runs for long, on standard error.

use std::process::ExitCode;

use anyhow::Result;
use clap::ValueEnum;

use crate::output::Pen;

#[derive(clap::Args)]
pub struct LogArgs {
    /// The form of the log; `json` is one object on each line
    #[arg(long, value_enum, default_value = "text")]
    log_format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl LogArgs {
    pub fn around(&self, work: impl FnOnce() -> Result<ExitCode>) -> Result<ExitCode> {
        let log = tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_target(false)
            // It would panic in saying that the log's reader has gone.
            .log_internal_errors(false);
        if self.log_format == Format::Text {
            log.with_ansi(Pen::of(&std::io::stderr()).colour).init();
            return work();
        }
        log.json().flatten_event(true).init();
        // The last line is the one that a collector can least afford to lose.
        work().or_else(|error| {
            tracing::error!("{error:#}");
            Ok(ExitCode::from(crate::BAD_INPUT))
        })
    }
}
