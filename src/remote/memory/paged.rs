//! A cache for reads all over the place, which keeps the pages that they touch.

use super::Memory;
use super::snapshot::Snapshot;
use crate::arch::PageSize;
use std::cell::RefCell;

/// What `Paged` reads at once. It lies inside one page on any machine, so it can be read whole or not at all.
const CACHED_PAGE: u64 = PageSize::SMALLEST.bytes();
const CACHED_PAGES: usize = 2048;

pub struct Paged<M> {
    pub memory: M,
    pages: RefCell<Vec<Snapshot>>,
}

impl<M: Memory> Paged<M> {
    pub fn new(memory: M) -> Self {
        Self::keeping(CACHED_PAGES, memory)
    }

    pub fn keeping(pages: usize, memory: M) -> Self {
        Self { memory, pages: RefCell::new(vec![Snapshot { start: u64::MAX, bytes: Vec::new() }; pages]) }
    }

    pub fn forget(&self) {
        for page in self.pages.borrow_mut().iter_mut() {
            page.start = u64::MAX;
        }
    }
}

impl<M: Memory> Memory for Paged<M> {
    fn read_some(&self, at: u64, into: &mut [u8]) -> usize {
        if at % CACHED_PAGE + into.len() as u64 > CACHED_PAGE {
            return self.memory.read_some(at, into);
        }
        let mut pages = self.pages.borrow_mut();
        let index = (at / CACHED_PAGE) as usize % pages.len();
        let page = &mut pages[index];
        if page.start != at - at % CACHED_PAGE {
            page.start = at - at % CACHED_PAGE;
            page.bytes.resize(CACHED_PAGE as usize, 0);
            let read = self.memory.read_some(page.start, &mut page.bytes);
            page.bytes.truncate(read);
        }
        page.read_some(at, into)
    }
}
