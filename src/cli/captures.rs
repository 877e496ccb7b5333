//! Finds the captures below the folders that a command is given, and reads them as one.

use super::capture_folder::is_rank_folder;
use crate::common::cause;
use crate::import;
use crate::recording::{FILE_NAME, Recording};
use anyhow::{Result, bail};
use std::fs;
use std::path::{Path, PathBuf};

/// A tag and a rank each add a level.
const DEEPEST_CAPTURE: usize = 2;

/// The recording files. Below one folder there may be several only if they are the ranks of one job.
pub fn find(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files: Vec<PathBuf> = Vec::new();
    for path in paths {
        let mut found = if path.is_dir() { below(path, DEEPEST_CAPTURE) } else { vec![path.clone()] };
        found.sort();
        let mut jobs: Vec<&Path> =
            found.iter().filter_map(|file| file.ancestors().skip(1).find(|it| !is_rank_folder(it))).collect();
        jobs.dedup();
        match &jobs[..] {
            [] => bail!("there is no {FILE_NAME} in {}\nGive the folder that a capture wrote.", path.display()),
            [_] => files.extend(found.iter().filter(|file| !files.contains(file)).cloned().collect::<Vec<_>>()),
            several => {
                let folders: Vec<_> = several.iter().map(|folder| format!("  {}", folder.display())).collect();
                bail!(
                    "{} holds {} captures\nName one of them, or several to merge them:\n{}",
                    path.display(),
                    several.len(),
                    folders.join("\n")
                )
            }
        }
    }
    Ok(files)
}

fn below(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let own = folder.join(FILE_NAME);
    if own.is_file() {
        return vec![own];
    }
    if depth == 0 {
        return Vec::new();
    }
    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    entries.flatten().flat_map(|entry| below(&entry.path(), depth - 1)).collect()
}

/// One that cannot be read becomes a warning, unless none can.
pub fn read(files: &[PathBuf]) -> Result<Recording> {
    if let [only] = files {
        return import::read(only);
    }
    let mut errors = Vec::new();
    let mut merged: Recording =
        files.iter().filter_map(|file| import::read(file).map_err(|error| errors.push(error)).ok()).collect();
    if merged.processes.is_empty() {
        return Err(errors.remove(0));
    }

    merged.warnings.extend(errors.iter().map(|error| format!("A capture is left out: {}.", cause(error))));
    Ok(merged)
}
