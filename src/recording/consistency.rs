//! The checks that every record passes before it joins a recording, so that readers of a recording need none.

/// The record refers to something that no earlier one has defined, or holds an impossible number.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("its parts do not fit each other")]
pub struct Inconsistent;

/// 35 years. Arithmetic on times below this cannot overflow.
pub(super) const MOST_MS: u64 = 1 << 40;

pub(super) fn require(holds: bool) -> Result<(), Inconsistent> {
    if holds { Ok(()) } else { Err(Inconsistent) }
}
