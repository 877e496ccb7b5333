//! The plain data that every processor's folder takes or returns.

/// The state that a signal has interrupted.
pub struct SignalFrame {
    pub sp: u64,
    pub pc: u64,
    /// Where `pc` is stored.
    pub pc_slot: u64,
}

/// A system call that a thread was seen to wait in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wait {
    pub number: i64,
    pub arguments: [u64; 6],
    pub sp: u64,
    pub pc: u64,
    /// How often the thread had gone to sleep by then.
    pub sleeps: Option<u32>,
    /// Whether that was at the last look, right before the stop.
    pub is_current: bool,
}

/// How to send a stopped thread into the bootstrap's code.
pub struct BootstrapEntry<Registers> {
    /// To be written at the new stack pointer, before the registers are set.
    pub stack: Vec<u8>,
    pub registers: Registers,
    /// Where the first call's number belongs. Until it is written there, the thread skips all calls.
    pub first_call_at: u64,
}

/// One more system call, with the same number as the one that was cut short.
pub struct FurtherCall {
    pub arguments: [u64; 6],
    /// How many bytes it is to move.
    pub length: u64,
}

/// What the instruction that set off a watchpoint has written.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// It writes the constant 1, as only the making of an object does.
    Initialises,
    Sets(u32),
    Adds(i32),
    /// A vector store with a mask, as in `memset`. On some processors it traps even if the mask leaves the word out.
    Masked,
    Unknown,
}

/// A word on a line of a file in `/proc/PID`.
pub struct ProcessLine {
    pub file: &'static str,
    pub key: &'static str,
    pub word: &'static str,
}
