//! Memory that another process changes at any time, seen only through atomics.
#![allow(unsafe_code)]

use memmap2::{MmapOptions, MmapRaw};
use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed};

pub struct SharedWords(MmapRaw);

impl SharedWords {
    /// The file must be unable to shrink, or our accesses could fault.
    pub fn map(file: &File, length: u64) -> io::Result<Self> {
        MmapOptions::new().len(length as usize).map_raw(file).map(Self)
    }

    /// Zeros that nobody else sees.
    pub fn unshared(length: u64) -> io::Result<Self> {
        MmapOptions::new().len(length as usize).map_anon().map(|memory| Self(memory.into()))
    }

    fn place<T>(&self, offset: u64) -> *mut T {
        let offset = offset as usize;
        assert!(offset.is_multiple_of(size_of::<T>()) && offset < self.0.len(), "offset outside the shared memory");
        self.0.as_mut_ptr().wrapping_add(offset).cast()
    }

    pub fn copy(&self, offset: u64, length: usize) -> Vec<u8> {
        let skipped = (offset % 8) as usize;
        let mut bytes = vec![0; (skipped + length).next_multiple_of(8)];
        for (word, at) in bytes.as_chunks_mut().0.iter_mut().zip((offset - offset % 8..).step_by(8)) {
            *word = self.u64(at).load(Relaxed).to_ne_bytes();
        }
        bytes.drain(..skipped);
        bytes.truncate(length);
        bytes
    }

    pub fn u8(&self, offset: u64) -> &AtomicU8 {
        // SAFETY: `place` checks bounds and alignment, and the mapping lives as long as `self`.
        unsafe { AtomicU8::from_ptr(self.place(offset)) }
    }

    pub fn u32(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: as above.
        unsafe { AtomicU32::from_ptr(self.place(offset)) }
    }

    pub fn u64(&self, offset: u64) -> &AtomicU64 {
        // SAFETY: as above.
        unsafe { AtomicU64::from_ptr(self.place(offset)) }
    }
}
