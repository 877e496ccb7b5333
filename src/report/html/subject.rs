//! What the page is about at one time, and the links that lead to a part of it.

use crate::analysis::{Analysis, Finding, View};
use crate::recording::DeviceIndex;
use crate::report::escape::markup;
use clap::ValueEnum;

/// Processes are numbered as in the host's recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Job,
    Process(usize),
    Gpu(usize, DeviceIndex),
}

impl Subject {
    /// Its name in the page's address.
    pub fn key(self) -> String {
        match self {
            Self::Job => "job".into(),
            Self::Process(number) => format!("process{number}"),
            Self::Gpu(number, index) => format!("process{number}-cuda{index}"),
        }
    }

    pub fn process(self) -> Option<usize> {
        match self {
            Self::Job => None,
            Self::Process(number) | Self::Gpu(number, _) => Some(number),
        }
    }

    pub fn device(self) -> Option<DeviceIndex> {
        if let Self::Gpu(_, index) = self { Some(index) } else { None }
    }

    /// The memory that one of this subject's findings is about.
    pub fn of_finding(self, finding: &Finding) -> Self {
        let process = self.process().unwrap_or(finding.process);
        finding.device.or(self.device()).map_or(Self::Process(process), |index| Self::Gpu(process, index))
    }
}

/// One subject, with all that its parts of the page are made from.
pub struct Scope<'a> {
    pub subject: Subject,
    /// Of this subject alone.
    pub analysis: &'a Analysis<'a>,
    /// Of all processes, which alone can tell their roles.
    pub whole: &'a Analysis<'a>,
    /// Those that the page has.
    pub subjects: &'a [Subject],
}

impl Scope<'_> {
    /// Leads to the element `part` of a subject, with these choices. It is only text if the page lacks that subject.
    pub fn link(&self, subject: Subject, part: &str, choices: &[(&str, &str)], text: &str) -> String {
        if !self.subjects.contains(&subject) {
            return markup(text);
        }
        let encoded = |value: &str| -> String {
            let one =
                |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).into() } else { format!("%{byte:02x}") };
            value.bytes().map(one).collect()
        };
        let choices: String = choices.iter().map(|(name, value)| format!("&amp;{name}={}", encoded(value))).collect();
        format!("<a href=\"#subject={}&amp;at={part}{choices}\">{}</a>", subject.key(), markup(text))
    }
}

pub fn view_name(view: View) -> String {
    view.to_possible_value().map_or(String::new(), |value| value.get_name().into())
}
