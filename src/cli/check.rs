//! `memattach check`, and the budgets that `run` takes too.

use super::terminal::{self, Stream};
use super::{captures, values};
use crate::analysis::budget::{self, Analyses};
use crate::analysis::{FindingKind, Selection};
use crate::recording::Recording;
use crate::report::outcomes::{self, Format};
use anyhow::Result;
use std::path::PathBuf;
use std::process::ExitCode;

const EXCEEDED: u8 = 3;
const USUAL_INCREASE: f64 = 0.1;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  memattach check capture --max-peak 2GiB --fail-on growth\n  memattach check new --baseline old --max-increase 10%",
    mut_group("Budgets", |group| group.required(true))
)]
pub struct Arguments {
    /// A capture's folder or recording file, or PyTorch's snapshot
    #[arg(value_name = "DIR", required = true)]
    captures: Vec<PathBuf>,
    /// How to say it
    #[arg(short, long, value_enum, default_value_t)]
    format: Format,
    #[command(flatten)]
    budgets: Budgets,
}

#[derive(clap::Args)]
#[command(
    next_help_heading = "Budgets (exit status 3 if one is exceeded)",
    group = clap::ArgGroup::new("sizes").args(["max_peak", "max_growth", "baseline"]).multiple(true)
)]
pub struct Budgets {
    /// The highest RSS of any one process: 512M, 2GiB, 1.5g
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_peak: Option<u64>,
    /// How far its RSS may rise; for `run`, in the second half of its life
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_growth: Option<u64>,
    /// The most that any one process allocates on one GPU
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    max_cuda_peak: Option<u64>,
    /// Kinds of finding that must not occur
    #[arg(long, value_name = "KIND", value_enum, value_delimiter = ',')]
    fail_on: Vec<FindingKind>,
    /// A capture whose peaks to compare with
    #[arg(long, value_name = "DIR")]
    baseline: Option<PathBuf>,
    /// How far above the baseline's a peak may be [default: 10%]
    #[arg(long, value_name = "PERCENT", value_parser = values::percent, requires = "baseline")]
    max_increase: Option<f64>,
    /// Hold the sections or tests with this name to --max-peak, --max-growth and --baseline, each from its own start
    #[arg(long, value_name = "NAME", requires = "sizes", conflicts_with_all = ["fail_on", "max_cuda_peak"])]
    section: Option<String>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    arguments.budgets.judge(&read_whole(&arguments.captures)?, arguments.format, Stream::Output)
}

/// Unlike a report, a check must not go on without a rank that cannot be read.
fn read_whole(paths: &[PathBuf]) -> Result<Recording> {
    captures::find(paths)?.iter().map(|file| crate::import::read(file)).collect()
}

impl Budgets {
    pub fn are_given(&self) -> bool {
        self.max_peak.or(self.max_growth).or(self.max_cuda_peak).is_some()
            || !self.fail_on.is_empty()
            || self.baseline.is_some()
    }

    pub fn judge(&self, recording: &Recording, format: Format, stream: Stream) -> Result<ExitCode> {
        let baseline = self.baseline.clone().map(|path| read_whole(&[path])).transpose()?;
        let devices_of = |recording: &Recording| recording.on_devices(None).map(|(view, _)| view);
        let baseline_devices = baseline.as_ref().and_then(devices_of);
        let baseline = baseline.as_ref().map(|host| Analyses::new(host, baseline_devices.as_ref()));
        let devices = devices_of(recording);
        let capture = Analyses::new(recording, devices.as_ref());
        let budgets = budget::Budgets {
            peak: self.max_peak,
            growth: self.max_growth,
            cuda_peak: self.max_cuda_peak,
            kinds: &self.fail_on,
            baseline: baseline.as_ref().map(|baseline| (baseline, self.max_increase.unwrap_or(USUAL_INCREASE))),
            section: self.section.as_deref(),
        };
        let outcomes = budgets.check(&capture);
        stream.print(outcomes::render(&outcomes, format, &terminal::options_for(stream, Selection::LIVE)))?;
        if outcomes.iter().any(|outcome| outcome.is_kept() == Some(false)) {
            Ok(EXCEEDED.into())
        } else if outcomes.iter().any(|outcome| outcome.is_kept().is_none()) {
            Ok(ExitCode::FAILURE)
        } else {
            Ok(ExitCode::SUCCESS)
        }
    }
}
