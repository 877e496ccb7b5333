//! What is missing or doubtful in a recording. Code looks at a warning's kind, and only people read its text.

/// A warning gets a kind of its own when some code must tell it from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WarningKind {
    Other,
    /// The core that `inspect` was asked to save is incomplete.
    CoreIncomplete,
    /// The file is cut off or damaged, and was read up to there.
    FileDamaged,
    /// A process's recording has no end.
    Unfinished,
    /// The file holds things that this build does not know.
    NewerFile,
    /// memattach made a record that does not fit the others.
    RecordLost,
    /// This is one stretch of a longer recording.
    Excerpt,
    /// This is one section of it.
    SectionExcerpt,
    /// PyTorch's snapshot has no events, or has lost its first ones.
    NoTrace,
    WrappedTrace,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    pub kind: WarningKind,
    pub text: String,
}

impl Warning {
    pub fn new(kind: WarningKind, text: impl Into<String>) -> Self {
        Self { kind, text: text.into() }
    }
}

impl From<String> for Warning {
    fn from(text: String) -> Self {
        Self::new(WarningKind::Other, text)
    }
}

impl From<&str> for Warning {
    fn from(text: &str) -> Self {
        Self::new(WarningKind::Other, text)
    }
}

/// Each warning once, in the order in which they came.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Warnings(Vec<Warning>);

impl Warnings {
    pub fn push(&mut self, warning: impl Into<Warning>) {
        let warning = warning.into();
        if !self.0.contains(&warning) {
            self.0.push(warning);
        }
    }

    pub fn has(&self, kind: WarningKind) -> bool {
        self.0.iter().any(|warning| warning.kind == kind)
    }

    /// Their texts.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &String> + Clone {
        self.0.iter().map(|warning| &warning.text)
    }

    pub fn typed(&self) -> &[Warning] {
        &self.0
    }
}

impl<W: Into<Warning>> Extend<W> for Warnings {
    fn extend<I: IntoIterator<Item = W>>(&mut self, warnings: I) {
        for warning in warnings {
            self.push(warning);
        }
    }
}
