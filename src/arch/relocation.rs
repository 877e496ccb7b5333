//! What comes of moving a function's first instructions.

/// Why an entry point is left alone.
pub type Declined = &'static str;

pub struct Relocated {
    pub code: Vec<u8>,
    pub moves: Vec<Move>,
}

/// A thread that stands between two displaced instructions must go on at the same place in their copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub from: u64,
    pub to: u64,
}
