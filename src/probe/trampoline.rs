//! A trampoline page: one copy of the probe text, filled in for the entry points of one module.

use super::hook::{Hook, Route};
use super::layout::{channel, state, trampoline};
use super::patch::Patch;
use super::shared_region::SharedRegion;
use crate::arch::PROBE_TEXT;
use crate::arch::detour::{self, JUMP_SIZE};
use crate::arch::relocation::{Declined, Move, Relocated};

/// What the probes of CPython's allocator are told. Other probes get the default.
#[derive(Clone, Copy, Default)]
pub struct PythonSettings {
    /// The largest request that the allocator does not pass on to `malloc`.
    pub largest_request: u64,
    /// The address of a word that is set when the interpreter starts to tear down.
    pub teardown_flag: Option<u64>,
}

pub struct TrampolinePage {
    pub address: u64,
    pub bytes: Vec<u8>,
    pub patches: Vec<Patch>,
    pub moves: Vec<Move>,
    pub declined: Vec<(Hook, Declined)>,
}

fn as_word(code: [u8; JUMP_SIZE]) -> u64 {
    let mut bytes = [0; 8];
    bytes[..JUMP_SIZE].copy_from_slice(&code);
    u64::from_le_bytes(bytes)
}

/// The patch that lets a page's probes read the whole filter of sampled addresses.
pub fn filter_mask(page: u64) -> Patch {
    // Only its length tells it from a jump.
    let length = if JUMP_SIZE == 4 { 3 } else { 4 };
    Patch { address: page + trampoline::FILTER_MASK, length, original: 0, planted: channel::FILTER_SIZE - 1 }
}

impl TrampolinePage {
    /// `hooks` must all be of different kinds.
    pub fn build(address: u64, region: SharedRegion, hooks: &[Hook], python: PythonSettings) -> Self {
        let mut this = Self { address, bytes: PROBE_TEXT.to_vec(), patches: vec![], moves: vec![], declined: vec![] };
        this.patches.push(filter_mask(address));
        for hook in hooks {
            if let Err(reason) = this.add(hook) {
                this.declined.push((hook.clone(), reason));
            }
        }
        this.put_words(trampoline::STATE, &[region.state]);
        this.put_words(trampoline::CHANNEL, &[region.channel()]);
        this.put_words(trampoline::ROWS, &[region.state + state::ROWS]);
        this.put_words(trampoline::FILTER, &[region.channel() + channel::FILTER]);
        this.put_words(trampoline::PYTHON_LIMIT, &[python.largest_request]);
        this.put_words(trampoline::TEARDOWN, &[python.teardown_flag.unwrap_or(address + trampoline::ZERO)]);
        let log: Vec<u64> =
            this.patches.iter().flat_map(|p| [p.address, p.length as u64, p.original, p.planted]).collect();
        this.put_words(trampoline::PATCHES, &log);
        this
    }

    fn add(&mut self, hook: &Hook) -> Result<(), Declined> {
        let entry = self.address + hook.kind.entry();
        let resume = self.address + hook.kind.resume();
        let mut patches = Vec::new();
        let Relocated { code, moves } = match &hook.route {
            Route::Pointer { slots, original } => {
                for &address in slots {
                    patches.push(Patch { address, length: 8, original: *original, planted: entry });
                }
                Relocated { code: detour::jump(resume, *original), moves: Vec::new() }
            }
            Route::Jump(detour) => {
                let relocated = detour.relocate(resume)?;
                let jump = detour.jump_to(entry).ok_or("there is no free address near it")?;
                let original = as_word(detour.original);
                patches.push(Patch { address: detour.at, length: JUMP_SIZE, original, planted: as_word(jump) });
                relocated
            }
        };
        if code.len() as u64 > trampoline::RESUME_SIZE
            || (self.patches.len() + patches.len()) as u64 > trampoline::PATCH_COUNT
        {
            return Err("its first instructions do not fit");
        }
        self.put(hook.kind.resume(), &code);
        for helper in &hook.helpers {
            self.put_words(helper.slot, &[helper.address]);
        }
        self.moves.extend(moves);
        self.patches.extend(patches);
        Ok(())
    }

    fn put(&mut self, offset: u64, bytes: &[u8]) {
        self.bytes[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn put_words(&mut self, offset: u64, values: &[u64]) {
        self.put(offset, &values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>());
    }
}
