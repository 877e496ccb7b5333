//! What a borrowed thread needs besides its general registers, and the signal frame that takes it back to its work.
//!
//! Arm has no jump that leaves every register as it was, so the way back is `rt_sigreturn`. And any system call
//! clears the scalable vector registers, which a thread may be in the middle of using.

use super::register_sets::{self, SCALABLE_VECTORS, STREAMING_VECTORS, VECTORS};
use super::signal_frames::VECTOR_RECORD;
use super::thread_registers::ThreadRegisters;
use super::unwinding::SIGNAL_FRAME_REGISTERS;
use crate::remote::memory::word;
use nix::unistd::Pid;

/// In a signal frame: the flags of the alternate stack, the signal mask, and the records of further registers.
const STACK_FLAGS: usize = 128 + 24;
pub(super) const SIGNAL_MASK: usize = 128 + 40;
const RECORDS: usize = SIGNAL_FRAME_REGISTERS + 280;
const ROOM_FOR_RECORDS: usize = 4096;

/// As ptrace has them: 32 registers, and then two status words and padding.
const VECTOR_BYTES: usize = 32 * 16;
const HEADER_SIZE: usize = 16;
const SCALABLE_MAGIC: u64 = 0x5356_4501;

pub struct OtherRegisters {
    vectors: Vec<u8>,
    /// With ptrace's header, if they are in use.
    scalable: Option<Vec<u8>>,
    signal_mask: u64,
}

impl OtherRegisters {
    /// The error says why this thread cannot be borrowed now.
    pub fn read(tid: Pid) -> Result<Self, &'static str> {
        const GONE: &str = "its registers cannot be read";
        let if_in_use = |set| {
            let header = register_sets::read(tid, set, HEADER_SIZE).ok()?;
            let (size, flags) = (word(&header, 0) as u32, word(&header, 8) >> 32);
            (flags & 1 == 1).then_some(size as usize)
        };
        let scalable = match (if_in_use(STREAMING_VECTORS), if_in_use(SCALABLE_VECTORS)) {
            (None, None) => None,
            (None, Some(size)) if size + VECTOR_BYTES + 2 * HEADER_SIZE <= ROOM_FOR_RECORDS => {
                Some(register_sets::read(tid, SCALABLE_VECTORS, size).map_err(|_| GONE)?)
            }
            _ => return Err("it keeps using vector registers that cannot be saved"),
        };
        let vectors = register_sets::read(tid, VECTORS, VECTOR_BYTES + 16).map_err(|_| GONE)?;
        Ok(Self { vectors, scalable, signal_mask: register_sets::signal_mask(tid).map_err(|_| GONE)? })
    }

    /// Puts back what system calls have cleared.
    pub fn write(&self, tid: Pid) -> nix::Result<()> {
        self.scalable.as_ref().map_or(Ok(()), |scalable| register_sets::write(tid, SCALABLE_VECTORS, scalable))
    }

    /// What `rt_sigreturn` expects at the stack pointer. Its length is a multiple of 16.
    pub(super) fn signal_frame(&self, general: &ThreadRegisters) -> Vec<u8> {
        let mut frame = vec![0; RECORDS];
        let mut put = |at: usize, bytes: &[u8]| frame[at..][..bytes.len()].copy_from_slice(bytes);
        // The kernel passes over invalid flags, and so leaves the thread's alternate stack as it is.
        put(STACK_FLAGS, &[0x7f]);
        put(SIGNAL_MASK, &self.signal_mask.to_le_bytes());
        put(SIGNAL_FRAME_REGISTERS, &general.for_core().to_bytes());

        frame.extend(VECTOR_RECORD.to_le_bytes());
        frame.extend(word(&self.vectors, VECTOR_BYTES as u64).to_le_bytes());
        frame.extend(self.vectors.iter().take(VECTOR_BYTES));
        if let Some(scalable) = &self.scalable {
            // Only the header differs from ptrace's. The status words at the end do no harm.
            let vector_length = word(scalable, 8) & 0xffff;
            frame.extend(((scalable.len() as u64) << 32 | SCALABLE_MAGIC).to_le_bytes());
            frame.extend(vector_length.to_le_bytes());
            frame.extend(scalable.iter().skip(HEADER_SIZE));
        }
        // An empty record ends the list.
        frame.resize(frame.len().next_multiple_of(16) + 16, 0);
        frame
    }
}
