//! One thread's registers, as a core stores them.

use super::{Architecture, ThreadState, aarch64, x86_64};
use crate::remote::memory::word;
use object::elf::{self, NoteType};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CoreRegisters {
    X86_64(x86_64::core_notes::Words),
    Aarch64 { words: aarch64::core_notes::Words, thread_pointer: u64 },
}

impl CoreRegisters {
    /// Reads the registers at the start of `bytes`, as a core's `NT_PRSTATUS` note has them. `None` if it is too short.
    pub fn parse(architecture: Architecture, bytes: &[u8]) -> Option<Self> {
        Some(match architecture {
            Architecture::X86_64 => Self::X86_64(x86_64::core_notes::parse(bytes)?),
            Architecture::Aarch64 => Self::Aarch64 { words: aarch64::core_notes::parse(bytes)?, thread_pointer: 0 },
        })
    }

    /// Takes in a note of the name `LINUX` that follows the thread's `NT_PRSTATUS`.
    pub fn add_note(&mut self, kind: NoteType, body: &[u8]) {
        if let (Self::Aarch64 { thread_pointer, .. }, elf::NT_ARM_TLS) = (self, kind) {
            *thread_pointer = word(body, 0);
        }
    }

    /// What belongs into `NT_PRSTATUS`.
    pub fn to_bytes(self) -> Vec<u8> {
        let words = match &self {
            Self::X86_64(words) => &words[..],
            Self::Aarch64 { words, .. } => words,
        };
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    /// The note of the name `LINUX` that has the rest.
    pub fn further_note(self) -> Option<(NoteType, [u8; 8])> {
        match self {
            Self::X86_64(_) => None,
            Self::Aarch64 { thread_pointer, .. } => Some((elf::NT_ARM_TLS, thread_pointer.to_le_bytes())),
        }
    }

    pub fn state(self) -> ThreadState {
        match self {
            Self::X86_64(words) => x86_64::core_notes::state(&words),
            Self::Aarch64 { words, thread_pointer } => aarch64::core_notes::state(&words, thread_pointer),
        }
    }
}
