//! The sentences that all formats share. They are made from the analysis's data, and no code reads them again.

pub mod account;
pub mod budgets;
pub mod cgroup;
pub mod comparison;
pub mod dismissals;
pub mod findings;
mod gpu;
mod holders;
mod leaks;
mod lines;
pub mod names;
pub mod overview;
mod processes;
mod remedies;
pub mod retained;
pub mod sections;
pub mod tables;
pub mod training;
pub mod verdict;
pub mod warnings;

/// The words for one finding.
struct Wording {
    /// The verdict, should the finding come first. Only those that `Finding::can_lead` need one.
    headline: Option<String>,
    message: String,
    advice: String,
    facts: Vec<String>,
}

impl Wording {
    fn new(message: String, advice: impl Into<String>) -> Self {
        Self { headline: None, message, advice: advice.into(), facts: Vec::new() }
    }

    fn with_headline(self, headline: String) -> Self {
        Self { headline: Some(headline), ..self }
    }
}
