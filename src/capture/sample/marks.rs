//! Reads what a program says when a section begins or ends.
//!
//! The Python package calls `a64l` with one of these, and gets a number back, or 0 if nobody listens:
//!
//! | Text | Means | Answer |
//! |---|---|---|
//! | `[memattach]+LIMIT NAME` | A section begins. `LIMIT` is its smallest budget in bytes, or 0. | Its number |
//! | `[memattach]-NUMBER` | That section ends. | 1 |
//! | `[memattach]?` | Is this process recorded? | 1 |
//!
//! pytest sets the variable `PYTEST_CURRENT_TEST` to `NAME (PHASE)`, and removes it after each test.

use crate::probe::ProbeKind;
use crate::remote::Memory;

/// A longer name is cut.
const LONGEST_TEXT: usize = 1024;

#[derive(Debug, PartialEq, Eq)]
pub enum Mark {
    Begin {
        name: String,
        limit: Option<u64>,
    },
    End(u32),
    Question,
    /// The last phase of a test ends, and perhaps another begins.
    Test(Option<TestPhase>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct TestPhase {
    pub name: String,
    /// As opposed to its setup and teardown.
    pub is_call: bool,
}

impl Mark {
    /// From the first two arguments of a probed call.
    pub fn read(memory: &impl Memory, kind: ProbeKind, first: u64, second: u64) -> Option<Self> {
        let text_at = |address| {
            let bytes = memory.read_up_to(address, LONGEST_TEXT);
            String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
        };
        let text = text_at(first);
        match (kind, text.strip_prefix("PYTEST_CURRENT_TEST")) {
            (ProbeKind::A64l, _) => Self::of_package(text.strip_prefix("[memattach]")?),
            (ProbeKind::Setenv, Some("")) => Some(Self::of_test(&text_at(second))),
            (ProbeKind::Putenv, Some(rest)) => Some(Self::of_test(rest.strip_prefix('=')?)),
            (ProbeKind::Unsetenv, Some("")) => Some(Self::Test(None)),
            _ => None,
        }
    }

    fn of_package(text: &str) -> Option<Self> {
        match text.split_at_checked(1)? {
            ("+", rest) => {
                let (limit, name) = rest.split_once(' ')?;
                Some(Self::Begin { name: name.into(), limit: Some(limit.parse().ok()?).filter(|&limit| limit > 0) })
            }
            ("-", number) => Some(Self::End(number.parse().ok()?)),
            ("?", _) => Some(Self::Question),
            _ => None,
        }
    }

    fn of_test(value: &str) -> Self {
        let name = value.strip_suffix(" (call)");
        Self::Test(Some(TestPhase { name: name.unwrap_or(value).into(), is_call: name.is_some() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::memory::Snapshot;
    use proptest::prelude::*;

    fn read(kind: ProbeKind, text: &[u8]) -> Option<Mark> {
        Mark::read(&Snapshot { start: 8, bytes: text.to_vec() }, kind, 8, 28)
    }

    #[test]
    fn only_pytests_own_variable_is_a_mark() {
        let phase = |name: &str, is_call| Some(Mark::Test(Some(TestPhase { name: name.into(), is_call })));
        assert_eq!(read(ProbeKind::Setenv, b"PYTEST_CURRENT_TEST\0a[x y] (call)\0"), phase("a[x y]", true));
        assert_eq!(read(ProbeKind::Putenv, b"PYTEST_CURRENT_TEST=a (setup)\0"), phase("a (setup)", false));
        assert_eq!(read(ProbeKind::Unsetenv, b"PYTEST_CURRENT_TESTS\0"), None);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_text_gives_a_bounded_name(start in "[-+?]?[0-9]{0,22} ?", rest in prop::collection::vec(any::<u8>(), 0..2000)) {
            if let Some(Mark::Begin { name, .. }) = read(ProbeKind::A64l, &[b"[memattach]", start.as_bytes(), &rest].concat()) {
                prop_assert!(name.chars().count() < LONGEST_TEXT && !name.contains('\0'));
            }
        }
    }
}
