//! The user's source files, with the sites on each line.

use super::{Amount, Analysis, Role, Selection};
use std::collections::BTreeMap;

pub struct Listing {
    pub title: String,
    /// The file was changed after the process started, so its lines may have moved.
    pub is_newer: bool,
    pub rows: Vec<Row>,
}

#[derive(Default)]
pub struct Row {
    /// `None` for code without a line, whose `text` is its name.
    pub number: Option<u32>,
    pub text: String,
    /// Indexes into the analysis's sites. None on a line that only gives context.
    pub sites: Vec<usize>,
}

impl Row {
    /// Its bytes, and in how many blocks.
    pub fn total(&self, analysis: &Analysis, selection: &Selection) -> (Amount, u64) {
        let sites = || self.sites.iter().map(|&site| &analysis.sites[site]);
        let blocks = sites().map(|site| site.blocks(analysis.recording, selection)).fold(0, u64::saturating_add);
        (sites().map(|site| site.amount(analysis.recording, selection)).sum(), blocks)
    }
}

impl Analysis<'_> {
    /// Every site that is `wanted`, with `context` lines around it. The user's files come first, largest first.
    pub fn listings(&self, context: u32, wanted: impl Fn(usize) -> bool) -> Vec<Listing> {
        let mut files = BTreeMap::<Option<&str>, (Listing, BTreeMap<(Option<u32>, String), Row>)>::new();
        for (index, site) in self.sites.iter().enumerate().filter(|(index, _)| wanted(*index)) {
            let (frame, label) = (&self.recording.frames[site.frame as usize], &self.labels[site.frame as usize]);
            let (file, number) = frame.file.as_deref().zip(frame.line).unzip();
            let title = file.and(label.place.rsplit_once(':')).map_or("Code without source lines", |(path, _)| path);
            let new = || (Listing { title: title.into(), is_newer: false, rows: Vec::new() }, BTreeMap::new());
            let (listing, rows) = files.entry(file).or_insert_with(new);
            listing.is_newer |= frame.source_is_newer;

            let stored = file.and_then(|file| self.recording.sources.get(file)).zip(number);
            let near = stored.map(|(lines, at)| lines.range(at.saturating_sub(context)..=at.saturating_add(context)));
            for (&number, text) in near.into_iter().flatten() {
                let row = rows.entry((Some(number), String::new())).or_default();
                (row.number, row.text) = (Some(number), text.clone());
            }
            let name = || if number.is_some() { format!("(in {})", label.name) } else { label.text() };
            let row = rows.entry((number, number.map_or_else(name, |_| String::new()))).or_insert_with(|| Row {
                number,
                text: frame.source.clone().unwrap_or_else(name),
                sites: Vec::new(),
            });
            row.sites.push(index);
        }
        let mut listings: Vec<_> = files
            .into_values()
            .map(|(listing, rows)| Listing { rows: rows.into_values().collect(), ..listing })
            .collect();
        let sum = |listing: &Listing, selection| -> u64 {
            listing.rows.iter().map(|row| row.total(self, selection).0.bytes).sum::<f64>() as u64
        };
        listings.sort_by_cached_key(|it| {
            let is_own =
                it.rows.iter().flat_map(|row| &row.sites).any(|&site| self.site_label(site).role == Role::User);
            std::cmp::Reverse((is_own, sum(it, &Selection::LIVE), sum(it, &Selection::ALLOCATED)))
        });
        listings
    }
}
