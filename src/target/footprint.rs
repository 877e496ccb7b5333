//! Which pages of an address space take memory, at one moment.

use super::maps::{self, Mapping};
use super::ranges::Ranges;
use super::residency::{Page, Pagemap};
use super::{PAGE, Process};
use std::io;

/// The page map is read in steps of this much address space.
const STEP: u64 = 256 << 20;
const MOST_READ_AGAIN: u64 = 4 << 30;

#[derive(Default)]
pub struct Footprint {
    pub mappings: Vec<Mapping>,
    pub present: Ranges,
    /// The part of `present` that no file or shared memory stands behind.
    pub anonymous: Ranges,
    pub swapped: Ranges,
    /// The process's own pages, and its share of those that others map too. A core does not tell.
    pub share: Option<u64>,
}

/// A mapping's figures in `/proc/PID/smaps`, in bytes.
#[derive(Default)]
struct Figures {
    rss: u64,
    pss: u64,
    swap: u64,
}

/// A mapping's pages that are present, anonymous and swapped.
type Pages = [Ranges; 3];

impl Footprint {
    pub fn of(process: &Process) -> io::Result<Self> {
        let (pagemap, listed) = (Pagemap::open(process)?, parse(&std::fs::read(process.path("smaps"))?));
        if listed.is_empty() {
            return Err(io::Error::other("it has exited"));
        }
        let mut footprint = Self { share: Some(listed.iter().map(|(_, it)| it.pss).sum()), ..Self::default() };
        let mut surveyed = Vec::new();
        for (mapping, figures) in listed {
            let read = |doubts| pages_of(process, &pagemap, &mapping, doubts);
            let mut pages = if figures.rss + figures.swap > 0 { read(false)? } else { Pages::default() };
            // Only where the kernel counts fewer pages than are present can some be its zero page.
            if pages[0].total() > figures.rss && mapping.is_anonymous() {
                pages = read(true)?;
            }
            surveyed.push((mapping, pages));
        }
        for (mapping, pages) in brought_up_to_date(process, &pagemap, surveyed) {
            let Self { mappings, present, anonymous, swapped, .. } = &mut footprint;
            mappings.push(mapping);
            for (all, new) in [present, anonymous, swapped].into_iter().zip(pages) {
                new.iter().for_each(|run| all.push(run));
            }
        }
        Ok(footprint)
    }
}

fn pages_of(process: &Process, pagemap: &Pagemap, mapping: &Mapping, doubts: bool) -> io::Result<Pages> {
    let mut sets = Pages::default();
    for start in mapping.range.clone().step_by(STEP as usize) {
        pagemap.visit(process, start..mapping.range.end.min(start + STEP), doubts, |page, state| {
            let belongs =
                [matches!(state, Page::Named | Page::Anonymous), state == Page::Anonymous, state == Page::Swapped];
            sets.iter_mut().zip(belongs).filter(|(_, is)| *is).for_each(|(set, _)| set.push(page..page + PAGE));
        })?;
    }
    Ok(sets)
}

/// Reads again the mappings that have changed meanwhile, as those of large temporaries do, if that is quick.
fn brought_up_to_date(process: &Process, pagemap: &Pagemap, mut old: Vec<(Mapping, Pages)>) -> Vec<(Mapping, Pages)> {
    let now = process.mappings().unwrap_or_default();
    let place = |mapping: &Mapping| {
        let index = old.binary_search_by_key(&mapping.range.start, |(it, _)| it.range.start).ok();
        index.filter(|&index| old[index].0.range == mapping.range && old[index].0.inode == mapping.inode)
    };
    let places: Vec<Option<usize>> = now.iter().map(place).collect();
    let changed = || now.iter().zip(&places).filter(|(_, place)| place.is_none()).map(|(mapping, _)| mapping);
    let is_quick = changed().map(|it| it.range.end - it.range.start).sum::<u64>() <= MOST_READ_AGAIN;
    let is_whole = !now.is_empty() && now.is_sorted_by(|a, b| a.range.end <= b.range.start);
    let read =
        || changed().map(|it| pages_of(process, pagemap, it, it.is_anonymous()).ok()).collect::<Option<Vec<_>>>();
    let Some(mut new) = (is_quick && is_whole).then(read).flatten().map(Vec::into_iter) else { return old };
    let pages =
        |place: Option<usize>| place.map_or_else(|| new.next(), |index| Some(std::mem::take(&mut old[index].1)));
    now.into_iter().zip(places.into_iter().filter_map(pages)).collect()
}

fn parse(smaps: &[u8]) -> Vec<(Mapping, Figures)> {
    let mut found: Vec<(Mapping, Figures)> = Vec::new();
    for line in smaps.split(|&byte| byte == b'\n') {
        if !line.first().is_some_and(u8::is_ascii_uppercase) {
            // A mapping that grew between two reads of the file is listed again.
            let end = found.last().map_or(0, |(last, _)| last.range.end);
            let mapping = maps::parse_line(line)
                .map(|it| Mapping { range: it.range.start.max(end)..it.range.end.max(end), ..it });
            found.extend(mapping.map(|mapping| (mapping, Figures::default())));
        } else if let Some(((key, bytes), (_, figures))) = kibibytes(line).zip(found.last_mut()) {
            match key {
                "Rss" => figures.rss = bytes,
                "Pss" => figures.pss = bytes,
                "Swap" => figures.swap = bytes,
                _ => {}
            }
        }
    }
    found.retain(|(mapping, _)| !mapping.range.is_empty());
    found
}

/// The key and the bytes of a line such as `Rss:   12 kB`.
fn kibibytes(line: &[u8]) -> Option<(&str, u64)> {
    let (key, value) = std::str::from_utf8(line).ok()?.split_once(':')?;
    Some((key, value.trim().strip_suffix(" kB")?.parse::<u64>().ok()?.min(1 << 44) << 10))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_text_gives_mappings_in_order(text in "(([0-9a-f]{1,2}-[0-9a-f]{1,2} rw-p 0 0:0 0|Rss: *[0-9]{0,21} kB|.{0,5})\n){0,20}") {
            prop_assert!(parse(text.as_bytes()).is_sorted_by(|a, b| a.0.range.end <= b.0.range.start));
        }
    }
}
